"""Reads small files and resolves their paths, on disk or in any of GDAL's virtual file systems (VSI).

Metadata is fetched by the same code as pixels, so GDAL's credentials, timeouts and retries apply to both.
"""

import codecs
import ctypes
import ctypes.util
import os
import re
from collections.abc import Callable
from functools import cache
from pathlib import Path
from urllib.parse import urljoin, urlsplit

import rasterio
from rasterio.env import get_gdal_config
from rasterio.errors import RasterioIOError
from rasterio.session import Session

from srcli.concurrency import call_interruptibly
from srcli.errors import SrcliError
from srcli.raster.archives import find_archive_member
from srcli.raster.env import translate_gdal_errors
from srcli.raster.paths import get_file_name, is_gdal_name, is_remote

MISSING_FILE_ERROR = re.compile(r"^$|code: 4(04|10)\b|NoSuchKey|BlobNotFound|key does not exist|No such file")
HTML_PAGE = re.compile(r"\W*?(<\?xml[^>]*>\s*)?<(!doctype html|html|head|body)\b", re.IGNORECASE)
HTML_PAGE_ERROR = (
    "is an HTML page, probably a login page; check the URL, and your credentials in GDAL_HTTP_HEADERS or .netrc"
)
PREFIX_BYTES = 1024

_HandleReader = Callable[[ctypes.CDLL, ctypes.c_void_p, bytes], bytes]


def read_bytes(name: str, max_bytes: int | None = None) -> bytes | None:
    """Return the content of the path, URL or /vsi path `name`, or None if it is not found.

    Raises:
        SrcliError: The file cannot be fetched or decompressed, or is larger than `max_bytes`.
    """

    def read_all(gdal: ctypes.CDLL, handle: ctypes.c_void_p, path: bytes) -> bytes:
        gdal.VSIFSeekL(handle, ctypes.c_uint64(0), os.SEEK_END)
        _check_size(gdal.VSIFTellL(handle), max_bytes)
        buffer, size = ctypes.c_void_p(), ctypes.c_uint64()
        try:
            # Given the path, GDAL reads the file in one request, which also works without range support.
            if not gdal.VSIIngestFile(handle, path, ctypes.byref(buffer), ctypes.byref(size), ctypes.c_int64(-1)):
                raise RasterioIOError("incomplete read")
            return ctypes.string_at(buffer, size.value)
        finally:
            gdal.VSIFree(buffer)

    if is_gdal_name(name):
        return _call_with_virtual_file(name, read_all)
    if not Path(name).is_file():
        return None
    _check_size(Path(name).stat().st_size, max_bytes)
    return Path(name).read_bytes()


def read_prefix(name: str) -> bytes | None:
    """Return the first `PREFIX_BYTES` of the file `name`, or None if it is not found. Raises as `read_bytes` does."""

    def read_start(gdal: ctypes.CDLL, handle: ctypes.c_void_p, _: bytes) -> bytes:
        buffer = ctypes.create_string_buffer(PREFIX_BYTES)
        size = gdal.VSIFReadL(buffer, ctypes.c_size_t(1), ctypes.c_size_t(PREFIX_BYTES), handle)
        gdal.VSIFSeekL(handle, ctypes.c_uint64(0), os.SEEK_END)
        if size < min(PREFIX_BYTES, gdal.VSIFTellL(handle)):
            raise RasterioIOError("incomplete read")
        return buffer.raw[:size]

    if is_gdal_name(name):
        return _call_with_virtual_file(name, read_start)
    if not Path(name).is_file():
        return None
    with Path(name).open("rb") as file:
        return file.read(PREFIX_BYTES)


def read_text(name: str, max_bytes: int | None = None) -> str | None:
    """Return `read_bytes(name, max_bytes)` decoded as UTF-8, or as UTF-16 if it has that byte order mark."""
    if (data := read_bytes(name, max_bytes)) is None:
        return None
    is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return data.decode("utf-16" if is_utf16 else "utf-8-sig", errors="replace")


def is_html_page(name: str) -> bool:
    """Return whether the file `name` starts as an HTML page does. Raises as `read_bytes` does."""
    return bool(HTML_PAGE.match((read_prefix(name) or b"").decode(errors="ignore")))


