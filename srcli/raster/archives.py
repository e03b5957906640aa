"""Lists local zip and tar archives, whose members GDAL reads without unpacking them."""

import re
import tarfile
import zipfile
import zlib
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path, PurePosixPath

from srcli.errors import SrcliError

ARCHIVE = re.compile(r"\.(zip|tar|tgz|tar\.gz)$", re.IGNORECASE)
MEMBER = re.compile(r"/vsi(?:zip|tar)/\{?(.+?\.(?:zip|tar|tgz|tar\.gz))\}?/(.+)", re.IGNORECASE)
ARCHIVE_ERRORS = (zipfile.BadZipFile, tarfile.TarError, zlib.error, EOFError, RuntimeError)


@dataclass(frozen=True)
class Archive:
    """A zip or tar file at `path`."""

    path: Path

    @property
    def members(self) -> list[str]:
        """The sorted /vsizip or /vsitar names of its files, except hidden ones. Raises `SrcliError` if corrupt."""
        root = f"/vsi{'zip' if self._is_zip else 'tar'}/{{{self.path.absolute()}}}"
        return [f"{root}/{name}" for name in sorted(self._names) if not re.search(r"(^|/)(\.|__MACOSX)", name)]

    def has_member(self, relative_path: str) -> bool:
        """Return whether it has a file at `relative_path`, in constant time. Raises `SrcliError` if corrupt."""
        return relative_path in self._names

    @property
    def _is_zip(self) -> bool:
        return self.path.suffix.lower() == ".zip"

    @property
    def _names(self) -> frozenset[str]:
        return _list_archive(self.path.absolute(), self._is_zip, self.path.stat().st_mtime_ns)


def is_archive(path: Path) -> bool:
    """Return whether `path` is a file with the suffix of a zip or tar archive."""
    return bool(ARCHIVE.search(path.name)) and path.is_file()


def find_archive_member(name: str) -> tuple[Archive, str] | None:
    """Return the local archive and the member that the /vsizip or /vsitar `name` refers to, or None."""
    match = MEMBER.search(name)
    return (Archive(Path(match[1])), match[2]) if match and Path(match[1]).is_file() else None


@lru_cache(8)
def _list_archive(path: Path, is_zip: bool, _mtime_ns: int) -> frozenset[str]:
    """List with Python, which unlike GDAL reports truncation. Cached, since listing a .tar.gz decompresses it."""
    try:
        if is_zip:
            with zipfile.ZipFile(path) as zip_file:
                return frozenset(entry.filename for entry in zip_file.infolist() if not entry.is_dir())
        with tarfile.open(path) as tar_file:
            return frozenset(str(PurePosixPath(entry.name)) for entry in tar_file if entry.isfile())
    except ARCHIVE_ERRORS as error:
        cause = str(error).splitlines()[0]
        raise SrcliError(f"is a damaged, truncated or encrypted archive ({cause}); download it again") from error
