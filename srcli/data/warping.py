"""Reads a raster onto another grid, in bounded memory."""

import math

import numpy as np
from rasterio import warp

from srcli.raster.data import Array, RasterData
from srcli.raster.grid import Grid
from srcli.raster.readers.base import RasterReader

KERNEL_RADIUS = 4
MAX_READ_SIZE = 2048
"""The approximate height and width of one read, in source pixels."""
MIN_AVERAGING_RATIO = 1.5
"""Below this ratio of pixel sizes, an area average blurs as much as bilinear interpolation, so cubic replaces it."""


def compute_pixel_ratio(source: Grid, target: Grid) -> float:
    """Return the mean size of a pixel of `target` in pixels of `source`. Both grids must have a transform."""
    corners = target.project_corners(target.window, source)
    return math.sqrt(abs(np.linalg.det(corners[1:3] - corners[0])) / target.window.area)


def read_on_grid(reader: RasterReader, bands: list[int], source: Grid, target: Grid, is_averaged: bool) -> Array:
    """Read bands of a raster, resampled onto another grid.

    Args:
        reader: The raster.
        bands: The indexes of the bands to return.
        source: The grid of `reader`, with a transform and a CRS.
        target: The grid of the result, in any CRS.
        is_averaged: Whether to average over each pixel's area, like a detector, instead of using a cubic kernel.

    Returns:
        Floats (bands, height, width), with NaN for nodata and outside the raster.
    """
    planes, ratio = np.full((len(bands), target.height, target.width), np.nan), compute_pixel_ratio(source, target)
    resampling = warp.Resampling.average if is_averaged and ratio >= MIN_AVERAGING_RATIO else warp.Resampling.cubic
    for block in target.window.subdivide(math.ceil(MAX_READ_SIZE / ratio)):
        window = target.project_window(block, source).pad(math.ceil(KERNEL_RADIUS * ratio)).intersection(source.window)
        if not window.area:
            continue
        grids = {"src_transform": source.crop_and_scale(window).transform, "src_crs": source.crs}
        grids |= {"dst_transform": target.crop_and_scale(block).transform, "dst_crs": target.crs}
        raster = reader.read(window)
        for plane, band in zip(planes, bands, strict=True):
            values, result = to_float_with_nan(raster, [band])[0], np.full((block.height, block.width), np.nan)
            warp.reproject(values, result, **grids, src_nodata=np.nan, resampling=resampling)
            plane[block.slices] = result
    return planes


def to_float_with_nan(raster: RasterData, bands: list[int]) -> Array:
    """Return the `bands` of `raster` as floats, with NaN for invalid pixels."""
    return np.where(raster.full_mask[bands], raster.data[bands].astype(float), np.nan)
