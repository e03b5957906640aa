"""Recognizes loose Sentinel-2, Landsat and HLS band files by their names."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path, PurePath

from srcli.raster.metadata import Band, RasterMetadata
from srcli.raster.paths import get_file_name, is_gdal_name
from srcli.raster.products import landsat, read_product, sentinel2
from srcli.raster.products.base import build_spectral_band, merge_band_metadata

BAND_IN_STEM = re.compile(
    r"(?P<scene>.*?)(?:^|[_.-])(?P<name>(?:S[RT]_)?B(?:AND)?(?P<number>\d\d?)(?:A|_VCID_\d)?|SCL|QA_PIXEL|BQA|FMASK)"
    r"(?:_(?P<resolution>\d\d)m)?(?:[_.-].*)?",
    re.IGNORECASE,
)
HLS_SCENE = re.compile(r"HLS[._](L30|S30)[._]")
LANDSAT_SCENE = re.compile(r"(?<![A-Za-z])L(?P<sensor>[COTEM])0?(?P<satellite>[1-9])(?=_|\d{13})")
SENTINEL_SCENE = re.compile(r"(?<![A-Za-z0-9])(T\d\d[C-X][A-Z]{2}|S2[A-D]|Sentinel-2)(?![A-Za-z0-9])", re.IGNORECASE)
PREVIEW_FILE = re.compile(
    r"(^|[_.-])(TCI|PVI|thumb(nail)?|browse|preview|quicklook|ql|visual|overview|true.colou?r)[_.-]|\.(jpe?g|png)$",
    re.I,
)
ANCILLARY_FILE = re.compile(
    r"(^|[_.-])(AOT|WVP|[SV][AZ]A|QA_(RADSAT|AEROSOL)|CLOUD_QA|ATMOS_OPACITY|ST_[A-Z]{2,5}|MSK_\w+)[_.-]"
)
SENTINEL_WAVELENGTHS = (0.443, 0.49, 0.56, 0.665, 0.705, 0.74, 0.783, 0.842, 0.865, 0.945, 1.375, 1.61, 2.19)
"""Nominal centers in micrometers, in the order of `sentinel2.BANDS`."""
LEVEL_2_SCALING = {"SR": (2.75e-5, -0.2), "ST": (0.00341802, 149)}
"""Of Landsat Collection 2."""
HLS_SCALE, HLS_THERMAL_SCALE = 1e-4, 0.01
MAX_METADATA_DEPTH = 5
"""A Level-2A band is this many directories below its product's metadata."""


@dataclass(frozen=True)
class BandFile:
    """A file that holds one band of a known mission.

    Attributes:
        path: Its path or URL.
        scene: The part of its name before the band's.
        band: The band's name, wavelength and, if the mission fixes them, scale and offset.
        resolution: The pixel size that its name states, in meters, or 0.
    """

    path: str
    scene: str
    band: Band
    resolution: int = 0

    @property
    def name(self) -> str:
        """The band's name, such as B04."""
        return self.band.description or ""

    def describe(self, metadata: RasterMetadata) -> tuple[Band, ...]:
        """Return the bands of the file's `metadata`, with what its name and any product metadata beside it state."""
        if len(metadata.bands) > 1:
            return metadata.bands
        (band,), declared = metadata.bands, self._product_band or self.band
        # A file that was converted to floating point may have been scaled already.
        if (band.scale, band.offset) == (1, 0) and metadata.dtype.kind != "f":
            band = replace(band, scale=declared.scale, offset=declared.offset)
        unit, stem = declared.unit if band.scale != 1 else None, PurePath(get_file_name(self.path)).stem
        return (merge_band_metadata(band, replace(declared, unit=unit, aliases=(stem,))),)

    @cached_property
    def _product_band(self) -> Band | None:
        """The band as the MTL or MTD file of its product describes it, if that is present."""
        if is_gdal_name(self.path):
            return None
        path = Path(self.path).absolute()
        candidates = [path.with_name(f"{self.scene}_MTL.{suffix}") for suffix in ("txt", "xml", "json")]
        candidates += [
            directory / f"MTD_MSIL{level}.xml"
            for directory in path.parents[:MAX_METADATA_DEPTH]
            for level in ("1C", "2A")
        ]
        for metadata_path in filter(Path.is_file, candidates):
            # Naming the band files is the remedy for a product with several tiles.
            with suppress(sentinel2.SeveralTilesError):
                assets = read_product(str(metadata_path)).assets
                return next((asset.bands[0] for asset in assets if Path(asset.path).name == path.name), None)
        return None


