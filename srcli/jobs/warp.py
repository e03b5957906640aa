"""Resamples an upscaled raster to another grid with GDAL's warper, one window at a time.

A window does not depend on how the output is divided: the kernel's scale is fixed for the scene, the source is read
with the kernel's margin, and the coordinate transformation is almost exact.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache
from itertools import product
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from affine import Affine
from rasterio.crs import CRS
from rasterio.enums import ColorInterp, Resampling
from rasterio.warp import reproject

from srcli.jobs.projection import get_longitude_period, sample_pixels, to_map_coordinates, to_pixel_coordinates
from srcli.raster.data import Array, RasterData, saturate_cast
from srcli.raster.env import translate_gdal_errors
from srcli.raster.grid import Grid
from srcli.raster.metadata import Band, RasterMetadata
from srcli.raster.nodata import move_off_nodata, read_masking_fill
from srcli.raster.sampling import WindowReader
from srcli.raster.windows import Window
from srcli.raster.writers.tiff_blocks import get_chunk_size

if TYPE_CHECKING:
    from srcli.jobs.geometry import PixelGeometry

TOLERANCE_PIXELS = 1e-4
"""The error of GDAL's approximate transformer. In a 16-bit image, its default of 0.125 changed values by up to 139,
and this by 0.12, at a fifth of the exact transformer's cost."""
TIE_SHIFT_PIXELS = 1e-6
"""Puts a pixel center that is exactly on a source pixel's edge into the later pixel, whatever the rounding errors."""
CUBIC_RADIUS = 2
SAMPLES_PER_AXIS = 33
MAX_SOURCE_AREA_RATIO, MIN_SPLIT_SIZE = 6, 16
"""A window is split if its source is this many times as large as a chunk, as near a pole or the antimeridian."""
PLACEHOLDER_CRS = "EPSG:3857"
"""Stands for both CRSs if they are equal or absent."""


@dataclass(frozen=True)
class Warp:
    """How an upscaled raster is resampled.

    Attributes:
        kernel_scale: Target pixels per source pixel along the source's y and x. Below 1, the kernel is widened.
        scale: The requested scale, or else the larger number of target pixels per pixel of the original input.
        cutline: The polygons on the target grid outside which pixels are invalid.
    """

    kernel_scale: tuple[float, float]
    scale: float
    cutline: "PixelGeometry | None" = None

    @property
    def margin(self) -> int:
        """The distance, in source pixels, from which a pixel can affect the result."""
        return math.ceil(CUBIC_RADIUS / min(1, *self.kernel_scale)) + 2


class _WarpPart(NamedTuple):
    """A window of the target, and the window of the source that it is resampled from."""

    window: Window
    source_window: Window
    shift: float
    """The whole turns around the globe, in the source CRS's units, from the target's x to the source's."""
    is_interior: bool
    """Whether the source certainly covers every pixel."""


