"""Areas of interest (bounds and cutlines) and their position on a raster grid.

This module imports shapely. Import it only when an area is used.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Self

import numpy as np
import shapely
from affine import Affine
from rasterio.crs import CRS
from rasterio.features import rasterize

from srcli.errors import Parameter, SrcliError, UsageError
from srcli.jobs.reprojection import (
    Box,
    clip_polygons,
    get_x_period,
    repair_polygons,
    reproject_polygons,
    unwrap_polygons,
    unwrap_ring,
)
from srcli.raster.data import Array
from srcli.raster.env import translate_gdal_errors
from srcli.raster.grid import Grid
from srcli.raster.windows import Window
from srcli.storage import compute_digest

EDGE_DECIMALS = 3
"""Pixel coordinates are rounded to this many decimals, so that bounds printed from a pixel edge add no pixel."""
CLIP_MARGIN_PIXELS = 2
"""An output may extend past its input by part of a pixel."""
MAX_PIECE_VERTICES = 2048
MAX_CROSSING_TURNS = 3 / 4
"""Bounds that cross the antimeridian and are wider than this more likely have left and right exchanged."""
MAX_JUMP_TURNS, MAX_RFC_JUMP_TURNS = 90 / 360, 10 / 360
"""The longest edge that is read as crossing the antimeridian, in any ring and in one that conforms to RFC 7946."""


@dataclass(frozen=True)
class PixelGeometry:
    """Valid polygons whose x and y are the columns and rows of a grid."""

    polygons: Array

    def get_bounding_window(self, limits: Window) -> Window | None:
        """Return the smallest window that contains the parts inside `limits`, or None if there are none."""
        parts = clip_polygons(self.polygons, _to_box(limits))
        if not len(parts):
            return None
        left, top, right, bottom = shapely.total_bounds(parts).round(EDGE_DECIMALS)
        window = Window(math.floor(top), math.floor(left), math.ceil(bottom), math.ceil(right))
        return window if window.area else None

    def find_split_column(self, width: int) -> int | None:
        """Return a column between the two parts of a geometry that touches both sides of a grid of `width` columns.

        It is the middle of the widest gap. Return None if there is no gap, or if a side is not touched.
        """
        bounds = shapely.bounds(self.polygons)
        bounds = bounds[bounds[:, 0].argsort()]
        starts, ends = np.maximum.accumulate(bounds[:, 2]), bounds[1:, 0]
        if not len(ends) or bounds[0, 0] > 0 or starts[-1] < width:
            return None
        widest = (ends - starts[:-1]).argmax()
        start, end = math.ceil(starts[widest]), math.floor(ends[widest])
        return (start + end) // 2 if 0 < start < end < width else None

    def scale(self, scale_y: float, scale_x: float) -> Self:
        """Return the geometry on a grid with `scale_y` times as many rows and `scale_x` times as many columns."""
        return type(self)(shapely.transform(self.polygons, partial(np.multiply, (scale_x, scale_y))))

    def relative_to(self, window: Window) -> Self:
        """Return the geometry in coordinates whose origin is the top-left corner of `window`."""
        return type(self)(shapely.transform(self.polygons, partial(np.add, (-window.left, -window.top))))

    def intersects(self, window: Window) -> bool:
        """Return whether any polygon touches `window`."""
        return len(self._index.query(shapely.box(*_to_box(window)), "intersects")) > 0

    def rasterize(self, window: Window) -> Array:
        """Return a boolean (height, width) mask of the pixels in `window` whose centers are inside a polygon."""
        pieces = self._index.geometries[self._index.query(shapely.box(*_to_box(window)))]
        if not len(pieces):
            return np.zeros((window.height, window.width), bool)
        origin = Affine.translation(window.left, window.top)
        return rasterize(pieces, (window.height, window.width), transform=origin, dtype="uint8").view(bool)

    @cached_property
    def _index(self) -> shapely.STRtree:
        """Small pieces of the polygons, so that a tile's cost depends only on the vertices near it."""
        return shapely.STRtree([piece for polygon in self.polygons for piece in _subdivide(polygon)])


