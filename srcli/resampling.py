"""Resampling and neighborhood filters over the last two axes of a tensor.

Resampling follows MATLAB's `imresize`: aligned pixel centers, symmetric padding, and Keys' cubic kernel with a = -0.5.
The filters use elementwise operations, so their results do not depend on the thread count or the batch size.
"""

from collections.abc import Callable, Sequence
from functools import cache, reduce
from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

CUBIC_RADIUS = 2


class ValueRange(NamedTuple):
    """The limits of a band's stored values, and the stored value of its physical zero."""

    low: float
    high: float
    zero: float = 0


def mirror_indexes(index: Tensor, size: int | Tensor) -> Tensor:
    """Return `index` reflected into [0, `size`), with the edge pixel repeated."""
    index = index % (2 * size)
    return torch.minimum(index, 2 * size - 1 - index)


def pad_symmetric(images: Tensor, padding: int, dim: int) -> Tensor:
    """Return `images` with `padding` mirrored pixels at both ends of axis `dim`."""
    size = images.shape[dim]
    indexes = mirror_indexes(torch.arange(-padding, size + padding, device=images.device), size)
    before, after = (images.index_select(dim, index) for index in (indexes[:padding], indexes[size + padding :]))
    return torch.cat([before, images, after], dim)


def pad_antisymmetric(planes: Tensor, padding: int) -> Tensor:
    """Return `planes` with `padding` pixels on each side by odd reflection, which continues a linear ramp."""
    for dim in (-2, -1):
        reflected_size = min(padding, planes.shape[dim] - 1)
        reflected = _pad_axis(planes, dim, reflected_size, "reflect")
        reflected = _pad_axis(reflected, dim, padding - reflected_size, "replicate")
        planes = _pad_axis(planes, dim, padding, "replicate").mul_(2).sub_(reflected)
    return planes


def _pad_axis(planes: Tensor, dim: int, padding: int, mode: str) -> Tensor:
    sides = (padding, padding, 0, 0) if dim == -1 else (0, 0, padding, padding)
    return F.pad(planes, sides, mode) if padding else planes


