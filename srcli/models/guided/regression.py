"""The closed-form stage: a local regression of each band's detail on the guides' detail gives the injection gains.

Planes are shaped (bands, height, width) and normalized so that their detail is about 1. Lengths are in LR pixels.
The constants were tuned together on held-out parts of the training scenes. Halving or doubling any of the first five
changes the mean gain on Sentinel-2, Landsat 8 and IKONOS by at most 0.05 dB.
"""

from typing import NamedTuple, Self

import torch
from torch import Tensor

from srcli.models.guided.operators import (
    ResamplingGrid,
    blur_as_bicubic,
    blur_hr,
    blur_lr,
    deconvolve,
    downsample,
    replicate,
    upsample_gaussian,
)

WINDOW_SIGMA = 1.1
"""Sigma of the Gaussian window of each local regression."""
COEFFICIENT_SIGMA = 1.2
"""Sigma of the blur that averages the coefficients of overlapping windows."""
RIDGE = 0.01
"""Ridge penalty, as a fraction of the guides' local power."""
RESIDUAL_RIDGE = 0.15
"""Additional ridge penalty, as a fraction of the power that the scene's coefficients leave unexplained."""
UNCERTAINTY_WEIGHT = 0.3
"""Strength with which coefficients shrink toward 0 as the local R squared falls."""
MID_FREQUENCY_SIGMA = 1.5
"""Sigma of the high-pass filter for mid-frequency detail, and of the window for local contrast."""
WHITENESS_RANGE = (0.05, 0.07)
"""High- to mid-frequency power ratio over which detail counts as noise. Land: 0.03; calm sea: 0.06; white: 0.1."""
LOW_CONTRAST_POWER, LOW_CONTRAST_WHITENESS = 1.5, 0.04
"""Below this mid-frequency power an area is much flatter than the scene, and up to this whiteness is added."""
HIGH_CONTRAST_RANGE = (4, 12)
"""Mid-frequency power above which white detail is signal, such as gardens that a sharp sensor aliases."""
RESIDUAL_RANGE = (0.3, 0.55)
"""Values of 1 - R squared below which the guides confirm white detail as signal."""
UNSHARP_SIGMA = 0.27
"""Sigma of the unsharp mask that matches a guide's sharpness to a band's. Half of it costs 0.14 dB; twice, 0.01."""
EPSILON = 1e-6


class GuideDetail(NamedTuple):
    """The guides' detail, shaped (guides, bands, height, width): one version for the sharpness of each band."""

    lr_detail: Tensor
    """The high frequencies that the LR sensor would measure."""
    hr_detail: Tensor
    """The frequencies that the LR sensor would lose, on the HR grid."""
    mid_frequency_detail: Tensor
    lr: Tensor
    """The guides as the LR sensor would measure them."""

    @classmethod
    def from_guides(cls, grid: ResamplingGrid, guides: Tensor, usable_mask: Tensor | None) -> Self:
        """Decompose guides into LR and HR detail.

        Args:
            grid: The calibrated grid.
            guides: Components on the HR grid, shaped (guides, [tiles,] height, width).
            usable_mask: 0 at the LR pixels where the detail must be zero and 1 elsewhere, or None.

        Returns:
            Detail whose second axis holds the guides and their unsharp mask, for `match_sharpness`.
        """
        guides = torch.stack([guides, compute_unsharp_mask(grid, guides)], 1)
        lr = grid.apply(downsample, guides)
        lr_detail, hr_detail = grid.extract_detail(lr), guides - grid.apply(deconvolve, lr)
        detail = lr_detail, hr_detail, grid.extract_detail(lr, MID_FREQUENCY_SIGMA)
        if usable_mask is not None:
            for part, mask in zip(detail, (usable_mask, grid.apply(replicate, usable_mask), usable_mask), strict=True):
                part.mul_(mask)
        return cls(*detail, lr)

    def predict_bands(self, coefficients: Tensor) -> Self:
        """Return the combinations of the leading guides by `coefficients`, with tiles merged into the band axis."""
        parts = (combine_planes(coefficients, part[: coefficients.shape[1], 0]) for part in self)
        return type(self)(*(part.flatten(0, -3) for part in parts))

    def match_sharpness(self, sharpness: Tensor) -> Self:
        """Return the detail for each band: that of `from_guides`, plus `sharpness` (bands,) times the unsharp mask.

        A tile axis is merged into the band axis, with the tile index varying fastest.
        """
        amounts = sharpness.view(-1, *[1] * (self.lr_detail.ndim - 2))
        return type(self)(*(torch.addcmul(part[:, :1], part[:, 1:], amounts).flatten(1, -3) for part in self))


