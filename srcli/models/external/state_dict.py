"""Reads a state_dict from an untrusted file."""

import pickle
import warnings
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

from srcli.errors import SrcliError

STATE_DICT_KEYS = ("params_ema", "params", "state_dict", "model_state_dict", "model")
"""The keys under which training frameworks store the weights, in order of preference."""


def read_state_dict(path: Path) -> dict[str, Any]:
    """Return the tensors in the file at `path` without executing code, as spandrel's reader would for TorchScript.

    Raises:
        SrcliError: The file is damaged, has no state_dict, or cannot be read without executing code.
    """
    try:
        if path.suffix.lower() == ".safetensors":
            return load_file(path)
        with path.open("rb") as file, warnings.catch_warnings(action="ignore"):
            is_legacy_pickle = file.peek().startswith(pickle.PROTO)
            checkpoint = torch.load(file, "cpu", weights_only=True)
    except PermissionError:
        raise
    # The unpickler raises many exception types on arbitrary bytes.
    except Exception as error:
        if "TorchScript" in str(error) or (isinstance(error, pickle.UnpicklingError) and "GLOBAL" in str(error)):
            raise SrcliError(
                "holds Python objects as well as weights, and srcli runs no code from a file; save only its state_dict"
            ) from error
        if "not in the zipfile format" in str(error) and is_legacy_pickle:
            raise SrcliError(
                "is in the format from before PyTorch 1.6, which cannot be opened without running its code; "
                "if you trust it, load it in Python and save it again with torch.save"
            ) from error
        raise SrcliError("is truncated or not a weights file; give a whole .safetensors, .pth or .onnx file") from error
    if not isinstance(checkpoint, dict) or not all(isinstance(name, str) for name in checkpoint):
        raise SrcliError("holds no state_dict")
    tensors = next((checkpoint[key] for key in STATE_DICT_KEYS if isinstance(checkpoint.get(key), dict)), checkpoint)
    # DataParallel adds this prefix.
    if all(str(name).startswith("module.") for name in tensors):
        return {name.removeprefix("module."): tensor for name, tensor in tensors.items()}
    return tensors