def is_http_url(name: str) -> bool:
    """Return whether `name` is an HTTP or HTTPS URL, with or without the /vsicurl/ prefix."""
    return name.removeprefix("/vsicurl/").startswith(("http://", "https://"))


def file_exists(name: str) -> bool | None:
    """Return whether the file `name` exists, or None if it is remote, since that would take a request."""
    if is_remote(name):
        return None
    return member[0].has_member(member[1]) if (member := find_archive_member(name)) else Path(name).is_file()


def resolve_sibling(name: str, relative_path: str) -> str:
    """Return `relative_path` resolved against the directory of `name`, keeping a URL's query (often a token)."""
    if is_http_url(name):
        url = urlsplit(name.removeprefix("/vsicurl/"))
        return url._replace(path=urljoin(url.path, relative_path)).geturl()
    if is_gdal_name(name):
        return f"{name.rpartition('/')[0]}/{relative_path.removeprefix('./')}"
    return os.path.normpath(Path(name).parent / relative_path)


def replace_suffix(name: str, suffix: str) -> str:
    """Return the path or URL `name` with its file's suffix replaced by `suffix`."""
    if not is_http_url(name):
        return name.removesuffix(Path(name).suffix) + suffix
    url = urlsplit(name.removeprefix("/vsicurl/"))
    return url._replace(path=url.path.removesuffix(Path(url.path).suffix) + suffix).geturl()


def append_suffix(name: str, suffix: str) -> str:
    """Return the path or URL `name` with `suffix` appended to its file name, before any query."""
    path, separator, query = name.partition("?") if is_http_url(name) else (name, "", "")
    return f"{path}{suffix}{separator}{query}"


def _check_size(size: int, max_bytes: int | None) -> None:
    if max_bytes and size > max_bytes:
        raise SrcliError(
            f"has {size:,} bytes, and the limit for metadata is {max_bytes:,}; check that it is the right file"
        )


def _call_with_virtual_file(name: str, read: _HandleReader) -> bytes | None:
    if is_remote(name):
        return call_interruptibly(lambda: _read_virtual_file(name, read))
    return _read_virtual_file(name, read)


def _read_virtual_file(name: str, read: _HandleReader) -> bytes | None:
    gdal = _load_gdal()
    # /vsicurl_streaming/ would return the body of an HTTP error as the file's content.
    path = re.sub(r"^(s3|gs|az|oss)://", r"/vsi\1/", re.sub(r"^(?=(https?|ftp)://)", "/vsicurl/", name)).encode()
    options: dict[str, object] = {"GDAL_DISABLE_READDIR_ON_OPEN": True}
    # Users list only raster suffixes here to stop GDAL probing for sidecars. That must not block a named file.
    if allowed := get_gdal_config("CPL_VSIL_CURL_ALLOWED_EXTENSIONS"):
        options["CPL_VSIL_CURL_ALLOWED_EXTENSIONS"] = f"{allowed},{Path(get_file_name(name)).suffix or '{noext}'}"
    with (
        translate_gdal_errors("cannot be read", "copy or download it again", is_remote(name)),
        rasterio.Env(Session.from_path(name), **options),
    ):
        gdal.VSIErrorReset()
        handle = ctypes.c_void_p(gdal.VSIFOpenExL(path, b"rb", True))
        if not handle:
            if MISSING_FILE_ERROR.search(cause := gdal.VSIGetLastErrorMsg().decode(errors="replace")):
                return None
            raise RasterioIOError(cause)
        try:
            return read(gdal, handle, path)
        finally:
            gdal.VSIFCloseL(handle)


@cache
def _load_gdal() -> ctypes.CDLL:
    """Return rasterio's GDAL library, for the file functions of its C API, which rasterio does not wrap."""
    paths = [path for path in ctypes.util.dllist() if re.match(r"(lib)?gdal[-.\d]", Path(path).name)]
    # Other wheels, such as pyogrio's, bundle a GDAL with a configuration of its own.
    gdal = ctypes.CDLL(max(paths, key=lambda path: ("rasterio" in path, "pyogrio" not in path)))
    gdal.VSIFOpenExL.restype, gdal.VSIGetLastErrorMsg.restype = ctypes.c_void_p, ctypes.c_char_p
    gdal.VSIFTellL.restype, gdal.VSIFReadL.restype = ctypes.c_uint64, ctypes.c_size_t
    return gdal
