"""Recovers the source pixels of a window that was reprojected by nearest neighbor at about its own pixel size.

Almost no pixel repeats, but each is displaced by up to half a pixel. The rotation makes a row change to the next source
row at regular intervals, along parallel lines. On such a line, the image continues better diagonally than straight on.
"""

import numpy as np

from srcli.raster.data import Array
from srcli.raster.lattice import MAX_SHEAR, Lattice, LatticeAxis

MIN_SHEAR = 0.01
"""The tangent of 0.6 degrees. Below it, a tile has too few steps to give their spacing."""
MAX_SLOPE = 0.6
"""Of the lines. It is the relative change of the pixel size, divided by the shear."""
MIN_POWER_RATIO, MIN_SCORE = 1.6, 7
"""Of the spectrum along the lines' normal to its mean, and of the lines' evidence in standard deviations.

In windows of 256 pixels, 12 or 13 of 14 aerial and satellite images reach both at rotations of 0.7 to 6 degrees."""
MAX_STEP_EXCESS = 0.2
"""How much rougher the diagonal is than the straight continuation on the lines, relative to elsewhere. The aliasing of
an interpolated rotation, such as a satellite product's, also forms lines, but has no steps."""
MAX_SKEW = 0.25
"""Between the two axes' shears, as a fraction of either. Map projections for imagery are nearly conformal."""
MIN_SIZE, MAX_BAND_COUNT, ROW_PADDING, CANDIDATE_COUNT = 48, 3, 4, 48


def fit_rotation(planes: Array) -> Lattice | None:
    """Return the source grid of the window `planes` (bands, height, width), or None if they show no rotation."""
    if min(planes.shape[1:]) < MIN_SIZE:
        return None
    planes = planes[:MAX_BAND_COUNT].astype(float) / 2
    planes -= planes[:, :1, :1].copy()
    planes = (planes / (np.abs(planes).max() or 1)).astype(np.float32)
    rows = _find_axis(planes)
    columns = rows and _find_axis(planes.mT)
    if rows and columns and abs(rows.shear + columns.shear) < MAX_SKEW * abs(rows.shear):
        return Lattice(rows, columns)
    return None


def _find_axis(planes: Array) -> LatticeAxis | None:
    """Return the source rows of `planes`, from third differences across two columns with one side moved by a row.

    The differences lack the outermost rows, and their first column is for the boundary at x = 2.
    """
    left, right = planes[..., :-3] - 3 * planes[..., 1:-2], 3 * planes[..., 2:-1] - planes[..., 3:]
    rising, level, falling = (
        np.abs(left[:, first] + right[:, second])
        for first, second in ((np.s_[1:], np.s_[:-1]), (np.s_[1:-1], np.s_[1:-1]), (np.s_[:-1], np.s_[1:]))
    )
    rising, level, falling = rising[:, 1:] + rising[:, :-1], 2 * level, falling[:, 1:] + falling[:, :-1]
    totals = rising + level + falling + 1e-30
    if not (axis := _fit_lines(((falling - rising) / totals).mean(0))):
        return None
    rows, columns = np.ogrid[1 : planes.shape[1] - 1, 1 : planes.shape[2] - 1]
    is_step = np.diff(np.floor(axis.locate(rows + 0.5, columns + 0.5)) - rows) != 0
    excess = (((rising if axis.shear > 0 else falling) - level) / totals).mean(0)
    return axis if excess[is_step].mean() < MAX_STEP_EXCESS * excess[~is_step].mean() else None


def _fit_lines(steps: Array) -> LatticeAxis | None:
    """Return the axis whose source lines best explain `steps`, the signed evidence of a change of the source row."""
    height, width = steps.shape
    steps = steps - steps.mean()
    power = np.square(np.abs(np.fft.fft(np.fft.rfft(steps), ROW_PADDING * height, 0)))
    power /= power.mean(0) + 1e-30
    # Parallel lines x + slope * y = constant have their spectrum on one ray.
    slopes, frequencies = np.linspace(-MAX_SLOPE, MAX_SLOPE, 2 * height + 1), np.arange(1, power.shape[1])
    ray_rows = np.rint(np.outer(slopes, frequencies * len(power) / width)).astype(int)
    ratios = power[ray_rows, frequencies].mean(1)
    if ratios.max() < MIN_POWER_RATIO:
        return None
    slope = float(slopes[ratios.argmax()])

    positions = np.arange(width) + 2 + slope * (np.arange(height)[:, None] + 1.5)
    start = positions.min()
    half_pixels = np.rint(2 * (positions - start)).astype(int).ravel()
    profile, counts = np.bincount(half_pixels, steps.ravel()), np.bincount(half_pixels)
    # Adjacent candidates differ by one bin across the profile.
    shears = np.exp(np.arange(np.log(MIN_SHEAR), np.log(MAX_SHEAR), 1 / len(profile)))
    shears = shears[np.argsort(-_sum_harmonics(profile / np.sqrt(counts.clip(min=1)), shears / 2))[:CANDIDATE_COUNT]]
    cycles, bin_count = np.outer(shears / 2, np.arange(len(profile))), round(2 / MIN_SHEAR) + 3
    bins = ((cycles - np.floor(cycles)) * (2 / shears[:, None]) + 0.5).astype(int)
    bins += bin_count * np.arange(len(shears))[:, None]
    # The profile is folded by each candidate's period, and a line is two bins wide.
    sums, sizes = (
        np.convolve(np.bincount(bins.ravel(), np.tile(weights, len(shears))), [1, 1]) for weights in (profile, counts)
    )
    scores = sums / np.sqrt(sizes.clip(min=height)) / steps.std()
    if abs(scores[best := int(np.abs(scores).argmax())]) < MIN_SCORE:
        return None
    shear = float(np.sign(scores[best]) * shears[best // bin_count])
    line = start + (best % bin_count - 0.5) / 2
    return LatticeAxis(1 + slope * shear, shear, float((0.5 - shear * line) % 1))


def _sum_harmonics(profile: Array, frequencies: Array) -> Array:
    """Return the excess amplitude of `profile` at the multiples of each of `frequencies`, up to half of Nyquist."""
    amplitudes = np.abs(np.fft.rfft(profile, size := 8 * len(profile)))[: size // 4]
    indexes = np.rint(np.outer(frequencies * size, np.arange(1, 0.25 / frequencies.min()))).astype(int)
    is_included = indexes < len(amplitudes)
    excess = (amplitudes.take(indexes, mode="clip") - amplitudes.mean()) * is_included
    return np.asarray(excess.sum(1) / np.sqrt(is_included.sum(1)))
