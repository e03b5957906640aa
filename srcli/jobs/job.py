"""One input and its output: validation (`Job`) and tile-by-tile execution (`JobRun`).

Each tile passes through `read_tile` on the reading thread, the executor's inference, `encode_tile` on any thread, and
`write_tile` on the writing thread. Operations on the pixels of a finished tile belong in `encode_tile`. A warp
reads the stored tiles in `commit`, so each tile is computed once, and resuming and ranks do not depend on it.
"""

import os
from collections.abc import Collection, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from srcli.errors import Parameter, SrcliError, redact_secrets
from srcli.formatting import format_quantity
from srcli.jobs.disk_usage import MIN_ESTIMATE_FRACTION, estimate_output_bytes
from srcli.jobs.output_paths import JobPaths
from srcli.jobs.provenance import SOURCE_TAG, InputFiles, compute_fingerprint
from srcli.jobs.render import measure_render_range, render_pixels
from srcli.jobs.sinks import MemorySink, PartSink, TileSink
from srcli.jobs.sources import SourcePool
from srcli.jobs.unscale import unscale_pixels
from srcli.jobs.warp import WarpedReader
from srcli.progress import Record, Reporter
from srcli.raster.data import Array, RasterData
from srcli.raster.limits import check_processed_size
from srcli.raster.metadata import RasterMetadata
from srcli.raster.paths import GEOTIFF
from srcli.raster.readers.rolled import RolledReader
from srcli.raster.readers.time_series import TimeSeriesReader
from srcli.raster.windows import Window
from srcli.raster.writers.geotiff import ValueLimits
from srcli.raster.writers.output import OutputFile, get_free_bytes
from srcli.runtime.distributed import Ranks
from srcli.storage import compute_digest
from srcli.version import __version__

if TYPE_CHECKING:
    from srcli.inference.plan import Tile

MAX_MEMORY_IMAGE_TILES = 16
"""A PNG, JPEG, WebP or BMP of at most this many tiles is too quick to be worth resuming."""


class Job:
    """An open input with a validated output. Creating a job writes nothing.

    Attributes:
        paths: The input's name and the output's path and format.
        options: The batch's options.
        source: The input as it is stored.
        series: `source`, if it has several dates.
        reader: The input as it is upscaled: `source`, or a view of it.
        output_grid: The output's position on the upscaled `reader`.
        model_name: The name of the model or models that are used.
        output: The output file.
    """

    def __init__(self, paths: JobPaths, sources: SourcePool, inputs: InputFiles) -> None:
        """Open the input and check the options and the output against it.

        Args:
            paths: The input and the output.
            sources: The pool to take the reader from. `close` closes the reader.
            inputs: Other files that must not be replaced.

        Raises:
            SrcliError: The input cannot be opened, the options do not suit it, or the output may not be written.
        """
        self.paths, self.options, self._sources = paths, sources.options, sources
        inference, requested = self.options.inference, self.options.output_options
        with ExitStack() as on_error:
            self.source = on_error.enter_context(sources.take_reader(paths.source))
            # Otherwise sampling would fill GDAL's default cache with large blocks.
            self.source.configure_cache()
            area = requested.bounds or requested.cutline
            stored, remedy = self.source.stored_metadata, ("select a smaller area with ", Parameter("bounds"))
            if not area and not requested.grid_options.like:
                check_processed_size(stored.height, stored.width, *remedy)
            self.series = self.source if isinstance(self.source, TimeSeriesReader) else None
            first_column = area.find_roll(stored) if area and stored.transform and not self.series else 0
            self.reader = RolledReader(self.source, first_column) if first_column else self.source
            self.output_grid = requested.compute_grid(
                self.reader, inference.default_scale, inference.models, sources.batch_layout
            )
            window = self.output_grid.scale_factor.to_input_window(self.output_grid.window)
            check_processed_size(window.height, window.width, *remedy)
            self.model_name = inference.get_model_name(self.reader.metadata, self.output_grid.scale_factor)
            metadata = self.output_grid.metadata.add_tags(
                SRCLI_MODEL=self.model_name, SRCLI_SCALE=f"{self.output_grid.scale:g}", SRCLI_VERSION=__version__
            )
            protected = {*map(os.path.realpath, self.source.files), *inputs.find_by_stem(paths.output)}
            self.output = OutputFile(paths.output, paths.format, metadata, self.options.write_options, protected)
            on_error.pop_all()

    def build_record(self, sharpened: Sequence[Record] = (), date_reports: Sequence[Record] = ()) -> Record:
        """Return the `--json` record, with the plan's `sharpened` band sets and `date_reports` if it has run."""
        metadata, has_count_band = self.output.metadata, self.options.output_options.count_band
        bands = metadata.bands[:-1] if has_count_band else metadata.bands
        return {
            "input": redact_secrets(self.paths.source),
            "output": str(self.paths.output),
            "model": self.model_name,
            "scale": self.output_grid.scale,
            "width": metadata.width,
            "height": metadata.height,
            "bands": len(metadata.bands),
            "dtype": metadata.dtype.name,
            "class_bands": [number for number, band in enumerate(bands, 1) if band.is_categorical],
            "sharpened": list(sharpened),
            **self._sources.describe_dates(self.source, date_reports),
        }

    def estimate_output_bytes(self) -> int:
        """Return the estimated size of the output file."""
        window = self.output_grid.scale_factor.to_input_window(self.output_grid.window)
        window = window.intersection(self.reader.stored_metadata.window)
        return estimate_output_bytes(self.reader, window, self.output.metadata, self.paths.format)

    def close(self) -> None:
        """Close the input."""
        self.source.close()


