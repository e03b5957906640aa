"""The grid that `crs`, `like`, `align` and a batch's common `resolution` ask for, by gdalwarp's conventions."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from affine import Affine
from rasterio.crs import CRS
from rasterio.warp import calculate_default_transform

from srcli.errors import Parameter, SrcliError
from srcli.jobs.projection import get_longitude_period, sample_pixels, to_map_coordinates, to_pixel_coordinates
from srcli.raster.env import translate_gdal_errors
from srcli.raster.georeference import Georeference, to_decimal_fraction
from srcli.raster.grid import PIXEL_TOLERANCE, Grid

SAMPLES_PER_AXIS = 21
DEGREE_DIGITS = 5
"""The significant digits of a pixel size that is converted from meters to degrees."""
MAX_COMMON_LATITUDE_ERROR = 0.1
"""The relative error in a pixel's width up to which a batch converts meters to degrees at one latitude."""
MAX_MERCATOR_LATITUDE = 85.0511287798
"""The edge of the square Web Mercator map. The poles are infinitely far away."""
MAX_CROSSING_TURNS = 0.45
"""A raster that spans more of the globe is treated as global, and not as crossing the antimeridian."""
TIE_TOLERANCE = 1e-7
"""In pixels. A pixel whose center is on the boundary between two tiles belongs to the later tile."""

PixelSize = tuple[float, float]
"""A pixel's height and width, in CRS units."""


class Extent(NamedTuple):
    """A rectangle in map coordinates."""

    left: float
    bottom: float
    right: float
    top: float


@dataclass(frozen=True)
class BatchLayout:
    """The smallest grid of one pixel that covers a batch's north-up inputs, for each of their CRSs."""

    unions: tuple[Grid, ...]

    @classmethod
    def from_grids(cls, grids: Iterable[Grid]) -> Self:
        """Return the layout of the inputs with `grids`."""
        groups: list[list[Grid]] = []
        for grid in filter(is_north_up, grids):
            if not (group := next((group for group in groups if group[0].crs == grid.crs), [])):
                groups.append(group)
            group.append(grid)
        unions = []
        for group in groups:
            lefts, bottoms, rights, tops = zip(*(grid.bounds for grid in group), strict=True)
            transform = Affine(max(rights) - min(lefts), 0, min(lefts), 0, min(bottoms) - max(tops), max(tops))
            unions.append(Grid(1, 1, georeference=Georeference(group[0].crs, transform)))
        return cls(tuple(unions))

    def find_origin(self, grid: Grid) -> tuple[float, float] | None:
        """Return the x and y of the top-left corner of all inputs in the CRS of `grid`, if that is north-up."""
        unions = (union for union in self.unions if is_north_up(grid) and union.crs == grid.crs)
        return next(((union.bounds[0], union.bounds[3]) for union in unions), None)


class Resolution(NamedTuple):
    """A requested pixel size: `value` meters if `is_in_meters`, and otherwise units of the output's CRS."""

    value: float
    is_in_meters: bool = False

    def __str__(self) -> str:
        return f"{self.value:g}{'m' * self.is_in_meters}"

    def to_pixel_size(self, source: Grid, crs: CRS | None, batch: BatchLayout | None = None) -> PixelSize:
        """Return the pixel size in the units of `crs`.

        Args:
            source: The input. In a geographic `crs`, pixels are square on the ground at its center.
            crs: The output's CRS.
            batch: The other inputs. Their common center is used instead if it is near.

        Raises:
            SrcliError: The size is in meters and `crs` is None.
        """
        if not self.is_in_meters:
            return self.value, self.value
        if not crs:
            raise SrcliError("has no CRS, so its units are unknown; give ", Parameter("resolution"), " without a unit")
        size = self.value / crs.units_factor[1]
        if not crs.is_geographic:
            return size, size
        import pyproj

        latitude = _get_center_latitude(source, crs)
        if batch and (latitudes := [_get_center_latitude(union, crs) for union in batch.unions if union.crs]):
            common = sum(latitudes) / len(latitudes)
            is_near = abs(math.cos(latitude) / math.cos(common) - 1) <= MAX_COMMON_LATITUDE_ERROR
            latitude = common if is_near else latitude
        geod = pyproj.CRS.from_wkt(crs.to_wkt()).get_geod()
        assert geod
        flattening_term = 1 - geod.es * math.sin(latitude) ** 2
        meridian_radius = geod.a * (1 - geod.es) / flattening_term**1.5
        parallel_radius = geod.a * math.cos(latitude) / flattening_term**0.5
        height, width = (float(f"{size / radius:.{DEGREE_DIGITS}g}") for radius in (meridian_radius, parallel_radius))
        return height, width


def is_north_up(grid: Grid) -> bool:
    """Return whether `grid` has a transform whose columns run east and whose rows run south."""
    transform = grid.transform
    return transform is not None and transform.b == transform.d == 0 and transform.a > 0 > transform.e


