"""STAC items that are not files: those of an ItemCollection, such as a search result, and those in memory."""

import json
from copy import deepcopy
from pathlib import Path
from typing import Any, Self

from srcli.errors import SrcliError, prefix_errors
from srcli.raster.paths import get_file_name, is_gdal_name
from srcli.raster.products.base import JSON_FILE, Product, read_metadata_text, translate_parse_errors
from srcli.raster.products.stac import parse_item, to_file_stem
from srcli.raster.vsi import is_http_url

COLLECTION_ENDPOINTS = ("search", "items")


class EmbeddedItem(str):
    """The name of a STAC item, COLLECTION/ID.json, which carries the item so that it can be opened.

    Attributes:
        container: The path or URL against which the item's relative links are resolved.
        document: The item's JSON.
    """

    container: str
    document: dict[str, Any]

    def __new__(cls, container: str, document: dict[str, Any], is_listed: bool = True) -> Self:
        """Name the item `document`, after the collection `container` if it `is_listed` there."""
        prefix = f"{get_file_name(container)}/" if is_listed else ""
        name = super().__new__(cls, f"{prefix}{to_file_stem(document.get('id'))}.json")
        name.container = container if is_gdal_name(container) else str(Path(container).absolute())
        name.document = document
        return name

    def read_product(self) -> Product:
        """Return the product that the item describes. Raises SrcliError if it is invalid or has no bands."""
        with translate_parse_errors(self.container):
            product = parse_item(self.container, deepcopy(self.document))
        if not product.assets:
            raise SrcliError("lists no GeoTIFF or JPEG 2000 bands")
        return product


def list_collection_items(name: str) -> list[EmbeddedItem]:
    """Return the items of the ItemCollection at the path or URL `name`, or an empty list if it is anything else.

    Raises:
        SrcliError: `name` is invalid JSON, or a collection without items.
    """
    file_name = get_file_name(name)
    is_endpoint = is_http_url(name) and file_name in COLLECTION_ENDPOINTS
    if isinstance(name, EmbeddedItem) or not (JSON_FILE.fullmatch(file_name) or is_endpoint):
        return []
    with prefix_errors(name), translate_parse_errors(name):
        features = json.loads(read_metadata_text(name) or "{}").get("features")
        if features == []:
            raise SrcliError("is an empty search result; widen the search")
        return [EmbeddedItem(name, feature) for feature in features or () if "assets" in feature]
