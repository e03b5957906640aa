"""Locates one date's pixels in another's to within a pixel: by georeference, and then by cross-correlation."""

import math
from collections.abc import Iterable, Sequence

import numpy as np
from affine import Affine

from srcli.errors import SrcliError
from srcli.raster.data import Array
from srcli.raster.grid import Grid
from srcli.raster.windows import Window

MAX_SHIFT = 32
"""The search radius in pixels. Small images are searched to a quarter of their size."""
MIN_COMMON_PIXELS = 24**2
MIN_PEAK_SCORE = 12
"""The correlation at its peak, times the square root of the pixel count. On windows of 24 to 128 pixels, 45 pairs of
Sentinel-2 dates scored at least 17.9, and 163 pairs of unrelated images at most 7.1."""
MAX_SCALE_DIFFERENCE, MAX_ROTATION_DEGREES = 0.03, 10
"""Adjacent UTM zones differ by under 0.2% in scale and under 6 degrees in rotation."""
MAX_RESIDUAL = 1.5
"""In pixels. Windows that disagree by more with one translation are fitted by an affine transform."""


def map_window(reference: Grid, window: Window, date: Grid) -> Affine:
    """Return the transform from (column, row) of `reference` to those of `date`, linearized over `window`.

    Dates without a geotransform share their pixel coordinates.

    Raises:
        SrcliError: Only one grid has a geotransform, or their pixel sizes or orientations differ.
    """
    if reference.transform is None and date.transform is None:
        return Affine.identity()
    if reference.transform is None or date.transform is None or bool(reference.crs) != bool(date.crs):
        raise SrcliError("only one of it and the chosen date is georeferenced")
    corners = reference.project_corners(window, date)[:, ::-1]
    if not np.isfinite(corners).all():
        raise SrcliError("it does not overlap the chosen date")
    (a, d), (b, e) = (corners[1] - corners[0]) / window.width, (corners[2] - corners[0]) / window.height
    if max(abs(math.hypot(a, d) - 1), abs(math.hypot(b, e) - 1)) > MAX_SCALE_DIFFERENCE:
        raise SrcliError(f"its pixels are {1 / math.hypot(a, d):.3g} x {1 / math.hypot(b, e):.3g} of the chosen date's")
    if max(abs(math.atan2(d, a)), abs(math.atan2(b, e))) > math.radians(MAX_ROTATION_DEGREES):
        raise SrcliError(f"its grid is flipped, or rotated by more than {MAX_ROTATION_DEGREES} degrees")
    center = Affine.translation(-(window.left + window.right) / 2, -(window.top + window.bottom) / 2)
    return Affine(a, b, corners[:, 0].mean(), d, e, corners[:, 1].mean()) @ center


def estimate_integer_shift(reference: Array, date: Array) -> tuple[int, int] | None:
    """Return the whole (x, y) pixels from a feature in the plane `reference` to the same in `date`. NaN is invalid.

    The result is None if no peak reaches MIN_PEAK_SCORE.
    """
    from scipy import fft

    radius = min(MAX_SHIFT, min(reference.shape) // 4)
    shape = [fft.next_fast_len(size + radius) for size in reference.shape]
    first, second = (fft.rfft2(_normalize_detail(plane), shape) for plane in (reference, date))
    sums = np.roll(fft.irfft2(first.conj() * second, shape), (radius, radius), (0, 1))
    sums = sums[: 2 * radius + 1, : 2 * radius + 1]
    row, column = divmod(int(sums.argmax()), len(sums))
    score = sums.max() / math.sqrt(max(1, int(np.isfinite(reference + date).sum())))
    is_interior = 0 < min(row, column) <= max(row, column) < 2 * radius
    return (column - radius, row - radius) if score >= MIN_PEAK_SCORE and is_interior else None


def estimate_correction(samples: Iterable[tuple[Window, Array, Array]]) -> Affine:
    """Return the transform of the reference's pixel coordinates that corrects a date's georeference.

    Args:
        samples: Windows of the reference, each with its plane and the date's, which are NaN where invalid.

    Returns:
        The identity if too few pixels are valid in both to tell.

    Raises:
        SrcliError: The planes do not correlate.
    """
    usable = [sample for sample in samples if np.isfinite(sample[1] + sample[2]).sum() >= MIN_COMMON_PIXELS]
    shifts = {window: shift for window, *planes in usable if (shift := estimate_integer_shift(*planes))}
    if usable and not shifts:
        raise SrcliError(f"it does not match the chosen date at any shift of up to {MAX_SHIFT} pixels")
    return _fit_transform(list(shifts), np.array(list(shifts.values()))) if shifts else Affine.identity()


def _fit_transform(windows: Sequence[Window], shifts: Array) -> Affine:
    """Return the median of `shifts`, or an affine fit if only that explains them, as when a camera rotates."""
    translation = np.quantile(shifts, 0.5, 0, method="lower")
    centers = np.array([[(w.left + w.right) / 2, (w.top + w.bottom) / 2, 1] for w in windows])
    coefficients, _, rank, _ = np.linalg.lstsq(centers, shifts)
    is_affine = len(windows) > rank == 3 and np.abs(centers @ coefficients - shifts).max() < MAX_RESIDUAL
    if is_affine and np.abs(shifts - translation).max() > MAX_RESIDUAL:
        return Affine(*(coefficients.T + np.eye(2, 3)).ravel())
    return Affine.translation(*translation)


def _normalize_detail(plane: Array) -> Array:
    """Return the high frequencies of `plane` at unit local power, so that bright clouds weigh no more than land."""
    from scipy.ndimage import gaussian_filter

    valid_mask = np.isfinite(plane)

    def average_locally(values: Array, sigma: float) -> Array:
        weights = gaussian_filter(valid_mask.astype(float), sigma)
        return gaussian_filter(np.where(valid_mask, values, 0).astype(float), sigma) / weights.clip(1e-6)

    detail = np.where(valid_mask, plane - average_locally(plane, 2), 0)
    return detail / np.sqrt(average_locally(detail**2, 3) + 0.01 * np.mean(detail**2) + 1e-30)
