"""Full-reference image quality metrics: PSNR, cPSNR, SSIM, SAM and ERGAS. Images are (bands, height, width)."""

import math

import numpy as np
import torch
from torch import Tensor

from srcli.raster.data import Array

LUMA_WEIGHTS = (65.481 / 255, 128.553 / 255, 24.966 / 255)
SSIM_WINDOW, SSIM_SIGMA = 11, 1.5
CPSNR_MAX_SHIFT = 3
MAX_PSNR = 100.0
"""The PSNR of an exact prediction, in place of infinity."""


def rgb_to_luma(rgb: Tensor) -> Tensor:
    """Return the BT.601 luma (..., 1, H, W), from 16 to 235, of `rgb` (..., 3, H, W), from 0 to 255."""
    red, green, blue = rgb.split(1, -3)
    return 16 + LUMA_WEIGHTS[0] * red + LUMA_WEIGHTS[1] * green + LUMA_WEIGHTS[2] * blue


def compute_psnr(
    error: Tensor, valid_mask: Tensor | None = None, *, data_range: float = 1, mse_floor: float = 0
) -> Tensor:
    """Compute the peak signal-to-noise ratio of each image, pooling the squared error over its bands.

    Args:
        error: Prediction minus reference, shaped (..., bands, height, width), on any device.
        valid_mask: Nonzero at the pixels that count; broadcasts to `error`. By default all pixels count.
        data_range: The peak value, in the units of `error`.
        mse_floor: Added to the mean squared error, which bounds the score of a constant image.

    Returns:
        PSNR in dB, at most `MAX_PSNR`, as float64 on the CPU, shaped (...). NaN for an image whose `error` has a NaN
        or that has no valid pixel.
    """
    # MPS has no float64.
    squares, axes = error.cpu().square(), (-3, -2, -1)
    if valid_mask is None:
        mse = squares.mean(axes, dtype=torch.float64)
    else:
        valid_mask = valid_mask.cpu().bool().expand_as(squares)
        mse = squares.mul_(valid_mask).sum(axes, dtype=torch.float64) / valid_mask.sum(axes)
    return (-10 * torch.log10((mse + mse_floor) / data_range**2)).clamp(max=MAX_PSNR)


def compute_cpsnr(prediction: Array, reference: Array, valid_mask: Array, data_range: float) -> float:
    """Compute the corrected PSNR of ESA's PROBA-V challenge, which forgives a small shift and a bias.

    Args:
        prediction: The image to score (height, width). A border of `CPSNR_MAX_SHIFT` pixels is excluded.
        reference: The ground truth.
        valid_mask: The clear pixels of `reference`.
        data_range: The peak value.

    Returns:
        The best PSNR in dB over integer shifts of up to `CPSNR_MAX_SHIFT`, each with its mean error removed.
    """
    border, variances = CPSNR_MAX_SHIFT, []
    interior = prediction[border:-border, border:-border].astype(float)
    for top, left in np.ndindex(2 * border + 1, 2 * border + 1):
        window = np.s_[top : top + interior.shape[0], left : left + interior.shape[1]]
        variances.append((reference[window] - interior)[valid_mask[window]].var())
    return float(compute_psnr(torch.tensor(min(variances)).sqrt().view(1, 1, 1), data_range=data_range))


def compute_ssim(prediction: Tensor, reference: Tensor, valid_mask: Tensor | None = None) -> float:
    """Compute the structural similarity of Wang et al., with their Gaussian window.

    Args:
        prediction: The image to score, with a data range of 1.
        reference: The ground truth.
        valid_mask: The valid pixels (height, width). Windows that contain an invalid pixel are excluded.

    Returns:
        The mean over bands, or NaN if no window fits.
    """
    if min(reference.shape[1:]) < SSIM_WINDOW:
        return math.nan
    if valid_mask is not None:
        valid_mask = _apply_ssim_window((~valid_mask).float()) == 0
    scores = []
    for x, y in zip(prediction, reference, strict=True):
        # Subtracting the mean prevents catastrophic cancellation in the float32 variances.
        center = y.mean()
        x, y = (x - center).float(), (y - center).float()
        mean_x, mean_y, squares, products = map(_apply_ssim_window, (x, y, x * x + y * y, x * y))
        structure = (2 * (products - mean_x * mean_y) + 0.03**2) / (squares - mean_x**2 - mean_y**2 + 0.03**2)
        mean_x, mean_y = mean_x + center, mean_y + center
        luminance = (2 * mean_x * mean_y + 0.01**2) / (mean_x**2 + mean_y**2 + 0.01**2)
        scores.append(_compute_band_means((luminance * structure)[None], valid_mask))
    return float(torch.cat(scores).mean())


def compute_sam(prediction: Tensor, reference: Tensor, valid_mask: Tensor | None = None) -> float:
    """Compute the spectral angle mapper (SAM).

    Args:
        prediction: The image to score.
        reference: The ground truth.
        valid_mask: The pixels that count (height, width). All-zero pixels have no angle and never count.

    Returns:
        The mean angle between a pixel's two spectra, in degrees.
    """
    norms = (prediction.square().sum(0) * reference.square().sum(0)).sqrt_()
    angles = ((prediction * reference).sum(0) / norms).clamp_(-1, 1).acos_()
    return math.degrees((angles if valid_mask is None else angles[valid_mask]).nanmean())


def compute_ergas(prediction: Tensor, reference: Tensor, scale: int, valid_mask: Tensor | None = None) -> float:
    """Compute Wald's relative dimensionless global error (ERGAS).

    Args:
        prediction: The image to score.
        reference: The ground truth.
        scale: The upscaling factor.
        valid_mask: The pixels that count (height, width).

    Returns:
        The root mean square over bands of the RMSE as a percentage of the band's mean, divided by `scale`.
    """
    mse = _compute_band_means((prediction - reference).square_(), valid_mask)
    relative = mse / _compute_band_means(reference, valid_mask).square()
    return 100 / scale * float(relative[relative.isfinite()].mean().sqrt())


def _compute_band_means(image: Tensor, valid_mask: Tensor | None) -> Tensor:
    return (image.flatten(1) if valid_mask is None else image[:, valid_mask]).mean(1, dtype=torch.float64)


def _apply_ssim_window(plane: Tensor) -> Tensor:
    """Filter `plane` (height, width) with the separable Gaussian window, without padding."""
    weights = torch.exp(-((torch.arange(SSIM_WINDOW) - SSIM_WINDOW // 2) ** 2) / (2 * SSIM_SIGMA**2))
    first, *rest = (weights / weights.sum()).tolist()
    for dim in (0, 1):
        size = plane.shape[dim] - SSIM_WINDOW + 1
        total = plane.narrow(dim, 0, size) * first
        for offset, weight in enumerate(rest, 1):
            total.add_(plane.narrow(dim, offset, size), alpha=weight)
        plane = total
    return plane
