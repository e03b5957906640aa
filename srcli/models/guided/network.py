"""The network that corrects the closed-form estimate, one band at a time."""

from torch import Tensor, nn
from torch.nn import functional as F

from srcli.models.architectures.base import Network, make_conv
from srcli.models.guided.features import BASE_CHANNELS, CONTEXT_CHANNELS, SCENE_CHANNELS

CORRECTION_CHANNELS, GAIN_CHANNELS = 4, 2


class GatedBlock(nn.Module):
    """A residual block of `width` channels. Its activation is multiplicative, as detail injection is."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.expand, self.reduce = make_conv(width, 2 * width, 3), make_conv(width, width, 1, gain=0.3)

    def forward(self, x: Tensor) -> Tensor:
        """Return the features `x` (N, width, H, W) plus the block's residual."""
        values, gates = self.expand(x).chunk(2, 1)
        return self.reduce(gates.clamp(-1, 1).mul_(values)).add_(x)


class Guided(Network):
    """Predicts a correction for each of the 2 x 2 subpixels of an LR pixel, and gains for the injected detail.

    Args:
        scale: Stored for the model card; one network serves every ratio.
        blocks: Number of residual blocks.
        width: Number of feature channels.
        context: Whether to read the ratio, the band's sharpness and noise, and whether there is a single guide.
        gains: Whether to also read the scene features and predict gains. Without it, the gains are 0.
    """

    def __init__(
        self, scale: int, blocks: int = 4, width: int = 24, context: bool = False, gains: bool = False
    ) -> None:
        super().__init__(scale)
        self.head = make_conv(BASE_CHANNELS + CONTEXT_CHANNELS * (context or gains) + SCENE_CHANNELS * gains, width, 1)
        self.tail = make_conv(width, CORRECTION_CHANNELS + GAIN_CHANNELS * gains, 3, gain=0)
        self.blocks = nn.Sequential(*(GatedBlock(width) for _ in range(blocks)))

    def forward(self, planes: Tensor) -> Tensor:
        """Return (N, 6, H, W) for the `planes` of a `NetworkInput`: four corrections, then two gains."""
        output = self.tail(self.blocks(self.head(planes[:, : self.head.in_channels])))
        return F.pad(output, (0, 0, 0, 0, 0, CORRECTION_CHANNELS + GAIN_CHANNELS - self.tail.out_channels))
