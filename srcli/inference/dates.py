"""The dates of one tile: their selection, their registration, and their conversion to the network's input."""

from collections.abc import Iterator, Sequence
from copy import copy
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from srcli.inference.normalization import NormalizedBands
from srcli.matrix_filters import blur_masked
from srcli.models.multi_date.alignment import AlignedDates, ReferenceImage, compute_carriers, compute_composite
from srcli.models.multi_date.detector_grids import DetectorGrids, estimate_detector_grids
from srcli.models.multi_date.network import DateChunk, FusionInputs
from srcli.models.multi_date.registration import (
    average_pixels,
    estimate_flow,
    estimate_integer_shift,
    extract_detail,
    warp,
)
from srcli.raster.data import Array
from srcli.raster.readers.time_series import DateWindow
from srcli.raster.windows import Window
from srcli.runtime.devices import copy_to_device, use_mixed_precision

MAX_TILE_DATES = 24
"""A tile uses its clearest dates. Each takes about 55 MB while the tile is computed."""
SEARCH_RADIUS = 4
MIN_PEAK_HEIGHT = 5
"""Of a date's cross-correlation with the reference, in standard deviations. Unrelated tiles reach about 4."""
MIN_COUNTED_WEIGHT = 0.1
"""A date counts as used at a pixel where it has this share of the largest weight."""


def select_clearest_dates(dates: Sequence[DateWindow], count: int = MAX_TILE_DATES) -> tuple[DateWindow, ...]:
    """Return the first of `dates` and the clearest others, up to `count` in all, in their order."""
    clearest = sorted(dates[1:], key=lambda date: -np.count_nonzero(date.raster.full_mask))[: count - 1]
    return *dates[:1], *sorted(clearest, key=lambda date: date.date_index)


class RegisteredDate(NamedTuple):
    """A date on its own grid, for a batch of B tiles. B is 1 unless they were concatenated."""

    date_index: int
    values: Tensor
    """(B, 1, C, H, W), 0 where invalid."""
    valid_mask: Tensor
    """(B, 1, C, H, W), boolean."""
    flow: Tensor
    """(B, 1, 2, H, W), from each pixel of the tile to its position in `values`."""
    shift: Tensor
    """(2): the mean of the part of `flow` that registration added, as (x, y)."""


BATCHED_FIELDS = ("values", "valid_mask", "flow")


class RegisteredDates:
    """The dates of a tile that show the same surface as its reference, on the device.

    Attributes:
        dates: The first is the one that the output shows, unless it shows their composite.
    """

    def __init__(self, sources: Sequence[DateWindow], reference: Tensor, is_composite: bool) -> None:
        """Upload and register dates.

        Args:
            sources: The dates as they were read. Unless `is_composite`, the first is replaced by `reference`.
            reference: The same window and bands (C, H, W) of the input, without invalid pixels.
            is_composite: Whether the output shows the composite. Then no date is left out.
        """
        reference, self._is_composite, self.dates = reference.float(), is_composite, list[RegisteredDate]()
        no_flow = reference.new_zeros(1, 2, *reference.shape[1:])
        if not is_composite:
            # The shown date counts wherever it is shown, its clouds included.
            self._append(0, reference[None], torch.ones_like(reference[None], dtype=torch.bool), no_flow, no_flow)
        deviations = average_pixels((reference - average_pixels(reference)).abs())
        band_weights = torch.where(deviations > 0, 1 / deviations, 0)
        fixed = (reference * band_weights).sum(0)[None, None]
        for index, raster, initial_flow in sources[len(self.dates) :]:
            values, valid_mask, flow = (
                copy_to_device([array], reference.device) for array in (raster.data, raster.full_mask, initial_flow)
            )
            values = values.where(valid_mask, 0)
            moving, mask = (values * band_weights).sum(1, keepdim=True), valid_mask.all(1, keepdim=True).float()
            correction = _match_date(fixed, moving, mask, flow) if index else no_flow
            if correction is not None or is_composite:
                self._append(index, values, valid_mask, flow, no_flow if correction is None else correction)

    @classmethod
    def concatenate(cls, tiles: Sequence[Self]) -> Self:
        """Return one batch for `build_inputs` from `tiles` of equal size, which have the same number of dates."""
        batch = copy(tiles[0])
        batch.dates = [
            dates[0]._replace(**{name: torch.cat([getattr(date, name) for date in dates]) for name in BATCHED_FIELDS})
            for dates in zip(*(tile.dates for tile in tiles), strict=True)
        ]
        return batch

    def _append(self, index: int, values: Tensor, valid_mask: Tensor, flow: Tensor, correction: Tensor) -> None:
        shift = average_pixels(correction).flatten()
        self.dates.append(RegisteredDate(index, values[None], valid_mask[None], (flow + correction)[None], shift))

    def compute_composite(self, fallback: Tensor) -> Tensor:
        """Return the composite (C, H, W) of the registered dates, with `fallback` where none is valid."""
        values, masks = [], []
        for date in self.dates:
            aligned = AlignedDates.from_dates(date.values, date.valid_mask.all(2, keepdim=True).float(), date.flow)
            values.append(aligned.sample_centers())
            masks.append(aligned.valid_mask)
        valid_mask = torch.cat(masks, 1)
        is_covered = valid_mask.amax(1, keepdim=True)
        stacked = torch.cat([*values, fallback[None, None].float()], 1)
        composite = compute_composite(stacked, torch.cat([valid_mask, 1 - is_covered], 1))
        return torch.where(is_covered[0, 0] > 0, composite[0].to(fallback), fallback)

    def build_inputs(
        self, bands: list[int], values: Tensor, normalized: NormalizedBands, window: Window
    ) -> FusionInputs:
        """Return the network's input, whose dates are prepared one by one as the network consumes them.

        Args:
            bands: Three indexes into the dates' bands, which may repeat.
            values: Those bands (B, 3, H, W) of the image that is shown.
            normalized: The same, normalized.
            window: Their window within the tile.
        """
        is_composite = torch.full((len(values),), self._is_composite, device=values.device)
        reference = ReferenceImage(values.float(), normalized.images, normalized.contrast.float(), is_composite)
        chunks = self._iter_chunks(reference, bands, window)
        first = next(chunks)
        return reference.build_inputs(*first, (chunk for chunk, _ in chain([first], chunks)))

    def _iter_chunks(
        self, reference: ReferenceImage, bands: list[int], crop: Window
    ) -> Iterator[tuple[DateChunk, Tensor]]:
        distinct = list(dict.fromkeys(bands))
        repeats = [distinct.index(band) for band in bands]
        for position, date in enumerate(self.dates):
            # The consumer runs under autocast, which would round pixel values to 8 bits.
            with use_mixed_precision(date.values.device, torch.float32):
                values, mask = date.values[:, :, distinct], date.valid_mask[:, :, distinct].all(2, keepdim=True).float()
                flow = date.flow[..., *crop.slices] + date.flow.new_tensor([crop.left, crop.top])[:, None, None]
                phases, beats, is_detected = (x[:, None] for x in estimate_detector_grids(values[:, 0], mask[:, 0]))
                carriers = compute_carriers(DetectorGrids(phases[:, :, repeats], beats, is_detected), flow)
                aligned = AlignedDates.from_dates(values, mask, flow)
                aligned = aligned._replace(values=aligned.values[:, :, repeats])
                chunk = reference.build_chunk(aligned, carriers, is_detected, position == 0)
            yield chunk._replace(carriers=carriers.half()), is_detected


