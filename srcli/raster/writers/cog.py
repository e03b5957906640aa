"""Assembly of a Cloud Optimized GeoTIFF from compressed blocks, which are copied and not compressed again."""

from collections.abc import Iterator
from contextlib import closing
from functools import partial
from pathlib import Path

import numpy as np

from srcli.raster.metadata import RasterMetadata
from srcli.raster.windows import Window
from srcli.raster.writers.block_store import AppendFile, BlockStore, translate_disk_errors
from srcli.raster.writers.geotiff import append_raster, create_template
from srcli.raster.writers.overviews import read_overview
from srcli.raster.writers.tiff_blocks import (
    BLOCK_SIZE,
    BlockCodec,
    Blocks,
    get_block_slices,
    get_chunk_size,
)
from srcli.raster.writers.tiff_directories import (
    IMAGE_LENGTH_TAG,
    IMAGE_WIDTH_TAG,
    SUBFILE_TYPE_TAG,
    Directory,
    Field,
    serialize_directories,
    set_block_locations,
)

OVERVIEW_TAGS = (258, 259, 262, 277, 284, 317, 320, 322, 323, 338, 339, 42113)
"""The tags that an overview repeats: sample layout, compression, color table, block size and nodata."""
REDUCED_IMAGE, MASK = 1, 4
"""Bits of the subfile type."""
MAX_RUN_WIDTH = 24 * BLOCK_SIZE
"""The width of the blocks that one thread copies at a time."""
LEADER_BYTES = TRAILER_BYTES = 4


def write_cog(path: Path, metadata: RasterMetadata, image: BlockStore) -> None:
    """Write a COG with the layout of GDAL's COG driver.

    Args:
        path: The file to create. A temporary file of overviews is created next to it.
        metadata: The raster's metadata, with at most `MAX_INTERLEAVED_BANDS` bands.
        image: Its compressed blocks.

    Raises:
        SrcliError: The disk is full.
    """
    levels, planes = [image], slice(1 + metadata.has_mask)
    chunk_size = max(1, get_chunk_size(metadata) // (2 * BLOCK_SIZE)) * BLOCK_SIZE
    with closing(AppendFile(path.with_name("overviews"), is_temporary=True)) as file:
        while max((source := levels[-1]).extent) > BLOCK_SIZE:
            extent = Window(0, 0, max(1, source.extent.height // 2), max(1, source.extent.width // 2))
            levels.append(BlockStore(extent, BlockCodec.from_metadata(metadata)))
            append_raster(file, levels[-1], partial(read_overview, source, metadata, extent), chunk_size, copy_count=8)
    header = _build_header(metadata, levels)
    with closing(AppendFile(path, len(header))) as file:
        file.write_header(header)
        for level in reversed(levels):
            for window in _iterate_block_runs(level.extent):
                size = (level.sizes[planes, *get_block_slices(window)] + LEADER_BYTES + TRAILER_BYTES).sum()
                file.append(int(size), partial(_read_framed_blocks, level, window, planes.stop))
        file.flush()


def _build_header(metadata: RasterMetadata, levels: list[BlockStore]) -> bytes:
    """Return all that precedes the blocks. Those follow from the smallest level up, each with its mask after it."""
    template, is_big = create_template(metadata)
    layout = (
        "LAYOUT=IFDS_BEFORE_DATA\nBLOCK_ORDER=ROW_MAJOR\nBLOCK_LEADER=SIZE_AS_UINT4\n"
        "BLOCK_TRAILER=LAST_4_BYTES_REPEATED\nKNOWN_INCOMPATIBLE_EDITION=NO\n "
    ) + "MASK_INTERLEAVED_WITH_IMAGERY=YES\n" * metadata.has_mask
    preamble = f"GDAL_STRUCTURAL_METADATA_SIZE={len(layout):06} bytes\n{layout}".encode()

    def serialize(position: int) -> bytes:
        directories: dict[tuple[int, int], Directory] = {}
        for index, level in reversed(list(enumerate(levels))):
            framed = np.moveaxis(level.sizes[: len(template)], 0, -1) + LEADER_BYTES + TRAILER_BYTES
            offsets = position + framed.cumsum().reshape(framed.shape) - framed + LEADER_BYTES
            position += int(framed.sum())
            for plane, directory in enumerate(template):
                tags = _build_overview_directory(directory, level.extent, bool(plane)) if index else directory
                directories[plane, index] = set_block_locations(tags, offsets[..., plane], level.sizes[plane], is_big)
        order = sorted(directories, key=lambda key: (key[1] > 0, key))
        return serialize_directories([directories[key] for key in order], is_big, preamble)

    with translate_disk_errors():
        return serialize(len(serialize(0)))


def _build_overview_directory(full: Directory, extent: Window, is_mask: bool) -> Directory:
    own = {
        SUBFILE_TYPE_TAG: REDUCED_IMAGE + MASK * is_mask,
        IMAGE_WIDTH_TAG: extent.width,
        IMAGE_LENGTH_TAG: extent.height,
    }
    repeated = {tag: field for tag, field in full.items() if tag in OVERVIEW_TAGS}
    return repeated | {tag: Field.from_integers(value) for tag, value in own.items()}


def _iterate_block_runs(extent: Window) -> Iterator[Window]:
    """Yield windows of one row of a few blocks, in row-major order."""
    for top in range(0, extent.height, BLOCK_SIZE):
        for left in range(0, extent.width, MAX_RUN_WIDTH):
            yield Window(top, left, top + BLOCK_SIZE, left + MAX_RUN_WIDTH).intersection(extent)


def _read_framed_blocks(level: BlockStore, window: Window, plane_count: int) -> Blocks:
    """Return each block of `window`, and then its mask, between a leader and a trailer."""
    blocks = level.read_blocks(window, slice(plane_count))
    count = len(blocks) // plane_count
    interleaved = (block for index in range(count) for block in blocks[index::count])
    return [part for block in interleaved for part in (len(block).to_bytes(4, "little"), block, block[-4:])]
