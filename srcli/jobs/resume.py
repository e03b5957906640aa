"""Part files, which store finished tiles so that a job can be resumed or shared among ranks.

Each rank appends encoded tiles to KEY-RANK.part, and one line for each tile to KEY-RANK.journal. The key covers the
input, model and options. A line's checksum covers the input pixels that were read and the encoded result, so no write
needs to be atomic or synced: a tile that did not reach the disk is detected and recomputed.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import reduce
from pathlib import Path
from typing import NamedTuple

import numpy as np
from isal import isal_zlib

from srcli.raster.data import Array
from srcli.raster.writers.block_store import translate_disk_errors
from srcli.raster.writers.tiff_blocks import Blocks, join_in_chunks

PART_SUFFIX, JOURNAL_SUFFIX = ".part", ".journal"

InputArrays = Iterable[Array | None]


def compute_tile_checksum(arrays: InputArrays, blocks: Blocks) -> int:
    """Return the CRC-32 of a tile's input `arrays` and its encoded result `blocks`."""
    total = 0
    for array in (array for array in arrays if array is not None):
        buffer = np.packbits(array) if array.dtype == bool else np.ascontiguousarray(array)
        total = isal_zlib.crc32(buffer.data, total)
    return reduce(lambda total, chunk: isal_zlib.crc32(chunk, total), join_in_chunks(blocks), total)


class TileRecord(NamedTuple):
    """One line of a journal: a tile's index and checksum, and the offset and sizes of its consecutive blocks."""

    tile_index: int
    checksum: int
    offset: int
    sizes: list[int]

    @property
    def end(self) -> int:
        """The offset after its last block."""
        return self.offset + sum(self.sizes)

    def to_line(self) -> bytes:
        """Return the record as a line of decimal numbers."""
        return " ".join(map(str, [self.tile_index, self.checksum, self.offset, *self.sizes])).encode() + b"\n"


class Part:
    """One rank's file of blocks, at `path`, and its journal, at `journal_path`."""

    def __init__(self, path: Path) -> None:
        """Refer to the part file `path`, which need not exist."""
        self.path, self.journal_path = path, path.with_suffix(JOURNAL_SUFFIX)

    def read_records(self) -> Iterator[TileRecord]:
        """Yield the journal's records, skipping lines that are not numbers."""
        with suppress(FileNotFoundError), self.journal_path.open("rb") as journal:
            for words in map(bytes.split, journal):
                if len(words) > 3 and all(map(bytes.isdigit, words)):
                    index, checksum, offset, *sizes = map(int, words)
                    yield TileRecord(index, checksum, offset, sizes)

    def has_tiles(self) -> bool:
        """Return whether the part file is long enough for any tile in the journal."""
        return any(record.end <= self.path.stat().st_size for record in self.read_records())

    def append_record(self, record: TileRecord) -> None:
        """Append `record` to the journal. Raises SrcliError if the disk is full."""
        with translate_disk_errors(), self.journal_path.open("ab") as journal:
            journal.write(record.to_line())

    def drop_invalid_tiles(
        self, is_usable: Callable[[TileRecord], bool], read_inputs: Callable[[int], InputArrays]
    ) -> int:
        """Remove the tiles that do not match their checksum, and return the remaining size of the part file.

        Args:
            is_usable: Returns whether a record suits the job. Other records are removed too.
            read_inputs: Returns the input arrays of the tile at an index. They are read again because a URL has no
                modification time that would reveal a change.
        """
        records, file_size = [], self.path.stat().st_size
        with self.path.open("rb+") as file:
            for record in self.read_records():
                if is_usable(record) and record.end <= file_size:
                    file.seek(record.offset)
                    blocks = [file.read(size) for size in record.sizes]
                    if compute_tile_checksum(read_inputs(record.tile_index), blocks) == record.checksum:
                        records.append(record)
            file_size = file.truncate(max((record.end for record in records), default=0))
        with translate_disk_errors():
            self.journal_path.write_bytes(b"".join(record.to_line() for record in records))
        return file_size
