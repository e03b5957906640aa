"""Detects the bounds of a quantity such as an index or a percentage.

A sample can miss an extreme, so inference uses a bound only to stop overshoot, and never clips an input value to it.
"""

import math

import numpy as np

from srcli.raster.data import MIN_FILL_AREA, Array
from srcli.raster.metadata import Band

COMMON_RANGES = ((0, 1), (-1, 1), (0, 100))
"""Fractions, normalized indexes and percentages, after scale and offset."""
MIN_RANGE_COVERAGE = 0.25
"""The fraction of a range that the sample must span. A dark 8-bit band is within 0 to 100, and is no percentage."""
RELATIVE_TOLERANCE = 1e-6
"""About 8 times the epsilon of float32."""
MAX_DISCRETE_SPAN = 16
"""An integer band that spans fewer levels is bounded by its own extremes."""
MIN_CLIPPED_FRACTION = 0.001
"""The fraction of the sample that must equal an extreme for it to be a clipping level. In 64 real bands, the
median extreme has 0.00005 of the values, and the upper quartile 0.0002."""
NEIGHBORHOOD_FRACTION, NEIGHBORHOOD_STEPS = 0.01, 3.5
"""It must also outnumber the values within this fraction of the range, or the next 3 levels, which a ramp does not."""


def detect_value_range(values: Array, band: Band) -> tuple[float, float]:
    """Return the bounds of `band` in stored values, given its sampled `values`.

    They are the declared range, or else a common one that contains `values`, narrowed to any clipping level.
    """
    for fill in (*filter(None, band.area_fill_values), *(fill.value for fill in band.outlier_fill_values)):
        if (is_fill := values == fill).any():
            values = values[~is_fill]
    if not values.size or (low := float(values.min())) == (high := float(values.max())):
        return band.value_range
    ranges = [_get_declared_range(band)]
    if band.scale > 0:
        ranges += [((a - band.offset) / band.scale, (b - band.offset) / band.scale) for a, b in COMMON_RANGES]
    tolerance = RELATIVE_TOLERANCE * (high - low)
    containing = ((a, b) for a, b in ranges if a - tolerance <= low and high <= b + tolerance)
    lower, upper = next(((a, b) for a, b in containing if high - low > MIN_RANGE_COVERAGE * (b - a)), band.value_range)
    is_discrete = values.dtype.kind != "f" and high - low < MAX_DISCRETE_SPAN
    if is_discrete or _is_clipping_level(values, low, high):
        lower = low
    if is_discrete or _is_clipping_level(values, high, low):
        upper = high
    if values.dtype.kind != "f":
        lower, upper = (round(bound) if math.isfinite(bound) else bound for bound in (lower, upper))
    return lower, upper


def _get_declared_range(band: Band) -> tuple[float, float]:
    """Return the range in the CF convention's tags, which are in stored values."""
    tags = band.tags.get("", {})
    text = tags.get("valid_range", f"{tags.get('valid_min', '-inf')},{tags.get('valid_max', 'inf')}")
    try:
        low, high = map(float, text.strip("{}[]").replace(",", " ").split())
    except ValueError:
        return band.value_range
    return low, high


def _is_clipping_level(values: Array, extreme: float, opposite_extreme: float) -> bool:
    if np.count_nonzero(values == extreme) < max(MIN_FILL_AREA, MIN_CLIPPED_FRACTION * values.size):
        return False
    distances = np.abs(values.astype(np.float64) - extreme)
    distances = distances[distances > 0]
    radius = max(NEIGHBORHOOD_FRACTION * abs(opposite_extreme - extreme), NEIGHBORHOOD_STEPS * distances.min())
    return bool(values.size - distances.size > np.count_nonzero(distances <= radius))
