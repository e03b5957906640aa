"""Reads several acquisitions of one area, each on its own grid."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from affine import Affine

from srcli.errors import SrcliError, prefix_errors
from srcli.raster.clouds import CLOUD_BRIGHTNESS_RATIO, compare_brightness, find_quality_band
from srcli.raster.coregistration import estimate_correction, map_window
from srcli.raster.data import Array, RasterData, mask_non_finite, saturate_cast
from srcli.raster.grid import NativeGrid
from srcli.raster.metadata import Band, RasterMetadata
from srcli.raster.paths import get_file_name
from srcli.raster.readers.base import RasterReader
from srcli.raster.sampling import spread_windows
from srcli.raster.windows import Window

SAMPLE_SIZE, SAMPLES_PER_AXIS = 128, 3
DATE_TAG, COMPOSITE = "SRCLI_DATE", "composite"
"""The tag that says which date a multi-date output shows, and its value for the mean of all dates."""
TIME_TAGS = ("ACQUISITIONDATETIME", "ACQUISITION_TIME", "PRODUCT_ID", "CLOUD_COVER")
"""The tags that describe one acquisition, and so not a composite."""


class DateWindow(NamedTuple):
    """The part of one date that covers a window of the reference date.

    Attributes:
        date_index: The date's index in `TimeSeriesReader.dates`.
        raster: The `fused_bands` as float32 in the reference's units, cut from the date's own grid without resampling.
            It has the window's size. Nodata, masked clouds and their shadows are invalid.
        flow: (2, height, width): the x and y from each pixel of the window to its position in `raster`, within a pixel.
    """

    date_index: int
    raster: RasterData
    flow: Array


class _Date(NamedTuple):
    """A date with its bands in the reference's order, and the correction of its georeference."""

    reader: RasterReader
    band_indexes: list[int]
    correction: Affine


