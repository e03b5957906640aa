"""The public interface: `srcli.list_models`, `srcli.load_network` and `srcli.export`."""

import os
import re
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

from srcli.api import options
from srcli.api.arguments import to_local_path
from srcli.api.options import Option, PathLike
from srcli.api.signatures import public_function
from srcli.errors import Parameter, UsageError
from srcli.models import registry
from srcli.models.registry import ARCHITECTURE_SPECS, DEFAULT_MODEL
from srcli.progress import Record

if TYPE_CHECKING:
    from torch import nn


def list_models() -> list[Record]:
    """List the shipped models and the architectures that can be trained.

    Returns:
        The model card of each shipped model at each scale, then the `name`, `architecture`, `summary` and `settings` of
        each architecture that ships no weights. Every dict also has the booleans `ready` (it has weights), `default`
        and `trainable`.
    """
    rows = [asdict(model.card) | {"ready": True} for model in registry.list_models()]
    shipped = {row["name"] for row in rows}
    rows += [
        {"name": name, "ready": False} | asdict(spec)
        for name, spec in ARCHITECTURE_SPECS.items()
        if name not in shipped
    ]
    return [
        row | {"default": row["name"] == DEFAULT_MODEL, "trainable": row["name"] in ARCHITECTURE_SPECS} for row in rows
    ]


@public_function
def load_network(model: options.ModelName = DEFAULT_MODEL, scale: options.ModelScale = None) -> "nn.Module":
    """Load a model as a new PyTorch module: in fp32, on the CPU, in eval mode, with gradients enabled.

    Returns:
        A module that maps (N, 3, H, W) in [0, 1] to (N, 3, H * scale, W * scale), without the tiling and the
        consistency constraints of `upscale`.

    Raises:
        UsageError: There is no such model at that scale.
        SrcliError: The weights file cannot be loaded.
    """
    from srcli.models import loading

    return loading.load_network(registry.find_model(os.fspath(model), scale)).unwrapped.requires_grad_()


@public_function
def export(
    output: Annotated[
        PathLike | None,
        Option("The ONNX file. Default: NAME-xSCALE.onnx in the current directory.", "-o", metavar="FILE"),
    ] = None,
    *,
    model: Annotated[PathLike, Option("A model name or a weights file.", "-m", metavar="MODEL")] = DEFAULT_MODEL,
    scale: options.ModelScale = None,
    overwrite: Annotated[bool, Option("Replace an existing file.")] = False,
) -> Record:
    """Export a model and its card as an ONNX file that accepts any tile size.

    Returns:
        A dict with the keys `output`, `model`, `scale`, `bands`, `halo` and `largest_difference`, which compares the
        ONNX file's result with PyTorch's.

    Raises:
        UsageError: There is no such model, `output` does not end in .onnx, or it exists and `overwrite` is False.
        SrcliError: The `onnx` extra is not installed, or the model cannot be exported.
    """
    selected = registry.find_model(os.fspath(model), scale)
    card = selected.card
    name = re.sub(r"[^\w-]", "-", card.name)
    path = to_local_path("output", output or f"{name}-x{card.scale}.onnx")
    if path.suffix.lower() != ".onnx" or path.is_dir():
        raise UsageError(Parameter("output"), f" must name a file that ends in .onnx, not {str(path)!r}")
    if path.exists() and not overwrite:
        raise UsageError(f"{path} exists; pass ", Parameter("overwrite", True), " to replace it")

    from srcli.models.export import export_onnx

    difference = export_onnx(selected, path)
    return {
        "output": str(path),
        "model": selected.label,
        "scale": card.scale,
        "bands": card.bands,
        "halo": card.halo,
        "largest_difference": difference,
    }
