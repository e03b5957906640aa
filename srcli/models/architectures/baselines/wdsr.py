"""WDSR-B (Yu et al., 2018): wide activation, a linear low-rank convolution, and weight normalization."""

from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils.parametrizations import weight_norm

from srcli.models.architectures.base import Network, make_conv
from srcli.models.architectures.baselines.edsr import ResidualBlock

EXPANSION = 6
LOW_RANK = 0.8


def make_wide_block(width: int) -> ResidualBlock:
    """Return a WDSR-B residual block of `width` channels."""
    wide, narrow = EXPANSION * width, int(LOW_RANK * width)
    return ResidualBlock(
        weight_norm(make_conv(width, wide, 1)),
        nn.ReLU(),
        weight_norm(make_conv(wide, narrow, 1)),
        weight_norm(make_conv(narrow, width, 3)),
    )


class WDSR(Network):
    """The wide-activation super-resolution network."""

    def __init__(self, scale: int, blocks: int = 20, width: int = 64) -> None:
        """Build the layers.

        Args:
            scale: The upscaling factor.
            blocks: The number of blocks.
            width: The number of feature channels.
        """
        super().__init__(scale)
        self.head = weight_norm(make_conv(3, width, 3))
        self.blocks = nn.Sequential(*(make_wide_block(width) for _ in range(blocks)))
        self.tail = weight_norm(make_conv(width, 3 * scale**2, 3))
        self.skip = weight_norm(make_conv(3, 3 * scale**2, 5))

    def forward(self, x: Tensor) -> Tensor:
        """Return the upscaled images for `x` (N, 3, H, W)."""
        x = x - 0.5
        return F.pixel_shuffle(self.tail(self.blocks(self.head(x))) + self.skip(x), self.scale) + 0.5
