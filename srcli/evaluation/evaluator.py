"""Scores models on a dataset, using either the pixels that `upscale` writes or the network's raw output."""

import math
import re
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain
from pathlib import Path, PurePosixPath

from srcli.data.chips import Chip, LoadedChip, map_chips, select_lossless_format, write_chip
from srcli.data.datasets import Dataset
from srcli.data.degradations import degrade_raster, parse_degradation
from srcli.data.manifest import strip_suffix
from srcli.data.pairing import REAL_PAIRS, summarize_alignment
from srcli.errors import Message, Parameter, SrcliError, UsageError, prefix_errors
from srcli.evaluation.detail import PairDetailScorer
from srcli.evaluation.predictions import PredictionDirectory
from srcli.evaluation.previews import Comparison, find_most_detailed_window, render_error_comparison
from srcli.evaluation.protocol import ReferenceImage, find_frame_interior
from srcli.evaluation.published import BICUBIC_LUMA_PSNR
from srcli.evaluation.results import EvaluationConditions, ImageResult, summarize_results
from srcli.inference.executor import allocate_workers, upscale_image
from srcli.inference.predictor import Predictor
from srcli.models.card import SCALES
from srcli.models.registry import BICUBIC, Model, find_model, is_weights_path, validate_scale
from srcli.progress import Record, Reporter
from srcli.raster.data import Array, RasterData

EVALUATION_CHIP_SIZE = 2040
"""Larger rasters are scored in chips of this size, which is divisible by every shipped scale."""
PREVIEW_COUNT = 4
PREVIEW_CROP_SIZE = 120


@dataclass(frozen=True)
class Evaluation:
    """Summary rows, per-image results and report previews. Adding two evaluations concatenates them."""

    rows: list[Record] = field(default_factory=list)
    image_results: list[ImageResult] = field(default_factory=list)
    comparisons: list[Comparison] = field(default_factory=list)

    def __add__(self, other: "Evaluation") -> "Evaluation":
        rows = sorted(self.rows + other.rows, key=lambda row: row["scale"])
        return Evaluation(rows, self.image_results + other.image_results, self.comparisons + other.comparisons)


def select_models(names: Sequence[str], scales: Sequence[int], default_scales: Sequence[int] = SCALES) -> list[Model]:
    """Resolve the models to score.

    Args:
        names: Model names and weights files.
        scales: The requested scales. If empty, those of the weights files, or else `default_scales`.
        default_scales: The scales to use if nothing else sets them.

    Returns:
        Sorted by scale: bicubic and each named model at every scale, and each weights file at its own.

    Raises:
        UsageError: A scale is unsupported, or a weights file has none of the requested scales.
    """
    files = {name: find_model(name) for name in names if is_weights_path(name)}
    file_scales = {model.scale for model in files.values() if not model.takes_guides}
    scales = sorted(
        {value if value in file_scales else validate_scale(value) for value in scales} or file_scales or default_scales
    )
    for name, model in files.items():
        if not model.takes_guides and model.scale not in set(scales) - {1}:
            remedy = Message("omit ", Parameter("scale")) if model.scale > 1 else "it must be at least 2"
            raise UsageError(f"{name} upscales by {model.scale}; ", remedy)
    models = []
    for scale in scales:
        models.append(Model.from_bicubic(scale))
        models += [files.get(name) or find_model(name, scale) for name in names if name != BICUBIC]
    return sorted({(model.label, model.scale): model for model in models}.values(), key=lambda model: model.scale)


def get_save_directory(root: Path, model: Model) -> Path:
    """Return the directory `MODEL-xSCALE` under `root` for the predictions of `model`."""
    label = model.label.removesuffix(model.path.suffix) if model.path else model.label
    return root / "{}-x{}".format(re.sub(r"[^\w+-]+", "_", label).strip("_"), model.scale)


