"""Parses STAC items of versions 0.7 to 1.1."""

import json
import re
from collections import Counter
from dataclasses import replace
from pathlib import PurePath
from typing import TYPE_CHECKING, Any
from urllib.parse import unquote, urljoin, urlsplit
from urllib.request import url2pathname

from rasterio.enums import ColorInterp

from srcli.errors import Parameter, SrcliError
from srcli.raster.band_names import normalize_band_name
from srcli.raster.paths import get_file_name, is_remote
from srcli.raster.products import sentinel2
from srcli.raster.products.base import (
    COLOR_INTERPS,
    Asset,
    Product,
    build_product_tags,
    build_spectral_band,
)
from srcli.raster.products.stac_missions import apply_mission_defaults, get_platform
from srcli.raster.vsi import is_http_url, resolve_sibling

if TYPE_CHECKING:
    import pystac

Json = dict[str, Any]

RASTER_TYPE = re.compile(r"tiff|jp2|\.(tif|vrt|img)$", re.IGNORECASE)
PREVIEW_ROLE = re.compile(r"thumbnail|overview|visual|preview|browse|^TCI|^graphic", re.IGNORECASE)
BAND_FILE = re.compile(
    r"(?:^|[_.-])(?P<name>(?:S[RT]_)?B(?P<number>\d\d?)(A|_VCID_\d)?|SCL|QA_PIXEL|BQA|Fmask)"
    r"(?:_(?P<resolution>\d\d)m)?\.\w+$"
)
NUMBERED_FILE = re.compile(r"[_.-]band_?(\d+)\.\w+$", re.IGNORECASE)
COPY_SUFFIX = re.compile(r"([_-](\d+m|jp2|cog))+$", re.IGNORECASE)
"""The end of an asset key that distinguishes copies of one band, as in B02_20m and red-jp2."""
# These three are matched against the words of an asset's key, roles and band name.
SPECTRAL_WORD = re.compile(r"reflectance|radiance|temperature|panchromatic")
MASK_WORD = re.compile(r"f?masks?|cloudmask|scl|b?qa\d*|qc|udm2?|quality|q?flags?|contiguity|saturation|cloud|shadow")
ANCILLARY_WORD = re.compile(r"angles?|azimuth(al)?|zenith|incidence|[sv][az]a|metadata|prob(ability)?|distance")
FIELD_PREFIX = re.compile(r"^(eo|raster|classification):")
"""The extensions that describe bands. Others reuse their field names, as `alternate:name` does."""
INHERITED_FIELDS = ("scale", "offset", "nodata", "unit")
BAND_LISTS = ("eo:bands", "raster:bands", "bands")
MAX_FILE_STEM_LENGTH = 200


class NotAnItemError(SrcliError):
    """The JSON document is valid, but is not a STAC item."""


def read_stac(metadata_path: str, text: str) -> Product:
    """Return the product described by `text`, the content of the STAC item at `metadata_path`."""
    return parse_item(metadata_path, json.loads(text))


def parse_item(metadata_path: str, document: Json) -> Product:
    """Return the product that a STAC item describes.

    Args:
        metadata_path: The path or URL against which relative hrefs are resolved.
        document: The item's JSON.

    Raises:
        NotAnItemError: `document` is not an item.
        SrcliError: A remote item refers to a local file, or a metadata asset cannot be read.
    """
    import pystac

    if document.get("type") != "Feature" or "assets" not in document:
        if document.get("type") == "FeatureCollection":
            uses = Parameter("multi_date", True), " for the dates of a search result, or ", Parameter("mosaic", True)
            raise NotAnItemError("is not one STAC item; use ", *uses, " for its tiles")
        raise NotAnItemError("is not a STAC item; for a catalog or a collection, give each item")
    # `pystac.Item` would reject an item with no datetime, whose pixels are still usable.
    stac_assets = {key: pystac.Asset.from_dict(fields) for key, fields in document["assets"].items()}
    for asset in stac_assets.values():
        asset.href = _resolve_href(metadata_path, asset.href)
    rasters = {k: a for k, a in stac_assets.items() if RASTER_TYPE.search(a.media_type or get_file_name(a.href))}
    data = {key: asset for key, asset in rasters.items() if not _is_preview(key, asset)} or rasters
    properties = document.get("properties") or {}
    assets = [_build_asset(key, asset, properties, len(data) == 1) for key, asset in data.items()]
    time, identifier = properties.get("datetime") or properties.get("start_datetime"), document.get("id")
    extra_tags = {"PRODUCT_ID": identifier, "CLOUD_COVER": properties.get("eo:cloud_cover")}
    tags = build_product_tags(time, get_platform(properties), **extra_tags)
    hrefs = tuple(asset.href for asset in stac_assets.values())
    product = Product(metadata_path, _select_and_sort(assets), tags, hrefs, is_from_catalog=True)
    return apply_mission_defaults(product, properties)