def suggest_extent(source: Grid, crs: CRS | None) -> tuple[Extent, PixelSize]:
    """Return the extent and the pixel size that gdalwarp chooses for `source` in `crs`.

    Unlike gdalwarp's, an extent that crosses the antimeridian continues past it, and does not span the globe.

    Raises:
        SrcliError: `source` cannot be transformed to `crs`.
    """
    if source.crs == crs and is_north_up(source):
        return Extent(*source.bounds), source.resolution
    with translate_gdal_errors(f"cannot be transformed to {crs}", "check that this CRS is defined there"):
        xs, ys = to_map_coordinates(source, *sample_pixels(source.window, SAMPLES_PER_AXIS), crs)
        period, crosses_antimeridian = get_longitude_period(crs), False
        if period and np.ptp(xs) > period / 2:
            unwrapped = np.where(xs < xs.min() + period / 2, xs + period, xs)
            crosses_antimeridian = bool(np.ptp(unwrapped) < MAX_CROSSING_TURNS * period)
            xs = unwrapped if crosses_antimeridian else xs
        transform = source.transform
        if transform and transform.b == transform.d == 0 and not crosses_antimeridian:
            return _ask_gdal_for_extent(source, crs)
    # Rasterio takes no rotated grid. GDAL's rule is that the diagonal keeps its length in pixels.
    size = math.hypot(xs[-1, -1] - xs[0, 0], ys[-1, -1] - ys[0, 0]) / math.hypot(source.width, source.height)
    if not size > 0:
        raise SrcliError(f"has a corner where {crs} is undefined; give the output's grid with ", Parameter("like"))
    return Extent(*map(float, (np.nanmin(xs), np.nanmin(ys), np.nanmax(xs), np.nanmax(ys)))), (size, size)


def build_grid(extent: Extent, size: PixelSize, crs: CRS | None, origin: tuple[float, float] | None) -> Grid:
    """Return a north-up grid.

    Args:
        extent: The area to cover.
        size: The pixel size.
        crs: The CRS of both.
        origin: If given, the x and y of some pixel's corner, and the grid has the pixels whose centers are in
            `extent`. If None, pixel edges are multiples of `size` and the grid contains `extent`, as with `-tap`.
    """
    (height, width), (x, y) = size, origin or (0, 0)
    edges = (
        (extent.left - x) / width,
        (y - extent.top) / height,
        (extent.right - x) / width,
        (y - extent.bottom) / height,
    )
    if origin:
        left, top, right, bottom = (math.ceil(edge - 0.5 - TIE_TOLERANCE) for edge in edges)
    else:
        left, top = (math.floor(edge + PIXEL_TOLERANCE) for edge in edges[:2])
        right, bottom = (math.ceil(edge - PIXEL_TOLERANCE) for edge in edges[2:])
    corner_x = float(to_decimal_fraction(x) + left * to_decimal_fraction(width))
    corner_y = float(to_decimal_fraction(y) - top * to_decimal_fraction(height))
    georeference = Georeference(crs, Affine(width, 0, corner_x, 0, -height, corner_y))
    return Grid(max(1, bottom - top), max(1, right - left), georeference=georeference)


def covers_grid(source: Grid, target: Grid) -> bool:
    """Return whether `source` certainly contains the centers of all pixels of `target`."""
    points = sample_pixels(target.window, SAMPLES_PER_AXIS, inset=0.5)
    columns, rows = to_pixel_coordinates(source, *to_map_coordinates(target, *points, source.crs))
    # In another CRS, an edge can bulge between the sampled points.
    margin = -10 * TIE_TOLERANCE if source.crs == target.crs and source.transform else 1
    axes = (columns, source.width), (rows, source.height)
    return all(((margin <= values) & (values < length - abs(margin))).all() for values, length in axes)


def _ask_gdal_for_extent(source: Grid, crs: CRS | None) -> tuple[Extent, PixelSize]:
    (left, right), (bottom, top), height = sorted(source.bounds[::2]), sorted(source.bounds[1::2]), source.height
    if source.crs == crs:
        return Extent(left, bottom, right, top), source.resolution
    if source.crs and source.crs.is_geographic and crs and crs.to_dict().get("proj") in ("merc", "webmerc"):
        bottom, top = np.clip([bottom, top], -MAX_MERCATOR_LATITUDE, MAX_MERCATOR_LATITUDE)
        height = max(1, round((top - bottom) / source.resolution[0]))
    transform, width, height = calculate_default_transform(
        source.crs, crs, source.width, height, left, bottom, right, top
    )
    grid = Grid(height, width, georeference=Georeference(crs, transform))
    return Extent(*grid.bounds), grid.resolution


def _get_center_latitude(grid: Grid, crs: CRS) -> float:
    """Return the latitude, in radians, of the center of `grid` in the geographic `crs`."""
    _, ys = to_map_coordinates(grid, np.array([grid.width / 2]), np.array([grid.height / 2]), crs)
    return float(ys[0] * crs.units_factor[1])
