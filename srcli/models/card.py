"""The model card: the versioned JSON record in the header of every weights file."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, Self

from srcli.errors import SrcliError, prefix_errors
from srcli.records import RecordFormat

HEADER_KEY = "srcli"
SCALES = (2, 3, 4)
"""The scales of shipped and trained models. An external model may have any scale up to MAX_SCALE."""
MAX_SCALE = 16
MAX_SIZE_MULTIPLE = 256
MAX_HALO = 64
MAX_HEADER_BYTES = 1 << 24
REQUIREMENT_SETTINGS = ("shortest_side", "lowest_value", "highest_value", "lowest_output", "highest_output")
"""The fields of InputRequirements that a card stores in `settings`."""

Settings = dict[str, int | bool]
FileFormat = Literal["srcli", "onnx", "spandrel", "module"]
"""Selects the loader of a weights file. "module" is an external state_dict for a class that the user named."""


class TrustedModuleName(str):
    """A `package.module:Class` name that the user typed. One read from a file is a plain str, and is never imported."""


@dataclass(frozen=True)
class InputRequirements:
    """The input sizes and the value range that a network accepts, and the range of its output if that differs."""

    multiple: int = 1
    shortest_side: int = 1
    lowest_value: int = 0
    highest_value: int = 1
    lowest_output: int = 0
    highest_output: int = 0

    @classmethod
    def from_settings(cls, multiple: int, settings: Settings) -> Self:
        """Return the requirements stored in a card's `multiple` and `settings`; raise SrcliError if invalid."""
        requirements = cls(multiple, **{name: settings[name] for name in REQUIREMENT_SETTINGS if name in settings})
        ranges = requirements.input_range, requirements.output_range
        if requirements.shortest_side > MAX_SIZE_MULTIPLE or any(low >= high for low, high in ranges):
            raise SrcliError(f"its model card is damaged: {requirements} is out of range")
        return requirements

    @property
    def input_range(self) -> tuple[int, int]:
        """The values of black and white in the input."""
        return self.lowest_value, self.highest_value

    @property
    def output_range(self) -> tuple[int, int]:
        """The values of black and white in the output."""
        return (self.lowest_output, self.highest_output) if self.highest_output else self.input_range

    @property
    def notice(self) -> str:
        """A message for the user if a value range is not [0, 1], otherwise an empty string."""
        if self.output_range != self.input_range:
            ranges = *self.input_range, *self.output_range
            return "The model takes values from {} to {} and returns {} to {}, so they are rescaled.".format(*ranges)
        if self.input_range == (0, 1):
            return ""
        return f"The model expects values from {self.lowest_value} to {self.highest_value}, so its input is rescaled."

    def round_size(self, size: int) -> int:
        """Return the smallest accepted height or width that is at least `size`."""
        return -(-max(size, self.shortest_side) // self.multiple) * self.multiple

    def to_settings(self) -> Settings:
        """Return the card settings that differ from their defaults."""
        defaults = InputRequirements()
        return {key: getattr(self, key) for key in REQUIREMENT_SETTINGS if getattr(self, key) != getattr(defaults, key)}


@dataclass(frozen=True)
class ModelCard:
    """The stored description of a model. The field names are the JSON keys."""

    name: str
    architecture: str
    scale: int
    halo: int
    """The context that a tile needs on each side, in input pixels."""
    settings: Settings = field(default_factory=dict, hash=False)
    parameters: int = 0
    degradation: str = ""
    training_data: str = ""
    terms: str = ""
    recipe: str = ""
    command: str = ""
    bands: int = 3
    """The number of input channels, which equals the number of output channels."""
    multiple: int = 1
    """The input height and width must be multiples of this. The forward pass pads and crops accordingly."""
    takes_guides: bool = False
    """Whether the model sharpens a band using higher-resolution bands. It then ignores `scale`."""

    def __post_init__(self) -> None:
        if not 1 <= self.scale <= MAX_SCALE or not 0 <= self.halo <= MAX_HALO:
            raise ValueError(f"scale {self.scale} or halo {self.halo} is out of range")
        if self.bands < 1 or not 1 <= self.multiple <= MAX_SIZE_MULTIPLE:
            raise ValueError(f"band count {self.bands} or size multiple {self.multiple} is out of range")

    def to_header(self) -> dict[str, str]:
        """Return the safetensors or ONNX metadata that stores this card."""
        return {HEADER_KEY: CARD_FORMAT.dump(self)}


CARD_FORMAT = RecordFormat(ModelCard, "model card", 2)
"""Format 1 lacks `bands`, `multiple` and `takes_guides`, which then have their defaults."""


def read_card(path: Path) -> ModelCard:
    """Return the card of the weights file at `path`; raise SrcliError if it has no valid card."""
    if card := find_card(path):
        return card
    raise SrcliError(f"{path}: holds no model card; give a file that `srcli train` wrote, such as RUN/best.safetensors")


def read_shipped_card(path: Path) -> ModelCard:
    """Return the card of the shipped weights at `path`, unvalidated: building a pydantic schema slows every command."""
    fields = json.loads(_read_metadata(path)[HEADER_KEY])
    return ModelCard(**{key: value for key, value in fields.items() if key != "format"})


def find_card(path: Path) -> ModelCard | None:
    """Return the card of the file at `path`, or None if it has none; raise SrcliError if the card is damaged."""
    with prefix_errors(path):
        header = _read_metadata(path)
        return CARD_FORMAT.load(header[HEADER_KEY]) if HEADER_KEY in header else None


def _read_metadata(path: Path) -> dict[str, str]:
    """Parse the safetensors header directly: the library imports numpy, a third of the run time of `srcli models`."""
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        try:
            return dict(json.loads(file.read(min(length, MAX_HEADER_BYTES))).get("__metadata__", {}))
        except (ValueError, TypeError, AttributeError):
            return {}
