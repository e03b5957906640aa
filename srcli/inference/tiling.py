"""The model chain and the tile grid of an output. This module does not import torch.

Networks pool over their whole input, so a pixel depends on its tile. The grid is therefore fixed for a given scene.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from itertools import combinations_with_replacement
from typing import NamedTuple, Self

import numpy as np

from srcli.models.registry import Model
from srcli.raster.data import Array
from srcli.raster.metadata import MAX_INDEPENDENT_BANDS, RasterMetadata
from srcli.raster.windows import Window
from srcli.raster.writers.tiff_blocks import BLOCK_SIZE

MAX_CHAIN_LENGTH = 2
MAX_LEARNED_SCALE = 4
"""Beyond x4, another network pass gains 0.01 dB over bicubic and takes eight times as long."""
MAX_BLOCKS_PER_AXIS = 4
MAX_TILE_FLOAT_BYTES = 48 << 20
"""The size of a tile's result in floating point. Several tiles are in flight at once."""
MAX_TILE_RESULT_BYTES = 128 << 20
"""The size, in the output dtype, up to which a tile is made 2 x 2 blocks regardless of MAX_TILE_FLOAT_BYTES."""


class ScaleFactor(NamedTuple):
    """Output pixels per input pixel along each axis. Both grids have the same top-left corner."""

    y: Fraction
    x: Fraction

    @classmethod
    def from_scalar(cls, scale: Fraction | int) -> Self:
        """Return the factor with `scale` on both axes."""
        return cls(Fraction(scale), Fraction(scale))

    def divide(self, scale: int) -> "ScaleFactor":
        """Return the factor that remains after upscaling by `scale`."""
        return ScaleFactor(self.y / scale, self.x / scale)

    def to_output_window(self, window: Window) -> Window:
        """Return the smallest output window that covers the input `window`."""
        return _scale_window(window, self.y.as_integer_ratio(), self.x.as_integer_ratio())

    def to_input_window(self, window: Window) -> Window:
        """Return the smallest input window that covers the output `window`."""
        return _scale_window(window, self.y.as_integer_ratio()[::-1], self.x.as_integer_ratio()[::-1])

    def compute_input_centers(self, window: Window) -> tuple[Array, Array]:
        """Return the input coordinates of the row centers and the column centers of the output `window`."""
        rows, columns = (np.arange(*ends) + 0.5 for ends in window.ranges)
        return rows / float(self.y), columns / float(self.x)


def _scale_window(window: Window, y_ratio: tuple[int, ...], x_ratio: tuple[int, ...]) -> Window:
    """Scale by (numerator, denominator), rounding outward. Fraction arithmetic would take a tenth of a GPU's time."""
    top, left, bottom, right = window
    return Window(
        top * y_ratio[0] // y_ratio[1],
        left * x_ratio[0] // x_ratio[1],
        -(-bottom * y_ratio[0] // y_ratio[1]),
        -(-right * x_ratio[0] // x_ratio[1]),
    )


@dataclass(frozen=True)
class TileGrid:
    """The tiles of an output that intersect `requested`, in row-major order. All windows are in output pixels."""

    extent: Window
    requested: Window
    blocks_per_axis: int
    """The size of a tile, in GeoTIFF blocks."""

    @property
    def tile_size(self) -> int:
        """The size of a tile, in pixels."""
        return self.blocks_per_axis * BLOCK_SIZE

    @property
    def covered(self) -> Window:
        """The union of the tiles."""
        (top, left, bottom, right), size = self.requested, self.tile_size
        aligned = Window(top - top % size, left - left % size, bottom + -bottom % size, right + -right % size)
        return aligned.intersection(self.extent)

    @property
    def column_count(self) -> int:
        """The number of tiles in a row."""
        return -(-self.covered.width // self.tile_size)

    def __len__(self) -> int:
        return self.column_count * -(-self.covered.height // self.tile_size)

    def get_window(self, index: int) -> Window:
        """Return the window of the tile at `index`."""
        covered, size, (row, column) = self.covered, self.tile_size, divmod(index, self.column_count)
        top, left = covered.top + row * size, covered.left + column * size
        return Window(top, left, top + size, left + size).intersection(covered)


def select_model_chain(models: Sequence[Model], scale_factor: ScaleFactor) -> tuple[Model, ...]:
    """Return the shortest, cheapest sequence of `models` (one model's scales, ascending) that reaches `scale_factor`.

    Cubic resampling covers the remaining factor, which for bicubic is the whole factor.
    """
    if models[0].is_bicubic:
        return ()
    if models[-1].scale == 1:
        return (models[-1],)
    min_scale = min(max(scale_factor), Fraction(MAX_LEARNED_SCALE))
    chains = (chain for size in range(MAX_CHAIN_LENGTH + 1) for chain in combinations_with_replacement(models, size))
    return next(chain for chain in chains if compute_chain_scale(chain) >= min_scale)


def compute_chain_scale(chain: Sequence[Model]) -> int:
    """Return the product of the scales in `chain`."""
    return math.prod(model.scale for model in chain)


def compute_blocks_per_axis(
    chain: Sequence[Model], scale_factor: ScaleFactor, metadata: RasterMetadata, output: RasterMetadata
) -> int:
    """Return the tile size in blocks at which the last network's input is one block, or less with many bands.

    Args:
        chain: The models to apply, in order.
        scale_factor: The overall factor.
        metadata: The metadata of the input bands that are written.
        output: The output's metadata.
    """
    block_count = min(scale_factor) / compute_chain_scale(chain[:-1])
    # The tile grid affects the pixels, which must not depend on which of a multispectral scene's bands are written.
    if sum(not band.is_categorical for band in metadata.bands) <= MAX_INDEPENDENT_BANDS:
        return max(1, min(int(block_count), MAX_BLOCKS_PER_AXIS))
    block_bytes = BLOCK_SIZE**2 * len(metadata.bands) * max(4, 2 * min(4, metadata.dtype.itemsize))
    # From x3, one block has under 90 input pixels a side: too few to split among cores, and the halo dominates.
    is_single_pass = len(chain) == 1 and scale_factor == ScaleFactor.from_scalar(compute_chain_scale(chain))
    fits_two_blocks = (2 * BLOCK_SIZE) ** 2 * output.bytes_per_pixel <= MAX_TILE_RESULT_BYTES
    min_count = 2 if is_single_pass and block_count >= 3 and fits_two_blocks else 1
    return max(min_count, min(int(block_count), MAX_BLOCKS_PER_AXIS, math.isqrt(MAX_TILE_FLOAT_BYTES // block_bytes)))
