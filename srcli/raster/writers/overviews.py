"""Overviews: the mean of the valid pixels, or the nearest pixel for classes. Each level halves the one before it."""

from dataclasses import dataclass, field
from typing import Self, override

import numpy as np
import rasterio
from rasterio.enums import ColorInterp, Resampling
from rasterio.windows import Window as FloatWindow

from srcli.raster.data import RasterData
from srcli.raster.metadata import RasterMetadata
from srcli.raster.windows import Window
from srcli.raster.writers.block_store import BlockStore
from srcli.raster.writers.tiff_blocks import BLOCK_SIZE, BlockCodec, Blocks

HALF_BLOCK_SIZE = BLOCK_SIZE // 2


@dataclass(frozen=True)
class OverviewCodec(BlockCodec):
    """Adds a last plane with each block at half resolution, uncompressed, so that the image is never decompressed."""

    metadata: RasterMetadata = field(kw_only=True)

    @classmethod
    def from_even_size(cls, metadata: RasterMetadata) -> Self | None:
        """Return the codec for `metadata`, or None for an odd size, since overview pixels then straddle blocks."""
        if metadata.height % 2 or metadata.width % 2:
            return None
        return cls(len(metadata.bands), metadata.dtype.newbyteorder("<"), metadata.has_mask, metadata=metadata)

    @property
    @override
    def blocks_per_position(self) -> int:
        return super().blocks_per_position + 1

    @override
    def encode(self, pixels: RasterData) -> Blocks:
        height, width = pixels.data.shape[1:]
        half = _downsample(pixels, self.metadata, FloatWindow(0, 0, width, height), (height // 2, width // 2))
        parts = map(half.crop, half.window.subdivide(HALF_BLOCK_SIZE))
        extra = (part.data.tobytes() + part.full_mask[: self.has_mask].tobytes() for part in parts)
        return [*super().encode(pixels), *extra]


def read_overview(source: BlockStore, metadata: RasterMetadata, extent: Window, window: Window) -> RasterData:
    """Return a window of the overview of a raster. Thread-safe.

    Args:
        source: The raster's blocks.
        metadata: Its bands and nodata value.
        extent: The window of the whole overview.
        window: The window to return, which consists of whole blocks except at the edge.
    """
    if isinstance(source.codec, OverviewCodec):
        tiles = []
        for part, data in zip(
            window.subdivide(HALF_BLOCK_SIZE), source.read_blocks(window.scale(2), slice(-1, None)), strict=True
        ):
            values = np.frombuffer(data, metadata.dtype, len(metadata.bands) * part.area)
            pixels = RasterData(values.reshape(-1, part.height, part.width))
            valid_mask = np.frombuffer(data[values.nbytes :], bool).reshape(-1, part.height, part.width)
            tiles.append((part, pixels.invalidate(~valid_mask)))
        return RasterData.from_tiles(window, tiles)
    step_y, step_x = source.extent.height / extent.height, source.extent.width / extent.width
    top, left, bottom, right = exact = np.multiply(window, (step_y, step_x) * 2)
    covered = Window(*map(int, np.floor(exact[:2])), *map(int, np.ceil(exact[2:]))).intersection(source.extent)
    height, width = min(bottom, covered.bottom) - top, min(right, covered.right) - left
    source_window = FloatWindow(left - covered.left, top - covered.top, width, height)
    return _downsample(source.read(covered), metadata, source_window, (window.height, window.width))


def _downsample(
    pixels: RasterData, metadata: RasterMetadata, source_window: FloatWindow, shape: tuple[int, int]
) -> RasterData:
    """Return `source_window` of `pixels` resampled to `shape` by GDAL, which is much faster if all are valid."""
    nodata, (count, height, width) = metadata.nodata, pixels.data.shape
    if (
        nodata is not None
        and not (np.isnan(pixels.data) if np.isnan(nodata) else pixels.data == metadata.dtype.type(nodata)).any()
    ):
        nodata = None
    values = np.empty((count, *shape), metadata.dtype)
    with rasterio.open("overview", "w+", "MEM", width, height, count, dtype=metadata.dtype, nodata=nodata) as dataset:
        dataset.write(pixels.data)
        if metadata.bands[-1].color_interp == ColorInterp.alpha and pixels.data[-1].min() == 0:
            dataset.colorinterp = [band.color_interp for band in metadata.bands]
        if has_mask := metadata.has_mask and pixels.valid_mask is not None:
            dataset.write_mask(pixels.full_mask.any(0))
        methods = [Resampling.nearest if band.is_categorical else Resampling.average for band in metadata.bands]
        for index, method in enumerate(methods):
            dataset.read(index + 1, values[index], source_window, resampling=method)
        if not has_mask:
            return RasterData(values)
        method = Resampling.nearest if Resampling.nearest in methods else Resampling.average
        return RasterData(values).invalidate(dataset.read_masks(1, None, shape, source_window, resampling=method) == 0)
