"""`srcli check`: scores and times models on one scene, and recommends one."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from srcli.concurrency import map_in_order
from srcli.evaluation.guided import compute_band_gains, run_reduced_resolution
from srcli.evaluation.previews import Comparison, find_most_detailed_window, render_comparison
from srcli.evaluation.scoring import ModelResult, Scorer, build_model_plan, get_series, upscale_windows
from srcli.evaluation.synthetic import SceneSample
from srcli.inference.config import InferenceConfig
from srcli.inference.executor import TileExecutor
from srcli.inference.plan import ScenePlan
from srcli.inference.predictor import Predictor
from srcli.jobs.disk_usage import estimate_output_bytes
from srcli.models.registry import BICUBIC, Model
from srcli.progress import Record, Reporter
from srcli.raster.data import RasterData
from srcli.raster.paths import get_format_for_driver
from srcli.raster.readers.time_series import TimeSeriesReader
from srcli.raster.windows import Window

MIN_SIGNIFICANT_GAIN = 0.1
"""In dB. A smaller gain over bicubic counts as none."""
SLIDER_CROP_SIZE = 128
MULTIBAND_TIMING_SIZE = 128
FUSION_TIMING_WINDOWS = 2
GUIDED_WINDOW_SIZE = 600
LANCZOS = "Lanczos + unsharp"


@dataclass(frozen=True)
class CheckReport:
    """The result of `srcli check`. The field names are JSON keys."""

    scale: int
    windows: int
    recommended: str
    models: list[ModelResult]
    lanczos: ModelResult
    """The scores of an image editor's method, for comparison."""
    guided: list[Record]
    """The scores of guided sharpening, for each band that has higher-resolution guides."""