def match_band_file(file_name: str) -> re.Match[str] | None:
    """Return the match of `BAND_IN_STEM` in `file_name`; None for Sentinel-2's masks, which are named after bands."""
    return None if file_name.startswith("MSK_") else BAND_IN_STEM.fullmatch(PurePath(file_name).stem)


def recognize_band_files(names: Sequence[str]) -> dict[str, BandFile]:
    """Return the band files among `names`, by name. The result is empty unless they are the bands of one scene.

    Level-2A's copies of a band at several resolutions are all returned.
    """
    matches = {name: match for name in names if (match := match_band_file(get_file_name(name)))}
    # With no scene in their names, only Sentinel-2's files have two-digit numbers below 10, or a B12.
    is_bare_sentinel = any(re.fullmatch(r"B(0\d|8A|12)", match["name"], re.I) for match in matches.values())
    files = {}
    for name, match in matches.items():
        if not (band := _build_band(match, is_bare_sentinel)):
            return {}
        files[name] = BandFile(name, match["scene"], band, int(match["resolution"] or 0))
    is_unique = len({(file.name, file.resolution) for file in files.values()}) == len(files)
    return files if is_unique and len({file.scene for file in files.values()}) == 1 else {}


def select_stack_files(names: Sequence[str], is_directory_listing: bool) -> list[str]:
    """Return the files to stack. If `names` are not the band files of one scene, that is all of them.

    Args:
        names: The candidates. Previews and resampled copies of bands are dropped.
        is_directory_listing: Whether they are all images of a directory. Ancillary rasters are then dropped too, and
            the bands are put in the product's order.
    """
    if not (files := recognize_band_files(names)):
        return list(names)

    def rank_copy(file: BandFile) -> tuple[bool, int]:
        return file.resolution != sentinel2.get_native_resolution(file.name), file.resolution

    def get_sort_key(name: str) -> tuple[float, str]:
        number = name in files and re.search(r"B(\d+)", files[name].name)
        return (int(number[1]), files[name].name[-1]) if number else (100 if name in files else 101, "")

    def is_skipped(name: str) -> bool:
        file_name = get_file_name(name)
        is_ancillary = is_directory_listing and ANCILLARY_FILE.search(file_name)
        return bool(is_ancillary or PREVIEW_FILE.search(file_name) or landsat.METADATA_FILE.fullmatch(file_name))

    native = {file.name: file.path for file in sorted(files.values(), key=rank_copy, reverse=True)}
    selected = [name for name in names if (native[files[name].name] == name if name in files else not is_skipped(name))]
    return sorted(selected, key=get_sort_key) if is_directory_listing else selected


def _build_band(match: re.Match[str], is_bare_sentinel: bool) -> Band | None:
    """Return the band that a match of `BAND_IN_STEM` names, or None if its mission is unknown or has no such band."""
    scene, name, number = match["scene"], match["name"].upper().replace("BAND", "B"), int(match["number"] or 0)
    hls, landsat_scene = HLS_SCENE.search(scene), LANDSAT_SCENE.search(scene)
    if not (hls or landsat_scene or SENTINEL_SCENE.search(scene) or (is_bare_sentinel and not scene)):
        return None
    if not number:
        return Band(description="Fmask" if name == "FMASK" else name, is_categorical=True)
    if hls and hls[1] == "L30":
        spectrum = landsat.OLI.get(number)
        scaling = (HLS_THERMAL_SCALE if number >= 10 else HLS_SCALE), 0.0
    elif landsat_scene and not hls:
        sensor = {"M": "MSS", "E": "ETM", "T": "TM" if landsat_scene["satellite"] in "45" else "TIRS"}
        spectra = landsat.get_spectra(sensor.get(landsat_scene["sensor"], "OLI"), landsat_scene["satellite"])
        spectrum = spectra.get(number)
        scaling = LEVEL_2_SCALING.get(name[:2], (1, 0)) if "_L2S" in scene else (1, 0)
    else:
        if scene and re.fullmatch(r"B\d", name):
            name = f"B0{number}"
        if name not in sentinel2.BANDS:
            return None
        # Sentinel-2's offset depends on the processing baseline, which a band's file name does not show.
        center = SENTINEL_WAVELENGTHS[list(sentinel2.BANDS).index(name)]
        return build_spectral_band(name, sentinel2.BANDS[name][0], center, None, HLS_SCALE if hls else 1)
    if not spectrum:
        return None
    common_name, low, high = spectrum
    return build_spectral_band(name, common_name, (low + high) / 2, high - low, *scaling)
