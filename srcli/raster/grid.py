"""Pixel grids, and mappings between them."""

import math
from dataclasses import dataclass, field, replace
from fractions import Fraction
from typing import NamedTuple, Self

import numpy as np
from affine import Affine
from rasterio import warp
from rasterio.crs import CRS
from rasterio.transform import array_bounds

from srcli.errors import SrcliError
from srcli.raster.data import Array
from srcli.raster.georeference import Georeference
from srcli.raster.sensor_models import fit_pixel_transform
from srcli.raster.windows import Window

PIXEL_TOLERANCE = 1e-3
"""In pixels. Transforms are often stored as rounded decimals, which must not add or shift a row."""
SNAP_TOLERANCE = 0.02
"""In pixels. A grid whose lines are all this close to another's is treated as aligned with it."""
MAX_SKEW = 0.1
"""In pixels, accumulated over a raster. Grids that are rotated by more cannot be mapped axis by axis."""


@dataclass(frozen=True)
class Grid:
    """A pixel grid: its size, and its georeference (a CRS with a transform, GCPs or RPCs)."""

    height: int
    width: int
    georeference: Georeference = field(default_factory=Georeference, kw_only=True)

    @property
    def crs(self) -> CRS | None:
        """The coordinate reference system, if any."""
        return self.georeference.crs

    @property
    def transform(self) -> Affine | None:
        """The affine transform from (column, row) to (x, y), if any."""
        return self.georeference.transform

    @property
    def window(self) -> Window:
        """The window of the whole grid."""
        return Window(0, 0, self.height, self.width)

    @property
    def resolution(self) -> tuple[float, float]:
        """A pixel's height and width in CRS units. Raises `SrcliError` if the grid has no transform."""
        transform = self._require_transform()
        return math.hypot(transform.b, transform.e), math.hypot(transform.a, transform.d)

    @property
    def bounds(self) -> tuple[float, ...]:
        """The left, bottom, right and top in CRS units. Raises `SrcliError` if the grid has no transform."""
        return tuple(array_bounds(self.height, self.width, self._require_transform()))

    def crop_and_scale(
        self, window: Window, scale_y: Fraction | int = 1, scale_x: Fraction | int | None = None
    ) -> Self:
        """Return the grid that covers a window at another resolution. A partial last pixel counts as a whole one.

        Args:
            window: The part of this grid to cover.
            scale_y: New rows per row of this grid.
            scale_x: New columns per column of this grid; by default `scale_y`.
        """
        scale_y, scale_x = Fraction(scale_y), Fraction(scale_x or scale_y)
        return replace(
            self,
            height=math.ceil(window.height * scale_y - PIXEL_TOLERANCE),
            width=math.ceil(window.width * scale_x - PIXEL_TOLERANCE),
            georeference=self.georeference.crop_and_scale(window.top, window.left, scale_y, scale_x),
        )

    def project_corners(self, window: Window, target: "Grid") -> Array:
        """Locate the corners of a window on another grid.

        Args:
            window: A window of this grid.
            target: The other grid, in any CRS.

        Returns:
            The (row, column) on `target` of the top-left, top-right, bottom-left and bottom-right corners.

        Raises:
            SrcliError: Either grid has no transform.
        """
        columns, rows = np.array([window.left, window.right] * 2), np.repeat([window.top, window.bottom], 2)
        xs, ys = self._require_transform() * (columns, rows)
        if self.crs != target.crs:
            xs, ys = map(np.array, warp.transform(self.crs, target.crs, xs, ys))
        return np.stack((~target._require_transform() * (xs, ys))[::-1], 1)

    def project_window(self, window: Window, target: "Grid") -> Window:
        """Return the smallest window of `target` that contains the corners of `window`. It may exceed `target`."""
        corners = self.project_corners(window, target).round(3)
        return Window(*map(math.floor, corners.min(0)), *map(math.ceil, corners.max(0)))

    def _require_transform(self) -> Affine:
        if self.transform is None:
            raise SrcliError("has no transform to map coordinates; georeference it first")
        return self.transform


class NativeGrid(NamedTuple):
    """The pixels that a band was measured on, in pixels of its raster's `Grid`.

    Attributes:
        top: The row of the top edge of any native pixel.
        left: The column of its left edge.
        height: A native pixel's height.
        width: A native pixel's width.
    """

    top: float
    left: float
    height: float
    width: float

    def get_center_indexes(self, window: Window) -> tuple[Array, Array]:
        """Return the rows and columns, relative to `window`, at which to sample each native pixel once.

        These are the centers, clipped to `window`, of the native pixels that contain the center of one of its pixels.
        """
        return (
            _get_center_indexes(window.height, self.top - window.top, self.height),
            _get_center_indexes(window.width, self.left - window.left, self.width),
        )


class Upsampling(NamedTuple):
    """How a band was brought from larger native pixels to its raster's grid.

    Attributes:
        ratios: The approximate height and width of a native pixel, in pixels of the raster.
        grid: The native grid, if it is parallel to the raster's and regular throughout.
        is_interpolated: Whether the pixels were interpolated instead of repeated. The offset of `grid` is then unknown.
        is_stated: Whether the user gave the native resolution.
    """

    ratios: tuple[float, ...]
    grid: NativeGrid | None = None
    is_interpolated: bool = False
    is_stated: bool = False


