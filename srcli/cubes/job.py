"""The upscaling of one cube. A scene is one of its rasters, or all dates to fuse, and has its own samples and plan."""

import math
from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from itertools import batched, chain
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from srcli.cubes.cube import ArraySource, Cube, CubeReader, wrap_array
from srcli.errors import Parameter, UsageError, prefix_errors
from srcli.inference.config import InferenceConfig
from srcli.inference.tiling import compute_blocks_per_axis, select_model_chain
from srcli.jobs.options import OutputOptions
from srcli.jobs.series import ALL_DATES, MAX_DATE_COUNT, select_dates
from srcli.progress import Reporter
from srcli.raster.data import Array
from srcli.raster.factory import open_raster
from srcli.raster.grid import GridMapping
from srcli.raster.metadata import RasterMetadata
from srcli.raster.paths import get_file_name
from srcli.raster.readers.base import RasterReader, ReadOptions
from srcli.raster.readers.stack import StackMember, StackReader
from srcli.raster.readers.time_series import COMPOSITE, TimeSeriesReader
from srcli.raster.windows import Window
from srcli.raster.writers.tiff_blocks import BLOCK_SIZE

if TYPE_CHECKING:
    from srcli.inference.plan import ScenePlan, Tile

ARRAY_NAME = "the array"


@dataclass(frozen=True)
class CubeOptions:
    """The options of a call. They are sent to Dask workers, so each process resolves `model` and `device` itself."""

    model: str
    device: str
    precision: str
    read_options: ReadOptions
    output_options: OutputOptions
    multi_date: bool = False
    """Whether a scene has all dates along the cube's last outer axis."""
    date: int | str = ALL_DATES
    """With `multi_date`: the index of the date that the output shows, `ALL_DATES` or `COMPOSITE`."""

    @property
    def inference(self) -> InferenceConfig:
        """The models that `model` names."""
        return InferenceConfig.from_name(self.model, self.device, self.precision, self.multi_date)


@dataclass(frozen=True)
class SceneSpec:
    """What the scenes of a cube share: `options`, and the `headers` of the cube and then of its guide arrays."""

    headers: tuple[RasterMetadata, ...]
    options: CubeOptions

    def open_reader(self, sources: Sequence[ArraySource]) -> RasterReader:
        """Return the reader of one date, which the caller must close. `sources` has one entry for each header."""
        options = self.options.inference.adapt_read_options(self.options.read_options)
        guide_options = ReadOptions(labels=False)
        if len(sources) == 1 and not options.guide:
            return CubeReader(sources[0], self.headers[0], options)
        member_options = ReadOptions(nodata=options.nodata, labels=options.labels)
        members = [StackMember(ARRAY_NAME, CubeReader(sources[0], self.headers[0], member_options))]
        for source, header in zip(sources[1:], self.headers[1:], strict=True):
            members.append(StackMember("the guide", CubeReader(source, header, guide_options), True))
        with ExitStack() as on_error:
            for name in options.guide:
                with prefix_errors(name):
                    guide = on_error.enter_context(open_raster(name, guide_options))
                members.append(StackMember(get_file_name(name), guide, True))
            reader = StackReader(members, options)
            on_error.pop_all()
        return reader


class Scene:
    """The open readers of one raster, or of the dates that are fused."""

    def __init__(self, spec: SceneSpec, sources: Sequence[ArraySource]) -> None:
        """Open a scene of `spec`. For each date in turn, `sources` has one entry for each header."""
        self._options = spec.options
        with ExitStack() as resources:
            readers = [resources.enter_context(spec.open_reader(date)) for date in batched(sources, len(spec.headers))]
            self._dates, self._resources = (
                {f"date {i}": reader for i, reader in enumerate(readers)},
                resources.pop_all(),
            )

    def build_plan(self, date_index: int, reporter: Reporter | None = None) -> "ScenePlan":
        """Return the plan that shows the date at `date_index`, and tell `reporter` which dates it leaves out."""
        options, inference, names = self._options, self._options.inference, list(self._dates)
        reader, series = self._dates[names[date_index]], None
        if options.multi_date:
            is_composite = options.date == COMPOSITE
            ranked = select_dates(self._dates, COMPOSITE, options.output_options) if is_composite else []
            dates = {name: self._dates[name] for name in ranked} | self._dates
            reader = series = TimeSeriesReader(dates, ranked[0] if ranked else names[date_index], None, is_composite)
            for warning in series.list_warnings():
                (reporter or Reporter(None)).log_message(f"{series.names[0]}: {warning}")
        grid = options.output_options.compute_grid(reader, inference.default_scale)
        return inference.build_plan(
            reader.metadata, reader.read, grid.scale_factor, grid.full_metadata, reader.read_native, series
        )

    def close(self) -> None:
        """Close any guide files."""
        self._resources.close()


