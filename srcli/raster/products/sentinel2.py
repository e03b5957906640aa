"""Parses Sentinel-2 Level-1C and Level-2A products."""

import re
from dataclasses import replace
from xml.etree import ElementTree

import numpy as np

from srcli.errors import Parameter, SrcliError
from srcli.raster.metadata import Band, FillValue
from srcli.raster.products.base import Asset, Product, build_product_tags, build_spectral_band
from srcli.raster.vsi import resolve_sibling

# Each band's common name and native resolution in meters, in the order of the metadata's band_id.
BANDS = {
    "B01": ("coastal", 60),
    "B02": ("blue", 10),
    "B03": ("green", 10),
    "B04": ("red", 10),
    "B05": ("rededge1", 20),
    "B06": ("rededge2", 20),
    "B07": ("rededge3", 20),
    "B08": ("nir", 10),
    "B8A": ("nir08", 20),
    "B09": ("nir09", 60),
    "B10": ("cirrus", 60),
    "B11": ("swir16", 20),
    "B12": ("swir22", 20),
}
SCL_RESOLUTION = 20
NODATA = 0
SATURATED = FillValue(65535, 0)
"""A flag and not a measurement, so it is kept out of its neighbors' values wherever it occurs."""


class SeveralTilesError(SrcliError):
    """The product has the layout from before December 2016, with several tiles."""


def get_native_resolution(band_name: str) -> int:
    """Return the pixel size in meters of the band `band_name`. Any name but a spectral band's is taken for SCL."""
    return BANDS[band_name][1] if band_name in BANDS else SCL_RESOLUTION


def read_sentinel2(metadata_path: str, text: str) -> Product:
    """Return the product described by `text`, the content of MTD_MSIL1C.xml or MTD_MSIL2A.xml at `metadata_path`.

    Raises:
        SeveralTilesError: The product has several tiles.
    """
    root = ElementTree.fromstring(text)
    if len({granule.get("granuleIdentifier") for granule in root.iter("Granule")}) > 1:
        raise SeveralTilesError("contains several tiles; name the band files of one, with ", Parameter("stack", True))
    suffix = ".tif" if root.find(".//Granule[@imageFormat='GeoTIFF']") is not None else ".jp2"
    image_files = [element.text or "" for tag in ("IMAGE_FILE", "IMAGE_FILE_2A") for element in root.iter(tag)]

    def find_text(*tags: str) -> str | None:
        return next(filter(None, (root.findtext(f".//{tag}") for tag in tags)), None)

    def find_assets(band: Band, resolution: int) -> list[Asset]:
        """Return the band's file at `resolution`, if any. Level-2A also has resampled copies, and lacks B10."""
        names = [name for name in image_files if re.search(rf"_{band.description}(_{resolution}m)?$", name)]
        paths = [resolve_sibling(metadata_path, name + suffix) for name in names[:1]]
        return [Asset(path, (band,), has_scaling=True, default_nodata=NODATA) for path in paths]

    quantification = float(find_text(*(f"{kind}QUANTIFICATION_VALUE" for kind in ("BOA_", "L2A_BOA_", ""))) or "")
    assets = []
    for index, (name, (common_name, resolution)) in enumerate(BANDS.items()):
        # Products before processing baseline 04.00 have no offset.
        offset = float(find_text(*(f"{kind}_ADD_OFFSET[@band_id='{index}']" for kind in ("BOA", "RADIO"))) or 0)
        spectrum = f"Spectral_Information[@bandId='{index}']"
        center, step, response = (find_text(f"{spectrum}//{tag}") for tag in ("CENTRAL", "STEP", "VALUES"))
        width = _measure_fwhm(response) * float(step or 1) / 1000 if response else None
        scaling = 1 / quantification, offset / quantification
        band = build_spectral_band(name, common_name, float(center or 0) / 1000, width, *scaling)
        assets += find_assets(replace(band, outlier_fill_values=(SATURATED,)), resolution)
    classes = {
        f"CLASS_{entry.findtext('SCENE_CLASSIFICATION_INDEX')}": entry.findtext("SCENE_CLASSIFICATION_TEXT", "")
        for entry in root.iter("Scene_Classification_ID")
    }
    assets += find_assets(Band(description="SCL", tags={"": classes}, is_categorical=True), SCL_RESOLUTION)
    tags = build_product_tags(
        find_text("PRODUCT_START_TIME"),
        find_text("SPACECRAFT_NAME"),
        PRODUCT_ID=(find_text("PRODUCT_URI", "PRODUCT_URI_2A") or "").removesuffix(".SAFE") or None,
        PROCESSING_LEVEL=find_text("PROCESSING_LEVEL"),
        PROCESSING_BASELINE=find_text("PROCESSING_BASELINE"),
        CLOUD_COVER=find_text("Cloud_Coverage_Assessment"),
    )
    return Product(metadata_path, tuple(assets), tags)


def _measure_fwhm(response_text: str) -> float:
    """Return the full width at half maximum of a spectral response, in samples.

    The metadata's MIN and MAX are the ends of the response's tails, which are 1.2 to 2.5 times as far apart.
    """
    response = np.pad(np.array(response_text.split(), float), 1)
    half = response.max() / 2
    first, last = np.flatnonzero(response > half)[[0, -1]]
    rising = np.interp(half, response[[first - 1, first]], [first - 1, first])
    falling = np.interp(half, response[[last + 1, last]], [last + 1, last])
    return round(float(falling - rising), 1)
