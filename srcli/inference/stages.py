"""The stages that take a batch of tiles from the input grid to the output grid.

Tensors are (tiles, bands, height, width), in the raster's units. The tiles of a batch differ only in position.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, override

import torch
from torch import Tensor

from srcli.inference.band_groups import MAX_CHUNK_BANDS, BandGroup, BandGrouping, RegressedBands
from srcli.inference.constraints import apply_consistency_constraints
from srcli.inference.dates import TileDates
from srcli.inference.normalization import NORMALIZATION_HALO, NormalizedBands
from srcli.inference.tiling import ScaleFactor
from srcli.models.registry import Model
from srcli.raster.windows import Window
from srcli.resampling import ValueRange, compute_local_bounds, resample_rows, upsample_extrapolated

MIN_HALO = 8
"""The halo that nodata filling and the correction of local means need, for any network."""
MIN_NETWORK_INPUT_SIZE = 96
"""A narrow tile at the raster's edge is extended inward to this size, so that its pooling matches its neighbor's."""


class StageWindows(NamedTuple):
    """A tile's window on a stage's input grid and on its output grid."""

    source: Window
    target: Window


class BatchContext(NamedTuple):
    """What the stages know about a batch apart from its values."""

    constant_bands: frozenset[int] = frozenset()
    """The bands that are constant or entirely invalid, which skip the network."""
    valid_mask: Tensor | None = None
    """The input's valid-data mask. Set only for sharpening, and only if some pixels are invalid."""
    native_planes: Mapping[int, Tensor] | None = None
    """Each input band (tiles, height, width) on its native grid, by index. If set, sharpening reads only these."""
    dates: Sequence[TileDates] = ()
    """Each tile's dates, if a stage fuses them."""


class BandChunk(NamedTuple):
    """Some of a stage's output bands."""

    bands: Sequence[int]
    values: Tensor


class Stage(ABC):
    """One step of a tile's computation. Stages compare by value, so that tiles of different scenes can be batched."""

    @property
    def scale_factor(self) -> ScaleFactor:
        """The ratio of the stage's output grid to its input grid."""
        return ScaleFactor.from_scalar(1)

    def get_input_window(self, target: Window, extent: Window) -> Window:
        """Return the part of `extent`, the whole input, that is needed to compute the output window `target`."""
        return self.scale_factor.to_input_window(target).pad(MIN_HALO).intersection(extent)

    def get_batch_key(self, windows: StageWindows) -> object:
        """Return what a tile at `windows` must share with the others in its batch, apart from its input size."""
        return windows.target.relative_to(self.scale_factor.to_output_window(windows.source))

    @abstractmethod
    def __call__(self, values: Tensor, windows: Sequence[StageWindows], context: BatchContext) -> Tensor:
        """Return the target window of each tile.

        Args:
            values: The source window of each tile.
            windows: One entry for each tile.
            context: The batch's constant bands, mask and native planes.
        """

    def iter_chunks(
        self, values: Tensor, windows: Sequence[StageWindows], context: BatchContext
    ) -> Iterator[BandChunk]:
        """Yield the result of `self(values, windows, context)` in chunks of bands, to limit peak memory."""
        result = self(values, windows, context)
        yield BandChunk(range(result.shape[1]), result)


@dataclass(frozen=True)
class CropStage(Stage):
    """Removes the halo. It is the only stage if the output is on the input's grid."""

    @override
    def __call__(self, values: Tensor, windows: Sequence[StageWindows], context: BatchContext) -> Tensor:
        return values[..., *windows[0].target.relative_to(windows[0].source).slices]


