"""Scores guided sharpening at reduced resolution (Wald's protocol), against a scene's own low-resolution bands."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from statistics import fmean

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor

from srcli.data.chips import map_scenes
from srcli.data.datasets import open_dataset
from srcli.data.reduced_resolution import BandWindow, SensorModel, sample_band_windows
from srcli.errors import Parameter, SrcliError, UsageError, prefix_errors
from srcli.evaluation.config import EvaluationConfig
from srcli.evaluation.tables import Table
from srcli.inference.sharpening import Sharpener
from srcli.models.backends.base import Backend
from srcli.models.guided.operators import ResamplingGrid, replicate
from srcli.models.loading import load_backend
from srcli.models.registry import BICUBIC, Model, find_models
from srcli.progress import Record, Reporter
from srcli.raster.data import RasterData
from srcli.raster.factory import open_raster
from srcli.raster.grid import NativeGrid
from srcli.raster.metadata import RasterMetadata
from srcli.raster.sampling import WindowReader
from srcli.version import __version__

SCORE_BORDER = 8
"""The number of pixels excluded from a score at each edge of a window and around nodata."""
DEFAULT_GUIDED_DEGRADATION = "blur"


@dataclass(frozen=True)
class GuidedResult:
    """The outputs for one window of one band set. Tensors are (bands, height, width)."""

    bands: list[int]
    ratio: float
    reference: Tensor
    valid_mask: Tensor
    bicubic: Tensor
    outputs: list[Tensor]
    """One for each backend."""


def run_reduced_resolution(
    metadata: RasterMetadata,
    read: WindowReader,
    backends: Sequence[Backend | None],
    degradation: str = DEFAULT_GUIDED_DEGRADATION,
    window_size: int = 1280,
    window_count: int = 4,
    offset: float = 0,
) -> Iterator[GuidedResult]:
    """Downsample bands and guides by their resolution ratio, and sharpen the bands again.

    The sharpener must estimate the degradation and `offset` itself. The bicubic baseline always gets aligned bands.

    Args:
        metadata: The scene's metadata.
        read: Reads a window of the scene.
        backends: The guided networks. None runs the regression without a network.
        degradation: A name that `SensorModel.from_string` accepts.
        window_size: The height and width of a window, in high-resolution pixels.
        window_count: The maximum number of windows for each band set.
        offset: A misregistration of the bands, in pixels down and to the right.

    Yields:
        The result for each window and band set.
    """
    sensor = SensorModel.from_string(degradation)
    for band_window in sample_band_windows(metadata, read, window_size, window_count):
        if min(band_window.bands.shape[1:]) <= 2 * SCORE_BORDER:
            continue
        aligned, shifted = (_reduce_resolution(metadata, band_window, sensor, shift) for shift in (0, offset))
        bands, ratio = band_window.band_set.bands, math.sqrt(metadata.bands[band_window.band_set.bands[0]].pixel_area)
        bicubic = _sharpen_raster(*aligned, None, guided=False)[: len(bands)]
        outputs = [_sharpen_raster(*shifted, backend, guided=True)[: len(bands)] for backend in backends]
        yield GuidedResult(bands, ratio, band_window.bands, band_window.valid_mask, bicubic, outputs)


def compute_band_gains(
    metadata: RasterMetadata,
    results: Sequence[GuidedResult],
    output_index: int = 0,
    requested_bands: Sequence[str] = (),
) -> list[Record]:
    """Compute each output band's RMSE and gain over bicubic, pooled over windows.

    Args:
        metadata: The scene's metadata.
        results: The results of `run_reduced_resolution`.
        output_index: The index of the backend to score.
        requested_bands: The user's band selection, which names the bands.

    Returns:
        Records with the keys `band`, `ratio`, `rmse`, `bicubic_rmse` and `gain` (dB).
    """
    names = metadata.get_band_names(requested_bands)
    totals: dict[tuple[float, int], Tensor] = defaultdict(lambda: torch.zeros(3, dtype=torch.float64))
    for result in results:
        predictions = result.outputs[output_index], result.bicubic
        errors = [(planes - result.reference).double().square() for planes in predictions]
        scored_mask = ndimage.minimum_filter(
            result.valid_mask.numpy(), 2 * SCORE_BORDER + 1, mode="constant", axes=(1, 2)
        )
        masked = torch.stack([*errors, torch.ones_like(errors[0])], 1) * torch.from_numpy(scored_mask)[:, None]
        for band, sums in zip(result.bands, masked.sum((2, 3)), strict=True):
            totals[result.ratio, band] += sums
    return [
        {
            "band": names[band],
            "ratio": round(ratio, 3),
            "rmse": math.sqrt(model_sse / pixel_count),
            "bicubic_rmse": math.sqrt(bicubic_sse / pixel_count),
            "gain": 10 * math.log10(bicubic_sse / model_sse) if model_sse and bicubic_sse else 0.0,
        }
        for (ratio, band), (model_sse, bicubic_sse, pixel_count) in sorted(
            (key, sums.tolist()) for key, sums in totals.items()
        )
        if pixel_count and not metadata.bands[band].is_guide_only
    ]


def _sharpen_raster(metadata: RasterMetadata, raster: RasterData, backend: Backend | None, guided: bool) -> Tensor:
    return Sharpener(metadata, raster.crop, backend, guided).sharpen_tiled(raster.crop, metadata.window)


def _reduce_resolution(
    metadata: RasterMetadata, band_window: BandWindow, sensor: SensorModel, offset: float
) -> tuple[RasterMetadata, RasterData]:
    """Return a stack on the native grid of the bands: the downsampled bands, followed by the downsampled guides."""
    band_set, (_, height, width) = band_window.band_set, band_window.bands.shape
    native_grid = NativeGrid(0, 0, band_set.native_grid.height, band_set.native_grid.width)
    grid = replace(band_set, native_grid=native_grid).build_grid(replace(metadata, height=height, width=width).window)
    lr = sensor.downsample(ResamplingGrid(*(axis._replace(shift=offset) for axis in grid)), band_window.bands)
    values = torch.cat([grid.apply(replicate, lr), sensor.downsample(band_window.grid, band_window.guides)])
    guide_mask = band_window.valid_mask.any(0).expand(len(band_set.guide_bands), -1, -1)
    valid_mask = torch.cat([band_window.valid_mask, guide_mask])
    bands = [replace(metadata.bands[band], native_grid=native_grid, is_guide_only=False) for band in band_set.bands]
    bands += [replace(metadata.bands[band], native_grid=None) for band in band_set.guide_bands]
    reduced_metadata = RasterMetadata(height, width, np.dtype(np.float32), tuple(bands))
    return reduced_metadata, RasterData(values.numpy(), None if valid_mask.all() else valid_mask.numpy())


def select_guided_models(names: list[str]) -> list[Model]:
    """Return the models called `names` if they are guided, and an empty list if they are single-image models.

    Raises:
        UsageError: `names` has both kinds.
    """
    models = [find_models(name)[0] for name in dict.fromkeys(names) if name != BICUBIC]
    if len({model.takes_guides for model in models}) > 1:
        raise UsageError(
            "guided and single-image models are scored on different tasks; pass one kind as ", Parameter("model")
        )
    return [model for model in models if model.takes_guides]


def evaluate_guided(
    config: EvaluationConfig, models: list[Model], reporter: Reporter, **outputs: object
) -> list[Record]:
    """Run `srcli eval` for guided models.

    Args:
        config: The options.
        models: The guided models.
        reporter: Receives progress and skipped scenes.
        **outputs: The output options, by parameter name, none of which may be set.

    Returns:
        A row for each band, model and scene.

    Raises:
        UsageError: An option does not apply to guided models, or `config.data` is empty.
        SrcliError: No scene has bands with guides.
    """
    unused = outputs | {"dataset": config.dataset, "pred": config.predictions, "scale": config.scales}
    unused |= {name: getattr(config, name) for name in ("coarse", "network_alone", "protocol", "data_range", "save")}
    for name, value in (unused | {"limit": config.limit}).items():
        if value:
            raise UsageError(Parameter(name), " does not apply to a guided model; omit it")
    if not config.data:
        raise UsageError(
            "a guided model needs multi-resolution scenes or a ",
            Parameter("guide"),
            "; pass the scenes with ",
            Parameter("data"),
        )
    degradation = config.degradation or DEFAULT_GUIDED_DEGRADATION
    SensorModel.from_string(degradation)
    backends = [load_backend(model, config.device, config.precision) for model in models]
    scenes, rows = open_dataset(config.data, None, "test", reporter, config.read_options, stack=config.stack).images, []
    reporter.start_task("Scoring", len(scenes), "scenes")

    def score_scene(name: str) -> tuple[str, RasterMetadata, list[GuidedResult]]:
        try:
            with prefix_errors(scenes[name]), open_raster(scenes[name], config.read_options) as reader:
                if results := list(run_reduced_resolution(reader.metadata, reader.read, backends, degradation)):
                    return name, reader.metadata, results
                raise SrcliError(
                    f"has no band over {2 * SCORE_BORDER} pixels wide with higher-resolution bands to guide it"
                )
        finally:
            reporter.advance()

    for name, metadata, results in map_scenes(score_scene, list(scenes), reporter.report_skipped, thread_count=1):
        for index, (model, backend) in enumerate(zip(models, backends, strict=True)):
            columns = {"data": name, "model": model.label, "degradation": degradation, "precision": backend.precision}
            gains = compute_band_gains(metadata, results, index, config.read_options.bands)
            rows += [columns | row | {"version": __version__} for row in gains]
    if not rows:
        raise SrcliError(Parameter("data"), " has no multi-resolution scene to score a guided model on")
    return rows


def build_guided_table(rows: list[Record]) -> Table:
    """Return the `rows` from `evaluate_guided` as a table."""
    note = (
        "Bands and guides were downsampled by their resolution ratio, and the bands sharpened again. "
        "Gain is dB over bicubic; it is usually smaller at full resolution."
    )
    return Table.from_records(
        f"Guided sharpening, {rows[0]['degradation']} degradation", list(_format_guided_rows(rows)), [note]
    )


def _format_guided_rows(rows: list[Record]) -> Iterator[dict[str, str]]:
    for (scene, model, ratio), group in groupby(rows, lambda row: (row["data"], row["model"], row["ratio"])):
        columns, bands = {"Scene": scene, "Model": model, "Ratio": f"x{ratio:g}"}, list(group)
        for row in bands:
            errors = {"RMSE": f"{row['rmse']:.4g}", "Bicubic's": f"{row['bicubic_rmse']:.4g}"}
            yield columns | {"Band": row["band"], **errors, "Gain": f"{row['gain']:+.2f}"}
        if len(bands) > 1:
            mean_gain = fmean(band["gain"] for band in bands)
            yield columns | {"Band": "mean", "RMSE": "", "Bicubic's": "", "Gain": f"{mean_gain:+.2f}"}
