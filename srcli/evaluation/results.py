"""Per-image scores, and the summary rows that `srcli eval` prints."""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

from srcli.evaluation.protocol import Score, average_ignoring_nan, average_scores
from srcli.evaluation.published import (
    UNPUBLISHED,
    get_published_name,
    get_published_scores,
    select_unimplemented_scores,
)
from srcli.inference.predictor import Predictor
from srcli.iterables import average_by_key, group_by
from srcli.models.flops import count_multiply_adds
from srcli.models.registry import BICUBIC
from srcli.progress import Record
from srcli.version import __version__

MULTIPLY_ADDS_OUTPUT_PIXELS = 1280 * 720
"""Papers count multiply-adds for an output of this many pixels."""


@dataclass(frozen=True)
class ImageResult:
    """The score of one model on one image."""

    image: str
    directory: str
    model: str
    scale: int
    protocol: str
    scored: str
    """`pipeline`, `network`, or `files` for another tool's predictions."""
    score: Score
    band_psnr: dict[str, float]
    """The PSNR of each band, by description or else by its number in the file."""
    has_frame: bool
    pixel_count: int
    seconds: float
    detail_gain: float
    """The detail score of a real pair, and otherwise NaN."""


@dataclass(frozen=True)
class EvaluationConditions:
    """The values that all rows of one evaluation share. The field names are JSON keys."""

    data: str
    degradation: str
    data_range: float | None
    alignment: Record | None


def summarize_results(
    results: Sequence[ImageResult],
    predictors: Sequence[Predictor],
    conditions: EvaluationConditions,
    dataset_name: str | None,
    worker_count: int,
) -> list[Record]:
    """Average per-image results.

    Args:
        results: The results, which must include bicubic's at each scale.
        predictors: The models that were run, for their size and precision.
        conditions: Added to every row.
        dataset_name: The named dataset whose published scores apply, if any.
        worker_count: The number of images that were upscaled concurrently, for the throughput.

    Returns:
        A row for each model at each scale.
    """
    by_label = {(predictor.model.label, predictor.scale): predictor for predictor in predictors}
    groups = group_by(results, lambda result: (result.model, result.scale))
    rows = []
    for (model, scale), group in groups.items():
        predictor, mean = by_label.get((model, scale)), average_scores([result.score for result in group])
        baseline = fmean(result.score.psnr for result in groups[BICUBIC, scale])
        detail_baseline = average_ignoring_nan(result.detail_gain for result in groups[BICUBIC, scale])
        protocol = "+".join(sorted({result.protocol for result in group}))
        published_scores = get_published_scores(dataset_name, protocol, scale, baseline)
        published_name = get_published_name(predictor.model) if predictor else None
        published = published_scores.get(published_name or "", UNPUBLISHED)
        detail_gain = average_ignoring_nan(result.detail_gain for result in group)
        multiply_adds = count_multiply_adds(predictor.model) if predictor else None
        pixel_count, seconds = sum(result.pixel_count for result in group), sum(result.seconds for result in group)
        rows.append(
            {
                "model": model,
                "scale": scale,
                "images": len(group),
                "psnr": mean.psnr,
                "ssim": mean.ssim,
                "sam": mean.sam,
                "ergas": mean.ergas,
                "gain": mean.psnr - baseline,
                "detail_gain": None if math.isnan(detail_gain) else detail_gain - detail_baseline,
                "bands": average_by_key(item for result in group for item in result.band_psnr.items()),
                "classes": _average_by_class(group),
                "parameters": predictor.model.card.parameters if predictor else None,
                "multiply_adds": multiply_adds and round(multiply_adds * MULTIPLY_ADDS_OUTPUT_PIXELS / scale**2),
                "pixels_per_second": worker_count * pixel_count / seconds if predictor else None,
                "precision": predictor.precision if predictor else None,
                "published_psnr": published[0],
                "published_ssim": published[1],
                "published_others": select_unimplemented_scores(published_scores),
                "scored": group[0].scored,
                "protocol": protocol,
                "framed_images": sum(result.has_frame for result in group),
                **vars(conditions),
                "version": __version__,
            }
        )
    return rows


def _average_by_class(results: list[ImageResult]) -> dict[str, Record]:
    """Return the mean scores of `results` by class directory; empty if all images are in one directory."""
    groups = group_by(results, lambda result: result.directory)
    if len(groups) == 1:
        return {}
    common_directory, classes = os.path.commonpath(list(groups)), {}
    for directory, group in groups.items():
        mean = average_scores([result.score for result in group])
        classes[Path(directory).relative_to(common_directory).as_posix()] = {
            "images": len(group),
            "psnr": mean.psnr,
            "ssim": mean.ssim,
        }
    return classes
