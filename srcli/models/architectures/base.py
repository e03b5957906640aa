"""The base class and the layer factories of all architectures."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from srcli.models.card import InputRequirements
from srcli.resampling import upsample_bicubic


def make_conv(in_channels: int, out_channels: int, kernel_size: int, gain: float | None = None) -> nn.Conv2d:
    """Return a zero-padded convolution that preserves the height and width.

    Args:
        in_channels: The number of input channels.
        out_channels: The number of output channels.
        kernel_size: The odd side of the kernel.
        gain: If given, scales the initial weights and zeroes the bias, to start a residual branch near zero.
    """
    layer = nn.Conv2d(in_channels, out_channels, kernel_size, padding=kernel_size // 2)
    if gain is not None and layer.bias is not None:
        layer.weight.data *= gain
        layer.bias.data.zero_()
    return layer


def make_conv_relu(in_channels: int, out_channels: int, kernel_size: int, negative_slope: float = 0) -> nn.Sequential:
    """Return a convolution and a ReLU with He initialization, without which a deep plain stack's signal vanishes.

    Args:
        in_channels: The number of input channels.
        out_channels: The number of output channels.
        kernel_size: The odd side of the kernel.
        negative_slope: If nonzero, the activation is a leaky ReLU with this slope.
    """
    layer = make_conv(in_channels, out_channels, kernel_size, gain=1)
    nn.init.kaiming_normal_(layer.weight, a=negative_slope)
    return nn.Sequential(layer, nn.LeakyReLU(negative_slope) if negative_slope else nn.ReLU())


def convolve_without_tf32(images: Tensor, layer: nn.Conv2d) -> Tensor:
    """Return `layer(images)` in true fp32. By default cuDNN rounds the operands to the 11 bits of TF32."""
    if images.is_cpu:
        return layer(images)
    geometry = layer.stride, layer.padding, layer.dilation, False, (0, 0), layer.groups
    options = {"benchmark": False, "deterministic": True, "cudnn_enabled": True, "allow_tf32": False}
    return torch.ops.aten._convolution(images, layer.weight, layer.bias, *geometry, **options)


class Network(nn.Module):
    """A module whose `forward` maps images (N, 3, H, W) in [0, 1] to (N, 3, H * scale, W * scale)."""

    precisions: tuple[str, ...] = ("fp32", "fp16", "bf16")
    """The precisions in which a backend can run it."""
    body_prefixes: tuple[str, ...] = ("head", "blocks")
    """The name prefixes of the tensors that do not depend on the scale."""
    supports_half = True
    """Whether half precision is known to preserve its quality, so that `auto` may select it."""
    requirements = InputRequirements()
    """What `traceable` requires of its input. `forward` accepts any size."""

    def __init__(self, scale: int) -> None:
        """Store the upscaling factor `scale`."""
        super().__init__()
        self.scale = scale

    @property
    def unwrapped(self) -> nn.Module:
        """The module whose `state_dict` a weights file stores."""
        return self

    @property
    def traceable(self) -> nn.Module:
        """The module that is traced for export and for counting operations."""
        return self.unwrapped

    def get_post_pooling_layers(self) -> list[nn.Module]:
        """Return the layers whose input is the result of global pooling."""
        return [layer for name, layer in self.named_modules() if name.endswith(".squeeze")]

    @torch.no_grad()
    def load_pretrained(self, pretrained: "Network") -> None:
        """Copy the tensors of `pretrained` that match in name and shape; only the body's if its scale differs."""
        state = self.unwrapped.state_dict()
        for name, tensor in pretrained.unwrapped.state_dict().items():
            is_transferable = pretrained.scale == self.scale or name.startswith(self.body_prefixes)
            if is_transferable and name in state and state[name].shape == tensor.shape:
                state[name].copy_(tensor)


class Bicubic(Network):
    """MATLAB's bicubic interpolation, as a network without parameters."""

    precisions = ("fp32",)
    supports_half = False

    def forward(self, x: Tensor) -> Tensor:
        """Return the images `x` upsampled by `scale`."""
        return upsample_bicubic(x, self.scale)


class PrivateGeneratorMode(TorchFunctionMode):
    """Gives random initializers a private generator. `fork_rng` would also rewind the draws of other threads."""

    RANDOM_FUNCTIONS = ("uniform_", "normal_", "kaiming_uniform_", "rand", "randn", "randint", "randperm")

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        is_random = getattr(func, "__name__", "") in self.RANDOM_FUNCTIONS
        return func(*args, **(kwargs or {}) | ({"generator": torch.Generator()} if is_random else {}))


@contextmanager
def isolate_torch_state() -> Iterator[None]:
    """Build networks without changing the caller's random state or inheriting its inference and autocast modes."""
    with torch.inference_mode(False), torch.no_grad(), torch.autocast("cpu", enabled=False), PrivateGeneratorMode():
        yield
