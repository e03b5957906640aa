"""Parses Landsat Level-1 products of any collection, and Level-2 products of Collection 2."""

import json
import re
from collections import ChainMap
from collections.abc import Mapping
from dataclasses import replace
from xml.etree import ElementTree

from srcli.raster.metadata import Band
from srcli.raster.paths import get_file_name
from srcli.raster.products.base import Asset, Product, build_product_tags, build_spectral_band
from srcli.raster.vsi import resolve_sibling

# By band number: the common name, and the wavelength range in micrometers as the USGS lists it.
MSS = {1: ("green", 0.5, 0.6), 2: ("red", 0.6, 0.7), 3: ("nir08", 0.7, 0.8), 4: ("nir09", 0.8, 1.1)}
TM = {
    1: ("blue", 0.45, 0.52),
    2: ("green", 0.52, 0.60),
    3: ("red", 0.63, 0.69),
    4: ("nir08", 0.76, 0.90),
    5: ("swir16", 1.55, 1.75),
    6: ("lwir", 10.40, 12.50),
    7: ("swir22", 2.08, 2.35),
}
ETM = TM | {4: ("nir08", 0.77, 0.90), 7: ("swir22", 2.09, 2.35), 8: ("pan", 0.52, 0.90)}
OLI = {
    1: ("coastal", 0.43, 0.45),
    2: ("blue", 0.45, 0.51),
    3: ("green", 0.53, 0.59),
    4: ("red", 0.64, 0.67),
    5: ("nir08", 0.85, 0.88),
    6: ("swir16", 1.57, 1.65),
    7: ("swir22", 2.11, 2.29),
    8: ("pan", 0.50, 0.68),
    9: ("cirrus", 1.36, 1.38),
    10: ("lwir11", 10.60, 11.19),
    11: ("lwir12", 11.50, 12.51),
}
SENSORS = {"MSS": MSS, "TM": TM, "ETM": ETM, "ETM+": ETM, "OLI_TIRS": OLI, "OLI": OLI, "TIRS": OLI}
METADATA_FILE = re.compile(r".*_MTL\.(txt|xml|json)", re.IGNORECASE)
BAND_FILE = re.compile(r"FILE_NAME_BAND_((?:ST_B)?(\d+)(?:_VCID_\d)?)")
QUALITY_FILES = {"FILE_NAME_QUALITY_L1_PIXEL": "QA_PIXEL", "FILE_NAME_BAND_QUALITY": "BQA"}
UNITS = {"REFLECTANCE": None, "TEMPERATURE": "K", "RADIANCE": "W/(m2 sr um)"}
"""The physical quantities that digital numbers can be scaled to, in order of preference."""
COPIED_KEYS = ("CLOUD_COVER", "SUN_AZIMUTH", "SUN_ELEVATION", "EARTH_SUN_DISTANCE")
NODATA = 0
# The MTL keys used before 2012, and their current equivalents.
LEGACY_KEYS = {
    r"BAND6([12])_FILE_NAME": r"FILE_NAME_BAND_6_VCID_\1",
    r"BAND(\d)_FILE_NAME": r"FILE_NAME_BAND_\1",
    r"(L|QCAL)(MIN|MAX)_BAND6([12])": r"\1\2_BAND6_VCID_\3",
    "ACQUISITION_DATE": "DATE_ACQUIRED",
    "SCENE_CENTER_SCAN_TIME": "SCENE_CENTER_TIME",
}


def read_landsat(metadata_path: str, text: str) -> Product:
    """Return the product described by `text`, the content of the MTL file (text, XML or JSON) at `metadata_path`."""
    mtl = _parse_mtl(text)
    sensor = get_spectra(mtl["SENSOR_ID"], mtl["SPACECRAFT_ID"][-1])
    keys = sorted(filter(None, map(BAND_FILE.fullmatch, mtl)), key=lambda match: (int(match[2]), match[1]))
    bands = {key[0]: _build_band(key[1], sensor[int(key[2])], mtl) for key in keys}
    bands |= {key: Band(description=name, is_categorical=True) for key, name in QUALITY_FILES.items() if key in mtl}
    assets = tuple(
        Asset(resolve_sibling(metadata_path, mtl[key]), (band,), has_scaling=True, default_nodata=NODATA)
        for key, band in bands.items()
    )
    tags = build_product_tags(
        "T".join(filter(None, (mtl["DATE_ACQUIRED"], mtl.get("SCENE_CENTER_TIME")))),
        mtl["SPACECRAFT_ID"],
        PRODUCT_ID=mtl.get("LANDSAT_PRODUCT_ID", mtl.get("LANDSAT_SCENE_ID")),
        PROCESSING_LEVEL=mtl.get("PROCESSING_LEVEL", mtl.get("DATA_TYPE")),
        **{key: mtl.get(key) for key in COPIED_KEYS},
    )
    return Product(metadata_path, assets, tags, (get_path_prefix(metadata_path),))