ROTATION = Upsampling((1, 1))
"""A reprojection that kept the pixel size, so that pixels are displaced and not repeated."""


def _get_center_indexes(length: int, edge: float, step: float) -> Array:
    start = round(edge + step * math.floor((0.5 - edge) / step), 6)
    count = math.floor((length - 0.5 - start) / step) + 1
    return np.floor(start + step * (np.arange(count) + 0.5)).astype(np.intp).clip(0, length - 1)


class AxisMapping(NamedTuple):
    """The rows, or the columns, of a source grid in pixels of a target grid.

    Attributes:
        start: The position of the source's first edge.
        step: The size of a source pixel; negative if the two axes have opposite directions.
        length: The number of source pixels.
    """

    start: float
    step: float
    length: int

    def get_covered_range(self, target_length: int) -> tuple[int, int]:
        """Return the range of target indexes that the source covers, on an axis of `target_length` pixels.

        Grids that do not nest end slightly apart, so an end within one source pixel of the target's extends to it.
        """
        low, high = sorted((self.start, self.start + self.step * self.length))
        tolerance = abs(self.step) - PIXEL_TOLERANCE
        first = 0 if abs(low) < tolerance else math.floor(low + 0.5)
        return first, target_length if abs(high - target_length) < tolerance else round(high)

    def get_nearest_indexes(self, target_indexes: Array) -> Array:
        """Return the index of the source pixel that contains the center of each pixel in `target_indexes`."""
        centers = target_indexes + 0.5 - PIXEL_TOLERANCE
        return np.floor((centers - self.start) / self.step).astype(np.intp).clip(0, self.length - 1)


class GridMapping(NamedTuple):
    """The position of a source grid on a parallel target grid, for nearest-neighbor reads."""

    rows: AxisMapping
    columns: AxisMapping

    @classmethod
    def from_grids(cls, source: Grid, target: Grid) -> "GridMapping":
        """Return the mapping of `source` onto `target`.

        Grids with no transform are registered by their RPCs or GCPs, or else assumed to have the same extent.

        Raises:
            SrcliError: Only one grid has a transform, or no shift and scale on each axis maps one onto the other.
        """
        if source.crs and target.crs and source.crs != target.crs:
            raise SrcliError(f"is in {source.crs}, and another raster in {target.crs}; reproject one with gdalwarp")
        if source.transform is None and target.transform is None:
            if fit := fit_pixel_transform(source.georeference, source.height, source.width, target.georeference):
                return cls(_snap_axis(fit.f, fit.e, source.height), _snap_axis(fit.c, fit.a, source.width))
            step_y, step_x = target.height / source.height, target.width / source.width
            if abs(step_y - step_x) * min(source.height, source.width) > max(step_y, step_x):
                sizes = f"{source.width} x {source.height} pixels cannot cover {target.width} x {target.height}"
                raise SrcliError(f"has no transform, and its {sizes}; georeference both, or crop them to one extent")
            return cls(AxisMapping(0, step_y, source.height), AxisMapping(0, step_x, source.width))
        if source.transform is None or target.transform is None:
            raise SrcliError("cannot be aligned with the other rasters: only some have a transform; georeference all")
        step_x, skew_x, left, skew_y, step_y, top = (~target.transform * source.transform)[:6]
        if abs(skew_x) * source.height + abs(skew_y) * source.width > MAX_SKEW:
            raise SrcliError("is rotated relative to the other rasters; put them on parallel grids with gdalwarp")
        return cls(_snap_axis(top, step_y, source.height), _snap_axis(left, step_x, source.width))

    @property
    def pixel_area(self) -> float:
        """The area of a source pixel, in target pixels."""
        return abs(self.rows.step * self.columns.step)

    def map_native_grid(self, native_grid: NativeGrid | None) -> NativeGrid | None:
        """Return a source band's `native_grid` in target pixels, or None if its pixels are the target's."""
        top, left, height, width = native_grid or (0, 0, 1, 1)
        height, width = height * abs(self.rows.step), width * abs(self.columns.step)
        top, left = self.rows.start + top * self.rows.step, self.columns.start + left * self.columns.step
        mapped = NativeGrid(top % height, left % width, height, width)
        return None if mapped == (0, 0, 1, 1) else mapped

    def get_covered_window(self, target: Grid) -> Window:
        """Return the window of `target` that the source covers. It may exceed `target`."""
        top, bottom = self.rows.get_covered_range(target.height)
        left, right = self.columns.get_covered_range(target.width)
        return Window(top, left, bottom, right)


def _snap_axis(start: float, step: float, length: int) -> AxisMapping:
    """Round `start` and `step` to integers where that moves no pixel by more than `SNAP_TOLERANCE`."""
    is_integer_step = abs(step - round(step)) * length < SNAP_TOLERANCE
    start = round(start) if abs(start - round(start)) < SNAP_TOLERANCE else round(start, 3)
    return AxisMapping(start, round(step) if is_integer_step else step, length)
