"""The backends of external models."""

import copy
from collections import deque

import torch
from torch import Tensor

from srcli.models.backends.base import Backend
from srcli.models.external.base import ExternalNetwork
from srcli.models.external.onnx import OnnxNetwork
from srcli.runtime.devices import use_mixed_precision


class ExternalBackend(Backend):
    """Gives each concurrent call its own copy of the module, since some modules mutate themselves in `forward`."""

    memory_format = torch.contiguous_format

    def __init__(self, network: ExternalNetwork, device: torch.device, dtype: torch.dtype) -> None:
        """Move `network` to `device`, to run with autocast to `dtype`."""
        super().__init__(network, device, dtype)
        self.notice = network.requirements.notice
        self._idle_copies: deque[torch.nn.Module] = deque()

    def __call__(self, images: Tensor) -> Tensor:
        """Return the upscaled `images` in fp32."""
        try:
            network = self._idle_copies.pop()
        except IndexError:
            network = copy.deepcopy(self.network)
        with use_mixed_precision(self.device, self.dtype):
            output = network(images).float()
        self._idle_copies.append(network)
        return output


class OnnxBackend(Backend):
    """ONNX Runtime. Its inputs and outputs are on the CPU, wherever it computes."""

    def __init__(self, network: OnnxNetwork, device: torch.device) -> None:
        """Run `network` on `device` if the runtime has a provider for it, and otherwise on the CPU."""
        super().__init__(network, torch.device("cpu"), torch.float32)
        is_on_gpu = device.type == "cuda" and network.move_to_gpu(device.index)
        self.name = f"ONNX Runtime on {device}" if is_on_gpu else "ONNX Runtime"
        self.notice = network.requirements.notice
        if is_on_gpu:
            self.notice += f" The network runs on {device}."
        elif device.type == "cuda":
            self.notice += " The GPU is not in use: for that, install onnxruntime-gpu in place of onnxruntime."
