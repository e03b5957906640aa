"""Builds networks from their settings, loads models of any file format, and saves weights files."""

import inspect
import threading
from functools import lru_cache
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save

from srcli.errors import Parameter, SrcliError, UsageError, prefix_errors
from srcli.models.architectures.base import Bicubic, Network, isolate_torch_state
from srcli.models.architectures.baselines.awsrn import AWSRN
from srcli.models.architectures.baselines.carn import CARN
from srcli.models.architectures.baselines.drcn import DRCN
from srcli.models.architectures.baselines.drrn import DRRN
from srcli.models.architectures.baselines.edsr import EDSR
from srcli.models.architectures.baselines.lapsrn import LapSRN
from srcli.models.architectures.baselines.lgcnet import LGCNet
from srcli.models.architectures.baselines.memnet import MemNet
from srcli.models.architectures.baselines.msrn import MSRN
from srcli.models.architectures.baselines.srcnn import SRCNN
from srcli.models.architectures.baselines.vdsr import VDSR
from srcli.models.architectures.baselines.wdsr import WDSR
from srcli.models.architectures.drdan import DRDAN
from srcli.models.architectures.gammnet import GAMMNet
from srcli.models.backends.base import Backend
from srcli.models.backends.quantization import is_int8_available
from srcli.models.backends.selection import AdaptiveInt8Backend, select_backend, should_default_to_int8
from srcli.models.card import ModelCard, Settings
from srcli.models.external import loader, module
from srcli.models.guided.network import Guided
from srcli.models.multi_date.network import MultiDate
from srcli.models.registry import Model, is_module_name
from srcli.runtime.devices import PRECISIONS, explain_gpu_fallback, select_device, select_precision
from srcli.storage import write_atomically

BASELINES = SRCNN, VDSR, LGCNet, LapSRN, EDSR, WDSR, DRCN, DRRN, MemNet, CARN, MSRN, AWSRN
ARCHITECTURES: dict[str, type[Network]] = {
    network.__name__.lower(): network for network in (DRDAN, GAMMNet, Guided, MultiDate, *BASELINES, Bicubic)
}
SETTING_RANGES = {
    "blocks": (1, 100),
    "units": (1, 16),
    "layers": (3, 64),
    "recursions": (1, 64),
    "width": (4, 256),
    "date_width": (4, 256),
    "wide": (4, 1024),
}
BACKEND_CACHE_SIZE = 8
_LOADING_LOCK = threading.Lock()


def complete_settings(architecture: str, settings: Settings) -> Settings:
    """Return `settings` with the defaults of `architecture` added, so that a card does not depend on later defaults.

    Raises:
        UsageError: A setting is unknown or out of range.
        SrcliError: The architecture is unknown.
    """
    if is_module_name(architecture):
        return module.complete_settings(architecture, settings)
    if architecture not in ARCHITECTURES:
        raise SrcliError(f"this release has no architecture {architecture!r}; upgrade srcli")
    parameters = inspect.signature(ARCHITECTURES[architecture]).parameters
    defaults = {name: parameter.default for name, parameter in parameters.items() if name != "scale"}
    for name, value in settings.items():
        if name not in defaults:
            raise UsageError(f"{architecture} has no setting {name!r}; it has {', '.join(defaults)}")
        if isinstance(defaults[name], bool):
            if value not in (True, False):
                raise UsageError(f"{name} must be true or false, not {value}")
        elif isinstance(value, bool) or not SETTING_RANGES[name][0] <= value <= SETTING_RANGES[name][1]:
            raise UsageError("{} must be a number from {} to {}, not {}".format(name, *SETTING_RANGES[name], value))
    return defaults | settings


def build_network(architecture: str, scale: int, settings: Settings) -> Network:
    """Return a randomly initialized network.

    Args:
        architecture: A key of ARCHITECTURES, or a TrustedModuleName.
        scale: The upscaling factor.
        settings: Constructor arguments, which `complete_settings` validates.

    Raises:
        SrcliError: The architecture or a setting is invalid.
    """
    settings = complete_settings(architecture, settings)
    if is_module_name(architecture):
        return module.build_network(architecture, scale, settings)
    return ARCHITECTURES[architecture](scale, **settings)