def to_file_stem(item_id: object) -> str:
    """Return `item_id` without the characters that are unsafe in a file name. The result may be empty."""
    return re.sub(r"[^\w.+-]+", "_", str(item_id or "")).lstrip(".-")[:MAX_FILE_STEM_LENGTH]


def _resolve_href(metadata_path: str, href: str) -> str:
    """Return `href` as a URL or an absolute path. A remote item must not refer to a local file."""
    if re.match(r"(https?|s3|gs|az)://", href):
        return href
    if is_http_url(metadata_path):
        href = urljoin(metadata_path.removeprefix("/vsicurl/"), href)
        if not is_http_url(href):
            raise SrcliError(f"has an asset at {href}, which is not on the web")
        return href
    relative_path = url2pathname(urlsplit(href).path) if href.startswith("file:") else unquote(href)
    return resolve_sibling(metadata_path, relative_path)


def _is_preview(key: str, asset: "pystac.Asset") -> bool:
    """A band may have the role `visual` beside `data`, but a true-color composite has that key too."""
    roles = asset.roles or []
    return any(map(PREVIEW_ROLE.search, [key] if "data" in roles else [key, *roles]))


def _split_words(*texts: str) -> list[str]:
    return re.findall("[a-z0-9]+", " ".join(texts).lower())


def _merge_fields(*objects: Json) -> Json:
    """Merge the non-null fields of `objects`, later ones winning, without the prefixes in `FIELD_PREFIX`."""
    return {FIELD_PREFIX.sub("", k): value for fields in objects for k, value in fields.items() if value is not None}


def _list_band_objects(key: str, asset: Json, properties: Json, is_only_asset: bool) -> list[Json]:
    """Return the fields of each band of an asset, merged from all band lists of the asset and of its item."""
    item_lists = [properties[name] for name in BAND_LISTS if properties.get(name)]
    band_lists = [asset[name] for name in BAND_LISTS if asset.get(name)] or (item_lists if is_only_asset else [])
    item_bands = {band.get("name"): band for band_list in item_lists for band in band_list}
    # The raster extension's list has no names, so in an item's properties one entry describes every asset.
    shared = properties["raster:bands"] if len(properties.get("raster:bands") or ()) == 1 else []
    bands = []
    for index in range(max(map(len, band_lists), default=1)):
        entries = [band_list[index] for band_list in band_lists if index < len(band_list)]
        # Before 1.0 an entry is an index into the item's bands.
        own = _merge_fields(*(properties["eo:bands"][entry] if isinstance(entry, int) else entry for entry in entries))
        bands.append(_merge_fields(*shared, item_bands.get(own.get("name", key), {}), asset, own))
    return bands


def _build_asset(key: str, asset: "pystac.Asset", properties: Json, is_only_asset: bool) -> Asset:
    objects = _list_band_objects(key, asset.extra_fields, properties, is_only_asset)
    is_single_band, file_name = len(objects) == 1, get_file_name(asset.href)
    match = BAND_FILE.search(file_name) if is_single_band else None
    aliases = (key, *(fields["name"] for fields in objects if is_single_band and "name" in fields))
    words = _split_words(*aliases, *(asset.roles or ()))
    has_spectrum = any("common_name" in fields or "center_wavelength" in fields for fields in objects)
    is_band_file = bool(match and match["number"]) or bool(NUMBERED_FILE.search(file_name))
    is_spectral = has_spectrum or is_band_file or any(map(SPECTRAL_WORD.fullmatch, words))
    is_ancillary = not is_spectral and any(map(ANCILLARY_WORD.fullmatch, words))
    is_measured = is_spectral or any(map(ANCILLARY_WORD.fullmatch, set(words) - {"metadata"}))
    is_mask = bool(match and not match["number"]) or (not is_measured and any(map(MASK_WORD.fullmatch, words)))
    inherited = {name: value for name, value in _merge_fields(properties).items() if name in INHERITED_FIELDS}
    bands, nodata, has_scaling = [], [], False
    for number, fields in enumerate(objects, 1):
        has_classes = any(not entry.get("nodata") for entry in fields.get("classes", ())) and not is_spectral
        is_categorical = (
            has_classes or "bitfields" in fields or (is_mask and "float" not in fields.get("data_type", ""))
        )
        fields = fields if is_categorical else inherited | fields
        name = match["name"] if match else fields.get("name") or (key if is_single_band else f"{key}_{number}")
        center, width = (float(fields.get(field) or 0) for field in ("center_wavelength", "full_width_half_max"))
        spectrum = fields.get("common_name"), center, width
        band = build_spectral_band(name, *spectrum, float(fields.get("scale", 1)), float(fields.get("offset", 0)))
        if is_single_band and band.color_interp == ColorInterp.undefined:
            band = replace(band, color_interp=COLOR_INTERPS.get(key.lower().rpartition("_")[2], band.color_interp))
        bands.append(replace(band, unit=fields.get("unit"), is_categorical=is_categorical))
        nodata.append(float(fields["nodata"]) if "nodata" in fields else None)
        has_scaling |= "scale" in fields or "offset" in fields
    return Asset(
        asset.href,
        tuple(bands),
        aliases,
        nodata=tuple(nodata),
        has_scaling=has_scaling,
        is_spectral=is_spectral and not bands[0].is_categorical,
        is_optional=is_ancillary,
    )


