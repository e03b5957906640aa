"""The public interface: `srcli.check`."""

import datetime
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import asdict, replace
from typing import TYPE_CHECKING, Annotated

from srcli.api import options
from srcli.api.arguments import build_read_options, to_list, to_report_path
from srcli.api.options import Option, PathLike, Paths
from srcli.api.signatures import public_function
from srcli.errors import Parameter, UsageError, prefix_errors, redact_secrets
from srcli.models.registry import DEFAULT_SCALE, GUIDED, MULTI_DATE, Model, find_models, is_weights_path, list_models
from srcli.progress import Record, Reporter
from srcli.storage import write_text

if TYPE_CHECKING:
    from srcli.raster.readers.base import RasterReader

MAX_PROBED_FILES = 16


@public_function
def check(
    scene: Annotated[
        Paths,
        Option(
            "A file, a satellite product, a URL or a directory of bands; or several dates.",
            metavar="SCENE",
            is_argument=True,
        ),
    ],
    *,
    model: Annotated[
        Paths | None, Option("A model name or a weights file. Default: every shipped model.", "-m", metavar="MODEL")
    ] = None,
    scale: options.ModelScale = None,
    reference: Annotated[
        PathLike | None,
        Option("A higher-resolution image of the same area to score against, on any grid.", metavar="IMAGE"),
    ] = None,
    multi_date: Annotated[
        bool, Option("The inputs are dates of one area: also score their fusion. Requires `reference`.")
    ] = False,
    date: Annotated[
        str | datetime.date | None,
        Option("With `multi_date`: the date to show, as a day, an input's name or composite. Default: the clearest."),
    ] = None,
    degradation: Annotated[
        str | Iterable[str] | None,
        Option("Without `reference`: how the scene is downsampled. Default: ortho if it is georeferenced."),
    ] = None,
    bands: options.Bands = None,
    guide: options.Guides = None,
    stack: options.Stack = False,
    nodata: options.Nodata = None,
    class_band: options.ClassBands = None,
    labels: options.Labels = None,
    report: options.Report = None,
    device: options.Device = "auto",
    precision: options.Precision = "auto",
    threads: options.Threads = None,
    progress: options.ProgressHandler = None,
) -> Record:
    """Compare models on a scene, and recommend one.

    With `reference`, windows of the scene are upscaled by each model and compared with that image. Without it, they are
    downsampled first and compared with the originals, which gives gains several times larger than real ones.

    Returns:
        A dict with the keys `input`, `scale`, `windows`, `recommended`, `note`, `models`, `lanczos`, `guided`,
        `reference` and `date`. Each entry of `models` has that model's gain over bicubic, and the time and disk space
        that it would take.

    Raises:
        UsageError: An argument is invalid, or the weights files differ in scale.
        SrcliError: An image cannot be read, no window can be scored, or `reference` cannot be registered.
    """
    _validate_test_options(reference, degradation, multi_date, date)

    from srcli.evaluation.check import ModelChecker
    from srcli.evaluation.reference import ReferenceScorer
    from srcli.evaluation.reference_matching import open_time_series
    from srcli.evaluation.report import REFERENCE_CAVEAT, SYNTHETIC_CAVEAT, render_check_page
    from srcli.evaluation.synthetic import SceneSample, SyntheticScorer
    from srcli.inference.config import InferenceConfig
    from srcli.inference.predictor import Predictor
    from srcli.jobs.series import list_dates, open_dates
    from srcli.raster.factory import open_raster
    from srcli.raster.readers.time_series import COMPOSITE

    inputs, reporter = to_list(scene), Reporter(progress)
    report_path = to_report_path("report", report, ".html") if report else None
    files = list_dates(inputs, stack) if multi_date else _list_scene_files(inputs, stack, reporter)
    models, guided_models = _select_models(to_list(model), to_list(scale), multi_date)
    for selected in (*models, *guided_models):
        # Errors of a model, device or precision must not be attributed to the scene.
        Predictor.load(selected, device, precision)
    inference = InferenceConfig(tuple(models), guided_models[0], models[0].scale, device, precision)
    read_options = build_read_options(bands, nodata, class_band, labels, guide, () if multi_date else files[1:])
    read_options = replace(read_options, reads_context_bands=bool(reference))
    record: Record = {"input": redact_secrets(inputs[0]), "date": None, "reference": None, "note": SYNTHETIC_CAVEAT}
    with ExitStack() as cleanup:
        if reference:
            with prefix_errors(reference):
                reference_reader = cleanup.enter_context(open_raster(str(reference), build_read_options(labels=False)))
        reader: RasterReader
        if multi_date:
            dates = open_dates(files, read_options, cleanup)
            reader = series = open_time_series(
                dates, None if date is None else str(date), reference_reader.stored_metadata
            )
            record["date"] = COMPOSITE if series.is_composite else redact_secrets(series.names[0])
            cleanup.enter_context(prefix_errors(series.names[0]))
        else:
            cleanup.enter_context(prefix_errors(inputs[0]))
            reader = cleanup.enter_context(open_raster(files[0], read_options))
        for warning in reader.list_warnings():
            reporter.log_message(warning)
        sample = SceneSample(reader, models[0].scale)
        scorer: ReferenceScorer | SyntheticScorer
        if reference:
            scorer = ReferenceScorer(reader, reference_reader, sample.scale, inference)
            registration = {"input": redact_secrets(str(reference)), **scorer.summarize_registration()}
            record |= {"reference": registration, "note": REFERENCE_CAVEAT}
        else:
            scorer = SyntheticScorer(sample, to_list(degradation), device, precision)
        checker = ModelChecker(sample, inference, guided_models)
        record |= asdict(result := checker.compare_models(scorer, reporter))
        if report_path:
            crops = [scorer.render_crops(result.models)] if isinstance(scorer, ReferenceScorer) else []
            write_text(report_path, render_check_page(record, checker.render_slider(result.recommended), crops))
    return record


