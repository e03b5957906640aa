"""Reads georeferencing sidecars: world files, MapInfo .tab files and .prj files.

GDAL reads only some of them for each format, and only in the encodings and syntax that its own tools write.
"""

import re
import uuid
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from affine import Affine, loadsw
from rasterio.crs import CRS
from rasterio.io import MemoryFile

from srcli.errors import SrcliError
from srcli.raster.env import translate_gdal_errors
from srcli.raster.georeference import Georeference
from srcli.raster.metadata import RasterMetadata
from srcli.raster.paths import get_file_name, is_remote, list_world_files
from srcli.raster.sidecar_fetching import SidecarFetcher
from srcli.raster.vsi import append_suffix, replace_suffix

RPC_DRIVERS, RPC_SUFFIXES = ("GTiff", "JP2OpenJPEG"), (".RPB", ".rpb", "_RPC.TXT", "_rpc.txt")
PAM_GEODATA = re.compile(r"<(SRS|GeoTransform|GCPList|NoDataValue|Scale|Offset)\b")
ONE_CELL_ASCII_GRID = b"ncols 1\nnrows 1\nxllcorner 0\nyllcorner 0\ncellsize 1\n0\n"


def read_georeference_sidecars(
    name: str, georeference: Georeference, files: list[str]
) -> tuple[Georeference, list[str]]:
    """Complete a raster's georeference from its sidecars.

    Args:
        name: The raster.
        georeference: What GDAL read.
        files: The files that GDAL read it from, the raster first.

    Returns:
        The completed georeference, and `files` with the sidecars that were read.

    Raises:
        SrcliError: A sidecar is invalid, or cannot be read for any reason other than being absent.
    """
    world_suffixes = [path.suffix for path in list_world_files(Path(get_file_name(name) or "image"))]
    used_suffixes = [Path(file).suffix for file in files[1:] if Path(file).suffix.lower() in world_suffixes]
    files, is_local, sidecars = list(files), not is_remote(name), SidecarFetcher(name)

    def read_first_sidecar(*suffixes: str, skips_empty: bool = True) -> tuple[str, str] | None:
        for sidecar in (replace_suffix(name, suffix) for suffix in suffixes):
            if (text := sidecars.read_text(sidecar)) is not None and (text.strip() or not skips_empty):
                files.append(sidecar)
                return get_file_name(sidecar), text
        return None

    is_unlocated = georeference.transform is None and not (georeference.gcps or georeference.geolocation)
    if used_suffixes or is_unlocated:
        if world_file := read_first_sidecar(*used_suffixes, *world_suffixes, skips_empty=not is_local):
            georeference = replace(georeference, transform=_parse_world_file(*world_file))
        if (is_unlocated or not georeference.crs) and (tab_file := read_first_sidecar(".tab", ".TAB")):
            parsed = _parse_tab_file(tab_file[1])
            if not world_file:
                georeference = replace(georeference, transform=parsed.transform, gcps=parsed.gcps)
            georeference = replace(georeference, crs=georeference.crs or parsed.crs)
    lacks_crs = georeference.transform is not None and not georeference.crs
    may_have_prj = is_local or used_suffixes or is_unlocated
    if lacks_crs and may_have_prj and (prj_file := read_first_sidecar(".prj", ".PRJ", ".Prj")):
        georeference = replace(georeference, crs=_parse_prj_file(*prj_file))
    return georeference, list(dict.fromkeys(files))


def check_gdal_sidecars(name: str, raw: RasterMetadata) -> None:
    """Raise `SrcliError` if the raster `name` has a sidecar that GDAL ignored when it read the metadata `raw`.

    GDAL treats a sidecar that is corrupt, or that it cannot read, as absent.
    """
    sidecars = SidecarFetcher(name)
    pam_text = (sidecars.read_text(pam_path := append_suffix(name, ".aux.xml")) or "").strip("\0 \t\r\n")
    if pam_text and not re.search(r"</PAMDataset\s*>|<PAMDataset\s*/>", pam_text):
        raise SrcliError(f"its sidecar {get_file_name(pam_path)} is damaged or truncated; fix or delete it")
    unused = [] if raw.has_mask or raw.driver == "VRT" else [append_suffix(name, ".msk")]
    has_query = is_remote(name) and "?" in name
    if has_query and PAM_GEODATA.search(pam_text):
        unused.append(pam_path)
    # Requests are saved by assuming that a remote raster with a transform has no RPC file.
    if raw.driver in RPC_DRIVERS and not raw.georeference.rpcs and not (is_remote(name) and raw.transform):
        unused += [replace_suffix(name, suffix) for suffix in RPC_SUFFIXES]
    if sidecar := next(filter(sidecars.has_content, unused), None):
        if has_query:
            problem = f"has the sidecar {get_file_name(sidecar)}, which GDAL does not read from a URL with a query"
            raise SrcliError(f"{problem}; download both files, or use a /vsis3/ or /vsiaz/ path with credentials")
        remedy = "try again, or download both files" if is_remote(name) else "fix or delete it"
        raise SrcliError(f"its sidecar {get_file_name(sidecar)} is damaged, or could not be read; {remedy}")


def _parse_world_file(name: str, text: str) -> Affine:
    with suppress(ValueError):
        transform: Affine = loadsw(" ".join(text.replace(",", ".").replace("\x1a", "").split()[:6]))
        if abs(transform.determinant) > 0:
            return transform
    expected = "expected 6 affine coefficients with a nonzero determinant"
    raise SrcliError(f"invalid world file {name}: {expected}; fix or delete it")


def _parse_prj_file(name: str, text: str) -> CRS:
    text = text.strip()
    with suppress(ValueError, SrcliError), translate_gdal_errors("", ""):
        if re.match(r"EPSG:\d+(\+\d+)?$|\+proj=", text, re.IGNORECASE):
            return CRS.from_string(text)
        if re.match(r"\w+\s*\[", text):
            return CRS.from_wkt(text)
        # Rasterio reaches GDAL's parser for ArcInfo keywords only through the ASCII grid driver.
        crs = _read_as_sidecar(ONE_CELL_ASCII_GRID, "asc", text, "prj").crs
        if crs and (crs.is_projected or crs.is_geographic):
            return crs
    expected = "expected WKT, ArcInfo keywords, an EPSG code or a PROJ string"
    raise SrcliError(f"invalid CRS in {name}: {expected}; fix or delete it")


def _parse_tab_file(text: str) -> Georeference:
    with translate_gdal_errors("has a .tab file that cannot be read", "fix or delete it"), MemoryFile() as tiff:
        tiff.open(driver="GTiff", width=1, height=1, count=1, dtype="uint8").close()
        return _read_as_sidecar(tiff.read(), "tif", text, "tab")


def _read_as_sidecar(image: bytes, image_suffix: str, text: str, text_suffix: str) -> Georeference:
    """Return the georeference that GDAL reads for the placeholder `image` when `text` is its sidecar."""
    directory = uuid.uuid4().hex
    with (
        MemoryFile(text.encode(), dirname=directory, filename=f"a.{text_suffix}"),
        MemoryFile(image, dirname=directory, filename=f"a.{image_suffix}") as file,
        file.open() as dataset,
    ):
        return Georeference.from_dataset(dataset)