def load_network(model: Model) -> Network:
    """Return a new network for `model`, in fp32 and eval mode on the CPU; raise SrcliError if its file is invalid."""
    with prefix_errors(model.label), isolate_torch_state():
        if model.path and model.file_format != "srcli":
            network = loader.open_network(model.file_format, model.path, model.card)
        else:
            network = _load_native_network(model)
        if not all(parameter.sum().isfinite() for parameter in network.parameters()):
            raise SrcliError("its weights are not all finite numbers")
    return network.eval().requires_grad_(False)


def _load_native_network(model: Model) -> Network:
    network = build_network(model.card.architecture, model.scale, model.card.settings)
    if model.path:
        try:
            network.unwrapped.load_state_dict(load_file(model.path))
        except SafetensorError as error:
            raise SrcliError("is truncated or damaged; copy it again") from error
        except RuntimeError as error:
            raise SrcliError("its tensors do not fit the network that its card describes") from error
    return network


def save_network(network: Network, card: ModelCard, path: Path) -> None:
    """Write a weights file atomically.

    Args:
        network: Its parameters are stored in fp16 if it `supports_half`. Buffers keep their dtype.
        card: The record for the file's header.
        path: The safetensors file to create or replace.
    """
    half_parameters = dict(network.named_parameters()) if network.supports_half else {}
    tensors = {
        name: tensor.to("cpu", torch.float16 if name in half_parameters else tensor.dtype, copy=True).contiguous()
        for name, tensor in network.unwrapped.state_dict().items()
    }
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(save(tensors, card.to_header()))


def load_backend(model: Model, device: str | torch.device = "auto", precision: str = "auto") -> Backend:
    """Return the fastest backend for a model. The last BACKEND_CACHE_SIZE are cached and shared between callers.

    Args:
        model: The model to load.
        device: A device, or a value of `--device`.
        precision: A value of `--precision`.

    Raises:
        UsageError: The device or precision is unknown, or the model does not support it.
        SrcliError: The weights file is invalid, or the device is unavailable.
    """
    with _LOADING_LOCK:
        return _load_cached_backend(model, model.file_version, device, precision)


@lru_cache(BACKEND_CACHE_SIZE)
def _load_cached_backend(model: Model, file_version: object, requested: str | torch.device, precision: str) -> Backend:
    device = select_device(requested) if isinstance(requested, str) else requested
    with isolate_torch_state():
        network = load_network(model)
        backend = select_backend(network, device, _select_dtype(model, network, device, precision))
        if precision == "auto" and should_default_to_int8(model, device):
            backend = AdaptiveInt8Backend(select_backend(load_network(model), device, torch.int8), backend)
    backend.notice = f"{explain_gpu_fallback() if requested == 'auto' else ''} {backend.notice}".strip()
    return backend


def _select_dtype(model: Model, network: Network, device: torch.device, precision: str) -> torch.dtype:
    if precision == "auto":
        return select_precision(precision, device) if network.supports_half else torch.float32
    if precision not in (*PRECISIONS, "int8"):
        raise UsageError(f"there is no precision {precision!r}; choose auto, {', '.join(PRECISIONS)} or int8")
    if precision not in network.precisions:
        # These run alongside another model, for which the precision was requested.
        if model.is_bicubic or model.takes_guides:
            return torch.float32
        raise UsageError(f"{model.label} cannot run in {precision}; choose auto or {', '.join(network.precisions)}")
    if precision != "int8":
        return PRECISIONS[precision]
    if device.type != "cpu" or not is_int8_available():
        remedy = "omit ", Parameter("precision"), ", or on x86 use ", Parameter("device", "cpu")
        raise UsageError("int8 runs only on x86 processors; ", *remedy)
    return torch.int8
