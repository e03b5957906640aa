"""Registration of dates to a reference image, whatever their radiometry.

A shift (N, 2) or flow (N, 2, H, W) leads from a pixel of the reference to its position in a date, as (x, y) in pixels.
"""

import torch
from torch import Tensor
from torch.nn import functional as F

from srcli.matrix_filters import blur_gaussian, blur_masked

PYRAMID = ((1.8, 4), (0.7, 3))
"""The scale of the detail that is matched, in pixels, and the number of iterations. It converges from 2 pixels."""
CELL_SIZE, LOCAL_SIGMA, LOCAL_DAMPING = 8, 20, 0.05
"""The local flow is solved on cells, from the pixels within about LOCAL_SIGMA. Damping keeps it 0 without texture."""
BORDER = 3


def warp(images: Tensor, flow: Tensor, mode: str = "bicubic", padding_mode: str = "border") -> Tensor:
    """Sample images at displaced positions.

    Args:
        images: (N, C, h, w)
        flow: (N, 2, H, W), from each pixel of the result to its position in `images`.
        mode: As for `grid_sample`.
        padding_mode: As for `grid_sample`.

    Returns:
        (N, C, H, W)
    """
    y, x = (torch.arange(size, device=flow.device) + 0.5 for size in flow.shape[2:])
    height, width = images.shape[2:]
    grid = torch.stack([(flow[:, 0] + x) * (2 / width) - 1, (flow[:, 1] + y[:, None]) * (2 / height) - 1], 3)
    return F.grid_sample(images, grid, mode, padding_mode, align_corners=False)


def average_pixels(planes: Tensor) -> Tensor:
    """Return the means (..., 1, 1) of `planes`, by rows first, so that they do not depend on the number of threads."""
    return planes.mean(-1, keepdim=True).mean(-2, keepdim=True)


def erode(mask: Tensor) -> Tensor:
    """Return 1 where `mask` (..., H, W), which is 0 or 1, is 1 in a whole 3x3 neighborhood."""
    for dim, padding in ((-1, (1, 1)), (-2, (0, 0, 1, 1))):
        padded, size = F.pad(mask, padding, value=1), mask.shape[dim]
        mask = mask * padded.narrow(dim, 0, size) * padded.narrow(dim, 2, size)
    return mask


def extract_detail(images: Tensor, valid_mask: Tensor, sigma: float) -> Tensor:
    """Return the detail of `images` (N, 1, H, W) at `sigma` pixels, with unit local power where `valid_mask` is 1."""
    detail = blur_gaussian((images - blur_masked(images, valid_mask, 3 * sigma)) * valid_mask, sigma)
    power = blur_masked(detail.square(), valid_mask, 6)
    rounding = (1e-5 * (images * valid_mask).abs().amax((2, 3), keepdim=True)).square()
    return detail * (power + 0.02 * average_pixels(power) + rounding + 1e-30).rsqrt()


def estimate_integer_shift(fixed: Tensor, moving: Tensor, radius: int) -> tuple[Tensor, Tensor]:
    """Find the peak of the cross-correlation.

    Args:
        fixed: The reference's `extract_detail` (N, 1, H, W).
        moving: The dates' likewise.
        radius: The largest shift to consider.

    Returns:
        The shifts in whole pixels, and each peak's height (N) in standard deviations of the correlation of
        unrelated images.
    """
    size = [length + radius for length in fixed.shape[2:]]
    cross_spectrum = torch.fft.rfft2(moving[:, 0], size) * torch.fft.rfft2(fixed[:, 0], size).conj()
    # Partial whitening sharpens the peak, which a long edge or a regular pattern would otherwise smear or repeat.
    correlation = torch.fft.irfft2(cross_spectrum * (cross_spectrum.abs() + 1e-12) ** -0.5, size)
    diameter = 2 * radius + 1
    candidates = F.pad(correlation, (radius, 0, radius, 0), "circular")[:, :diameter, :diameter]
    peak, index = candidates.flatten(1).max(1)
    return torch.stack([index % diameter, index // diameter], 1) - radius, peak / (correlation.std((1, 2)) + 1e-12)


def estimate_flow(reference: Tensor, dates: Tensor, valid_mask: Tensor) -> Tensor:
    """Estimate a subpixel shift and a smooth residual flow, by Lucas-Kanade iterations with robust weights.

    Args:
        reference: One band (N, 1, H, W), or (1, 1, H, W) for all dates.
        dates: One band (N, 1, H, W), within 2 pixels of `reference`.
        valid_mask: (N, 1, H, W), 1 where both are valid.

    Returns:
        The flow.
    """
    height, width = dates.shape[2:]
    flow = dates.new_zeros(len(dates), 2, height, width)
    if min(height, width) <= 2 * BORDER:
        return flow
    weight = F.pad(erode(erode(valid_mask))[..., BORDER:-BORDER, BORDER:-BORDER], (BORDER,) * 4)

    def accumulate(fixed: Tensor, gradients: Tensor, moving: Tensor) -> Tensor:
        """Return the five sums of the normal equations for each cell."""
        residual = fixed - warp(moving, flow)
        robust_weight = weight / (1 + 8 * blur_gaussian(residual.square(), 2))
        x, y, error = (torch.cat([gradients, residual], 1) * robust_weight).split(1, 1)
        return F.avg_pool2d(torch.cat([x * x, x * y, y * y, x * error, y * error], 1), CELL_SIZE, ceil_mode=True)

    for sigma, iteration_count in PYRAMID:
        fixed, moving = (extract_detail(images, valid_mask, sigma) for images in (reference, dates))
        gradients = _compute_gradients(fixed)
        for _ in range(iteration_count):
            flow = flow + _solve_step(average_pixels(accumulate(fixed, gradients, moving)), 1e-5)
    for _ in range(2):
        step = _solve_step(blur_gaussian(accumulate(fixed, gradients, moving), LOCAL_SIGMA / CELL_SIZE), LOCAL_DAMPING)
        flow = flow + F.interpolate(step, scale_factor=CELL_SIZE, mode="bilinear")[..., :height, :width]
    return flow


def _compute_gradients(images: Tensor) -> Tensor:
    """Return the x and y derivatives (N, 2, H, W) of `images` (N, 1, H, W), by five-point differences."""
    padded = F.pad(images, (2, 2, 2, 2), mode="replicate")

    def differentiate(planes: Tensor, dim: int) -> Tensor:
        taps = [planes.narrow(dim, offset, images.shape[dim]) for offset in range(5)]
        return (8 * (taps[3] - taps[1]) - (taps[4] - taps[0])) / 12

    return torch.cat([differentiate(padded[:, :, 2:-2], 3), differentiate(padded[..., 2:-2], 2)], 1)


def _solve_step(sums: Tensor, damping: float) -> Tensor:
    """Solve the 2x2 normal equations whose five `sums` are the channels, for a step of at most one pixel."""
    xx, xy, yy, x, y = sums.split(1, 1)
    xx, yy = xx + damping, yy + damping
    return (torch.cat([yy * x - xy * y, xx * y - xy * x], 1) / (xx * yy - xy * xy)).clamp(-1, 1)
