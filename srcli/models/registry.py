"""The model descriptor, and the lookup of models by name or path. Importing this module does not import torch."""

import re
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Self

from srcli.errors import Parameter, UsageError, prefix_errors
from srcli.models.card import SCALES, FileFormat, ModelCard, Settings, TrustedModuleName, find_card, read_shipped_card

DEFAULT_MODEL = "sensor"
PAPER_MODEL = "drdan"
BICUBIC = "bicubic"
GUIDED = "guided"
MULTI_DATE, MULTI_DATE_ARCHITECTURE = "multi-date", "multidate"
DEFAULT_SCALE = 2
MODULE_NAME_PATTERN = r"[^\W\d][\w.]*:[^\W\d][\w.]*"

_PACKAGE = Path(__file__).parents[1]
# A wheel has the directory inside the package; a checkout has it next to the package.
WEIGHTS_DIRECTORY = _PACKAGE / "weights" if (_PACKAGE / "weights").is_dir() else _PACKAGE.parent / "weights"


@dataclass(frozen=True)
class Model:
    """The descriptor of any model: shipped, trained by the user, external, guided, multi-date or bicubic.

    Callers read its properties and pass it to `load_backend` or `load_network`. Only those depend on `file_format`.
    """

    card: ModelCard
    """The stored record, which also has the provenance. An external file's card is measured by probing."""
    path: Path | None = None
    """The weights file, or None for bicubic."""
    file_format: FileFormat = "srcli"

    @classmethod
    def from_bicubic(cls, scale: int) -> Self:
        """Return the bicubic baseline at `scale`."""
        return cls(ModelCard(BICUBIC, BICUBIC, scale, halo=2))

    @property
    def name(self) -> str:
        """The name that all scales of this model share."""
        return self.card.name

    @property
    def scale(self) -> int:
        """The upscaling factor of one forward pass."""
        return self.card.scale

    @property
    def halo(self) -> int:
        """The context that a tile needs on each side, in input pixels."""
        return self.card.halo

    @property
    def band_count(self) -> int:
        """The number of bands in one forward pass."""
        return self.card.bands

    @property
    def takes_guides(self) -> bool:
        """Whether the model sharpens low-resolution bands using higher-resolution ones."""
        return self.card.takes_guides

    @property
    def takes_dates(self) -> bool:
        """Whether the model fuses several acquisitions. It also accepts a single one."""
        return self.card.architecture == MULTI_DATE_ARCHITECTURE

    @property
    def is_bicubic(self) -> bool:
        """Whether the model is plain interpolation, without a network."""
        return self.card.architecture == BICUBIC

    @property
    def has_torch_module(self) -> bool:
        """Whether the network is a torch module, whose operations can be counted."""
        return self.file_format != "onnx"

    @property
    def is_trainable(self) -> bool:
        """Whether the card names an architecture that `build_network` can instantiate for fine-tuning."""
        return self.file_format in ("srcli", "module")

    @property
    def is_shipped(self) -> bool:
        """Whether the model is part of the package."""
        return self.path is None or self.path.parent == WEIGHTS_DIRECTORY

    @property
    def label(self) -> str:
        """The value of `--model` that selects this model."""
        if isinstance(self.card.architecture, TrustedModuleName):
            return f"{self.card.architecture}@{self.path}"
        return self.name if self.is_shipped else str(self.path)

    @property
    def file_version(self) -> object:
        """A cache key that changes whenever the weights file does."""
        return self.path and get_file_version(self.path)


@dataclass(frozen=True)
class ArchitectureSpec:
    """An architecture and its settings, which `srcli train` can train from scratch."""

    architecture: str
    summary: str
    settings: Settings = field(default_factory=dict)


ARCHITECTURE_SPECS = {
    "drdan": ArchitectureSpec("drdan", "Deep residual dual-attention network"),
    "drdan-lite": ArchitectureSpec("drdan", "DRDAN with 8 blocks of 32 channels", {"blocks": 8, "width": 32}),
    "gammnet": ArchitectureSpec("gammnet", "Global attention-gated multi-scale memory network"),
    GUIDED: ArchitectureSpec(
        GUIDED,
        "Refines the regression of bands on their guides",
        {"blocks": 5, "width": 32, "context": True, "gains": True},
    ),
    MULTI_DATE: ArchitectureSpec(MULTI_DATE_ARCHITECTURE, "Fuses several dates in front of a DRDAN"),
    "srcnn": ArchitectureSpec("srcnn", "Three layers after bicubic upsampling"),
    "vdsr": ArchitectureSpec("vdsr", "Twenty layers that predict the residual of bicubic"),
    "lgcnet": ArchitectureSpec("lgcnet", "Local-global combined network"),
    "lapsrn": ArchitectureSpec("lapsrn", "Laplacian pyramid network"),
    "edsr": ArchitectureSpec("edsr", "Residual blocks without normalization"),
    "wdsr": ArchitectureSpec("wdsr", "Residual blocks with wide activation"),
    "drcn": ArchitectureSpec("drcn", "Deeply recursive convolutional network"),
    "drrn": ArchitectureSpec("drrn", "Deep recursive residual network"),
    "memnet": ArchitectureSpec("memnet", "Persistent memory network"),
    "carn": ArchitectureSpec("carn", "Cascading residual network"),
    "msrn": ArchitectureSpec("msrn", "Multi-scale residual network"),
    "awsrn": ArchitectureSpec("awsrn", "Adaptive weighted network"),
}


