"""MemNet (Tai et al., 2017), as M6R6: each block gates its own recursions together with all earlier blocks' outputs."""

import torch
from torch import Tensor, nn

from srcli.models.architectures.base import Network, make_conv
from srcli.models.architectures.baselines.drrn import RecursiveUnit, make_activation
from srcli.resampling import upsample_bicubic


class GatedBlock(nn.Module):
    """A recursive unit, and a gate over its short-term and long-term memory."""

    def __init__(self, width: int, recursions: int, long_term_count: int) -> None:
        """Build the layers.

        Args:
            width: The number of feature channels.
            recursions: How many times the shared layers are applied.
            long_term_count: The number of earlier feature maps that the gate receives.
        """
        super().__init__()
        self.recursions = recursions
        self.unit = RecursiveUnit(width, recursions)
        memory_channels = (recursions + long_term_count) * width
        self.gate = nn.Sequential(make_activation(memory_channels), make_conv(memory_channels, width, 1))

    def forward(self, long_term: list[Tensor]) -> Tensor:
        """Return the output features, given `long_term`: the outputs of the head and of all earlier blocks."""
        short_term, state = [], long_term[-1]
        for recursion in range(self.recursions):
            state = state + self.unit(state, recursion)
            short_term.append(state)
        return self.gate(torch.cat(short_term + long_term, 1))


class MemNet(Network):
    """The persistent memory network."""

    def __init__(self, scale: int, blocks: int = 6, recursions: int = 6, width: int = 64) -> None:
        """Build the layers.

        Args:
            scale: The upscaling factor.
            blocks: The number of blocks.
            recursions: How many times the shared layers are applied.
            width: The number of feature channels.
        """
        super().__init__(scale)
        self.head = make_conv(3, width, 3)
        self.blocks = nn.ModuleList(GatedBlock(width, recursions, index + 1) for index in range(blocks))
        self.before_tail = nn.ModuleList(make_activation(width) for _ in range(blocks))
        self.tail = make_conv(width, 3, 3, gain=0.1)
        self.shares = nn.Parameter(torch.full((blocks,), 1 / blocks))

    def forward(self, x: Tensor) -> Tensor:
        """Return the upscaled images for `x` (N, 3, H, W)."""
        result = upsample_bicubic(x, self.scale)
        long_term = [self.head(result - 0.5)]
        for block, activate, weight in zip(self.blocks, self.before_tail, self.shares / self.shares.sum(), strict=True):
            long_term.append(block(long_term))
            result = result + weight * self.tail(activate(long_term[-1]))
        return result
