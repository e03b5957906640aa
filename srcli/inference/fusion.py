"""The stage that fuses the dates of a time series, and the scene-level record of what each date contributed."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import batched
from typing import Self

import torch
from torch import Tensor

from srcli.inference.band_groups import BandGroup
from srcli.inference.dates import MAX_TILE_DATES, RegisteredDates, TileDates, select_clearest_dates
from srcli.inference.normalization import NormalizedBands
from srcli.inference.predictor import Predictor
from srcli.inference.stages import BandChunk, BatchContext, NetworkStage, StageWindows, select_bands
from srcli.models.loading import load_backend
from srcli.models.registry import DEFAULT_MODEL, find_model
from srcli.progress import Record
from srcli.raster.metadata import RasterMetadata
from srcli.raster.readers.time_series import TimeSeriesReader
from srcli.raster.windows import Window
from srcli.runtime.devices import iter_fixed_batches

MAX_REPORT_WINDOWS = 4


def load_single_image_predictor(predictor: Predictor) -> Predictor:
    """Return the default single-image model, at the scale and on the device of the multi-date `predictor`."""
    model = find_model(DEFAULT_MODEL, predictor.scale)
    return Predictor(model, load_backend(model, predictor.device, predictor.precision))


def fuse_bands(
    predictor: Predictor, dates: RegisteredDates, bands: list[int], values: Tensor, window: Window
) -> tuple[Tensor, Tensor]:
    """Run the multi-date network on one group of bands.

    Args:
        predictor: The multi-date model.
        dates: The dates of a batch of tiles.
        bands: One to three indexes into the dates' bands.
        values: The same bands (B, C, H, W) of the images that are shown.
        window: The part of each tile to upscale.

    Returns:
        The detail to add to bicubic upsampling, in the units of `values`, and the weight (B, N, h, w) of each date.
    """
    normalized = NormalizedBands.from_values(values, window)
    channels = [0] * (3 - len(bands)) + list(range(len(bands)))
    repeated = NormalizedBands(select_bands(normalized.images, channels), select_bands(normalized.contrast, channels))
    reference = select_bands(values[..., *window.slices], channels)
    build_inputs = partial(dates.build_inputs, [bands[channel] for channel in channels], reference, repeated, window)
    output, weights = predictor.fuse_dates(repeated.images, build_inputs)
    first, others = output.tensor_split([4 - len(bands)], 1)
    return normalized.denormalize_detail(torch.cat([first.mean(1, keepdim=True), others], 1), predictor.scale), weights


@dataclass(frozen=True)
class FusionStage(NetworkStage):
    """One pass of the multi-date model over the highest-resolution bands, and of `network` over any others."""

    predictor: Predictor = field(kw_only=True)
    fused_bands: tuple[int, ...] = field(kw_only=True)
    """For each band of the dates, its index among the stage's bands."""
    registration_bands: frozenset[int] = field(kw_only=True)
    """Those of `fused_bands` whose result is not needed. They skip the network."""

    def iter_chunks(
        self, values: Tensor, windows: Sequence[StageWindows], context: BatchContext
    ) -> Iterator[BandChunk]:
        """Yield the result of `self(values, windows, context)`, and record each tile's date counts in `context`."""
        values = values.clone() if context.dates[0].is_composite else values
        for tile, dates in zip(values, context.dates, strict=True):
            reference = select_bands(tile[None], self.fused_bands)[0]
            dates.registered, dates.weights = RegisteredDates(dates.sources, reference, dates.is_composite), None
            if dates.is_composite:
                for band, plane in zip(self.fused_bands, dates.registered.compute_composite(reference), strict=True):
                    tile[band] = plane
        skipped = context.constant_bands | self.registration_bands
        yield from super().iter_chunks(values, windows, context._replace(constant_bands=skipped))
        for dates in context.dates:
            dates.registered = None

    def _compute_detail(
        self, groups: Sequence[BandGroup], values: Tensor, window: Window, context: BatchContext
    ) -> Tensor:
        details = []
        for group, lr in zip(groups, values.split([len(group.bands) for group in groups], 1), strict=True):
            if group.bands[0] in self.fused_bands:
                details.append(self._fuse_tiles(group, lr, window, context.dates))
            else:
                details.append(super()._compute_detail([group], lr, window, context))
        return torch.cat(details, 1)

    def _fuse_tiles(self, group: BandGroup, values: Tensor, window: Window, dates: Sequence[TileDates]) -> Tensor:
        """The dates of a series are a batch already, so only tiles without other dates are batched."""
        bands, indexes, details = [self.fused_bands.index(band) for band in group.bands], range(len(values)), []
        is_series = any(tile.sources for tile in dates)
        for batch in batched(indexes, 1) if is_series else iter_fixed_batches(indexes, values.device):
            tiles = [tile for index in batch if (tile := dates[index].registered)]
            registered = RegisteredDates.concatenate(tiles) if len(tiles) > 1 else tiles[0]
            references = torch.stack([values[index] for index in batch])
            detail, weights = fuse_bands(self.predictor, registered, bands, references, window)
            if is_series:
                dates[batch[0]].add_weights(weights[0], window)
            details.append(detail)
        return torch.cat(details)[: len(values)]