def get_file_version(path: Path) -> tuple[int, ...]:
    """Return a key that changes whenever the file at `path` is modified or replaced."""
    status = path.stat()
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


@cache
def list_models() -> tuple[Model, ...]:
    """Return the shipped models, sorted by name and scale, followed by bicubic at each scale."""
    shipped = [Model(read_shipped_card(path), path) for path in WEIGHTS_DIRECTORY.glob("*.safetensors")]
    return *sorted(shipped, key=lambda model: (model.name, model.scale)), *map(Model.from_bicubic, SCALES)


def is_module_name(name: str) -> bool:
    """Return whether `name` has the form `package.module:Class`."""
    # On Windows, C:weights.pth is a file.
    return bool(re.fullmatch(MODULE_NAME_PATTERN, name)) and not Path(name).is_file()


def split_module_name(name: str) -> tuple[TrustedModuleName | None, Path]:
    """Return the class and the path in `name` (`package.module:Class@FILE`). The class of a plain path is None."""
    module, _, file = name.partition("@")
    if file and is_module_name(module) and not Path(name).is_file():
        return TrustedModuleName(module), Path(file)
    return None, Path(name)


def is_weights_path(name: str) -> bool:
    """Return whether `name` refers to a file and not to a shipped model."""
    return ":" in name or bool(Path(name).suffix) or Path(name).name != name


def validate_scale(scale: int) -> int:
    """Return `scale`; raise UsageError unless it is one of SCALES."""
    if scale not in SCALES:
        raise UsageError(f"there is no scale {scale}; choose {', '.join(map(str, SCALES))}")
    return scale


def find_model(name: str, scale: int | None = None) -> Model:
    """Return the model that `--model` and `--scale` select.

    Args:
        name: A shipped model's name, a weights path, or `package.module:Class@FILE`.
        scale: By default the scale of a weights file, or DEFAULT_SCALE. A guided model ignores it.

    Raises:
        UsageError: The model does not exist, or not at `scale`.
        SrcliError: The weights file is damaged or unsupported.
    """
    first, *_ = models = find_models(name)
    if first.takes_guides:
        return first
    if is_weights_path(name):
        if scale not in (None, first.scale):
            raise UsageError(f"{name} upscales by {first.scale}, not {scale}; omit ", Parameter("scale"))
        return first
    return {model.scale: model for model in models}[validate_scale(DEFAULT_SCALE if scale is None else scale)]


def find_models(name: str) -> list[Model]:
    """Return the model `name` at each of its scales, ascending. `name` and the exceptions are as in `find_model`."""
    if is_weights_path(name):
        return [_read_model_file(name)]
    if models := [model for model in list_models() if model.name == name.lower()]:
        return models
    names = ", ".join(dict.fromkeys(model.name for model in list_models()))
    problem = f"there is no model {name!r}"
    if name in ARCHITECTURE_SPECS:
        problem = f"{name} ships no weights (`srcli train --model {name}` makes them)"
    raise UsageError(f"{problem}; choose {names}, or give the path of a .safetensors, .pth or .onnx file")


def find_architecture_spec(name: str) -> ArchitectureSpec:
    """Return the trainable architecture or user's class `name`; raise UsageError if there is none."""
    if is_module_name(name):
        return ArchitectureSpec(TrustedModuleName(name), "Your own module")
    if name not in ARCHITECTURE_SPECS:
        raise UsageError(
            f"there is no network {name!r} to train; choose {', '.join(ARCHITECTURE_SPECS)}, "
            "name your own as package.module:Class, or fine-tune with ",
            Parameter("from_"),
        )
    return ARCHITECTURE_SPECS[name]


def _read_model_file(name: str) -> Model:
    module, path = split_module_name(name)
    if is_module_name(name):
        raise UsageError(f"{name} needs its weights: give {name}@FILE, or make them with `srcli train --model {name}`")
    if not path.is_file():
        raise UsageError(f"{path}: no such weights file; `srcli models` lists the shipped models")
    is_onnx = path.suffix.lower() == ".onnx"
    card = None if is_onnx else find_card(path)
    if module and (is_onnx or (card and not is_module_name(card.architecture))):
        raise UsageError(f"{path} defines its own architecture; omit {module}@")
    if card and is_module_name(card.architecture) and not module:
        raise UsageError(
            f"{path} is for the Python class {card.architecture}, and srcli imports no code that only a file names; "
            f"if you trust that code, give the model as {card.architecture}@{path}"
        )
    if card:
        return Model(replace(card, architecture=module or card.architecture), path)
    # Only a file without a card needs torch.
    from srcli.models.external.loader import probe_card

    file_format: FileFormat = "onnx" if is_onnx else "module" if module else "spandrel"
    with prefix_errors(path):
        return Model(probe_card(file_format, path, get_file_version(path), module), path, file_format)