class TimeSeriesReader(RasterReader):
    """Reads as one date, the reference, and gives access to the others. The caller keeps ownership of the readers.

    Attributes:
        is_composite: Whether `read` replaces the reference's clouds and gaps by the pixels of other dates.
        names: The names of `dates`.
        excluded: For each date that could not be registered and is not in `dates`, the reason.
    """

    def __init__(
        self,
        dates: Mapping[str, RasterReader],
        reference: str,
        area: Window | None = None,
        is_composite: bool = False,
        registers: bool = True,
    ) -> None:
        """Register the dates on the reference.

        Args:
            dates: A reader for each acquisition, by name.
            reference: The name of the date that sets the grid and metadata.
            area: The window of the reference that will be read, and is sampled; by default all of it.
            is_composite: See the attribute.
            registers: Whether to correct each date's georeference by cross-correlation.

        Raises:
            SrcliError: A block cannot be read.
        """
        self._reference, self.is_composite = dates[reference], is_composite
        self._reference_file_name = get_file_name(reference)
        self.is_stack, self.missing_bands = self._reference.is_stack, self._reference.missing_bands
        files = [file for reader in dates.values() for file in reader.files]
        super().__init__(self._reference.stored_metadata, self._reference.options, files)
        self._area = area or self.stored_metadata.window
        self._dates = {reference: _Date(self._reference, list(range(len(self.metadata.bands))), Affine.identity())}
        self.excluded: dict[str, str] = {}
        reference_planes: dict[Window, Array] = {}
        for name, reader in dates.items():
            if name != reference:
                with prefix_errors(name):
                    self._add_date(name, reader, reference_planes if registers else None)
        self.names = list(self._dates)

    @property
    def dates(self) -> tuple[RasterReader, ...]:
        """A reader for each usable acquisition, the reference first."""
        return tuple(date.reader for date in self._dates.values())

    @cached_property
    def metadata(self) -> RasterMetadata:
        """The reference date's metadata, with DATE_TAG. A composite has no acquisition time."""
        metadata = self._reference.metadata
        if not self.is_composite:
            return metadata.add_tags(**{DATE_TAG: self._reference_file_name})
        tags = {name: {k: v for k, v in items.items() if k not in TIME_TAGS} for name, items in metadata.tags.items()}
        return replace(metadata, tags=tags).add_tags(**{DATE_TAG: COMPOSITE})

    @cached_property
    def fused_bands(self) -> list[int]:
        """The indexes of the continuous bands of the highest resolution, which are those that dates are fused in."""
        bands = self.metadata.bands
        groups = ([i for i in group if bands[i].is_continuous] for group in self.metadata.native_groups.values())
        return next(filter(None, groups), [])

    def list_warnings(self) -> list[str]:
        """Return the reference date's warnings, why each excluded date was left out, and whether no band is fused."""
        exclusions = [f"leaving out {name}: {reason}" for name, reason in self.excluded.items()]
        warnings, bands = [*self._reference.list_warnings(), *exclusions], self.metadata.bands
        if self.fused_bands and all(bands[index].is_guide_only for index in self.fused_bands):
            names = ", ".join(str(bands[index].description) for index in self.fused_bands)
            problem = f"the other dates add no detail, because only {names} would be fused and none of them is written"
            warnings.append(f"{problem}; to fuse lower-resolution bands, give only their band files")
        return warnings

    def read(self, window: Window | None = None) -> RasterData:
        """Return `window` of the reference date. A composite takes each pixel from the first date that is clear."""
        window = window or self.stored_metadata.window
        result = self._reference.read(window)
        if not self.is_composite:
            return result
        ratios = self.compare_dates(window)
        choices = np.where(np.isnan(ratios), np.inf, ratios > CLOUD_BRIGHTNESS_RATIO).argmin(0)
        data, valid_mask = result.data.copy(), result.full_mask.copy()
        for index, date in enumerate(self._dates.values()):
            if index and (is_chosen := choices == index).any():
                raster = _take_nearest(*self._read_date(date, window, list(range(len(data)))))
                is_copied = is_chosen & raster.full_mask
                data[is_copied] = saturate_cast(raster.data[is_copied], data.dtype)
                valid_mask |= is_copied
        if valid_mask.all():
            return RasterData(data)
        return RasterData(data, valid_mask, None if result.fill_mask is None else result.fill_mask & ~valid_mask)

    def read_native(self, window: Window) -> dict[NativeGrid | None, RasterData]:
        """Return what `read` does for `window`, at each band's native resolution."""
        return super().read_native(window) if self.is_composite else self._reference.read_native(window)

    def read_dates(self, window: Window) -> list[DateWindow]:
        """Return `window` of the reference date, and then of each other date that has clear pixels in it.

        Raises:
            SrcliError: A block cannot be read.
        """
        results = []
        for index, (name, date) in enumerate(self._dates.items()):
            with prefix_errors(name):
                raster, flow = self._read_date(date, window, self.fused_bands)
            if not index or raster.full_mask.any():
                results.append(DateWindow(index, raster, flow))
        return results

    def compare_dates(self, window: Window) -> Array:
        """Return each date's brightness in `window` relative to the median over dates; NaN where masked or missing."""
        return compare_brightness([self._read_brightness(date, window) for date in self._dates.values()])

    def list_sample_windows(self, limits: Window | None = None) -> list[Window]:
        """Return evenly spaced windows of the area that will be read, within `limits` if given."""
        area = self._area.intersection(limits or self._area)
        return spread_windows(area, SAMPLE_SIZE, SAMPLES_PER_AXIS) if area.area else []

    def get_shift(self, index: int) -> tuple[float, float]:
        """Return the rows and columns by which the georeference of the date at `index` was corrected, mid-area."""
        x, y = (self._area.left + self._area.right) / 2, (self._area.top + self._area.bottom) / 2
        corrected_x, corrected_y = self._dates[self.names[index]].correction @ (x, y)
        return corrected_y - y, corrected_x - x

    def estimate_cache_bytes(self, row_count: int) -> int:
        """Return the sum of the dates' cache sizes for windows of `row_count` rows."""
        return sum(reader.estimate_cache_bytes(row_count) for reader in self.dates)

    def close(self) -> None:
        """Do nothing: the caller owns the readers."""

    def _read_stored(self, window: Window, bands: list[int]) -> RasterData:
        return self._reference._read_stored(window, bands)

    def _add_date(self, name: str, reader: RasterReader, reference_planes: dict[Window, Array] | None) -> None:
        """Add a date to `_dates` or `excluded`. `reference_planes` caches samples; None skips the correction."""
        grid, metadata = self.stored_metadata, reader.metadata
        try:
            transform = map_window(grid, self._area, metadata)
            date = _Date(reader, _match_bands(self.metadata, metadata, self.fused_bands), Affine.identity())
        except SrcliError as error:
            self.excluded[name] = str(error)
            return
        columns, rows = ~transform @ (np.array([0, metadata.width] * 2), np.repeat([0, metadata.height], 2))
        windows = self.list_sample_windows(Window(*(round(f(v)) for f in (min, max) for v in (rows, columns))))
        if not windows:
            self.excluded[name] = "it does not overlap the chosen date"
            return
        samples = []
        for window in windows if reference_planes is not None else ():
            assert reference_planes is not None
            if window not in reference_planes:
                reference_planes[window] = self._read_brightness(next(iter(self._dates.values())), window)
            samples.append((window, reference_planes[window], self._read_brightness(date, window)))
        try:
            self._dates[name] = date._replace(correction=estimate_correction(samples))
        except SrcliError as error:
            self.excluded[name] = str(error)

    def _read_brightness(self, date: _Date, window: Window) -> Array:
        """Return the mean physical value of the fused bands on the grid of `window`, with NaN where invalid."""
        raster = _take_nearest(*self._read_date(date, window, self.fused_bands))
        bands = [self.metadata.bands[index] for index in self.fused_bands]
        total = sum(plane * band.scale + band.offset for plane, band in zip(raster.data, bands, strict=True))
        return np.where(raster.full_mask.all(0), total / len(bands), np.nan)

    def _read_date(self, date: _Date, window: Window, bands: list[int]) -> tuple[RasterData, Array]:
        """Return the `raster` and `flow` of a `DateWindow`, for the reference's `bands`."""
        metadata = date.reader.metadata
        transform = map_window(self.stored_metadata, window, metadata) @ date.correction
        columns, rows = np.meshgrid(np.arange(window.left, window.right), np.arange(window.top, window.bottom))
        flow = np.stack(transform @ (columns + 0.5, rows + 0.5)) - np.stack([columns, rows]) - 0.5
        offset = flow.mean((1, 2)).round()
        moved = window.relative_to(Window(-int(offset[1]), -int(offset[0]), 0, 0))
        data = np.zeros((len(bands), window.height, window.width), np.float32)
        valid_mask = np.zeros(data.shape, bool)
        if (overlap := moved.intersection(metadata.window)).area:
            raster, slices = mask_non_finite(date.reader.read(overlap)), overlap.relative_to(moved).slices
            for position, index in enumerate(bands):
                if (source := date.band_indexes[index]) >= 0:
                    valid_mask[position, *slices] = raster.full_mask[source]
                    values = np.where(raster.full_mask[source], raster.data[source], 0)
                    data[position, *slices] = _convert_units(values, metadata.bands[source], self.metadata.bands[index])
            if quality := find_quality_band(date.reader.stored_metadata):
                index, decode = quality
                flags = np.nan_to_num(date.reader._read_stored(overlap, [index]).data).astype(np.int64)
                valid_mask[:, *slices] &= ~decode(flags)
        flow = (flow - offset[:, None, None]).astype(np.float32)
        return RasterData(data, None if valid_mask.all() else valid_mask), flow


