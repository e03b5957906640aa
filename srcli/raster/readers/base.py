"""The interface of all readers, and the reader for arrays in memory."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Self

import numpy as np
from rasterio.enums import ColorInterp
from rasterio.env import set_gdal_config

from srcli.errors import Parameter, SrcliError
from srcli.raster.band_names import resolve_band_names
from srcli.raster.data import RasterData, can_represent
from srcli.raster.detection import detect_band_properties, detect_mislabeled_alpha
from srcli.raster.detection.native_grid import apply_native_resolution
from srcli.raster.display_bands import select_display_bands
from srcli.raster.georeference import Georeference
from srcli.raster.grid import NativeGrid
from srcli.raster.limits import check_header_size
from srcli.raster.metadata import MAX_INDEPENDENT_BANDS, Band, RasterMetadata
from srcli.raster.nodata import apply_nodata, choose_nodata, read_masking_fill
from srcli.raster.sampling import MAX_MULTISPECTRAL_BANDS, RasterSample
from srcli.raster.windows import Window

MIN_CACHE_BYTES = 16 << 20
DEFAULT_ROW_COUNT = 512
TRUE_ALPHA_DRIVERS = ("PNG", "WEBP", "GIF", "BMP", "AVIF", "GPKG")
"""Formats in which a band tagged as alpha is always transparency."""


@dataclass(frozen=True)
class ReadOptions:
    """How to read a source. Bands are named by description, or by number from 1.

    Attributes:
        bands: The bands to read; by default all.
        nodata: Replaces the file's nodata value.
        class_bands: Bands to treat as categorical.
        labels: Whether all bands are categorical; None detects it for each band.
        guide: Higher-resolution rasters of the same area. They set the grid, and are read but not written.
        stacked: Further rasters, whose bands are appended to the source's.
        native_resolution: The pixel size before the source was upsampled; None detects it from repeated pixels.
        reads_context_bands: Whether to also read, as guide-only, every band that can affect a network's result for
            `bands`, so that the result does not depend on the selection.
        prefers_rgb: Without `bands`, read only the three or one that make the raster's true-color or gray image.
    """

    bands: tuple[str, ...] = ()
    nodata: float | None = None
    class_bands: tuple[str, ...] = ()
    labels: bool | None = None
    guide: tuple[str, ...] = ()
    stacked: tuple[str, ...] = ()
    native_resolution: float | None = None
    reads_context_bands: bool = False
    prefers_rgb: bool = False


DEFAULT_READ_OPTIONS = ReadOptions()


class RasterReader(ABC):
    """An open raster of any format, read by window. Use it as a context manager.

    Attributes:
        stored_metadata: The header's metadata for all bands. Unlike `metadata`, it needs no decoding.
        options: The options that the reader was opened with.
        files: Every file that is read: the raster, its sidecars and a VRT's sources.
        is_stack: Whether it combines several rasters: a product, or a raster with guides or stacked bands.
        needs_detection: False if the provider's specification states all that a sample could show.
        has_slow_blocks: Whether blocks are slow to fetch or decode.
        missing_bands: Bands that a product lists and lacks, and that were not needed.
    """

    is_stack = False
    needs_detection = True
    has_slow_blocks = False
    missing_bands: tuple[str, ...] = ()

    def __init__(self, stored: RasterMetadata, options: ReadOptions, files: list[str]) -> None:
        """Take the header `stored`, `options` and `files`. Raises `SrcliError` if `options` do not suit the header."""
        bands, class_bands = (resolve_band_names(stored.bands, names) for names in (options.bands, options.class_bands))
        options = replace(options, bands=bands, class_bands=class_bands)
        self.stored_metadata, self.options, self.files = stored, options, files
        self._alpha_indexes = [i for i, band in enumerate(stored.bands) if band.color_interp == ColorInterp.alpha]
        output = stored.output_metadata
        count = len(output.bands)
        default_indexes = select_display_bands(output) if options.prefers_rgb else list(range(count))
        self._requested_indexes = [output.find_band(name, "bands") for name in options.bands] or default_indexes
        self._categorical_indexes = {stored.find_band(name, "class_band") for name in options.class_bands}
        check_header_size(stored.height, stored.width, count, len(options.bands))
        if options.nodata is not None and not can_represent(stored.dtype, options.nodata):
            raise SrcliError(f"has {stored.dtype} values, so ", Parameter("nodata"), f" cannot be {options.nodata:g}")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @abstractmethod
    def close(self) -> None:
        """Release the reader's files and buffers."""

    @property
    def is_display_image(self) -> bool:
        """Whether it is an image file with no georeference, in which black and white are colors and never fill."""
        return not self.stored_metadata.georeference

    @property
    def dates(self) -> tuple["RasterReader", ...]:
        """A reader for each acquisition, on its own grid. The first is the one that `read` returns."""
        return (self,)

    @cached_property
    def metadata(self) -> RasterMetadata:
        """The metadata of what `read` returns: the requested bands, then their guides. It samples the raster once."""
        detected, requested = self._detected_metadata, self._requested_indexes
        bands = (replace(detected.bands[i], is_guide_only=i not in requested) for i in self._selected_indexes)
        if context := self._context_indexes:
            pairs = zip(bands, self._selected_indexes, strict=True)
            bands = (replace(band, source_index=i if i in context else None) for band, i in pairs)
        has_mask = detected.has_mask or any(index not in requested for index in self._true_alpha_indexes)
        return replace(detected, bands=tuple(bands), has_mask=has_mask)

    def read(self, window: Window | None = None) -> RasterData:
        """Return `window` (by default all) of every band in `metadata`, on the reader's grid.

        Bands with a `native_grid` are resampled by nearest neighbor; `read_native` avoids that.

        Raises:
            SrcliError: A block is corrupt or cannot be fetched.
        """
        nodata = self.metadata.nodata
        pixels = read_masking_fill(self._read_selected, window or self.stored_metadata.window, self.metadata)
        return apply_nodata(pixels, nodata) if self.stored_metadata.band_nodata and nodata is not None else pixels

    def read_native(self, window: Window) -> dict[NativeGrid | None, RasterData]:
        """Return `window` of each of `metadata.native_groups`, at the group's native resolution.

        `NativeGrid.get_center_indexes` defines which native pixels a window includes.

        Raises:
            SrcliError: A block is corrupt or cannot be fetched.
        """
        return self.metadata.split_native_grids(self.read(window), window)

    def list_warnings(self) -> list[str]:
        """Return messages for the user about the source's metadata. This may read a sample."""
        return []

    def estimate_cache_bytes(self, row_count: int) -> int:
        """Return the GDAL block cache size needed to read windows of `row_count` rows in row-major order, or 0."""
        return 0

    def configure_cache(self, row_count: int = DEFAULT_ROW_COUNT) -> None:
        """Size GDAL's block cache, by default 5% of all memory, for windows of `row_count` rows."""
        if size := self.estimate_cache_bytes(row_count):
            set_gdal_config("GDAL_CACHEMAX", MIN_CACHE_BYTES + size)

    @abstractmethod
    def _read_stored(self, window: Window, bands: list[int]) -> RasterData:
        """Read `bands` of `stored_metadata`, masked only by the file's own mask or nodata value."""

    def _read_selected(self, window: Window) -> RasterData:
        pixels = self._read_declared(window, self._selected_indexes)
        if alpha_indexes := self._true_alpha_indexes:
            return pixels.invalidate(self._read_stored(window, alpha_indexes[-1:]).data == 0)
        return pixels

    def _read_declared(self, window: Window, bands: list[int]) -> RasterData:
        """Read `bands`, masked by the file's declarations and by `options.nodata`."""
        pixels, nodata = self._read_stored(window, bands), self.options.nodata
        if nodata is None:
            return pixels
        # The output can declare only one value, so `options.nodata` overwrites the file's nodata pixels.
        pixels = pixels if self.stored_metadata.nodata is None else pixels.fill_invalid(nodata)
        return pixels.invalidate(pixels.data == self.stored_metadata.dtype.type(nodata))

    def _sample_bands(self, bands: list[int]) -> RasterSample:
        read = partial(self._read_declared, bands=bands)
        return RasterSample.from_reader(read, self.stored_metadata.window, len(bands), self.has_slow_blocks)

    @cached_property
    def _detected_metadata(self) -> RasterMetadata:
        """The metadata of all bands, with `options` and the detected properties applied."""
        stored, options = self.stored_metadata, self.options
        bands = list(stored.bands)
        for index, band in enumerate(bands):
            if index in self._alpha_indexes:
                if stored.driver not in TRUE_ALPHA_DRIVERS:
                    bands[index] = detect_mislabeled_alpha(band, self._sample_bands([index]))
            elif options.labels is not None:
                bands[index] = replace(band, is_categorical=options.labels)
        for index in self._categorical_indexes:
            bands[index] = replace(bands[index], is_categorical=True)
        nodata = stored.nodata if options.nodata is None else options.nodata
        if stored.band_nodata and options.nodata is None:
            sample = list(self._sample_bands(self._requested_indexes).windows.values())
            nodata = choose_nodata(stored.band_nodata, stored.dtype, sample)
        metadata = replace(stored, bands=tuple(bands), nodata=nodata)
        if not self.is_display_image and not metadata.declares_validity:
            metadata = replace(metadata, bands=tuple(replace(band, area_fill_values=(0,)) for band in bands))
        # Detection compares exact values, which lossy compression does not preserve.
        if stored.is_lossless and self.needs_detection:
            metadata = self._detect_properties(metadata)
        return self._apply_native_resolution(metadata)

    def _apply_native_resolution(self, metadata: RasterMetadata) -> RasterMetadata:
        resolution = self.options.native_resolution
        return metadata if resolution is None else apply_native_resolution(metadata, resolution)

    def _detect_properties(self, metadata: RasterMetadata) -> RasterMetadata:
        """Run detection on all bands, or only on the requested ones if the raster is hyperspectral."""
        count = len(metadata.bands)
        indexes = list(range(count)) if count <= MAX_MULTISPECTRAL_BANDS else sorted(set(self._requested_indexes))
        subset = replace(metadata, bands=tuple(metadata.bands[index] for index in indexes))
        sample = self._sample_bands(indexes)
        subset = detect_band_properties(subset, sample, self.is_display_image, self.options.labels is None)
        detected = dict(zip(indexes, subset.bands, strict=True))
        return replace(metadata, bands=tuple(detected.get(index, band) for index, band in enumerate(metadata.bands)))

    @cached_property
    def _true_alpha_indexes(self) -> list[int]:
        return [i for i in self._alpha_indexes if self._detected_metadata.bands[i].color_interp == ColorInterp.alpha]

    @cached_property
    def _context_indexes(self) -> list[int]:
        """The requested bands and those that can affect them, if `options.reads_context_bands` applies."""
        bands, requested = self._detected_metadata.output_metadata.bands, self._requested_indexes
        is_multispectral = sum(not band.is_categorical for band in bands) <= MAX_INDEPENDENT_BANDS
        if not (self.options.reads_context_bands and self.options.bands and is_multispectral):
            return []
        # Calibration samples all resolutions, and which 8-bit bands are RGB depends on all of them.
        needs_all = any(bands[i].native_grid and bands[i].is_continuous for i in requested)
        is_8_bit = self.stored_metadata.dtype == np.uint8
        return [
            index
            for index, band in enumerate(bands)
            if index in requested or is_8_bit or (not band.is_categorical and (needs_all or not band.native_grid))
        ]

    @cached_property
    def _selected_indexes(self) -> list[int]:
        """The requested bands, their context, and every other continuous band that helps to sharpen one of them."""
        bands, requested = self._detected_metadata.bands, self._requested_indexes
        selected = requested + [index for index in self._context_indexes if index not in requested]
        max_area = max((bands[i].pixel_area for i in selected if bands[i].is_continuous), default=1)
        others = (i for i, band in enumerate(bands) if i not in selected and band.is_continuous)
        return selected + [i for i in others if max_area > 1 and bands[i].pixel_area <= max_area]


class ArrayReader(RasterReader):
    """Reads an array in memory as it would a raster file with the same values.

    Args:
        pixels: The array and its mask.
        options: How to read it.
        bands: The metadata of each band; by default none.
        georeference: The array's georeference; by default none.
    """

    def __init__(
        self,
        pixels: RasterData,
        options: ReadOptions,
        bands: tuple[Band, ...] = (),
        georeference: Georeference | None = None,
    ) -> None:
        self._pixels = pixels
        count, height, width = pixels.data.shape
        stored = RasterMetadata(height, width, pixels.data.dtype, bands or (Band(),) * count, "MEM")
        stored = replace(stored, has_mask=pixels.valid_mask is not None, georeference=georeference or Georeference())
        super().__init__(stored, options, files=[])

    @property
    def is_display_image(self) -> bool:
        """False: an array is treated as measurements, even with no georeference."""
        return False

    def close(self) -> None:
        """Do nothing: the caller owns the array."""

    def _read_stored(self, window: Window, bands: list[int]) -> RasterData:
        return self._pixels.crop(window).select_bands(bands)
