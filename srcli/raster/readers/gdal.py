"""Reads rasters of any size through GDAL, window by window."""

import threading
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
import rasterio
from rasterio.enums import ColorInterp, MaskFlags
from rasterio.io import DatasetReader

from srcli.concurrency import call_interruptibly, count_usable_cores
from srcli.errors import SrcliError
from srcli.raster.data import RasterData
from srcli.raster.env import (
    GDAL_ERRORS,
    UNKNOWN_FORMAT,
    NotFoundError,
    RefusedError,
    UnknownFormatError,
    capture_gdal_log,
    translate_gdal_errors,
)
from srcli.raster.image_header import ImageHeader
from srcli.raster.limits import check_header_size
from srcli.raster.metadata import Band, RasterMetadata
from srcli.raster.paths import is_remote
from srcli.raster.readers.base import ReadOptions
from srcli.raster.readers.cache import BlockRowCache, ReadAheadBuffer
from srcli.raster.readers.display import TRANSPOSED, DisplayReader, DisplayTransform
from srcli.raster.readers.gdal_metadata import describe_as_vrt, list_dependencies, read_metadata
from srcli.raster.readers.sidecars import check_gdal_sidecars, read_georeference_sidecars
from srcli.raster.sidecar_fetching import SidecarFetcher
from srcli.raster.vsi import HTML_PAGE, HTML_PAGE_ERROR, read_prefix
from srcli.raster.windows import Window

MAX_TILE_CACHE_BYTES = 128 << 20
LARGE_BLOCK_SIZE = 512
MAX_THREADED_BLOCK_BYTES = 2 << 20
"""Each of GDAL's decoding threads allocates one block."""
MIN_THREADED_PIXELS = 1 << 20


