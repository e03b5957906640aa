"""`srcli eval --dataset probav`: ESA's benchmark of multi-date super-resolution, whose pairs are real."""

import csv
import io
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import numpy as np
from PIL import Image

from srcli.data.chips import map_skipping_errors
from srcli.errors import Parameter, SrcliError, UsageError, prefix_errors
from srcli.evaluation.config import EvaluationConfig
from srcli.evaluation.evaluator import select_models
from srcli.evaluation.metrics import CPSNR_MAX_SHIFT, compute_cpsnr
from srcli.evaluation.published import PUBLISHED_CAVEAT
from srcli.evaluation.tables import Table, escape_formula, format_number
from srcli.inference.executor import TileExecutor, allocate_workers, upscale_image
from srcli.inference.fusion import DateFusion
from srcli.inference.plan import ScenePlan
from srcli.inference.predictor import Predictor
from srcli.inference.tiling import ScaleFactor
from srcli.iterables import select_evenly
from srcli.models.registry import BICUBIC
from srcli.progress import Record, Reporter
from srcli.raster.data import Array, RasterData
from srcli.raster.metadata import Band, RasterMetadata
from srcli.raster.readers.base import ArrayReader, ReadOptions
from srcli.raster.readers.time_series import TimeSeriesReader
from srcli.version import __version__

SCALE = 3
PEAK_VALUE = 65535
VALIDATION_SCENE_COUNTS = {"NIR": 170, "RED": 176}
VALIDATION_DIRECTORY = "val"
SOURCE = "github.com/EscVM/RAMS, in probav_data/"
PUBLISHED_CPSNR = {
    "Bicubic": {"NIR": 45.12, "RED": 47.63},
    "HighRes-net": {"NIR": 47.55, "RED": 49.75},
    "DeepSUM": {"NIR": 47.84, "RED": 50.00},
    "DeepSUM++": {"NIR": 47.93, "RED": 50.08},
    "RAMS": {"NIR": 48.23, "RED": 50.17},
    "RAMS, mean of 20 orders": {"NIR": 48.51, "RED": 50.44},
}
"""On the validation scenes, from the table in the RAMS repository."""


@dataclass(frozen=True)
class ProbavScene:
    """The 300 m frames of one scene, clearest first, and its 100 m reference. Each is one band with its clear mask."""

    frames: list[RasterData]
    reference: RasterData

    @classmethod
    def from_directory(cls, directory: Path) -> "ProbavScene":
        """Return the scene of the files LRnnn.png, QMnnn.png, HR.png and SM.png in `directory`.

        Raises:
            OSError: A file is missing or unreadable.
            SrcliError: There is no frame, or the images' shapes or data types are not those of the dataset.
        """

        def read_masked(name: str, mask_name: str) -> RasterData:
            with Image.open(directory / name) as image, Image.open(directory / mask_name) as mask:
                values, valid_mask = np.array(image), np.array(mask) > 0
            if values.dtype != np.uint16 or values.shape != valid_mask.shape:
                raise SrcliError(f"{name} must be a 16-bit grayscale image of the size of {mask_name}")
            return RasterData(values[None], valid_mask[None])

        reference = read_masked("HR.png", "SM.png")
        frames = [read_masked(path.name, f"QM{path.name[2:]}") for path in sorted(directory.glob("LR*.png"))]
        if {frame.window.scale(SCALE) for frame in frames} != {reference.window}:
            raise SrcliError(f"must have LR*.png frames that are all 1/{SCALE} of the size of HR.png")
        if not reference.crop(reference.window.pad(-2 * CPSNR_MAX_SHIFT)).full_mask.any():
            raise SrcliError("has no clear pixel in SM.png")
        return cls(sorted(frames, key=lambda frame: -frame.full_mask.sum()), reference)


class SceneResult(NamedTuple):
    """The score of one model on one scene. The field names are CSV columns."""

    scene: str
    band: str
    model: str
    dates: int
    cpsnr: float


def evaluate_probav(config: EvaluationConfig, reporter: Reporter) -> tuple[list[Record], list[SceneResult]]:
    """Score models by cPSNR on the validation scenes. A single-image model gets only the clearest frame.

    Args:
        config: The options.
        reporter: Receives progress and skipped scenes.

    Returns:
        A row for each model and band, and the result of each model on each scene.

    Raises:
        UsageError: An option does not apply to this dataset, or `config.data` is not one directory.
        SrcliError: No scene can be scored.
    """
    if config.scales not in ([], [SCALE]):
        raise UsageError(f"PROBA-V's pairs are x{SCALE}; omit ", Parameter("scale"))
    if len(config.data) != 1 or not config.data[0].is_dir():
        raise UsageError("PROBA-V is not downloaded; point ", Parameter("data"), f" at a copy of {SOURCE}")
    models, (directories, is_validation) = select_models(config.models, [SCALE]), _find_scenes(config.data[0])
    directories = select_evenly(directories, config.limit)
    predictors = [Predictor.load(model, config.device, config.precision) for model in models]

    def score_scene(directory: Path) -> list[SceneResult]:
        reporter.advance()
        with prefix_errors(directory):
            scene = ProbavScene.from_directory(directory)
        reference, results = scene.reference, []
        for predictor in predictors:
            prediction, date_count = _upscale_scene(predictor, scene)
            cpsnr = compute_cpsnr(prediction[0], reference.data[0], reference.full_mask[0], PEAK_VALUE)
            results.append(SceneResult(directory.name, directory.parent.name, predictor.model.label, date_count, cpsnr))
        return results

    reporter.start_task("Scoring", len(directories), "scenes")
    with allocate_workers(predictors, len(directories)) as worker_count:
        scenes = list(map_skipping_errors(score_scene, directories, reporter.report_skipped, worker_count))
    if not (results := [result for scene in scenes for result in scene]):
        raise SrcliError(f"{config.data[0]} has no scene that can be scored")
    return _summarize_results(results, predictors, is_validation), results


