"""Samples windows of a raster, so that decisions made once from them apply to all of its tiles."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from srcli.raster.data import Array, RasterData, mask_non_finite
from srcli.raster.windows import Window

WindowReader = Callable[[Window], RasterData]

MAX_UNSAMPLED_PIXELS, MAX_UNSAMPLED_VALUES = 600**2, 1 << 22
"""A raster within both limits is read whole instead of sampled."""
MAX_MULTISPECTRAL_BANDS = 32
"""A raster with more bands gets fewer and smaller windows, which bounds the sample's memory."""


def spread_windows(window: Window, size: int, count_per_axis: int) -> list[Window]:
    """Return up to `count_per_axis` squared disjoint squares of `size` pixels, evenly spaced over `window`."""

    def get_starts(first: int, length: int) -> list[int]:
        count = max(1, min(count_per_axis, length // size))
        return [first + max(0, (2 * index + 1) * length // (2 * count) - size // 2) for index in range(count)]

    tops, lefts = get_starts(window.top, window.height), get_starts(window.left, window.width)
    return [Window(top, left, top + size, left + size).intersection(window) for top in tops for left in lefts]


def sample_windows(
    read: WindowReader, extent: Window, size: int, count: int, aligned: bool = False
) -> list[tuple[Window, RasterData]]:
    """Read disjoint square windows whose valid pixels vary, searching more densely until enough are found.

    Args:
        read: Reads any window of the raster.
        extent: The window to search.
        size: The size of each window, in pixels.
        count: The most windows to return.
        aligned: Whether windows start at multiples of `size`.

    Returns:
        The windows with their pixels.
    """
    found: dict[Window, RasterData] = {}
    visited: set[Window] = set()
    for count_per_axis in (round(count**0.5), 8, 32):
        for window in spread_windows(extent, size, count_per_axis):
            if aligned:
                top, left = window.top // size * size, window.left // size * size
                window = Window(top, left, top + size, left + size).intersection(extent)
            if window in visited or any(window.intersection(other).area for other in found):
                continue
            visited.add(window)
            if has_variation(pixels := read(window)):
                found[window] = pixels
            if len(found) == count:
                return list(found.items())
    return list(found.items())


def has_variation(pixels: RasterData) -> bool:
    """Return whether any band of `pixels` has two different valid values."""
    valid_values = (data[mask] for data, mask in zip(pixels.data, pixels.full_mask, strict=True))
    return any(values.size and values.min() < values.max() for values in valid_values)


@dataclass(frozen=True)
class RasterSample:
    """The input of `srcli.raster.detection`.

    Attributes:
        windows: The sampled pixels by window.
        extent: The window of the whole raster.
        read: Reads any other window.
    """

    windows: dict[Window, RasterData]
    extent: Window
    read: WindowReader

    @classmethod
    def from_reader(
        cls, read: WindowReader, extent: Window, band_count: int, has_slow_blocks: bool = False
    ) -> "RasterSample":
        """Return a sample of a raster, with windows aligned so that each lies in one block of the file.

        Args:
            read: Reads any window of the raster.
            extent: The window of the whole raster.
            band_count: The number of bands that `read` returns.
            has_slow_blocks: Whether blocks are slow to fetch or decode, so that fewer should be read.
        """

        # Collar detection reads the same four corners for each band.
        @lru_cache(4)
        def read_finite(window: Window) -> RasterData:
            return mask_non_finite(read(window))

        if extent.area <= MAX_UNSAMPLED_PIXELS and extent.area * band_count <= MAX_UNSAMPLED_VALUES:
            return cls({extent: read_finite(extent)}, extent, read_finite)
        is_hyperspectral = band_count > MAX_MULTISPECTRAL_BANDS
        size, count = 64 if is_hyperspectral else 128, 4 if has_slow_blocks or is_hyperspectral else 16
        return cls(dict(sample_windows(read_finite, extent, size, count, aligned=True)), extent, read_finite)

    def select_bands(self, bands: list[int]) -> "RasterSample":
        """Return the sample of the bands with the indexes `bands`."""
        windows = {window: pixels.select_bands(bands) for window, pixels in self.windows.items()}
        return RasterSample(windows, self.extent, lambda window: self.read(window).select_bands(bands))

    def get_valid_values(self) -> Array:
        """Return the valid values of all bands and windows as one flat array."""
        parts = [p.data.ravel() if p.valid_mask is None else p.data[p.valid_mask] for p in self.windows.values()]
        return np.concatenate(parts) if parts else np.empty(0)

    @property
    def has_variation(self) -> bool:
        """Whether any window has two different valid values in one band."""
        return any(map(has_variation, self.windows.values()))
