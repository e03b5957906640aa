"""GAMMNet, the global attention-gated multi-scale memory network. docs/models.md lists the interpretations."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from srcli.models.architectures.base import Bicubic, Network, convolve_without_tf32, make_conv
from srcli.resampling import compute_subpixel_filters
from srcli.runtime.devices import use_mixed_precision

GATE_WIDTH = 8
BRANCH_SIZES = (3, 5, 7, 9)


class GlobalAttentionGate(nn.Module):
    """The global attention gate (GAG): softmax-weighted pooling, from which a gain for each channel is computed."""

    def __init__(self, width: int) -> None:
        """Build the layers for `width` channels."""
        super().__init__()
        self.score = nn.Conv2d(width, 1, 1, bias=False)
        self.lambda1 = nn.Parameter(torch.ones(1))
        self.squeeze = nn.Linear(width, GATE_WIDTH)
        self.norm = nn.LayerNorm(GATE_WIDTH)
        self.excite = nn.Linear(GATE_WIDTH, width)
        self.lambda2 = nn.Parameter(torch.ones(1))
        # The initial gains are close to 1.
        self.squeeze.bias.data.fill_(0.3)
        self.excite.weight.data *= 0.1
        self.excite.bias.data.fill_(1)

    def forward(self, x: Tensor) -> Tensor:
        """Return the output features for the features `x`."""
        attention = self.score(x).flatten(2).softmax(2)
        return x * self.compute_gains((x.flatten(2) * attention).sum(2))[:, :, None, None].to(x.dtype)

    def compute_gains(self, context: Tensor) -> Tensor:
        """Return the channel gains (N, C) for the pooled features `context` (N, C)."""
        return self.lambda2 * self.excite(self.norm(self.squeeze(self.lambda1 * context)).relu())


def make_gate(width: int, enabled: bool) -> nn.Module:
    """Return a gate for `width` channels, or the identity if not `enabled`."""
    return GlobalAttentionGate(width) if enabled else nn.Identity()


class MultiScaleUnit(nn.Module):
    """The multi-scale residual unit (MRU): wide activation of 3x3 and 5x5 features."""

    def __init__(self, width: int, wide: int, multi_scale: bool, gates: bool) -> None:
        """Build the layers.

        Args:
            width: The number of feature channels.
            wide: The number of channels in a unit's wide activation.
            multi_scale: Whether half of the wide activation uses 5x5 kernels.
            gates: Whether to apply global attention gates.
        """
        super().__init__()
        self.conv3 = make_conv(width, wide - wide // 2, 3)
        self.conv5 = make_conv(width, wide // 2, 5 if multi_scale else 3)
        self.reduce = make_conv(wide, width, 3, gain=0.3)
        self.gate = make_gate(width, gates)

    def forward(self, x: Tensor) -> Tensor:
        """Return the output features for the features `x`."""
        wide = torch.cat([self.conv3(x), self.conv5(x)], 1)
        return x + self.gate(self.reduce(wide.relu()))

    def split_reduce_weight(self) -> tuple[Tensor, ...]:
        """Return the weights of `reduce` for the outputs of `conv3` and of `conv5`."""
        return self.reduce.weight.split([self.conv3.out_channels, self.conv5.out_channels], 1)


class MemoryBlock(nn.Module):
    """The recursive memory block (RMB): a gated fusion of the outputs of all its units."""

    def __init__(self, width: int, wide: int, units: int, multi_scale: bool, gates: bool) -> None:
        """Build the layers.

        Args:
            width: The number of feature channels.
            wide: The number of channels in a unit's wide activation.
            units: The number of units in each block.
            multi_scale: Whether half of the wide activation uses 5x5 kernels.
            gates: Whether to apply global attention gates.
        """
        super().__init__()
        self.units = nn.ModuleList(MultiScaleUnit(width, wide, multi_scale, gates) for _ in range(units))
        self.fuse = make_conv(units * width, width, 1, gain=0.3)
        self.gate = make_gate(width, gates)

    def forward(self, x: Tensor) -> Tensor:
        """Return the output features for the features `x`."""
        memory, state = [], x
        for unit in self.units:
            state = unit(state)
            memory.append(state)
        return x + self.gate(self.fuse(torch.cat(memory, 1)))


class GAMMNet(Network):
    """A stack of memory blocks, followed by four gated output branches and a learned skip connection."""

    def __init__(
        self,
        scale: int,
        blocks: int = 4,
        units: int = 4,
        width: int = 32,
        wide: int = 128,
        multi_scale: bool = True,
        gates: bool = True,
    ) -> None:
        """Build the layers.

        Args:
            scale: The upscaling factor.
            blocks: The number of blocks.
            units: The number of units in each block.
            width: The number of feature channels.
            wide: The number of channels in a unit's wide activation.
            multi_scale: Whether half of the wide activation uses 5x5 kernels.
            gates: Whether to apply global attention gates.
        """
        super().__init__(scale)
        self.is_complete = multi_scale and gates
        self.precisions += ("int8",) * self.is_complete
        subpixels = 3 * scale**2
        self.head = make_conv(3, width, 3)
        self.blocks = nn.Sequential(*(MemoryBlock(width, wide, units, multi_scale, gates) for _ in range(blocks)))
        self.branches = nn.ModuleList(make_conv(width, subpixels, size, gain=0.1) for size in BRANCH_SIZES)
        self.gates = nn.ModuleList(make_gate(subpixels, gates) for _ in BRANCH_SIZES)
        self.skip = make_conv(3, subpixels, 5, gain=0)
        self.skip.weight.data.copy_(compute_subpixel_filters(Bicubic(scale), scale))

    def forward(self, x: Tensor) -> Tensor:
        """Return the upscaled images for `x` (N, 3, H, W)."""
        return self.compute_output(x, self.blocks(self.head(x - 0.5)))

    def compute_output(self, x: Tensor, features: Tensor) -> Tensor:
        """Return the upscaled images for the input `x` and the last block's `features`."""
        branches = [gated(branch(features)) for branch, gated in zip(self.branches, self.gates, strict=True)]
        return self.add_skip(x, torch.stack(branches).sum(0))

    def add_skip(self, x: Tensor, detail: Tensor) -> Tensor:
        # The skip connection carries the image, which half precision would round to 8 or 11 bits.
        """Return the upscaled images for the input `x` and the subpixel residual `detail`."""
        with use_mixed_precision(x.device, torch.float32):
            return F.pixel_shuffle(convolve_without_tf32(x - 0.5, self.skip) + detail, self.scale) + 0.5
