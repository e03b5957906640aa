"""Dask graph operations that do not depend on upscaling."""

import uuid
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import accumulate, product
from typing import Any, NamedTuple

import dask
import dask.array
import numpy as np
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import DataNode, Task, TaskRef

from srcli.raster.data import Array
from srcli.raster.windows import Window


class WindowRequest(NamedTuple):
    """All bands of `window`, in the raster at the outer `index` of the Dask array `values`."""

    values: Any
    outer_index: tuple[int, ...]
    window: Window


class BlockLayout(NamedTuple):
    """How to assemble a requested window from blocks.

    Attributes:
        window: The window.
        band_count: The number of bands.
        pieces: For each block, the index of the part that is needed, and the index in the window that receives it.
    """

    window: Window
    band_count: int
    pieces: list[tuple[tuple[int | slice, ...], tuple[slice, ...]]]

    def assemble(self, blocks: Iterator[Array]) -> Array:
        """Return the window's pixels, taking one of `blocks` for each of `pieces`."""
        parts = [(target, next(blocks)[source]) for source, target in self.pieces]
        return merge_parts((self.band_count, self.window.height, self.window.width), parts)


def create_window_task(
    key: Any, function: Callable[..., object], requests: Sequence[WindowRequest], *arguments: TaskRef
) -> Task:
    """Return a task that depends directly on the blocks of some windows, so that the graph needs no slicing tasks.

    Args:
        key: The task's key.
        function: Called with a list of each requested window and its pixels, and then with `arguments`.
        requests: The windows.
        arguments: Other tasks' results.
    """
    layouts, blocks = [], []
    for values, index, window in requests:
        band_count = values.shape[-3]
        ranges = (*((position, position + 1) for position in index), (0, band_count), *window.ranges)
        layouts.append(BlockLayout(window, band_count, []))
        for overlaps in product(*map(_find_overlaps, values.chunks, ranges)):
            block_index, source, target = zip(*overlaps, strict=True)
            blocks.append(TaskRef((values.name, *block_index)))
            layouts[-1].pieces.append(((*(item.start for item in source[:-3]), *source[-3:]), target[-3:]))
    return Task(key, partial(_run_window_task, function, layouts, len(arguments)), *arguments, *blocks)


def merge_parts(shape: tuple[int, ...], parts: Sequence[tuple[tuple[slice, ...], Array]]) -> Array:
    """Return an array of `shape`, masked if a part is. `parts` has each part after the index that receives it."""
    is_masked = any(np.ma.isMaskedArray(part) for _, part in parts)
    merged = np.ma.masked_all(shape, parts[0][1].dtype) if is_masked else np.empty(shape, parts[0][1].dtype)
    for target, part in parts:
        merged[target] = part
    return merged


def cull_graph(values: Any) -> Any:
    """Return the Dask array `values` with only the tasks that it needs, each as a `GraphNode`."""
    with dask.config.set({"optimization.fuse.active": True}):
        tasks = values.__dask_optimize__(values.__dask_graph__(), values.__dask_keys__())
    return _replace_graph(values, values.name, tasks)


def defer_until(values: Any, key: str) -> Any:
    """Return a copy of the result of `cull_graph`, `values`, whose tasks start only after the task `key`.

    This is `dask.graph_manipulation.bind`, which leaves dangling dependencies in the graph of a sliced array.
    """
    tasks, suffix = dict(values.__dask_graph__()), uuid.uuid4().hex
    new_keys = {old: (f"{old[0]}-{suffix}", *old[1:]) if isinstance(old, tuple) else f"{old}-{suffix}" for old in tasks}
    copies = {}
    for old, task in tasks.items():
        new, copy = new_keys[old], task.substitute(new_keys, key=new_keys[old])
        is_first = not isinstance(task, DataNode) and all(isinstance(tasks[k], DataNode) for k in task.dependencies)
        copies[new] = Task(new, _select_first, copy, TaskRef(key)) if is_first else copy
    return _replace_graph(values, f"{values.name}-{suffix}", copies)


def needs_cluster(values: Any) -> bool:
    """Return whether `values`, from `cull_graph`, has data that was persisted on a cluster, or a P2P rechunk."""
    tasks = dict(values.__dask_graph__())
    return any(
        isinstance(task, TaskRef) or str(key).startswith("shuffle-barrier") or not task.dependencies <= tasks.keys()
        for key, task in tasks.items()
    )


def compute_in_task(values: Any, on_cluster: bool) -> Array:
    """Return the Dask array `values`, computed from inside a task: on this thread, or `on_cluster`."""
    if not on_cluster:
        return values.compute(scheduler="synchronous")
    from distributed import worker_client

    with worker_client() as client:
        return client.compute(values).result()


def _replace_graph(values: Any, name: str, tasks: dict[Any, Any]) -> Any:
    return dask.array.Array(HighLevelGraph.from_collections(name, tasks), name, values.chunks, meta=values)


def _select_first(value: object, _: object) -> object:
    return value


def _find_overlaps(block_sizes: Sequence[int], limits: tuple[int, int]) -> list[tuple[int, slice, slice]]:
    """Return each block's index along one axis, and its overlap with `limits` relative to itself and to `limits`."""
    overlaps, (start, stop) = [], limits
    for index, (edge, size) in enumerate(zip(accumulate(block_sizes, initial=0), block_sizes, strict=False)):
        if (low := max(start, edge)) < (high := min(stop, edge + size)):
            overlaps.append((index, slice(low - edge, high - edge), slice(low - start, high - start)))
    return overlaps


def _run_window_task(
    function: Callable[..., object], layouts: Sequence[BlockLayout], argument_count: int, *inputs: Any
) -> object:
    blocks = iter(inputs[argument_count:])
    return function([(layout.window, layout.assemble(blocks)) for layout in layouts], *inputs[:argument_count])