def _select_and_sort(assets: list[Asset]) -> tuple[Asset, ...]:
    """Return the measurements by band number or else wavelength, classes with one mask, and then the optional rest."""

    def get_sort_key(asset: Asset) -> tuple[float, ...]:
        if number := re.match(r"b(\d+)(a?)", normalize_band_name(asset.name)):
            return int(number[1]), bool(number[2])
        if number := NUMBERED_FILE.search(get_file_name(asset.path)):
            return (int(number[1]),)
        return (float(asset.bands[0].tags[""].get("WAVELENGTH", "inf")),)

    def rank_mask(asset: Asset) -> tuple[bool, bool]:
        return not BAND_FILE.search(get_file_name(asset.path)), "mask" not in asset.aliases[0].lower()

    assets = _rename_duplicates(_drop_copies(assets))
    continuous = [asset for asset in assets if not asset.is_categorical]
    measured = [a for a in continuous if a.is_spectral] or [a for a in continuous if not a.is_optional]
    categorical = sorted((asset for asset in assets if asset.is_categorical), key=rank_mask)
    if any(asset.is_spectral for asset in measured):
        categorical = categorical[:1]
    elif measured:
        masks = [asset for asset in categorical if any(map(MASK_WORD.fullmatch, _split_words(*asset.aliases)))]
        categorical = [asset for asset in categorical if asset not in masks[1:]]
    selected = [*sorted(measured, key=get_sort_key), *categorical] or assets
    others = [replace(asset, is_optional=True) for asset in assets if all(asset is not other for other in selected)]
    return (*(replace(asset, is_optional=False) for asset in selected), *others)


def _drop_copies(assets: list[Asset]) -> list[Asset]:
    """Keep one of the assets that hold the same band in several formats or resolutions, preferring the native one."""

    def rank_copy(asset: Asset) -> tuple[float, ...]:
        match = BAND_FILE.search(get_file_name(asset.path))
        native_resolution = sentinel2.get_native_resolution(match["name"] if match else "")
        is_resampled = bool(match and match["resolution"] and int(match["resolution"]) != native_resolution)
        resolution = re.search(r"[_-](\d+)m\b", asset.aliases[0])
        is_jp2 = PurePath(get_file_name(asset.path)).suffix == ".jp2"
        return is_resampled, is_jp2, is_remote(asset.path), int(resolution[1]) if resolution else 0

    seen: set[tuple[str, str]] = set()
    kept = set()
    for asset in sorted(assets, key=rank_copy):
        identities = {("key", COPY_SUFFIX.sub("", asset.aliases[0])), ("path", asset.path)}
        if (match := BAND_FILE.search(get_file_name(asset.path))) and match["resolution"]:
            identities.add(("band", match["name"]))
        if seen.isdisjoint(identities):
            kept.add(asset.aliases[0])
        seen |= identities
    return [asset for asset in assets if asset.aliases[0] in kept]


def _rename_duplicates(assets: list[Asset]) -> list[Asset]:
    """Name the bands that share a name after their asset keys, which are unique."""
    counts = Counter(band.description for asset in assets for band in asset.bands)

    def rename_bands(asset: Asset) -> Asset:
        if all(counts[band.description] == 1 for band in asset.bands):
            return asset
        key, count = asset.aliases[0], len(asset.bands)
        is_named = len({band.description for band in asset.bands}) == count
        suffixes = [band.description if is_named else number for number, band in enumerate(asset.bands, 1)]
        names = [key] if count == 1 else [f"{key}_{suffix}" for suffix in suffixes]
        bands = tuple(replace(band, description=name) for band, name in zip(asset.bands, names, strict=True))
        return replace(asset, bands=bands, aliases=(key,))

    return list(map(rename_bands, assets))
