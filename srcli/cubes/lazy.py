"""Builds the Dask graph of an upscaled cube, whose pixels equal those computed in memory.

One task plans each scene from samples, and each output chunk is a task that computes whole tiles of that plan.
Which windows a plan samples depends on the pixels, so they cannot be dependencies in the graph. A small scene's
planning task therefore receives the whole scene, and a large scene's computes the windows that it needs by itself.
"""

import math
import threading
import uuid
from collections import OrderedDict
from collections.abc import Sequence
from functools import partial
from itertools import product
from typing import TYPE_CHECKING, Any

import dask
import dask.array
import numpy as np
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import Task, TaskRef

from srcli.cubes.cube import Cube, wrap_array
from srcli.cubes.graphs import (
    WindowRequest,
    compute_in_task,
    create_window_task,
    cull_graph,
    defer_until,
    merge_parts,
    needs_cluster,
)
from srcli.cubes.job import CubeJob, Scene, SceneSpec, compute_tiles, list_tile_windows
from srcli.raster.data import Array
from srcli.raster.grid import GridMapping
from srcli.raster.windows import Window
from srcli.runtime.threads import limit_threads

if TYPE_CHECKING:
    from srcli.inference.plan import ScenePlan, Tile

MAX_SMALL_SCENE_BYTES = 64 << 20
MAX_SAMPLE_BYTES = 32 << 20
"""Of each raster's samples that are sent along with a plan. Another process reads any further ones again."""
MAX_CHUNK_SIZE, MAX_CHUNK_BYTES = 2048, 128 << 20
"""The limits on an output chunk's width, and on its bytes and those of its input. It has at least one tile."""
PREFETCH_MARGIN = 192
"""In pixels of a scene's grid. It covers the halo of the shipped models, also for 60 m bands on a 10 m grid."""
MAX_CELL_SIZE, MAX_CELL_BYTES, MAX_CACHE_BYTES = 1024, 32 << 20, 256 << 20
"""A window that was not prefetched is read in square cells, since even one pixel costs a whole input chunk."""


class DaskSource:
    """Reads one raster of a Dask array from inside a task. It is not thread-safe.

    Attributes:
        prefetched: A window and its pixels, which the current task received from the graph.
    """

    def __init__(self, values: Any, cache_bytes: int) -> None:
        """Wrap `values` (bands, height, width), a result of `cull_graph`, and cache up to `cache_bytes` of cells."""
        self._cache_bytes = cache_bytes
        self._values, self._needs_cluster, self._sample_bytes = values, needs_cluster(values), 0
        self._samples: dict[Window, Array] = {}
        self._cells: OrderedDict[Window, Array] = OrderedDict()
        self.prefetched: tuple[Window, Array] | None = None

    def __call__(self, window: Window) -> Array:
        """Return `window` of all bands."""
        if self.prefetched and self.prefetched[0].intersection(window) == window:
            return self.prefetched[1][:, *window.relative_to(self.prefetched[0]).slices]
        if window in self._samples:
            return self._samples[window]
        band_count, height, width = self._values.shape
        size = min(MAX_CELL_SIZE, _floor_power_of_two((MAX_CELL_BYTES / band_count / self._values.itemsize) ** 0.5))
        parts = []
        for part in window.subdivide(size):
            top, left = part.top // size * size, part.left // size * size
            cell = Window(top, left, min(top + size, height), min(left + size, width))
            target = (slice(None), *part.relative_to(window).slices)
            parts.append((target, self._read_cell(cell)[:, *part.relative_to(cell).slices]))
        pixels = merge_parts((band_count, window.height, window.width), parts)
        if self._sample_bytes + pixels.nbytes <= MAX_SAMPLE_BYTES:
            self._samples[window], self._sample_bytes = pixels, self._sample_bytes + pixels.nbytes
        return pixels

    @property
    def nbytes(self) -> int:
        """The size of the samples that it keeps."""
        return self._sample_bytes

    def release(self) -> None:
        """Free the prefetched window and the cached cells."""
        self.prefetched = None
        self._cells.clear()

    def _read_cell(self, cell: Window) -> Array:
        if cell not in self._cells:
            self._cells[cell] = compute_in_task(self._values[:, *cell.slices], self._needs_cluster)
            while len(self._cells) > 1 and sum(item.nbytes for item in self._cells.values()) > self._cache_bytes:
                self._cells.popitem(last=False)
        self._cells.move_to_end(cell)
        return self._cells[cell]


class PlannedScene:
    """The result of a planning task, which the scene's chunks share.

    A plan holds loaded networks, so it is not serialized. Another process rebuilds it once, from the same samples.
    """

    def __init__(self, spec: SceneSpec, rasters: Sequence[Array | DaskSource]) -> None:
        """Hold a scene of `spec`. `rasters` are the sources that `Scene` takes."""
        self._spec, self._rasters, self._lock = spec, rasters, threading.Lock()
        self._dask_sources = [raster for raster in rasters if isinstance(raster, DaskSource)]
        self._scene: Scene | None = None
        self._plans: dict[int, ScenePlan] = {}

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self._spec, self._rasters)

    def __sizeof__(self) -> int:
        return sum(raster.nbytes for raster in self._rasters)

    def get_plan(self, date_index: int) -> "ScenePlan":
        """Return the plan that shows the date at `date_index`, which the first call builds."""
        with self._lock:
            if self._scene is None:
                sources = [r if isinstance(r, DaskSource) else wrap_array(r) for r in self._rasters]
                self._scene = Scene(self._spec, sources)
            if date_index not in self._plans:
                self._plans[date_index] = self._scene.build_plan(date_index)
                self._release_sources()
            return self._plans[date_index]

    def read_tiles(self, plan: "ScenePlan", window: Window, prefetched: Sequence[tuple[Window, Array]]) -> list["Tile"]:
        """Return the tiles of `plan` in `window`. For a large scene, `prefetched` has a window of each raster."""
        with self._lock:
            for source, item in zip(self._dask_sources, prefetched, strict=True):
                source.prefetched = item
            try:
                return list(map(plan.read_tile, list_tile_windows(plan, window)))
            finally:
                self._release_sources()

    def _release_sources(self) -> None:
        for source in self._dask_sources:
            source.release()


