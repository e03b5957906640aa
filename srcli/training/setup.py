"""Builds the trainer of a new or resumed run from its options and data."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor

from srcli.data.datasets import Dataset, open_dataset
from srcli.data.degradations import parse_degradation
from srcli.data.pairing import REAL_PAIRS, format_alignment, summarize_alignment
from srcli.data.splits import ChipSplit, split_validation
from srcli.errors import Parameter, SrcliError, UsageError, redact_secrets
from srcli.models.registry import GUIDED, MULTI_DATE, MULTI_DATE_ARCHITECTURE, validate_scale
from srcli.progress import Reporter
from srcli.raster.readers.base import ReadOptions
from srcli.training.checkpoint import RunDirectory
from srcli.training.config import DEFAULT_DATASET, ModelConfig, TrainConfig, TrainOptions, get_width
from srcli.training.datamodule import DataModule
from srcli.training.date_datamodule import MultiDateDataModule
from srcli.training.guided_datamodule import GuidedDataModule
from srcli.training.patches import RealPairDataModule, SyntheticPairDataModule
from srcli.training.real_dates import MAX_PATCH_SIZE, find_time_series, load_date_windows
from srcli.training.recipes import RECIPES
from srcli.training.trainer import Hardware, Trainer

CHIP_SIZE = 256
LR_CHECK_COUNT = 32


def start_run(
    options: TrainOptions, command: str, output: Path | None, hardware: Hardware, reporter: Reporter
) -> Trainer:
    """Return the trainer of a new run.

    Args:
        options: The options that the user gave.
        command: The command line to record in the model card.
        output: The run directory, or None for runs/NAME-xSCALE.
        hardware: The device, precision and ranks.
        reporter: Receives progress and messages.

    Raises:
        SrcliError: The options or data are unusable, or the directory already holds a run.
    """
    if options.recipe not in (None, *RECIPES):
        raise UsageError(f"there is no recipe {options.recipe!r}; choose {', '.join(RECIPES)}")
    parse_degradation(options.degradation or "bicubic")
    model_config = ModelConfig.from_options(options)
    if output or not options.coarse:
        _get_unused_directory(output, model_config, options)
    if GUIDED in (model_config.architecture, options.recipe):
        config = _create_guided_config(options, model_config, redact_secrets(command), hardware, reporter)
        directory = _get_unused_directory(output, model_config, options)
        return Trainer(config, directory, _create_guided_datamodule(config, hardware, reporter), hardware, reporter)
    if options.guide:
        raise UsageError(
            f"{model_config.name} takes no ", Parameter("guide"), f"; leave it out, or train the {GUIDED} model"
        )
    if model_config.architecture == MULTI_DATE_ARCHITECTURE or options.recipe == MULTI_DATE:
        options = _resolve_multi_date_options(options, model_config)
    if not options.data and not options.dataset:
        options = replace(options, dataset=DEFAULT_DATASET)
    dataset, chips = _load_chip_split(options, None, reporter)
    if not options.coarse and not options.degradation:
        sample_chips = chips[0][:: -(-len(chips[0]) // LR_CHECK_COUNT)]
        if replaced := dataset.find_replaced_lr_directory(model_config.scale, sample_chips):
            reporter.log_message(
                f"{replaced} differs from the {dataset.degradation} degradation; training on its images as real pairs"
            )
            options = replace(options, coarse=[str(replaced)], scale=model_config.scale)
            dataset, chips = _load_chip_split(options, None, reporter)
    if lr_source := chips[0][0].lr_source:
        model_config = ModelConfig.from_options(replace(options, scale=validate_scale(lr_source.scale)))
    config = _create_config(options, model_config, dataset, chips, redact_secrets(command), hardware)
    directory = _get_unused_directory(output, model_config, options)
    return Trainer(config, directory, _create_datamodule(config, chips, hardware, reporter), hardware, reporter)


def resume_run(
    options: TrainOptions, command: str, output: Path | None, hardware: Hardware, reporter: Reporter
) -> Trainer:
    """Return the trainer of a stored run, at its checkpoint.

    Args:
        options: The options that the user gave.
        command: The command line to record in the model card.
        output: The run directory, or None for runs/NAME-xSCALE.
        hardware: The device, precision and ranks.
        reporter: Receives progress and messages.

    Raises:
        SrcliError: There is no run, its data are unusable, or `options` conflict with it.
    """
    directory = RunDirectory(output or _get_default_directory(ModelConfig.from_options(options), options))
    config = directory.read_config().apply_resume_options(options, redact_secrets(command), directory.read_state())
    if config.architecture == GUIDED:
        return Trainer(config, directory, _create_guided_datamodule(config, hardware, reporter), hardware, reporter)
    _, chips = _load_chip_split(config, config.held_out, reporter)
    return Trainer(config, directory, _create_datamodule(config, chips, hardware, reporter), hardware, reporter)


def _create_datamodule(config: TrainConfig, chips: ChipSplit, hardware: Hardware, reporter: Reporter) -> DataModule:
    if config.batch < hardware.ranks.count:
        raise UsageError(
            f"{hardware.ranks.count} ranks cannot share a batch of {config.batch}; raise ", Parameter("batch")
        )
    if config.recipe == MULTI_DATE:
        windows = _load_real_dates(config, reporter)
        return MultiDateDataModule(config, chips, windows, hardware.device, reporter.report_skipped)
    datamodule_type = RealPairDataModule if config.coarse else SyntheticPairDataModule
    return datamodule_type(config, *chips, hardware.device, reporter.report_skipped)


def _resolve_multi_date_options(options: TrainOptions, model_config: ModelConfig) -> TrainOptions:
    if model_config.architecture != MULTI_DATE_ARCHITECTURE or options.recipe not in (None, MULTI_DATE):
        problem = f"{model_config.name} cannot be trained by the {options.recipe} recipe"
        raise UsageError(
            f"{problem}: {MULTI_DATE} models have their own; change ", Parameter("recipe"), " or ", Parameter("from_")
        )
    for name in ("coarse", "degradation"):
        if getattr(options, name):
            problem = f"{MULTI_DATE} simulates dates, or finds real ones, in "
            raise UsageError(problem, Parameter("data"), "; leave ", Parameter(name), " out")
    return replace(options, recipe=MULTI_DATE, degradation="ortho")


def _load_real_dates(config: TrainConfig, reporter: Reporter) -> list[list[Tensor]]:
    """Return windows of the time series among the run's images, and report which kind of data is used."""
    read_options = _get_read_options(config)
    series = find_time_series(config.data or [], read_options)
    if series and config.patch > MAX_PATCH_SIZE:
        raise UsageError(f"real dates take patches of up to {MAX_PATCH_SIZE} pixels; lower ", Parameter("patch"))
    if windows := load_date_windows(series, read_options):
        found = f"Found {len(series)} time series of {sum(map(len, series))} dates in all"
        reporter.log_message(f"{found}: half of each batch, and validation, predict a held-out date")
    elif series:
        reporter.log_message("The time series are too small or too cloudy to hold out a date; simulating all dates")
    return windows


