"""Conversion of stored values to physical ones, as by `gdal_translate -unscale`, with NaN for nodata."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from srcli.raster.data import Array, RasterData
from srcli.raster.metadata import Band, FillValue, RasterMetadata, Tags

PACKING_TAGS = {"scale_factor", "add_offset", "_fillvalue", "missing_value", "valid_range", "valid_min", "valid_max"}
"""CF attributes, which describe stored values. GDAL prefixes those of a netCDF variable with its name and "#"."""


def select_unscaled_dtypes(metadata: RasterMetadata, requested: np.dtype[Any] | None) -> tuple[np.dtype[Any], ...]:
    """Return the types to compute and to write `metadata` in. The latter is `requested`, or by default float32.

    Both are float64 if float32 would alter 32-bit classes or flags.
    """
    lossless = np.promote_types(metadata.dtype, np.float32)
    has_wide_classes = metadata.dtype.kind != "f" and any(band.is_categorical for band in metadata.bands)
    written = requested or (lossless if has_wide_classes else np.dtype(np.float32))
    return np.promote_types(lossless, written), written


def unscale_metadata(metadata: RasterMetadata, dtype: np.dtype[Any]) -> RasterMetadata:
    """Return the metadata of `unscale_pixels` for a floating-point raster with `metadata`, and the same `dtype`."""

    def unscale_band(band: Band) -> Band:
        def convert(*values: float) -> list[float]:
            return [float(value) for value in _apply_scale(np.array(values, metadata.dtype), band).astype(dtype)]

        low, high = sorted(convert(*band.value_range))
        outliers = (FillValue(convert(value)[0], gap * abs(band.scale)) for value, gap in band.outlier_fill_values)
        return replace(
            band,
            scale=1,
            offset=0,
            tags=_drop_packing_tags(band.tags),
            value_range=(low, high),
            area_fill_values=tuple(convert(*band.area_fill_values)),
            outlier_fill_values=tuple(outliers),
        )

    bands = tuple(band if band.is_categorical else unscale_band(band) for band in metadata.bands)
    tags = _drop_packing_tags(metadata.tags)
    return replace(metadata, dtype=dtype, bands=bands, nodata=math.nan, has_mask=False, band_nodata=(), tags=tags)


def unscale_pixels(pixels: RasterData, metadata: RasterMetadata, dtype: np.dtype[Any]) -> RasterData:
    """Return the physical values of `pixels`, which have `metadata`, as `dtype`. Invalid pixels become NaN."""
    values = np.empty(pixels.data.shape, dtype)
    for plane, stored, band in zip(values, pixels.data, metadata.bands, strict=True):
        plane[:] = stored if band.is_categorical else _apply_scale(stored, band)
    if pixels.valid_mask is not None:
        np.copyto(values, np.nan, where=~pixels.valid_mask)
    return RasterData(values, pixels.valid_mask)


def _apply_scale(stored: Array, band: Band) -> Array:
    """Subtract first, so that the physical zero is exact. An invalid pixel may overflow."""
    with np.errstate(over="ignore"):
        return (stored - band.physical_zero) * band.scale


def _drop_packing_tags(tags: Tags) -> Tags:
    return {
        domain: {key: value for key, value in items.items() if key.rpartition("#")[2].lower() not in PACKING_TAGS}
        for domain, items in tags.items()
    }
