"""Reads the georeference of an xarray Dataset, and rescales the coordinates and attributes that store it.

It follows the conventions of rioxarray, odc-geo, stackstac and CF. None of those libraries is imported.
"""

import json
from collections.abc import Hashable, Mapping, Sequence
from contextlib import suppress
from dataclasses import is_dataclass, replace
from fractions import Fraction
from typing import Any

import numpy as np
from affine import Affine
from rasterio.control import GroundControlPoint
from rasterio.crs import CRS
from rasterio.errors import CRSError
from rasterio.rpc import RPC

from srcli.cubes.job import OutputAxis
from srcli.errors import Parameter, UsageError
from srcli.raster.georeference import Georeference
from srcli.raster.grid import Grid

CRS_ATTRIBUTES = ("crs_wkt", "spatial_ref", "proj:wkt2", "proj:code", "crs")
STALE_ATTRIBUTES = ("actual_range", "resolution", "resolution_xy", "res")
STALE_ENCODING = ("chunks", "chunksizes", "preferred_chunks", "shards", "original_shape", "source")
MAX_COORDINATE_ERROR = 0.05
"""In pixels: how far a coordinate may be from a regular grid, beyond the rounding of its data type."""
CENTER, CORNER = 0.5, 0.0

Attributes = Mapping[Hashable, Any]


