"""Keeps a result consistent with its input. Tensors are (tiles, bands, height, width), in the raster's units."""

from collections.abc import Sequence
from functools import reduce

import torch
from torch import Tensor
from torch.nn import functional as F

from srcli.resampling import ValueRange, average_neighborhood, compute_local_bounds

MEAN_WINDOW = 7
BLOCK_SIZE, BLOCK_OFFSETS = 16, (1, 2, 4, 8)
MAX_ITERATIONS = 32
"""Most tiles need one. Convergence is slow where nearly every pixel is saturated."""
BIAS_TOLERANCES = (0.003, 0.0045)
"""The errors of a block's mean, as fractions of the band's range, at which streak correction has weight 0 and 1."""


def apply_consistency_constraints(
    upscaled: Tensor, source: Tensor, scale: int, value_ranges: Sequence[ValueRange], group_sizes: Sequence[int]
) -> Tensor:
    """Clamp a result to `compute_local_bounds`, and restore the input's local means by iterative back-projection.

    Args:
        upscaled: The network's result, which may be modified in place.
        source: The network's input.
        scale: The upscaling factor.
        value_ranges: The valid range of each band.
        group_sizes: The sizes of the consecutive band groups. A group is corrected until all its bands converge.

    Returns:
        The corrected result.
    """
    height, width = source.shape[2:]
    subrows = upscaled.contiguous().unflatten(2, (height, scale))

    def broadcast_to_subrows(planes: Tensor) -> Tensor:
        return F.interpolate(planes, scale_factor=(1, scale), mode="nearest-exact")[:, :, :, None]

    floor, ceiling = map(broadcast_to_subrows, compute_local_bounds(source, value_ranges))
    subrows.clamp_(floor, ceiling)
    ranges = (source.amax((2, 3), keepdim=True) - source.amin((2, 3), keepdim=True)).clamp_(min=1e-30)
    is_active = None
    for iteration in range(1, MAX_ITERATIONS + 1):
        sums = _sum_tensors(_sum_tensors(subrows.unbind(3)).unflatten(3, (width, scale)).unbind(4))
        errors = source - sums / scale**2
        excess = _compute_excess_bias(errors, ranges)
        # The first iteration removes only the low-frequency error, since the rest is the sharpening itself.
        correction = _smooth_axis(_smooth_axis(errors, 2), 3)
        is_biased = excess.amax((2, 3), keepdim=True) >= 1
        if is_active is not None:
            streak_weight = (BLOCK_SIZE * average_neighborhood(excess.clamp(0, 1), BLOCK_OFFSETS)).clamp(max=1)
            # A converged tile is left unchanged, so that its result does not depend on its batch.
            correction = (correction + streak_weight * _extract_streaks(errors - correction)) * is_active
            is_biased &= is_active
        subrows.add_(broadcast_to_subrows(correction)).clamp_(floor, ceiling)
        # On a GPU the test synchronizes with the device, so it runs only after iterations 1, 2, 4, 8, 16 and 32.
        if (source.is_cpu or iteration.bit_count() == 1) and not is_biased.any():
            break
        groups = is_biased.split(list(group_sizes), 1)
        is_active = torch.cat([group.any(1, keepdim=True).expand_as(group) for group in groups], 1)
    return subrows.flatten(2, 3)


def _compute_excess_bias(errors: Tensor, ranges: Tensor) -> Tensor:
    """Return the absolute mean of `errors` in each block that overlaps the tile, with BIAS_TOLERANCES at 0 and 1."""
    low, high = BIAS_TOLERANCES
    bias = average_neighborhood(F.pad(errors, (BLOCK_SIZE - 1,) * 4), BLOCK_OFFSETS).abs_().div_(ranges)
    return bias.sub_(low).div_(high - low)


def _extract_streaks(errors: Tensor) -> Tensor:
    """Return the part of `errors` that is smooth along columns or rows, and so accumulates along a block's edge.

    The rest cancels within any block, and correcting it would restore the aliasing that the network removed.
    """
    vertical = _smooth_axis(errors, 2)
    return vertical + _smooth_axis(errors - vertical, 3)


def _smooth_axis(planes: Tensor, dim: int) -> Tensor:
    """Apply a zero-padded box filter of MEAN_WINDOW pixels twice along `dim`."""
    size, padding = planes.shape[dim], (0, 0) * (3 - dim) + (MEAN_WINDOW // 2,) * 2
    for _ in range(2):
        padded = F.pad(planes, padding)
        planes = _sum_tensors([padded.narrow(dim, offset, size) for offset in range(MEAN_WINDOW)])
    return planes.div_(MEAN_WINDOW**2)


def _sum_tensors(terms: Sequence[Tensor]) -> Tensor:
    """Return the sum of `terms` as a new tensor, adding in a fixed order."""
    return reduce(Tensor.add_, terms[2:], terms[0] + terms[1]) if len(terms) > 1 else terms[0].clone()