@dataclass(frozen=True)
class AreaOfInterest:
    """Polygons in map coordinates.

    Attributes:
        parameter: The name of the option that gave the area, for messages.
        polygons: An array of shapely polygons, whose edges are straight in `crs`.
        crs: Their CRS, or None for the raster's own.
        bounds: The left, bottom, right and top, if the area was given as bounds.
    """

    parameter: str
    polygons: Array
    crs: CRS | None
    bounds: Box | None = None

    @classmethod
    def from_bounds(cls, bounds: Sequence[float], crs: object) -> Self:
        """Return the area of a rectangle.

        Args:
            bounds: Left, bottom, right and top. Left is greater than right if it crosses the antimeridian.
            crs: Anything that `CRS.from_user_input` accepts, or None for the raster's CRS.

        Raises:
            UsageError: `crs` is invalid, or the rectangle is empty.
        """
        left, bottom, right, top = bounds
        if left == right or bottom == top:
            raise UsageError(Parameter("bounds"), " is empty; expected left, bottom, right and top, in that order")
        parsed_crs = None if crs is None else parse_crs(crs, Parameter("bounds_crs"))
        return cls("bounds", np.array([shapely.box(*bounds)]), parsed_crs, (left, bottom, right, top))

    @classmethod
    def from_grid(cls, parameter: str, grid: Grid) -> Self:
        """Return the extent of `grid`, which has a transform, as the area of the option `parameter`."""
        # Short edges cannot be mistaken for ones that cross the antimeridian.
        outline = shapely.segmentize(shapely.box(*_to_box(grid.window)), max(grid.height, grid.width) / 4)
        return cls(parameter, np.array([_apply_affine(outline, grid.transform)]), grid.crs)

    def __repr__(self) -> str:
        """Identify the area by all of its vertices, because a batch's marker file is named by its options."""
        return f"AreaOfInterest({compute_digest(shapely.to_wkb(self.polygons).tolist(), self.crs, self.bounds)})"

    def locate(self, grid: Grid, limits: Window) -> tuple[Window, PixelGeometry]:
        """Find the area on a raster.

        Args:
            grid: The raster's grid.
            limits: The part of the grid to consider.

        Returns:
            The smallest window that contains the area's part inside `limits`, and the area in pixel coordinates.

        Raises:
            SrcliError: `grid` has no geotransform, or the area cannot be transformed to its CRS or is outside `limits`.
            UsageError: Left is greater than right in bounds that cannot cross the antimeridian.
        """
        geometry = self._project(grid)
        if window := geometry.get_bounding_window(limits):
            return window, geometry
        interpretation = f"in {self.crs}, x before y" if self.crs else "in the input's CRS, as no other is given"
        other_limit = (" or ", Parameter("bounds")) if limits != grid.window else ()
        edges = " ".join(f"{edge:.10g}" for edge in grid.bounds)
        extent = f"; its left, bottom, right and top are {edges}"
        raise SrcliError("lies outside ", Parameter(self.parameter), f" (read {interpretation})", *other_limit, extent)

    def find_roll(self, grid: Grid) -> int:
        """Return the column at which a global `grid` must start for the area to be contiguous, or else 0."""
        period, transform = get_x_period(grid.crs), grid.transform
        if not period or transform is None or not transform.is_rectilinear:
            return 0
        if round(period / grid.resolution[1] - grid.width, 2):
            return 0
        column = self._project(grid).find_split_column(grid.width) or 0
        # A grid from 0 to 360 degrees moves west, and one from -180 to 180 moves east.
        return column - grid.width if column and transform.c > -period / 4 else column

    def _project(self, grid: Grid) -> PixelGeometry:
        parameter = Parameter(self.parameter)
        if grid.transform is None:
            raise SrcliError("has no geotransform, which ", parameter, " needs")
        if self.crs and not grid.crs:
            raise SrcliError("has no CRS, so ", parameter, f" in {self.crs} cannot be located on it")
        extent = _to_box(grid.window.pad(CLIP_MARGIN_PIXELS))
        box = _apply_affine(shapely.box(*extent), grid.transform).bounds
        polygons = self._normalize(self.crs or grid.crs)
        if self.crs and self.crs != grid.crs:
            try:
                polygons = reproject_polygons(polygons, self.crs, grid.crs, box, min(grid.resolution))
            except ValueError as error:
                problem = f" cannot be transformed from {self.crs} to the raster's CRS ({error}); check the CRS"
                raise SrcliError(parameter, problem, " and give x before y") from error
        polygons = clip_polygons(polygons, box, get_x_period(grid.crs))
        return PixelGeometry(repair_polygons(_apply_affine(polygons, ~grid.transform)))

    def _normalize(self, crs: CRS | None) -> Array:
        """Return valid polygons in `crs` whose x coordinates continue past the antimeridian."""
        if self.bounds is None:
            if crs and crs.is_geographic and (turn := get_x_period(crs)):
                return repair_polygons(unwrap_polygons(self.polygons, turn, partial(_crosses_antimeridian, turn=turn)))
            return repair_polygons(self.polygons)
        left, bottom, right, top = self.bounds
        if left < right:
            return self.polygons
        period = get_x_period(crs)
        if not period or not 0 < right + period - left <= MAX_CROSSING_TURNS * period:
            problem = f" has left {left:.10g} greater than right {right:.10g}"
            raise UsageError(Parameter("bounds"), problem, "; expected left, bottom, right and top, in that order")
        return np.array([shapely.box(left, bottom, right + period, top)])