def _create_guided_config(
    options: TrainOptions, model_config: ModelConfig, command: str, hardware: Hardware, reporter: Reporter
) -> TrainConfig:
    if model_config.architecture != GUIDED or options.recipe not in (None, GUIDED):
        raise UsageError(
            "the guided recipe is for the guided model only, which has no other; leave ", Parameter("recipe"), " out"
        )
    for name in ("dataset", "coarse", "degradation", "scale"):
        if getattr(options, name):
            raise UsageError(
                "guided makes its own pairs from ",
                Parameter("data"),
                ", at every ratio; leave ",
                Parameter(name),
                " out",
            )
    if not options.data:
        raise UsageError("guided learns from scenes with several bands; name some with ", Parameter("data"))
    scenes = _open_scenes(options, options.data, reporter)
    options = replace(options, recipe=GUIDED, degradation="sensor")
    return _create_config(options, model_config, scenes, ([], []), command, hardware)


def _create_guided_datamodule(config: TrainConfig, hardware: Hardware, reporter: Reporter) -> DataModule:
    training = _open_scenes(config, config.data or [], reporter)
    validation = _open_scenes(config, config.val, reporter) if config.val else None
    return GuidedDataModule(config, training, validation, hardware.device, reporter.report_skipped)


def _open_scenes(options: TrainOptions, names: list[str], reporter: Reporter) -> Dataset:
    paths = [Path(name) for name in names]
    return open_dataset(paths, None, "train", reporter, _get_read_options(options), stack=bool(options.stack))


def _get_read_options(options: TrainOptions) -> ReadOptions:
    bands = tuple(options.bands.split(",")) if options.bands else ()
    return ReadOptions(bands, options.nodata, labels=options.labels, guide=tuple(options.guide or ()))


