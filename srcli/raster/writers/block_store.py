"""Files of encoded blocks: appending to one on several threads, and reading any window back."""

import os
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

import numpy as np
from isal import isal_zlib

from srcli.errors import SrcliError
from srcli.raster.data import Array, RasterData
from srcli.raster.windows import Window
from srcli.raster.writers.tiff_blocks import BLOCK_SIZE, BlockCodec, Blocks, get_block_slices, join_in_chunks

ALL_PLANES = slice(None)
WRITE_THREAD_COUNT = 4
MAX_PENDING_BYTES, MAX_PENDING_WRITES = 32 << 20, 16


@contextmanager
def translate_disk_errors() -> Iterator[None]:
    """Raise the block's `OSError` as a `SrcliError` that suggests a full disk."""
    try:
        yield
    except OSError as error:
        reason = error.strerror or error
        raise SrcliError(f"could not be written ({reason}); check the free space on its disk") from error


class AppendFile:
    """A file that is written by a thread pool. Offsets are reserved in call order, so the content is reproducible.

    A failed write raises SrcliError from a later call of `append`, or from `flush`.
    """

    def __init__(self, path: Path, header_size: int = 0, is_temporary: bool = False) -> None:
        """Open a file, creating it if it is missing.

        Args:
            path: The file.
            header_size: The bytes to reserve at its start, for `write_header`.
            is_temporary: Whether it will be read back and deleted, and so need not reach the disk.
        """
        with translate_disk_errors():
            path.touch()
            self.path, self._size = path, max(header_size, path.stat().st_size)
        self._is_temporary, self._pool = is_temporary, ThreadPoolExecutor(WRITE_THREAD_COUNT)
        self._pending = deque[tuple[Future[None], int]]()

    def append(self, size: int, get_blocks: Callable[[], Blocks]) -> int:
        """Schedule writing `get_blocks()`, which has `size` bytes in all, and return their offset."""
        offset, self._size = self._size, self._size + size
        self._pending.append((self._pool.submit(self._write_blocks, offset, get_blocks), size))
        while self._pending and (
            self._pending[0][0].done()
            or len(self._pending) > MAX_PENDING_WRITES
            or sum(size for _, size in self._pending) > MAX_PENDING_BYTES
        ):
            self._pending.popleft()[0].result()
        return offset

    def write_header(self, header: bytes) -> None:
        """Write `header` at the start of the file."""
        self._write_blocks(0, lambda: [header])

    def flush(self) -> None:
        """Wait for all scheduled writes."""
        while self._pending:
            self._pending.popleft()[0].result()

    def close(self) -> None:
        """Wait for all scheduled writes, ignoring their errors, and stop the threads."""
        self._pool.shutdown()
        self._pending.clear()

    def _write_blocks(self, offset: int, get_blocks: Callable[[], Blocks]) -> None:
        with translate_disk_errors(), self.path.open("rb+") as file:
            file.seek(offset)
            file.writelines(join_in_chunks(get_blocks()))
            if not self._is_temporary and hasattr(os, "posix_fadvise"):
                # Starts writeback, which the final fsync would otherwise do for the whole file on one thread.
                os.posix_fadvise(file.fileno(), offset, file.tell() - offset, os.POSIX_FADV_DONTNEED)