def get_spectra(sensor: str, satellite_number: str) -> dict[int, tuple[str, float, float]]:
    """Return each band's common name and wavelength range, by number, for `sensor` on Landsat `satellite_number`."""
    return {number + 3: band for number, band in MSS.items()} if satellite_number in "123" else SENSORS[sensor]


def get_path_prefix(metadata_path: str) -> str:
    """Return how the paths of all files of the product with the MTL file `metadata_path` start."""
    return resolve_sibling(metadata_path, get_file_name(metadata_path).rpartition("_")[0])


def _build_band(key: str, spectrum: tuple[str, float, float], mtl: Mapping[str, str]) -> Band:
    common_name, low, high = spectrum
    name = key if key.startswith("ST_") else f"SR_B{key}" if "_SR_B" in mtl[f"FILE_NAME_BAND_{key}"] else f"B{key}"
    band = build_spectral_band(name, common_name, (low + high) / 2, high - low)
    constants = {f"K{n}_CONSTANT": mtl.get(f"K{n}_CONSTANT_BAND_{key}") for n in (1, 2)}
    band = replace(band, tags=band.tags | {"": band.tags[""] | {k: v for k, v in constants.items() if v}})
    for quantity, unit in UNITS.items():
        if (scale := mtl.get(f"{quantity}_MULT_BAND_{key}", "NULL")) != "NULL":
            return replace(band, unit=unit, scale=float(scale), offset=float(mtl[f"{quantity}_ADD_BAND_{key}"]))
    if f"LMAX_BAND{key}" in mtl:
        l_min, l_max, q_min, q_max = (float(mtl[f"{n}_BAND{key}"]) for n in ("LMIN", "LMAX", "QCALMIN", "QCALMAX"))
        gain = (l_max - l_min) / (q_max - q_min)
        return replace(band, unit=UNITS["RADIANCE"], scale=gain, offset=l_min - q_min * gain)
    return band


def _parse_mtl(text: str) -> Mapping[str, str]:
    """Return the keys of all groups, except those in which Level-2 metadata repeats its Level-1 source's."""
    groups: dict[str, dict[str, str]] = {}
    if text.lstrip().startswith("{"):
        (groups,) = json.loads(text).values()
    elif text.lstrip().startswith("<"):
        groups = {group.tag: {item.tag: item.text or "" for item in group} for group in ElementTree.fromstring(text)}
    else:
        # Unlike JSON and XML, this syntax is still valid when it is truncated.
        root = re.search(r"GROUP\s*=\s*(\w+_METADATA_FILE)", text)
        if root and not re.search(rf"END_GROUP\s*=\s*{root[1]}|^END[\r\n]", text, re.MULTILINE):
            raise ValueError("it has no END line")
        for key, value in re.findall(r'^[ \t]*(\w+)[ \t]*=\s*"?([^"\r\n]*)', text, re.MULTILINE):
            if key == "GROUP":
                groups[value.strip()] = {}
            else:
                groups[next(reversed(groups), "")][_translate_legacy_key(key)] = value.strip()
    is_level_2 = groups.get("PRODUCT_CONTENTS", {}).get("PROCESSING_LEVEL", "").startswith("L2")
    return ChainMap(*(items for name, items in groups.items() if not (is_level_2 and name.startswith("LEVEL1_"))))


def _translate_legacy_key(key: str) -> str:
    return next((match.expand(new) for old, new in LEGACY_KEYS.items() if (match := re.fullmatch(old, key))), key)
