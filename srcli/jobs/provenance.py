"""Identification of inputs, which must never be replaced, and of the outputs that were made from them."""

import zlib
from collections.abc import Iterable
from os.path import realpath
from pathlib import Path

from srcli.iterables import group_by
from srcli.raster.factory import open_raster
from srcli.raster.readers.base import RasterReader
from srcli.raster.windows import Window
from srcli.storage import compute_digest

SOURCE_TAG = "SRCLI_SOURCE"
FINGERPRINT_RADIUS = 32


class InputFiles:
    """All files that a batch reads, indexed by stem so that a lookup takes constant time."""

    def __init__(self, files: Iterable[str]) -> None:
        """Index the real paths of `files`."""
        self._by_stem = group_by(map(realpath, files), _get_stem)

    def find_by_stem(self, output: Path) -> set[str]:
        """Return the real paths of the inputs that `output` or one of its sidecars could collide with."""
        return {file for name in (output, realpath(output)) for file in self._by_stem.get(_get_stem(name), ())}


def compute_fingerprint(reader: RasterReader) -> str:
    """Return a digest of the size, geotransform and central pixels of `reader`, for an output's `SOURCE_TAG`."""
    grid = reader.stored_metadata
    center = Window(*(grid.height // 2, grid.width // 2) * 2).pad(FINGERPRINT_RADIUS).intersection(grid.window)
    checksum = zlib.crc32(reader.read(center).data.tobytes())
    return compute_digest(tuple(grid.window), grid.transform and grid.transform[:6], checksum)


def read_source_tag(output: str) -> str | None:
    """Return the fingerprint stored in the file `output`, or None. Raises SrcliError if it cannot be opened."""
    with open_raster(output) as reader:
        return reader.stored_metadata.tags.get("", {}).get(SOURCE_TAG)


def _get_stem(path: str | Path) -> str:
    return Path(path).name.partition(".")[0].casefold()
