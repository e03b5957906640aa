"""The largest rasters that srcli accepts. They are checked on the header, before any pixel is read."""

from srcli.errors import Parameter, SrcliError

MAX_BAND_COUNT = 1024
"""Of the bands that are read."""
MAX_STORED_BAND_COUNT = 16_384
"""Of a file, of which some are selected: over 40 years of daily bands. Reading the header takes quadratic time."""
MAX_STORED_SIZE = 1 << 27
"""Of a raster, of which an area is selected: a global mosaic at 0.3 m."""
MAX_SIZE, MAX_AREA = 10_000_000, 10**12
"""Of the pixels that are processed. A Sentinel-2 tile has 1.2e8, and a 0.3 m mosaic of Portugal has 1e12."""


def check_header_size(height: int, width: int, band_count: int, requested_band_count: int) -> None:
    """Raise `SrcliError` if a raster is too large to open.

    Args:
        height: Its height in pixels.
        width: Its width in pixels.
        band_count: The number of its bands.
        requested_band_count: How many of them are requested; 0 for all.
    """
    if max(height, width) > MAX_STORED_SIZE:
        raise SrcliError(f"has {width:,} x {height:,} pixels, and the limit is {MAX_STORED_SIZE:,} a side; crop it")
    if band_count > MAX_STORED_BAND_COUNT:
        problem = f"has {band_count:,} bands and the limit for a file is {MAX_STORED_BAND_COUNT:,}"
        raise SrcliError(f"{problem}; extract at most {MAX_BAND_COUNT:,} with gdal_translate -b")
    if (requested_band_count or band_count) > MAX_BAND_COUNT:
        raise SrcliError(
            f"has {band_count} bands and the limit is {MAX_BAND_COUNT}; choose some with ", Parameter("bands")
        )


def check_processed_size(height: int, width: int, *remedy: str | Parameter) -> None:
    """Raise `SrcliError`, ending in `remedy`, if an area of `height` x `width` input pixels is too large to process."""
    if max(height, width) > MAX_SIZE or height * width > MAX_AREA:
        limit = f"{MAX_AREA:,} pixels and {MAX_SIZE:,} a side"
        raise SrcliError(f"has {width:,} x {height:,} pixels to process, and the limit is {limit}; ", *remedy)
