"""Finds the bands that a network would oversharpen because their scene was decimated by nearest neighbor.

A stack often holds low-resolution bands that were interpolated to one grid. Decimating it leaves them smooth,
exactly as an optical blur would, and a network then removes a blur that the scene never had. Alone, such a band is
indistinguishable from a blurred one, so the evidence is a correlated band that is aliased.
"""

from collections.abc import Iterable

import numpy as np
from torch import Tensor

from srcli.raster.data import Array

MIN_ALIASED_ROUGHNESS = 0.45
"""Roughness is the power of second differences over 1 pixel, relative to that over 2 pixels: 1 for white noise.
Bands of six sensors have 0.49 to 0.85 after decimation by 3, and most have 0.23 to 0.32 as delivered."""
MAX_RELATIVE_ROUGHNESS = 0.6
"""Sentinel-2's interpolated 20 m bands have up to 0.5 of the 10 m bands'. Bands of one resolution have from 0.73."""
MIN_ROUGHNESS = 0.13
"""A smoother band is still oversampled, which the networks recognize."""
MIN_CORRELATION = 0.3
"""A band of noise, such as cirrus in a clear sky, is rough but uncorrelated."""


def find_oversharpened_bands(windows: Iterable[tuple[Tensor, Array]], band_count: int) -> list[int]:
    """Return which of `band_count` bands to interpolate, given sample `windows` of them with their valid-data masks."""
    roughness, correlation = measure_roughness(windows, band_count)
    is_correlated = np.abs(correlation) > MIN_CORRELATION
    aliased_roughness = (is_correlated * roughness * (roughness > MIN_ALIASED_ROUGHNESS)).max(1)
    is_oversharpened = (roughness > MIN_ROUGHNESS) & (roughness < MAX_RELATIVE_ROUGHNESS * aliased_roughness)
    return list(map(int, is_oversharpened.nonzero()[0]))


def measure_roughness(windows: Iterable[tuple[Tensor, Array]], band_count: int) -> tuple[Array, Array]:
    """Return the roughness of each of `band_count` bands in `windows`, and the correlation matrix of their detail."""
    lag_1_power, gram = np.zeros(band_count), np.zeros((band_count, band_count))
    for values, valid_mask in windows:
        planes = values.double().numpy()
        for data, mask in ((planes, valid_mask), (planes.mT, valid_mask.mT)):
            is_valid = mask[:, 4:] & mask[:, 2:-2] & mask[:, :-4]
            lag_1, lag_2 = (
                ((before + after - 2 * data[:, 2:-2]) * is_valid).reshape(band_count, -1)
                for before, after in ((data[:, 1:-3], data[:, 3:-1]), (data[:, :-4], data[:, 4:]))
            )
            lag_1_power += np.square(lag_1).sum(1)
            gram += lag_2 @ lag_2.T
    norms = np.sqrt(gram.diagonal()).clip(1e-30)
    return lag_1_power / norms**2, gram / norms / norms[:, None]
