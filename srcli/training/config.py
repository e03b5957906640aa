"""A run's options, its resolved configuration, and its state. Their field names are stored keys."""

import math
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Self

from srcli.errors import Parameter, UsageError
from srcli.models.card import Settings
from srcli.models.loading import complete_settings
from srcli.models.registry import (
    DEFAULT_SCALE,
    GUIDED,
    PAPER_MODEL,
    Model,
    find_architecture_spec,
    is_module_name,
    is_weights_path,
    split_module_name,
    validate_scale,
)
from srcli.progress import Record
from srcli.training.finetuning import check_weights_compatible, find_pretrained_model


@dataclass(frozen=True)
class LogRow:
    """One row of log.csv."""

    step: int
    seconds: float
    rate: float
    loss: float
    psnr: float
    """The PSNR of the network alone. Both PSNRs are NaN in a row between validations."""
    bicubic_psnr: float


@dataclass
class TrainState:
    """A run's position, which is saved in the checkpoint's header."""

    step: int = 0
    seconds: float = 0
    loss: float = math.nan
    """The mean over the last LOSS_INTERVAL_STEPS steps."""
    lowest_loss: float = math.inf
    best_psnr: float = -math.inf
    recoveries: int = 0
    log: list[LogRow] = field(default_factory=list)

    @property
    def validations(self) -> list[LogRow]:
        """The log rows that have a PSNR."""
        return [row for row in self.log if not math.isnan(row.psnr)]


DEFAULT_DATASET = "ucmerced"
KEYWORDS = {"start": "from_", "changes": "set"}
"""The keywords of `srcli.train` that differ from their keys in run.json."""
RESUMABLE_OPTIONS = ("steps", "minutes", "val_every")
UNSET_VALUES: tuple[object, ...] = (None, [], {})


@dataclass(frozen=True, kw_only=True)
class TrainOptions:
    """The options of `srcli.train` that are stored with a run. None means that the user gave no value."""

    model: str | None = None
    scale: int | None = None
    start: str | None = None
    changes: Settings | None = None
    data: list[str] | None = None
    dataset: str | None = None
    val: list[str] | None = None
    degradation: str | None = None
    recipe: str | None = None
    steps: int | None = None
    minutes: float | None = None
    batch: int | None = None
    patch: int | None = None
    rate: float | None = None
    seed: int | None = None
    name: str | None = None
    terms: str | None = None
    coarse: list[str] | None = None
    no_align: bool | None = None
    guide: list[str] | None = None
    stack: bool | None = None
    bands: str | None = None
    nodata: float | None = None
    labels: bool | None = None
    val_every: int | None = None


@dataclass(frozen=True, kw_only=True)
class TrainConfig(TrainOptions):
    """A run's options with every default resolved. Stored as run.json; with the data, it determines the result."""

    # `field()` removes the inherited default.
    model: str = field()
    scale: int = field()
    degradation: str = field()
    recipe: str = field()
    batch: int = field()
    patch: int = field()
    rate: float = field()
    seed: int = field()
    name: str = field()
    terms: str = field()
    architecture: str
    settings: Settings
    training_data: str
    command: str
    held_out: list[str] | None = None
    """The names of the validation chips. In format 1 it is None, and the seed selects them."""
    alignment: Record | None = None
    """The size of the corrections that registered real pairs."""

    @property
    def is_custom_module(self) -> bool:
        """Whether the network is a user's Python class."""
        return is_module_name(self.architecture)

    def compute_progress(self, step: int, seconds: float) -> float:
        """Return the completed fraction of the run after `step` steps and `seconds` seconds, by the nearer limit."""
        return max(step / (self.steps or math.inf), seconds / 60 / (self.minutes or math.inf))

    def apply_resume_options(self, options: TrainOptions, command: str, state: TrainState) -> Self:
        """Return the configuration with which this run resumes.

        Args:
            options: The options given with `resume`. They may change only RESUMABLE_OPTIONS.
            command: The resuming command, which the model card records if it changes the run's length.
            state: The state in the checkpoint.

        Raises:
            UsageError: Another option differs, the new length is already reached, or a Python class was not named.
        """
        for name, requested in asdict(options).items():
            stored = getattr(self, name)
            if name in RESUMABLE_OPTIONS or requested in (*UNSET_VALUES, stored) or str(requested) == str(stored):
                continue
            keyword = KEYWORDS.get(name, name)
            if stored in UNSET_VALUES:
                raise UsageError("the run began without ", Parameter(keyword), "; resume without that option")
            raise UsageError(
                "the run began with ", Parameter(keyword, stored), f", not {requested}; resume without that option"
            )
        config = replace(self, val_every=options.val_every or self.val_every)
        # The run directory may be untrusted, so a class that it names is imported only if the user names it too.
        for module in (self.is_custom_module and self.architecture, split_module_name(self.start or "")[0]):
            if module and module not in (options.model, split_module_name(options.start or "")[0]):
                raise UsageError(
                    f"the run uses the Python class {module}; if you trust it, add ", Parameter("model", module)
                )
        if self.is_custom_module:
            config = replace(config, architecture=find_architecture_spec(self.architecture).architecture)
        if options.steps in (None, self.steps) and options.minutes in (None, self.minutes):
            return config
        config = replace(config, steps=options.steps, minutes=options.minutes, command=f"{self.command}\n{command}")
        if config.compute_progress(state.step, state.seconds) >= 1:
            raise UsageError(
                f"the run has already taken {state.step:,} steps in {state.seconds / 60:.3g} minutes; ",
                Parameter("steps" if options.steps else "minutes"),
                " counts from its start, so give more",
            )
        return config


@dataclass(frozen=True)
class ModelConfig:
    """The network that a new run trains, and the model that initializes it."""

    model: str
    name: str
    architecture: str
    settings: Settings
    scale: int
    pretrained_model: Model | None

    @classmethod
    def from_options(cls, options: TrainOptions) -> Self:
        """Return the network that `options` describe.

        Raises:
            UsageError: The model, its settings or the scale are unknown, or the pretrained weights do not fit.
        """
        pretrained = find_pretrained_model(options.start, options.scale) if options.start else None
        if pretrained and not options.model:
            name, architecture, settings = pretrained.card.name, pretrained.card.architecture, pretrained.card.settings
            model = architecture if is_module_name(architecture) else name
        else:
            model = options.model or (GUIDED if options.guide else PAPER_MODEL)
            spec = find_architecture_spec(model)
            name, architecture, settings = model.rpartition(":")[2], spec.architecture, spec.settings
        settings = complete_settings(architecture, settings | (options.changes or {}))
        if pretrained:
            check_weights_compatible(pretrained, architecture, settings)
        scale = options.scale if options.scale is not None else pretrained.card.scale if pretrained else DEFAULT_SCALE
        return cls(model, name, architecture, settings, validate_scale(scale), pretrained)


def get_width(settings: Settings) -> int:
    """Return the channel count in `settings`. The default, 64, selects the lower learning rates of wide networks."""
    return settings.get("width", 64)


def resolve_pretrained_path(start: str, model: str | None) -> str:
    """Return the weights name `start` with an absolute path, prefixed by `model` if that is a Python class."""
    module, path = split_module_name(start)
    if not is_weights_path(start) or not path.is_file():
        return start
    class_name = module or (model if model and is_module_name(model) else None)
    return f"{class_name}@{path.resolve()}" if class_name else str(path.resolve())


def resolve_paths(paths: list[Path] | None) -> list[str] | None:
    """Return `paths` as absolute strings, or None if there are none."""
    return [str(path.resolve()) for path in paths] if paths else None
