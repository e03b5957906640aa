"""SRCNN (Dong et al., 2016), in its 9-5-5 form."""

from torch import Tensor, nn

from srcli.models.architectures.base import Network, make_conv
from srcli.resampling import upsample_bicubic


class SRCNN(Network):
    """The super-resolution convolutional neural network."""

    def __init__(self, scale: int, width: int = 64) -> None:
        """Build the layers.

        Args:
            scale: The upscaling factor.
            width: The number of feature channels.
        """
        super().__init__(scale)
        self.head = nn.Sequential(make_conv(3, width, 9), nn.ReLU())
        self.blocks = nn.Sequential(make_conv(width, width // 2, 5), nn.ReLU())
        self.tail = make_conv(width // 2, 3, 5)

    def forward(self, x: Tensor) -> Tensor:
        """Return the upscaled images for `x` (N, 3, H, W)."""
        return self.tail(self.blocks(self.head(upsample_bicubic(x, self.scale) - 0.5))) + 0.5