@dataclass(frozen=True)
class Evaluator:
    """Scores `predictors`, and other tools' `predictions`, on chips of `dataset`.

    Attributes:
        degradation: Makes the low-resolution images; None for the dataset's own degradation, or else bicubic.
        protocol: A key of `PROTOCOLS`.
        data_range: The peak value for the `bands` protocol.
        network_alone: Whether to skip the consistency constraints.
        exclude_frames: Whether to exclude a constant frame around an image.
        save_directory: Where to write the predictors' images, if anywhere.
    """

    dataset: Dataset
    predictors: Sequence[Predictor]
    degradation: str | None
    protocol: str
    predictions: Sequence[PredictionDirectory] = ()
    data_range: float | None = None
    network_alone: bool = False
    exclude_frames: bool = True
    save_directory: Path | None = None

    def score_chips(
        self, chips: Sequence[Chip], dataset_name: str | None, with_previews: bool, reporter: Reporter
    ) -> Evaluation:
        """Score every model on chips.

        Args:
            chips: The chips to score.
            dataset_name: The named dataset whose published scores apply, if `chips` is its whole test split.
            with_previews: Whether to render crops of up to `PREVIEW_COUNT` chips.
            reporter: Receives progress and skipped images.

        Returns:
            The scores and previews.

        Raises:
            SrcliError: No chip has valid, nonconstant pixels.
        """
        previewed = set(chips[:: -(-len(chips) // PREVIEW_COUNT)]) if with_previews and chips else set()
        scales = sorted({predictor.scale for predictor in self.predictors})
        read_paths: set[Path] = set()
        reporter.start_task("Scoring", sum(chip.window.area for chip in chips), "px")

        def score_all_scales(loaded: LoadedChip) -> list[Evaluation]:
            selected, with_preview = loaded.select_highest_resolution(), loaded.chip in previewed
            evaluations = [self._score_chip(selected, scale, with_preview) for scale in scales]
            read_paths.add(loaded.chip.path)
            reporter.advance(loaded.chip.window.area)
            return evaluations

        with allocate_workers(self.predictors, len({(chip.path, chip.window.top) for chip in chips})) as worker_count:
            by_chip = map_chips(score_all_scales, chips, reporter.report_skipped, worker_count)
            outcomes = list(chain.from_iterable(by_chip))
        if not (image_results := [result for outcome in outcomes for result in outcome.image_results]):
            raise SrcliError(f"{self.dataset.title} has no nonconstant image with valid pixels to score")
        scored = {result.image for result in image_results}
        for path in sorted(read_paths - {chip.path for chip in chips if chip.name in scored}):
            reporter.report_skipped(SrcliError(f"{path}: is constant or has no valid pixels to score"))
        conditions = EvaluationConditions(
            self.dataset.title, self._degradation_name, self.data_range, summarize_alignment(chips)
        )
        is_complete = len(scored) == len(chips)
        # Real pairs can be recognized as the published ones only if bicubic's PSNR on those is known.
        degradations = ("bicubic", REAL_PAIRS) if dataset_name in BICUBIC_LUMA_PSNR else ("bicubic",)
        is_comparable = is_complete and self._degradation_name in degradations and not chips[0].read_options.bands
        rows = summarize_results(
            image_results, self.predictors, conditions, dataset_name if is_comparable else None, worker_count
        )
        comparisons = [comparison for outcome in outcomes for comparison in outcome.comparisons]
        return Evaluation(rows, image_results, comparisons)

    @property
    def _degradation_name(self) -> str:
        return self.degradation or self.dataset.degradation or "bicubic"

    def _score_chip(self, loaded: LoadedChip, scale: int, with_preview: bool) -> Evaluation:
        chip, hr, metadata = loaded.chip, loaded.hr, loaded.metadata
        lr = loaded.lr or degrade_raster(
            hr, metadata, scale, parse_degradation(self._degradation_name), self.dataset.get_seed(chip)
        )
        interior = find_frame_interior(hr.data) if self.exclude_frames and hr.valid_mask is None else None
        # The degradation blends the frame into the adjacent low-resolution pixels, so those are excluded too.
        reference = ReferenceImage(
            hr, lr, metadata, scale, self.protocol, self.data_range, interior and interior.pad(-scale)
        )
        if reference.is_empty:
            return Evaluation()
        image_results, previews, names = [], {}, loaded.metadata.get_band_names(loaded.chip.read_options.bands)
        detail = PairDetailScorer(loaded) if chip.lr_source else None

        def record_result(label: str, scored: str, result: Array, seconds: float = 0) -> None:
            with prefix_errors(f"the result of {label}"):
                score = reference.compute_score(result)
            bands = {names[number - 1]: psnr for number, psnr in score.bands.items()}
            directory = str(PurePosixPath(chip.name).parent)
            detail_gain = detail.compute_gain(result) if detail else math.nan
            statistics = bool(interior), lr.window.area, seconds, detail_gain
            image_results.append(
                ImageResult(chip.name, directory, label, scale, reference.protocol, scored, score, bands, *statistics)
            )
            if with_preview:
                previews[f"{label}, {score.psnr:.2f} dB"] = result

        for predictor in (predictor for predictor in self.predictors if predictor.scale == scale):
            start_time = time.perf_counter()
            result = upscale_image(predictor, lr, metadata, is_constrained=not self.network_alone)
            scored = "network" if self.network_alone else "pipeline"
            record_result(predictor.model.label, scored, result.data, time.perf_counter() - start_time)
            if self.save_directory:
                self._save_prediction(get_save_directory(self.save_directory, predictor.model), loaded, result)
        for predictions in self.predictions:
            record_result(predictions.label, "files", predictions.read_prediction(loaded))
        if not with_preview:
            return Evaluation(image_results=image_results)
        hr = hr.crop(lr.window.scale(scale))
        window = find_most_detailed_window(hr, PREVIEW_CROP_SIZE)
        comparison = render_error_comparison(f"{chip.name}, x{scale}", previews, hr, metadata, window)
        return Evaluation(image_results=image_results, comparisons=[comparison])

    def _save_prediction(self, directory: Path, loaded: LoadedChip, prediction: RasterData) -> None:
        name, metadata = loaded.chip.name, loaded.metadata.crop_and_scale(prediction.window)
        is_whole_image = name in self.dataset.images
        base = strip_suffix(name) if is_whole_image and self._stem_counts[strip_suffix(name).casefold()] == 1 else name
        write_chip(directory / (base + select_lossless_format(prediction, metadata).suffixes[0]), prediction, metadata)

    @cached_property
    def _stem_counts(self) -> Counter[str]:
        return Counter(strip_suffix(name).casefold() for name in self.dataset.images)
