"""LapSRN (Lai et al., 2017): each level of a pyramid upsamples the image and adds a predicted residual.

The paper's levels double the size. Three is no power of two, so x3 is a single level that triples it.
"""

import torch
from torch import Tensor, nn

from srcli.models.architectures.base import Network, make_conv, make_conv_relu

NEGATIVE_SLOPE = 0.2


def make_transposed_conv(channels: int, stride: int) -> nn.ConvTranspose2d:
    """Return an upsampler of `channels` by `stride`, initialized as bilinear: 4x4 at x2, and 5x5 at x3."""
    size = 2 * stride - stride % 2
    layer = nn.ConvTranspose2d(channels, channels, size, stride, padding=(size - stride) // 2, bias=False)
    bilinear = 1 - (torch.arange(size) - (size - 1) / 2).abs() / stride
    layer.weight.data.copy_(torch.eye(channels)[:, :, None, None] * bilinear.outer(bilinear))
    return layer


class PyramidLevel(nn.Module):
    """One level of the pyramid, with a feature branch and an image branch."""

    def __init__(self, step: int, layers: int, width: int) -> None:
        """Build the layers.

        Args:
            step: The level's upscaling factor.
            layers: The number of convolutions.
            width: The number of feature channels.
        """
        super().__init__()
        self.embed = nn.Sequential(*(make_conv_relu(width, width, 3, NEGATIVE_SLOPE) for _ in range(layers)))
        self.enlarge_features = nn.Sequential(make_transposed_conv(width, step), nn.LeakyReLU(NEGATIVE_SLOPE))
        self.enlarge_image = make_transposed_conv(3, step)
        self.residual = make_conv(width, 3, 3, gain=0.1)

    def forward(self, image: Tensor, features: Tensor) -> tuple[Tensor, Tensor]:
        """Return `image` upsampled with its predicted residual added, and `features` upsampled."""
        features = self.enlarge_features(self.embed(features))
        return self.enlarge_image(image) + self.residual(features), features


class LapSRN(Network):
    """The Laplacian pyramid super-resolution network."""

    def __init__(self, scale: int, layers: int = 10, width: int = 64) -> None:
        """Build the layers.

        Args:
            scale: The upscaling factor.
            layers: The number of convolutions.
            width: The number of feature channels.
        """
        super().__init__(scale)
        self.head = make_conv_relu(3, width, 3, NEGATIVE_SLOPE)
        self.blocks = nn.ModuleList(PyramidLevel(step, layers, width) for step in ((2, 2) if scale == 4 else (scale,)))

    def forward(self, x: Tensor) -> Tensor:
        """Return the upscaled images for `x` (N, 3, H, W)."""
        image = x - 0.5
        features = self.head(image)
        for level in self.blocks:
            image, features = level(image, features)
        return image + 0.5
