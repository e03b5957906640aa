"""Builds the chain of stages that upscales a scene's bands, once they are on one grid."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from srcli.inference.band_groups import BandGroup, BandGrouping, group_bands
from srcli.inference.fusion import DateFusion, FusionStage, load_single_image_predictor
from srcli.inference.predictor import Predictor
from srcli.inference.regression_check import verify_regression
from srcli.inference.stages import NetworkStage, ResamplingStage, Stage
from srcli.inference.tiling import ScaleFactor, compute_chain_scale
from srcli.raster.data import Array
from srcli.raster.metadata import Band, RasterMetadata
from srcli.resampling import ValueRange

BandSampler = Callable[[list[int]], Iterable[tuple[Tensor, Array]]]
"""Returns sample windows of the bands with the given indexes, each with its valid-data mask."""


class Chain(NamedTuple):
    """Stages to apply in order, and the indexes of the input bands that they take and return."""

    bands: list[int]
    stages: tuple[Stage, ...]


@dataclass(frozen=True)
class ChainBuilder:
    """Builds the stages of one scene.

    Attributes:
        metadata: The input's metadata.
        sampler: Samples the input as the first network receives it.
        dtype: The output's data type.
        is_constrained: Whether to apply the local bounds and the correction of local means.
        fusion: Set if some bands go through a multi-date model first.
    """

    metadata: RasterMetadata
    sampler: BandSampler
    dtype: np.dtype[Any]
    is_constrained: bool = True
    fusion: DateFusion | None = None

    @property
    def candidate_bands(self) -> list[int]:
        """The bands that may pass through a chain, in the source's order."""
        return [index for index in self.metadata.source_indexes if not self.metadata.bands[index].is_categorical]

    def get_value_ranges(self, bands: list[int]) -> tuple[ValueRange, ...]:
        """Return the range of each of `bands` in the output's data type."""
        return tuple(_get_value_range(self.metadata.bands[band], self.dtype) for band in bands)

    def build_chain(
        self, predictors: Sequence[Predictor], factor: ScaleFactor, candidates: list[int] | None = None
    ) -> Chain:
        """Return the chain for the output bands and for those that share a network pass with them.

        Args:
            predictors: The networks to apply in order. Cubic resampling covers the remaining factor.
            factor: The ratio of the output grid to the input grid.
            candidates: The bands to consider; by default all `candidate_bands`.

        Raises:
            SrcliError: A model does not accept the scene's number of bands.
        """
        candidates = self.candidate_bands if candidates is None else candidates
        bands = sorted(filter(self._is_written, candidates))
        stages: list[Stage] = []
        if predictors:
            grouping = self._group_bands(candidates, predictors[0].model.band_count)
            bands = sorted(band for groups in (grouping.groups, grouping.regressed) for g in groups for band in g.bands)
            grouping = grouping.renumber({band: position for position, band in enumerate(bands)})
        value_ranges = self.get_value_ranges(bands)
        fused_bands = self.fusion.bands if self.fusion else []
        for predictor in predictors:
            # Fusion leaves to a single-image model the lower resolutions, the regression's check and later passes.
            if predictor.model.takes_dates and (stages or grouping.regressed or set(bands) - set(fused_bands)):
                predictor = load_single_image_predictor(predictor)
            stage = NetworkStage(predictor, predictor.model, grouping, value_ranges, self.is_constrained)
            if grouping.regressed:
                stage = replace(stage, grouping=verify_regression(stage, (values for values, _ in self.sampler(bands))))
            stages.append(self._add_fusion(stage, bands) if not stages else stage)
        remaining_factor = factor.divide(compute_chain_scale([predictor.model for predictor in predictors]))
        if remaining_factor != ScaleFactor.from_scalar(1):
            stages.append(ResamplingStage(remaining_factor, value_ranges, self.is_constrained))
        return Chain(bands, tuple(stages))

    def _add_fusion(self, stage: NetworkStage, bands: list[int]) -> NetworkStage:
        """Return `stage`, over the input's `bands`, with the multi-date model for those that dates are fused in."""
        if not self.fusion:
            return stage
        groups = [BandGroup(g.bands) if self._is_fused(bands[g.bands[0]]) else g for g in stage.grouping.groups]
        unwritten = [group for group in groups if not any(self._is_written(bands[band]) for band in group.bands)]
        predictor = self.fusion.predictor
        return FusionStage(
            stage.network,
            max(stage.model, predictor.model, key=lambda model: model.halo),
            BandGrouping(tuple(groups), stage.grouping.regressed),
            stage.value_ranges,
            stage.is_constrained,
            predictor=predictor,
            fused_bands=tuple(map(bands.index, self.fusion.bands)),
            registration_bands=frozenset(band for group in unwritten for band in group.bands),
        )

    def _group_bands(self, candidates: list[int], network_bands: int) -> BandGrouping:
        """Return the groups of `candidates` that include an output band.

        Each native grid is grouped separately, so that a band never depends on one with larger pixels. So are the
        bands that are fused.
        """
        band_sets = defaultdict(list)
        for index in candidates:
            grid = self.metadata.bands[index].native_grid if network_bands in (1, 3) else None
            band_sets[grid, self._is_fused(index)].append(index)
        groupings = []
        for indexes in band_sets.values():
            if any(map(self._is_needed, indexes)):
                bands = tuple(replace(self.metadata.bands[i], is_guide_only=False, source_index=None) for i in indexes)
                grouping = group_bands(
                    replace(self.metadata, bands=bands), network_bands, partial(self.sampler, indexes)
                )
                groupings.append(grouping.renumber(dict(enumerate(indexes))))
        groups = [group for grouping in groupings for group in grouping.groups]
        return BandGrouping(
            tuple(group for group in groups if any(map(self._is_needed, group.bands))),
            tuple(regressed for grouping in groupings for regressed in grouping.regressed),
            is_all_rgb=sum(len(group.bands) for group in groups if group.is_rgb) == len(candidates),
        )

    def _is_needed(self, index: int) -> bool:
        """Dates are registered by all of their bands, so that no band depends on which others are written."""
        return self._is_written(index) or self._is_fused(index)

    def _is_fused(self, index: int) -> bool:
        return bool(self.fusion and index in self.fusion.bands)

    def _is_written(self, index: int) -> bool:
        return not self.metadata.bands[index].is_guide_only


def _get_value_range(band: Band, dtype: np.dtype[Any]) -> ValueRange:
    dtype_range = np.finfo(dtype) if dtype.kind == "f" else np.iinfo(dtype)
    low, high = band.value_range
    return ValueRange(max(low, float(dtype_range.min)), min(high, float(dtype_range.max)), band.physical_zero)