class SpatialCoordinates:
    """The position of a Dataset's pixels.

    Attributes:
        dims: The names of the y and x dimensions.
        georeference: The georeference. Its transform is from the coordinates, since slicing changes only those.
        anchor: Where in its pixel a coordinate lies: `CENTER`, or `CORNER` as in stackstac.
    """

    def __init__(self, dataset: Any, dims: Sequence[Hashable], parameter: str) -> None:
        """Read the georeference.

        Args:
            dataset: The Dataset.
            dims: The names of its y and x dimensions.
            parameter: The parameter that took it.

        Raises:
            UsageError: Its coordinates are not evenly spaced.
        """
        self.dims, self.anchor, self._dataset, self._parameter = tuple(dims), CENTER, dataset, parameter
        holders = [*dataset.data_vars.variables.values(), dataset, *dataset.coords.variables.values()]
        self._attrs = {name: value for holder in holders for name, value in holder.attrs.items()}
        self.georeference = stored = _parse_georeference(self._attrs)
        has_axes = all(dim in dataset.coords and dataset[dim].dtype.kind in "iuf" for dim in dims)
        self._has_pixel_axes = has_axes and all(dataset[dim].attrs.get("units") == "pixel" for dim in dims)
        self._has_map_axes = has_axes and not self._has_pixel_axes
        if self._has_pixel_axes:
            self._crop(*(self._measure_axis(dim, 1) for dim in dims))
        elif has_axes:
            self.georeference = replace(stored, transform=self._compute_transform(stored.transform))
        elif stored.transform and all(name in dataset.coords and min(dataset[name].shape) > 1 for name in ("xc", "yc")):
            # For a rotated grid, rioxarray stores the map coordinates of every pixel.
            columns, rows = ~stored.transform * tuple(dataset[name][:2, :2].values.diagonal() for name in ("xc", "yc"))
            self._crop(*((first, round(second - first)) for first, second in (rows.round(3), columns.round(3))))

    def scale_georeference(self, axes: Sequence[OutputAxis], output: Grid) -> Grid:
        """Return `output`, whose rows and columns are `axes`, with this Dataset's GCPs and RPCs."""
        scaled = _crop_and_scale(self.georeference, *((axis.start, axis.step) for axis in axes))
        return Grid(output.height, output.width, georeference=replace(scaled, transform=output.transform))

    def resample_variable(self, name: Hashable, axes: Sequence[OutputAxis], output: Grid) -> Any:
        """Return a variable that is not imagery on the output grid, such as a coordinate or a boolean mask.

        Args:
            name: The variable's name. A floating-point one is interpolated linearly, and any other by nearest neighbor.
            axes: The output's rows and columns.
            output: The result of `scale_georeference`.
        """
        variables = self._dataset.variables
        variable, attrs = variables[name], self.rescale_attributes(variables[name].attrs, output)
        axes_by_dim = {dim: axis for dim, axis in zip(self.dims, axes, strict=True) if dim in variable.dims}
        owner = next((key for key, item in variables.items() if _get_bounds_name(item) == name), None)
        if name in self.dims and (self._has_map_axes or self._has_pixel_axes):
            transform = output.transform if self._has_map_axes and output.transform else Affine.identity()
            edge, step = ((transform.f, transform.e), (transform.c, transform.a))[self.dims.index(name)]
            attrs |= {"resolution": step} if "resolution" in variable.attrs else {}
            indexes = np.arange(len(axes_by_dim[name].nearest_indexes))
            return type(variable)(name, edge + step * (indexes + self.anchor), attrs)
        result = variable.to_base_variable()
        is_interpolated = variable.dtype.kind == "f" and axes_by_dim
        if is_interpolated and owner is not None:
            # CF cell bounds keep their position relative to the cell, which shrinks.
            offsets = (result - variables[owner]).isel({dim: axis.nearest_indexes for dim, axis in axes_by_dim.items()})
            result = offsets * next(iter(axes_by_dim.values())).step + self.resample_variable(owner, axes, output)
        else:
            for dim, axis in axes_by_dim.items():
                if is_interpolated and variable.sizes[dim] > 1:
                    result = _interpolate(result, dim, axis, self.anchor, _is_longitude(name, variable))
                else:
                    result = result.isel({dim: axis.nearest_indexes})
        result = result.transpose(*variable.dims).copy(deep=False)
        result.attrs, result.encoding = attrs, remove_stale_encoding(variable.encoding)
        return result

    def rescale_attributes(self, attrs: Attributes, output: Grid) -> dict[Hashable, Any]:
        """Return `attrs` with the georeference of `output`, and without the statistics of the input."""
        georeference, transform = output.georeference, output.transform
        result = {key: value for key, value in attrs.items() if not _is_stale(str(key))}
        updates: dict[Hashable, Any] = {"spatial:shape": [output.height, output.width]}
        if georeference.gcps and "gcps" in attrs:
            updates["gcps"] = _format_gcps(attrs["gcps"], georeference.gcps)
        if georeference.rpcs:
            updates["rpcs"] = json.dumps(georeference.rpcs.to_dict())
        if transform is not None:
            updates |= {
                "GeoTransform": " ".join(map(str, transform.to_gdal())),
                "transform": transform if isinstance(attrs.get("transform"), Affine) else transform[:6],
                "spatial:transform": list(transform[:6]),
                "spatial:bbox": list(output.bounds),
                "spatial:registration": "pixel",
            }
            spec: Any = attrs.get("spec")
            if _is_raster_spec(spec):
                (height, width), (left, bottom, right, top) = output.resolution, output.bounds
                bounds = min(left, right), min(bottom, top), max(left, right), max(bottom, top)
                updates["spec"] = replace(spec, bounds=bounds, resolutions_xy=(width, height))
                result |= {"resolution": width} if width == height else {"resolution_xy": (width, height)}
        return result | {key: value for key, value in updates.items() if key in attrs}

    def _crop(self, rows: tuple[float, float], columns: tuple[float, float]) -> None:
        """Apply a slice to the stored georeference. Each axis is the first center and the step, in stored pixels."""
        edges = ((center - step / 2, step) for center, step in (rows, columns))
        self.georeference = _crop_and_scale(self.georeference, *edges)

    def _compute_transform(self, stored: Affine | None) -> Affine:
        (y, step_y), (x, step_x) = map(self._measure_axis, self.dims, (stored.e, stored.a) if stored else (0, 0))
        transform = Affine(step_x, 0, x - step_x / 2, 0, step_y, y - step_y / 2)
        # stackstac labels pixels by their top-left corners by default. Its grid starts at a multiple of the pixel
        # size, which identifies those labels even after an operation has dropped the attributes. Its `transform`
        # attribute identifies them too, unless the array is strided, which also moves centers off that grid.
        has_own_transform = stored and "GeoTransform" not in self._attrs and (step_x, step_y) == (stored.a, stored.e)
        has_only_epsg = "epsg" in self._dataset.coords and not stored
        if not (_is_raster_spec(self._attrs.get("spec")) or has_own_transform or has_only_epsg):
            return transform
        stored = stored or Affine.scale(step_x, step_y)
        cornered = Affine.translation(abs(stored.a) / 2, -abs(stored.e) / 2) * transform
        if _starts_on_grid(cornered, stored) and not _starts_on_grid(transform, stored):
            # The corner of a reversed or coarsened axis is not a pixel's first edge, so it is given centers.
            self.anchor = CORNER if step_x > 0 > step_y and np.isclose(step_x, stored.a) else CENTER
            return Affine(step_x, 0, x, 0, step_y, y) if self.anchor == CORNER else cornered
        return transform

    def _measure_axis(self, dim: Hashable, stored_step: float) -> tuple[float, float]:
        """Return the first coordinate along `dim`, and the step."""
        raw = self._dataset[dim].values
        values, precision = raw.astype(float), np.finfo(raw.dtype).eps if raw.dtype.kind == "f" else 0
        step = (values[-1] - values[0]) / (len(values) - 1) if len(values) > 1 else stored_step
        tolerance = MAX_COORDINATE_ERROR * abs(step) + precision * np.abs(values).max()
        if not (step and np.abs(values - values[0] - step * np.arange(len(values))).max() <= tolerance):
            problem = f" needs at least two evenly spaced coordinates along {dim}; put it on a regular grid first"
            raise UsageError(Parameter(self._parameter), problem)
        # The stored step is exact, where one taken from coordinates has their rounding errors.
        return float(values[0]), float(stored_step if np.isclose(step, stored_step, rtol=1e-7, atol=0) else step)


