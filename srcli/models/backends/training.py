"""Differentiable forward passes for training. In fp32 on a CPU, they use Winograd convolution in both directions."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from srcli.models.architectures.base import Network
from srcli.models.architectures.drdan import DRDAN, DualAttentionBlock
from srcli.models.architectures.gammnet import GAMMNet
from srcli.models.backends.reparameterization import (
    compute_reparameterized_output,
    reparameterize_fusion,
    stack_linear_terms,
)
from srcli.models.backends.winograd_conv import MAX_KERNEL_SIZE, WinogradConv, compute_weight_gradient, is_supported
from srcli.models.multi_date.network import FusionInputs, MultiDate


def run_training_forward(
    network: Network, lr: Tensor, allow_reparameterization: bool, dates: FusionInputs | None = None
) -> tuple[Tensor, Tensor | None]:
    """Run the fastest differentiable forward pass.

    Args:
        network: The network in training.
        lr: Its input batch.
        allow_reparameterization: Whether DRDAN may use its reparameterized tail.
        dates: The other input of a multi-date network.

    Returns:
        The output, and the last block's features if the architecture lets them grow without bound.
    """
    if not isinstance(network, DRDAN | GAMMNet):
        with _select_mode(lr):
            return network(lr), None
    features = compute_features(network, lr, dates)
    with _select_mode(lr):
        if isinstance(network, DRDAN) and allow_reparameterization and len(lr) > 1:
            return compute_reparameterized_output(network, lr, features), features
        return network.compute_output(lr, features), features


def compute_features(network: DRDAN | GAMMNet, lr: Tensor, dates: FusionInputs | None = None) -> Tensor:
    """Return the output of the last block of `network` for the batch `lr`, and for `dates` if it takes them."""
    with _select_mode(lr):
        features = network.head(lr - 0.5)
        if isinstance(network, MultiDate) and dates:
            features = features + network.fusion(dates)[0]
        if not (isinstance(network, DRDAN) and network.is_complete and supports_winograd(lr)):
            return network.blocks(features)
        for block in network.blocks:
            assert isinstance(block, DualAttentionBlock)
            conv1, bias1, conv2 = stack_linear_terms(*reparameterize_fusion(block))
            first, linear = F.conv2d(features, conv1, bias1, padding=1).chunk(2, 1)
            features = block.apply_attention(features, linear + F.conv2d(first.relu(), conv2, padding=1))
        return features


def supports_winograd(lr: Tensor) -> bool:
    """Return whether a network would compute on the batch `lr` in fp32 on the CPU."""
    return lr.is_cpu and lr.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")


def _select_mode(lr: Tensor) -> AbstractContextManager[object]:
    return _WinogradMode() if supports_winograd(lr) else nullcontext()


class _WinogradMode(TorchFunctionMode):
    """Runs the convolutions that suit it by Winograd's method."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        return (_convolve if func is F.conv2d else func)(*args, **kwargs or {})


def _convolve(input: Tensor, weight: Tensor, bias: Tensor | None = None, *arguments: Any, **options: Any) -> Tensor:
    """Compute `F.conv2d`, whose parameter names these are."""
    if input.ndim == 4 and weight.shape[3] <= MAX_KERNEL_SIZE and is_supported(weight, *arguments, **options):
        return _Convolution.apply(input, weight, bias)
    return F.conv2d(input, weight, bias, *arguments, **options)


class _Convolution(torch.autograd.Function):
    """`WinogradConv` with a backward pass."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        # Autograd forbids in-place operations on a view that a custom function returns.
        return WinogradConv(weight, bias)(x).detach()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), (d_output,) = ctx.saved_tensors, gradients
        needs_x, needs_weight, needs_bias = ctx.needs_input_grad
        return (
            WinogradConv(weight.transpose(0, 1).flip(2, 3))(d_output) if needs_x else None,
            compute_weight_gradient(x, d_output, weight.shape[3]) if needs_weight else None,
            d_output.permute(0, 2, 3, 1).sum((0, 1)).sum(0) if needs_bias else None,
        )