class ModelChecker:
    """Compares models on a scene."""

    def __init__(self, sample: SceneSample, inference: InferenceConfig, guided_models: Sequence[Model]) -> None:
        """Store the arguments.

        Args:
            sample: Windows of the scene, for the timing and the slider.
            inference: The device and precision. Its `models` are those to compare, with bicubic first.
            guided_models: The guided models, for the low-resolution bands.
        """
        self._reader, self._scale = sample.reader, sample.scale
        self._windows, self._active_fraction = sample.windows, sample.active_fraction
        self._inference, self._guided_models = inference, guided_models

    def compare_models(self, scorer: Scorer, reporter: Reporter) -> CheckReport:
        """Score each model with `scorer` and time it, with progress sent to `reporter`, and return the report."""
        reader, results = self._reader, []
        output = reader.metadata.output_metadata.crop_and_scale(reader.metadata.window, self._scale)
        disk_bytes = estimate_output_bytes(reader, reader.metadata.window, output, get_format_for_driver(output.driver))
        reporter.start_task("Checking models", len(self._inference.models), "")
        for model in self._inference.models:
            result, series = scorer.score_model(model), get_series(reader, model)
            seconds = (
                self._estimate_fusion_seconds(model) if series else self._estimate_seconds(self._load_predictor(model))
            )
            results.append(
                replace(result, seconds=seconds, disk_bytes=disk_bytes, dates=len(series.dates) if series else 1)
            )
            reporter.advance()
        recommended, lanczos = recommend_model(results, scorer.tolerance), scorer.score_lanczos(LANCZOS)
        return CheckReport(self._scale, scorer.window_count, recommended, results, lanczos, self._score_guided_models())

    def render_slider(self, model: str) -> Comparison:
        """Return a detailed crop of the undegraded scene, upscaled by bicubic and by `model` as `upscale` would."""
        reader, metadata = self._reader, self._reader.metadata
        window = max(
            self._windows,
            key=lambda candidate: np.abs(np.diff(reader.read(candidate).fill_nearest()[0].astype(float))).sum(),
        )
        top, left, bottom, right = find_most_detailed_window(reader.read(window), SLIDER_CROP_SIZE)
        crop = Window(window.top + top, window.left + left, window.top + bottom, window.left + right)
        images = {}
        for candidate in self._inference.models:
            if candidate.label in (BICUBIC, model):
                (result,) = upscale_windows(self._build_plan(candidate), [crop])
                images[candidate.label] = result.data
        return render_comparison(f"Your scene at x{self._scale}", images, result, metadata, result.window)

    def _build_plan(self, model: Model) -> ScenePlan:
        reader = self._reader
        return build_model_plan(self._inference, model, reader.metadata, reader.read, get_series(reader, model))

    def _load_predictor(self, model: Model) -> Predictor:
        return Predictor.load(model, self._inference.device, self._inference.precision)

    def _estimate_fusion_seconds(self, model: Model) -> float:
        """Extrapolate from timing real tiles, because the cost depends on the dates that cover them."""
        plan, reader = self._build_plan(model), self._reader
        assert isinstance(reader, TimeSeriesReader)
        windows = reader.list_sample_windows()[:FUSION_TIMING_WINDOWS]
        start_time = time.perf_counter()
        upscale_windows(plan, windows)
        seconds_per_pixel = (time.perf_counter() - start_time) / sum(window.area for window in windows)
        return seconds_per_pixel * reader.metadata.window.area * self._active_fraction

    def _estimate_seconds(self, predictor: Predictor) -> float:
        """Extrapolate from timing mirror-padded tiles of one window, on as many workers as `upscale` would use."""
        metadata = self._reader.metadata.output_metadata
        values = self._reader.read(self._windows[0]).fill_nearest()[: len(metadata.bands)]

        def read_padded(window: Window) -> RasterData:
            padding = (0, 0), (0, window.height), (0, window.width)
            return RasterData(np.pad(values, padding, mode="symmetric")[:, : window.height, : window.width])

        plan = ScenePlan.from_predictor(predictor, metadata, read_padded)
        executor, grid = TileExecutor.from_plan(plan), plan.build_tile_grid()
        # Each band group takes a network pass, so with many bands a quarter of a tile is enough to time.
        tile_size = (
            grid.tile_size if len(metadata.bands) <= 3 else min(grid.tile_size, MULTIBAND_TIMING_SIZE * self._scale)
        )
        output_window = Window(0, 0, tile_size, tile_size).intersection(grid.extent)
        with executor.allocate_workers(len(grid)) as worker_count:
            # Fusion stores its state in a tile, so no two may be the same object.
            batches = [[plan.read_tile(output_window) for _ in range(executor.batch_size)] for _ in range(worker_count)]
            start_time = time.perf_counter()
            list(map_in_order(executor.upscale_tiles, batches, worker_count))
            seconds_per_pixel = (time.perf_counter() - start_time) / (sum(map(len, batches)) * output_window.area)
        return seconds_per_pixel * grid.extent.area * self._active_fraction

    def _score_guided_models(self) -> list[Record]:
        metadata, backends = (
            self._reader.metadata,
            [self._load_predictor(model).backend for model in self._guided_models],
        )
        if not backends:
            return []
        results = list(run_reduced_resolution(metadata, self._reader.read, backends, window_size=GUIDED_WINDOW_SIZE))
        return [
            {"model": model.label, **gain}
            for index, model in enumerate(self._guided_models)
            for gain in compute_band_gains(metadata, results, index, self._reader.options.bands)
        ]


def recommend_model(results: list[ModelResult], tolerance: float) -> str:
    """Return the fastest model in `results` whose gain is within `tolerance` dB of the best.

    A model's worst loss to bicubic under any degradation is first subtracted from its gain. If no model then gains
    `MIN_SIGNIFICANT_GAIN`, the result is bicubic.
    """

    def get_adjusted_gain(result: ModelResult) -> float:
        return result.gain + min(0, *result.gains.values())

    best = max(map(get_adjusted_gain, results))
    near_best = [result for result in results if get_adjusted_gain(result) >= best - tolerance]
    return BICUBIC if best < MIN_SIGNIFICANT_GAIN else min(near_best, key=lambda result: result.seconds or 0).model