class RegressionResult(NamedTuple):
    """The closed-form estimate, and the intermediate planes that the network reads."""

    estimate: Tensor
    """The bands on the HR grid."""
    injected_detail: Tensor
    """The part of the estimate that came from the guides."""
    detail: Tensor
    """The bands' high-frequency detail. This and the following planes are on the LR grid."""
    mid_frequency_detail: Tensor
    residual: Tensor
    """The part of `detail` that the guides do not explain."""
    r_squared: Tensor
    """The fraction of the local power of `detail` that the guides explain."""
    noise: Tensor
    """1 where a band holds only sensor noise, as over calm water, and 0 where it holds signal."""


def fit_regression(
    grid: ResamplingGrid, lr: Tensor, guides: GuideDetail, scene_coefficients: Tensor
) -> RegressionResult:
    """Deconvolve bands and inject the guides' detail.

    Args:
        grid: The calibrated grid.
        lr: Normalized bands on the LR grid.
        guides: The guides' detail, matched to each band's sharpness.
        scene_coefficients: Coefficients of the regression over the whole scene, shaped (bands, guides).

    Returns:
        The estimate and its intermediate planes.
    """
    detail, mid_frequency_detail = grid.extract_detail(lr), grid.extract_detail(lr, MID_FREQUENCY_SIGMA)
    coefficients, r_squared = _fit_local_coefficients(grid, guides.lr_detail, detail, scene_coefficients)
    noise = _estimate_noise_fraction(grid, detail, mid_frequency_detail, r_squared)
    coefficients *= 1 - noise
    injected_detail = _sum_products(grid.apply(upsample_gaussian, coefficients, COEFFICIENT_SIGMA), guides.hr_detail)
    residual = detail - _sum_products(coefficients, guides.lr_detail)
    estimate = grid.apply(deconvolve, lr.lerp(grid.apply(blur_as_bicubic, lr), noise)).add_(injected_detail)
    return RegressionResult(estimate, injected_detail, detail, mid_frequency_detail, residual, r_squared, noise)


def compute_unsharp_mask(grid: ResamplingGrid, hr: Tensor) -> Tensor:
    """Return the planes `hr` minus their blur by `UNSHARP_SIGMA` LR pixels of `grid`."""
    return hr - grid.apply(blur_hr, hr, UNSHARP_SIGMA)


def combine_planes(coefficients: Tensor, planes: Tensor) -> Tensor:
    """Return the linear combinations (N, H, W) of `planes` (C, H, W) with `coefficients` (N, C)."""
    return (coefficients @ planes.flatten(1)).unflatten(1, planes.shape[1:])


def apply_ramp(values: Tensor, start: float, end: float) -> Tensor:
    """Map `values` linearly so that `start` gives 0 and `end` gives 1, and return them clamped to that range."""
    return ((values - start) / (end - start)).clamp_(0, 1)


