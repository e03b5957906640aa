"""Completes a STAC item's assets with what their mission specifies and catalogs often omit."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from srcli.errors import prefix_errors
from srcli.raster.paths import get_file_name
from srcli.raster.products import landsat, sentinel2
from srcli.raster.products.base import Asset, Product, read_metadata_text, translate_parse_errors

SENTINEL_QUANTIFICATION, SENTINEL_OFFSET, FIRST_OFFSET_BASELINE = 10_000, -0.1, 4
SENTINEL_PRODUCT_NAME = re.compile(r"MSIL(?:1C|2A)_\d{8}T\d{6}_N(\d\d)\d\d_")
BASELINE = re.compile(r"0\d\.\d\d")
"""ESA's form. Copernicus puts the baseline in `processing:version`; other catalogs put their software's version."""
LANDSAT_BAND = re.compile(r"(S[RT]_)?B\d\d?(_VCID_\d)?|QA_PIXEL|BQA")


def get_platform(properties: Mapping[str, Any]) -> str | None:
    """Return the satellite that an item's `properties` name, if any."""
    return properties.get("platform") or properties.get("eo:platform")


def apply_mission_defaults(product: Product, properties: Mapping[str, Any]) -> Product:
    """Return `product` with Sentinel-2's or Landsat's defaults, if its item's `properties` name that mission.

    Raises:
        SrcliError: A Landsat item's MTL file is needed, and exists but cannot be read.
    """
    mission = f"{get_platform(properties)} {properties.get('constellation')}".lower()
    if re.search(r"sentinel[-_ ]?2", mission):
        return _apply_sentinel2_defaults(product, {key.rpartition(":")[2]: value for key, value in properties.items()})
    return _apply_landsat_defaults(product) if "landsat" in mission else product


def _find_baseline(product: Product, fields: Mapping[str, Any]) -> float:
    """Return Sentinel-2's processing baseline, or 0 if the item does not show it."""
    if stated := re.fullmatch(r"N?(\d\d?)\.?(\d\d?)?", str(fields.get("processing_baseline"))):
        return int(stated[1])
    names = (fields.get("product_uri"), fields.get("product_id"), product.tags[""].get("PRODUCT_ID"))
    if named := SENTINEL_PRODUCT_NAME.search(" ".join(map(str, (*names, *product.path_prefixes)))):
        return int(named[1])
    return float(fields["version"]) if BASELINE.fullmatch(str(fields.get("version"))) else 0


def _apply_sentinel2_defaults(product: Product, fields: Mapping[str, Any]) -> Product:
    offset = SENTINEL_OFFSET if _find_baseline(product, fields) >= FIRST_OFFSET_BASELINE else 0

    def complete_asset(asset: Asset) -> Asset:
        if not asset.is_spectral:
            return replace(asset, default_nodata=sentinel2.NODATA) if asset.name == "SCL" else asset
        # Earth Search subtracts the offset from its COGs, and still declares it.
        is_offset_applied = fields.get("boa_offset_applied") and not get_file_name(asset.path).endswith(".jp2")
        bands = (replace(band, offset=0) if is_offset_applied else band for band in asset.bands)
        return replace(
            asset,
            bands=tuple(replace(band, outlier_fill_values=(sentinel2.SATURATED,)) for band in bands),
            default_nodata=sentinel2.NODATA,
            default_scaling=(1 / SENTINEL_QUANTIFICATION, 0 if is_offset_applied else offset),
        )

    return replace(product, assets=tuple(map(complete_asset, product.assets)))


def _apply_landsat_defaults(product: Product) -> Product:
    """Add nodata, and the MTL file's scale and offset, which the USGS's items omit."""
    assets = [
        replace(asset, default_nodata=landsat.NODATA) if LANDSAT_BAND.fullmatch(asset.name) else asset
        for asset in product.assets
    ]
    mtl_paths = [href for href in product.path_prefixes if landsat.METADATA_FILE.fullmatch(get_file_name(href))]
    if not mtl_paths or all(asset.has_scaling for asset in assets if asset.is_spectral):
        return replace(product, assets=tuple(assets))
    for path in sorted(mtl_paths, key=lambda path: not get_file_name(path).endswith(".txt")):
        with prefix_errors(get_file_name(path)):
            text = read_metadata_text(path)
        if text is not None:
            with translate_parse_errors(path):
                mtl_bands = {
                    get_file_name(asset.path): asset.bands for asset in landsat.read_landsat(path, text).assets
                }
            for index, asset in enumerate(assets):
                if not asset.has_scaling and (bands := mtl_bands.get(get_file_name(asset.path))):
                    assets[index] = replace(asset, bands=bands, has_scaling=True)
            return replace(product, assets=tuple(assets))
    warning = f"{get_file_name(mtl_paths[0])} was not found, so the bands have no scale and offset from it"
    return replace(product, assets=tuple(assets), warnings=(warning,))
