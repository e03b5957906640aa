"""Rendering of one or three bands as an 8-bit image, with one linear stretch for a whole scene."""

from dataclasses import replace

import numpy as np
from rasterio.enums import ColorInterp

from srcli.errors import Parameter, SrcliError
from srcli.raster.data import Array, RasterData
from srcli.raster.metadata import RGB, Band, RasterMetadata
from srcli.raster.readers.base import RasterReader
from srcli.raster.sampling import sample_windows
from srcli.raster.windows import Window

RenderRange = tuple[float, float]
"""The physical values that become 0 and 255."""

SAMPLE_SIZE, SAMPLE_COUNT, SLOW_SAMPLE_COUNT = 64, 64, 25
PERCENTILES = 0.5, 99
MIN_DISPLAY_READY_LEVEL = 128
"""Unscaled 8-bit color whose upper percentile reaches this level is already stretched, and is kept as it is."""
MIN_CLOUD_WHITENESS = 0.7
"""The ratio of a pixel's darkest band to its brightest."""
MIN_CLOUD_REFLECTANCE = 0.25
MIN_CLOUD_BRIGHTNESS_RATIO, MAX_CLOUD_TEXTURE_RATIO = 1.5, 0.7
"""Relative to the rest of the scene, for data that is not reflectance. Land next to a dark sea is brighter too, but
it has more texture."""
MIN_THICK_CLOUD_RATIO, MIN_THICK_CLOUD_RATIO_AMONG_ROOFS = 2, 3
"""The brightness ratio that the brightest class needs. Thin cloud is looked for only beside such a class."""
MAX_ROOF_PIXEL_METERS = 2.9
"""Smaller pixels resolve roofs, pavement and shadows, which also form bright, smooth and white classes."""
EARTH_RADIUS_METERS = 6_371_000
MIN_CLOUD_SIZE, CLOUD_BUFFER_SIZE = 5, 21
"""In pixels. Smaller white objects, such as roofs, get no buffer."""
MIN_CLEAR_FRACTION = 0.03
"""If less of the sample is clear, the scene is stretched for its cloud or snow."""


def render_metadata(metadata: RasterMetadata) -> RasterMetadata:
    """Return the metadata of `render_pixels` for a raster with `metadata`. It has alpha if pixels can be invalid.

    Raises:
        SrcliError: `metadata` does not have one or three bands.
    """
    if len(metadata.bands) not in (1, 3):
        problem = f"has {len(metadata.bands)} bands selected, and "
        raise SrcliError(problem, Parameter("render"), " takes one or three; select them with ", Parameter("bands"))
    is_paletted = _is_paletted(metadata)
    sources = metadata.bands * 3 if is_paletted else metadata.bands
    colors = RGB if len(sources) == 3 else (ColorInterp.gray,)
    bands = tuple(
        Band(color, None if is_paletted else band.description, is_categorical=band.is_categorical)
        for color, band in zip(colors, sources, strict=True)
    )
    if _needs_alpha(metadata):
        bands += (Band(ColorInterp.alpha),)
    return replace(metadata, dtype=np.dtype(np.uint8), bands=bands, nodata=None, has_mask=False, band_nodata=())


def render_pixels(pixels: RasterData, metadata: RasterMetadata, value_range: RenderRange) -> RasterData:
    """Return `pixels`, which have `metadata`, stretched from `value_range` or looked up in their color table."""
    low, high = value_range
    # In 8 bits, a dark pixel often has the nodata value 0 in only one band.
    valid_mask = pixels.full_mask.any(0) if metadata.dtype == np.uint8 else pixels.full_mask.all(0)
    channels, alpha = [], valid_mask * np.uint8(255)
    if _is_paletted(metadata):
        table = metadata.bands[0].color_table
        # The last entry, for values outside the table, is black.
        palette = np.array([table.get(index, (0, 0, 0, 255)) for index in range(max(table) + 2)], np.uint8)
        *channels, opacity = palette.T[:, np.nan_to_num(pixels.data[0]).astype(np.intp).clip(-1, len(palette) - 1)]
        alpha = np.minimum(alpha, opacity)
    else:
        for stored, band in zip(pixels.data, metadata.bands, strict=True):
            gain = 255 / (high - low)
            with np.errstate(over="ignore", invalid="ignore"):
                levels = stored.astype(np.promote_types(stored.dtype, np.float32)) * (band.scale * gain)
                levels += (band.offset - low) * gain + 0.5
                channels.append(levels.clip(0, 255, levels).astype(np.uint8))
    values = np.stack([*channels, alpha] if _needs_alpha(metadata) else channels)
    if pixels.valid_mask is not None:
        values *= valid_mask
    return RasterData(values)


