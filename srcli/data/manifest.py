"""The manifest and directory layout of a prepared dataset."""

from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from srcli.errors import prefix_errors
from srcli.records import RecordFormat
from srcli.storage import write_text

MANIFEST_FILENAME = "manifest.json"
MANIFEST_KIND = "srcli prepared set"

Splits = dict[str, dict[str, str]]
"""`train` or `val`, indexed by a chip's source image and then by its `ManifestEntry.position`."""


@dataclass(frozen=True)
class ManifestEntry:
    """One chip of a prepared dataset. The field names are keys of manifest.json."""

    file: str
    """The chip's path relative to hr/ and to each xN/ directory."""
    source: str
    split: str
    height: int
    width: int
    bands: int

    @property
    def position(self) -> str:
        """The chip's offset in its source image, such as `@480_0`; empty if the chip is the whole image."""
        body = self.file.rpartition(".")[0]
        return body.removeprefix(self.source if body.startswith(self.source) else strip_suffix(self.source))


@dataclass(frozen=True, kw_only=True)
class Manifest:
    """The options and contents of a prepared dataset. The field names are keys of manifest.json."""

    kind: str = MANIFEST_KIND
    scales: list[int]
    degradation: str
    seed: int
    chip: int
    sources: dict[str, list[int]]
    """For each source image, the size and modification time of every file it is read from, to detect changes."""
    entries: list[ManifestEntry]
    is_complete: bool = True
    splits: Splits = field(default_factory=dict)
    """The split of every chip that the dataset has ever held, including removed chips."""
    val_share: float | None = None
    nodata: float | None = None
    labels: bool | None = None

    @cached_property
    def entries_by_file(self) -> dict[str, ManifestEntry]:
        """The entries, indexed by `ManifestEntry.file`."""
        return {entry.file: entry for entry in self.entries}

    def write(self, directory: Path) -> None:
        """Write manifest.json into `directory` atomically."""
        write_text(directory / MANIFEST_FILENAME, MANIFEST_FORMAT.dump(self))


def _add_splits(fields: dict[str, Any]) -> dict[str, Any]:
    """Migrate the `fields` of format 1, which records splits only in its entries."""
    splits: Splits = {}
    for entry in (ManifestEntry(**entry) for entry in fields["entries"]):
        splits.setdefault(entry.source, {})[entry.position] = entry.split
    return fields | {"splits": splits}


MANIFEST_FORMAT = RecordFormat(Manifest, MANIFEST_FILENAME, 2, {1: _add_splits})


def read_manifest(directory: Path) -> Manifest | None:
    """Return the manifest in `directory`, or None if it has no manifest.json or that of another program.

    Raises:
        SrcliError: The manifest is damaged, or was written by a later release.
    """
    path = directory / MANIFEST_FILENAME
    if not path.is_file() or MANIFEST_KIND.encode() not in (text := path.read_bytes()):
        return None
    with prefix_errors(directory):
        return MANIFEST_FORMAT.load(text)


def strip_suffix(name: str) -> str:
    """Return the relative path `name` without its file extension."""
    return Path(name).with_suffix("").as_posix()


def get_hr_path(directory: Path, file: str) -> Path:
    """Return the path of the high-resolution chip `file` in the prepared dataset at `directory`."""
    return directory / "hr" / file


def get_lr_path(directory: Path, file: str, scale: int) -> Path:
    """Return the path of the chip `file`, downsampled by `scale`, in the prepared dataset at `directory`."""
    return directory / f"x{scale}" / file
