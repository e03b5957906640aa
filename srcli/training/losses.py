"""Loss functions. Each takes the network's output `result` and its `batch`, and returns a scalar."""

import torch
from torch import Tensor
from torch.nn import functional as F

from srcli.models.guided.network import CORRECTION_CHANNELS
from srcli.training.datamodule import Batch

BAND_WEIGHT, ERROR_FLOOR = 0.02, 0.02
"""ERROR_FLOOR is a fraction of the local contrast; a lower value leaves textured bands almost no weight. With a higher
BAND_WEIGHT the penalty's gradient dominates that of the RGB patches."""
SINGLE_BAND_PENALTY, MULTIBAND_PENALTY, RGB_PENALTY = 20, 1.5, 0.5
CHECKERBOARD_WEIGHT = 0.5
GUIDED_LOSS_BORDER = 2
"""Pixels at each edge of a patch that the guided loss excludes, because the network reads padding there."""


def compute_l1_loss(result: Tensor, batch: Batch) -> Tensor:
    """Return the mean absolute error of `result` over the valid pixels of `batch`."""
    return _compute_error(result, batch).abs().mean() / _compute_valid_fraction(batch)


def compute_l1_rmse_loss(result: Tensor, batch: Batch) -> Tensor:
    """Return the L1 loss of `result` plus the mean RMSE per patch of `batch`, since PSNR is scored per image."""
    error = _compute_error(result, batch)
    return (error.abs().mean() + _compute_rmse(error).mean()) / _compute_valid_fraction(batch)


def compute_robust_loss(result: Tensor, batch: Batch) -> Tensor:
    """Return the L1 and RMSE loss of `result`, with penalties for losing to bicubic and for checkerboard patterns.

    Patches of `batch` that are not 8-bit RGB are weighted inversely to bicubic's error, so that smooth terrain counts
    too. A single band can hold any kind of data, so its penalty is high. The same penalty on multiband patches would
    cost a third of their gain on optical blur.
    """
    assert batch.contrast is not None and batch.is_rgb is not None
    error = _compute_error(result, batch)
    rmse, bicubic_rmse = _compute_rmse(error), _compute_rmse(_compute_error(batch.upsample_bicubic(), batch))
    is_single_band = (batch.inputs == batch.inputs[:, :1]).flatten(1).all(1) & ~batch.is_rgb.flatten()
    factors = torch.where(batch.is_rgb.flatten(), RGB_PENALTY, MULTIBAND_PENALTY)
    penalty = torch.where(is_single_band, SINGLE_BAND_PENALTY, factors) * (rmse - 0.98 * bicubic_rmse).relu()
    losses = error.abs().mean((1, 2, 3)) + rmse + penalty + CHECKERBOARD_WEIGHT * _measure_checkerboard(result, batch)
    band_weights = BAND_WEIGHT / (bicubic_rmse + ERROR_FLOOR * batch.contrast.mean((1, 2, 3)))
    return (losses * torch.where(batch.is_rgb.flatten(), 1, band_weights)).mean() / _compute_valid_fraction(batch)


def _measure_checkerboard(result: Tensor, batch: Batch) -> Tensor:
    """Return, per patch, the standard deviation of high-frequency energy across the subpixel positions.

    It is near zero in real imagery. On aliased input the least-error output keeps each input value at the pixel's
    center and fades between centers, which appears as a checkerboard of dots.
    """
    scale = result.shape[-1] // batch.inputs.shape[-1]
    result = result if batch.valid is None else result.where(batch.valid, result.detach())
    inner = result[..., scale - 1 : 1 - scale, scale - 1 : 1 - scale]
    curvature = inner[..., 1:-1].diff(2, 2) + inner[..., 1:-1, :].diff(2, 3)
    energy_by_position = curvature.abs().unflatten(3, (-1, scale)).unflatten(2, (-1, scale)).mean((1, 2, 4))
    return (energy_by_position.var((1, 2)) + 1e-12).sqrt()


def compute_guided_loss(result: Tensor, batch: Batch) -> Tensor:
    """Return the mean RMSE per patch of the guided network's `result`, relative to the closed form's on `batch`."""
    error = compute_guided_error(result, batch.target)
    return _compute_rmse(crop_loss_border(error).norm(dim=1)).mean()


def compute_guided_error(result: Tensor, target: Tensor) -> Tensor:
    """Return the error that remains after the guided network's output is applied to the closed-form estimate.

    Args:
        result: The network's corrections and gains (N, 6, H, W).
        target: Shaped (N, 25, H, W): the scale of the corrections, then 8 channels each for the estimate's error and
            for the two injected details. Of the 8, four are half pixels, and four sample the higher frequencies.

    Returns:
        The error (N, 2, 4, H, W) of the half pixels and of the higher frequencies.
    """
    corrections, gains = result.tensor_split([CORRECTION_CHANNELS], 1)
    scale, terms = target[:, :1], target[:, 1:].unflatten(1, (3, 2, 4))
    gains = F.pixel_unshuffle(F.interpolate(gains, scale_factor=2, mode="bilinear"), 2).unflatten(1, (2, 1, 4))
    half_pixel_error, remainder_error = (terms[:, 0] - (gains * terms[:, 1:]).sum(1)).unbind(1)
    return torch.stack([half_pixel_error - corrections * scale, remainder_error], 1)


def crop_loss_border(patches: Tensor) -> Tensor:
    """Return `patches` without the `GUIDED_LOSS_BORDER` pixels at each edge."""
    return patches[..., GUIDED_LOSS_BORDER:-GUIDED_LOSS_BORDER, GUIDED_LOSS_BORDER:-GUIDED_LOSS_BORDER]


def _compute_error(result: Tensor, batch: Batch) -> Tensor:
    return result - batch.target if batch.valid is None else (result - batch.target) * batch.valid


def _compute_valid_fraction(batch: Batch) -> Tensor | float:
    """Return the fraction of valid pixels, so that the amount of nodata does not move the loss."""
    return 1 if batch.valid is None else batch.valid.float().mean().clamp(min=0.1)


def _compute_rmse(error: Tensor) -> Tensor:
    return (error.square().mean((1, 2, 3)) + 1e-7).sqrt()