def check_render_range(metadata: RasterMetadata, value_range: RenderRange) -> None:
    """Raise SrcliError if `value_range` is far beyond what `metadata` can store, as it is if given in stored values."""
    band = metadata.bands[0]
    if metadata.dtype.kind == "f" or abs(band.scale) >= 1:
        return
    if value_range[1] > 4 * (np.iinfo(metadata.dtype).max * abs(band.scale) + abs(band.offset)):
        physical = " ".join(f"{value * band.scale + band.offset:g}" for value in value_range)
        problem = f" takes physical values, after this input's scale of {band.scale:g} and offset of {band.offset:g}"
        raise SrcliError(Parameter("render_range"), problem, f"; those stored values are {physical}")


def measure_render_range(reader: RasterReader) -> RenderRange:
    """Return the range of the clear, valid pixels in a sample of the whole scene `reader`, to four digits."""
    metadata = reader.metadata.output_metadata
    bands, count = metadata.bands, SLOW_SAMPLE_COUNT if reader.has_slow_blocks else SAMPLE_COUNT

    def read(window: Window) -> RasterData:
        return reader.read(window).select_bands(list(range(len(bands))))

    is_small = metadata.window.area <= 4 * SAMPLE_COUNT * SAMPLE_SIZE**2
    windows = [] if is_small else sample_windows(read, metadata.window, SAMPLE_SIZE, count, aligned=True)
    samples = [pixels for _, pixels in windows] if windows else [read(metadata.window)] if is_small else []
    measured = [_measure_pixels(pixels, bands) for pixels in samples]
    if not any(len(texture) for _, texture in measured):
        return 0, 255
    values, texture = (np.concatenate(arrays, -1) for arrays in zip(*measured, strict=True))
    if bands[0].is_categorical:
        low, high = values.min(), values.max()
    else:
        is_optical = len(bands) == 3 or metadata.dtype.kind == "u" or "IMAGERY" in bands[0].tags
        if is_optical:
            is_clear = _find_clear_pixels(values, texture, metadata)
            is_clear = _exclude_cloud_edges(is_clear, [pixels.full_mask.all(0) for pixels in samples])
        low, high = np.percentile(values[:, is_clear] if is_optical else values, PERCENTILES)
    is_8bit_color = metadata.dtype == np.uint8 and len(bands) == 3 and (bands[0].scale, bands[0].offset) == (1, 0)
    if is_8bit_color and high >= MIN_DISPLAY_READY_LEVEL:
        return 0, 255
    if low == high:
        low, high = (values.min(), values.max()) if np.ptp(values) else (min(0, 2 * low), max(0, 2 * high) + (not low))
    decimals = 3 - int(np.floor(np.log10(high - low)))
    return round(float(low), decimals), round(float(high), decimals)


def _measure_pixels(pixels: RasterData, bands: tuple[Band, ...]) -> tuple[Array, Array]:
    """Return the physical values (bands, N) of the valid pixels, and each one's second differences."""
    scales, offsets = np.array([(band.scale, band.offset) for band in bands]).T[..., None, None]
    valid_mask = pixels.full_mask.all(0)
    values = np.where(valid_mask, pixels.data, 0) * scales + offsets
    brightness = values.mean(0)
    texture = sum(
        np.abs(2 * brightness - np.roll(brightness, 2, axis) - np.roll(brightness, -2, axis)) for axis in (0, 1)
    )
    return values[:, valid_mask], np.asarray(texture)[valid_mask]


