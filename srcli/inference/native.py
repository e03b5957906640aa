"""A tile's input with each band on its native grid, so that low-resolution pixels are not repeated and decimated."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import numpy as np

from srcli.inference.band_sets import LrBandSet
from srcli.models.guided.operators import replicate
from srcli.raster.data import Array, RasterData
from srcli.raster.grid import NativeGrid
from srcli.raster.metadata import RasterMetadata
from srcli.raster.windows import Window

NativeReader = Callable[[Window], dict[NativeGrid | None, RasterData]]
"""The signature of `RasterReader.read_native`."""


@dataclass(frozen=True)
class NativeBands:
    """The bands of a window that has no invalid pixels, each at its native resolution."""

    window: Window
    band_groups: dict[NativeGrid | None, list[int]]
    """The band indexes on each grid, as in `RasterMetadata.native_groups`."""
    arrays: dict[NativeGrid | None, Array]
    """The pixels of each group. They are padded to a shape that depends only on the window's size, for batching."""

    @classmethod
    def read(cls, read_native: NativeReader, metadata: RasterMetadata, window: Window) -> Self | None:
        """Return `window` of the raster with `metadata`, read by `read_native`, or None if a pixel is invalid.

        Nodata is filled by distance on the common grid, so a window with invalid pixels must be read on that grid.
        """
        groups = read_native(window)
        if any(group.valid_mask is not None for group in groups.values()):
            return None
        arrays = {grid: _pad_to_max_size(group.data, grid, window) for grid, group in groups.items()}
        return cls(window, metadata.native_groups, arrays)

    @property
    def planes(self) -> dict[int, Array]:
        """Each band by its index."""
        groups = self.band_groups.items()
        return {band: plane for grid, bands in groups for band, plane in zip(bands, self.arrays[grid], strict=True)}

    def upsample_band(self, band: int) -> Array:
        """Return the band at index `band` on the window's grid, by nearest neighbor."""
        grid = next(grid for grid, bands in self.band_groups.items() if band in bands)
        if grid is None:
            return self.planes[band]
        rows, columns = (replicate(axis).numpy() for axis in LrBandSet(grid, [band]).build_grid(self.window))
        return self.planes[band].take(columns, 1).take(rows, 0)


def _pad_to_max_size(values: Array, grid: NativeGrid | None, window: Window) -> Array:
    if grid is None:
        return values
    height, width = int(window.height / grid.height) + 2, int(window.width / grid.width) + 2
    return np.pad(values, ((0, 0), (0, height - values.shape[1]), (0, width - values.shape[2])), mode="edge")
