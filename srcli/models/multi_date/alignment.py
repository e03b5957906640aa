"""Dates on a common grid, their cloud-free composite, and the features that the network reads.

Tensors start with (batch, dates), and masks are 0 or 1. Aligned values keep 2x2 subpixels: interpolation at the
original density would erase the frequencies near Nyquist, which hold most of the aliasing.
"""

import math
from collections.abc import Iterable
from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.nn import functional as F

from srcli.matrix_filters import blur_gaussian, blur_masked, upsample_lanczos
from srcli.models.multi_date.detector_grids import DetectorGrids
from srcli.models.multi_date.network import DATE_FEATURE_COUNT, REFERENCE_FEATURE_COUNT, DateChunk, FusionInputs
from srcli.models.multi_date.registration import erode, warp

DETAIL_SIGMA = 2
"""Lower frequencies alias from where a sensor's MTF is nearly 0, so dates that differ in them show only change."""
GAIN_SIGMA, COMPOSITE_SIGMA = 6, 4
DIFFERENCE_GAIN, MAX_DIFFERENCE = 8, 4
"""Clear Sentinel-2 dates a few weeks apart then differ by 0.1 to 0.3 on average."""
CHANGE_SIGMA, MAX_CHANGE_RATIO = 1, 3.5
"""A date is masked where its blurred difference is this many times its local mean."""
OUTLIER_RATIO = 4
"""A date has half its weight in a composite where it is this many times as far from the median as is typical."""


class AlignedDates(NamedTuple):
    """Dates that have been resampled onto a common grid."""

    values: Tensor
    """(B, N, C, 2H, 2W)"""
    valid_mask: Tensor
    """(B, N, 1, H, W). It also excludes the neighbors of invalid pixels."""

    @classmethod
    def from_dates(cls, dates: Tensor, valid_mask: Tensor, flow: Tensor) -> Self:
        """Return `dates` (B, N, C, h, w) and `valid_mask` (B, N, 1, h, w) resampled along `flow` (B, N, 2, H, W)."""
        filled = torch.where(valid_mask > 0, dates, blur_masked(dates, valid_mask, DETAIL_SIGMA))
        flow = flow.flatten(0, 1)
        values = warp(upsample_lanczos(filled).flatten(0, 1), F.interpolate(2 * flow, scale_factor=2.0))
        mask = warp(erode(valid_mask.flatten(0, 1)), flow, "nearest", "zeros")
        return cls(values.unflatten(0, dates.shape[:2]), mask.unflatten(0, dates.shape[:2]))

    def sample_centers(self) -> Tensor:
        """Return the values (B, N, C, H, W) at the centers of the common grid's pixels."""
        centers = F.interpolate(self.values.flatten(0, 1), scale_factor=0.5, mode="bicubic")
        return centers.unflatten(0, self.values.shape[:2])


