"""Co-registration of real pairs: estimates a subpixel shift or affine transform, and each band's gain and offset."""

from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np
from scipy import ndimage

from srcli.errors import SrcliError
from srcli.raster.data import Array, RasterData

MAX_SHIFT = 3
"""The search radius, in low-resolution pixels."""
MIN_VALID_PIXELS = 36
MIN_CORRELATION = 0.6
"""The band-pass correlation below which two images are considered to show different scenes."""

# Smaller corrections are estimation error, and are dropped so that synthetic pairs stay unchanged. The units are
# high-resolution pixels, a fraction of the band's standard deviation, and quantization steps.
NEGLIGIBLE_SHIFT = 0.15
NEGLIGIBLE_CHANGE, NEGLIGIBLE_LEVELS = 0.01, 0.6

MAX_DRIFT = 3
"""In low-resolution pixels: the largest change of the shift from the center of a window to a corner."""
MIN_DRIFT_BENEFIT, DRIFT_OVERFIT_PIXELS = 0.05, 200
"""A drift must remove this fraction of the unexplained variance, plus the second value over the pixel count."""

Matrix = tuple[tuple[float, ...], ...]


@dataclass(frozen=True)
class Alignment:
    """The correction of a high-resolution image. The low-resolution image stays as its sensor recorded it."""

    shift: tuple[float, float]
    """Down and to the right at `center`, in high-resolution pixels."""
    gains: tuple[float, ...]
    offsets: tuple[float, ...]
    drift: Matrix | None = None
    """The 2 x 2 derivative of the shift by (row, column), if the images differ in pixel size or rotation."""
    center: tuple[float, float] = (0, 0)
    """The (row, column) at which `drift` adds nothing."""

    def apply(self, hr: Array, origin: tuple[int, int] = (0, 0)) -> Array:
        """Return `hr` registered and rescaled.

        Args:
            hr: Floats (bands, height, width), with NaN for nodata.
            origin: The position of its first pixel, in the coordinates of `center`.
        """
        if self.drift or any(self.shift):
            drift = np.array(self.drift) if self.drift else None
            hr = _warp_image(hr, np.array(self.shift), drift, np.subtract(self.center, origin))
        return hr * np.reshape(self.gains, (-1, 1, 1)) + np.reshape(self.offsets, (-1, 1, 1))


def estimate_alignment(lr: Array, hr: Array, scale: int, quantization_step: float) -> Alignment | None:
    """Estimate the correction that aligns `hr` with `lr`.

    Args:
        lr: Floats (bands, height, width), with NaN for nodata.
        hr: The same extent, with `scale` times the height and width.
        scale: The ratio of their resolutions.
        quantization_step: The step between values of `lr`: 1 for integer data, and otherwise 0.

    Returns:
        The correction, or None if the images share fewer than `MIN_VALID_PIXELS` valid pixels.

    Raises:
        SrcliError: Their correlation is below `MIN_CORRELATION`.
    """
    bands, height, width = lr.shape
    downsampled_hr = hr.reshape(bands, height, scale, width, scale).mean((2, 4))
    valid_mask = np.isfinite(lr + downsampled_hr).all(0)
    if valid_mask.sum() < MIN_VALID_PIXELS:
        return None
    lr, downsampled_hr = (np.where(valid_mask, image, np.nan) for image in (lr, downsampled_hr))
    is_equal = np.nanmean(np.square(lr - downsampled_hr)) <= quantization_step**2
    if is_equal and np.nanstd(_apply_bandpass(downsampled_hr)) <= quantization_step:
        return Alignment((0, 0), (1,) * bands, (0,) * bands)
    shift, drift = _estimate_transform(lr, downsampled_hr, NEGLIGIBLE_SHIFT / scale)
    shift *= scale
    if drift is None:
        shift = np.where(np.abs(shift - shift.round()) < NEGLIGIBLE_SHIFT, shift.round(), shift) + 0.0
    shifted = _warp_image(downsampled_hr, shift / scale, drift)
    correlation = _compute_correlation(_apply_bandpass(lr), _apply_bandpass(shifted))
    if not correlation >= MIN_CORRELATION:
        raise SrcliError(
            f"their correlation is only {correlation:.2f} at the best shift of up to {MAX_SHIFT} low-resolution pixels"
        )
    gains, offsets = zip(
        *(_fit_gain_and_offset(*planes, quantization_step) for planes in zip(lr, shifted, strict=True)), strict=True
    )
    matrix = None if drift is None else tuple(map(tuple, drift.tolist()))
    center = (height * scale - 1) / 2, (width * scale - 1) / 2
    return Alignment((float(shift[0]), float(shift[1])), gains, offsets, matrix, center)


