"""Caches for reading overlapping windows in row-major order, which use less memory than GDAL's block cache.

GDAL keeps whole blocks, and needs two full rows of them whenever windows straddle a row boundary. These classes keep
only the pixel rows that will be read again. Measured with windows of 256 pixels and a halo of 32, against GDAL's cache
at the size that `GdalReader.estimate_cache_bytes` computes for it:

    input                                      class             peak memory     CPU time
    4 JPEG 2000 files, 10980 x 3072, uint16    BlockRowCache     128 vs 198 MB   13.2 vs 14.5 s
    tiled RGB GeoTIFF, 30000 x 1024            ReadAheadBuffer   24 vs 81 MB     1.2 vs 1.8 s
"""

from collections.abc import Callable
from contextlib import suppress

from srcli.errors import SrcliError
from srcli.raster.data import RasterData
from srcli.raster.metadata import RasterMetadata
from srcli.raster.nodata import FILL_HALO
from srcli.raster.windows import Window

MAX_READ_AHEAD_WINDOWS, MAX_READ_AHEAD_BYTES = 16, 8 << 20
EMPTY_WINDOW = Window(0, 0, 0, 0)


class BlockRowCache:
    """Caches large square blocks, such as JPEG 2000's, and drops their rows as the reads pass them.

    Args:
        decode: Decodes a window of the given bands.
        extent: The window of the whole raster.
        block_size: The size of a block, in pixels.
    """

    def __init__(self, decode: Callable[[Window, list[int]], RasterData], extent: Window, block_size: int) -> None:
        self._decode, self._extent, self._block_size = decode, extent, block_size
        self._entries: dict[tuple[Window, tuple[int, ...]], tuple[Window, RasterData]] = {}
        """By block and bands, the part of the block that is still cached."""
        self._previous_window = EMPTY_WINDOW

    def read(self, window: Window, bands: list[int]) -> RasterData:
        """Return `bands` of `window`. A window taller than two blocks bypasses the cache."""
        if window.height > 2 * self._block_size:
            return self._decode(window, bands)
        self._evict_rows(window)
        parts = window.subdivide(self._block_size)
        return RasterData.from_tiles(window, (self._get_entry(part, bands) for part in parts))

    def _get_entry(self, part: Window, bands: list[int]) -> tuple[Window, RasterData]:
        size = self._block_size
        top, left = part.top // size * size, part.left // size * size
        block = Window(top, left, top + size, left + size).intersection(self._extent)
        key = block, tuple(bands)
        if key not in self._entries or self._entries[key][0].top > part.top:
            self._entries[key] = block, self._decode(block, bands)
        return self._entries[key]

    def _evict_rows(self, window: Window) -> None:
        """Drop the rows above `window`, and to its left those above the next row of windows, less `FILL_HALO`.

        The next row is assumed to overlap this one as much as consecutive windows overlap.
        """
        previous, self._previous_window = self._previous_window, window
        is_consecutive = previous.top == window.top and previous.left < window.left <= previous.right
        next_top = window.bottom - (previous.right - window.left)
        for key, (cached, pixels) in list(self._entries.items()):
            is_passed = is_consecutive and cached.right <= window.left - FILL_HALO
            top = (next_top if is_passed else window.top) - FILL_HALO
            if cached.bottom <= top or key[0].top >= window.bottom + FILL_HALO:
                del self._entries[key]
            elif top > cached.top + FILL_HALO:
                remainder = cached._replace(top=top)
                # `from_tiles` copies, so the dropped rows are freed.
                self._entries[key] = remainder, RasterData.from_tiles(remainder, [(cached, pixels)])


class ReadAheadBuffer:
    """Reads ahead along a row of windows to a block boundary, so that GDAL's threads decode many blocks at once.

    It also buffers `FILL_HALO` pixels around the windows, which `read_masking_fill` may request.

    Args:
        decode: Decodes a window.
        metadata: The raster's metadata.
        block_width: The width of a block, in pixels.
    """

    def __init__(self, decode: Callable[[Window], RasterData], metadata: RasterMetadata, block_width: int) -> None:
        self._decode, self._metadata, self._block_width = decode, metadata, block_width
        self._previous_window = self._buffered = EMPTY_WINDOW
        self._chunks: list[tuple[Window, RasterData]] = []

    def read(self, window: Window) -> RasterData:
        """Return `window`. Buffering starts with the second of two consecutive windows in a row."""
        previous, self._previous_window, buffered = self._previous_window, window, self._buffered
        has_rows = buffered.top <= window.top and window.bottom <= buffered.bottom
        if not (has_rows and buffered.left <= window.left <= buffered.right):
            self._buffered, self._chunks = EMPTY_WINDOW, []
            is_same_row = abs(previous.top - window.top) <= FILL_HALO
            if not (is_same_row and previous.left + FILL_HALO < window.left <= previous.right):
                return self._decode(window)
            padded = window.pad(FILL_HALO).intersection(self._metadata.window)
            self._buffered = padded._replace(right=padded.left)
        # A corrupt block is an error only if it is inside the requested window.
        with suppress(SrcliError):
            if window.right > self._buffered.right:
                self._read_ahead(window)
            return RasterData.from_tiles(window, self._chunks)
        return self._decode(window)

    def _read_ahead(self, window: Window) -> None:
        window_bytes = window.area * self._metadata.bytes_per_pixel
        window_count = min(MAX_READ_AHEAD_WINDOWS, max(1, MAX_READ_AHEAD_BYTES // window_bytes))
        right = -(-(window.left + window_count * window.width) // self._block_width) * self._block_width
        ahead = self._buffered._replace(left=self._buffered.right, right=min(right, self._metadata.width))
        self._buffered = self._buffered._replace(left=max(self._buffered.left, window.left - FILL_HALO))
        self._chunks = [(chunk, pixels) for chunk, pixels in self._chunks if chunk.right > self._buffered.left]
        self._chunks.append((ahead, self._decode(ahead)))
        self._buffered = self._buffered._replace(right=ahead.right)
