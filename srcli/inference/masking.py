"""Gives a result exactly the valid-data mask of its input."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from srcli.inference.tiling import ScaleFactor
from srcli.raster.data import Array, RasterData
from srcli.raster.metadata import RasterMetadata
from srcli.raster.nodata import get_nodata_step, move_off_nodata
from srcli.raster.windows import Window


@dataclass(frozen=True)
class NearestIndex:
    """Nearest-neighbor resampling from the input window `source` to the output window `target`."""

    target: Window
    source: Window
    scale_factor: ScaleFactor

    @cached_property
    def indexes(self) -> list[Array]:
        """The source row of each target row, and the source column of each target column."""
        axes = zip(self.scale_factor.compute_input_centers(self.target), self.source.ranges, strict=True)
        return [np.minimum(centers.astype(int), end - 1) - start for centers, (start, end) in axes]

    def resample(self, values: Array) -> Array:
        """Return `values` (..., H, W), which cover `source`, resampled to `target`."""
        rows, columns = self.indexes
        return values.take(columns, -1).take(rows, -2)


def upsample_nearest(values: Array, scale: int) -> Array:
    """Return `values` (..., H, W) with each pixel repeated `scale` times along both axes."""
    return values.repeat(scale, -1).repeat(scale, -2)


def restore_valid_mask(
    values: Array,
    source: RasterData,
    metadata: RasterMetadata,
    nearest: NearestIndex | None = None,
    value_ranges: Mapping[int, Sequence[float]] | None = None,
) -> RasterData:
    """Copy the input's values into a result's invalid and protected pixels, and move others off reserved values.

    Args:
        values: The result (C, H, W), which is modified in place.
        source: The input.
        metadata: The result's metadata, which defines the reserved values, such as nodata.
        nearest: Maps `source` to `values`. By default they are on the same grid.
        value_ranges: The minimum and maximum of `values` by band index, where known. They can save a search.

    Returns:
        `values` with the validity that the input declares.
    """
    nearest = nearest or NearestIndex(source.window, source.window, ScaleFactor.from_scalar(1))
    bands = [i for i in range(len(metadata.bands)) if source.valid_mask is None or source.valid_mask[i].any()]
    avoid_reserved_values({i: values[i] for i in bands}, source.data.__getitem__, metadata, nearest, value_ranges)
    if source.valid_mask is None:
        return RasterData(values)

    def resample_mask(mask: Array) -> Array:
        # Bands usually share one mask, and hundreds of copies of it would be as large as the result.
        is_shared = bool((mask == mask[0]).all())
        return np.broadcast_to(nearest.resample(mask[: 1 if is_shared else None]), values.shape)

    valid_mask = resample_mask(source.valid_mask)
    for plane, source_plane, is_valid in zip(values, source.data, valid_mask, strict=True):
        np.copyto(plane, nearest.resample(source_plane), where=~is_valid, casting="unsafe")
    if source.fill_mask is None:
        return RasterData(values, valid_mask)
    declared_mask = source.unprotect().valid_mask
    return RasterData(values, None if declared_mask is None else resample_mask(declared_mask))


def avoid_reserved_values(
    planes: Mapping[int, Array],
    get_source: Callable[[int], Array],
    metadata: RasterMetadata,
    nearest: NearestIndex,
    value_ranges: Mapping[int, Sequence[float]] | None,
) -> None:
    """Move pixels off reserved values, toward their source pixel: a direction in which the dtype always has room.

    Args:
        planes: The result's bands by index, which are modified in place.
        get_source: Returns the input band at an index. It is called only if a pixel must move.
        metadata: The result's metadata, which defines the reserved values, such as nodata.
        nearest: Maps the input to the result.
        value_ranges: The minimum and maximum of `planes` by index, where known. They can save a search.
    """

    def get_source_pixels(index: int, rows: Array, columns: Array) -> Array:
        return get_source(index)[nearest.indexes[0][rows], nearest.indexes[1][columns]]

    for index, plane in planes.items():
        low, high = (value_ranges or {}).get(index, (-math.inf, math.inf))
        for value in metadata.get_reserved_values(metadata.bands[index]):
            if math.isfinite(value) and low - (step := get_nodata_step(value, plane.dtype)) <= value <= high + step:
                move_off_nodata(plane, value, partial(get_source_pixels, index))
