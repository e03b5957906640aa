"""LGCNet (Lei et al., 2017): the last three of five layers are combined, joining local and wider context."""

import torch
from torch import Tensor, nn

from srcli.models.architectures.base import Network, make_conv, make_conv_relu
from srcli.resampling import upsample_bicubic


class LGCNet(Network):
    """The local-global combined network."""

    def __init__(self, scale: int, width: int = 64) -> None:
        """Build the layers.

        Args:
            scale: The upscaling factor.
            width: The number of feature channels.
        """
        super().__init__(scale)
        self.head = make_conv_relu(3, width, 3)
        self.blocks = nn.ModuleList(make_conv_relu(width, width, 3) for _ in range(4))
        self.combine = make_conv_relu(3 * width, width, 5)
        self.tail = make_conv(width, 3, 3, gain=0.1)

    def forward(self, x: Tensor) -> Tensor:
        """Return the upscaled images for `x` (N, 3, H, W)."""
        upsampled = upsample_bicubic(x, self.scale)
        levels = [self.head(upsampled - 0.5)]
        for block in self.blocks:
            levels.append(block(levels[-1]))
        return upsampled + self.tail(self.combine(torch.cat(levels[-3:], 1)))
