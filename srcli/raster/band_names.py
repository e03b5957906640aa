"""Translates the names by which users request bands."""

import re
from collections.abc import Sequence

from srcli.raster.metadata import RGB, Band

COMMON_NAME = "COMMON_NAME"
"""The band tag with a STAC common name, such as "red"."""
TWO_DIGIT_COMMON_NAMES = {"B02": "blue", "B03": "green", "B04": "red", "B08": "nir"}
"""For bands without that tag. Only Sentinel-2 and HLS pad their band numbers, and they agree on these."""


def normalize_band_name(name: str) -> str:
    """Return `name` in a canonical form, so that B04, b4 and SR_B4 compare equal."""
    return re.sub(r"^((sr|st)_)?b0*(?=\d)", "b", name.casefold())


def get_common_name(band: Band) -> str:
    """Return the common name of `band`, by its tag or its description, or "" if it is unknown."""
    return band.tags.get("", {}).get(COMMON_NAME) or TWO_DIGIT_COMMON_NAMES.get(band.description or "", "")


def resolve_band_names(bands: Sequence[Band], names: tuple[str, ...]) -> tuple[str, ...]:
    """Return `names` with each common name, alias or other spelling of one of `bands` replaced by its description.

    The color of a band without a description is replaced by its number.
    """
    described = {band.description: band for band in bands if band.description}
    descriptions: dict[str, str] = {}
    for description, band in described.items():
        for alias in filter(None, (get_common_name(band), *band.aliases)):
            descriptions.setdefault(normalize_band_name(alias), description)
    for number, band in enumerate(bands, 1):
        if not band.description and band.color_interp in RGB:
            descriptions.setdefault(band.color_interp.name, str(number))
    descriptions |= {normalize_band_name(description): description for description in described}
    return tuple(name if name in described else descriptions.get(normalize_band_name(name), name) for name in names)