class GdalReader(DisplayReader):
    """Reads the GDAL dataset `name`. `header` supplies an image's metadata that GDAL omits.

    Raises:
        UnknownFormatError: No driver recognizes the dataset.
        SrcliError: It cannot be opened, is unsupported, or does not suit `options`.
    """

    def __init__(self, name: str, options: ReadOptions, header: ImageHeader | None = None) -> None:
        self._name, self._is_remote, self._lock = name, is_remote(name), threading.Lock()
        self._sidecars = SidecarFetcher(name)
        try:
            open_dataset = partial(self._open_dataset, options)
            raw, transform, files = self._call_gdal(
                open_dataset, "cannot be opened as an image", "check that the file is complete"
            )
        except (UnknownFormatError, NotFoundError, RefusedError):
            # If no driver recognizes a remote file, GDAL reports the last failed request for a header file instead.
            if (prefix := read_prefix(name)) is None or b"<VRTDataset" in prefix:
                raise
            if HTML_PAGE.match(prefix.decode(errors="ignore")):
                raise SrcliError(HTML_PAGE_ERROR) from None
            raise UnknownFormatError(UNKNOWN_FORMAT) from None
        self._is_remote = any(map(is_remote, (name, *files)))
        self.has_slow_blocks = self._is_remote or raw.driver.startswith(("JP2", "SENTINEL2"))
        height, width = self._block_shape
        has_large_tiles = height == width < raw.width and (height >= LARGE_BLOCK_SIZE or self.has_slow_blocks)
        row_fits = height * raw.width * raw.bytes_per_pixel <= MAX_TILE_CACHE_BYTES
        uses_row_cache = has_large_tiles and row_fits and not self._is_threaded
        self._row_cache = BlockRowCache(self._decode, raw.window, height) if uses_row_cache else None
        # A VRT's block size is unrelated to its sources', which may be strips that only GDAL's cache can keep.
        has_small_tiles = raw.driver == "GTiff" and max(height, width) <= LARGE_BLOCK_SIZE and width < raw.width
        self._reads_ahead = self._is_threaded or (has_small_tiles and not (uses_row_cache or self.has_slow_blocks))
        self._buffers: dict[tuple[int, ...], ReadAheadBuffer] = {}
        try:
            if header:
                raw = header.apply_to(raw)
                transform = replace(transform, orientation=header.orientation, is_premultiplied=header.is_premultiplied)
            super().__init__(raw, transform, options, files)
        except BaseException:
            self.close()
            raise

    def estimate_cache_bytes(self, row_count: int) -> int:
        """Return the GDAL block cache size needed to read windows of `row_count` rows in row-major order."""
        (block_height, block_width), raw = self._block_shape, self._raw
        block_bytes = int(block_height * block_width * raw.bytes_per_pixel)
        if self._row_cache:
            return block_bytes
        if self._reads_ahead and block_width < raw.width:
            # GDAL computes a nodata mask from the cached values of two block rows.
            return 2 * block_bytes if any(self._is_band_masked) and self._integer_nodata is None else 1
        row_count = raw.height if self._transform.orientation in TRANSPOSED else row_count
        block_rows = min(-(-row_count // block_height) + 1, -(-raw.height // block_height))
        padded_width = -(-raw.width // block_width) * block_width
        size: int = block_rows * block_height * padded_width * (raw.bytes_per_pixel + raw.has_mask)
        # An evicted tile is decoded once more, but an evicted strip is decoded again for every window along it.
        return size if block_width >= raw.width else min(size, MAX_TILE_CACHE_BYTES)

    def close(self) -> None:
        """Close the dataset, unless a remote read that Ctrl-C abandoned is still using it."""
        if self._lock.acquire(blocking=not self._is_remote):
            self._row_cache, self._buffers = None, {}
            self._dataset.close()
            self._lock.release()

    def _call_gdal[Result](self, function: Callable[[], Result], problem: str, remedy: str) -> Result:
        def call_locked() -> Result:
            with self._lock, translate_gdal_errors(problem, remedy, self._is_remote), capture_gdal_log() as records:
                result = function()
                # A VRT opens its sources, and GDAL their sidecars, during any read.
                self._sidecars.check_requests(record.getMessage() for record in records)
                return result

        return call_interruptibly(call_locked) if self._is_remote else call_locked()

    def _open_dataset(self, options: ReadOptions) -> tuple[RasterMetadata, DisplayTransform, list[str]]:
        self._dataset = rasterio.open(self._name)
        self._is_threaded = not self._is_remote and _benefits_from_threads(self._dataset)
        if self._is_threaded:
            self._reopen_with_threads()
        dataset = self._dataset
        try:
            check_header_size(dataset.height, dataset.width, dataset.count, len(options.bands))
            vrt = describe_as_vrt(dataset)
            raw = read_metadata(dataset, vrt)
            check_gdal_sidecars(self._name, raw)
            georeference, files = read_georeference_sidecars(self._name, raw.georeference, dataset.files)
            files += [file for file in list_dependencies(dataset, vrt, georeference) if file not in files]
            # `RasterReader` applies an alpha band itself, after checking that it is not a measurement.
            unmasked_flags = {MaskFlags.all_valid, MaskFlags.alpha}
            self._is_band_masked = [unmasked_flags.isdisjoint(flags) for flags in dataset.mask_flag_enums]
            self._integer_nodata = _get_integer_nodata(dataset)
            self._has_mixed_dtypes, self._block_shape = len(set(dataset.dtypes)) > 1, dataset.block_shapes[0]
            return *_get_display_transform(dataset, replace(raw, georeference=georeference)), files
        except BaseException:
            dataset.close()
            raise

    def _reopen_with_threads(self) -> None:
        self._dataset.close()
        self._dataset = rasterio.open(self._name, NUM_THREADS=count_usable_cores())

    def _read_raw(self, window: Window, bands: list[int]) -> RasterData:
        if not self._reads_ahead:
            return self._row_cache.read(window, bands) if self._row_cache else self._decode(window, bands)
        if (key := tuple(bands)) not in self._buffers:
            block_width = min(LARGE_BLOCK_SIZE, self._block_shape[1])
            self._buffers[key] = ReadAheadBuffer(partial(self._decode, bands=bands), self._raw, block_width)
        return self._buffers[key].read(window)

    def _decode(self, window: Window, bands: list[int]) -> RasterData:
        read = partial(self._read_dataset, window, bands)
        return self._call_gdal(read, "is damaged or truncated", "copy or download it again")

    def _read_dataset(self, window: Window, bands: list[int]) -> RasterData:
        dataset, numbers = self._dataset, [band + 1 for band in bands]
        try:
            if self._has_mixed_dtypes:
                data = np.stack([dataset.read(n, window=window.ranges, out_dtype=self._raw.dtype) for n in numbers])
            else:
                data = dataset.read(numbers, window=window.ranges, out_dtype=self._raw.dtype)
            if not any(self._is_band_masked[band] for band in bands):
                return RasterData(data)
            # `read_masks` would decode each block a second time.
            if (nodata := self._integer_nodata) is None:
                return RasterData(data).invalidate(dataset.read_masks(numbers, window=window.ranges) == 0)
            if data.size and data.min() <= nodata <= data.max():
                return RasterData(data).invalidate(data == nodata)
            return RasterData(data)
        except GDAL_ERRORS:
            # GDAL's threads leave a block that failed to decode in the cache, where the next read would accept it.
            if self._is_threaded:
                self._reopen_with_threads()
            raise


def _get_display_transform(dataset: DatasetReader, raw: RasterMetadata) -> tuple[RasterMetadata, DisplayTransform]:
    """Return `raw`, adjusted, and the transform for a display image that is white-is-zero or has under 8 bits."""
    structure = dataset.tags(ns="IMAGE_STRUCTURE") | dataset.tags(1, ns="IMAGE_STRUCTURE")
    is_display_image = not raw.georeference or raw.driver == "PNG"
    is_inverted = is_display_image and structure.get("MINISWHITE") == "YES" and raw.dtype.kind == "u"
    if is_inverted:
        # Drop the color table that GDAL synthesizes for such a file.
        raw = replace(raw, bands=(Band(ColorInterp.gray, raw.bands[0].description), *raw.bands[1:]))
    bits = int(structure.get("NBITS", 8))
    needs_scaling = is_display_image and not raw.bands[0].color_table and (bits < 8 or (is_inverted and bits != 8))
    return raw, DisplayTransform(1, 2**bits - 1 if needs_scaling else None, is_inverted)


def _get_integer_nodata(dataset: DatasetReader) -> int | None:
    """Return the nodata value if the bands are integers and that one value defines all their masks."""
    if set(map(tuple, dataset.mask_flag_enums)) != {(MaskFlags.nodata,)} or len(set(dataset.nodatavals)) > 1:
        return None
    is_integer = all(dtype.startswith(("int", "uint")) for dtype in dataset.dtypes)
    return int(dataset.nodata) if is_integer and float(dataset.nodata).is_integer() else None


def _benefits_from_threads(dataset: DatasetReader) -> bool:
    """True for a large GeoTIFF of small blocks. One thread decodes about 60 Mpx/s of RGB, less than a GPU consumes."""
    if dataset.driver != "GTiff" or dataset.height * dataset.width < MIN_THREADED_PIXELS:
        return False
    (height, width), dtype = dataset.block_shapes[0], dataset.dtypes[0]
    return (
        not dtype.startswith("complex")
        and height <= LARGE_BLOCK_SIZE
        and height * width * dataset.count * np.dtype(dtype).itemsize <= MAX_THREADED_BLOCK_BYTES
    )
