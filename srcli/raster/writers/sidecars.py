"""Sidecar files (world files and .aux.xml), which store what an output's format cannot."""

import os
from collections.abc import Collection
from functools import lru_cache
from pathlib import Path
from xml.etree.ElementTree import Element, SubElement, fromstring, indent, tostring

from affine import dumpsw

from srcli.errors import Parameter, SrcliError
from srcli.iterables import group_by
from srcli.raster.discovery import IMAGE_SUFFIXES
from srcli.raster.georeference import Georeference
from srcli.raster.metadata import Band, RasterMetadata
from srcli.raster.paths import GEOTIFF, Format, get_sidecar_path, list_world_files
from srcli.raster.writers.geotiff import can_store_color_table, can_store_crs

NAME_SUFFIXES = (".aux.xml", ".ovr", ".msk", ".msk.ovr", ".ovr.aux.xml")
STEM_SUFFIXES = (".rpb", ".RPB", "_rpc.txt", "_RPC.TXT", ".aux", ".rrd")
SIBLING_IMAGE_SUFFIXES = IMAGE_SUFFIXES | {"", ".asc", ".bin", ".dat", ".raw"}


def build_sidecars(output: Path, metadata: RasterMetadata, format: Format) -> dict[Path, str]:
    """Build the sidecars that an output needs.

    Args:
        output: The output's path.
        metadata: Its metadata.
        format: Its file format.

    Returns:
        The text of each sidecar, by path.
    """
    texts, georeference = {}, metadata.georeference
    if format == GEOTIFF:
        needs_xml = any(band.color_table for band in metadata.bands) and not can_store_color_table(metadata)
        needs_xml |= _needs_crs_sidecar(georeference)
    else:
        needs_xml = bool(
            georeference.crs
            or georeference.gcps
            or georeference.rpcs
            or georeference.geolocation
            or (georeference and metadata.nodata is not None)
        )
        if georeference.transform is not None:
            texts[list_world_files(output)[0]] = dumpsw(georeference.transform)
    if needs_xml or any(band.categories or band.attribute_table for band in metadata.bands):
        texts[get_sidecar_path(output, ".aux.xml")] = _build_pam_xml(
            metadata.redact_secrets(), include_all=format != GEOTIFF
        )
    return texts


def find_stale_sidecars(output: Path, inputs: Collection[str]) -> list[Path]:
    """Return the sidecars of an earlier file named `output`, which GDAL would let override the new file's metadata.

    Raises:
        SrcliError: One of them is in `inputs`, the real paths of the files that must not change.
    """
    by_name = [path for path in (get_sidecar_path(output, suffix) for suffix in NAME_SUFFIXES) if path.exists()]
    check_replaceable(by_name, inputs)
    by_stem = [*list_world_files(output), *(output.with_name(output.stem + suffix) for suffix in STEM_SUFFIXES)]
    return by_name + [
        path for path in by_stem if path.exists() and not _is_input(path, inputs) and not _find_owner(path, output)
    ]


def check_replaceable(paths: Collection[Path], inputs: Collection[str], output: Path | None = None) -> None:
    """Check that files may be replaced or deleted.

    Args:
        paths: The files to check.
        inputs: The real paths of the files that must not change.
        output: The output that `paths` belong to. If given, they must not be sidecars of another image.

    Raises:
        SrcliError: A path is an input or another image's sidecar.
    """
    for path in paths:
        if _is_input(path, inputs):
            raise SrcliError(
                f"{path} is an input, which is never overwritten; choose another output with ", Parameter("output")
            )
        if output and path != output and path.stem == output.stem and (owner := _find_owner(path, output)):
            raise SrcliError(
                f"{path} would be the sidecar of {owner} too; choose another output with ", Parameter("output")
            )


def _is_input(path: Path, inputs: Collection[str]) -> bool:
    if os.path.realpath(path) in inputs:
        return True
    # On a case-insensitive file system, the path may differ from the input's in case only.
    case_variants = _index_by_folded_path(frozenset(inputs)).get(os.path.realpath(path).casefold(), [])
    return any(Path(name).exists() and path.exists() and path.samefile(name) for name in case_variants)