def _get_default_directory(model_config: ModelConfig, options: TrainOptions) -> Path:
    return Path("runs", f"{options.name or model_config.name}-x{model_config.scale}")


def _get_unused_directory(output: Path | None, model_config: ModelConfig, options: TrainOptions) -> RunDirectory:
    directory = RunDirectory(output or _get_default_directory(model_config, options))
    if directory.has_weights:
        raise SrcliError(
            f"{directory.path} already holds a run; continue it with ",
            Parameter("resume"),
            ", or choose another ",
            Parameter("output"),
        )
    return directory


def _create_config(
    options: TrainOptions,
    model_config: ModelConfig,
    dataset: Dataset,
    chips: ChipSplit,
    command: str,
    hardware: Hardware,
) -> TrainConfig:
    recipe, on_gpu = RECIPES[options.recipe or "fast"], hardware.device.type != "cpu"
    pretrained = model_config.pretrained_model
    batch, patch = recipe.get_batch_and_patch_size(on_gpu)
    batch, image_count = options.batch or batch, len({chip.path for chip in chips[0]} or dataset.images)
    training_data = f"{image_count:,} images of {dataset.title}"
    terms, inherited = redact_secrets(options.terms or dataset.terms), None
    if pretrained:
        training_data = _append_inherited(training_data, pretrained.card.training_data, "; before that, ")
        terms = _append_inherited(terms, pretrained.card.terms, " Starting weights: ")
        inherited = None if pretrained.card.degradation == REAL_PAIRS else pretrained.card.degradation
    degradation = options.degradation or inherited or dataset.degradation or "bicubic"
    if degradation == "sensor" and not (options.recipe or options.coarse):
        # Under the fast recipe, a model learns to sharpen smooth single bands until it loses to bicubic on them.
        recipe = RECIPES["robust"]
    default_rate = recipe.get_peak_learning_rate(get_width(model_config.settings), is_finetuning=pretrained is not None)
    resolved: dict[str, Any] = {
        **vars(options),
        **{name: getattr(options, name) or [] for name in ("data", "val", "coarse", "guide")},
        "changes": options.changes or {},
        "model": model_config.model,
        "scale": model_config.scale,
        "degradation": REAL_PAIRS if options.coarse else degradation,
        "recipe": recipe.name,
        "steps": options.steps or (None if options.minutes else recipe.get_step_count(on_gpu, len(chips[0]), batch)),
        "batch": batch,
        "patch": options.patch or patch,
        "rate": options.rate or default_rate,
        "seed": options.seed or 0,
        "name": options.name or model_config.name,
        "terms": terms,
    }
    return TrainConfig(
        **resolved,
        architecture=model_config.architecture,
        settings=model_config.settings,
        training_data=training_data,
        command=f"{pretrained.card.command}\n{command}".strip() if pretrained else command,
        held_out=[chip.name for chip in chips[1]],
        alignment=summarize_alignment([*chips[0], *chips[1]]),
    )


def _append_inherited(own: str, inherited: str, separator: str) -> str:
    return inherited if own in inherited else own + separator + inherited


def _load_chip_split(
    options: TrainOptions, held_out: Sequence[str] | None, reporter: Reporter
) -> tuple[Dataset, ChipSplit]:
    """`held_out` names the validation chips of a run that has begun, which images added since must not change."""
    read_options, align, stack = _get_read_options(options), not options.no_align, bool(options.stack)
    data, val, lr_paths = (
        [Path(name) for name in names or ()] for names in (options.data, options.val, options.coarse)
    )
    dataset = open_dataset(
        data, options.dataset, "train", reporter, read_options, lr_paths, options.scale, align, stack
    )
    training, validation = dataset.split_chips(CHIP_SIZE, reporter.report_skipped)
    named = None
    if val and training:
        scale = training[0].lr_source.scale if training[0].lr_source else None
        validation_dataset = open_dataset(val, None, "test", reporter, read_options, lr_paths, scale, align, stack)
        named = validation_dataset.list_test_chips(CHIP_SIZE, reporter.report_skipped)
    training, validation = split_validation(
        training, validation, seed=options.seed or 0, explicit_validation=named, held_out_names=held_out
    )
    if alignment := summarize_alignment(training + validation):
        reporter.log_message(format_alignment(alignment))
    return dataset, (training, validation)
