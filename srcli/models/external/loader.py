"""Dispatches on the format of an external weights file."""

from functools import lru_cache
from pathlib import Path

from srcli.errors import SrcliError
from srcli.models.architectures.base import Network, isolate_torch_state
from srcli.models.card import FileFormat, ModelCard, TrustedModuleName
from srcli.models.external import module, onnx, spandrel


@lru_cache(32)
def probe_card(file_format: FileFormat, path: Path, file_version: object, name: TrustedModuleName | None) -> ModelCard:
    """Return a card for an external weights file, measured by running the model.

    Args:
        file_format: The file's format.
        path: The file.
        file_version: Part of the cache key, so that a modified file is probed again.
        name: The user's class, for the format "module".

    Raises:
        SrcliError: The file is invalid, or the model is unsupported.
    """
    with isolate_torch_state():
        try:
            if name:
                return module.probe_card(path, name)
            return onnx.probe_card(path) if file_format == "onnx" else spandrel.probe_card(path)
        except ValueError as error:
            raise SrcliError(f"srcli cannot run it: {error}") from error


def open_network(file_format: FileFormat, path: Path, card: ModelCard) -> Network:
    """Return the network in the `file_format` file at `path`, which `card` describes; raise SrcliError if invalid."""
    if file_format == "onnx":
        return onnx.OnnxNetwork(path, card)
    return spandrel.open_network(path) if file_format == "spandrel" else module.open_network(path, card)
