"""Parses and serializes the image file directories (IFDs) of a little-endian TIFF or BigTIFF."""

import struct
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

SUBFILE_TYPE_TAG, IMAGE_WIDTH_TAG, IMAGE_LENGTH_TAG, TILE_OFFSETS_TAG, TILE_BYTE_COUNTS_TAG = 254, 256, 257, 324, 325
LONG, LONG8 = 4, 16
TYPE_SIZES = {1: 1, 2: 1, 3: 2, LONG: 4, 5: 8, 6: 1, 7: 1, 8: 2, 9: 4, 10: 8, 11: 4, 12: 8, LONG8: 8}
"""The bytes per value of each TIFF field type."""
CLASSIC_SIGNATURE, BIG_SIGNATURE = b"II*\0", b"II+\0\x08\0\0\0"


class Field(NamedTuple):
    """The value of a tag: its TIFF field type and its bytes."""

    type: int
    data: bytes

    @classmethod
    def from_integers(cls, values: ArrayLike, is_64bit: bool = False) -> Self:
        """Return a field of `values`, as LONG8 if `is_64bit`. Raises OSError if they overflow a LONG."""
        if not is_64bit and np.asarray(values).max() >= 2**32:
            raise OSError("the file exceeds the 4 GiB limit of a classic TIFF")
        return cls(LONG8 if is_64bit else LONG, np.asarray(values).astype("<u8" if is_64bit else "<u4").tobytes())


Directory = dict[int, Field]


def is_bigtiff(data: bytes) -> bool:
    """Return whether the file that starts with `data` is a BigTIFF."""
    return data.startswith(BIG_SIGNATURE)


def parse_directories(data: bytes) -> list[Directory]:
    """Return the directories of the file `data`."""
    signature, count_format, pointer, entry = _get_layout(is_bigtiff(data))
    (position,), directories = pointer.unpack_from(data, len(signature)), []
    while position:
        (count,), directory = count_format.unpack_from(data, position), {}
        position += count_format.size
        for tag, field_type, value_count, inline in entry.iter_unpack(data[position : position + count * entry.size]):
            size, (offset,) = value_count * TYPE_SIZES[field_type], pointer.unpack(inline)
            directory[tag] = Field(field_type, inline[:size] if size <= pointer.size else data[offset : offset + size])
        directories.append(directory)
        (position,) = pointer.unpack_from(data, position + count * entry.size)
    return directories


def serialize_directories(directories: Sequence[Directory], is_big: bool, preamble: bytes = b"") -> bytes:
    """Return the start of a TIFF file. Its length depends only on the sizes of the fields.

    Args:
        directories: The directories, in order.
        is_big: Whether the file is a BigTIFF.
        preamble: Bytes to put between the file's signature and its first directory.
    """
    signature, count_format, pointer, entry = _get_layout(is_big)
    preamble += bytes(len(preamble) % 2)
    header = bytearray(signature + pointer.pack(len(signature) + pointer.size + len(preamble)) + preamble)
    # Values follow all directories, so that a COG reader finds every directory in its first request.
    values_start = len(header) + sum(count_format.size + len(d) * entry.size + pointer.size for d in directories)
    values, inline_values = bytearray(), {}
    fields = [(index, *item) for index, directory in enumerate(directories) for item in directory.items()]
    for index, tag, (_, data) in sorted(fields, key=lambda item: item[1] in (TILE_OFFSETS_TAG, TILE_BYTE_COUNTS_TAG)):
        inline_values[index, tag] = data if len(data) <= pointer.size else pointer.pack(values_start + len(values))
        if len(data) > pointer.size:
            values += data + bytes(len(data) % 2)
    for index, directory in enumerate(directories):
        header += count_format.pack(len(directory))
        for tag, (field_type, data) in sorted(directory.items()):
            header += entry.pack(tag, field_type, len(data) // TYPE_SIZES[field_type], inline_values[index, tag])
        header += pointer.pack(len(header) + pointer.size if index + 1 < len(directories) else 0)
    return bytes(header + values)


def set_block_locations(directory: Directory, offsets: ArrayLike, sizes: ArrayLike, is_big: bool) -> Directory:
    """Return `directory` with the `offsets` and `sizes` of its blocks, for a BigTIFF if `is_big`."""
    offsets_field, sizes_field = Field.from_integers(offsets, is_big), Field.from_integers(sizes)
    return directory | {TILE_OFFSETS_TAG: offsets_field, TILE_BYTE_COUNTS_TAG: sizes_field}


def _get_layout(is_big: bool) -> tuple[bytes, struct.Struct, struct.Struct, struct.Struct]:
    """Return the signature, and the formats of an entry count, a pointer and an entry."""
    if is_big:
        return BIG_SIGNATURE, struct.Struct("<Q"), struct.Struct("<Q"), struct.Struct("<HHQ8s")
    return CLASSIC_SIGNATURE, struct.Struct("<H"), struct.Struct("<I"), struct.Struct("<HHI4s")