class BlockStore:
    """The locations of a raster's blocks in any number of files. Reading is thread-safe.

    Attributes:
        extent: The raster's window, which starts at (0, 0).
        codec: The blocks' codec.
        offsets: The offset of each block (planes, rows, columns). The mask follows the planes of values.
        sizes: Their sizes in bytes.
    """

    def __init__(self, extent: Window, codec: BlockCodec) -> None:
        """Create an empty store for the window `extent` and blocks of `codec`."""
        self.extent, self.codec = extent, codec
        shape = [axis.stop for axis in get_block_slices(extent)]
        self.offsets, self.sizes = np.zeros((2, codec.blocks_per_position, *shape), np.int64)
        self._paths = np.empty(shape, object)

    def add_blocks(self, window: Window, path: Path, offset: int, sizes: Sequence[int] | Array) -> None:
        """Record that the blocks of `window` are stored consecutively, with `sizes`, from `offset` in `path`.

        Raises:
            ValueError: `window` does not start at the corner of a block.
        """
        if window.top % BLOCK_SIZE or window.left % BLOCK_SIZE:
            raise ValueError(f"{window} does not start at the corner of a block")
        slices = get_block_slices(window)
        block_sizes = np.reshape(sizes, self.sizes[:, *slices].shape)
        self.offsets[:, *slices] = offset + block_sizes.cumsum().reshape(block_sizes.shape) - block_sizes
        self.sizes[:, *slices], self._paths[slices] = block_sizes, path

    def append_blocks(self, file: AppendFile, window: Window, blocks: Blocks) -> int:
        """Append the `blocks` of `window` to `file`, record them, and return their offset."""
        sizes = list(map(len, blocks))
        self.add_blocks(window, file.path, offset := file.append(sum(sizes), lambda: blocks), sizes)
        return offset

    def consolidate(self, file: AppendFile, chunk_size: int) -> "BlockStore":
        """Append to `file` the blocks in other files, in windows of `chunk_size`, and return a store of that file."""
        result = BlockStore(self.extent, self.codec)
        result.offsets[:], result.sizes[:], result._paths[:] = self.offsets, self.sizes, self._paths
        for window in self.extent.subdivide(chunk_size):
            if any(path not in (None, file.path) for path in self._paths[get_block_slices(window)].flat):
                sizes = self.sizes[:, *get_block_slices(window)]
                offset = file.append(int(sizes.sum()), partial(self.read_blocks, window))
                result.add_blocks(window, file.path, offset, sizes)
        return result

    def read_blocks(self, window: Window, planes: slice = ALL_PLANES) -> Blocks:
        """Return the blocks of `planes` that `window` touches. Raises SrcliError if one is missing."""
        return list(self._iterate_blocks(window, planes))

    def read(self, window: Window) -> RasterData:
        """Return the pixels of `window`, with the stored mask. Raises SrcliError if a block is missing or damaged."""
        codec, blocks = self.codec, self._iterate_blocks(window)
        values = np.empty((codec.band_count, window.height, window.width), codec.dtype)
        planes = [(plane, codec.decode_values) for plane in np.split(values, codec.plane_count)]
        valid_mask = np.empty((window.height, window.width), bool) if codec.has_mask else None
        if valid_mask is not None:
            planes.append((valid_mask, codec.decode_mask))
        try:
            for plane, decode in planes:
                for part in window.subdivide(BLOCK_SIZE):
                    origin = Window(part.top - part.top % BLOCK_SIZE, part.left - part.left % BLOCK_SIZE, 0, 0)
                    source, target = part.relative_to(origin).slices, part.relative_to(window).slices
                    plane[..., *target] = decode(next(blocks))[..., *source]
        except isal_zlib.error as error:  # type: ignore[misc]
            raise SrcliError(f"has a damaged temporary file ({error}); run the command again") from error
        if valid_mask is None or valid_mask.all():
            return RasterData(values)
        return RasterData(values, np.broadcast_to(valid_mask, values.shape))

    def _iterate_blocks(self, window: Window, planes: slice = ALL_PLANES) -> Iterator[bytes]:
        slices = get_block_slices(window)
        paths = self._paths[slices].ravel().tolist()
        offsets, sizes = (table[planes, *slices].ravel().tolist() for table in (self.offsets, self.sizes))
        with ExitStack() as stack:
            files = {path: stack.enter_context(path.open("rb", buffering=0)) for path in set(paths) if path}
            for path, offset, size in zip(paths * len(self.sizes[planes]), offsets, sizes, strict=True):
                if not path or files[path].seek(offset) != offset or len(block := files[path].read(size)) != size:
                    raise SrcliError("has a missing block in a temporary file; run the command again")
                yield block