def compute_carriers(grids: DetectorGrids, flow: Tensor) -> Tensor:
    """Return the cosine and sine (B, N, H, W, 4, 4C) of both phases of `grids`, at the subpixels that `flow` samples.

    The phases are relative to the common grid, so they vary slowly although a detector grid's own is near Nyquist.
    """
    whole = flow.round()
    nearest = warp(grids.phases.flatten(0, 1).flatten(1, 2), whole.flatten(0, 1), "nearest")
    fraction, beats = flow - whole, grids.beats[..., None, None]
    cycles = fraction + beats[:, :, :, 0] * fraction[:, :, :1] + beats[:, :, :, 1] * fraction[:, :, 1:]
    phases = nearest.view(*flow.shape[:2], -1, *flow.shape[2:]) + 2 * math.pi * cycles[:, :, None]
    subpixel = torch.arange(4, device=flow.device)
    steps = grids.beats[..., :1] * (subpixel % 2 - 0.5) + grids.beats[..., 1:] * (subpixel // 2 - 0.5)
    phases = phases.permute(0, 1, 4, 5, 3, 2).contiguous()[..., None] + math.pi * steps[:, :, None, None, :, None]
    return torch.cat([phases.cos(), phases.sin()], 4).flatten(5)


def _compute_masked_median(values: Tensor, valid_mask: Tensor) -> Tensor:
    """Return the lower median over the valid dates, since clouds are bright, or the minimum where none is valid."""
    count = valid_mask.sum(1, keepdim=True)
    ordered = torch.where((valid_mask > 0) | (count == 0), values, math.inf).sort(1).values
    return ordered.gather(1, ((count - 1) // 2).clamp(min=0).long().expand_as(values[:, :1]))


def compute_composite(values: Tensor, valid_mask: Tensor) -> Tensor:
    """Return the robust mean (B, C, H, W) of aligned `values`, without the clouds that `valid_mask` misses."""
    deviations = values - _compute_masked_median(values, valid_mask)
    distances = blur_masked(deviations.abs().mean(2, keepdim=True), valid_mask, 1)
    typical = blur_gaussian(_compute_masked_median(distances, valid_mask), COMPOSITE_SIGMA)
    ratios = (distances / (OUTLIER_RATIO * typical + 1e-20)).clamp(max=100)
    weights = valid_mask / (1 + ratios.square().square()) + 1e-9
    shares = weights / weights.sum(1, keepdim=True)
    # Without their local offsets, dates leave no step where their masks end.
    offsets = blur_masked(deviations, weights, COMPOSITE_SIGMA)
    return (shares * (values - offsets)).sum(1) + blur_gaussian((shares * deviations).sum(1), COMPOSITE_SIGMA)


def split_subpixels(values: Tensor) -> Tensor:
    """Return `values` (..., 2H, 2W) as (..., 4, H, W)."""
    return F.pixel_unshuffle(values.unsqueeze(-3), 2)


def _concatenate_features(parts: Iterable[Tensor], like: Tensor, count: int) -> Tensor:
    """Broadcast channels-last `parts` to the pixels of `like`, and pad their concatenation to `count` channels."""
    expanded = [part.to(like.dtype).expand(*like.shape[:-1], -1) for part in parts]
    padding = like.new_zeros(*like.shape[:-1], count - sum(part.shape[-1] for part in expanded))
    return torch.cat([*expanded, padding], -1)


def _find_unchanged(differences: Tensor, valid_mask: Tensor) -> Tensor:
    """Return 0 around outliers among the low frequencies of `differences` (B, N, C, 4, H, W), and 1 elsewhere.

    Aliasing cannot explain them. The network alone would average in an object that is fainter than its surroundings.
    """
    change = blur_gaussian(differences.mean(3), CHANGE_SIGMA).abs().amax(2, keepdim=True)
    return erode((change <= MAX_CHANGE_RATIO * blur_masked(change, valid_mask, 8) + 0.01).float())


class ReferenceImage:
    """The image that the output shows, against which the dates are expressed whatever their radiometry."""

    def __init__(self, values: Tensor, images: Tensor, contrast: Tensor, is_composite: Tensor) -> None:
        """Prepare the terms that all dates share.

        Args:
            values: (B, 3, H, W), the first date or the composite.
            images: The same with its local contrast normalized, as the trunk reads it.
            contrast: The units of `values` in one unit of `images`.
            is_composite: (B), whether `values` is the composite.
        """
        self.subpixels = split_subpixels(upsample_lanczos(values))[:, None]
        self.unit = (DIFFERENCE_GAIN / contrast.clamp(min=1e-20))[:, None, :, None]
        self._centered = 4 * (images.movedim(1, 3)[:, None] - 0.45)
        self._is_composite = is_composite.view(-1, 1, 1, 1, 1)

    def build_chunk(self, dates: AlignedDates, carriers: Tensor, is_detected: Tensor, is_first: bool) -> DateChunk:
        """Return the network's input for some dates.

        Args:
            dates: On the reference's grid.
            carriers: From `compute_carriers`.
            is_detected: (B, N), whether each date's detector grid was found.
            is_first: Whether the chunk starts with the first date, which the reference is unless it is a composite.
        """
        values, mask = split_subpixels(dates.values), dates.valid_mask[:, :, None]
        is_reference = torch.arange(values.shape[1], device=values.device).view(-1, 1, 1, 1) < is_first
        is_reference = is_reference & ~self._is_composite

        def decompose(subpixels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
            """Return the detail, its local amplitude, and the next coarser band of frequencies."""
            means = subpixels.mean(3, keepdim=True)
            trend = blur_masked(means, mask, DETAIL_SIGMA)
            amplitude = blur_gaussian((means - trend).abs() * mask, GAIN_SIGMA)
            return subpixels - trend, amplitude, trend - blur_masked(trend, mask, GAIN_SIGMA)

        detail, amplitude, shading = decompose(values)
        own_detail, own_amplitude, own_shading = decompose(self.subpixels)
        gain = own_amplitude / (amplitude + 1e-3 * own_amplitude + 1e-20)
        unit = self.unit * mask * ~is_reference[..., None]
        differences, shading = (gain * detail - own_detail) * unit, (gain * shading - own_shading) * unit / 2
        mask = dates.valid_mask * torch.where(self._is_composite, 1, _find_unchanged(differences, dates.valid_mask))
        planes = [part.clamp(-MAX_DIFFERENCE, MAX_DIFFERENCE).flatten(2, 3) * mask for part in (differences, shading)]
        *planes, mask = (part.movedim(2, 4) for part in (*planes, mask))
        flags = mask, is_reference, is_detected[..., None, None, None], self._is_composite
        parts = *planes, self._centered, *flags, carriers[..., ::8].flatten(4) / 2
        return DateChunk(_concatenate_features(parts, mask, DATE_FEATURE_COUNT), carriers, mask)

    def build_inputs(self, first_chunk: DateChunk, is_detected: Tensor, chunks: Iterable[DateChunk]) -> FusionInputs:
        """Return the network's input.

        Args:
            first_chunk: It starts with the first date, whose carriers demodulate the reference's own aliasing.
            is_detected: (B, N), as for `first_chunk`.
            chunks: All dates, including those of `first_chunk`.
        """
        detail = (self.subpixels - blur_gaussian(self.subpixels.mean(3, keepdim=True), 0.8)) * self.unit
        detail, is_composite = detail[:, 0].flatten(1, 2).movedim(1, 3), self._is_composite[:, 0]
        carriers = first_chunk.carriers[:, 0] * ~self._is_composite
        parts = (
            detail,
            (detail[..., None, :] * carriers).flatten(3),
            carriers.unflatten(4, (-1, 4)).mean(5).flatten(3) / 2,
            self._centered[:, 0],
            is_detected[:, :1, None, None] & ~is_composite,
            is_composite,
        )
        return FusionInputs(_concatenate_features(parts, detail, REFERENCE_FEATURE_COUNT), chunks)
