"""Executes plans, for files and arrays alike: one thread reads tiles, several compute, and the caller's consumes."""

from collections import defaultdict
from collections.abc import Generator, Iterable, Sequence
from contextlib import AbstractContextManager, ExitStack, closing
from dataclasses import replace
from functools import cached_property
from itertools import islice
from typing import Self

import numpy as np
import torch

from srcli.concurrency import map_in_order, prefetch_batches
from srcli.errors import FatalError, Parameter
from srcli.inference.dates import MAX_TILE_DATES
from srcli.inference.plan import ScenePlan, Tile, TileData, TileResult
from srcli.inference.predictor import Predictor
from srcli.models.registry import Model
from srcli.raster.data import RasterData
from srcli.raster.metadata import RasterMetadata
from srcli.runtime.allocator import release_freed_memory
from srcli.runtime.memory import get_available_memory
from srcli.runtime.threads import MAX_CPU_WORKERS, reserve_workers

GPU_BYTES_PER_TILE = 384 << 20
"""Allows for several batches in flight."""
MAX_BATCH_SIZE, MAX_BATCH_BYTES = 32, 512 << 20
RESULT_BYTES_PER_CPU_WORKER, RESULT_BYTES_ON_GPU = 48 << 20, 2 << 30
"""The host memory for the results of the batches in flight."""
LARGE_TILE_BYTES = 1 << 20
LARGE_NETWORK_PARAMETERS = 1_000_000
SMALL_NETWORK_BYTES, LARGE_NETWORK_BYTES, EXTERNAL_NETWORK_BYTES = 100 << 20, 200 << 20, 1 << 30
"""The memory for one tile in a network on a CPU. An external network may be a transformer or an ONNX graph."""
FUSION_BYTES, FUSION_BYTES_PER_DATE = 250 << 20, 55 << 20
"""What a multi-date model's front end adds to that. One worker measured 380, 780 and 1,040 MB for 1, 6 and 12 dates."""
TILE_COPY_COUNT = 8
"""A worker's other memory, in tile results: the floating-point result, its input, and results that await writing."""
USABLE_MEMORY_FRACTION = 0.5
"""Of the available memory, the part that workers may take."""