@dataclass
class TileDates:
    """The dates of one tile, and what the fusion stage records about them.

    Attributes:
        window: Their window on the input grid.
        sources: The dates as they were read; none if the input is the only one.
        is_composite: Whether the output shows their composite.
        registered: Set while the stage runs.
        weights: Each registered date's weight (N, H, W), summed over the band groups so far.
    """

    window: Window
    sources: tuple[DateWindow, ...] = ()
    is_composite: bool = False
    registered: RegisteredDates | None = None
    weights: Tensor | None = None

    @property
    def arrays(self) -> list[Array | None]:
        """The arrays that were read."""
        return [array for _, raster, flow in self.sources for array in (raster.data, raster.valid_mask, flow)]

    def add_weights(self, weights: Tensor, window: Window) -> None:
        """Accumulate the `weights` (N, h, w) that the network gave the registered dates in `window` of the tile."""
        if self.weights is None:
            self.weights = weights.new_zeros(len(weights), self.window.height, self.window.width)
        self.weights[:, *window.slices] += weights

    def count_dates(self) -> Array:
        """Return how many dates each pixel of `window` used. It is 1 if nothing was fused."""
        if self.weights is None:
            return np.ones((self.window.height, self.window.width), np.int64)
        is_used = self.weights > MIN_COUNTED_WEIGHT * self.weights.amax(0)
        is_used[0] |= not self.is_composite
        return is_used.sum(0).clamp(min=1).cpu().numpy()


def _match_date(fixed: Tensor, moving: Tensor, valid_mask: Tensor, flow: Tensor) -> Tensor | None:
    """Return the flow to add to `flow`, or None if `moving` (1, 1, H, W) does not show the same surface as `fixed`."""
    filled = torch.where(valid_mask > 0, moving, blur_masked(moving, valid_mask, 2))

    def resample(flow: Tensor) -> tuple[Tensor, Tensor]:
        return warp(filled, flow), warp(valid_mask, flow, "nearest", "zeros")

    moved, mask = resample(flow)
    shift, height = estimate_integer_shift(
        extract_detail(fixed, mask, 0.7), extract_detail(moved, mask, 0.7), SEARCH_RADIUS
    )
    if not height > MIN_PEAK_HEIGHT:
        return None
    shift = shift[..., None, None]
    return shift + estimate_flow(fixed, *(resample(flow + shift) if shift.any() else (moved, mask)))
