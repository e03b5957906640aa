"""EDSR (Lim et al., 2017), in its baseline form, which does not scale its residuals."""

from torch import Tensor, nn

from srcli.models.architectures.base import Network, make_conv


class ResidualBlock(nn.Sequential):
    """A sequence of layers with an identity skip connection."""

    def forward(self, x: Tensor) -> Tensor:
        """Return the output features for the features `x`."""
        return x + super().forward(x)


def make_residual_block(width: int) -> ResidualBlock:
    """Return a convolution, a ReLU and a convolution of `width` channels, with a skip connection."""
    return ResidualBlock(make_conv(width, width, 3), nn.ReLU(), make_conv(width, width, 3))


def make_subpixel_upsampler(width: int, scale: int, with_relu: bool = False) -> nn.Sequential:
    """Return subpixel convolutions that upsample `width` channels by `scale`, each with a ReLU if `with_relu`."""
    layers = nn.Sequential()
    for step in (2, 2) if scale == 4 else (scale,):
        layers.extend([make_conv(width, width * step**2, 3), *[nn.ReLU()] * with_relu, nn.PixelShuffle(step)])
    return layers


class EDSR(Network):
    """The enhanced deep super-resolution network."""

    def __init__(self, scale: int, blocks: int = 20, width: int = 64) -> None:
        """Build the layers.

        Args:
            scale: The upscaling factor.
            blocks: The number of blocks.
            width: The number of feature channels.
        """
        super().__init__(scale)
        self.head = make_conv(3, width, 3)
        self.blocks = nn.Sequential(*(make_residual_block(width) for _ in range(blocks)), make_conv(width, width, 3))
        self.enlarge = make_subpixel_upsampler(width, scale)
        self.tail = make_conv(width, 3, 3)

    def forward(self, x: Tensor) -> Tensor:
        """Return the upscaled images for `x` (N, 3, H, W)."""
        features = self.head(x - 0.5)
        return self.tail(self.enlarge(features + self.blocks(features))) + 0.5
