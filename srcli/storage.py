"""Atomic file writes, and stable digests for cache keys and seeds."""

import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


def sync_file(path: Path) -> None:
    """Flush `path` to the disk. Otherwise a power failure after a rename can leave an empty file."""
    with path.open("rb+") as file:
        os.fsync(file.fileno())


@contextmanager
def write_atomically(target: Path) -> Iterator[Path]:
    """Yield a hidden temporary path, which replaces `target` if the block raises no exception."""
    target.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = target.with_name(f".{compute_digest(target.name)}-{os.getpid()}.tmp")
    try:
        yield temporary_path
        sync_file(temporary_path)
        temporary_path.replace(target)
    finally:
        temporary_path.unlink(missing_ok=True)


def write_text(target: Path, text: str) -> None:
    """Atomically write `text` to `target` as UTF-8."""
    with write_atomically(target) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8", errors="backslashreplace", newline="")


def compute_digest(*values: object) -> str:
    """Return 16 hexadecimal digits of the SHA-256 of the `repr` of `values`."""
    return hashlib.sha256(ascii(values).encode()).hexdigest()[:16]


def derive_seed(*values: object) -> int:
    """Return a 63-bit random seed that is determined by `values`."""
    return int(compute_digest(*values), 16) >> 1