class SceneIndexes(NamedTuple):
    """A scene's position in its cubes and in the result.

    Attributes:
        inputs: For each source of the `Scene`, a position in `CubeJob.cubes` and an outer index of that cube.
        outputs: For each outer index of the result, the date that it shows.
    """

    inputs: list[tuple[int, tuple[int, ...]]]
    outputs: dict[tuple[int, ...], int]


class OutputAxis(NamedTuple):
    """The rows or the columns of an output, in pixels of its input.

    Attributes:
        start: The position of the first edge.
        step: The size of an output pixel.
        nearest_indexes: The input pixel that each output pixel takes its mask and its classes from.
    """

    start: float
    step: float
    nearest_indexes: Array


class CubeJob:
    """A cube with validated options. Creating a job reads no pixels of an array.

    Attributes:
        cubes: The input and then its guide arrays.
        spec: What its scenes share.
        scene_grid: The grid that a scene is read on: the input's, or a higher-resolution guide's.
        grid: The output's grid.
        band_indexes: The input band of each output band.
        axes: The output's rows and columns.
        tile_size: The size of a tile, in output pixels.
    """

    def __init__(self, cube: Cube, guides: Sequence[Cube], options: CubeOptions) -> None:
        """Compute the output's grid from the headers.

        Args:
            cube: The input.
            guides: Higher-resolution arrays of the same area, whose outer axes broadcast to those of `cube`.
            options: The options. The guides in its `read_options` are files.

        Raises:
            UsageError: A guide's outer axes do not broadcast to those of `cube`.
            SrcliError: An option or a guide does not suit `cube`.
        """
        from srcli.inference.masking import NearestIndex

        for shape in (guide.outer_shape for guide in guides):
            sizes = zip(shape[::-1], cube.outer_shape[::-1], strict=False)
            if len(shape) > len(cube.outer_shape) or any(size not in (1, expected) for size, expected in sizes):
                problem = f" has the leading dimensions {shape}, which do not broadcast to {cube.outer_shape}"
                raise UsageError(Parameter("guide"), problem)
        date_count = cube.outer_shape[-1] if cube.outer_shape else 1
        if options.multi_date and not 2 <= date_count <= MAX_DATE_COUNT:
            problem = f" takes 2 to {MAX_DATE_COUNT} dates, and the array has {date_count}"
            raise UsageError(Parameter("multi_date"), problem, "; a NumPy array is (dates, bands, height, width)")
        if isinstance(options.date, int) and options.date not in range(-date_count, date_count):
            raise UsageError(Parameter("date", options.date), f" is not the index of one of {date_count} dates")
        self.cubes, inference = (cube, *guides), options.inference
        self.spec = SceneSpec(tuple(item.metadata for item in self.cubes), options)
        with prefix_errors(ARRAY_NAME), self._open_header() as header:
            self.grid = grid = options.output_options.compute_grid(header, inference.default_scale)
            source, output = header.metadata.output_metadata, grid.full_metadata
        self.scene_grid = source
        self.band_indexes = [cube.metadata.find_band(name, "bands") for name in options.read_options.bands]
        self.band_indexes = self.band_indexes or list(range(len(cube.metadata.bands)))
        nearest = NearestIndex(output.window, source.window, grid.scale_factor).indexes
        axes = zip(GridMapping.from_grids(cube.metadata, source), grid.scale_factor, nearest, strict=True)
        self.axes = [
            OutputAxis(-axis.start / axis.step, float(1 / factor) / axis.step, axis.get_nearest_indexes(indexes))
            for axis, factor, indexes in axes
        ]
        models = select_model_chain(inference.models, grid.scale_factor)
        self.tile_size = BLOCK_SIZE * compute_blocks_per_axis(models, grid.scale_factor, source, output)

    @property
    def output_shape(self) -> tuple[int, ...]:
        """The result's outer axes, bands, height and width. One date or a composite has no axis of dates."""
        output, outer_shape = self.grid.full_metadata, self.cubes[0].outer_shape
        outer_shape = outer_shape if self.spec.options.date == ALL_DATES else outer_shape[:-1]
        return (*outer_shape, len(output.bands), output.height, output.width)

    def list_scenes(self) -> list[SceneIndexes]:
        """Return every scene, in row-major order."""
        options, outer_shape, scenes = self.spec.options, self.cubes[0].outer_shape, []
        for index in np.ndindex(outer_shape[:-1] if options.multi_date else outer_shape):
            dates = [(*index, date) for date in range(outer_shape[-1])] if options.multi_date else [index]
            inputs = [(i, cube.broadcast_index(date)) for date in dates for i, cube in enumerate(self.cubes)]
            outputs = {date: position for position, date in enumerate(dates)}
            if options.date != ALL_DATES:
                outputs = {index: options.date if isinstance(options.date, int) else 0}
            scenes.append(SceneIndexes(inputs, outputs))
        return scenes

    def compute(self, reporter: Reporter) -> Array:
        """Return the upscaled cube in memory, advancing `reporter` by each tile's pixel count."""
        output = self.grid.full_metadata
        result = np.empty(self.output_shape, output.dtype)

        def read_tiles() -> Generator[tuple[Array, "Tile"]]:
            for inputs, outputs in self.list_scenes():
                sources = [wrap_array(np.asanyarray(self.cubes[position].values[index])) for position, index in inputs]
                with closing(Scene(self.spec, sources)) as scene:
                    for index, date_index in outputs.items():
                        plan = scene.build_plan(date_index, reporter)
                        yield from ((result[index], plan.read_tile(w)) for w in list_tile_windows(plan, output.window))

        tile_count = math.prod(result.shape[:-3]) * len(list(output.window.subdivide(self.tile_size)))
        with closing(read_tiles()) as tiles:
            compute_tiles(tiles, tile_count, output.window, reporter.advance)
        return result

    def _open_header(self) -> RasterReader:
        """Return a reader with the scenes' header and options, which detects nothing."""
        with self.spec.open_reader([_create_blank_source(header) for header in self.spec.headers]) as reader:
            stored = reader.stored_metadata
        header = CubeReader(_create_blank_source(stored), stored, replace(self.spec.options.read_options, guide=()))
        header.needs_detection = False
        return header


