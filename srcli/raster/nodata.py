"""Chooses one nodata value for bands that declare different ones, and protects undeclared fill from blending."""

import math
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from srcli.raster.data import MIN_FILL_AREA, Array, RasterData, can_represent, mask_non_finite
from srcli.raster.metadata import FillValue, RasterMetadata
from srcli.raster.windows import Window

FILL_RADIUS = MIN_FILL_AREA - 1
"""The radius of the neighborhoods that decide about fill. It contains any component of `MIN_FILL_AREA` pixels."""
RAMP_LENGTH, MIN_RAMP_RATIOS = 3, (2, 1.25)
"""An area's edge is a ramp where this many pixels move away from its value, the last this many times as far as each
of the others. A plane gives at least 3 and 1.5. A collar gives 1 and 1, or 2 and 1 if its first pixel is blended."""
MIN_RAMP_FRACTION = 0.5
"""Of the edge within `FILL_RADIUS`. The coasts of an elevation model flooded to three levels have 0.56 to 0.77.
A Sentinel-2 swath edge, and collars around 28 aerial images, radar and the same model, have up to 0.14."""
FILL_HALO = 2 * FILL_RADIUS + RAMP_LENGTH
"""The context, in pixels, that decides whether a pixel is fill."""


def choose_nodata(declared: Iterable[float], dtype: np.dtype[Any], sample: list[RasterData]) -> float:
    """Choose the single nodata value that a GeoTIFF can declare.

    Args:
        declared: The bands' nodata values, which are preferred to the extremes of `dtype`. Zero is tried last of
            them, because it is the likeliest to be valid outside the sample.
        dtype: The output's data type.
        sample: Windows of the raster.

    Returns:
        The first candidate that the fewest valid pixels of `sample` equal.
    """
    extremes = [math.nan] if dtype.kind == "f" else [np.iinfo(dtype).min, np.iinfo(dtype).max]
    values = (*sorted(declared, key=lambda value: value == 0), *extremes)
    candidates = [float(value) for value in values if can_represent(dtype, value)]
    sample = [pixels.unprotect() for pixels in sample]
    return min(candidates, key=lambda value: sum(((p.data == value) & p.full_mask).sum() for p in sample))


def get_nodata_step(nodata: float, dtype: np.dtype[Any]) -> float:
    """Return the distance from `nodata` at which a value of `dtype` is valid. GDAL compares floats with a tolerance."""
    return max(2e-6 * abs(nodata), float(np.finfo(np.float32).tiny)) if dtype.kind == "f" else 1


def move_off_nodata(values: Array, nodata: float, get_targets: Callable[..., Array]) -> None:
    """Move the pixels that would be read as nodata by one `get_nodata_step`, in place.

    Args:
        values: The pixels.
        nodata: The value to avoid.
        get_targets: Takes the index arrays of those pixels, and returns the values toward which they move.
    """
    step = get_nodata_step(nodata, values.dtype)
    is_nodata = (
        np.abs(values.astype(np.float64) - nodata) < step / 2 if values.dtype.kind == "f" else values == int(nodata)
    )
    if is_nodata.any():
        index = is_nodata.nonzero()
        values[index] = nodata + step * np.sign(np.nan_to_num(get_targets(*index).astype(np.float64) - nodata))


def apply_nodata(pixels: RasterData, nodata: float) -> RasterData:
    """Return `pixels` with `nodata` in the invalid pixels only. A valid pixel at that value moves toward zero."""
    values = pixels.data
    if math.isfinite(nodata):
        move_off_nodata(values := values.copy(), nodata, lambda *_: np.array(0 if nodata else 1))
    return replace(pixels, data=values).fill_invalid(nodata)


def read_masking_fill(read: Callable[[Window], RasterData], window: Window, metadata: RasterMetadata) -> RasterData:
    """Read a window, mark its non-finite values invalid, and protect its undeclared fill.

    A window that contains a fill value is read again with `FILL_HALO`, so that overlapping windows get the same mask.

    Args:
        read: Reads any window of the raster.
        window: The window to read.
        metadata: Describes the bands that `read` returns, with their detected fill values.

    Returns:
        The pixels of `window`.
    """
    pixels = mask_non_finite(read(window))
    candidates = _find_fill_candidates(pixels, metadata)
    if not any(candidates):
        return pixels
    padded_window = window.pad(FILL_HALO).intersection(metadata.window)
    padded = pixels if padded_window == window else read(padded_window)
    fill_mask = np.zeros(padded.data.shape, bool)
    for group in map(list, metadata.band_groups):
        for bands in [[index] for index in group] if metadata.bands[group[0]].has_band_gaps else [group]:
            for value in set(metadata.bands[bands[0]].area_fill_values) & set(candidates[bands[0]]):
                fill_mask[bands] |= _find_area_fill(padded.data[bands], value, metadata.bands[bands[0]].has_sharp_fill)
    for index, band in enumerate(metadata.bands):
        for fill in band.outlier_fill_values:
            if fill.value in candidates[index]:
                fill_mask[index] |= _find_isolated_fill(padded.data[index], fill)
    return pixels.protect(fill_mask[:, *window.relative_to(padded_window).slices])


