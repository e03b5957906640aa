"""Weights of published architectures, which spandrel detects from the state_dict."""

import warnings
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from srcli.errors import SrcliError
from srcli.models.card import InputRequirements, ModelCard
from srcli.models.external.base import ExternalNetwork
from srcli.models.external.state_dict import read_state_dict
from srcli.models.probing import PROBE_SIZE, measure_scale, probe_halo, summarize_error

UNSUPPORTED_REMEDY = "export it to ONNX, or give it with its class as package.module:Class@FILE"


class TraceableDescriptor(nn.Module):
    """A spandrel descriptor's call without its padding and inference mode, neither of which can be exported."""

    def __init__(self, descriptor: Any) -> None:
        """Wrap the model of `descriptor`. Spandrel has no public accessor for its call function."""
        super().__init__()
        self.module, self._call = descriptor.model, descriptor._call_fn

    def forward(self, x: Tensor) -> Tensor:
        """Return the upscaled images `x`, clamped to [0, 1]."""
        return self._call(self.module, x).clamp(0, 1)


class SpandrelNetwork(ExternalNetwork):
    """Calls spandrel's descriptor, which does the architecture's pre- and postprocessing and clamps the output."""

    def __init__(self, descriptor: Any) -> None:
        """Wrap `descriptor`, a `spandrel.ImageModelDescriptor`."""
        sizes = descriptor.size_requirements
        requirements = InputRequirements(sizes.multiple_of, max(1, sizes.minimum))
        super().__init__(descriptor.model, descriptor.scale, requirements)
        self.descriptor = descriptor
        half_support = {"fp16": descriptor.supports_half, "bf16": descriptor.supports_bfloat16}
        self.precisions = ("fp32", *(name for name, is_supported in half_support.items() if is_supported))

    @property
    def traceable(self) -> nn.Module:
        """The descriptor's call, as an exportable module."""
        return TraceableDescriptor(self.descriptor)

    def run_module(self, x: Tensor) -> Tensor:
        """Return the descriptor's output for `x`, one image at a time."""
        return torch.cat([self.descriptor(image.contiguous()) for image in x.split(1)])


def open_network(path: Path) -> SpandrelNetwork:
    """Return the network in the file at `path`; raise SrcliError if spandrel is missing or does not support it."""
    state_dict = read_state_dict(path)
    try:
        import spandrel
    except ImportError as error:
        raise SrcliError(
            "holds no model card, so srcli did not write it as a model (from a run, give RUN/best.safetensors); "
            "external weights need: pip install spandrel"
        ) from error
    except RuntimeError as error:
        raise SrcliError(
            f"cannot import spandrel ({summarize_error(error)}); install a torchvision for torch {torch.__version__}"
        ) from error
    try:
        with warnings.catch_warnings(action="ignore"):
            descriptor = spandrel.ModelLoader().load_from_state_dict(state_dict)
    except spandrel.UnsupportedModelError as error:
        raise SrcliError(f"holds no model card, and no architecture in spandrel; {UNSUPPORTED_REMEDY}") from error
    except Exception as error:
        raise SrcliError(f"does not fit the architecture that spandrel detected; {UNSUPPORTED_REMEDY}") from error
    if not isinstance(descriptor, spandrel.ImageModelDescriptor):
        raise SrcliError(f"is a model for {descriptor.purpose.lower()}, not for upscaling")
    return SpandrelNetwork(descriptor).eval()


def probe_card(path: Path) -> ModelCard:
    """Return a measured card for the file at `path`; raise SrcliError if the model is unsupported."""
    network = open_network(path)
    band_count = network.descriptor.input_channels
    return ModelCard(
        path.stem,
        f"spandrel {network.descriptor.architecture.id}",
        measure_scale(network, band_count, PROBE_SIZE, PROBE_SIZE),
        probe_halo(network, band_count),
        parameters=sum(parameter.numel() for parameter in network.parameters()),
        bands=band_count,
        multiple=network.requirements.multiple,
    )