class TileExecutor:
    """Batches tiles and schedules them on a device."""

    def __init__(self, device: torch.device, models: Sequence[Model], tile_bytes: int = 1, date_count: int = 0) -> None:
        """Choose the batch size.

        Args:
            device: The device of the models.
            models: The models that each tile passes through.
            tile_bytes: The size of a full tile's result.
            date_count: The number of dates that a tile fuses; 0 without a multi-date model.
        """
        self._device, self.batch_size = device, 1
        self._tile_bytes = tile_bytes
        self._worker_bytes = max(map(_estimate_network_bytes, models), default=0) + TILE_COPY_COUNT * tile_bytes
        self._worker_bytes += date_count and FUSION_BYTES + date_count * FUSION_BYTES_PER_DATE
        # The dates of one tile are a batch already, and many tiles of them would not fit in the host's memory.
        if device.type == "cuda" and date_count <= 1:
            self.batch_size = max(1, min(MAX_BATCH_SIZE, torch.cuda.mem_get_info(device)[0] // GPU_BYTES_PER_TILE))

    @classmethod
    def from_plan(cls, plan: ScenePlan) -> Self:
        """Return an executor sized for the tiles of `plan`."""
        tile_bytes = plan.count_result_bytes(plan.build_tile_grid().get_window(0))
        return cls(plan.device, plan.chain, tile_bytes, plan.fusion.date_count if plan.fusion else 0)

    @cached_property
    def max_cpu_workers(self) -> int:
        """The number of workers that the available memory allows, whatever the number of cores."""
        return max(1, min(MAX_CPU_WORKERS, int(USABLE_MEMORY_FRACTION * get_available_memory() / self._worker_bytes)))

    def allocate_workers(self, item_count: float) -> AbstractContextManager[int]:
        """Return a context that divides torch's threads among workers for `item_count` items, yielding their count."""
        return reserve_workers(self._device, item_count, self.max_cpu_workers if item_count > 1 else 1)

    def map_tiles[Item](
        self, work: Iterable[tuple[Item, Tile | None]], tile_count: float
    ) -> Generator[tuple[Item, RasterData | None]]:
        """Compute tiles concurrently, and yield the results in order.

        Args:
            work: Pairs of any item and its tile, which may be None. It is iterated on a background thread.
            tile_count: The number of tiles in `work`, or infinity if unknown.

        Yields:
            Each item with its tile's result.

        Raises:
            FatalError: One tile exceeds the device's memory, or a model's output is not finite.
        """

        def compute_batch(batch: list[tuple[Item, Tile | None]]) -> list[tuple[Item, RasterData | None]]:
            results = iter(self.upscale_tiles([tile for _, tile in batch if tile]))
            return [(item, tile and next(results)) for item, tile in batch]

        def get_budget_fraction(batch: list[tuple[Item, Tile | None]]) -> float:
            cpu_budget = worker_count * max(RESULT_BYTES_PER_CPU_WORKER, 1.5 * self._tile_bytes)
            budget = RESULT_BYTES_ON_GPU if self._device.type == "cuda" else cpu_budget
            return sum(tile.result_bytes for _, tile in batch if tile) / budget

        def read_batch() -> list[tuple[Item, Tile | None]]:
            batch, byte_count = [], 0
            for item, tile in islice(remaining, self.batch_size):
                batch.append((item, tile))
                byte_count += tile.result_bytes if tile else 0
                if byte_count >= MAX_BATCH_BYTES:
                    break
            return batch

        remaining = iter(work)
        batches = iter(read_batch, [])
        with ExitStack() as stack:
            worker_count = stack.enter_context(self.allocate_workers(tile_count))
            results: Iterable[list[tuple[Item, RasterData | None]]] = map(compute_batch, batches)
            if tile_count > self.batch_size:
                prefetched = stack.enter_context(closing(prefetch_batches(batches)))
                mapped = map_in_order(compute_batch, prefetched, worker_count, get_budget_fraction)
                results = stack.enter_context(closing(mapped))
            for batch in results:
                # Popping drops the reference, so that a result is freed before the next one is computed.
                while batch:
                    yield batch.pop(0)

    def upscale_scene(self, plan: ScenePlan) -> RasterData:
        """Return the whole output of `plan` in memory."""
        grid, output = plan.build_tile_grid(), plan.output
        shape = len(output.bands), output.height, output.width
        values, valid_mask = np.empty(shape, output.dtype), None
        work = ((window, plan.read_tile(window)) for window in map(grid.get_window, range(len(grid))))
        with closing(self.map_tiles(work, len(grid))) as results:
            for window, result in results:
                assert result
                values[:, *window.slices] = result.data
                if result.valid_mask is not None:
                    valid_mask = np.ones(shape, bool) if valid_mask is None else valid_mask
                    valid_mask[:, *window.slices] = result.valid_mask
        return RasterData(values, valid_mask)

    @torch.inference_mode()
    def upscale_tiles(self, tiles: Sequence[Tile]) -> list[RasterData]:
        """Return the results of `tiles`. Compatible tiles are batched; constant or empty ones are copied."""
        if self._device.type == "cpu" and any(tile.input_bytes > LARGE_TILE_BYTES for tile in tiles):
            release_freed_memory()
        batches: dict[tuple[frozenset[int], object], dict[int, TileData]] = defaultdict(dict)
        for index, tile in enumerate(tiles):
            if preprocessed := tile.plan.preprocess_tile(tile):
                raster, constant_bands = preprocessed
                is_masked = isinstance(raster, RasterData) and raster.valid_mask is not None
                key = tile.plan.pipeline, tile.batch_key, tile.plan.source.dtype, type(raster), is_masked
                batches[constant_bands, key][index] = raster
        results: dict[int, TileResult] = {}
        for (constant_bands, _), inputs in batches.items():
            outputs = self._compute_batch([tiles[index] for index in inputs], list(inputs.values()), constant_bands)
            results.update(zip(inputs, outputs, strict=True))
        return [tile.plan.postprocess_tile(tile, results.get(index)) for index, tile in enumerate(tiles)]

    def _compute_batch(
        self, tiles: Sequence[Tile], inputs: Sequence[TileData], constant_bands: frozenset[int]
    ) -> list[TileResult]:
        """If the GPU runs out of memory, halve `batch_size` permanently and retry."""
        try:
            windows, dates = [tile.stage_windows for tile in tiles], [tile.dates for tile in tiles if tile.dates]
            return tiles[0].plan.pipeline(inputs, windows, constant_bands, dates)
        except torch.OutOfMemoryError as error:
            if len(tiles) == 1:
                problem = f"{self._device} is out of memory"
                raise FatalError(f"{problem}; free some, or use ", Parameter("device", "cpu")) from error
        middle = len(tiles) // 2
        self.batch_size = min(self.batch_size, middle)
        halves = slice(middle), slice(middle, None)
        return [result for half in halves for result in self._compute_batch(tiles[half], inputs[half], constant_bands)]


def upscale_image(
    predictor: Predictor, raster: RasterData, metadata: RasterMetadata, is_constrained: bool = True
) -> RasterData:
    """Return an in-memory image upscaled by one model, with the same pixels as a file would get.

    Args:
        predictor: The model, whose scale is the output's.
        raster: The image, with all bands on one grid.
        metadata: Its bands, dtype and nodata. The size is taken from `raster`.
        is_constrained: Whether to apply the local bounds and the correction of local means.
    """
    metadata = replace(metadata, height=raster.window.height, width=raster.window.width)
    plan = ScenePlan.from_predictor(predictor, metadata, raster.crop, is_constrained)
    return TileExecutor.from_plan(plan).upscale_scene(plan)


def allocate_workers(predictors: Sequence[Predictor], item_count: float) -> AbstractContextManager[int]:
    """Return `TileExecutor.allocate_workers(item_count)` for images that pass through all of `predictors`."""
    models = [predictor.model for predictor in predictors]
    date_count = MAX_TILE_DATES * any(model.takes_dates for model in models)
    executor = TileExecutor(predictors[0].device, models, date_count=date_count)
    return executor.allocate_workers(item_count)


def _estimate_network_bytes(model: Model) -> int:
    if model.is_bicubic:
        return 0
    if model.file_format != "srcli":
        return EXTERNAL_NETWORK_BYTES
    return LARGE_NETWORK_BYTES if model.card.parameters > LARGE_NETWORK_PARAMETERS else SMALL_NETWORK_BYTES
