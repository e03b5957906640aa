"""The input features of the guided network.

Detail is divided by its local contrast, so features are independent of units and a constant band gets no correction.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from srcli.models.guided.calibration import Calibration
from srcli.models.guided.operators import ResamplingGrid, blur_lr, resample_to_half_pixels, upsample_linear
from srcli.models.guided.regression import MID_FREQUENCY_SIGMA, GuideDetail, RegressionResult, fit_regression

MAX_INPUT_GUIDES = 3
"""The number of leading guide components in the input."""
BASE_CHANNELS, CONTEXT_CHANNELS, SCENE_CHANNELS = 9 + 5 * MAX_INPUT_GUIDES, 4, 14
"""Input channels that every network reads, and the following ones that its `context` and `gains` settings add."""
INPUT_CHANNELS = BASE_CHANNELS + CONTEXT_CHANNELS + SCENE_CHANNELS
HR_DETAIL_SCALE = 0.2
"""Scales HR detail to the typical amplitude of LR detail."""
MIN_POWER_RATIO = 0.01
"""Below this fraction of the predicted power a band is flat, as over water, and the scene's detail fades out."""
MAX_FEATURE = 8
"""Detail over contrast exceeds this only at the edge of a constant area."""


class NetworkInput(NamedTuple):
    """The network's input for some bands, and the planes that its output applies to."""

    planes: Tensor
    """Shaped (bands, INPUT_CHANNELS, height, width) on the LR grid."""
    correction_scale: Tensor
    """The factor from the network's corrections to normalized values."""
    estimate: Tensor
    """The closed-form estimate on the HR grid."""
    injected_details: Tensor
    """What the two gains multiply, shaped (bands, 2, H, W): HR detail by the local and the scene regression."""


def build_network_input(
    grid: ResamplingGrid, lr: Tensor, sibling_prediction: Tensor, guide_detail: GuideDetail, calibration: Calibration
) -> NetworkInput:
    """Run the closed-form stage, and build the network's input from it.

    Args:
        grid: The calibrated grid.
        lr: Normalized bands on the LR grid. Any tile axis is merged into the band axis, varying fastest.
        sibling_prediction: Their prediction from the other bands of their group.
        guide_detail: The result of `GuideDetail.from_guides`.
        calibration: The calibration of these bands.

    Returns:
        The input for each band.
    """
    guides = guide_detail.match_sharpness(calibration.sharpness)
    prediction = guide_detail.predict_bands(calibration.guide_coefficients)
    calibration = calibration.repeat_bands(len(lr) // len(calibration.offsets))
    fit = fit_regression(grid, lr, guides, calibration.coefficients)
    lr_detail, hr_detail = (part[:MAX_INPUT_GUIDES].transpose(0, 1).flatten(0, 1) for part in guides[:2])
    guide_features = torch.cat([lr_detail[:, None], to_subpixels(grid, hr_detail).mul_(HR_DETAIL_SCALE)], 1)
    guide_features /= _compute_local_contrast(grid, guide_features, 1e-3)
    # The sign of a component is arbitrary, so each is oriented to correlate positively with the band.
    signs = calibration.coefficients[:, :MAX_INPUT_GUIDES, None, None, None].sign()
    guide_features = (guide_features.unflatten(0, (len(signs), -1)) * signs).flatten(1, 2)

    detail = torch.cat([fit.detail[:, None], to_subpixels(grid, fit.injected_detail).mul_(HR_DETAIL_SCALE)], 1)
    contrast = _compute_local_contrast(grid, detail, 1e-5)
    planes = detail.new_zeros(len(detail), INPUT_CHANNELS, *detail.shape[2:])
    planes[:, :5], planes[:, 5], planes[:, 6] = detail, 2 * fit.residual, fit.mid_frequency_detail / 8
    planes[:, :7].div_(contrast).clamp_(-MAX_FEATURE, MAX_FEATURE)
    planes[:, 7] = 2 * fit.r_squared - 1
    planes[:, 8].fill_(6 * (grid.rows.mtf - 0.38))
    planes[:, 9 : 9 + guide_features.shape[1]] = guide_features
    context = planes[:, BASE_CHANNELS:]
    context[:, 0], context[:, 1] = 2 * calibration.sharpness[:, None, None], fit.noise
    context[:, 2].fill_(math.log2(grid.rows.step / 2))
    # With a single guide, the second and third components are its gradients.
    context[:, 3].fill_(len(calibration.basis) == 1)

    scene = planes[:, -SCENE_CHANNELS:]
    scene[:, :4] = to_subpixels(grid, prediction.hr_detail).mul_(HR_DETAIL_SCALE)
    scene[:, 4], scene[:, 5] = prediction.lr_detail, prediction.mid_frequency_detail / 8
    scene[:, 6:9], power_ratio = _estimate_gains(grid, lr, fit, prediction, calibration.dark_levels)
    scene[:, 9:12] = ((calibration.residuals + 0.01).log() / 2 + 1)[..., None, None]
    sibling_error = sibling_prediction - lr
    scene[:, 12] = 2 * grid.extract_detail(sibling_error)
    scene[:, 13] = grid.extract_detail(sibling_error, MID_FREQUENCY_SIGMA) / 4
    for features in scene[:, :6], scene[:, 12:]:
        features.div_(contrast).clamp_(-MAX_FEATURE, MAX_FEATURE)
    fade = grid.apply(upsample_linear, (power_ratio / MIN_POWER_RATIO).clamp_(max=1))
    injected_details = torch.stack([fit.injected_detail, fade.mul_(prediction.hr_detail)], 1)
    return NetworkInput(planes, (2 - 1.9 * fit.noise[:, None]) * contrast, fit.estimate, injected_details)


def _estimate_gains(
    grid: ResamplingGrid, lr: Tensor, fit: RegressionResult, prediction: GuideDetail, dark_levels: Tensor
) -> tuple[Tensor, Tensor]:
    """Return three planes about the local gain of `prediction` that, unlike the regression, are robust to aliasing.

    They are the slope and the signed R squared at mid frequencies, and the log gain of high-pass modulation.
    Also return the band's mid-frequency power divided by that of `prediction`.
    """
    x, y = prediction.mid_frequency_detail, fit.mid_frequency_detail
    covariance, x_power, y_power = grid.apply(blur_lr, torch.stack([x * y, x * x, y * y]), 2)
    slope = (covariance / (x_power + 1e-3)).clamp_(-2, 4)
    r_squared = covariance * covariance.abs() / (x_power * y_power + 1e-6)
    levels = (torch.stack([lr, prediction.lr], 1) - dark_levels[..., None, None]).clamp_(min=0).add_(2).log_()
    gains = torch.stack([slope - 1, 2 * r_squared - 1, (levels[:, 0] - levels[:, 1]).clamp_(-2, 2)], 1)
    return gains, y_power / (x_power + 1e-6)


def to_subpixels(grid: ResamplingGrid, hr: Tensor) -> Tensor:
    """Resample `hr` (N, H, W) to 2 x 2 subpixels per LR pixel of `grid`, and return them as (N, 4, h, w)."""
    return F.pixel_unshuffle(grid.apply(resample_to_half_pixels, hr)[:, None], 2)


def _compute_local_contrast(grid: ResamplingGrid, planes: Tensor, floor: float) -> Tensor:
    lr_power, *hr_powers = planes.square().unbind(1)
    return (grid.apply(blur_lr, lr_power + sum(hr_powers) / 4, MID_FREQUENCY_SIGMA) + floor).sqrt_()[:, None]
