"""DRCN (Kim et al., 2016): one wide layer applied recursively, with a weighted mean of the predictions."""

import torch
from torch import Tensor, nn

from srcli.models.architectures.base import Network, make_conv, make_conv_relu
from srcli.resampling import upsample_bicubic


class DRCN(Network):
    """The deeply recursive convolutional network."""

    def __init__(self, scale: int, recursions: int = 16, width: int = 256) -> None:
        """Build the layers.

        Args:
            scale: The upscaling factor.
            recursions: How many times the shared layers are applied.
            width: The number of feature channels.
        """
        super().__init__(scale)
        self.head = nn.Sequential(make_conv_relu(3, width, 3), make_conv_relu(width, width, 3))
        # Identity initialization, as in the paper, keeps the recursion stable.
        recursive = make_conv(width, width, 3, gain=0)
        recursive.weight.data[:, :, 1, 1] = torch.eye(width)
        self.blocks = nn.Sequential(recursive, nn.ReLU())
        self.tail = nn.Sequential(make_conv_relu(width, width, 3), make_conv(width, 3, 3, gain=0.1))
        self.shares = nn.Parameter(torch.full((recursions,), 1 / recursions))

    def forward(self, x: Tensor) -> Tensor:
        """Return the upscaled images for `x` (N, 3, H, W)."""
        result = upsample_bicubic(x, self.scale)
        features = self.head(result - 0.5)
        for weight in self.shares / self.shares.sum():
            features = self.blocks(features)
            result = result + weight * self.tail(features)
        return result
