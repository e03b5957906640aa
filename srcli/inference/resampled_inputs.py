"""Routes the bands that a GIS has resampled to chains that undo the resampling, or that do not amplify it."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace

from srcli.inference.chains import Chain, ChainBuilder
from srcli.inference.composite_stages import ParallelStage, StageChain
from srcli.inference.decimation import find_oversharpened_bands
from srcli.inference.interpolated import InterpolatedGrid
from srcli.inference.native_stage import NativeGridStage
from srcli.inference.predictor import Predictor
from srcli.inference.stages import CropStage, ResamplingStage
from srcli.inference.tiling import ScaleFactor
from srcli.raster.grid import ROTATION, Upsampling
from srcli.raster.sampling import WindowReader, sample_windows

PredictorLoader = Callable[[ScaleFactor], Sequence[Predictor]]
"""Returns the networks to apply, in order, for a scale factor."""

SAMPLE_SIZE, SAMPLE_COUNT = 128, 4
NATIVE_SCALE_TOLERANCE = 0.1
"""Native pixels are upscaled by the next whole number, unless they need at most this much more than the previous."""


def build_routed_chain(
    builder: ChainBuilder, read: WindowReader, load_predictors: PredictorLoader, factor: ScaleFactor
) -> tuple[Chain, list[str]]:
    """Build the chain for all bands of a scene.

    Args:
        builder: Builds the chain for bands that are upscaled as they are stored.
        read: Reads a window of the input.
        load_predictors: Loads the user's model.
        factor: The ratio of the output grid to the input grid.

    Returns:
        The chain, and a notice for each set of output bands that is not upscaled as it is stored.

    Raises:
        SrcliError: A model does not accept the scene's number of bands.
    """
    metadata, predictors = builder.metadata, load_predictors(factor)
    band_sets: dict[Upsampling | None, list[int]] = defaultdict(list)
    for index in builder.candidate_bands:
        upsampling = metadata.bands[index].upsampling
        # Plain bicubic is the baseline, and undoes only a stated upsampling.
        is_undone = upsampling and (upsampling.is_stated or load_predictors(_get_native_scale(upsampling, factor)))
        band_sets[upsampling if is_undone else None].append(index)
    takes_any_bands = not predictors or predictors[0].model.band_count in (1, 3)
    if (builder.fusion and builder.fusion.series) or (len(band_sets) > 1 and not takes_any_bands):
        return builder.build_chain(predictors, factor), []

    stored = band_sets.pop(None, [])
    excluded = {*metadata.rgb_indexes, *(builder.fusion.bands if builder.fusion else ())}
    tested = [index for index in stored if not metadata.bands[index].native_grid and index not in excluded]
    smooth = []
    if predictors and takes_any_bands and len(tested) > 1:
        smooth = [tested[position] for position in find_oversharpened_bands(builder.sampler(tested), len(tested))]
    chains = [builder.build_chain(predictors, factor, [index for index in stored if index not in smooth])]
    builder, notices = replace(builder, fusion=None), []

    def list_written(bands: list[int]) -> list[int]:
        return [index for index in bands if not metadata.bands[index].is_guide_only]

    if written := list_written(smooth):
        chains.append(builder.build_chain((), factor, smooth))
        reason = "the scene looks decimated by nearest neighbor, and a network would oversharpen its smoother bands"
        notices.append(f"{metadata.format_bands(written)} interpolated, because {reason}.")
    for upsampling, bands in band_sets.items():
        if upsampling and (written := list_written(bands)):
            chains.append(_build_native_chain(builder, read, load_predictors, factor, bands, upsampling))
            notices.append(f"{metadata.format_bands(written)} upscaled from {_describe_native_pixels(upsampling)}.")
    if len(chains := [chain for chain in chains if chain.bands] or chains) == 1:
        return chains[0], notices
    stage = ParallelStage(tuple(map(_to_stage, chains)), tuple(len(chain.bands) for chain in chains))
    return Chain([band for chain in chains for band in chain.bands], (stage,)), notices


def _build_native_chain(
    builder: ChainBuilder,
    read: WindowReader,
    load_predictors: PredictorLoader,
    factor: ScaleFactor,
    bands: list[int],
    upsampling: Upsampling,
) -> Chain:
    """Return the chain for `bands`, which share `upsampling`. Unselected ones are kept, since all locate the grid."""
    metadata, scale = builder.metadata, _get_native_scale(upsampling, factor)
    kept = tuple(replace(band, is_guide_only=False) if i in bands else band for i, band in enumerate(metadata.bands))
    chain = replace(builder, metadata=replace(metadata, bands=kept)).build_chain(load_predictors(scale), scale, bands)
    grid = None
    if upsampling.is_interpolated:
        samples = sample_windows(lambda w: read(w).select_bands(bands), metadata.window, SAMPLE_SIZE, SAMPLE_COUNT)
        grid = InterpolatedGrid.from_samples(samples, upsampling.ratios)
    fallback = ResamplingStage(factor, builder.get_value_ranges(chain.bands), builder.is_constrained)
    return Chain(chain.bands, (NativeGridStage(upsampling, _to_stage(chain), fallback, grid),))


def _describe_native_pixels(upsampling: Upsampling) -> str:
    if upsampling == ROTATION:
        return "the native pixels that a reprojection by nearest neighbor displaced"
    size = " x ".join(f"{ratio:.3g}" for ratio in reversed(upsampling.ratios))
    reason = "as stated" if upsampling.is_stated else "found from the pixels that nearest neighbor repeated"
    return f"native pixels of {size} pixels, {reason}"


def _to_stage(chain: Chain) -> StageChain:
    return StageChain(chain.stages or (CropStage(),))


def _get_native_scale(upsampling: Upsampling, factor: ScaleFactor) -> ScaleFactor:
    scale = max(ratio * axis_factor for ratio, axis_factor in zip(upsampling.ratios, factor, strict=True))
    return ScaleFactor.from_scalar(math.ceil(scale - NATIVE_SCALE_TOLERANCE))
