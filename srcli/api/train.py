"""The public interface: `srcli.train` and `srcli.curves`."""

import os
import shlex
from contextlib import nullcontext
from dataclasses import fields
from typing import Annotated, Any

from srcli.api import options
from srcli.api.arguments import (
    KeyValuePairs,
    build_read_options,
    parse_pairs,
    to_local_paths,
    to_output_directory,
    to_report_path,
    validate_pairing,
)
from srcli.api.options import Option, PathLike, Paths
from srcli.api.signatures import get_option_specs, public_function
from srcli.errors import Parameter, SrcliError, UsageError
from srcli.models.card import Settings
from srcli.models.registry import MULTI_DATE, is_module_name, split_module_name
from srcli.progress import Record, Reporter
from srcli.runtime.distributed import SINGLE_PROCESS, init_process_group
from srcli.storage import write_text

BOOLEAN_WORDS = {"true": True, "on": True, "yes": True, "false": False, "off": False, "no": False}


@public_function
def train(
    data: options.Data = None,
    *,
    dataset: options.DatasetName = None,
    coarse: options.LrImages = None,
    no_align: options.NoAlign = False,
    guide: options.Guides = None,
    multi_date: Annotated[
        bool, Option("Train the multi-date model, on dates that are simulated from `data` or found among it.")
    ] = False,
    stack: options.StackDirectories = False,
    bands: options.Bands = None,
    nodata: options.Nodata = None,
    labels: options.Labels = None,
    val: Annotated[Paths | None, Option("Validation images. Default: 5% of the data.", metavar="PATH")] = None,
    val_every: Annotated[
        int | None, Option("The validation interval in steps. Default: 1/20 of the run.", metavar="STEPS", minimum=1)
    ] = None,
    model: Annotated[
        str | None, Option("An architecture, or package.module:Class. Default: drdan, or guided with `guide`.", "-m")
    ] = None,
    scale: Annotated[int | None, Option("2, 3 or 4. Default: 2, or the scale of `from_`.", "-s")] = None,
    output: Annotated[
        PathLike | None, Option("The run directory. Default: runs/MODEL-xSCALE.", "-o", metavar="DIR")
    ] = None,
    from_: Annotated[
        PathLike | None, Option("Fine-tune this model or weights file, of any scale.", metavar="MODEL")
    ] = None,
    set: Annotated[
        KeyValuePairs | None, Option("A setting of the architecture, such as blocks=10.", metavar="KEY=VALUE")
    ] = None,
    recipe: Annotated[
        str | None, Option("fast, robust or paper. Default: fast, or robust for the sensor degradation.")
    ] = None,
    degradation: options.Degradation = None,
    steps: Annotated[int | None, Option("Stop after this many steps.", minimum=1)] = None,
    minutes: Annotated[float | None, Option("Stop after this many minutes.", minimum=0.001)] = None,
    batch: Annotated[int | None, Option("The batch size, summed over all ranks.", minimum=1, maximum=4096)] = None,
    patch: Annotated[int | None, Option("The low-resolution patch size in pixels.", minimum=8, maximum=512)] = None,
    rate: Annotated[float | None, Option("The peak learning rate.", minimum=1e-9)] = None,
    seed: Annotated[int | None, Option("The random seed. Default: 0.")] = None,
    name: Annotated[str | None, Option("The model's name, for its card.")] = None,
    terms: Annotated[str | None, Option("The license terms of the training data, for the model card.")] = None,
    resume: Annotated[bool, Option("Continue the run in `output`; `steps` extends it.")] = False,
    device: options.Device = "auto",
    precision: options.Precision = "auto",
    threads: options.Threads = None,
    distributed: options.Distributed = False,
    command: Annotated[
        str | None,
        Option("The command that the model card records. Default: the equivalent command line.", is_python_only=True),
    ] = None,
    progress: options.ProgressHandler = None,
) -> Record:
    """Train or fine-tune a model. With no options: DRDAN x2 on the training half of UC Merced.

    `set` also takes a mapping.

    Returns:
        A dict with the keys `output` (the run directory), `weights` (the best weights file), `model`, `scale`, `steps`,
        `seconds`, `psnr`, `bicubic_psnr`, `scored`, `alignment` and `rank`.

    Raises:
        UsageError: An argument is invalid, or conflicts with the run that is resumed.
        SrcliError: The data or the run directory cannot be used, or training diverged.
        KeyboardInterrupt: Ctrl-C or SIGTERM stopped the run. A checkpoint has been saved.
    """
    arguments: dict[str, Any] = dict(locals())
    validate_pairing(coarse, degradation, no_align and not resume)

    from srcli.runtime.devices import select_device, select_precision
    from srcli.training.config import KEYWORDS, TrainOptions, resolve_paths, resolve_pretrained_path
    from srcli.training.runner import run_training
    from srcli.training.trainer import Hardware

    # A run stores these in a form that means the same from any working directory.
    for key in ("data", "val", "coarse", "guide"):
        arguments[key] = resolve_paths(to_local_paths(key, arguments[key]))
    arguments |= {
        "from_": resolve_pretrained_path(os.fspath(from_), model) if from_ else None,
        "set": _parse_settings(set) or None,
        "no_align": no_align or None,
        "stack": stack or None,
        "bands": ",".join(build_read_options(bands).bands) or None,
    }
    if multi_date:
        if model not in (None, MULTI_DATE):
            raise UsageError(Parameter("multi_date"), f" trains {MULTI_DATE}; leave ", Parameter("model"), " out")
        # A model to fine-tune has its own settings, so it is checked by the recipe.
        arguments |= {"recipe": recipe or MULTI_DATE, "model": None if from_ or resume else MULTI_DATE}
    train_options = TrainOptions(
        **{field.name: arguments[KEYWORDS.get(field.name, field.name)] for field in fields(TrainOptions)}
    )
    directory = to_output_directory("output", output) if output else None
    torch_device = select_device(device)
    # The activations of a user's own module may overflow in half precision.
    if precision == "auto" and (is_module_name(model or "") or split_module_name(arguments["from_"] or "")[0]):
        precision = "fp32"
    with init_process_group() if distributed else nullcontext(SINGLE_PROCESS) as ranks:
        hardware = Hardware(torch_device, select_precision(precision, torch_device), ranks)
        reporter = Reporter(progress if ranks.is_main_process else None)
        return run_training(train_options, command or _format_command(arguments), directory, resume, hardware, reporter)


