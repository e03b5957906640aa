"""Pixel arrays with their validity masks, and data type conversions."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from srcli.raster.windows import Window

Array = NDArray[Any]

MIN_FILL_AREA = 9
"""The fewest connected pixels that count as undeclared fill. Smaller groups of zeros occur in shadows."""
MAX_VALID_FLOAT = np.float32(3e38)
"""Just below the float32 maximum, which many tools write as nodata, rounded in various ways."""


@dataclass(frozen=True)
class RasterData:
    """The pixels of a window.

    Attributes:
        data: Values of shape (bands, height, width), in the file's data type.
        valid_mask: Booleans of the same shape: the pixels that may be blended with their neighbors. None if all may.
        fill_mask: The pixels that `valid_mask` excludes although the file declares them valid, such as detected fill.
            An output keeps their values, and does not mask them. None if there are none.
    """

    data: Array
    valid_mask: Array | None = None
    fill_mask: Array | None = None

    @staticmethod
    def from_tiles(window: Window, tiles: Iterable[tuple[Window, "RasterData"]]) -> "RasterData":
        """Return a copy of `window`, assembled from `tiles`: (window, pixels) pairs that together cover it."""
        parts = [
            (overlap.relative_to(window).slices, pixels.crop(overlap.relative_to(tile_window)))
            for tile_window, pixels in tiles
            if (overlap := window.intersection(tile_window)).area
        ]
        first = parts[0][1].data
        data = np.empty((len(first), window.height, window.width), first.dtype)
        valid_mask = np.ones(data.shape, bool) if any(part.valid_mask is not None for _, part in parts) else None
        fill_mask = np.zeros(data.shape, bool) if any(part.fill_mask is not None for _, part in parts) else None
        for slices, pixels in parts:
            data[:, *slices] = pixels.data
            if valid_mask is not None:
                valid_mask[:, *slices] = pixels.full_mask
            if fill_mask is not None and pixels.fill_mask is not None:
                fill_mask[:, *slices] = pixels.fill_mask
        return RasterData(data) if valid_mask is None or valid_mask.all() else RasterData(data, valid_mask, fill_mask)

    @property
    def window(self) -> Window:
        """The window of the whole array, with its origin at (0, 0)."""
        return Window(0, 0, *self.data.shape[1:])

    @property
    def full_mask(self) -> Array:
        """`valid_mask`, or a read-only array of True if that is None."""
        return np.broadcast_to(np.True_, self.data.shape) if self.valid_mask is None else self.valid_mask

    def map_arrays(self, function: Callable[[Array], Array]) -> "RasterData":
        """Return the pixels with `function`, which selects or rearranges elements, applied to the data and masks."""
        masks = (None if mask is None else function(mask) for mask in (self.valid_mask, self.fill_mask))
        return RasterData(function(self.data), *masks)

    def crop(self, window: Window) -> "RasterData":
        """Return a view of `window`."""
        return self.map_arrays(lambda array: array[:, *window.slices])

    def select_bands(self, bands: list[int]) -> "RasterData":
        """Return a copy of the bands with the zero-based indexes `bands`."""
        return self.map_arrays(lambda array: array[bands])

    def take(self, rows: Array, columns: Array) -> "RasterData":
        """Return a copy of the pixels at every combination of the indexes `rows` and `columns`."""
        return self.map_arrays(lambda array: array.take(columns, 2).take(rows, 1))

    def fill_invalid(self, nodata: float) -> "RasterData":
        """Return the pixels with `nodata` in every one that is declared invalid."""
        if (declared_mask := self.unprotect().valid_mask) is None:
            return self
        return replace(self, data=np.where(declared_mask, self.data, self.data.dtype.type(nodata)))

    def invalidate(self, invalid_mask: Array) -> "RasterData":
        """Return the pixels, additionally declared invalid where `invalid_mask` is True."""
        if not invalid_mask.any():
            return self
        fill_mask = None if self.fill_mask is None else self.fill_mask & ~invalid_mask
        # NumPy does not vectorize `&` with `full_mask`'s broadcast scalar.
        valid_mask = ~np.broadcast_to(invalid_mask, self.data.shape)
        return RasterData(self.data, valid_mask if self.valid_mask is None else valid_mask & self.valid_mask, fill_mask)

    def protect(self, mask: Array) -> "RasterData":
        """Return the pixels, with the valid ones in `mask` moved to `fill_mask`, so that they are not blended."""
        if not mask.any():
            return self
        valid_mask = self.invalidate(mask).full_mask
        return RasterData(self.data, valid_mask, self.unprotect().full_mask & ~valid_mask)

    def unprotect(self) -> "RasterData":
        """Return the pixels with the validity that their file declares: those in `fill_mask` are valid again."""
        if self.fill_mask is None:
            return self
        declared_mask = self.full_mask | self.fill_mask
        return RasterData(self.data, None if declared_mask.all() else declared_mask)

    def fill_nearest(self) -> Array:
        """Return `data` with each invalid value replaced by the nearest valid one, or by 0 if its band has none."""
        if self.valid_mask is None:
            return self.data
        from scipy import ndimage

        filled = np.zeros_like(self.data)
        previous_mask, nearest = None, ()
        for index, mask in enumerate(self.valid_mask):
            if mask.all():
                filled[index] = self.data[index]
            elif mask.any():
                if previous_mask is None or not np.array_equal(previous_mask, mask):
                    previous_mask = mask
                    nearest = tuple(ndimage.distance_transform_edt(~mask, return_distances=False, return_indices=True))
                filled[index] = self.data[index][nearest]
        return filled


def mask_non_finite(pixels: RasterData) -> RasterData:
    """Return `pixels` with NaN and magnitudes from `MAX_VALID_FLOAT` up marked invalid, whatever nodata is."""
    if pixels.data.dtype.kind != "f":
        return pixels
    return pixels.invalidate(~(np.abs(pixels.data) < MAX_VALID_FLOAT))


def saturate_cast(values: Array, dtype: np.dtype[Any]) -> Array:
    """Return `values` converted to `dtype`, rounded and clipped to its range if it is an integer type."""
    if dtype.kind == "f":
        return values.astype(dtype)
    return np.rint(values).clip(np.iinfo(dtype).min, np.iinfo(dtype).max).astype(dtype)


def can_represent(dtype: np.dtype[np.generic], value: float) -> bool:
    """Return whether `dtype` can store `value`: exactly for an integer type, without overflow for a float type."""
    if dtype.kind == "f":
        with np.errstate(over="ignore"):
            return bool(np.isfinite(np.array(value).astype(dtype)) == np.isfinite(value))
    limits = np.iinfo(dtype.name)
    return float(value).is_integer() and limits.min <= value <= limits.max
