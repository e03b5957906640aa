"""Configures GDAL and Pillow, and translates GDAL's failures, including those that it only logs, into errors."""

import logging
import re
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import rasterio
from PIL import Image
from rasterio._err import CPLE_BaseError
from rasterio.env import get_gdal_config, set_gdal_config
from rasterio.errors import NodataShadowWarning, NotGeoreferencedWarning, RasterioError

from srcli.concurrency import refcounted_context
from srcli.errors import SrcliError, redact_secrets

GDAL_ERRORS = (RasterioError, CPLE_BaseError)
"""Rasterio raises GDAL's errors as subclasses of `CPLE_BaseError`, which it exports from no public module."""
GDAL_OPTIONS = {
    # GDAL's fast path for whole PNGs does not detect a truncated file.
    "GDAL_PNG_WHOLE_IMAGE_OPTIM": False,
    "GDAL_TIFF_INTERNAL_MASK": True,
    # Otherwise GDAL caches a failed request, and fails the next attempt without a request or a message.
    "CPL_VSIL_CURL_NON_CACHED": "/vsi",
    # Otherwise GDAL writes a .properties file beside each .tar.gz that it reads.
    "CPL_VSIL_GZIP_WRITE_PROPERTIES": False,
}
NETWORK_DEFAULTS = {
    "GDAL_HTTP_CONNECTTIMEOUT": 10,
    # An idle timeout. A timeout for the whole request would fail on a slow connection.
    "GDAL_HTTP_LOW_SPEED_TIME": 10,
    "GDAL_HTTP_LOW_SPEED_LIMIT": 1,
    "GDAL_HTTP_MAX_RETRY": 4,
    "GDAL_HTTP_RETRY_DELAY": 0.5,
}
NETWORK_FAILURE = re.compile(
    r"HTTP (error|response) code: [45]\d\d|response_code=[45]\d\d|CURL error: .*|Access ?Denied"
)
UNKNOWN_FORMAT = "cannot be opened as an image: it is in no format that GDAL reads"


class UnknownFormatError(SrcliError):
    """No GDAL driver recognizes the file."""


class NotFoundError(SrcliError):
    """The server answered 404."""


class RefusedError(SrcliError):
    """The server answered 400, 401 or 403, which some also answer for a missing file."""


class _LogCollector(logging.Handler):
    """Appends each record to its thread's list, while `capture_gdal_log` is active on that thread."""

    def __init__(self) -> None:
        super().__init__(logging.INFO)
        self.local = threading.local()

    def emit(self, record: logging.LogRecord) -> None:
        """Collect `record`, or drop it if this thread is not capturing."""
        getattr(self.local, "records", []).append(record)


_LOG_COLLECTOR = _LogCollector()


@refcounted_context
def configure_raster_libraries() -> Iterator[None]:
    """Apply the process-wide settings that reading and writing need, and restore the host program's on exit."""
    max_image_pixels, cache_bytes = Image.MAX_IMAGE_PIXELS, get_gdal_config("GDAL_CACHEMAX")
    try:
        with warnings.catch_warnings(), _intercept_gdal_log():
            # Aerial frames exceed Pillow's limit, so `PillowReader` enforces a higher one.
            Image.MAX_IMAGE_PIXELS = None
            warnings.filterwarnings("ignore", category=NotGeoreferencedWarning)
            warnings.filterwarnings("ignore", category=NodataShadowWarning)
            warnings.filterwarnings("ignore", module="PIL.TiffImagePlugin")
            yield
    finally:
        Image.MAX_IMAGE_PIXELS = max_image_pixels
        set_gdal_config("GDAL_CACHEMAX", cache_bytes)


@contextmanager
def _intercept_gdal_log() -> Iterator[None]:
    """Route rasterio's log to `_LOG_COLLECTOR` instead of the host program's handlers."""
    loggers = map(logging.getLogger, ("rasterio._env", "rasterio._err"))
    saved = [(logger, logger.level, logger.propagate) for logger in loggers]
    try:
        for logger, *_ in saved:
            logger.setLevel(logging.INFO)
            logger.addHandler(_LOG_COLLECTOR)
            logger.propagate = False
        yield
    finally:
        for logger, level, propagate in saved:
            logger.setLevel(level)
            logger.removeHandler(_LOG_COLLECTOR)
            logger.propagate = propagate


