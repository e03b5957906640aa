"""Finds clouds: from a product's quality band, and by comparing the dates of a time series."""

from collections.abc import Callable, Sequence

import numpy as np

from srcli.raster.data import Array
from srcli.raster.metadata import RasterMetadata

CLOUD_DECODERS: dict[str, Callable[[Array], Array]] = {
    # Sentinel-2: defective, cloud shadow, cloud of medium and of high probability, and cirrus.
    "SCL": lambda classes: np.isin(classes, (1, 3, 8, 9, 10)),
    # Landsat Collection 2: dilated cloud, cirrus, cloud and cloud shadow.
    "QA_PIXEL": lambda flags: flags & 0b11110 != 0,
    # Landsat Collection 1: cloud.
    "BQA": lambda flags: flags & 0b10000 != 0,
    # HLS: cloud, adjacent to cloud, and cloud shadow.
    "FMASK": lambda flags: flags & 0b1110 != 0,
}
"""For the description of a quality band, the function that marks clouds and their shadows in its integer values."""
CLOUD_BRIGHTNESS_RATIO = 1.5
"""A pixel this much brighter than its median over dates is taken for cloud. It only ranks dates, and masks nothing."""


def find_quality_band(metadata: RasterMetadata) -> tuple[int, Callable[[Array], Array]] | None:
    """Return the index of the cloud band in `metadata` and its entry in CLOUD_DECODERS, or None if it has none."""
    for index, band in enumerate(metadata.bands):
        if decode := CLOUD_DECODERS.get((band.description or "").upper()):
            return index, decode
    return None


def compare_brightness(brightness: Sequence[Array]) -> Array:
    """Return each date's brightness as a ratio to the lower median over dates, shaped (dates, height, width).

    Args:
        brightness: For each date, a plane of physical values on a common grid, with NaN where it is invalid.

    Returns:
        NaN where a date is invalid, and 1 where the median is not positive.
    """
    planes = np.stack(brightness)
    middle = (np.isfinite(planes).sum(0, keepdims=True) - 1).clip(0) // 2
    median = np.take_along_axis(np.sort(planes, 0), middle, 0)
    return np.divide(planes, median, out=planes * 0 + 1, where=median > 0)