def list_tile_windows(plan: "ScenePlan", window: Window) -> list[Window]:
    """Return the windows of the tiles of `plan` that intersect the output `window`."""
    grid = plan.build_tile_grid(window)
    return list(map(grid.get_window, range(len(grid))))


def compute_tiles(
    tiles: Iterable[tuple[Array, "Tile"]],
    tile_count: int,
    window: Window,
    advance: Callable[[int], object] | None = None,
) -> None:
    """Compute tiles of any scenes of one cube, and store their results.

    Args:
        tiles: Each tile, after the array (bands, height, width) that receives its result. There is at least one.
        tile_count: The approximate number of `tiles`.
        window: The output window that each of those arrays covers.
        advance: Called with the pixel count of each finished tile.
    """
    from srcli.inference.executor import TileExecutor

    first = next(remaining := iter(tiles))
    work = (((target, tile.output_window), tile) for target, tile in chain([first], remaining))
    with closing(TileExecutor.from_plan(first[1].plan).map_tiles(work, tile_count)) as results:
        for (target, tile_window), result in results:
            assert result
            overlap = tile_window.intersection(window)
            target[:, *overlap.relative_to(window).slices] = result.data[:, *overlap.relative_to(tile_window).slices]
            if advance:
                advance(overlap.area)


def _create_blank_source(header: RasterMetadata) -> ArraySource:
    return wrap_array(np.broadcast_to(header.dtype.type(0), (len(header.bands), header.height, header.width)))
