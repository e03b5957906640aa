"""AWSRN (Wang et al., 2019): wide residual units and output branches, every sum of which has learned weights."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils.parametrizations import weight_norm

from srcli.models.architectures.base import Network, make_conv

BRANCH_SIZES = (3, 5, 7, 9)


def make_normalized_conv(in_channels: int, out_channels: int, kernel_size: int = 3) -> nn.Module:
    """Return a weight-normalized `make_conv(in_channels, out_channels, kernel_size)`."""
    return weight_norm(make_conv(in_channels, out_channels, kernel_size))


class WeightedResidual(nn.Module):
    """A residual connection with a learned weight on each path."""

    def __init__(self, *layers: nn.Module) -> None:
        """Use `layers` as the residual branch."""
        super().__init__()
        self.branch = nn.Sequential(*layers)
        self.shares = nn.Parameter(torch.ones(2))

    def forward(self, x: Tensor) -> Tensor:
        """Return the output features for the features `x`."""
        return self.shares[0] * x + self.shares[1] * self.branch(x)


class ConcatenatedOutputs(nn.Sequential):
    """A sequence that returns the outputs of all its layers, concatenated."""

    def forward(self, x: Tensor) -> Tensor:
        """Return the output features for the features `x`."""
        return torch.cat([x := unit(x) for unit in self], 1)


def make_local_fusion_block(width: int, wide: int, units: int) -> WeightedResidual:
    """Return a block of `units` residual units, each of `width` channels expanded to `wide`."""
    stack = (
        WeightedResidual(make_normalized_conv(width, wide), nn.ReLU(), make_normalized_conv(wide, width))
        for _ in range(units)
    )
    return WeightedResidual(ConcatenatedOutputs(*stack), make_normalized_conv(units * width, width))


class AWSRN(Network):
    """The adaptive weighted super-resolution network."""

    def __init__(self, scale: int, blocks: int = 4, units: int = 4, width: int = 32, wide: int = 128) -> None:
        """Build the layers.

        Args:
            scale: The upscaling factor.
            blocks: The number of blocks.
            units: The number of units in each block.
            width: The number of feature channels.
            wide: The number of channels in a unit's wide activation.
        """
        super().__init__(scale)
        subpixels = 3 * scale**2
        self.head = make_normalized_conv(3, width)
        self.blocks = nn.Sequential(*(make_local_fusion_block(width, wide, units) for _ in range(blocks)))
        self.branches = nn.ModuleList(make_normalized_conv(width, subpixels, size) for size in BRANCH_SIZES)
        self.shares = nn.Parameter(torch.full((len(BRANCH_SIZES),), 1 / len(BRANCH_SIZES)))
        self.skip = make_normalized_conv(3, subpixels)

    def forward(self, x: Tensor) -> Tensor:
        """Return the upscaled images for `x` (N, 3, H, W)."""
        x = x - 0.5
        features, result = self.blocks(self.head(x)), self.skip(x)
        for branch, weight in zip(self.branches, self.shares, strict=True):
            result = result + weight * branch(features)
        return F.pixel_shuffle(result, self.scale) + 0.5
