"""Tells a raster's absent sidecars from those that could not be read, which may hold its transform, mask or RPCs."""

import re
from collections.abc import Callable, Iterable
from functools import cached_property

from rasterio.env import get_gdal_config

from srcli.errors import SrcliError, prefix_errors
from srcli.raster.env import RefusedError, build_fetch_error
from srcli.raster.paths import REMOTE, get_file_name, is_gdal_name, is_remote
from srcli.raster.vsi import (
    HTML_PAGE,
    HTML_PAGE_ERROR,
    append_suffix,
    is_html_page,
    is_http_url,
    read_prefix,
    read_text,
)

FAILED_PROBE = re.compile(r"HTTP response code on (\S+): (\d+)")
"""GDAL's only trace of a file that it took for absent without a 404. The code is 0 if there was no answer."""
IMAGE_URL = re.compile(r"[^?]*\.(tiff?|jp2|jpe?g|png)\?", re.IGNORECASE)
MISSING_SUFFIX = ".missing"


class SidecarFetcher:
    """Reads the sidecars of one raster. Only "not found" means absent.

    Servers say that in several ways: S3 answers 403 unless the bucket may be listed, and some sites send an HTML page.
    Such an answer means absent only if the server also gives it for a name that cannot exist.
    """

    def __init__(self, raster_name: str) -> None:
        """Create a fetcher for the raster with the path, URL or /vsi path `raster_name`. This makes no request."""
        self._raster_name = raster_name
        self._missing_responses: dict[str, str] = {}

    def read_text(self, name: str) -> str | None:
        """Return the text of the sidecar `name`, or None if it is absent. Raises `SrcliError` if it is unreadable."""
        return self._fetch(name, read_text)

    def has_content(self, name: str) -> bool:
        """Return whether the sidecar `name` exists and is not empty. Raises `SrcliError` if it is unreadable."""
        return bool(self._fetch(name, lambda name: (read_prefix(name) or b"").decode(errors="replace")))

    def check_requests(self, log_messages: Iterable[str]) -> None:
        """Raise `SrcliError` if GDAL's `log_messages` show that it went on without a file that may exist."""
        for url, code in (match.groups() for match in map(FAILED_PROBE.search, log_messages) if match):
            error = build_fetch_error(f"HTTP response code: {code}" if int(code) else "no answer")
            # GDAL logs a bucket's files by their HTTP URLs, to which it would not apply the bucket's credentials.
            base_name = self._raster_name if self._is_file and is_remote(self._raster_name) else url
            if code != "410" and not (
                isinstance(error, RefusedError) and self._get_missing_response(base_name) == "refusal"
            ):
                raise SrcliError(
                    f"its sidecar {get_file_name(url)} ",
                    error.message,
                    ", or set GDAL_DISABLE_READDIR_ON_OPEN=EMPTY_DIR to ignore sidecars",
                )

    @cached_property
    def _is_file(self) -> bool:
        """False for a subdataset or a compressed stream, whose name plus a suffix is not a sidecar's."""
        name = self._raster_name
        is_virtual_file = REMOTE.match(name) or name.startswith(("/vsizip/", "/vsitar/", "/vsimem/"))
        return not is_gdal_name(name) or bool(is_virtual_file and not name.endswith("}"))

    def _is_searched(self, name: str) -> bool:
        """Obey GDAL's options. With a query, only an image's suffix shows that a URL is a file and not a service."""
        if not is_remote(name):
            return self._is_file or not is_gdal_name(name)
        allowed = get_gdal_config("CPL_VSIL_CURL_ALLOWED_EXTENSIONS")
        is_allowed = not allowed or name.lower().endswith(tuple(re.findall(r"[^, ]+", allowed.lower())))
        is_disabled = str(get_gdal_config("GDAL_DISABLE_READDIR_ON_OPEN")).upper() == "EMPTY_DIR"
        is_image_url = is_http_url(name) and IMAGE_URL.match(self._raster_name)
        return self._is_file and is_allowed and not is_disabled and ("?" not in name or bool(is_image_url))

    def _fetch(self, name: str, read: Callable[[str], str | None]) -> str | None:
        if not self._is_searched(name):
            return None
        with prefix_errors(f"its sidecar {get_file_name(name)}"):
            try:
                text = read(name)
            except RefusedError as error:
                if self._get_missing_response(self._raster_name) == "refusal":
                    return None
                # Callers would take a `RefusedError` for the answer to the raster's own request.
                raise SrcliError(error.message) from None
            if text and is_remote(name) and HTML_PAGE.match(text):
                if self._get_missing_response(self._raster_name) == "page":
                    return None
                raise SrcliError(HTML_PAGE_ERROR)
        return text

    def _get_missing_response(self, base_name: str) -> str:
        """Return how the server answers for a missing file beside `base_name`: "refusal", "page" or "not found"."""
        directory = base_name.rpartition("/")[0]
        if directory not in self._missing_responses:
            try:
                response = "page" if is_html_page(append_suffix(base_name, MISSING_SUFFIX)) else "not found"
            except RefusedError:
                response = "refusal"
            self._missing_responses[directory] = response
        return self._missing_responses[directory]
