"""CARN (Ahn et al., 2018): a cascade of blocks, each of which is a cascade of residual units."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from srcli.models.architectures.base import Network, make_conv
from srcli.models.architectures.baselines.edsr import make_residual_block, make_subpixel_upsampler


class Cascade(nn.Module):
    """After each stage, a 1x1 convolution merges the input with the outputs of all stages so far."""

    def __init__(self, stage: Callable[[], nn.Module], count: int, width: int) -> None:
        """Build the layers.

        Args:
            stage: Builds one stage.
            count: The number of stages.
            width: The number of feature channels.
        """
        super().__init__()
        self.stages = nn.ModuleList(stage() for _ in range(count))
        self.merges = nn.ModuleList(make_conv((index + 2) * width, width, 1) for index in range(count))

    def forward(self, x: Tensor) -> Tensor:
        """Return the output features for the features `x`."""
        outputs = [x]
        for stage, merge in zip(self.stages, self.merges, strict=True):
            outputs.append(stage(x))
            x = merge(torch.cat(outputs, 1)).relu()
        return x


class CARN(Network):
    """The cascading residual network."""

    def __init__(self, scale: int, blocks: int = 3, units: int = 3, width: int = 64) -> None:
        """Build the layers.

        Args:
            scale: The upscaling factor.
            blocks: The number of blocks.
            units: The number of units in each block.
            width: The number of feature channels.
        """
        super().__init__(scale)

        def make_block() -> Cascade:
            return Cascade(lambda: nn.Sequential(make_residual_block(width), nn.ReLU()), units, width)

        self.head = make_conv(3, width, 3)
        self.blocks = Cascade(make_block, blocks, width)
        self.enlarge = make_subpixel_upsampler(width, scale, with_relu=True)
        self.tail = make_conv(width, 3, 3)

    def forward(self, x: Tensor) -> Tensor:
        """Return the upscaled images for `x` (N, 3, H, W)."""
        return self.tail(self.enlarge(self.blocks(self.head(x - 0.5)))) + 0.5
