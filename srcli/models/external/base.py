"""Adapts an external module to the `Network` interface: any input size, and values in [0, 1]."""

import torch
from torch import Tensor, nn

from srcli.models.architectures.base import Network
from srcli.models.card import InputRequirements
from srcli.models.probing import UpscaleFunction
from srcli.resampling import mirror_indexes


def pad_to_size(images: Tensor, height: int, width: int) -> Tensor:
    """Return `images` mirrored at the bottom and right up to `height` and `width`. Zeros would bias global pooling."""
    for dim, size in ((2, height), (3, width)):
        if size > images.shape[dim]:
            indexes = mirror_indexes(torch.arange(size, device=images.device), images.shape[dim])
            images = images.index_select(dim, indexes)
    return images


def run_with_requirements(
    upscale: UpscaleFunction, images: Tensor, scale: int, requirements: InputRequirements
) -> Tensor:
    """Pad and rescale images for a network, and undo both on its output.

    Args:
        upscale: The network.
        images: A batch (N, C, H, W) in [0, 1].
        scale: The network's upscaling factor.
        requirements: The sizes and value range that it accepts.

    Returns:
        A batch (N, C, H * scale, W * scale) in [0, 1].
    """
    height, width = images.shape[2:]
    images = pad_to_size(images, requirements.round_size(height), requirements.round_size(width))
    (low, high), (output_low, output_high) = requirements.input_range, requirements.output_range
    output = upscale(images if (low, high) == (0, 1) else images * (high - low) + low)
    if (output_low, output_high) != (0, 1):
        output = (output - output_low) / (output_high - output_low)
    return output[..., : height * scale, : width * scale]


class ExternalNetwork(Network):
    """Wraps a torch module that srcli does not define."""

    body_prefixes = ("",)
    supports_half = False

    def __init__(self, module: nn.Module, scale: int, requirements: InputRequirements) -> None:
        """Wrap `module`, which upscales by `scale` and whose input must meet `requirements`."""
        super().__init__(scale)
        self.module, self.requirements = module, requirements

    @property
    def unwrapped(self) -> nn.Module:
        """The wrapped module."""
        return self.module

    def forward(self, x: Tensor) -> Tensor:
        """Return the upscaled images `x`, which may have any size."""
        return run_with_requirements(self.run_module, x, self.scale, self.requirements)

    def run_module(self, x: Tensor) -> Tensor:
        """Return the module's output for `x`, which already meets the requirements."""
        # The module may call `view`, which fails on channels-last tensors.
        return self.module(x.contiguous())

    def get_post_pooling_layers(self) -> list[nn.Module]:
        """Return no layers, since the module's structure is unknown."""
        return []