def reduce_neighborhood(planes: Tensor, offsets: Sequence[int], combine: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    """Apply a separable sliding-window reduction, without padding.

    Args:
        planes: A tensor (..., H, W).
        offsets: Each pixel is combined with the one at each offset in turn. (1, 2, 4) gives a window of 8 pixels.
        combine: An elementwise function such as `torch.maximum`.

    Returns:
        A tensor whose height and width are smaller by `sum(offsets)`.
    """
    for dim, offset in product((-2, -1), offsets):
        size = planes.shape[dim] - offset
        planes = combine(planes.narrow(dim, 0, size), planes.narrow(dim, offset, size))
    return planes


def average_neighborhood(planes: Tensor, offsets: Sequence[int]) -> Tensor:
    """Return the moving average of `planes`, over the window that `offsets` defines in `reduce_neighborhood`."""
    return reduce_neighborhood(planes, offsets, torch.add).div_(4 ** len(offsets))


def compute_local_bounds(
    planes: Tensor, value_ranges: Sequence[ValueRange] = (), margin: float = 1, floor_divisor: float = 2
) -> tuple[Tensor, Tensor]:
    """Return the lower and upper bound for the subpixels of each pixel: the widened range of its 3x3 neighborhood.

    Clamping to them keeps constant areas exact and limits the overshoot at edges.

    Args:
        planes: A tensor (..., C, H, W).
        value_ranges: For each band, the limits at which the widening stops, and the zero for `floor_divisor`.
        margin: The widening on each side, as a multiple of the neighborhood's range.
        floor_divisor: The lower bound is at least the neighborhood's physical minimum divided by this, or multiplied
            by it if negative, so that water next to a cloud does not become black. The default costs under 0.005 dB.
    """
    padded = F.pad(planes, (1, 1, 1, 1), mode="replicate")
    low, high = (reduce_neighborhood(padded, (1, 1), extreme) for extreme in (torch.minimum, torch.maximum))
    widening = high - low if margin == 1 else (high - low) * margin
    floor, ceiling = low - widening, high + widening
    # A tensor of the zeros would have to be copied to the device.
    zeros = [(band, value_range.zero) for band, value_range in enumerate(value_ranges) if value_range.zero]
    physical_low = low.clone() if zeros else low
    for band, zero in zeros:
        physical_low.select(-3, band).sub_(zero)
    limit = torch.minimum(physical_low / floor_divisor, physical_low * floor_divisor)
    for band, zero in zeros:
        limit.select(-3, band).add_(zero)
    floor = torch.maximum(floor, limit)
    for band, (lowest, highest, _) in enumerate(value_ranges):
        floor.select(-3, band).clamp_min_(lowest)
        ceiling.select(-3, band).clamp_max_(highest)
    return (torch.minimum(floor, low), torch.maximum(ceiling, high)) if value_ranges else (floor, ceiling)


def evaluate_cubic_kernel(distance: Tensor) -> Tensor:
    """Return the weight of Keys' cubic kernel at each `distance`, in pixels."""
    x = distance.abs()
    return torch.where(x <= 1, (1.5 * x - 2.5) * x * x + 1, -0.5 * (x - 1) * (x - 2).clamp(max=0).square())


def compute_tap_offsets(stride: int, radius: int, like: Tensor) -> Tensor:
    """Return the distance of each tap of a decimation filter from its center.

    Args:
        stride: The decimation factor.
        radius: The number of further taps on each side of the `stride` central ones.
        like: A tensor with the dtype and device of the result.
    """
    tap_count = stride + 2 * radius
    return torch.arange(tap_count, dtype=like.dtype, device=like.device) - (tap_count - 1) / 2


def filter_and_decimate(images: Tensor, taps: Tensor, stride: int) -> Tensor:
    """Return images filtered along both axes and decimated.

    Args:
        images: A batch (N, C, H, W).
        taps: Unnormalized weights at `compute_tap_offsets`: one row for all images, or one for each.
        stride: The decimation factor.
    """
    tap_count = taps.shape[-1]
    weights = (taps / taps.sum(-1, keepdim=True)).reshape(-1, 1, 1, 1, tap_count)
    for _ in ("rows", "columns"):
        length = images.shape[-2] // stride * stride
        padded = pad_symmetric(images, (tap_count - stride) // 2, -2)
        total = padded[..., :length:stride, :] * weights[..., 0]
        for tap in range(1, tap_count):
            total.addcmul_(padded[..., tap : tap + length : stride, :], weights[..., tap])
        images = total.mT.contiguous()
    return images


def resample_rows(images: Tensor, centers: Tensor, factor: float) -> Tensor:
    """Return new rows of images, by cubic resampling at any ratio.

    Args:
        images: A batch (N, C, H, W).
        centers: The center of each output row, in input pixels from the top edge.
        factor: Output rows per input row. Below 1 the kernel is widened for antialiasing.
    """
    bandwidth = min(1, factor)
    radius = int(-(-CUBIC_RADIUS // bandwidth))
    taps = (centers - 0.5).floor() + torch.arange(1 - radius, 1 + radius, device=centers.device)[:, None]
    offsets = taps + 0.5 - centers
    weights = _zero_first_moment(evaluate_cubic_kernel(offsets * bandwidth), offsets).to(images.dtype)[..., None]
    rows = mirror_indexes(taps.long(), images.shape[2])
    total = images.index_select(2, rows[0]).mul_(weights[0])
    for row, weight in zip(rows[1:], weights[1:], strict=True):
        total.addcmul_(images.index_select(2, row), weight)
    return total


def sample_cubic(images: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """Return images interpolated at any positions, each clamped to the range of the four nearest pixels.

    Args:
        images: A batch (N, C, H, W).
        rows: The positions in pixels from the top edge, as a matrix that broadcasts with `columns`.
        columns: The positions in pixels from the left edge.
    """
    axes = []
    for centers, size in zip((rows, columns), images.shape[2:], strict=True):
        if (centers % 1 - 0.5).abs().max() < 1e-6:
            axes.append([(mirror_indexes(centers.floor().long(), size), torch.ones_like(centers), True)])
        else:
            taps = [((centers - 0.5).floor() + offset, offset in (0, 1)) for offset in range(-1, 3)]
            axes.append(
                [(mirror_indexes(t.long(), size), evaluate_cubic_kernel(t + 0.5 - centers), n) for t, n in taps]
            )
    total, nearest = images.new_zeros(()), []
    for (row, row_weight, is_near_row), (column, column_weight, is_near_column) in product(*axes):
        pixels = images.flatten(2)[..., row * images.shape[3] + column]
        total = total.addcmul(pixels, (row_weight * column_weight).to(pixels.dtype))
        nearest += [pixels] * (is_near_row and is_near_column)
    return total.clamp_(reduce(torch.minimum, nearest), reduce(torch.maximum, nearest))


def _zero_first_moment(weights: Tensor, offsets: Tensor) -> Tensor:
    """Normalize and center `weights`. A widened kernel's centroid is off center, which puts ripple on a ramp."""
    weights, magnitudes = weights / weights.sum(0), weights.abs() / weights.abs().sum(0)
    tilt = magnitudes * (offsets - (magnitudes * offsets).sum(0))
    return weights - tilt * (weights * offsets).sum(0) / (tilt * offsets).sum(0).clamp(min=1e-9)


def upsample_bicubic(images: Tensor, scale: int) -> Tensor:
    """Return `images` (N, C, H, W) upsampled by `scale`, with symmetric padding."""
    return _upsample_padded(pad_symmetric(pad_symmetric(images, CUBIC_RADIUS, -2), CUBIC_RADIUS, -1), scale)


def upsample_extrapolated(planes: Tensor, scale: int) -> Tensor:
    """Return `planes` (N, C, H, W) upsampled by `scale`, with padding that keeps a linear ramp exact at the edges."""
    padded = pad_antisymmetric(planes, CUBIC_RADIUS)
    if not planes.is_cpu:
        return _upsample_padded(padded, scale)
    # On a CPU, torch's vertical pass works pixel by pixel. Combining whole rows is three times as fast.
    crop = CUBIC_RADIUS * scale
    wide = F.interpolate(padded, scale_factor=(1, scale), mode="bicubic", antialias=True)[..., crop:-crop]
    result = wide.new_empty(*planes.shape[:3], scale, wide.shape[3])
    for rows, taps in zip(result.unbind(3), _compute_cubic_taps(scale), strict=True):
        (first, weight), *others = ((wide.narrow(2, offset, planes.shape[2]), weight) for offset, weight in taps)
        torch.mul(first, weight, out=rows)
        for neighbors, weight in others:
            rows.add_(neighbors, alpha=weight)
    return result.flatten(2, 3)


def _upsample_padded(padded: Tensor, scale: int) -> Tensor:
    """Upsample images that are padded by CUBIC_RADIUS, and crop the padding."""
    # Torch uses a = -0.5 only with `antialias`, which has no other effect when upsampling.
    upsampled = F.interpolate(padded, scale_factor=scale, mode="bicubic", antialias=True)
    crop = CUBIC_RADIUS * scale
    return upsampled[..., crop:-crop, crop:-crop]


@cache
def _compute_cubic_taps(scale: int) -> list[list[tuple[int, float]]]:
    """Return, for each subpixel phase, the (offset, weight) of the nonzero taps among the five nearest rows."""
    centers = (torch.arange(scale, dtype=torch.float64, device="cpu") + 0.5) / scale + 1.5
    phases = torch.stack([evaluate_cubic_kernel(centers - row) for row in range(5)], 1).tolist()
    return [[(row, weight) for row, weight in enumerate(weights) if weight] for weights in phases]


def compute_subpixel_filters(upsample: Callable[[Tensor], Tensor], scale: int) -> Tensor:
    """Return the 5x5 convolution weights that, with a pixel shuffle by `scale`, equal the cubic RGB `upsample`."""
    impulses = F.pad(torch.eye(3)[:, :, None, None], (2, 2, 2, 2))
    return F.pixel_unshuffle(upsample(impulses), scale).flip(2, 3).transpose(0, 1)
