"""Stages that combine other stages, in series or side by side."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from itertools import accumulate
from typing import override

import torch
from torch import Tensor

from srcli.inference.stages import MIN_NETWORK_INPUT_SIZE, BatchContext, Stage, StageWindows
from srcli.inference.tiling import ScaleFactor
from srcli.raster.windows import Window


@dataclass(frozen=True)
class StageChain(Stage):
    """Applies `stages` in order, to one tile at a time."""

    stages: tuple[Stage, ...]

    @property
    def scale_factor(self) -> ScaleFactor:
        """The product of the stages' factors."""
        return ScaleFactor(*(Fraction(math.prod(s.scale_factor[axis] for s in self.stages)) for axis in range(2)))

    @property
    def halo(self) -> int:
        """The context that an interior tile needs, in input pixels."""
        tile = Window(0, 0, 4 * MIN_NETWORK_INPUT_SIZE, 4 * MIN_NETWORK_INPUT_SIZE)
        return -self.get_input_window(self.scale_factor.to_output_window(tile), tile.pad(tile.height)).top

    def get_input_window(self, target: Window, extent: Window) -> Window:
        """Return the input for `target` with the halos of all stages, within `extent`."""
        return compute_stage_windows(self.stages, target, extent)[0].source

    def get_batch_key(self, windows: StageWindows) -> object:
        """Return the target size in `windows`. Tiles are computed separately, so their phases may differ."""
        return windows.target.height, windows.target.width

    @override
    def __call__(self, values: Tensor, windows: Sequence[StageWindows], context: BatchContext) -> Tensor:
        results = []
        for index, (tile, (source, target)) in enumerate(zip(values.split(1), windows, strict=True)):
            stage_windows = compute_stage_windows(self.stages, target, source)
            result = tile[..., *stage_windows[0].source.relative_to(source).slices]
            tile_context = context._replace(dates=context.dates[index : index + 1])
            for stage, pair in zip(self.stages, stage_windows, strict=True):
                result = stage(result, [pair], tile_context)
            results.append(result)
        return torch.cat(results)


@dataclass(frozen=True)
class ParallelStage(Stage):
    """Applies each of `chains`, which have one scale factor, to the next `band_counts` bands."""

    chains: tuple[StageChain, ...]
    band_counts: tuple[int, ...]

    @property
    def scale_factor(self) -> ScaleFactor:
        """The factor of the chains."""
        return self.chains[0].scale_factor

    def get_input_window(self, target: Window, extent: Window) -> Window:
        """Return the bounding window of the chains' inputs for `target`, within `extent`."""
        tops, lefts, bottoms, rights = zip(*(c.get_input_window(target, extent) for c in self.chains), strict=True)
        return Window(min(tops), min(lefts), max(bottoms), max(rights))

    def get_batch_key(self, windows: StageWindows) -> object:
        """Return what the chains require of `windows`."""
        return self.chains[0].get_batch_key(windows)

    @override
    def __call__(self, values: Tensor, windows: Sequence[StageWindows], context: BatchContext) -> Tensor:
        results, start = [], 0
        for chain, bands in zip(self.chains, values.split(self.band_counts, 1), strict=True):
            constant_bands = frozenset(i for i in range(bands.shape[1]) if start + i in context.constant_bands)
            results.append(chain(bands, windows, BatchContext(constant_bands, dates=context.dates)))
            start += bands.shape[1]
        return torch.cat(results, 1)


def compute_stage_windows(stages: Sequence[Stage], target: Window, extent: Window) -> tuple[StageWindows, ...]:
    """Return the windows of consecutive stages, by propagating their halos backward.

    Args:
        stages: The stages, in order.
        target: The last stage's output window.
        extent: The first stage's whole input.
    """
    extents = accumulate(stages[:-1], lambda window, stage: stage.scale_factor.to_output_window(window), initial=extent)
    windows: list[StageWindows] = []
    for stage, stage_extent in reversed(list(zip(stages, extents, strict=True))):
        windows.insert(0, StageWindows(stage.get_input_window(target, stage_extent), target))
        target = windows[0].source
    return tuple(windows)
