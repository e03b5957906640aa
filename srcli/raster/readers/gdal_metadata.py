"""Reads a GDAL dataset's metadata, without the items that resampling would invalidate, and lists its files."""

import base64
import re
from contextlib import suppress
from dataclasses import replace
from itertools import compress
from pathlib import Path
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

import numpy as np
import rasterio.shutil
from rasterio.enums import ColorInterp, MaskFlags
from rasterio.errors import RasterioError
from rasterio.io import DatasetReader, MemoryFile

from srcli.errors import Parameter, SrcliError
from srcli.raster.archives import find_archive_member
from srcli.raster.data import can_represent
from srcli.raster.exif import reset_xmp_orientation
from srcli.raster.georeference import Georeference
from srcli.raster.metadata import Band, RasterMetadata, Tags
from srcli.raster.paths import is_remote

STALE_DOMAINS = {
    "COLOR_PROFILE",
    "DERIVED_SUBDATASETS",
    "GEOLOCATION",
    "IMAGE_STRUCTURE",
    "IMD",
    "JPEG2000",
    "RPC",
    "SUBDATASETS",
    "rio_overview",
}
STALE_TAG = re.compile(
    r"STATISTICS_.*|NBITS|TIFFTAG_M(IN|AX)SAMPLEVALUE|(.*#)?actual_range|OVR_RESAMPLING_ALG|NODATA_VALUES"
    r"|EXIF_Orientation"
)
_CLASS_NAMES = (
    r"SCL|BQA|QA[126]0|QA_(PIXEL|RADSAT|AEROSOL)|CLOUD_QA|(PIXEL|RADSAT)_QA|(pixel|radsat)_qa|Fmask|FMASK"
    r"|MSK_(CLASSI|DETFOO|QUALIT)\w*"
)
CLASS_DESCRIPTION = re.compile(rf"(?<![a-z0-9])({_CLASS_NAMES}|scene.classification)(?![a-z0-9])|^QA$", re.IGNORECASE)
# File names are matched more strictly: the band's name must come last, in the provider's case.
CLASS_FILE_STEM = re.compile(rf"(^|[_.:-])({_CLASS_NAMES})([_-]\d+m)?$")
# GDAL's GFU_PixelCount and GFT_String, as a VRT spells them.
PIXEL_COUNT_USAGE, STRING_TYPE = "1", "2"


def describe_as_vrt(dataset: DatasetReader) -> Element:
    """Return `dataset` as VRT XML, which has what rasterio does not expose: categories, attributes and the epoch."""
    if not dataset.count:
        return Element("VRTDataset")
    with MemoryFile(ext=".vrt") as vrt_file:
        rasterio.shutil.copy(dataset, vrt_file.name, driver="VRT")
        text = vrt_file.read().decode(errors="replace")
    # GDAL copies metadata and control characters verbatim, so they may not be well-formed XML.
    return ElementTree.fromstring(
        re.sub(r"<Metadata\b[^>]*(?<!/)>.*?</Metadata>\n|[\0-\b\v-\x1f]", "", text, flags=re.S)
    )