@lru_cache(4)
def _index_by_folded_path(inputs: frozenset[str]) -> dict[str, list[str]]:
    return group_by(inputs, str.casefold)


def _find_owner(path: Path, output: Path) -> Path | None:
    """Return another image that reads the sidecar `path`. Listing the directory per output would be quadratic."""
    stems = {output.stem, output.stem.lower(), output.stem.upper()}
    suffixes = {cased for suffix in SIBLING_IMAGE_SUFFIXES for cased in (suffix, suffix.upper())}
    for name in sorted({stem + suffix for stem in stems for suffix in suffixes}):
        other = output.parent / name
        # `scene.wld` or `scene.rpb` may be any image's, but `scene.tfw` only a TIFF's.
        if os.path.isfile(other) and not (output.exists() and other.samefile(output)):  # noqa: PTH113 (never raises)
            read_suffixes = (*(file.suffix.lower() for file in list_world_files(other)), *STEM_SUFFIXES)
            if path.name.lower().endswith(read_suffixes):
                return other
    return None


def _build_pam_xml(metadata: RasterMetadata, include_all: bool) -> str:
    """Return GDAL's PAM XML. Without `include_all`, it has only the categories, tables and CRS that GeoTIFF lacks."""
    root = Element("PAMDataset")
    if include_all:
        _add_georeference(root, metadata)
        _add_tags(root, metadata.tags)
    elif _needs_crs_sidecar(metadata.georeference):
        _add_georeference(root, metadata)
    for number, band in enumerate(metadata.bands, 1):
        element = SubElement(root, "PAMRasterBand", band=str(number))
        if include_all:
            _add_band_metadata(element, band, metadata.nodata)
        if band.categories:
            names = SubElement(element, "CategoryNames")
            for name in band.categories:
                SubElement(names, "Category").text = name
        if band.attribute_table:
            element.append(fromstring(band.attribute_table))
        if band.color_table and not include_all and not can_store_color_table(metadata):
            SubElement(element, "ColorInterp").text = "Palette"
            table = SubElement(element, "ColorTable")
            for entry in band.color_table.values():
                SubElement(table, "Entry", {f"c{index}": str(level) for index, level in enumerate(entry, 1)})
    indent(root)
    return tostring(root, encoding="unicode")


def _needs_crs_sidecar(georeference: Georeference) -> bool:
    return bool(
        georeference.crs and (georeference.epoch or not can_store_crs(georeference.crs.to_wkt(version="WKT2_2019")))
    )


def _add_georeference(root: Element, metadata: RasterMetadata) -> None:
    georeference = metadata.georeference
    crs_wkt = georeference.crs.to_wkt() if georeference.crs else ""
    if georeference.gcps:
        points = SubElement(root, "GCPList", Projection=crs_wkt)
        for point in georeference.gcps:
            fields = {"Id": point.id, "Pixel": point.col, "Line": point.row}
            fields |= {"X": point.x, "Y": point.y, "Z": point.z or 0}
            SubElement(points, "GCP", {name: str(value) for name, value in fields.items()})
    elif crs_wkt:
        SubElement(root, "SRS", {"coordinateEpoch": georeference.epoch} if georeference.epoch else {}).text = crs_wkt
    if georeference.transform is not None:
        SubElement(root, "GeoTransform").text = ", ".join(map(str, georeference.transform.to_gdal()))
    _add_tags(
        root, {"RPC": georeference.rpcs.to_gdal() if georeference.rpcs else {}, "GEOLOCATION": georeference.geolocation}
    )


def _add_band_metadata(element: Element, band: Band, nodata: float | None) -> None:
    fields = {"Description": band.description, "NoDataValue": nodata, "UnitType": band.unit}
    for name, value in (fields | {"Offset": band.offset, "Scale": band.scale}).items():
        if value is not None:
            SubElement(element, name).text = str(value)
    _add_tags(element, band.tags)


def _add_tags(parent: Element, tags: dict[str, dict[str, str]]) -> None:
    for domain, items in tags.items():
        if items:
            element = SubElement(parent, "Metadata", {"domain": domain} if domain else {})
            for key, value in items.items():
                SubElement(element, "MDI", key=key).text = value