def get_root_cause(error: BaseException) -> str:
    """Return the message of the first exception in the `__cause__` chain of `error`, on one line."""
    while error.__cause__:
        error = error.__cause__
    return " ".join(str(error).split()).rstrip(".")


def get_network_setting(name: str) -> float:
    """Return the user's value of the GDAL option `name`, or else its entry in `NETWORK_DEFAULTS`."""
    keys = (name, "GDAL_HTTP_TIMEOUT") if name == "GDAL_HTTP_LOW_SPEED_TIME" else (name,)
    return float(next(filter(None, (get_gdal_config(key, normalize=False) for key in keys)), NETWORK_DEFAULTS[name]))


def format_fetch_error(cause: str) -> str:
    """Return the message, with a remedy, for a request that failed because of `cause`."""
    if re.search(r"\b40[0-4]\b|Denied", cause):
        return f"could not be fetched ({cause}); check the URL, and that its token or password is still valid"
    return f"could not be fetched ({cause}); check the URL and the connection, or try again later"


def build_fetch_error(cause: str) -> SrcliError:
    """Return the error, of the class that suits its HTTP status, for a request that failed because of `cause`."""
    if re.search(r"(code: |=)404", cause):
        return NotFoundError(format_fetch_error(cause))
    is_refusal = re.search(r"(code: |=)40[013]|Access ?Denied", cause)
    return (RefusedError if is_refusal else SrcliError)(format_fetch_error(cause))


@contextmanager
def translate_gdal_errors(problem: str, remedy: str, is_remote: bool = False) -> Iterator[None]:
    """Run the block with srcli's GDAL options, and raise GDAL's failures as `SrcliError`.

    Args:
        problem: The start of the message, which GDAL's cause follows.
        remedy: The end of the message.
        is_remote: Whether the block reads from a server, in which case a failure is reported as a failed fetch.

    Raises:
        NotFoundError: The server answered 404.
        RefusedError: It answered 400, 401 or 403.
        UnknownFormatError: No driver recognizes the file.
        SrcliError: For any other failure of GDAL, and for text that is not UTF-8.
    """
    defaults = {name: f"{get_network_setting(name):g}" for name in NETWORK_DEFAULTS if get_gdal_config(name) is None}
    try:
        with rasterio.Env(**GDAL_OPTIONS, **defaults), capture_gdal_log() as records:
            yield
    except GDAL_ERRORS as error:
        cause = get_root_cause(error)
        # A traceback would print the chained exception unredacted.
        chained = error if redact_secrets(cause) == cause and not is_remote else None
        messages = [*(record.getMessage() for record in records), cause]
        if failures := [match[0] for match in map(NETWORK_FAILURE.search, messages) if match]:
            raise build_fetch_error(failures[-1]) from chained
        if "not recognized as" in cause:
            raise UnknownFormatError(UNKNOWN_FORMAT) from chained
        raise SrcliError(
            format_fetch_error(f"the connection closed, or the file is truncated: {cause}")
            if is_remote
            else f"{problem} ({cause}); {remedy}"
        ) from chained
    except UnicodeDecodeError as error:
        text = error.object[:40]
        raise SrcliError(f"contains the text {text!r}, which is not UTF-8; correct it with gdal_edit") from error
    except UnicodeEncodeError as error:
        raise SrcliError(f"{problem}, because GDAL takes only UTF-8 paths; rename it or its directory") from error


@contextmanager
def capture_gdal_log() -> Iterator[list[logging.LogRecord]]:
    """Yield a list that collects GDAL's log on this thread. Rasterio logs errors as INFO, and warnings as WARNING."""
    outer_records, records = getattr(_LOG_COLLECTOR.local, "records", None), list[logging.LogRecord]()
    _LOG_COLLECTOR.local.records = records
    try:
        yield records
    finally:
        if outer_records is None:
            del _LOG_COLLECTOR.local.records
        else:
            outer_records += records
            _LOG_COLLECTOR.local.records = outer_records


@contextmanager
def check_gdal_write() -> Iterator[None]:
    """Raise `SrcliError` if GDAL raises or logs an error in the block.

    When it compresses on threads or flushes on close, GDAL only logs a full disk.
    """
    with (
        translate_gdal_errors("could not be written", "check the free space on its disk"),
        capture_gdal_log() as records,
    ):
        yield
        for record in records:
            if record.getMessage().startswith("GDAL signalled an error"):
                raise RasterioError(record.args[-1] if isinstance(record.args, tuple) else record.getMessage())
