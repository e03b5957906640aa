"""Selects the bands of a raster that make its true-color or grayscale image."""

from srcli.raster.band_names import get_common_name, normalize_band_name
from srcli.raster.metadata import RGB, Band, RasterMetadata

COLORS = tuple(color.name for color in RGB)
NUMBERED_RGB = ("b4", "b3", "b2")
NEWER_SENSOR_BANDS = {"b8a", "b9", "b10", "b11", "b12"}
"""Sentinel-2 and Landsat 8 and 9 have `NUMBERED_RGB`. Earlier Landsats, whose red is B3, have none of these bands."""
RGB_WAVELENGTHS, WAVELENGTH_TOLERANCE = (0.65, 0.55, 0.48), 0.03
"""In micrometers."""
RGB_BY_BAND_COUNT = {8: (4, 2, 1), 12: (3, 2, 1), 13: (3, 2, 1)}
"""WorldView-2 and 3, and Sentinel-2's Level-2A and Level-1C. They are often stored as one file with no band names."""


def find_color_bands(metadata: RasterMetadata) -> dict[str, int]:
    """Return the index in `metadata` of each of "red", "green" and "blue" that a name or a wavelength identifies."""
    bands = {index: band for index, band in enumerate(metadata.bands) if not band.is_categorical}
    names = {index: _list_names(band) for index, band in bands.items()}
    all_names = set[str]().union(*names.values())
    # Without B1, an earlier Landsat has no true color, and the same bands are its usual false color.
    is_numbered = bool(NEWER_SENSOR_BANDS & all_names) or "b1" not in all_names
    candidates = [
        {color: next((i for i in names if key in names[i]), None) for color, key in zip(COLORS, keys, strict=True)}
        for keys in [COLORS, *[NUMBERED_RGB] * is_numbered]
    ]
    candidates.append({})
    for color, wavelength in zip(COLORS, RGB_WAVELENGTHS, strict=True):
        errors = {index: abs(band.wavelength - wavelength) for index, band in bands.items()}
        matches = (index for index in errors if errors[index] <= WAVELENGTH_TOLERANCE)
        candidates[-1][color] = min(matches, key=errors.__getitem__, default=None)
    return max(({color: i for color, i in found.items() if i is not None} for found in candidates), key=len)


def select_display_bands(metadata: RasterMetadata) -> list[int]:
    """Return the indexes of red, green and blue in `metadata`; if unknown, of its first three or one measurements."""
    if len(colors := find_color_bands(metadata)) == len(COLORS):
        return list(colors.values())
    if len(metadata.bands) in RGB_BY_BAND_COUNT and not any(band.description for band in metadata.bands):
        return list(RGB_BY_BAND_COUNT[len(metadata.bands)])
    continuous = [index for index, band in enumerate(metadata.bands) if band.is_continuous] or [0]
    return continuous[: 3 if len(continuous) >= 3 else 1]


def _list_names(band: Band) -> set[str]:
    """Return a band's names in lower case. A description overrides the color that GDAL assigns by position."""
    description = normalize_band_name(band.description or "")
    is_described = get_common_name(band) or description in {color.name for color in RGB}
    return {description, get_common_name(band), "" if is_described else band.color_interp.name}