def read_metadata(dataset: DatasetReader, vrt: Element) -> RasterMetadata:
    """Return the metadata of `dataset`. `vrt` is its description from `describe_as_vrt`.

    Raises:
        SrcliError: It has no bands, several pages, or complex or 64-bit integer values.
    """
    _check_supported(dataset)
    srs = vrt.find("SRS")
    epoch = None if srs is None else srs.get("coordinateEpoch")
    georeference = replace(Georeference.from_dataset(dataset), geolocation=_read_geolocation(dataset), epoch=epoch)
    dtype = np.result_type(*dataset.dtypes)
    # Half precision has too few digits for added detail, and most GIS software cannot read it.
    dtype = np.dtype(np.float32) if dtype == np.float16 else dtype
    declared = [value for value in dataset.nodatavals if value is not None and can_represent(dtype, value)]
    if "float16" in dataset.dtypes:
        declared = [float(np.float16(value)) for value in declared if can_represent(np.dtype(np.float16), value)]
    declared = [] if "NODATA_VALUES" in dataset.tags() else declared
    masks = [set(flags) for flags in dataset.mask_flag_enums]
    icc_profile = dataset.tags(ns="COLOR_PROFILE").get("SOURCE_ICC_PROFILE")
    is_jpeg = dataset.driver == "JPEG" or "JPEG" in dataset.tags(ns="IMAGE_STRUCTURE").get("COMPRESSION", "").split()
    return RasterMetadata(
        dataset.height,
        dataset.width,
        dtype,
        _read_bands(dataset, vrt, bool(georeference)),
        driver=dataset.driver,
        nodata=declared[0] if declared else None,
        has_mask=any(not flags or (MaskFlags.per_dataset in flags and MaskFlags.alpha not in flags) for flags in masks),
        band_nodata=tuple(declared) if len(set(map(str, dataset.nodatavals))) > 1 else (),
        georeference=georeference,
        tags=_read_tags(dataset, 0),
        icc_profile=base64.b64decode(icc_profile) if icc_profile else None,
        xmp=reset_xmp_orientation(dataset.tags(ns="xml:XMP").get("xml:XMP", "").encode()),
        is_lossless=dataset.driver != "WEBP" and not is_jpeg,
    )


def list_dependencies(
    dataset: DatasetReader, vrt: Element, georeference: Georeference, max_depth: int = 8
) -> list[str]:
    """Return every file that a dataset reads, so that no output overwrites one.

    `dataset.files` omits the sources of nested VRTs, and files named through a driver prefix or an archive.

    Args:
        dataset: The open dataset.
        vrt: Its description from `describe_as_vrt`.
        georeference: Its georeference, which may name geolocation arrays.
        max_depth: How many levels of nested VRTs to follow.
    """
    names = [dataset.name, *dataset.files]
    names += [name for key, name in georeference.geolocation.items() if key.endswith("_DATASET")]
    directory = Path(dataset.name).parent
    for source in (*vrt.iter("SourceFilename"), *vrt.iter("SourceDataset")):
        if dataset.driver == "VRT" and source.text:
            names += _extract_paths(source.text, directory if source.get("relativeToVRT") == "1" else Path())
    files = list(dict.fromkeys(path for name in names for path in _extract_paths(name, Path())))
    for name in [name for name in files if name != dataset.name and max_depth and name.lower().endswith(".vrt")]:
        with suppress(RasterioError), rasterio.open(name) as nested:
            files += list_dependencies(nested, describe_as_vrt(nested), Georeference(), max_depth - 1)
    return files


def _extract_paths(name: str, directory: Path) -> list[str]:
    """Return the existing files that the GDAL dataset name `name` refers to, relative to `directory`."""
    if is_remote(name):
        return [name]
    if member := find_archive_member(name):
        return [name, str(member[0].path)]
    parts = [name] if (directory / name).exists() else re.split(r'^vrt://|^/vsigzip/|[:"?]', name)
    return [str(directory / part) for part in parts if part and (directory / part).exists()]


def _check_supported(dataset: DatasetReader) -> None:
    subdatasets = dataset.tags(ns="SUBDATASETS")
    names = ", ".join(name for key, name in subdatasets.items() if key.endswith("_NAME"))
    if not dataset.count:
        raise SrcliError(f"is a container; give one of its subdatasets: {names}" if names else "has no bands")
    # A page with under 1/16 of the first page's pixels is a thumbnail.
    sizes = [re.search(r"\((\d+)P x (\d+)L", text) for key, text in subdatasets.items() if key.endswith("_DESC")]
    pages = [size for size in sizes if size and int(size[1]) * int(size[2]) * 16 > dataset.width * dataset.height]
    if dataset.driver == "GTiff" and len(pages) > 1:
        remedy = f"name one by its number, as in GTIFF_DIR:2:{dataset.name}, or combine several with "
        raise SrcliError(f"has {len(sizes)} pages; {remedy}", Parameter("stack", True))
    if any("complex" in dtype for dtype in dataset.dtypes):
        raise SrcliError("has complex values, whose phase no model can upscale; convert it to amplitude first")
    if any("int64" in dtype for dtype in dataset.dtypes):
        raise SrcliError("has 64-bit integers; convert it to a 32-bit or floating-point type first")