@dataclass(frozen=True)
class NetworkStage(Stage):
    """One pass of a single-image model over all bands."""

    network: Callable[[Tensor], Tensor]
    model: Model
    grouping: BandGrouping
    value_ranges: tuple[ValueRange, ...]
    is_constrained: bool = True

    @property
    def scale_factor(self) -> ScaleFactor:
        """The model's scale."""
        return ScaleFactor.from_scalar(self.model.scale)

    def get_input_window(self, target: Window, extent: Window) -> Window:
        """Return the input for `target` with the halos of the model and of normalization, within `extent`."""
        halo = 0 if self.grouping.is_all_rgb else NORMALIZATION_HALO
        return self._get_network_window(target, extent).pad(halo).intersection(extent)

    @override
    def __call__(self, values: Tensor, windows: Sequence[StageWindows], context: BatchContext) -> Tensor:
        return concatenate_chunks(self.iter_chunks(values, windows, context), values.shape[1], values.dtype)

    def iter_chunks(
        self, values: Tensor, windows: Sequence[StageWindows], context: BatchContext
    ) -> Iterator[BandChunk]:
        """Yield the result of `self(values, windows, context)`: network bands first, then constant and regressed."""
        (source, target), scale = windows[0], self.model.scale
        network_window = self._get_network_window(target, source)
        input_crop, output_crop = network_window.relative_to(source), target.relative_to(network_window.scale(scale))
        details: dict[int, Tensor] = {}

        def build_chunk(upscaled: Tensor, lr: Tensor, groups: Sequence[BandGroup | RegressedBands]) -> BandChunk:
            bands = _list_bands(groups)
            if self.is_constrained:
                ranges, sizes = [self.value_ranges[band] for band in bands], [len(group.bands) for group in groups]
                upscaled = apply_consistency_constraints(upscaled, lr, scale, ranges, sizes)
            return BandChunk(bands, upscaled[..., *output_crop.slices])

        varying = [group for group in self.grouping.groups if not context.constant_bands.issuperset(group.bands)]
        for batch in _batch_groups(varying):
            lr = select_bands(values, _list_bands(batch))
            yield build_chunk(
                self._upscale_groups(batch, lr, input_crop, details, context), lr[..., *input_crop.slices], batch
            )
        groups: list[BandGroup | RegressedBands] = [*self.grouping.groups, *self.grouping.regressed]
        for group in groups:
            if context.constant_bands.issuperset(group.bands):
                constants = select_bands(values[..., :1, :1], group.bands)
                yield BandChunk(group.bands, constants.repeat(1, 1, target.height, target.width))
            elif isinstance(group, RegressedBands):
                lr = select_bands(values[..., *input_crop.slices], group.bands)
                yield build_chunk(self._regress_bands(group, lr, details), lr, [group])

    def _get_network_window(self, target: Window, extent: Window) -> Window:
        """Return the window of the network's own input, which excludes the halo of normalization."""
        window = self.scale_factor.to_input_window(target).pad(max(self.model.halo, MIN_HALO)).intersection(extent)
        top = min(window.top, window.bottom - MIN_NETWORK_INPUT_SIZE)
        left = min(window.left, window.right - MIN_NETWORK_INPUT_SIZE)
        return window._replace(top=top, left=left).intersection(extent)

    def _upscale_groups(
        self,
        groups: Sequence[BandGroup],
        values: Tensor,
        window: Window,
        details: dict[int, Tensor],
        context: BatchContext,
    ) -> Tensor:
        """Upscale `window` of `values`. The detail added to each band is stored in `details` for regressed bands."""
        lr, scale = values[..., *window.slices], self.model.scale
        if groups[0].is_rgb:
            return self._run_network((lr / 255).float()).to(values).mul_(255)
        detail = self._compute_detail(groups, values, window, context)
        predictor_bands = {band for regressed in self.grouping.regressed for band in regressed.predictor_bands}
        planes = zip(_list_bands(groups), detail.unbind(1), strict=True)
        details.update((band, plane) for band, plane in planes if band in predictor_bands)
        return detail + upsample_extrapolated(lr, scale)

    def _compute_detail(
        self, groups: Sequence[BandGroup], values: Tensor, window: Window, context: BatchContext
    ) -> Tensor:
        """Return what the network adds to the bicubic upsampling of `window` of `values`, the bands of `groups`."""
        normalized = NormalizedBands.from_values(values, window)
        inputs = normalized.images.split([len(group.bands) for group in groups], 1)
        outputs = [self._run_network(images.contiguous()) for images in inputs]
        predictions = torch.cat(outputs, 1) if len(outputs) > 1 else outputs[0]
        return normalized.denormalize_detail(predictions, self.model.scale)

    def _regress_bands(self, group: RegressedBands, values: Tensor, details: dict[int, Tensor]) -> Tensor:
        upscaled = upsample_extrapolated(values, self.model.scale).contiguous()
        for plane, weights in zip(upscaled.unbind(1), group.weights, strict=True):
            for predictor_band, weight in zip(group.predictor_bands, weights, strict=True):
                if weight and predictor_band in details:
                    plane.add_(details[predictor_band], alpha=weight)
        return upscaled

    def _run_network(self, images: Tensor) -> Tensor:
        """An RGB network gets one band as gray, and two bands as red and blue with their mean as green."""
        band_count = images.shape[1]
        if band_count == self.model.band_count:
            return self.network(images)
        first, last = images[:, :1], images[:, -1:]
        red, green, blue = self.network(torch.cat([first, (first + last) / 2, last], 1)).split(1, 1)
        return torch.cat([red, blue], 1) if band_count == 2 else (red + green + blue) / 3