def _match_bands(reference: RasterMetadata, date: RasterMetadata, required: list[int]) -> list[int]:
    """Return the index in `date` of each band of `reference`, or -1: by description, or else by position."""
    expected, actual = ([(band.description or "").casefold() for band in m.bands] for m in (reference, date))
    if all(expected + actual) and len(set(expected)) == len(expected) and set(expected) & set(actual):
        indexes = [actual.index(name) if name in actual else -1 for name in expected]
        if missing := [str(reference.bands[index].description) for index in required if indexes[index] < 0]:
            raise SrcliError(f"it lacks {', '.join(missing)}")
        return indexes
    if len({sum(band.is_continuous for band in metadata.bands) for metadata in (reference, date)}) > 1:
        raise SrcliError(f"it has {len(actual)} bands, and the chosen date has {len(expected)}")
    return [index if index < len(actual) else -1 for index in range(len(expected))]


def _convert_units(values: Array, source: Band, target: Band) -> Array:
    """Return the stored `values` of `source` in the scale and offset of `target`, such as another baseline's."""
    if target.is_categorical or (source.scale, source.offset) == (target.scale, target.offset):
        return values
    return (values * source.scale + (source.offset - target.offset)) / target.scale


def _take_nearest(raster: RasterData, flow: Array) -> RasterData:
    """Return `raster` sampled at each pixel plus `flow`, by nearest neighbor. Pixels from outside it are invalid."""
    if np.abs(flow).max() <= 0.5:
        return raster
    rows, columns = np.indices(flow.shape[1:]) + flow[::-1].round().astype(int)
    index = slice(None), rows.clip(0, len(rows) - 1), columns.clip(0, rows.shape[1] - 1)
    return RasterData(raster.data[index], raster.full_mask[index] & (rows == index[1]) & (columns == index[2]))
