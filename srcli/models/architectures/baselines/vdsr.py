"""VDSR (Kim et al., 2016): a deep plain stack that predicts the residual of bicubic upsampling."""

from torch import Tensor, nn

from srcli.models.architectures.base import Network, make_conv, make_conv_relu
from srcli.resampling import upsample_bicubic


class VDSR(Network):
    """The very deep super-resolution network."""

    def __init__(self, scale: int, layers: int = 20, width: int = 64) -> None:
        """Build the layers.

        Args:
            scale: The upscaling factor.
            layers: The number of convolutions.
            width: The number of feature channels.
        """
        super().__init__(scale)
        self.head = make_conv_relu(3, width, 3)
        self.blocks = nn.Sequential(*(make_conv_relu(width, width, 3) for _ in range(layers - 2)))
        self.tail = make_conv(width, 3, 3, gain=0.1)

    def forward(self, x: Tensor) -> Tensor:
        """Return the upscaled images for `x` (N, 3, H, W)."""
        upsampled = upsample_bicubic(x, self.scale)
        return upsampled + self.tail(self.blocks(self.head(upsampled - 0.5)))
