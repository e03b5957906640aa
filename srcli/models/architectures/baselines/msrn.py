"""MSRN (Li et al., 2018): blocks whose 3x3 and 5x5 branches exchange features, and a fusion of all their outputs."""

import torch
from torch import Tensor, nn

from srcli.models.architectures.base import Network, make_conv
from srcli.models.architectures.baselines.edsr import make_subpixel_upsampler


class MultiScaleBlock(nn.Module):
    """Two layers of parallel 3x3 and 5x5 convolutions, with a skip connection."""

    def __init__(self, width: int) -> None:
        """Build the layers for `width` channels."""
        super().__init__()
        self.first, self.second = (nn.ModuleList([make_conv(n, n, 3), make_conv(n, n, 5)]) for n in (width, 2 * width))
        self.merge = make_conv(4 * width, width, 1)

    def forward(self, x: Tensor) -> Tensor:
        """Return the output features for the features `x`."""
        features = x
        for branches in (self.first, self.second):
            features = torch.cat([branch(features) for branch in branches], 1).relu()
        return x + self.merge(features)


class MSRN(Network):
    """The multi-scale residual network."""

    def __init__(self, scale: int, blocks: int = 8, width: int = 64) -> None:
        """Build the layers.

        Args:
            scale: The upscaling factor.
            blocks: The number of blocks.
            width: The number of feature channels.
        """
        super().__init__(scale)
        self.head = make_conv(3, width, 3)
        self.blocks = nn.ModuleList(MultiScaleBlock(width) for _ in range(blocks))
        self.fuse = nn.Sequential(make_conv((blocks + 1) * width, width, 1), make_conv(width, width, 3))
        self.enlarge = make_subpixel_upsampler(width, scale)
        self.tail = make_conv(width, 3, 3)

    def forward(self, x: Tensor) -> Tensor:
        """Return the upscaled images for `x` (N, 3, H, W)."""
        levels = [self.head(x - 0.5)]
        for block in self.blocks:
            levels.append(block(levels[-1]))
        return self.tail(self.enlarge(self.fuse(torch.cat(levels, 1)))) + 0.5
