"""Compression of TIFF blocks without GDAL.

GDAL accepts a file's pixels on one thread only, and decompresses blocks to copy them between files. Here any thread
can compress, outside the GIL, and writing or merging files only copies bytes.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import batched
from typing import Any, Self

import numpy as np
from isal import isal_zlib

from srcli.concurrency import MAX_BYTES_IN_FLIGHT, count_usable_cores, map_in_order
from srcli.raster.data import Array, RasterData
from srcli.raster.metadata import RasterMetadata
from srcli.raster.windows import Window

BLOCK_SIZE = 256
MAX_INTERLEAVED_BANDS = 16
BLOCKS_PER_CHUNK = 16
MAX_CHUNK_BLOCKS_PER_AXIS, MAX_CHUNK_BYTES = 4, 8 << 20

Blocks = Sequence[bytes]
"""The encoded blocks of a window: the first plane in row-major order, then each further plane, then the mask."""


def join_in_chunks(blocks: Blocks) -> Iterator[bytes]:
    """Yield `blocks` concatenated in chunks: each call on bytes reacquires the GIL, but one copy of all is large."""
    return map(b"".join, batched(blocks, BLOCKS_PER_CHUNK))


def get_chunk_size(metadata: RasterMetadata) -> int:
    """Return the size, a multiple of `BLOCK_SIZE`, of the windows in which to process a raster with `metadata`."""
    block_count = math.isqrt(MAX_CHUNK_BYTES // (BLOCK_SIZE**2 * metadata.bytes_per_pixel))
    return BLOCK_SIZE * max(1, min(MAX_CHUNK_BLOCKS_PER_AXIS, block_count))


def get_block_slices(window: Window) -> tuple[slice, slice]:
    """Return the rows and columns of the blocks that `window` touches."""
    rows, columns = (slice(first // BLOCK_SIZE, -(-end // BLOCK_SIZE)) for first, end in window.ranges)
    return rows, columns


@dataclass(frozen=True)
class BlockCodec:
    """DEFLATE with TIFF's horizontal predictor for integers, or its floating-point predictor.

    Attributes:
        is_compressed: If false, a block is its bands' bytes one after another, which only temporary files use.
    """

    band_count: int
    dtype: np.dtype[Any]
    has_mask: bool
    is_compressed: bool = True

    @classmethod
    def from_metadata(cls, metadata: RasterMetadata, is_compressed: bool = True) -> Self:
        """Return the little-endian codec for a raster with `metadata`, which compresses if `is_compressed`."""
        return cls(len(metadata.bands), metadata.dtype.newbyteorder("<"), metadata.has_mask, is_compressed)

    @property
    def samples_per_pixel(self) -> int:
        """The number of bands that are interleaved in each plane."""
        return self.band_count if self.band_count <= MAX_INTERLEAVED_BANDS else 1

    @property
    def plane_count(self) -> int:
        """The number of planes of values, which excludes the mask."""
        return self.band_count // self.samples_per_pixel

    @property
    def blocks_per_position(self) -> int:
        """The number of blocks that store one square of `BLOCK_SIZE` pixels."""
        return self.plane_count + self.has_mask

    def encode(self, pixels: RasterData) -> Blocks:
        """Return the blocks of `pixels`, whose window must start at a block's corner."""
        values = pixels.data.astype(self.dtype, copy=False)
        planes, encode = np.split(values, self.plane_count), self._encode_plane
        # A tile too large to be in flight together with another one is compressed on all cores.
        is_large = 2 * values.nbytes > MAX_BYTES_IN_FLIGHT
        encoded_planes = map_in_order(encode, planes, count_usable_cores()) if is_large else map(encode, planes)
        blocks = [block for plane in encoded_planes for block in plane]
        if self.has_mask:
            valid_mask = pixels.full_mask[:1] if pixels.valid_mask is None else pixels.valid_mask.any(0, keepdims=True)
            bits = np.packbits(_split_into_blocks(valid_mask)[0], axis=-1)
            blocks += [isal_zlib.compress(block.tobytes()) for row in bits for block in row]
        return blocks

    def decode_values(self, block: bytes) -> Array:
        """Return the values (samples, BLOCK_SIZE, BLOCK_SIZE) of one `block` of a plane."""
        samples = self.samples_per_pixel
        if not self.is_compressed:
            return np.frombuffer(block, self.dtype).reshape(samples, BLOCK_SIZE, BLOCK_SIZE)
        raw = isal_zlib.decompress(block, bufsize=BLOCK_SIZE**2 * samples * self.dtype.itemsize + 1)
        dtype = np.dtype(np.uint8) if self.dtype.kind == "f" else self.dtype
        differences = np.frombuffer(raw, dtype).reshape(BLOCK_SIZE, -1, samples).transpose(2, 0, 1)
        values = differences.cumsum(-1, dtype, np.empty(differences.shape, dtype))
        if self.dtype.kind != "f":
            return values
        as_bytes = values.reshape(samples, BLOCK_SIZE, -1, BLOCK_SIZE)
        return np.stack(list(np.moveaxis(as_bytes, 2, 0)[::-1]), -1).view(self.dtype)[..., 0]

    def decode_mask(self, block: bytes) -> Array:
        """Return the booleans (BLOCK_SIZE, BLOCK_SIZE) of one `block` of the mask."""
        return np.unpackbits(np.frombuffer(isal_zlib.decompress(block), np.uint8)).reshape(BLOCK_SIZE, -1).view(bool)

    def _encode_plane(self, bands: Array) -> list[bytes]:
        blocks = _split_into_blocks(bands)
        if not self.is_compressed:
            return [block.tobytes() for row in np.moveaxis(blocks, 0, 2) for block in row]
        # LLVM takes 0.1 s and 100 MB to load.
        from srcli.raster.writers.deflate import deflate_blocks
        from srcli.raster.writers.tiff_predictor import apply_predictor

        return deflate_blocks(apply_predictor(blocks))


def _split_into_blocks(bands: Array) -> Array:
    """Reshape to (bands, block rows, block columns, BLOCK_SIZE, BLOCK_SIZE), padding with zeros."""
    count, height, width = bands.shape
    if height % BLOCK_SIZE or width % BLOCK_SIZE:
        bands = np.pad(bands, ((0, 0), (0, -height % BLOCK_SIZE), (0, -width % BLOCK_SIZE)))
    return bands.reshape(count, -1, BLOCK_SIZE, bands.shape[2] // BLOCK_SIZE, BLOCK_SIZE).swapaxes(2, 3)