class WarpedReader:
    """Reads a raster on another grid: measurements by cubic convolution, and all else by nearest neighbor."""

    def __init__(self, read: WindowReader, source: RasterMetadata, target: Grid, warp: Warp) -> None:
        """Create a reader.

        Args:
            read: Returns a window of the source with its mask band, on any thread.
            source: The source's metadata, whose bands and nodata value are the result's too.
            target: The grid to read on.
            warp: The kernel and the cutline.
        """
        self._read_source, self._source, self._target, self._warp = read, source, target, warp
        self._chunk_size = get_chunk_size(source)
        self._period = None if source.transform is None else get_longitude_period(source.crs)
        self._crs_wkts = [CRS.from_string(PLACEHOLDER_CRS).to_wkt()] * 2
        if source.crs != target.crs:
            self._crs_wkts = [crs.to_wkt(version="WKT2_2019") for crs in (source.crs, target.crs) if crs]
        fill = [0 if band.color_interp == ColorInterp.alpha else source.nodata or 0 for band in source.bands]
        self._fill_values = np.array(fill, source.dtype)[:, None, None]

    def read(self, window: Window) -> RasterData:
        """Return `window` of the target grid. Thread-safe."""
        values = np.empty((len(self._source.bands), window.height, window.width), self._source.dtype)
        values[:], valid_mask = self._fill_values, np.zeros((window.height, window.width), bool)
        inside = self._warp.cutline.rasterize(window) if self._warp.cutline else np.ones(valid_mask.shape, bool)
        with translate_gdal_errors("cannot be warped", "check its CRS and the output's"):
            for chunk in window.subdivide(self._chunk_size):
                parts = self._find_sources(chunk) if inside[chunk.relative_to(window).slices].any() else ()
                for part in parts:
                    slices = part.window.relative_to(window).slices
                    warped, is_covered, is_valid = self._warp_part(*part)
                    is_copied = inside[slices] & is_covered
                    np.copyto(values[:, *slices], warped, where=True if is_copied.all() else is_copied)
                    valid_mask[slices] |= is_copied & is_valid
        return RasterData(values, None if valid_mask.all() else np.broadcast_to(valid_mask, values.shape))

    def _find_sources(self, window: Window) -> Iterator[_WarpPart]:
        """Yield parts that together cover what the source has of the target's `window`."""
        source = self._source
        xs, ys = to_map_coordinates(self._target, *sample_pixels(window, SAMPLES_PER_AXIS), source.crs)
        if np.isnan(xs).all():
            return
        shifts = [0.0]
        if self._period and source.transform:
            center_x, _ = source.transform * (source.width / 2, source.height / 2)
            shifts = (np.unique(np.rint((center_x - xs[~np.isnan(xs)]) / self._period)) * self._period).tolist()
        windows = {shift: self._get_source_window(*to_pixel_coordinates(source, xs + shift, ys)) for shift in shifts}
        is_large = max(found.area for found in windows.values()) > MAX_SOURCE_AREA_RATIO * self._chunk_size**2
        if is_large and (size := max(window.height, window.width)) > MIN_SPLIT_SIZE:
            for part in window.subdivide(2 ** math.ceil(math.log2(size) - 1)):
                yield from self._find_sources(part)
        else:
            for shift, found in windows.items():
                is_interior = found.pad(1).intersection(source.window) == found.pad(1) and not np.isnan(xs).any()
                if found.area:
                    yield _WarpPart(window, found, shift, is_interior)

    def _get_source_window(self, columns: Array, rows: Array) -> Window:
        """Return the source window around sampled points, with a margin for the curvature between them."""
        ends = []
        for values in (rows, columns):
            # At the edge of a projection's domain, the last point may be a whole step short.
            order, factor = (1, 4) if np.isnan(values).any() else (2, 1)
            steps = np.concatenate([np.diff(values, order, axis).ravel() for axis in (0, 1)])
            margin = self._warp.margin + factor * np.fmax.reduce(np.abs(steps), initial=0)
            ends.append((math.floor(np.nanmin(values) - margin), math.ceil(np.nanmax(values) + margin)))
        (top, bottom), (left, right) = ends
        return Window(top, left, bottom, right).intersection(self._source.window)

    def _warp_part(
        self, window: Window, source_window: Window, shift: float, is_interior: bool
    ) -> tuple[Array, Array, Array]:
        """Return the values in `window`, where the source covers it, and where any band is valid."""
        metadata, pixels = self._source, read_masking_fill(self._read_declared, source_window, self._source)
        arguments = self._build_warp_arguments(window, source_window, shift)

        def warp_values(values: Array, resampling: Resampling, fill: float = 0, **options: Any) -> Array:
            result = np.full((len(values), window.height, window.width), fill, values.dtype)
            reproject(np.ascontiguousarray(values), result, resampling=resampling, **arguments, **options)
            return result

        @cache
        def get_indexes() -> Array:
            """Return each pixel's nearest source pixel, as a flat index; -1 outside the source."""
            indexes = np.arange(source_window.area, dtype=np.int32).reshape(1, source_window.height, -1)
            return warp_values(indexes, Resampling.nearest, -1)[0]

        def take_nearest(plane: Array) -> Array:
            return np.ravel(plane).take(get_indexes())

        continuous = [index for index, band in enumerate(metadata.bands) if band.is_continuous]
        values = np.empty((len(metadata.bands), window.height, window.width), metadata.dtype)
        if continuous and pixels.valid_mask is None:
            values[continuous] = warp_values(pixels.data[continuous], Resampling.cubic)
        elif continuous and pixels.full_mask.any():
            masked = pixels.data[continuous].astype(np.promote_types(metadata.dtype, np.float32))
            masked[~pixels.full_mask[continuous]] = np.nan
            warped = warp_values(masked, Resampling.cubic, np.nan, src_nodata=np.nan, UNIFIED_SRC_NODATA="NO")
            for index, plane in zip(continuous, warped, strict=True):
                if (is_missing := np.isnan(plane)).any():
                    np.copyto(plane, take_nearest(pixels.data[index]), where=is_missing)
                values[index] = saturate_cast(plane, metadata.dtype)
        for index, (band, plane, source_plane) in enumerate(zip(metadata.bands, values, pixels.data, strict=True)):
            if not band.is_continuous:
                plane[:] = take_nearest(source_plane) if np.ptp(source_plane) else source_plane[0, 0]
                continue
            if pixels.full_mask[index].any():
                _constrain_values(plane, source_plane, get_indexes, band, metadata)
            if not pixels.full_mask[index].all():
                np.copyto(plane, take_nearest(source_plane), where=~take_nearest(pixels.full_mask[index]))
        declared_mask = pixels.unprotect().valid_mask
        is_covered = np.array(True) if is_interior else get_indexes() >= 0
        return values, is_covered, np.array(True) if declared_mask is None else take_nearest(declared_mask.any(0))

    def _read_declared(self, window: Window) -> RasterData:
        pixels, metadata = self._read_source(window), self._source
        if metadata.nodata is not None:
            pixels = pixels.invalidate(pixels.data == metadata.dtype.type(metadata.nodata))
        for band, plane in zip(metadata.bands, pixels.data, strict=True):
            pixels = pixels.invalidate(plane == 0) if band.color_interp == ColorInterp.alpha else pixels
        return pixels

    def _build_warp_arguments(self, window: Window, source_window: Window, shift: float) -> dict[str, Any]:
        source, target = (
            Grid(grid.height, grid.width, georeference=grid.georeference).crop_and_scale(part).georeference
            for grid, part in ((self._source, source_window), (self._target, window))
        )
        if source.transform is not None:
            tie_shift = Affine.translation(-TIE_SHIFT_PIXELS, -TIE_SHIFT_PIXELS)
            source = replace(source, transform=Affine.translation(-shift, 0) * source.transform * tie_shift)
        scale_y, scale_x = (min(1, scale) for scale in self._warp.kernel_scale)
        # A CRS object must not be used by two threads at once.
        source_crs, target_crs = map(CRS.from_wkt, self._crs_wkts)
        return {
            "src_transform": source.transform,
            "gcps": list(source.gcps) or None,
            "src_crs": source_crs,
            "dst_transform": target.transform,
            "dst_crs": target_crs,
            "tolerance": TOLERANCE_PIXELS,
            "init_dest_nodata": False,
            "XSCALE": scale_x,
            "YSCALE": scale_y,
        }


