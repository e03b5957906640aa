"""A PNG encoder that compresses strips on all cores. Unlike Pillow's, it streams, and supports 16-bit color."""

import io
import struct
import zlib
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from isal import isal_zlib
from PIL import Image

from srcli.raster.data import Array
from srcli.raster.metadata import RasterMetadata

SIGNATURE, ZLIB_HEADER, FINAL_DEFLATE_BLOCK = b"\x89PNG\r\n\x1a\n", b"\x78\x01", b"\x03\0"
HEADER_BYTES = 33
"""The signature and the IHDR chunk."""
COLOR_TYPES = {1: 0, 2: 4, 3: 2, 4: 6}
"""By channel count."""
SUB_FILTER, UP_FILTER, PAETH_FILTER = 1, 2, 4
FILTER_SAMPLE_ROWS, MIN_PAETH_GAIN = 8, 1.02
"""Up is six times as fast as Paeth. It gives up to 6% fewer bytes on smooth imagery, and 8% more on noisy imagery."""
FILTER_CHUNK_BYTES = 1 << 17
"""Rows are filtered in chunks whose temporary arrays fit in the L2 cache."""
MAX_FAST_RATIO = 50
"""A strip that compresses by more than this is nearly all runs, which zlib codes in 40% fewer bytes than ISA-L."""
ADLER_MODULUS = 65521


class PngStrip(NamedTuple):
    """Compressed rows: their IDAT chunk, and the Adler-32 and the length of their uncompressed bytes."""

    chunk: bytes
    checksum: int
    length: int


def encode_png_strip(channels: Array) -> PngStrip:
    """Return the rows `channels` (channels, height, width), compressed independently of other strips."""
    count, height, width = channels.shape
    interleaved = np.empty((height, width, count), channels.dtype.newbyteorder(">"))
    for index, channel in enumerate(channels):
        interleaved[..., index] = channel
    rows, pixel_bytes = interleaved.view(np.uint8).reshape(height, -1), count * channels.itemsize
    filtered = np.empty((height, 1 + rows.shape[1]), np.uint8)
    filtered[0] = np.r_[SUB_FILTER, rows[0] - np.pad(rows[0, :-pixel_bytes], (pixel_bytes, 0))]
    if _prefers_paeth(rows[max(0, height // 2 - FILTER_SAMPLE_ROWS) : height // 2 + 1], pixel_bytes):
        filtered[1:, 0], step = PAETH_FILTER, max(1, FILTER_CHUNK_BYTES // rows.shape[1])
        for top in range(1, height, step):
            filtered[top : top + step, 1:] = _apply_paeth_filter(rows[top - 1 : top + step], pixel_bytes)
    else:
        filtered[1:, 0] = UP_FILTER
        np.subtract(rows[1:], rows[:-1], out=filtered[1:, 1:])
    compressor = isal_zlib.compressobj(2, wbits=-isal_zlib.MAX_WBITS)
    data = compressor.compress(filtered.data) + compressor.flush(isal_zlib.Z_SYNC_FLUSH)
    if MAX_FAST_RATIO * len(data) < filtered.size:
        thorough = zlib.compressobj(6, wbits=-zlib.MAX_WBITS)
        data = thorough.compress(filtered.data) + thorough.flush(zlib.Z_SYNC_FLUSH)
    return PngStrip(_build_chunk(b"IDAT", data), isal_zlib.adler32(filtered.data), filtered.size)


def join_png_strips(
    strips: Iterable[PngStrip], metadata: RasterMetadata, channel_count: int, settings: dict[str, Any]
) -> Iterator[bytes]:
    """Yield the bytes of a PNG file.

    Args:
        strips: All rows of the image, in order.
        metadata: Its size, data type and nodata value.
        channel_count: The number of channels, including alpha.
        settings: The metadata to embed, as keywords of Pillow's encoder.
    """
    layout = metadata.width, metadata.height, 8 * metadata.dtype.itemsize, COLOR_TYPES[channel_count]
    yield SIGNATURE + _build_chunk(b"IHDR", struct.pack(">IIBB3x", *layout))
    # Pillow encodes the metadata chunks: they are those before the IDAT chunk of a 1 x 1 placeholder.
    Image.new("L", (1, 1)).save(placeholder := io.BytesIO(), "PNG", **settings)
    yield placeholder.getvalue()[HEADER_BYTES : placeholder.getvalue().rindex(b"IDAT") - 4]
    if metadata.dtype == np.uint16 and metadata.nodata is not None and channel_count % 2:
        yield _build_chunk(b"tRNS", int(metadata.nodata).to_bytes(2) * channel_count)
    yield _build_chunk(b"IDAT", ZLIB_HEADER)
    low, high = 1, 0
    for strip in strips:
        yield strip.chunk
        high = (high + (strip.checksum >> 16) + strip.length * (low - 1)) % ADLER_MODULUS
        low = (low + (strip.checksum & 0xFFFF) - 1) % ADLER_MODULUS
    yield _build_chunk(b"IDAT", FINAL_DEFLATE_BLOCK + struct.pack(">HH", high, low)) + _build_chunk(b"IEND", b"")


def _prefers_paeth(rows: Array, pixel_bytes: int) -> bool:
    candidates = rows[1:] - rows[:-1], _apply_paeth_filter(rows, pixel_bytes)
    up_size, paeth_size = (len(isal_zlib.compress(residuals.tobytes(), 2)) for residuals in candidates)
    # A sample of constant rows says nothing, and Paeth is the better filter for the edges of constant regions.
    return up_size > MIN_PAETH_GAIN * paeth_size or not candidates[0].any()


def _apply_paeth_filter(rows: Array, pixel_bytes: int) -> Array:
    """Return the residuals of all `rows` but the first. Products select the predictor, as `np.where` is slower."""
    padded = np.zeros((len(rows), pixel_bytes + rows.shape[1]), np.int16)
    padded[:, pixel_bytes:] = rows
    corner = padded[:-1, :-pixel_bytes]
    left, above = padded[1:, :-pixel_bytes] - corner, padded[:-1, pixel_bytes:] - corner
    left_error, above_error, corner_error = np.abs(above), np.abs(left), np.abs(left + above)
    uses_left = left_error <= np.minimum(above_error, corner_error)
    uses_above = (above_error <= corner_error) > uses_left
    predicted = left.astype(np.uint8) * uses_left.view(np.uint8) + above.astype(np.uint8) * uses_above.view(np.uint8)
    predicted[:, pixel_bytes:] += rows[:-1, :-pixel_bytes]
    return rows[1:] - predicted


def _build_chunk(name: bytes, data: bytes) -> bytes:
    return b"".join([len(data).to_bytes(4), name, data, isal_zlib.crc32(data, isal_zlib.crc32(name)).to_bytes(4)])
