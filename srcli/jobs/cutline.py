"""Reading of cutlines from vector files and from GeoJSON-like objects."""

import json
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pyogrio
import shapely
from pyogrio.errors import DataLayerError, DataSourceError
from rasterio.crs import CRS

from srcli.errors import Parameter, UsageError
from srcli.jobs.geometry import AreaOfInterest, parse_crs
from srcli.jobs.reprojection import extract_polygons
from srcli.raster.data import Array

LAYER_SEPARATOR = "|layername="
"""Selects one layer of a file, as in QGIS: fields.gpkg|layername=wheat."""
JSON_SUFFIXES = (".json", ".geojson")
KML_SUFFIXES = (".kml", ".kmz")
MAX_COORDINATE_DEGREES = (360, 90)


def read_cutline(cutline: Any) -> AreaOfInterest:
    """Read the polygons of a cutline.

    Args:
        cutline: The path of a vector file, optionally followed by `|layername=NAME`; a GeoJSON mapping; or an object
            with `__geo_interface__` and optionally `crs`, such as a shapely geometry or a GeoDataFrame.

    Returns:
        The polygons with their CRS. Features of other geometry types are ignored.

    Raises:
        UsageError: The cutline is unreadable, has no polygon, or has several polygon layers and names none.
    """
    name: str | Parameter
    path, layer, crs = None, None, None
    if isinstance(cutline, str | Path):
        file_name, _, layer = str(cutline).partition(LAYER_SEPARATOR)
        name, path = file_name, Path(file_name)
    else:
        # A GeoDataFrame omits its CRS from its GeoJSON.
        name, crs = Parameter("cutline"), getattr(cutline, "crs", None)
    if path and not path.exists():
        raise UsageError(f"{path}: no such file; ", Parameter("cutline"), " takes a vector file of polygons")
    try:
        source = _get_file_source(path) if path else _encode_geojson(cutline)
        layers = _read_polygon_layers(source, layer)
    except (RecursionError, DataSourceError, DataLayerError, shapely.GEOSException) as error:
        formats = "GeoJSON, a GeoPackage, a shapefile or KML"
        cause = f" ({error})" if layer else ""
        raise UsageError(name, f" cannot be read as vector data{cause}; expected {formats}") from error
    if not layers:
        raise UsageError(name, " has no polygon; a cutline needs Polygon or MultiPolygon features")
    # The layers of a KML file are only folders, all in longitude and latitude.
    if path and len(layers) > 1 and path.suffix.lower() not in KML_SUFFIXES:
        example = Parameter("cutline", f"{path}{LAYER_SEPARATOR}{next(iter(layers))}")
        raise UsageError(f"{path} has the polygon layers {', '.join(layers)}; choose one, as in ", example)
    polygons = np.concatenate([polygons for polygons, _ in layers.values()])
    points = shapely.get_coordinates(polygons)
    if not np.isfinite(points).all():
        raise UsageError(name, " has coordinates that are not finite numbers")
    crs = crs or next(iter(layers.values()))[1]
    crs = parse_crs(crs, Parameter("cutline")) if crs else None
    # GDAL reports GeoJSON without a `crs` member as EPSG:4326, even if it was saved in projected coordinates.
    if crs == CRS.from_epsg(4326) and isinstance(source, bytes) and (np.abs(points) > MAX_COORDINATE_DEGREES).any():
        crs = None
    return AreaOfInterest("cutline", polygons, crs)


def _get_file_source(path: Path) -> Path | bytes:
    """Return GeoJSON as UTF-8 bytes, because GDAL reads neither UTF-16 nor pipes, and other files by path."""
    if path.is_dir() or (path.is_file() and path.suffix.lower() not in JSON_SUFFIXES):
        return path.absolute()
    data = path.read_bytes()
    return data.decode(json.detect_encoding(data), "replace").encode()


def _encode_geojson(cutline: Any) -> bytes:
    def convert(value: Any) -> Any:
        if isinstance(value, Mapping):
            return dict(value)
        return value.tolist() if hasattr(value, "tolist") else getattr(value, "__geo_interface__", str(value))

    return json.dumps(getattr(cutline, "__geo_interface__", cutline), default=convert).encode()


def _read_polygon_layers(source: Path | bytes, layer: str | None) -> dict[str, tuple[Array, str | None]]:
    """Return the polygons and the CRS of `layer`, or of each layer that has polygons, by layer name."""
    layers = {}
    # GDAL warns of unclosed rings, which are closed here.
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        selected = (
            {layer: layer} if layer else {name: index for index, (name, _) in enumerate(pyogrio.list_layers(source))}
        )
        for name, key in selected.items():
            metadata, _, geometries, _ = pyogrio.raw.read(source, layer=key, columns=[], force_2d=True)
            if len(polygons := extract_polygons(shapely.from_wkb(geometries, on_invalid="fix"))):
                layers[name] = polygons, metadata["crs"]
    return layers
