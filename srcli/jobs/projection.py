"""Maps pixel coordinates between grids in any two CRSs, as GDAL's warper does."""

import numpy as np
from rasterio import warp
from rasterio.crs import CRS
from rasterio.transform import GCPTransformer

from srcli.raster.data import Array
from srcli.raster.env import GDAL_ERRORS
from srcli.raster.grid import Grid
from srcli.raster.windows import Window

SCALE_SAMPLES_PER_AXIS = 6


def sample_pixels(window: Window, count: int, inset: float = 0) -> tuple[Array, Array]:
    """Return the columns and rows, each (`count`, `count`), of points that span `window` less `inset` pixels."""
    row_axis, column_axis = (np.linspace(first + inset, end - inset, count) for first, end in window.ranges)
    columns, rows = np.meshgrid(column_axis, row_axis)
    return columns, rows


def to_map_coordinates(grid: Grid, columns: Array, rows: Array, crs: CRS | None) -> tuple[Array, Array]:
    """Return x and y in `crs` of the points at `columns` and `rows` of `grid`. They are NaN where undefined."""
    if grid.transform is not None:
        xs, ys = grid.transform * (columns.ravel(), rows.ravel())
    else:
        with GCPTransformer(grid.georeference.gcps) as transformer:
            xs, ys = transformer.xy(rows.ravel(), columns.ravel(), offset="ul")
    if grid.crs != crs:
        try:
            xs, ys = warp.transform(grid.crs, crs, xs, ys)
        except GDAL_ERRORS:
            # Rasterio fails for all points if one is outside a projection's domain.
            from pyproj import Transformer

            xs, ys = Transformer.from_crs(grid.crs, crs, always_xy=True).transform(xs, ys)
    points = np.reshape([xs, ys], (2, *columns.shape))
    xs, ys = np.where(np.isfinite(points).all(0), points, np.nan)
    return xs, ys


def to_pixel_coordinates(grid: Grid, xs: Array, ys: Array) -> tuple[Array, Array]:
    """Return the columns and rows on `grid` of the points `xs` and `ys` in its CRS."""
    if grid.transform is not None:
        return ~grid.transform * (xs, ys)
    with GCPTransformer(grid.georeference.gcps) as transformer:
        rows, columns = transformer.rowcol(xs.ravel(), ys.ravel(), op=np.positive)
    return np.reshape(columns, xs.shape), np.reshape(rows, xs.shape)


def is_defined_everywhere(grid: Grid, crs: CRS | None) -> bool:
    """Return whether all of `grid` can be transformed to `crs`. The corners of a full-disk image cannot."""
    xs, _ = to_map_coordinates(grid, *sample_pixels(grid.window, SCALE_SAMPLES_PER_AXIS), crs)
    return not np.isnan(xs).any()


def measure_scale(source: Grid, window: Window, target: Grid) -> tuple[float, float]:
    """Return the median length, in `target` pixels, of a row step and a column step in `window` of `source`."""
    columns, rows = sample_pixels(window, SCALE_SAMPLES_PER_AXIS, min(window.height, window.width) / 4)
    points = np.stack([columns, columns, columns + 1]), np.stack([rows, rows + 1, rows])
    pixels = np.array(to_pixel_coordinates(target, *to_map_coordinates(source, *points, target.crs)))
    lengths = np.hypot(*(pixels[:, 1:] - pixels[:, :1])).reshape(2, -1)
    lengths = lengths[:, np.isfinite(lengths).all(0)]
    scale_y, scale_x = np.median(lengths, 1) if lengths.size else (1, 1)
    return float(scale_y), float(scale_x)


def get_longitude_period(crs: CRS | None) -> float | None:
    """Return `get_x_period(crs)`, without importing shapely for a CRS such as UTM, which cannot have one."""
    if not crs or crs.to_dict().get("proj") in ("utm", "tmerc"):
        return None
    from srcli.jobs.reprojection import get_x_period

    return get_x_period(crs)
