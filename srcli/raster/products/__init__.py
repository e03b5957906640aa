"""Finds and parses satellite products: scenes that consist of many files, described by one metadata file."""

import json
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from srcli.errors import SrcliError
from srcli.raster.archives import Archive, is_archive
from srcli.raster.paths import SENTINEL_METADATA, get_file_name, is_remote
from srcli.raster.products.base import JSON_FILE, Product, read_metadata_text, translate_parse_errors
from srcli.raster.products.landsat import METADATA_FILE as LANDSAT_METADATA
from srcli.raster.products.landsat import get_path_prefix, read_landsat
from srcli.raster.products.sentinel2 import read_sentinel2
from srcli.raster.products.stac import NotAnItemError, read_stac, to_file_stem
from srcli.raster.vsi import file_exists, is_http_url, read_text

STAC_API_ITEM = re.compile(r"/collections/[^/]+/items/[^/?]+/?(\?|$)")
MAX_STAC_ITEM_BYTES = 4 << 20


class NoBandsError(SrcliError):
    """The metadata is valid, but lists no rasters."""


def find_product(name: str) -> Product | None:
    """Return the product in the directory, archive or metadata file `name`, or None if it has none.

    Raises:
        SrcliError: It has several products, or the metadata is invalid.
    """
    path = Path(name)
    if path.name == "manifest.safe":
        path = path.parent
    if not (path.is_dir() or is_archive(path)):
        return read_product(str(path.absolute()) if path.is_file() else name) if is_product_metadata(name) else None
    files = Archive(path).members if path.is_file() else sorted(map(str, path.absolute().iterdir()))
    products = list(find_products(files, allow_remote=True))
    if len(products) > 1:
        raise SrcliError(f"contains {len(products)} products; name one by its metadata file, such as {products[0]}")
    return read_product(products[0]) if products else None


def is_product_metadata(name: str) -> bool:
    """Return whether `name` is Sentinel-2 or Landsat metadata, or a STAC item. Only a local JSON file is read."""
    file_name = get_file_name(name)
    if SENTINEL_METADATA.fullmatch(file_name) or LANDSAT_METADATA.fullmatch(file_name):
        return True
    if is_remote(name):
        return bool(JSON_FILE.fullmatch(file_name) or (is_http_url(name) and STAC_API_ITEM.search(name)))
    path = Path(name)
    is_small_json = (
        bool(JSON_FILE.fullmatch(file_name)) and path.is_file() and path.stat().st_size < MAX_STAC_ITEM_BYTES
    )
    return is_small_json and '"stac_version"' in (read_text(name) or "")


def read_product(metadata_path: str) -> Product:
    """Return the product that the file `metadata_path` describes.

    Raises:
        NoBandsError: The file lists no rasters.
        SrcliError: It is missing or invalid.
    """
    file_name, text = get_file_name(metadata_path), read_metadata_text(metadata_path)
    if text is None:
        raise SrcliError("could not be fetched; check the URL" if is_remote(metadata_path) else "no such file")
    with translate_parse_errors(metadata_path):
        if SENTINEL_METADATA.fullmatch(file_name):
            product = read_sentinel2(metadata_path, text)
        else:
            product = (read_landsat if LANDSAT_METADATA.fullmatch(file_name) else read_stac)(metadata_path, text)
    if not product.assets:
        raise NoBandsError(f"its metadata, {file_name}, lists no GeoTIFF or JPEG 2000 bands")
    return product


def find_item_stem(name: str) -> str | None:
    """Return a file stem made from the id of the STAC item `name`, or None if `name` is not a readable item.

    Catalogs often give all their items the same file name.
    """
    file_name = get_file_name(name)
    if not (SENTINEL_METADATA.fullmatch(file_name) or LANDSAT_METADATA.fullmatch(file_name)):
        with suppress(SrcliError, OSError), translate_parse_errors(name):
            if is_product_metadata(name):
                return to_file_stem(json.loads(read_metadata_text(name) or "{}").get("id")) or None
    return None


def find_products(files: Iterable[str], allow_remote: bool) -> dict[str, tuple[str, ...]]:
    """Find the products among files. Metadata whose bands are all missing is not a product.

    Args:
        files: The paths to examine.
        allow_remote: Whether metadata with only remote assets is a product.

    Returns:
        Each product's `Product.path_prefixes`, by its metadata path.
    """
    products: dict[str, tuple[str, ...]] = {}
    prefixes: tuple[str, ...] = ()
    # A Landsat product has up to five metadata files. The MTL text file is preferred, and its prefix excludes the rest.
    for name in sorted(filter(is_product_metadata, files), key=lambda n: ("_MTL" not in n, not n.endswith(".txt"))):
        if name.startswith(prefixes):
            continue
        try:
            product = read_product(name)
        except (SrcliError, OSError) as error:
            # Invalid metadata is listed so that opening it reports the error. Other JSON may be a STAC catalog.
            if not (isinstance(error, NotAnItemError | NoBandsError) and JSON_FILE.fullmatch(name)):
                products[name] = (get_path_prefix(name),) if LANDSAT_METADATA.fullmatch(name) else ()
                prefixes += products[name]
            continue
        exists = [file_exists(asset.path) for asset in product.assets]
        if any(exists) or (allow_remote and None in exists) or SENTINEL_METADATA.fullmatch(get_file_name(name)):
            products[name] = product.path_prefixes
            prefixes += product.path_prefixes
    return products
