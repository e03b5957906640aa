"""DRRN (Tai et al., 2017), as B1U25: one residual unit applied 25 times, each time added to the same first features."""

from torch import Tensor, nn

from srcli.models.architectures.base import Network, make_conv
from srcli.resampling import upsample_bicubic


def make_activation(width: int) -> nn.Sequential:
    """Return batch normalization of `width` channels, followed by a ReLU."""
    return nn.Sequential(nn.BatchNorm2d(width), nn.ReLU())


class RecursiveUnit(nn.Module):
    """Two pre-activated convolutions. The recursions share them, but each has its own batch normalization."""

    def __init__(self, width: int, recursions: int) -> None:
        """Build the layers.

        Args:
            width: The number of feature channels.
            recursions: How many times the shared layers are applied.
        """
        super().__init__()
        self.conv1, self.conv2 = make_conv(width, width, 3), make_conv(width, width, 3)
        self.before1, self.before2 = (
            nn.ModuleList(make_activation(width) for _ in range(recursions)) for _ in range(2)
        )

    def forward(self, x: Tensor, recursion: int) -> Tensor:
        """Return the residual for the features `x`, with the normalization of the `recursion` at that index."""
        return self.conv2(self.before2[recursion](self.conv1(self.before1[recursion](x))))


class DRRN(Network):
    """The deep recursive residual network."""

    def __init__(self, scale: int, recursions: int = 25, width: int = 128) -> None:
        """Build the layers.

        Args:
            scale: The upscaling factor.
            recursions: How many times the shared layers are applied.
            width: The number of feature channels.
        """
        super().__init__(scale)
        self.recursions = recursions
        self.head = make_conv(3, width, 3)
        self.blocks = RecursiveUnit(width, recursions)
        self.tail = nn.Sequential(make_activation(width), make_conv(width, 3, 3, gain=0.1))

    def forward(self, x: Tensor) -> Tensor:
        """Return the upscaled images for `x` (N, 3, H, W)."""
        upsampled = upsample_bicubic(x, self.scale)
        features = first = self.head(upsampled - 0.5)
        for recursion in range(self.recursions):
            features = first + self.blocks(features, recursion)
        return upsampled + self.tail(features)