class TileInput(NamedTuple):
    """What one output tile is made from."""

    tile_index: int
    tile: "Tile | None"
    """None if the tile is outside the cutline."""
    cutline_mask: Array | None
    """True for the output pixels inside the cutline."""

    @property
    def arrays(self) -> tuple[Array | None, ...]:
        """The arrays that the result depends on."""
        return (*self.tile.arrays, self.cutline_mask) if self.tile else ()


class JobRun:
    """A job in progress. Closing it before `commit` keeps its finished tiles for the next run, and nothing else.

    Attributes:
        job: The job.
        plan: The inference plan.
        executor: An executor that suits the plan.
        tile_grid: The tiles that the output touches.
        sharpened: A report for each set of low-resolution bands.
        render_range: The physical values that are rendered as 0 and 255, if the job renders.
        resumed_count: The number of tiles that an earlier run finished.
        pending_tiles: The indexes of the tiles that this rank has to compute.
    """

    def __init__(self, job: Job, ranks: Ranks) -> None:
        """Plan the inference, lock the output and find the tiles that are missing.

        Args:
            job: The job to run. The caller closes it after this run.
            ranks: The processes that share its tiles. The main one holds the lock, and must create its run first.

        Raises:
            SrcliError: The model does not suit the input, another process holds the lock, or the disk is too small.
        """
        from srcli.inference.executor import TileExecutor

        self.job, reader, grid = job, job.reader, job.output_grid
        job.output.add_tags(**{SOURCE_TAG: compute_fingerprint(job.source)})
        requested = job.options.output_options
        self.render_range = (requested.render_range or measure_render_range(reader)) if requested.render else None
        if self.render_range:
            job.output.add_tags(SRCLI_RENDER_RANGE=" ".join(f"{end:.10g}" for end in self.render_range))
        is_converted = requested.render or requested.unscale
        source_metadata = _limit_value_ranges(reader.metadata, None if is_converted else job.output.value_limits)
        self.plan = job.options.inference.build_plan(
            source_metadata, reader.read, grid.scale_factor, grid.full_metadata, reader.read_native, job.series
        )
        self.executor = TileExecutor.from_plan(self.plan)
        self.sharpened = self.plan.sharpener.reports if self.plan.sharpener else []
        self.tile_grid = self.plan.build_tile_grid(grid.window)
        job.source.configure_cache(self.plan.input_rows_per_tile)
        self._sink = self._create_sink(ranks)
        with ExitStack() as on_error:
            on_error.callback(self.close)
            if ranks.is_main_process:
                job.output.acquire_lock()
                self._check_disk_space(self._sink.recover(lambda index: self.read_tile(index).arrays))
            missing = self._sink.list_missing_tiles()
            on_error.pop_all()
        self.resumed_count, self.pending_tiles = len(self.tile_grid) - len(missing), ranks.shard_contiguous(missing)

    def read_tile(self, index: int) -> TileInput:
        """Return the input of the tile `index`. Nothing is read for a tile outside the cutline."""
        grid, window = self.job.output_grid, self.tile_grid.get_window(index)
        if grid.cutline and grid.warp:
            # The warp masks on the target grid.
            mask, is_needed = None, grid.cutline.intersects(window.pad(grid.warp.margin))
        else:
            mask = grid.cutline.rasterize(window) if grid.cutline else None
            is_needed = mask is None or bool(mask.any())
        return TileInput(index, self.plan.read_tile(window) if is_needed else None, mask)

    def encode_tile(self, source: TileInput, result: RasterData | None) -> object:
        """Mask, convert and compress the `result` of `source`, and return it for `write_tile`. Thread-safe."""
        grid, window = self.job.output_grid, self.tile_grid.get_window(source.tile_index)
        metadata = grid.full_metadata
        result = result or RasterData(np.zeros((len(metadata.bands), window.height, window.width), metadata.dtype))
        if source.cutline_mask is not None:
            np.copyto(result.data, metadata.dtype.type(metadata.nodata or 0), where=~source.cutline_mask)
            result = result.invalidate(~source.cutline_mask)
        if self.render_range:
            result = render_pixels(result, metadata, self.render_range)
        elif self.job.options.output_options.unscale:
            result = unscale_pixels(result, metadata, grid.tile_metadata.dtype)
        self.job.output.check_values(result.data)
        return self._sink.encode(result, source.arrays)

    def write_tile(self, index: int, encoded: object) -> None:
        """Write the tile `index`, given `encoded` from `encode_tile`."""
        self._sink.write(index, encoded)

    def save_progress(self) -> None:
        """Make the tiles written so far visible to other ranks and to later runs."""
        self._sink.flush()

    def commit(self, reporter: Reporter | None = None) -> Record:
        """Write the output from its tiles and return its record. `reporter` receives the progress of a warp."""
        grid, tiles, output = self.job.output_grid, self.tile_grid, self.job.output
        origin = tiles.covered.relative_to(tiles.requested)
        warped = None
        if grid.warp:
            source = _limit_value_ranges(grid.tile_metadata.crop_and_scale(tiles.covered), output.value_limits)
            warped = WarpedReader(self._sink.read, source, output.metadata, grid.warp)
            if reporter:
                reporter.start_task(f"Warping {output.path.name}", output.metadata.window.area, "px")

        def read_output(window: Window) -> RasterData:
            if not warped:
                return self._sink.read(window.relative_to(origin))
            pixels = warped.read(window)
            if reporter:
                reporter.advance(window.area)
            return pixels

        self._sink.commit(read_output)
        record = self.job.build_record(self.sharpened, self.plan.date_reports if self.job.series else ())
        return record | {"render_range": list(self.render_range)} if self.render_range else record

    def close(self) -> None:
        """Release the output's lock and delete the temporary files that a later run cannot use."""
        self._sink.close()

    def _create_sink(self, ranks: Ranks) -> TileSink[Any]:
        job, tiles, grid = self.job, self.tile_grid, self.job.output_grid
        metadata = grid.tile_metadata
        is_small_image = job.paths.format != GEOTIFF and len(tiles) <= MAX_MEMORY_IMAGE_TILES
        if is_small_image and ranks.count == 1:
            return MemorySink(job.output, tiles)
        versions = _get_file_versions([*job.source.files, *job.options.inference.weights_paths])
        layout = grid.scale_factor, tiles, metadata.dtype, len(metadata.bands), metadata.has_mask
        values = job.output.value_limits, job.options.output_options.unscale, self.render_range
        inference = job.model_name, self.sharpened, job.series and job.series.names, self.plan.numerics_id
        key = compute_digest(__version__, versions, job.options.read_options, layout, values, inference)
        return PartSink(
            job.output, tiles, metadata, key, ranks, is_final=tiles.covered == tiles.requested and not grid.warp
        )

    def _check_disk_space(self, recovered_bytes: int) -> None:
        metadata, free_bytes = self.job.output.metadata, get_free_bytes(self.job.output.path) + recovered_bytes
        raw_bytes = metadata.window.area * metadata.bytes_per_pixel
        if raw_bytes + self._sink.estimate_temporary_bytes(raw_bytes) <= free_bytes:
            return
        output_bytes = self.job.estimate_output_bytes()
        required_bytes = output_bytes + self._sink.estimate_temporary_bytes(output_bytes)
        if MIN_ESTIMATE_FRACTION * required_bytes > free_bytes:
            raise SrcliError(
                f"needs about {format_quantity(required_bytes, 'B')} of disk space while it is written, and "
                f"{format_quantity(free_bytes, 'B')} are free; free some, write to another disk with ",
                Parameter("output"),
                ", or select a smaller area with ",
                Parameter("bounds"),
            )


def _limit_value_ranges(metadata: RasterMetadata, limits: ValueLimits | None) -> RasterMetadata:
    """Stop overshoot at `limits`. A result then exceeds them only where the input does."""
    if not limits:
        return metadata
    ranges = ((max(band.value_range[0], limits[0]), min(band.value_range[1], limits[1])) for band in metadata.bands)
    bands = (replace(band, value_range=value_range) for band, value_range in zip(metadata.bands, ranges, strict=True))
    return replace(metadata, bands=tuple(bands))


def _get_file_versions(files: Collection[str]) -> list[tuple[object, ...]]:
    """Return names, sizes and modification times. Directories differ among machines that mount one disk."""
    stats = [(path.name, path.stat() if path.exists() else None) for path in map(Path, files)]
    return [(name, stat.st_size, stat.st_mtime_ns) if stat else (name,) for name, stat in stats]