def remove_stale_encoding(encoding: Attributes) -> dict[Hashable, Any]:
    """Return `encoding` without the entries that describe the input's size, chunks and file."""
    return {name: value for name, value in encoding.items() if name not in STALE_ENCODING}


def _parse_georeference(attrs: Attributes) -> Georeference:
    crs, transform, gcps = None, None, ()
    for value in (attrs[name] for name in CRS_ATTRIBUTES if name in attrs):
        with suppress(CRSError):
            crs = crs or CRS.from_user_input(value)
    if _is_raster_spec(attrs.get("spec")):
        transform = attrs["spec"].transform
    elif "GeoTransform" in attrs:
        terms = attrs["GeoTransform"]
        transform = Affine.from_gdal(*map(float, terms.split() if isinstance(terms, str) else terms))
    elif np.shape(terms := attrs.get("spatial:transform", attrs.get("transform"))) in ((6,), (9,)):
        shift = -0.5 if attrs.get("spatial:registration") == "node" else 0
        transform = Affine(*terms[:6]) * Affine.translation(shift, shift)
    if "gcps" in attrs:
        points = [
            (item["properties"], item["geometry"]["coordinates"]) for item in _load_json(attrs["gcps"])["features"]
        ]
        gcps = tuple(GroundControlPoint(pixel["row"], pixel["col"], *position) for pixel, position in points)
    rpcs = RPC(**_load_json(attrs["rpcs"])) if "rpcs" in attrs else None
    # rioxarray stores the identity for a raster that has no transform.
    return Georeference(crs, None if transform is None or transform.is_identity else transform, gcps, rpcs)


def _format_gcps(original: Any, gcps: Sequence[GroundControlPoint]) -> str:
    collection = _load_json(original)
    features = [
        feature | {"properties": feature["properties"] | {"row": float(point.row), "col": float(point.col)}}
        for feature, point in zip(collection["features"], gcps, strict=True)
    ]
    return json.dumps(collection | {"features": features})


def _load_json(value: Any) -> Any:
    return json.loads(value) if isinstance(value, str) else value


def _crop_and_scale(georeference: Georeference, rows: tuple[Any, float], columns: tuple[Any, float]) -> Georeference:
    """Return the georeference of a grid whose axes each have a first edge and a step, in pixels of `georeference`."""
    scales = (Fraction(1 / step).limit_denominator() for _, step in (rows, columns))
    return georeference.crop_and_scale(rows[0], columns[0], *scales)


def _starts_on_grid(transform: Affine, grid: Affine) -> bool:
    position = np.array(~grid * (transform.c, transform.f))
    return bool(np.abs(position - position.round()).max() < MAX_COORDINATE_ERROR)


def _interpolate(variable: Any, dim: Hashable, axis: OutputAxis, anchor: float, is_longitude: bool) -> Any:
    """Interpolate linearly along `dim`, and extrapolate at both ends. A longitude takes the shorter way around."""
    positions = axis.start + axis.step * (np.arange(len(axis.nearest_indexes)) + anchor) - anchor
    indexes = np.floor(positions).astype(int).clip(0, variable.sizes[dim] - 2)
    first, weights = variable.isel({dim: indexes}), type(variable)(dim, positions - indexes)
    difference = (second := variable.isel({dim: indexes + 1})) - first
    if not is_longitude:
        return (first + difference * weights).astype(variable.dtype)
    is_wrapped, west = abs(difference) > 180, -180 * ((first < 0) | (second < 0))
    result = first + ((difference + 180) % 360 - 180) * weights
    return result.where(~is_wrapped, (result - west) % 360 + west).astype(variable.dtype)


def _is_longitude(name: Hashable, variable: Any) -> bool:
    is_named = str(name).lower() in ("lon", "longitude", "nav_lon", "xlong")
    return is_named or variable.attrs.get("units") in ("degrees_east", "degree_east")


def _get_bounds_name(variable: Any) -> str | None:
    name = variable.attrs.get("bounds", variable.encoding.get("bounds"))
    return name if isinstance(name, str) else None


def _is_raster_spec(value: object) -> bool:
    return is_dataclass(value) and hasattr(value, "resolutions_xy")


def _is_stale(attribute: str) -> bool:
    return attribute in STALE_ATTRIBUTES or attribute.startswith("STATISTICS_")
