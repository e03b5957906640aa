"""Infers band properties that a file does not declare. It runs once, on a sample, so that all tiles agree."""

from dataclasses import replace

from rasterio.enums import ColorInterp

from srcli.raster.detection.categorical import has_categorical_colors, has_categorical_values
from srcli.raster.detection.fill import detect_outlier_fill, detect_white_collar, has_band_gaps, has_sharp_fill
from srcli.raster.detection.native_grid import mark_upsampled_bands
from srcli.raster.detection.value_range import detect_value_range
from srcli.raster.metadata import Band, RasterMetadata
from srcli.raster.sampling import RasterSample

MIN_OPAQUE_FRACTION = 0.5
"""Of the nonzero values, those at the maximum: 1.0 in two real alpha bands, under 0.001 in two NAIP infrared bands."""
MIN_TEXTURED_FRACTION = 0.2
"""Of the nonzero values, those with a second difference above 1: up to 0.02 in those alpha bands, from 0.83 in NAIP."""
MAX_MASK_BAND_COUNT = 4
"""A raster of up to this many bands may be a set of masks, one for each class."""
PHYSICAL_UNITS = frozenset(["m", "metre", "metres", "meter", "meters", "ft", "foot", "feet", "cm", "mm", "db", "k"])


def detect_band_properties(
    metadata: RasterMetadata, sample: RasterSample, is_display_image: bool, detect_categorical: bool
) -> RasterMetadata:
    """Detect categorical bands, undeclared fill, value ranges and native grids.

    Args:
        metadata: The bands to examine.
        sample: A sample of those bands.
        is_display_image: Whether it is a non-georeferenced image, in which 8-bit black and white are never fill.
        detect_categorical: False if the user has stated which bands are categorical.

    Returns:
        `metadata` with the detected properties set on its bands.
    """
    if detect_categorical:
        metadata = _mark_categorical_bands(metadata, sample, is_display_image)
    bands = list(metadata.bands)
    may_have_fill = not is_display_image or metadata.dtype.itemsize > 1
    for group in metadata.band_groups:
        group_sample = sample.select_bands(list(group))
        collar = () if is_display_image or metadata.declares_validity else detect_white_collar(group_sample)
        has_gaps = len(group) > 1 and 0 in bands[group[0]].area_fill_values and has_band_gaps(group_sample)
        for index in (index for index in group if bands[index].is_continuous):
            band = replace(bands[index], area_fill_values=bands[index].area_fill_values + collar)
            band = replace(band, has_band_gaps=has_gaps)
            if len(group) == 1:
                values = group_sample.get_valid_values()
                band = replace(band, has_sharp_fill=0 in band.area_fill_values and has_sharp_fill(group_sample))
                outliers = detect_outlier_fill(values) if may_have_fill else ()
                band = replace(band, outlier_fill_values=band.outlier_fill_values + outliers)
                band = replace(band, value_range=detect_value_range(values, band))
            bands[index] = band
    metadata = replace(metadata, bands=tuple(bands))
    return mark_upsampled_bands(metadata, sample, is_display_image)


def detect_mislabeled_alpha(band: Band, sample: RasterSample) -> Band:
    """Return the alpha `band`, marked as a measurement if its `sample` is neither mostly opaque nor smooth.

    GDAL tags any fourth 8-bit band as alpha by default, including near infrared.
    """
    values = sample.get_valid_values()
    values = values[values != 0]
    if not values.size or (values == values.max()).mean() > MIN_OPAQUE_FRACTION:
        return band
    planes = [pixels.data[0].astype(float) for pixels in sample.windows.values()]
    textured_count = sum(int((abs(p[:, 2:] - 2 * p[:, 1:-1] + p[:, :-2]) > 1).sum()) for p in planes)
    is_measurement = textured_count / values.size > MIN_TEXTURED_FRACTION
    return replace(band, color_interp=ColorInterp.undefined, is_tagged_alpha=True) if is_measurement else band


def _has_units(band: Band) -> bool:
    """Return whether `band` declares a physical quantity. Class bands in netCDF have units such as "1" or "none"."""
    return band.scale != 1 or (band.unit or "").casefold() in PHYSICAL_UNITS


def _mark_categorical_bands(metadata: RasterMetadata, sample: RasterSample, is_display_image: bool) -> RasterMetadata:
    rgb = list(metadata.rgb_indexes)
    categorical = set(rgb) if rgb and has_categorical_colors(sample.select_bands(rgb)) else set()
    continuous = [i for i, band in enumerate(metadata.bands) if band.is_continuous and i not in categorical]
    candidates = [i for i in continuous if not (is_display_image and i in rgb) and not _has_units(metadata.bands[i])]
    categorical |= {i for i in candidates if has_categorical_values(sample.select_bands([i]))}
    # In a set of masks, the band of a class that the sample missed is constant.
    if (
        categorical
        and len(metadata.bands) <= MAX_MASK_BAND_COUNT
        and not any(sample.select_bands([i]).has_variation for i in continuous if i not in categorical)
    ):
        categorical |= set(continuous)
    bands = (replace(band, is_categorical=True) if i in categorical else band for i, band in enumerate(metadata.bands))
    return replace(metadata, bands=tuple(bands))
