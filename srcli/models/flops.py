"""Counts a model's multiply-adds."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from srcli.models.loading import load_network
from srcli.models.registry import Model

INPUT_SIZE = 32


class MultiplyAddCounter(TorchDispatchMode):
    """Sums the multiply-adds of convolutions, matrix products and attention in `total`.

    `torch.utils.flop_counter` has the same formulas, but it imports Triton and torch's compiler, which takes 1.5 s.
    """

    total = 0

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Return False, or else the first operation would import the compiler in order to disable it."""
        return False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None) -> Any:
        result, name = func(*args, **kwargs or {}), func.overloadpacket.__name__
        if name == "convolution":
            images, weight, *_, is_transposed = args[:7]
            self.total += (images if is_transposed else result).numel() * weight[0].numel()
        elif name in ("mm", "bmm", "addmm", "baddbmm"):
            self.total += result.numel() * args[-1].shape[-2]
        elif name.startswith("_scaled_dot_product"):
            query, key, value = args[:3]
            self.total += query.shape[:-1].numel() * key.shape[-2] * (key.shape[-1] + value.shape[-1])
        return result


@torch.inference_mode(False)
@torch.no_grad()
def count_module_multiply_adds(module: nn.Module, images: Tensor) -> int:
    """Return the multiply-adds in the convolutions and matrix products of `module(images)`."""
    with MultiplyAddCounter() as counter:
        module(images)
    return counter.total


def count_multiply_adds(model: Model) -> int | None:
    """Return the multiply-adds of `model` per input pixel, without reparameterization, as papers count them.

    The result is None for bicubic, for an ONNX graph, and for a model whose cost depends on its guides or dates.
    """
    if model.is_bicubic or model.takes_guides or model.takes_dates or not model.has_torch_module:
        return None
    network = load_network(model)
    size = network.requirements.round_size(INPUT_SIZE)
    images = torch.zeros(1, model.band_count, size, size)
    return round(count_module_multiply_adds(network.traceable, images) / size**2) or None