@public_function
def curves(
    runs: Annotated[Paths, Option("Run directories, finished or not.", metavar="RUN", is_argument=True)],
    output: Annotated[PathLike, Option("The SVG file.", "-o", metavar="FILE")] = "curves.svg",
) -> Record:
    """Plot the loss and validation curves of several training runs in one chart.

    Returns:
        A dict with the keys `output` and `runs`.

    Raises:
        UsageError: `runs` is empty, or `output` exists and is not an SVG file.
        SrcliError: A directory has no training log.
    """
    from srcli.training.checkpoint import RunDirectory
    from srcli.training.loggers import draw_curves

    directories, path = to_local_paths("runs", runs), to_report_path("output", output, ".svg")
    if not directories:
        raise UsageError("name at least one run directory to plot")
    states = {str(directory): RunDirectory(directory).read_state() for directory in directories}
    for name, state in states.items():
        if not state.log:
            raise SrcliError(f"{name} holds no run that has logged anything yet")
    write_text(path, draw_curves(states))
    return {"output": str(path), "runs": list(states)}


def _parse_settings(pairs: KeyValuePairs | None) -> Settings:
    settings: Settings = {}
    for key, value in parse_pairs("set", pairs).items():
        text = str(value).lower()
        if not (text.isdecimal() or text in BOOLEAN_WORDS):
            raise UsageError(Parameter("set"), f" takes KEY=VALUE with an integer, true or false; {key} is {value!r}")
        settings[key.replace("-", "_")] = int(text) if text.isdecimal() else BOOLEAN_WORDS[text]
    return settings


def _format_command(arguments: dict[str, Any]) -> str:
    """Return the `srcli train` command line that is equivalent to `arguments`."""
    words = ["srcli", "train"]
    for name, spec in get_option_specs(train).items():
        if not spec.option.is_python_only and arguments[name] not in (None, spec.default):
            words += Parameter(name, arguments[name]).to_flags()
    return shlex.join(words)
