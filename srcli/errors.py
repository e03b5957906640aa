"""The errors that a user can act on, and their messages. Any other exception is a bug and keeps its traceback.

Credentials in URLs and connection strings are redacted from every message.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Self

REDACTED = "***"
URL_USERINFO = re.compile(r"(?<=://)[^/\s\"]+(?=@)|(?<=%3A%2F%2F)(?:(?!%2F)[^/\s\"])+(?=%40)", re.IGNORECASE)
# GDAL's messages often contain only the end of a URL, so a query is matched without a scheme.
URL_QUERY = re.compile(r"(?<=[^\s?])\?(?=[^\s\"']*=|[\w%.~-]{12})[^\s\"<>]*[^\s\"'<>),.:;]")
CONNECTION_SECRET = re.compile(r"\b(password|pwd|api_key|secret_?key)=('[^']*'|[^\s\"'&;,]+)", re.IGNORECASE)
SENSITIVE_QUERY = re.compile(
    r"sig|token|key|secret|pass|cred|auth|policy|session|hmac|=[^&]{16}|^\?[^=]+$", re.IGNORECASE
)


def redact_secrets(text: str, keep_plain_queries: bool = False) -> str:
    """Return `text` without the passwords and tokens of URLs and connection strings.

    Any query may contain a token, so all are redacted, unless `keep_plain_queries` keeps those such as `?id=7`.
    """

    def redact_query(query: re.Match[str]) -> str:
        return query[0] if keep_plain_queries and not SENSITIVE_QUERY.search(query[0]) else f"?{REDACTED}"

    return CONNECTION_SECRET.sub(rf"\1={REDACTED}", URL_QUERY.sub(redact_query, URL_USERINFO.sub(REDACTED, text)))


@dataclass(frozen=True)
class Parameter:
    """A parameter of a public function that a message refers to."""

    name: str
    """The keyword in Python, such as `labels`."""
    value: object = None
    """The value that the message recommends or reports. None refers to the parameter alone."""

    def __str__(self) -> str:
        return redact_secrets(f"`{self.name}`" if self.value is None else f"`{self.name}={self.value!r}`")

    def to_flags(self) -> list[str]:
        """Return the equivalent command-line arguments. A list or a dict repeats the flag for each item."""
        name, value = self.name.strip("_").replace("_", "-"), self.value
        if value is None or isinstance(value, bool):
            return [f"--no-{name}" if value is False else f"--{name}"]
        if isinstance(value, dict):
            value = [f"{key}={item}" for key, item in value.items()]
        return [word for item in (value if isinstance(value, list) else [value]) for word in (f"--{name}", str(item))]

    def format_flags(self) -> str:
        """Return the command-line spelling for a message, with credentials redacted."""
        return redact_secrets(" ".join(self.to_flags()))


class Message(str):
    """Text that carries the parameters that it names as data, so that each interface spells them in its own way.

    The string value uses Python's spelling. Concatenation with `+` preserves the parameters; an f-string does not.
    """

    parts: tuple["str | Parameter", ...]

    def __new__(cls, *parts: "str | Parameter") -> Self:
        """Concatenate `parts`, which are text, parameters and other messages. Credentials in URLs are redacted."""
        flattened = [item for part in parts for item in (part.parts if isinstance(part, Message) else (part,))]
        redacted = tuple(redact_secrets(part) if isinstance(part, str) else part for part in flattened)
        message = super().__new__(cls, "".join(map(str, redacted)))
        message.parts = redacted
        return message

    def __add__(self, other: str) -> "Message":
        return Message(self, other)

    def __radd__(self, other: str) -> "Message":
        return Message(other, self)

    def render(self, format_parameter: Callable[[Parameter], str]) -> str:
        """Return the text with each parameter spelled by `format_parameter`."""
        return "".join(part if isinstance(part, str) else format_parameter(part) for part in self.parts)


class SrcliError(Exception):
    """The base class of the errors that a caller can act on. Its `parts` are those of a `Message`.

    Attributes:
        message: The cause and, where there is one, the remedy.
        exit_status: The exit status of a command that fails with this error.
    """

    exit_status = 1

    def __init__(self, *parts: str | Parameter) -> None:
        self.message = Message(*parts)
        super().__init__(self.message)

    @property
    def parameters(self) -> list[Parameter]:
        """The parameters that the message names."""
        return [part for part in self.message.parts if isinstance(part, Parameter)]


class UsageError(SrcliError):
    """An argument is invalid, or two arguments conflict."""

    exit_status = 2


class FatalError(SrcliError):
    """A failure that no single input caused, such as corrupt weights or a GPU that is out of memory."""


class BatchError(SrcliError):
    """Some inputs of a batch failed, as `message` says. The others were processed.

    Attributes:
        records: The record of each output that was written.
        errors: The error of each input that failed.
    """

    def __init__(self, message: str, records: Sequence[dict[str, Any]] = (), errors: Sequence[SrcliError] = ()) -> None:
        super().__init__(message)
        self.records, self.errors = list(records), list(errors)


@contextmanager
def prefix_errors(name: object) -> Iterator[None]:
    """Prefix `name` to the message of a `SrcliError` or `OSError` in the block. The latter becomes a `SrcliError`."""
    try:
        yield
    except SrcliError as error:
        raise type(error)(f"{name}: ", error.message) from error
    except OSError as error:
        raise SrcliError(f"{name}: {format_os_error(error)}") from error


def format_os_error(error: OSError) -> str:
    """Return the cause and file name of `error`, without its number."""
    cause = error.strerror or str(error)
    return redact_secrets(f"{cause} ({error.filename})" if error.filename else cause)