def _find_clear_pixels(values: Array, texture: Array, metadata: RasterMetadata) -> Array:
    """Return which of `values` (bands, N) are not cloud or snow, which are white and bright."""
    darkest, brightest, bands = values.min(0), values.max(0), metadata.bands
    is_white, is_clear = darkest >= MIN_CLOUD_WHITENESS * brightest, np.ones(len(texture), bool)
    min_count = MIN_CLEAR_FRACTION * len(texture)
    if len(bands) == 3 and bands[0].scale < 1 and np.median(brightest) < 1.5:
        is_cloud = is_white & (darkest > MIN_CLOUD_REFLECTANCE)
        return ~is_cloud if (~is_cloud).sum() >= min_count else is_clear
    resolves_roofs = _estimate_pixel_meters(metadata) <= MAX_ROOF_PIXEL_METERS
    # One band cannot show whiteness, and 8-bit imagery is already exposed for the ground.
    if resolves_roofs and (len(bands) == 1 or metadata.dtype == np.uint8):
        return is_clear
    min_ratio: float = MIN_THICK_CLOUD_RATIO_AMONG_ROOFS if resolves_roofs else MIN_THICK_CLOUD_RATIO
    relative_texture = texture / np.maximum(np.abs(brightest), 1e-30)
    # Each round removes the brighter of two classes, so thick cloud goes first and thin cloud later.
    while True:
        is_bright = is_clear & (darkest > _find_otsu_threshold(darkest[is_clear]))
        is_rest = is_clear & ~is_bright
        if not (
            is_bright.any()
            and is_rest.sum() >= min_count
            and is_white[is_bright].mean() > 0.5
            and np.median(brightest[is_bright]) > min_ratio * np.median(brightest[is_rest])
            and np.median(relative_texture[is_bright]) < MAX_CLOUD_TEXTURE_RATIO * np.median(relative_texture[is_rest])
        ):
            return is_clear
        is_clear, min_ratio = is_rest, MIN_CLOUD_BRIGHTNESS_RATIO


def _estimate_pixel_meters(metadata: RasterMetadata) -> float:
    """Return the approximate pixel height in meters, or 0 if it is unknown."""
    if not (metadata.crs and metadata.transform):
        return 0
    meters_per_unit: float = metadata.crs.units_factor[1] * (EARTH_RADIUS_METERS if metadata.crs.is_geographic else 1)
    return metadata.resolution[0] * meters_per_unit


def _exclude_cloud_edges(is_clear: Array, valid_masks: list[Array]) -> Array:
    """Return `is_clear`, which has the valid pixels of all `valid_masks`, without the thin cloud around thick cloud."""
    if is_clear.all():
        return is_clear
    from scipy import ndimage

    parts, ends = [], np.cumsum([mask.sum() for mask in valid_masks])
    for valid_mask, clear_part in zip(valid_masks, np.split(is_clear, ends[:-1]), strict=True):
        is_cloud = np.zeros_like(valid_mask)
        is_cloud[valid_mask] = ~clear_part
        is_near = ndimage.maximum_filter(ndimage.minimum_filter(is_cloud, MIN_CLOUD_SIZE), CLOUD_BUFFER_SIZE)
        parts.append(clear_part & ~is_near[valid_mask])
    remaining = np.concatenate(parts)
    return remaining if remaining.mean() >= MIN_CLEAR_FRACTION else is_clear


def _find_otsu_threshold(values: Array) -> float:
    """Return the value that splits `values` into the two classes with the largest variance between them."""
    ordered = np.sort(values)
    counts = np.arange(1, len(ordered) + 1)
    deviations = (ordered - ordered.mean()).cumsum()
    return float(ordered[(deviations**2 / (counts * np.maximum(1, len(ordered) - counts))).argmax()])


def _is_paletted(metadata: RasterMetadata) -> bool:
    return len(metadata.bands) == 1 and metadata.bands[0].is_categorical and bool(metadata.bands[0].color_table)


def _needs_alpha(metadata: RasterMetadata) -> bool:
    has_transparent_color = _is_paletted(metadata) and any(c[3] < 255 for c in metadata.bands[0].color_table.values())
    return metadata.declares_validity or metadata.dtype.kind == "f" or has_transparent_color