def _validate_test_options(reference: object, degradation: object, multi_date: bool, date: object) -> None:
    if reference and degradation:
        problem = " is for a scene that has no "
        raise UsageError(Parameter("degradation"), problem, Parameter("reference"), "; choose one")
    if multi_date and not reference:
        reason = ", because downsampling removes the detail that several dates recover"
        raise UsageError(Parameter("multi_date"), " requires ", Parameter("reference"), reason)
    if date is not None and not multi_date:
        raise UsageError(Parameter("date"), " requires ", Parameter("multi_date"))
    if date == "all":
        raise UsageError("a reference shows one date; give ", Parameter("date"), " a day, an input's name or composite")


def _select_models(names: list[str], scales: list[int], multi_date: bool) -> tuple[list[Model], list[Model]]:
    """Return bicubic and the models `names`, by default all shipped ones, and separately the guided models."""
    from srcli.evaluation.evaluator import select_models

    names = names or list(dict.fromkeys(shipped.card.name for shipped in list_models()))
    if multi_date and not any(find_models(name)[0].takes_dates for name in names):
        names = [*names, MULTI_DATE]
    guided_models = {name: first for name in names if (first := find_models(name)[0]).takes_guides}
    models = select_models([name for name in names if name not in guided_models], scales, [DEFAULT_SCALE])
    if len({model.scale for model in models}) > 1:
        raise UsageError(f"{' and '.join(filter(is_weights_path, names))} differ in scale; check one at a time")
    return models, list(guided_models.values() or find_models(GUIDED))


def _list_scene_files(inputs: list[str], stack: bool, reporter: Reporter) -> list[str]:
    """Return the files of the one scene that `inputs` names. A directory of single-band rasters implies `stack`."""
    from srcli.jobs.combining import list_stack_files
    from srcli.jobs.output_paths import is_image_directory
    from srcli.raster.factory import open_raster

    def is_single_band(name: str) -> bool:
        with prefix_errors(name), open_raster(name) as reader:
            return len(reader.stored_metadata.bands) == 1

    if not inputs:
        raise UsageError("name a scene to check, such as scene.tif")
    files = list_stack_files(inputs, reporter)
    if stack or len(files) == 1:
        return files
    if len(inputs) == 1 and is_image_directory(inputs[0]) and any(map(is_single_band, files[:MAX_PROBED_FILES])):
        return files
    raise UsageError(
        f"check takes one scene, not {len(files)} images; name one, pass ",
        Parameter("stack"),
        " if they are its bands or ",
        Parameter("multi_date"),
        " if they are dates, or score a set of images with `srcli eval`",
    )
