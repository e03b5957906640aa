"""Joins JPEG strips at restart markers, so that an image of any size is encoded in bounded memory."""

import io
from collections.abc import Iterable, Iterator
from typing import Any

from PIL import Image

from srcli.raster.writers.tiff_blocks import BLOCK_SIZE

RESTART_ROWS = BLOCK_SIZE // 8 // 8
"""In rows of 8 x 8 units. A strip has eight restart intervals, so the markers' cycle of eight spans one strip."""
START_OF_FRAME, START_OF_SCAN = 0xC0, 0xDA
LAST_RESTART, END_OF_IMAGE = b"\xff\xd7", b"\xff\xd9"


def encode_jpeg_strip(strip: Image.Image, settings: dict[str, Any]) -> bytes:
    """Return `strip`, of at most `BLOCK_SIZE` rows, as a baseline JPEG with Pillow's encoder `settings`."""
    strip.save(file := io.BytesIO(), "JPEG", subsampling="4:4:4", restart_marker_rows=RESTART_ROWS, **settings)
    return file.getvalue()


def join_jpeg_strips(strips: Iterable[bytes], height: int) -> Iterator[bytes]:
    """Yield the bytes of one JPEG of `height` rows, which decodes to the same pixels as `strips` do."""
    for index, strip in enumerate(strips):
        frame, scan = _find_segment(strip, START_OF_FRAME), _find_segment(strip, START_OF_SCAN)
        data_start = scan + 2 + int.from_bytes(strip[scan + 2 : scan + 4])
        yield LAST_RESTART if index else strip[: frame + 5] + height.to_bytes(2) + strip[frame + 7 : data_start]
        yield strip[data_start : -len(END_OF_IMAGE)]
    yield END_OF_IMAGE


def _find_segment(data: bytes, marker: int) -> int:
    position = 2
    while data[position + 1] != marker:
        position += 2 + int.from_bytes(data[position + 2 : position + 4])
    return position
