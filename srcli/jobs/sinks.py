"""Destinations for finished tiles: memory, or part files that make a job resumable."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import override

from srcli.inference.tiling import TileGrid
from srcli.jobs.resume import PART_SUFFIX, InputArrays, Part, TileRecord, compute_tile_checksum
from srcli.raster.data import RasterData
from srcli.raster.metadata import RasterMetadata
from srcli.raster.paths import GEOTIFF
from srcli.raster.sampling import WindowReader
from srcli.raster.windows import Window
from srcli.raster.writers.block_store import AppendFile, BlockStore
from srcli.raster.writers.output import OutputFile
from srcli.raster.writers.tiff_blocks import BlockCodec, Blocks, get_block_slices
from srcli.runtime.distributed import Ranks


class TileSink[Encoded](ABC):
    """Collects the tiles of an output. A sink knows nothing of how they are computed."""

    def __init__(self, output: OutputFile, tile_grid: TileGrid) -> None:
        """Create a sink for the tiles of `tile_grid`, from which `output` is made."""
        self._output, self._tile_grid = output, tile_grid

    @abstractmethod
    def encode(self, tile: RasterData, inputs: InputArrays) -> Encoded:
        """Return `tile`, which was computed from `inputs`, in the form that `write` takes. Thread-safe."""

    @abstractmethod
    def write(self, index: int, encoded: Encoded) -> None:
        """Store the tile `index`, given as `encoded`."""

    @abstractmethod
    def read(self, window: Window) -> RasterData:
        """Return `window`, relative to the union of the tiles. It is for `commit`'s reader, and is thread-safe."""

    def estimate_temporary_bytes(self, output_bytes: int) -> int:
        """Return the disk space that the sink needs in addition to an output of `output_bytes`."""
        return 0

    def recover(self, read_inputs: Callable[[int], InputArrays]) -> int:
        """Delete what an earlier run left, except tiles that match `read_inputs(index)`. Return the bytes kept."""
        self._output.clear_work_directory(keep=())
        return 0

    def list_missing_tiles(self) -> Sequence[int]:
        """Return the indexes of the tiles that are not stored yet."""
        return range(len(self._tile_grid))

    def flush(self) -> None:  # noqa: B027 (optional)
        """Make the stored tiles visible to other processes, if the sink can."""

    def commit(self, read_output: WindowReader) -> None:
        """Write the output, whose windows `read_output` derives from `read`, and move it to its final path."""
        self._output.commit(read_output)

    def close(self) -> None:
        """Release the output, keeping only what a later run can resume from."""
        self._output.release_lock()

    def _get_window(self, index: int) -> Window:
        return self._tile_grid.get_window(index).relative_to(self._tile_grid.covered)


class MemorySink(TileSink[RasterData]):
    """Keeps the tiles of a small image in memory."""

    def __init__(self, output: OutputFile, tile_grid: TileGrid) -> None:
        """Create a sink for the tiles of `tile_grid`, from which `output` is made."""
        super().__init__(output, tile_grid)
        self._tiles: list[tuple[Window, RasterData]] = []

    @override
    def encode(self, tile: RasterData, inputs: InputArrays) -> RasterData:
        return tile

    @override
    def write(self, index: int, encoded: RasterData) -> None:
        self._tiles.append((self._get_window(index), encoded))

    @override
    def read(self, window: Window) -> RasterData:
        return RasterData.from_tiles(window, self._tiles)


