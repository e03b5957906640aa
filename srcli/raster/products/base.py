"""The provider-independent description of a product."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from xml.etree.ElementTree import ParseError

from rasterio.enums import ColorInterp

from srcli.errors import SrcliError
from srcli.raster.band_names import COMMON_NAME
from srcli.raster.metadata import Band, Tags
from srcli.raster.paths import get_file_name
from srcli.raster.vsi import HTML_PAGE, HTML_PAGE_ERROR, read_text

COLOR_INTERPS = {"red": ColorInterp.red, "green": ColorInterp.green, "blue": ColorInterp.blue}
JSON_FILE = re.compile(r".*\.(geo)?json", re.IGNORECASE)
MAX_METADATA_BYTES = 64 << 20


@dataclass(frozen=True)
class Asset:
    """One raster file of a product.

    Attributes:
        path: Its path or URL.
        bands: What the product's metadata states about its bands. Unset properties are taken from the file.
        aliases: Other names by which its band can be requested.
        nodata: The nodata value that the metadata states for each band. It takes precedence over the file's.
        has_scaling: Whether the metadata states the scale and offset in `bands`, which then replace the file's.
        default_nodata: The mission's nodata value, for a file of unsigned integers that declares none.
        default_scaling: The mission's scale and offset, for a file of 16-bit integers that declares none.
        is_spectral: Whether it is known to hold spectral bands, as opposed to angles, masks or derived quantities.
        is_optional: Whether it is read only if it is requested by name.
    """

    path: str
    bands: tuple[Band, ...]
    aliases: tuple[str, ...] = ()
    nodata: tuple[float | None, ...] = ()
    has_scaling: bool = False
    default_nodata: float | None = None
    default_scaling: tuple[float, float] = (1, 0)
    is_spectral: bool = False
    is_optional: bool = False

    @property
    def name(self) -> str:
        """Its bands' descriptions, joined by commas."""
        return ",".join(band.description or "" for band in self.bands)

    @property
    def is_categorical(self) -> bool:
        """Whether it has classes or quality flags."""
        return self.bands[0].is_categorical


@dataclass(frozen=True)
class Product:
    """A parsed metadata file.

    Attributes:
        metadata_path: Its path or URL.
        assets: The rasters that it lists, the optional ones last.
        tags: The tags for the output.
        path_prefixes: Files that start with one of these are part of the product, not separate images.
        is_from_catalog: Whether the metadata is a catalog's and not the mission's, so that its offsets may be wrong.
        warnings: Messages for the user about the metadata.
    """

    metadata_path: str
    assets: tuple[Asset, ...]
    tags: Tags
    path_prefixes: tuple[str, ...] = ()
    is_from_catalog: bool = False
    warnings: tuple[str, ...] = ()


def read_metadata_text(path: str) -> str | None:
    """Return the content of the metadata file `path`, or None if it is not found.

    Raises:
        SrcliError: It cannot be fetched, is larger than `MAX_METADATA_BYTES`, or is an HTML page.
    """
    text = read_text(path, MAX_METADATA_BYTES)
    if text and HTML_PAGE.match(text):
        raise SrcliError(HTML_PAGE_ERROR)
    return text


@contextmanager
def translate_parse_errors(path: str) -> Iterator[None]:
    """Raise the errors of parsing the metadata file `path` as a `SrcliError` that names it."""
    try:
        yield
    except RecursionError:
        raise SrcliError(f"its metadata, {get_file_name(path)}, is nested too deeply; download it again") from None
    except (ParseError, ValueError, LookupError, TypeError, AttributeError, ArithmeticError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        problem = f"its metadata, {get_file_name(path)}, is damaged or truncated ({cause})"
        raise SrcliError(f"{problem}; download it again") from None


def build_spectral_band(
    name: str, common_name: str | None, center: float | None, width: float | None, scale: float = 1, offset: float = 0
) -> Band:
    """Return a band with wavelength tags, both in GDAL's IMAGERY domain and as its Sentinel-2 driver writes them.

    Args:
        name: The band's description.
        common_name: Its STAC common name, such as "red".
        center: Its central wavelength, in micrometers.
        width: Its full width at half maximum, in micrometers.
        scale: Multiplies a stored value to give the physical one.
        offset: Is added after `scale`.
    """
    tags: Tags = {"": {COMMON_NAME: common_name} if common_name else {}}
    if center:
        tags[""] |= {"WAVELENGTH": f"{center * 1000:g}", "WAVELENGTH_UNIT": "nm"}
        tags["IMAGERY"] = {"CENTRAL_WAVELENGTH_UM": f"{center:g}"} | ({"FWHM_UM": f"{width:g}"} if width else {})
    return Band(COLOR_INTERPS.get(common_name or "", ColorInterp.undefined), name, None, scale, offset, tags)


def build_product_tags(time: str | None, satellite: str | None, **extra_tags: object) -> Tags:
    """Return the dataset tags for the ISO 8601 `time`, `satellite` and `extra_tags`, omitting those that are None."""
    imagery = {"ACQUISITIONDATETIME": time and _format_utc_time(time), "SATELLITEID": satellite}
    domains: dict[str, Mapping[str, object]] = {
        "": {"ACQUISITION_TIME": time, "SATELLITE": satellite, **extra_tags},
        "IMAGERY": imagery,
    }
    return {name: {k: str(v) for k, v in items.items() if v is not None} for name, items in domains.items()}


def _format_utc_time(time: str) -> str:
    """Return the ISO 8601 `time` as GDAL's ACQUISITIONDATETIME, which is in UTC and has no offset."""
    with suppress(ValueError):
        if (parsed := datetime.fromisoformat(time)).utcoffset():
            time = parsed.astimezone(UTC).isoformat()
    return time[:19].replace("T", " ")


def merge_band_metadata(stored: Band, declared: Band) -> Band:
    """Return the file's band `stored`, with the name, unit, tags and flags that a product sets in `declared`."""
    keeps_color = declared.color_interp == ColorInterp.undefined and stored.color_interp != ColorInterp.gray
    return replace(
        stored,
        color_interp=(stored if keeps_color else declared).color_interp,
        description=declared.description,
        aliases=declared.aliases,
        unit=declared.unit or stored.unit,
        tags=merge_tags(stored.tags, declared.tags),
        is_categorical=declared.is_categorical or stored.is_categorical,
        outlier_fill_values=declared.outlier_fill_values or stored.outlier_fill_values,
    )


def merge_tags(first: Tags, second: Tags) -> Tags:
    """Return the tags of `first` and `second`, of which `second` wins."""
    return {domain: first.get(domain, {}) | second.get(domain, {}) for domain in first | second}
