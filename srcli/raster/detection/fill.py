"""Detects fill: nodata values that a file uses without declaring them."""

from functools import cache
from itertools import product

import numpy as np

from srcli.raster.data import MIN_FILL_AREA, Array, can_represent
from srcli.raster.metadata import FillValue
from srcli.raster.nodata import count_edges_and_ramps
from srcli.raster.sampling import RasterSample
from srcli.raster.windows import Window

NINES = (999, 9999, 99999, 999999, 999.9, 9999.9)
TYPE_LIMITS = (2**15 - 1, 2**15, 2**16 - 1, 2**31 - 1, 2**31, 2**32 - 1, 1e20, 1e30, 1e38, 9.969209968386869e36)
COMMON_FILL_VALUES = tuple(sign * magnitude for magnitude in (*NINES, *TYPE_LIMITS) for sign in (-1, 1))
MAX_UNCONDITIONAL_FILL = -9999
"""Common values up to this one are fill even if the sample has no data to compare them with."""
MAX_OUTLIER_COUNT = 3
MIN_RELATIVE_GAP = 0.25
"""An outlier lies at least this fraction of the other values' range beyond them.
Of 33 frequent extremes in 64 real bands, 32 have gaps under 0.01, and one, a saturated 255, has 0.37."""
MIN_GAP_STEPS, MIN_STEP_COUNT = 8, 8
"""An uncommon outlier's gap is also this many median steps between levels, estimated from more than this many steps.
That keeps the extreme levels of a coarsely quantized band valid."""
MAX_COLLAR_BORDER_BRIGHTNESS = 0.8
"""The median of the pixels that border a collar, as a fraction of white. In 29 aerial images, the median of
the brightest channel is 0.29 to 0.71."""
BORDER_WINDOW_SIZE = 64
MAX_COLLAR_RAMP_FRACTION = 0.25
"""See `nodata.MIN_RAMP_FRACTION`. A short stretch of a collar can pass that local test where a cloud rises from it."""
MIN_SHARED_GAP_FRACTION = 0.25
"""Of a band's zeros, those that are zero in all bands. Landsat 7's gaps are up to 14 pixels wide and about 2 apart."""
MIN_GAP_EDGE_COUNT, MIN_GAP_BORDER_RATIO = 32, 0.8
"""The median of a gap's border, relative to its band's, is about 1. In 28 aerial images with up to 30% of the values
clipped to zero, those with that many edges reach 0.61."""


def detect_outlier_fill(values: Array) -> tuple[FillValue, ...]:
    """Return the fill values of a band, given its sampled `values`.

    These are the common fill values far outside its range, sampled or not, and any isolated minimum or maximum.
    """
    common = _get_common_fill_values(values.dtype)
    rest, outliers = values[values != 0], list[float]()
    for get_extreme in (np.min, np.max):
        while rest.size and len(outliers) < MAX_OUTLIER_COUNT:
            if not _is_outlier(value := get_extreme(rest), rest, value in common):
                break
            rest, outliers = rest[rest != value], [*outliers, value.item()]
    if np.isin(rest[:1], common).all() and (rest == rest[:1]).all():
        # The sample has nothing but fill.
        return tuple(FillValue(value, -value / 2) for value in common.tolist() if value <= MAX_UNCONDITIONAL_FILL)
    low, high = float(rest.min()), float(rest.max())
    gaps = {value: max(low - value, value - high) for value in (*common.tolist(), *outliers)}
    fill_values = (value for value, gap in gaps.items() if value in outliers or gap > max(high - low, abs(value) / 2))
    return tuple(FillValue(value, gaps[value] / 2) for value in fill_values)


def detect_white_collar(sample: RasterSample) -> tuple[float, ...]:
    """Return the type's maximum if it fills a corner of `sample` and ends at a sharp edge; otherwise nothing.

    Saturated cloud and snow fade into their surroundings instead.
    """
    if not sample.windows or (dtype := next(iter(sample.windows.values())).data.dtype).kind != "u":
        return ()
    white, (_, _, height, width) = np.iinfo(dtype).max, sample.extent
    for row, column in ((0, 0), (0, width - 1), (height - 1, 0), (height - 1, width - 1)):
        corner = Window(row, column, row + 1, column + 1).pad(2).intersection(sample.extent)
        if (sample.read(corner).data == white).all():
            border = _read_border(sample, (row, column), white)
            if border.size and np.median(border) < MAX_COLLAR_BORDER_BRIGHTNESS * white:
                return (white,)
    return ()