@dataclass(frozen=True)
class DateFusion:
    """How a scene's dates are fused.

    Attributes:
        predictor: The multi-date model.
        series: The dates, or None if the scene is the only one.
        bands: The indexes of the input's bands that are fused, in the order in which the source stores them.
    """

    predictor: Predictor
    series: TimeSeriesReader | None
    bands: list[int]

    @classmethod
    def from_metadata(
        cls, predictor: Predictor, metadata: RasterMetadata, series: TimeSeriesReader | None
    ) -> Self | None:
        """Return the fusion by `predictor` of `series`, or None if `metadata` has no output band that can be fused."""
        stored = [index for index in metadata.native_groups.get(None, []) if not metadata.bands[index].upsampling]
        fusable = series.fused_bands if series else stored
        bands = [i for i in metadata.source_indexes if i in fusable and not metadata.bands[i].is_categorical]
        return cls(predictor, series, bands) if any(not metadata.bands[i].is_guide_only for i in bands) else None

    @property
    def date_count(self) -> int:
        """The most dates that a tile uses."""
        return min(len(self.series.dates), MAX_TILE_DATES) if self.series else 1

    def read_dates(self, window: Window) -> TileDates:
        """Return the clearest dates in `window` of the input grid."""
        if self.series is None:
            return TileDates(window)
        positions = [self.series.fused_bands.index(band) for band in self.bands]
        dates = select_clearest_dates(self.series.read_dates(window))
        sources = tuple(date._replace(raster=date.raster.select_bands(positions)) for date in dates)
        return TileDates(window, sources, self.series.is_composite)

    @cached_property
    def reports(self) -> list[Record]:
        """For each date of `series`: its `index`, its subpixel `shift` (rows, columns) and its share of the `weight`.

        They are measured in the first band on sample windows, so they do not depend on which tiles a run computes.
        """
        if self.series is None:
            return []
        windows = self.series.list_sample_windows()
        weights, shifts = torch.zeros(len(self.series.dates)), torch.zeros(len(self.series.dates), 2)
        for window in windows[:: -(-len(windows) // MAX_REPORT_WINDOWS)]:
            raster = self.series.read(window).select_bands(self.bands)
            if raster.data.size and raster.full_mask.any():
                for index, shift, weight in self._measure_window(window, torch.from_numpy(raster.fill_nearest())):
                    weights[index] += weight
                    shifts[index] += weight * shift
        shifts, weights = shifts.flip(1) / weights.clamp(min=1e-9)[:, None], weights / weights.sum().clamp(min=1e-9)
        pairs = enumerate(zip(shifts.tolist(), weights.tolist(), strict=True))
        return [{"index": index, "shift": shift, "weight": weight} for index, (shift, weight) in pairs]

    @torch.inference_mode()
    def _measure_window(self, window: Window, values: Tensor) -> list[tuple[int, Tensor, float]]:
        """Return the index, shift and mean weight of each date that matches the input's `values` in `window`."""
        dates, values = self.read_dates(window), values.to(self.predictor.device, torch.float32)
        registered = RegisteredDates(dates.sources, values, dates.is_composite)
        values = registered.compute_composite(values) if dates.is_composite else values
        _, weights = fuse_bands(self.predictor, registered, [0], values[None, :1], window.relative_to(window))
        pairs = zip(registered.dates, weights[0].mean(2).mean(1).tolist(), strict=True)
        return [(date.date_index, date.shift.cpu(), weight) for date, weight in pairs]