def parse_crs(value: object, parameter: Parameter) -> CRS:
    """Return `value` as a CRS, or raise a UsageError that names `parameter`."""
    try:
        with translate_gdal_errors("invalid CRS", ""):
            return CRS.from_user_input(value)
    except (ValueError, SrcliError) as error:
        expected = "a code such as EPSG:4326, a PROJ string or WKT"
        raise UsageError(parameter, f" has the unknown CRS {value!r}; expected {expected}") from error


def _crosses_antimeridian(ring: shapely.LinearRing, turn: float) -> bool:
    """Return whether an edge such as 179 to -179 degrees is meant to be 2 degrees long and not 358.

    RFC 7946 says 358, but many tools write rings that cross the antimeridian in this way. A ring is taken to cross it
    if its jumps are short and it is more compact when read so, which a box around most of the globe is not.
    """
    steps = np.abs(np.diff(shapely.get_coordinates(ring)[:, 0]))
    jumps = turn - steps[steps > turn / 2]
    conforms = ring.is_simple and ring.is_ccw
    if jumps.min() <= 0 or jumps.max() > turn * (MAX_RFC_JUMP_TURNS if conforms else MAX_JUMP_TURNS):
        return False
    literal, unwrapped = shapely.Polygon(ring), unwrap_ring(ring, turn)
    return not ring.is_simple or unwrapped.area / unwrapped.length**2 > literal.area / literal.length**2


def _subdivide(polygon: shapely.Polygon) -> Iterator[shapely.Polygon]:
    """Halve `polygon` along pixel edges, where no pixel center lies, until each piece has few vertices."""
    if shapely.get_num_coordinates(polygon) <= MAX_PIECE_VERTICES:
        yield polygon
        return
    left, top, right, bottom = polygon.bounds
    if max(right - left, bottom - top) <= 2:
        yield polygon
        return
    if right - left > bottom - top:
        middle = round((left + right) / 2)
        halves = (left - 1, top - 1, middle, bottom + 1), (middle, top - 1, right + 1, bottom + 1)
    else:
        middle = round((top + bottom) / 2)
        halves = (left - 1, top - 1, right + 1, middle), (left - 1, middle, right + 1, bottom + 1)
    for half in halves:
        for piece in clip_polygons(np.array([polygon]), half):
            yield from _subdivide(piece)


def _apply_affine[Geometry](geometry: Geometry, transform: Affine) -> Geometry:
    a, b, c, d, e, f = transform[:6]
    return shapely.transform(geometry, lambda points: points @ np.array([[a, d], [b, e]]) + (c, f))


def _to_box(window: Window) -> Box:
    return window.left, window.top, window.right, window.bottom