def _read_bands(dataset: DatasetReader, vrt: Element, is_georeferenced: bool) -> tuple[Band, ...]:
    is_class_file = dataset.count <= 3 and any(map(CLASS_FILE_STEM.search, (dataset.name, Path(dataset.name).stem)))
    columns = dataset.colorinterp, dataset.descriptions, dataset.units, dataset.scales, dataset.offsets
    bands = []
    for number, element, *properties in zip(dataset.indexes, vrt.findall("VRTRasterBand"), *columns, strict=True):
        color_interp, description, unit, scale, offset = properties
        tags = _read_tags(dataset, number)
        try:
            color_table = dataset.colormap(number)
        except ValueError:
            color_table = {}
        names = (description or "", *(tags[""].get(key, "") for key in ("BANDNAME", "long_name", "DESCRIPTION")))
        has_class_name = is_georeferenced and (is_class_file or any(map(CLASS_DESCRIPTION.search, names)))
        if color_interp == ColorInterp.palette and not color_table:
            color_interp = ColorInterp.undefined
        categories = tuple(name.text or "" for name in element.findall("CategoryNames/Category"))
        band = Band(color_interp, description, unit, scale, offset, tags, color_table, categories)
        attribute_table = _read_attribute_table(element)
        is_categorical = bool(color_table or categories or attribute_table or has_class_name)
        bands.append(replace(band, is_categorical=is_categorical, attribute_table=attribute_table))
    return tuple(bands)


def _read_tags(dataset: DatasetReader, band_number: int) -> Tags:
    domains = [name for name in dataset.tag_namespaces(band_number) if name not in STALE_DOMAINS and ":" not in name]
    return {
        domain: {k: v for k, v in dataset.tags(band_number, ns=domain or None).items() if not STALE_TAG.fullmatch(k)}
        for domain in ("", *domains)
    }


def _read_attribute_table(band: Element) -> str:
    """Return the raster attribute table of `band` without its pixel counts, or "" if it has no text column.

    ERDAS stores every band's histogram in such a table, so only text indicates classes.
    """
    table = band.find("GDALRasterAttributeTable")
    if table is None:
        return ""
    fields = table.findall("FieldDefn")
    is_count = [
        field.findtext("Usage") == PIXEL_COUNT_USAGE or field.findtext("Name", "").lower() in ("count", "histogram")
        for field in fields
    ]
    if not any(f.findtext("Type") == STRING_TYPE and not dropped for f, dropped in zip(fields, is_count, strict=True)):
        return ""
    for parent, cells in ((table, fields), *((row, row.findall("F")) for row in table.findall("Row"))):
        for cell in compress(cells, is_count):
            parent.remove(cell)
    for index, definition in enumerate(table.findall("FieldDefn")):
        definition.set("index", str(index))
    return ElementTree.tostring(table, encoding="unicode")


def _read_geolocation(dataset: DatasetReader) -> dict[str, str]:
    """Return the GEOLOCATION domain with absolute paths, because the output may be in another directory."""
    geolocation = dataset.tags(ns="GEOLOCATION") if dataset.transform.is_identity else {}
    for key in (key for key in ("X_DATASET", "Y_DATASET") if key in geolocation):
        path = quoted[1] if (quoted := re.search('"(.*)"', geolocation[key])) else geolocation[key]
        if existing := next(filter(Path.exists, (Path(dataset.name).parent / path, Path(path))), None):
            geolocation[key] = geolocation[key].replace(path, str(existing.absolute()))
        geolocation.pop(f"{key}_RELATIVE_TO_SOURCE", None)
    return geolocation
