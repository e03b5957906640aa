"""The run directory: its configuration, checkpoint, and best and last weights. Each file is replaced atomically."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from filelock import FileLock, Timeout
from safetensors import SafetensorError, safe_open
from safetensors.torch import load, save
from torch import Tensor

from srcli.errors import Parameter, SrcliError, prefix_errors
from srcli.records import RecordFormat
from srcli.storage import write_atomically, write_text
from srcli.training.config import TrainConfig, TrainState

CONFIG_FORMAT = RecordFormat(TrainConfig, "run.json", 3)
STATE_FORMAT = RecordFormat(TrainState, "header", 2)


class RunDirectory:
    """Reads and writes the files of the run at `path`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.best_weights = path / "best.safetensors"
        self.last_weights = path / "last.safetensors"
        self._config_path = path / "run.json"
        self._checkpoint_path = path / "checkpoint.safetensors"

    @property
    def has_config(self) -> bool:
        """Whether run.json exists."""
        return self._config_path.exists()

    @property
    def has_weights(self) -> bool:
        """Whether the directory holds a checkpoint or weights that a new run would overwrite."""
        return self._checkpoint_path.exists() or self.best_weights.exists()

    @contextmanager
    def acquire_lock(self) -> Iterator[None]:
        """Create the directory and lock it for the block.

        Raises:
            SrcliError: Another process holds the lock.
        """
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            with FileLock(self.path / ".lock", blocking=False):
                yield
        except Timeout as error:
            raise SrcliError(
                f"{self.path}: another run is training there; choose another with ", Parameter("output")
            ) from error

    def write_config(self, config: TrainConfig) -> None:
        """Write `config` as run.json."""
        write_text(self._config_path, CONFIG_FORMAT.dump(config))

    def read_config(self) -> TrainConfig:
        """Return the contents of run.json.

        Raises:
            SrcliError: The file is missing, invalid, or in a newer format.
        """
        with prefix_errors(self.path):
            if not self.has_config:
                raise SrcliError("holds no run to resume; give the run directory with ", Parameter("output"))
            return CONFIG_FORMAT.load(self._config_path.read_bytes())

    def write_checkpoint(self, state: TrainState, tensors: dict[str, Tensor]) -> None:
        """Write `tensors` as the checkpoint, with `state` in its header."""
        tensors = {
            name: tensor.to("cpu", memory_format=torch.contiguous_format, copy=True) for name, tensor in tensors.items()
        }
        with write_atomically(self._checkpoint_path) as temporary_path:
            temporary_path.write_bytes(save(tensors, {"position": STATE_FORMAT.dump(state)}))

    def read_state(self) -> TrainState:
        """Return the state in the checkpoint's header, or the initial state if there is no checkpoint.

        Raises:
            SrcliError: The checkpoint is invalid, or in a newer format.
        """
        if not self._checkpoint_path.exists():
            return TrainState()
        with prefix_errors(self._checkpoint_path):
            try:
                with safe_open(self._checkpoint_path, framework="pt") as file:
                    return STATE_FORMAT.load(file.metadata()["position"])
            except SafetensorError as error:
                raise SrcliError("is damaged; start a new run with ", Parameter("from_", self.best_weights)) from error

    def read_checkpoint(self) -> tuple[TrainState, dict[str, Tensor]] | None:
        """Return the checkpoint's state and tensors, or None if there is no checkpoint."""
        # Read, not mapped: Windows refuses to replace a file while any tensor still points into it.
        return (self.read_state(), load(self._checkpoint_path.read_bytes())) if self._checkpoint_path.exists() else None