def _fit_local_coefficients(
    grid: ResamplingGrid, x: Tensor, y: Tensor, scene_coefficients: Tensor
) -> tuple[Tensor, Tensor]:
    """Regress `y` on `x` around every pixel. Return the coefficients (guides, bands, height, width) and R squared.

    The ridge prior is `scene_coefficients` times the factor in [0, 1] that fits locally, so a flat band gets 0.
    """
    # Without these weights, a shore or a cloud would determine the coefficients of the low-contrast area beside it.
    weight = (grid.apply(blur_lr, _sum_products(x, x) / len(x), 0.7) + 0.1).sqrt_()
    weight *= weight.sqrt()
    weighted = x / weight
    # The Gram matrix is symmetric, so only its upper triangle is stored.
    gram = [grid.apply(blur_lr, weighted[index] * x[index:], WINDOW_SIGMA) for index in range(len(x))]
    cross = grid.apply(blur_lr, weighted * y, WINDOW_SIGMA)
    power = grid.apply(blur_lr, y * y / weight, WINDOW_SIGMA)

    prior = scene_coefficients.T[..., None, None]
    rows = ([*(gram[j][i - j] for j in range(i)), *gram[i]] for i in range(len(x)))
    prior_cross = torch.stack([_sum_products(row, prior) for row in rows])
    covariance, prior_power = _sum_products(cross, prior), _sum_products(prior_cross, prior)
    prior_factor = (covariance / (prior_power + EPSILON)).clamp_(0, 1)
    cross -= prior_factor * prior_cross
    residual_power = (power - prior_factor * (2 * covariance - prior_factor * prior_power)).clamp_(min=0)

    ridge = RIDGE * sum(row[0] for row in gram) / len(x) + RESIDUAL_RIDGE * residual_power + EPSILON
    update = _solve_per_pixel(gram, ridge, cross)
    residual = ((residual_power - _sum_products(update, cross)) / (power + EPSILON)).clamp_(0, 1)
    r_squared = 1 - residual
    # A window has so few pixels that any guide explains part of it by chance.
    confidence = r_squared / (r_squared + UNCERTAINTY_WEIGHT * residual * residual)
    return update.addcmul_(prior_factor, prior).mul_(confidence), r_squared


def _estimate_noise_fraction(
    grid: ResamplingGrid, detail: Tensor, mid_frequency_detail: Tensor, r_squared: Tensor
) -> Tensor:
    """Detect detail that no guide shares and that is too white to have passed the optics. Deconvolution triples it."""
    mid_frequency_power = mid_frequency_detail * mid_frequency_detail
    contrast = grid.apply(blur_lr, mid_frequency_power, MID_FREQUENCY_SIGMA) + EPSILON * EPSILON
    fractions = torch.stack([detail * detail / contrast, mid_frequency_power / contrast, 1 - r_squared])
    high, mid, residual = grid.apply(blur_lr, fractions, 2)
    whiteness = high / (mid + EPSILON) + LOW_CONTRAST_WHITENESS * LOW_CONTRAST_POWER / (LOW_CONTRAST_POWER + contrast)
    # A sensor with a higher MTF passes more high-frequency signal.
    whiteness -= 0.07 * (grid.rows.mtf - 0.3)
    noise = apply_ramp(whiteness, *WHITENESS_RANGE) * apply_ramp(residual, *RESIDUAL_RANGE)
    return noise * (1 - apply_ramp(contrast, *HIGH_CONTRAST_RANGE))


def _solve_per_pixel(gram: list[Tensor], ridge: Tensor, cross: Tensor) -> Tensor:
    """Solve (`gram` + `ridge` I) x = `cross` at every pixel by Gaussian elimination, which needs no pivoting here."""
    rows = [[row[0] + ridge, *row[1:], value] for row, value in zip(gram, cross, strict=True)]
    for i, row in enumerate(rows):
        rows[i] = [entry / row[0] for entry in row[1:]]
        for j in range(1, len(gram) - i):
            pairs = zip(rows[i + j], rows[i][j - 1 :], strict=True)
            rows[i + j] = [torch.addcmul(entry, row[j], other, value=-1) for entry, other in pairs]
    solution: list[Tensor] = []
    for *factors, value in reversed(rows):
        for factor, known in zip(factors, solution, strict=True):
            value.addcmul_(factor, known, value=-1)
        solution.insert(0, value)
    return torch.stack(solution)


def _sum_products(first: Tensor | list[Tensor], second: Tensor) -> Tensor:
    """Sum `first * second` over the first axis without materializing all the products."""
    total = first[0] * second[0]
    for left, right in zip(first[1:], second[1:], strict=True):
        total.addcmul_(left, right)
    return total
