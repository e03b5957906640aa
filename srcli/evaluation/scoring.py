"""What the synthetic and the reference test of `srcli check` share: window selection, baselines and results."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np
from PIL import Image
from scipy.ndimage import gaussian_filter

from srcli.inference.config import InferenceConfig
from srcli.inference.executor import TileExecutor
from srcli.inference.masking import upsample_nearest
from srcli.inference.plan import ScenePlan
from srcli.inference.tiling import ScaleFactor
from srcli.models.registry import Model
from srcli.raster.data import RasterData, saturate_cast
from srcli.raster.metadata import RasterMetadata
from srcli.raster.readers.base import RasterReader
from srcli.raster.readers.time_series import TimeSeriesReader
from srcli.raster.sampling import WindowReader, has_variation, spread_windows
from srcli.raster.windows import Window

UNSHARP_RADIUS, UNSHARP_AMOUNT = 0.5, 0.5
"""The radius is in input pixels."""
SCAN_BLOCK_WINDOWS = 8
"""A full scan reads square blocks of this many windows per side."""


def select_valid_windows(
    read: WindowReader, extent: Window, window_size: int, window_count: int
) -> tuple[list[Window], float]:
    """Select nonconstant windows, spread over the scene, that have the most valid pixels.

    Args:
        read: Reads a window of the scene.
        extent: The whole scene.
        window_size: The height and width of a window, in pixels.
        window_count: The maximum number of windows.

    Returns:
        The windows, and the estimated fraction of the scene that is nonconstant and so needs a network.
    """
    for count_per_axis in (4, 16):
        windows = spread_windows(extent, window_size, count_per_axis)
        usable = _filter_nonconstant_windows((window, read(window)) for window in windows)
        if len(usable) >= window_count:
            break
    active_fraction = len(usable) / len(windows)
    if not usable:
        usable = _filter_nonconstant_windows(_scan_windows(read, extent, window_size))
        active_fraction = sum(window.area for _, window in usable) / extent.area
    threshold = sorted((fraction for fraction, _ in usable), reverse=True)[:window_count][-1] if usable else 0
    candidates = [window for fraction, window in usable if fraction >= threshold]
    selected = (
        candidates[len(candidates) * (2 * index + 1) // (2 * window_count)]
        for index in range(window_count if candidates else 0)
    )
    return list(dict.fromkeys(selected)), active_fraction


def _filter_nonconstant_windows(windows: Iterable[tuple[Window, RasterData]]) -> list[tuple[float, Window]]:
    """Return the nonconstant `windows`, each preceded by its fraction of valid pixels."""
    return [(round(raster.full_mask.mean(), 1), window) for window, raster in windows if has_variation(raster)]


def _scan_windows(read: WindowReader, extent: Window, window_size: int) -> Iterator[tuple[Window, RasterData]]:
    """Yield the windows of every nonconstant block, for a scene whose data the sampled windows missed."""
    for block in extent.subdivide(SCAN_BLOCK_WINDOWS * window_size):
        if has_variation(raster := read(block)):
            yield from ((window, raster.crop(window.relative_to(block))) for window in block.subdivide(window_size))


@dataclass(frozen=True)
class ModelResult:
    """The scores of one model. The field names are JSON keys."""

    model: str
    gain: float
    """In dB over bicubic: PSNR averaged over the degradations, or the detail score against a reference."""
    gains: dict[str, float]
    band_gains: dict[str, float]
    """The gain of each band, by description or else by number."""
    bias: dict[str, float]
    """The change in each band's mean, in the band's units, by band number."""
    sam: float
    seconds: float | None = None
    """The estimated time for the whole scene on this machine, excluding startup."""
    disk_bytes: int | None = None
    dates: int = 1
    """The number of dates that the model was given."""


class Scorer(Protocol):
    """A test of models on windows of one scene."""

    tolerance: float
    """In dB. Models whose gains are closer than this count as equal."""

    @property
    def window_count(self) -> int:
        """The number of windows that are scored."""

    def score_model(self, model: Model) -> ModelResult:
        """Return the scores of `model`."""

    def score_lanczos(self, label: str) -> ModelResult:
        """Return the scores of Lanczos resampling with an unsharp mask, under the name `label`."""


def get_series(reader: RasterReader, model: Model) -> TimeSeriesReader | None:
    """Return `reader` if it is a time series and `model` fuses dates, and otherwise None."""
    return reader if model.takes_dates and isinstance(reader, TimeSeriesReader) else None


def build_model_plan(
    inference: InferenceConfig,
    model: Model,
    metadata: RasterMetadata,
    read: WindowReader,
    series: TimeSeriesReader | None = None,
) -> ScenePlan:
    """Return the plan with which `upscale` would apply a model at its own scale.

    Args:
        inference: The guided model, device and precision.
        model: The model.
        metadata: The scene's metadata.
        read: Reads a window of the scene.
        series: The dates to fuse, if any.
    """
    inference = replace(inference, models=(model,), guided_model=None if model.is_bicubic else inference.guided_model)
    output = metadata.output_metadata.crop_and_scale(metadata.window, model.scale)
    return inference.build_plan(metadata, read, ScaleFactor.from_scalar(model.scale), output, series=series)


def upscale_windows(plan: ScenePlan, windows: Sequence[Window]) -> list[RasterData]:
    """Return the output of `plan` for each of the input's `windows`."""
    work = ((None, plan.read_tile(plan.scale_factor.to_output_window(window))) for window in windows)
    with closing(TileExecutor.from_plan(plan).map_tiles(work, len(windows))) as results:
        return [result for _, result in results if result]


def compute_bias(lr: RasterData, prediction: RasterData, band: int, scale: int) -> float:
    """Return the change in the mean of the valid pixels of `band`, from `lr` to its `prediction` at `scale`."""
    valid_mask = lr.full_mask[band]
    output_mean = prediction.data[band][upsample_nearest(valid_mask, scale)].mean(dtype=float)
    return float(output_mean - lr.data[band][valid_mask].mean(dtype=float))


def upsample_lanczos_unsharp(lr: RasterData, scale: int) -> RasterData:
    """Return `lr` upscaled by `scale` as an image editor would: Lanczos resampling, then an unsharp mask."""
    size = lr.window.width * scale, lr.window.height * scale
    bands = (Image.fromarray(band.astype(np.float32)) for band in lr.fill_nearest())
    planes = np.stack([np.asarray(band.resize(size, Image.Resampling.LANCZOS)) for band in bands]).astype(float)
    planes += UNSHARP_AMOUNT * (planes - gaussian_filter(planes, UNSHARP_RADIUS * scale, axes=(1, 2)))
    return RasterData(saturate_cast(planes, lr.data.dtype))