def _estimate_transform(lr: Array, downsampled_hr: Array, tolerance: float) -> tuple[Array, Array | None]:
    """Return the shift, and the drift if it improves the fit and moves a corner by over twice `tolerance` pixels."""
    target, source = (_standardize_bands(_apply_bandpass(image)).mean(0) for image in (lr, downsampled_hr))
    shift, _, shift_residual = _refine_transform(target, source, _search_integer_shift(target, source), None, 3)
    half_size = np.array(target.shape) / 2
    _, drift, _ = _refine_transform(target, source, shift, np.zeros((2, 2)), 1)
    assert drift is not None
    if (np.abs(drift) @ half_size).max() < 2 * tolerance:
        return shift, None
    center_shift, drift, residual = _refine_transform(target, source, shift, drift, 5)
    assert drift is not None
    min_benefit = MIN_DRIFT_BENEFIT + DRIFT_OVERFIT_PIXELS / np.isfinite(target).sum()
    is_significant = residual < (1 - min_benefit) * shift_residual and (np.abs(drift) @ half_size).max() <= MAX_DRIFT
    return (center_shift, drift) if is_significant else (shift, None)


def _search_integer_shift(target: Array, source: Array) -> Array:
    """Return the integer shift of the plane `source` that has the highest correlation with `target`."""
    radius = min(MAX_SHIFT, min(target.shape) // 8)
    padded, (height, width) = np.pad(source, radius, constant_values=np.nan), target.shape

    def correlate_at(shift: tuple[int, ...]) -> float:
        shifted = padded[None, radius - shift[0] :, radius - shift[1] :][:, :height, :width]
        return _compute_correlation(target[None], shifted)

    return np.array(max(product(range(-radius, radius + 1), repeat=2), key=correlate_at), float)


def _refine_transform(
    target: Array, source: Array, shift: Array, drift: Array | None, step_count: int
) -> tuple[Array, Array | None, float]:
    """Refine `shift`, and `drift` unless it is None, by Gauss-Newton steps. Also return the last residual variance."""
    positions = np.indices(target.shape) - (np.reshape(target.shape, (2, 1, 1)) - 1) / 2
    residual = np.inf
    for _ in range(step_count):
        warped = _warp_image(source[None], shift, drift)[0]
        gradients = np.gradient(warped)
        drift_terms = [] if drift is None else [gradient * position for gradient in gradients for position in positions]
        predictors = warped, ndimage.laplace(warped), *gradients, *drift_terms
        coefficients = _fit_least_squares(target, *predictors)
        if (gain := coefficients[0]) <= 0:
            break
        errors = target - np.tensordot(coefficients, predictors, 1)
        residual = np.nanvar(errors) if np.isfinite(errors).any() else np.inf
        shift = shift - np.clip(coefficients[2:4] / gain, -0.5, 0.5)
        drift = None if drift is None else drift - coefficients[4:].reshape(2, 2) / gain
    return shift, drift, float(residual)


def _fit_gain_and_offset(lr: Array, downsampled_hr: Array, quantization_step: float) -> tuple[float, float]:
    """Fit one band. A Laplacian term absorbs any difference in sharpness, which would otherwise bias the gain."""
    valid_mask = np.isfinite(lr + downsampled_hr)
    target, source = (
        _apply_gaussian(np.where(valid_mask, plane, np.nan)[None], 1.5)[0] for plane in (lr, downsampled_hr)
    )
    deviation = float(source[valid_mask].std())
    has_variation = deviation > 1e-9 * np.abs(source[valid_mask]).max()
    gain = _fit_least_squares(target, source, ndimage.laplace(source))[0] if has_variation else 1
    hr_mean, lr_mean = downsampled_hr[valid_mask].mean(), lr[valid_mask].mean()
    tolerance = max(NEGLIGIBLE_CHANGE * deviation, NEGLIGIBLE_LEVELS * quantization_step)
    if np.hypot(lr_mean - hr_mean, (gain - 1) * deviation) <= tolerance:
        return 1, 0
    return float(gain), float(lr_mean - gain * hr_mean)


def _fit_least_squares(target: Array, *predictors: Array) -> Array:
    """Return the coefficients of `predictors` in a fit with an intercept, over the pixels that are finite in all."""
    samples = np.stack([target, *predictors], -1).reshape(-1, 1 + len(predictors))
    samples = samples[np.isfinite(samples).all(1)]
    if not len(samples):
        return np.eye(len(predictors))[0]
    samples = samples - samples.mean(0)
    return np.linalg.lstsq(samples[:, 1:], samples[:, 0])[0]


def _compute_correlation(first: Array, second: Array) -> float:
    """Return the median correlation over bands, which is robust to one constant or uncorrelated band."""
    valid_mask = np.isfinite(first + second).all(0)
    if valid_mask.sum() < MIN_VALID_PIXELS / 2:
        return 0
    first, second = (_standardize_bands(image[:, valid_mask, None]) for image in (first, second))
    by_band = (first * second).mean((1, 2))
    return float(np.median(by_band[by_band != 0])) if by_band.any() else 0


def _standardize_bands(image: Array) -> Array:
    centered = image - np.nanmean(image, (1, 2), keepdims=True)
    deviation = np.sqrt(np.nanmean(np.square(centered), (1, 2), keepdims=True))
    return centered / np.where(deviation > 0, deviation, np.inf)


def _apply_bandpass(image: Array) -> Array:
    return _apply_gaussian(image, 1) - _apply_gaussian(image, 3)


def _apply_gaussian(image: Array, sigma: float) -> Array:
    valid_mask = np.isfinite(image)
    # Subtracting the minimum keeps a constant band exactly constant.
    minimum = np.where(valid_mask, image, np.inf).min((1, 2), keepdims=True)
    total, weight = (
        ndimage.gaussian_filter(x, (0, sigma, sigma))
        for x in (np.where(valid_mask, image - minimum, 0), valid_mask.astype(float))
    )
    return np.where(valid_mask, total / np.maximum(weight, 1e-9) + minimum, np.nan)


def _warp_image(image: Array, shift: Array, drift: Array | None = None, center: Array | None = None) -> Array:
    """Move `image` by `shift + drift @ (position - center)`, where `center` defaults to the middle of `image`.

    Cubic splines keep nearly all detail. Pixels from nodata or from outside `image` are NaN.
    """
    center = (np.array(image.shape[1:]) - 1) / 2 if center is None else center

    def warp_plane(plane: Array, order: int, **boundary: Any) -> Array:
        if drift is None:
            return ndimage.shift(plane, shift, order=order if (shift % 1).any() else 0, **boundary)
        return ndimage.affine_transform(plane, np.eye(2) - drift, drift @ center - shift, order=order, **boundary)

    valid_mask, planes = np.isfinite(image), []
    for plane, mask in zip(RasterData(image, valid_mask).fill_nearest(), valid_mask, strict=True):
        is_invalid = warp_plane((~mask).astype(np.float32), 1, mode="grid-constant", cval=1) > 0.1
        planes.append(np.where(is_invalid, np.nan, warp_plane(plane, 3, mode="nearest")))
    return np.stack(planes)