def _find_fill_candidates(pixels: RasterData, metadata: RasterMetadata) -> list[list[float]]:
    """Return, for each band, those of its fill values that occur in `pixels`."""
    candidates = []
    for band, data in zip(metadata.bands, pixels.data, strict=True):
        values = (*band.area_fill_values, *(fill.value for fill in band.outlier_fill_values))
        low, high = (np.fmin.reduce(data, None).item(), np.fmax.reduce(data, None).item()) if values else (0, 0)
        candidates.append([value for value in values if low <= value <= high and (data == value).any()])
    return candidates


def count_edges_and_ramps(data: Array, mask: Array, value: float) -> Array:
    """Examine the edge of the areas of a band that equal `value`.

    Args:
        data: The band (height, width).
        mask: The areas.
        value: Their value.

    Returns:
        Two planes: how many of each pixel's four sides are on the edge, and how many of those lead up a ramp.
    """
    counts = np.zeros((2, *mask.shape), np.int32)
    quantization_step = 0 if data.dtype.kind == "f" else 1
    for turn_count in range(4):
        plane, is_fill = np.rot90(data, turn_count), np.rot90(mask, turn_count)
        rows, columns = (is_fill[:-RAMP_LENGTH] & ~is_fill[1 : 1 - RAMP_LENGTH]).nonzero()
        distances = np.abs(plane[rows + np.arange(1, RAMP_LENGTH + 1)[:, None], columns].astype(float) - value)
        is_ramp = (distances[1:] >= distances[:-1]).all(0)
        is_ramp &= (distances[-1] > np.array(MIN_RAMP_RATIOS)[:, None] * (distances[:-1] - quantization_step)).all(0)
        np.rot90(counts[0], turn_count)[rows, columns] += 1
        np.rot90(counts[1], turn_count)[rows, columns] += is_ramp
    return counts


def _find_area_fill(data: Array, value: float, has_sharp_edges: bool) -> Array:
    """Return the connected areas in which all bands of `data` equal `value`.

    In a single band without `has_sharp_edges`, the parts near a gradual edge are left out. They are measurements, such
    as a sea at 0, and excluding them from blending would turn the coast into steps.
    """
    mask = _remove_small_components((data == value).all(0))
    if len(data) > 1 or has_sharp_edges or not mask.any() or mask.all():
        return mask
    from scipy import ndimage

    edge_counts, ramp_counts = counts = count_edges_and_ramps(data[0], mask, value)
    is_edge, size = edge_counts > 0, 2 * FILL_RADIUS + 1
    for axis in (1, 2):
        ndimage.correlate1d(counts, np.ones(size), axis, counts, mode="constant")
    is_gradual = is_edge & (ramp_counts > MIN_RAMP_FRACTION * edge_counts)
    return mask & ~ndimage.maximum_filter(is_gradual, size, mode="constant") if is_gradual.any() else mask


def _remove_small_components(mask: Array) -> Array:
    """Return `mask` without its 8-connected components of fewer than `MIN_FILL_AREA` pixels."""
    count = np.count_nonzero(mask)
    if count < MIN_FILL_AREA:
        return np.zeros_like(mask)
    if count == mask.size:
        return mask
    from scipy import ndimage

    labels, _ = ndimage.label(mask, structure=np.ones((3, 3)))
    return mask & (np.bincount(labels.ravel()) >= MIN_FILL_AREA)[labels]


def _find_isolated_fill(data: Array, fill: FillValue) -> Array:
    """Return where `data` equals `fill.value` and no other value within `FILL_RADIUS` is within `fill.clearance` of it.

    Elsewhere the value is a measurement that the sample missed, such as the center of a saturated cloud.
    """
    mask: Array = data == fill.value
    is_close = (np.abs(data.astype(np.float64) - fill.value) < fill.clearance) & ~mask
    if not is_close.any():
        return mask
    from scipy import ndimage

    return mask & ~ndimage.maximum_filter(is_close, 2 * FILL_RADIUS + 1, mode="constant")