def choose_chunk_size(jobs: Sequence[CubeJob]) -> int:
    """Return the size of an output chunk, in pixels: a multiple of the tile size of each of `jobs`."""
    tile_size = math.lcm(*(job.tile_size for job in jobs))
    pixel_bytes = max(
        max(job.grid.full_metadata.bytes_per_pixel, _count_scene_bytes(job) // job.grid.full_metadata.window.area)
        for job in jobs
    )
    return tile_size * max(1, min(MAX_CHUNK_SIZE, math.isqrt(MAX_CHUNK_BYTES // pixel_bytes)) // tile_size)


def build_lazy_array(job: CubeJob, chunk_size: int) -> Any:
    """Return the result of `job` as a Dask array. A chunk has all bands of one scene, and a size of `chunk_size`."""
    name, output, outer_shape = f"upscale-{uuid.uuid4().hex}", job.grid.full_metadata, job.output_shape[:-3]
    arrays = [dask.array.asanyarray(cube.values) for cube in job.cubes]
    is_small = _count_scene_bytes(job) <= MAX_SMALL_SCENE_BYTES
    prefetch_windows = {
        chunk: [_get_prefetch_window(job, cube, chunk) for cube in job.cubes]
        for chunk in output.window.subdivide(chunk_size)
    }
    tasks: dict[Any, Task] = {}
    for inputs, outputs in job.list_scenes():
        plan_key, first_date = f"plan-scene-{uuid.uuid4().hex}", next(iter(outputs.values()))
        rasters: list[tuple[int, Any]] = []
        if is_small:
            requests = [WindowRequest(arrays[i], index, job.cubes[i].metadata.window) for i, index in inputs]
            tasks[plan_key] = create_window_task(plan_key, partial(_plan_small_scene, job.spec, first_date), requests)
        else:
            culled = [cull_graph(arrays[position][index]) for position, index in inputs]
            tasks[plan_key] = Task(plan_key, partial(_plan_large_scene, job.spec, first_date, culled))
            for (position, _), raster in zip(inputs, culled, strict=True):
                # Otherwise idle workers would fill their memory with input chunks while the scene is being planned.
                rasters.append((position, raster if needs_cluster(raster) else defer_until(raster, plan_key)))
                tasks |= rasters[-1][1].__dask_graph__()
        for (chunk, windows), (index, date_index) in product(prefetch_windows.items(), outputs.items()):
            key = (name, *index, 0, chunk.top // chunk_size, chunk.left // chunk_size)
            requests = [WindowRequest(raster, (), windows[position]) for position, raster in rasters]
            compute_chunk = partial(_compute_chunk, chunk, date_index, len(index))
            tasks[key] = create_window_task(key, compute_chunk, requests, TaskRef(plan_key))
    graph = HighLevelGraph.from_collections(name, tasks, arrays if is_small else ())
    chunks = dask.array.core.normalize_chunks((*[1] * len(outer_shape), -1, chunk_size, chunk_size), job.output_shape)
    return dask.array.Array(graph, name, chunks, output.dtype)


def _count_scene_bytes(job: CubeJob) -> int:
    date_count = job.cubes[0].outer_shape[-1] if job.spec.options.multi_date else 1
    return date_count * sum(header.window.area * header.bytes_per_pixel for header in job.spec.headers)


def _get_prefetch_window(job: CubeJob, cube: Cube, chunk: Window) -> Window:
    """Return the window of `cube` that the output window `chunk` probably needs."""
    padded = job.grid.scale_factor.to_input_window(chunk).pad(PREFETCH_MARGIN)
    axes = zip(GridMapping.from_grids(cube.metadata, job.scene_grid), padded.ranges, strict=True)
    (top, bottom), (left, right) = (sorted(axis.get_nearest_indexes(np.array(ends)).tolist()) for axis, ends in axes)
    return Window(top, left, bottom + 1, right + 1)


def _plan_small_scene(spec: SceneSpec, date_index: int, prefetched: Sequence[tuple[Window, Array]]) -> PlannedScene:
    return _plan_scene(PlannedScene(spec, [pixels for _, pixels in prefetched]), date_index)


def _plan_large_scene(spec: SceneSpec, date_index: int, rasters: Sequence[Any]) -> PlannedScene:
    sources = [DaskSource(raster, MAX_CACHE_BYTES // len(rasters)) for raster in rasters]
    return _plan_scene(PlannedScene(spec, sources), date_index)


def _plan_scene(scene: PlannedScene, date_index: int) -> PlannedScene:
    """Build one plan. Those for other dates of a series are built on demand, mostly from the same samples."""
    with limit_threads(1):
        scene.get_plan(date_index)
    return scene


def _compute_chunk(
    window: Window, date_index: int, outer_count: int, prefetched: Sequence[tuple[Window, Array]], scene: PlannedScene
) -> Array:
    # Dask runs one task per core.
    with limit_threads(1):
        plan = scene.get_plan(date_index)
        tiles = scene.read_tiles(plan, window, prefetched)
        result = np.empty((len(plan.output.bands), window.height, window.width), plan.output.dtype)
        compute_tiles(((result, tile) for tile in tiles), len(tiles), window)
    return result[(np.newaxis,) * outer_count]


def _floor_power_of_two(value: float) -> int:
    return 1 << int(math.log2(value))
