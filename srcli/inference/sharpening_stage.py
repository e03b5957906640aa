"""The stage that applies a `Sharpener` to a batch of tiles."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import override

import torch
from torch import Tensor

from srcli.inference.sharpening import Sharpener
from srcli.inference.stages import MIN_HALO, BatchContext, CropStage, Stage, StageWindows, select_bands
from srcli.raster.windows import Window
from srcli.runtime.devices import iter_fixed_batches


@dataclass(frozen=True)
class SharpeningStage(Stage):
    """Guided sharpening. It takes all of a scene's bands, and returns `output_bands`."""

    sharpener: Sharpener
    output_bands: tuple[int, ...]

    def get_input_window(self, target: Window, extent: Window) -> Window:
        """Return `target` with the sharpener's halo, within `extent`."""
        return target.pad(max(self.sharpener.halo, MIN_HALO)).intersection(extent)

    @override
    def __call__(self, values: Tensor, windows: Sequence[StageWindows], context: BatchContext) -> Tensor:
        by_alignment, tiles = defaultdict(list), dict[int, Tensor]()
        for index, (source, _) in enumerate(windows):
            by_alignment[self.sharpener.get_alignment(source)].append(index)
        for indexes in by_alignment.values():
            for batch in iter_fixed_batches(indexes, values.device):
                sharpened = self._sharpen_batch(values, batch, windows[batch[0]].source, context)
                tiles.update(zip(batch, sharpened.unbind(1), strict=True))
        result = torch.stack([tiles[index] for index in range(len(windows))])
        return select_bands(CropStage()(result, windows, context), self.output_bands)

    def _sharpen_batch(self, values: Tensor, batch: Sequence[int], window: Window, context: BatchContext) -> Tensor:
        """Return the tiles at the indexes `batch`, all aligned like `window`, as (bands, tiles, height, width)."""

        def select_tiles(tensor: Tensor) -> Tensor:
            return torch.stack([tensor[index] for index in batch], -3)

        if context.native_planes:
            planes = {band: select_tiles(plane) for band, plane in context.native_planes.items()}
            return self.sharpener.sharpen_native(planes, window)
        valid_mask = None if context.valid_mask is None else select_tiles(context.valid_mask)
        return self.sharpener.sharpen_window(select_tiles(values), valid_mask, window)