class PartSink(TileSink[tuple[Blocks, int]]):
    """Stores encoded tiles with their checksums in part files."""

    def __init__(
        self, output: OutputFile, tile_grid: TileGrid, metadata: RasterMetadata, key: str, ranks: Ranks, is_final: bool
    ) -> None:
        """Create a sink. Nothing is written until `write`.

        Args:
            output: The output.
            tile_grid: The job's tiles.
            metadata: The bands and data type of the tiles.
            key: Identifies the job. Parts with other keys are ignored.
            ranks: The processes that share the tiles.
            is_final: Whether the union of the tiles is the output. If that is a GeoTIFF, the main rank's part then
                has room for its header, and becomes the output without a copy.
        """
        super().__init__(output, tile_grid)
        self._ranks, self._is_direct = ranks, is_final and output.format == GEOTIFF
        self._part = Part(output.work_directory / f"{key}-{ranks.index}{PART_SUFFIX}")
        writer = output.create_writer(self._part.path) if self._is_direct else None
        # Compressing an image's tiles and decompressing them again would take longer than encoding the image.
        codec = BlockCodec.from_metadata(metadata, is_compressed=output.format == GEOTIFF)
        self._store = writer.store if writer else BlockStore(tile_grid.covered.relative_to(tile_grid.covered), codec)
        self._key, self._writer = key, writer if ranks.is_main_process else None
        self._raw_bytes = tile_grid.covered.area * metadata.bytes_per_pixel
        self._file: AppendFile | None = None
        self._is_committed, self._written_count = False, 0

    @override
    def encode(self, tile: RasterData, inputs: InputArrays) -> tuple[Blocks, int]:
        blocks = self._store.codec.encode(tile)
        return blocks, compute_tile_checksum(inputs, blocks)

    @override
    def write(self, index: int, encoded: tuple[Blocks, int]) -> None:
        (blocks, checksum), file = encoded, self._open_file()
        offset = self._store.append_blocks(file, self._get_window(index), blocks)
        self._part.append_record(TileRecord(index, checksum, offset, list(map(len, blocks))))
        self._written_count += 1

    @override
    def read(self, window: Window) -> RasterData:
        return self._store.read(window)

    @override
    def estimate_temporary_bytes(self, output_bytes: int) -> int:
        if not self._store.codec.is_compressed:
            return self._raw_bytes
        metadata, copy_bytes = self._output.metadata, output_bytes * self._output.copies_geotiff
        if self._is_direct:
            return copy_bytes + output_bytes * (self._ranks.count - 1) // self._ranks.count
        return copy_bytes + output_bytes * self._raw_bytes // (metadata.window.area * metadata.bytes_per_pixel)

    @override
    def recover(self, read_inputs: Callable[[int], InputArrays]) -> int:
        size = 0
        for part in self._list_parts():
            header_size = self._writer.header_size if self._writer and part.path == self._part.path else 0
            size += part.drop_invalid_tiles(partial(self._fits_layout, header_size=header_size), read_inputs)
        self._output.clear_work_directory(keep=self._list_resumable_files())
        return size

    @override
    def list_missing_tiles(self) -> Sequence[int]:
        stored = {record.tile_index for part in self._list_parts() for record in part.read_records()}
        indexes = range(len(self._tile_grid))
        return [index for index in indexes if index not in stored] if stored else indexes

    @override
    def flush(self) -> None:
        if self._file:
            self._file.flush()

    @override
    def commit(self, read_output: WindowReader) -> None:
        self._open_file().flush()
        if self._written_count < len(self._tile_grid):
            for part in self._list_parts():
                for record in part.read_records():
                    self._store.add_blocks(self._get_window(record.tile_index), part.path, record.offset, record.sizes)
        self._output.commit(self._writer or read_output)
        self._is_committed = True

    @override
    def close(self) -> None:
        if self._file:
            self._file.close()
        self._output.release_lock(keep=[] if self._is_committed else self._list_resumable_files())

    def _fits_layout(self, record: TileRecord, header_size: int) -> bool:
        """Return whether `record` suits this run, whose header size or codec can differ from an earlier run's."""
        if record.tile_index >= len(self._tile_grid) or record.offset < header_size:
            return False
        return len(record.sizes) == self._store.sizes[:, *get_block_slices(self._get_window(record.tile_index))].size

    def _open_file(self) -> AppendFile:
        if not self._file:
            self._file = self._writer.file if self._writer else AppendFile(self._part.path, is_temporary=True)
        return self._file

    def _list_parts(self) -> list[Part]:
        return list(map(Part, sorted(self._output.work_directory.glob(f"{self._key}-*{PART_SUFFIX}"))))

    def _list_resumable_files(self) -> list[Path]:
        return [path for part in self._list_parts() if part.has_tiles() for path in (part.path, part.journal_path)]