def has_sharp_fill(sample: RasterSample) -> bool:
    """Return whether the zero areas in the single band of `sample` have a long edge, little of which is a ramp."""
    planes = (pixels.data[0] for pixels in sample.windows.values())
    counts = [count_edges_and_ramps(plane, plane == 0, 0).sum((1, 2)) for plane in planes if not plane.all()]
    edge_count, ramp_count = sum(counts, np.zeros(2))
    return bool(edge_count >= MIN_GAP_EDGE_COUNT and ramp_count < MAX_COLLAR_RAMP_FRACTION * edge_count)


def has_band_gaps(sample: RasterSample) -> bool:
    """Return whether the bands of `sample` have zero-filled gaps that overlap but do not coincide.

    A color that is clipped to zero in a shadow is bordered by dark pixels, and a gap by pixels of any brightness.
    """
    borders, shared_count, zero_count = [], 0, 0
    for pixels in sample.windows.values():
        is_zero = pixels.data == 0
        if (is_shared := is_zero.all(0)).any():
            shared_count += len(is_zero) * int(is_shared.sum())
            zero_count += int(is_zero.sum())
            medians = np.array([np.median(band[band != 0]) if band.any() else 1 for band in pixels.data])
            is_own = is_zero & ~is_shared
            for axis, shift in product((1, 2), (-1, 1)):
                is_border = np.roll(is_own, shift, axis) & ~is_zero
                borders.append(pixels.data[is_border] / medians[is_border.nonzero()[0]])
    if sum(map(len, borders)) < MIN_GAP_EDGE_COUNT or shared_count < MIN_SHARED_GAP_FRACTION * zero_count:
        return False
    return bool(np.median(np.concatenate(borders)) >= MIN_GAP_BORDER_RATIO)


@cache
def _get_common_fill_values(dtype: np.dtype[np.generic]) -> Array:
    return np.array([value for value in COMMON_FILL_VALUES if can_represent(dtype, value)], dtype)


def _is_outlier(value: np.generic, values: Array, is_common: bool) -> bool:
    is_equal = values == value
    is_frequent = bool(np.count_nonzero(is_equal) >= MIN_FILL_AREA)
    if is_equal.all() or not (is_common or is_frequent):
        return False
    others = values[~is_equal]
    low, high, number = float(others.min()), float(others.max()), float(value.item())
    gap = max(low - number, number - high)
    if is_common and number < 0:
        # No gap is required: resampling blends such fill with the data, and no sensor saturates at a negative value.
        return is_frequent or gap > high - low
    if gap <= MIN_RELATIVE_GAP * (high - low):
        return False
    steps = np.diff(np.unique(others).astype(float))
    return bool(is_common or (len(steps) > MIN_STEP_COUNT and gap > MIN_GAP_STEPS * np.median(steps)))


def _read_border(sample: RasterSample, start: tuple[int, int], white: int) -> Array:
    """Return the values that border the white area at `start`. Its edge is found by bisection toward a dark pixel."""
    window, pixels = next(iter(sample.windows.items()))
    darkest = np.unravel_index(pixels.data.min(0).argmin(), pixels.data.shape[1:])
    inside, outside = np.array(start), np.array(darkest) + window[:2]
    while np.abs(outside - inside).max() > 1:
        row, column = middle = (inside + outside) // 2
        is_white = (sample.read(Window(row, column, row + 1, column + 1)).data == white).all()
        inside, outside = (middle, outside) if is_white else (inside, middle)
    data = sample.read(Window(*inside, *inside + 1).pad(BORDER_WINDOW_SIZE // 2).intersection(sample.extent)).data
    from scipy import ndimage

    white_mask = (data == white).all(0)
    return data.max(0)[ndimage.binary_dilation(white_mask) & ~white_mask]