@dataclass(frozen=True)
class ResamplingStage(Stage):
    """MATLAB's antialiased bicubic resampling, by any factor."""

    factor: ScaleFactor
    value_ranges: tuple[ValueRange, ...]
    is_constrained: bool = True

    @property
    def scale_factor(self) -> ScaleFactor:
        """The resampling factor."""
        return self.factor

    def get_batch_key(self, windows: StageWindows) -> object:
        """Return the target size in `windows`. Tiles are resampled separately, so their phases may differ."""
        return windows.target.height, windows.target.width

    @override
    def __call__(self, values: Tensor, windows: Sequence[StageWindows], context: BatchContext) -> Tensor:
        return torch.cat([self._resample_tile(*tile) for tile in zip(values.split(1), windows, strict=True)])

    def _resample_tile(self, values: Tensor, windows: StageWindows) -> Tensor:
        floor, ceiling = compute_local_bounds(values, self.value_ranges)
        axes = zip((2, 3), map(float, self.factor), windows.target.ranges, windows.source.ranges, strict=True)
        # The horizontal pass needs a transpose, so it runs first, while there are fewer rows.
        for dim, factor, target, (start, end) in reversed(list(axes)):
            centers = (torch.arange(*target, dtype=torch.float64, device=values.device) + 0.5) / factor - start
            values = resample_rows(values.movedim(dim, 2).contiguous(), centers, factor).movedim(2, dim)
            nearest = centers.long().clamp_(max=end - start - 1)
            floor, ceiling = floor.index_select(dim, nearest), ceiling.index_select(dim, nearest)
        return values.clamp_(floor, ceiling) if self.is_constrained else values


def _batch_groups(groups: Sequence[BandGroup]) -> list[list[BandGroup]]:
    """Combine small `groups` for pre- and postprocessing, whose kernel launches would otherwise leave a GPU idle."""
    batches: list[list[BandGroup]] = []
    for group in groups:
        merged = [*batches[-1], group] if batches else []
        if merged and len(_list_bands(merged)) <= MAX_CHUNK_BANDS and not any(member.is_rgb for member in merged):
            batches[-1] = merged
        else:
            batches.append([group])
    return batches


def _list_bands(groups: Sequence[BandGroup | RegressedBands]) -> list[int]:
    return [band for group in groups for band in group.bands]


def concatenate_chunks(chunks: Iterable[BandChunk], band_count: int, dtype: torch.dtype) -> Tensor:
    """Return the `band_count` bands of `chunks` in index order, as one tensor of `dtype`."""
    result = None
    for bands, values in chunks:
        if list(bands) == list(range(band_count)):
            return values.to(dtype, memory_format=torch.contiguous_format)
        if result is None:
            result = values.new_empty(len(values), band_count, *values.shape[2:], dtype=dtype)
        for band, plane in zip(bands, values.unbind(1), strict=True):
            result[:, band] = plane
    assert result is not None
    return result


def select_bands(values: Tensor, bands: Sequence[int]) -> Tensor:
    """Return `values[:, bands]` without list indexing, which would copy `bands` to the device and synchronize."""
    return values if list(bands) == list(range(values.shape[1])) else torch.stack([values[:, b] for b in bands], 1)