def _find_scenes(root: Path) -> tuple[list[Path], bool]:
    """Return the validation scenes under `root`, or else all scenes that have a reference, and which it is."""
    scenes = sorted(path.parent for path in root.resolve().rglob("HR.png"))
    if not scenes:
        raise SrcliError(f"{root} has no scene with an HR.png; point ", Parameter("data"), f" at a copy of {SOURCE}")
    validation_scenes = [scene for scene in scenes if scene.parent.parent.name == VALIDATION_DIRECTORY]
    return validation_scenes or scenes, bool(validation_scenes)


def _upscale_scene(predictor: Predictor, scene: ProbavScene) -> tuple[Array, int]:
    """Return the prediction for `scene`, and the number of frames that the model was given."""
    clearest = scene.frames[0]
    if not predictor.model.takes_dates:
        metadata = RasterMetadata(clearest.window.height, clearest.window.width, clearest.data.dtype, (Band(),))
        # Every clear pixel of the reference is scored, so the frame's own masked pixels need values too.
        return upscale_image(predictor, RasterData(clearest.data), metadata).data, 1
    readers = {str(index): ArrayReader(frame, ReadOptions(labels=False)) for index, frame in enumerate(scene.frames)}
    # The reference is from a different day than the frames, so the output shows their composite.
    series = TimeSeriesReader(readers, "0", is_composite=True)
    factor = ScaleFactor.from_scalar(SCALE)
    fusion = DateFusion.from_metadata(predictor, series.metadata, series)
    plan = ScenePlan(series.metadata, series.read, factor, [predictor], predictor.device, fusion=fusion)
    return TileExecutor.from_plan(plan).upscale_scene(plan).data, len(series.dates)


def _summarize_results(results: list[SceneResult], predictors: list[Predictor], is_validation: bool) -> list[Record]:
    rows = []
    for band in sorted({result.band for result in results}):
        baseline = fmean(result.cpsnr for result in results if (result.band, result.model) == (band, BICUBIC))
        for predictor in predictors:
            group = [result for result in results if (result.band, result.model) == (band, predictor.model.label)]
            cpsnr = fmean(result.cpsnr for result in group)
            is_complete = is_validation and len(group) == VALIDATION_SCENE_COUNTS.get(band)
            rows.append(
                {
                    "model": predictor.model.label,
                    "scale": SCALE,
                    "data": "PROBA-V validation" if is_validation else "PROBA-V (not the validation scenes)",
                    "band": band,
                    "images": len(group),
                    "dates": fmean(result.dates for result in group),
                    "cpsnr": cpsnr,
                    "gain": cpsnr - baseline,
                    "precision": predictor.precision,
                    "published": {name: scores[band] for name, scores in PUBLISHED_CPSNR.items() if is_complete},
                    "version": __version__,
                }
            )
    return rows


def build_probav_table(rows: list[Record]) -> Table:
    """Return the `rows` from `evaluate_probav` as a table with a line for each model, then the published ones."""
    bands, records = {row["band"]: row for row in rows}, dict[object, Record]()
    empty = dict.fromkeys(["Model", *(f"{band}{suffix}" for band in bands for suffix in ("", " gain"))], "")
    for row in rows:
        record = records.setdefault(row["model"], empty | {"Model": row["model"]})
        record[row["band"]] = format_number(row["cpsnr"], ".2f")
        record[f"{row['band']} gain"] = "" if row["model"] == BICUBIC else format_number(row["gain"], "+.2f")
    for band, row in bands.items():
        for name, cpsnr in row["published"].items():
            records.setdefault((name, "published"), empty | {"Model": f"{name}, published"})[band] = f"{cpsnr:.2f}"
    notes = [
        f"cPSNR in dB is ESA's score: the best PSNR over shifts of up to {CPSNR_MAX_SHIFT} pixels, on clear pixels, "
        "with the mean error removed. Bicubic and other single-image models get the clearest frame, "
        "and multi-date models get all frames.",
        PUBLISHED_CAVEAT
        if any(row["published"] for row in rows)
        else "Published figures are shown for a band only if all of its validation scenes are scored.",
    ]
    counts = " and ".join(f"{row['images']} {band}" for band, row in bands.items())
    return Table.from_records(f"{rows[0]['data']}: {counts} scenes, x{SCALE}", list(records.values()), notes)


def format_probav_csv(results: list[SceneResult]) -> str:
    """Return CSV text with a line for each of `results`."""
    text = io.StringIO()
    lines = ([*map(escape_formula, result[:3]), result.dates, f"{result.cpsnr:.6f}"] for result in results)
    csv.writer(text).writerows([SceneResult._fields, *lines])
    return text.getvalue()