def _constrain_values(
    plane: Array, source: Array, get_indexes: Callable[[], Array], band: Band, metadata: RasterMetadata
) -> None:
    """Stop the overshoot in `plane` at limits that `source` respects nearby, and move it off reserved values."""
    low, high = band.value_range
    minimum, maximum = float(np.fmin.reduce(plane, None)), float(np.fmax.reduce(plane, None))
    zero = band.physical_zero if metadata.dtype.kind == "f" else math.ceil(band.physical_zero - 1e-6)
    for limit, is_beyond in ((low, np.less), (zero, np.less), (high, np.greater)):
        if is_beyond(minimum, limit) or is_beyond(maximum, limit):
            nearest = np.ravel(source).take(get_indexes())
            rows, columns = (is_beyond(plane, limit) & ~is_beyond(nearest, limit)).nonzero()
            source_rows, source_columns = np.divmod(get_indexes()[rows, columns], source.shape[1])
            is_overshoot = np.ones(len(rows), bool)
            for row_step, column_step in product((-1, 0, 1), repeat=2):
                neighbor_rows = (source_rows + row_step).clip(0, source.shape[0] - 1)
                neighbors = source[neighbor_rows, (source_columns + column_step).clip(0, source.shape[1] - 1)]
                is_overshoot &= ~is_beyond(neighbors, limit) | (neighbors == metadata.nodata)
            plane[rows[is_overshoot], columns[is_overshoot]] = limit
    for value in metadata.get_reserved_values(band):
        if math.isfinite(value) and (minimum - 1 <= value <= maximum + 1 or value in (low, zero, high)):
            move_off_nodata(plane, value, lambda *index: np.ravel(source).take(get_indexes()[index]))
