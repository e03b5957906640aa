"""DRDAN: "Deep Residual Dual-Attention Network for Super-Resolution Reconstruction of Remote Sensing Images".

Equation numbers are the paper's. docs/models.md lists the choices made where it gives no detail.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from srcli.models.architectures.base import Network, make_conv

REDUCTION = 16


class DualAttentionBlock(nn.Module):
    """The residual dual-attention block (RDAB). With all three switches off, it is a plain residual block."""

    def __init__(self, width: int, fusion: bool, channel_attention: bool, spatial_attention: bool) -> None:
        """Build the layers.

        Args:
            width: The number of feature channels.
            fusion: Whether a block fuses its input with the outputs of both convolutions.
            channel_attention: Whether to apply channel attention.
            spatial_attention: Whether to apply spatial attention.
        """
        super().__init__()
        self.fusion, self.channel_attention, self.spatial_attention = fusion, channel_attention, spatial_attention
        self.conv1 = make_conv(width, width, 3)
        self.conv2 = make_conv(width, width, 3, gain=None if fusion else 0.3)
        if fusion:
            self.fuse = make_conv(3 * width, width, 1, gain=0.3)
        if channel_attention:
            hidden = max(1, width // REDUCTION)
            self.squeeze = make_conv(width, hidden, 1)
            self.excite = make_conv(hidden, width, 1)
            # A positive bias keeps all of the few hidden units active at initialization.
            self.squeeze.bias = nn.Parameter(torch.full((hidden,), 0.3))
        if spatial_attention:
            self.spatial = make_conv(2, 1, 1)

    def forward(self, x: Tensor) -> Tensor:
        """Return the output features for the features `x`."""
        first = self.conv1(x)  # (7)
        features = self.conv2(first.relu())  # (8)
        if self.fusion:
            features = self.fuse(torch.cat([x, first, features], 1))  # (9)
        return self.apply_attention(x, features)

    def apply_attention(self, x: Tensor, features: Tensor) -> Tensor:
        """Return the block's input `x` plus its fused `features`, weighted by channel and spatial attention."""
        if self.channel_attention:
            means = _permute_to_nhwc(features).mean((1, 2))[..., None, None]  # (10)
            features = features * self.excite(self.squeeze(means).relu()).sigmoid()  # (11, 12)
        if not self.spatial_attention:
            return x + features
        pixels = _permute_to_nhwc(features)
        # The gradient of `amax` compares values, which finds no match when compiled in fp16. `max` uses indices.
        peaks = pixels.max(3).values if self.training else pixels.amax(3)
        descriptors = torch.stack([pixels.mean(3), peaks], 1)  # (13 to 15)
        return x + features * (1 + self.spatial(descriptors).sigmoid())  # (16 to 18)


def _permute_to_nhwc(features: Tensor) -> Tensor:
    """Index `features` in storage order: a reduction's gradient gets that layout, and mixed layouts are slow."""
    return features.permute(0, 2, 3, 1)


class DRDAN(Network):
    """A stack of dual-attention blocks, followed by subpixel upsampling."""

    def __init__(
        self,
        scale: int,
        blocks: int = 20,
        width: int = 64,
        fusion: bool = True,
        channel_attention: bool = True,
        spatial_attention: bool = True,
        global_residual: bool = True,
    ) -> None:
        """Build the layers.

        Args:
            scale: The upscaling factor.
            blocks: The number of blocks.
            width: The number of feature channels.
            fusion: Whether a block fuses its input with the outputs of both convolutions.
            channel_attention: Whether to apply channel attention.
            spatial_attention: Whether to apply spatial attention.
            global_residual: Whether to add the bicubic upsampling of the input to the output.
        """
        super().__init__(scale)
        self.global_residual = global_residual
        self.is_complete = fusion and channel_attention and spatial_attention and global_residual
        self.precisions += ("int8",) * self.is_complete
        self.head = make_conv(3, width, 3)
        self.blocks = nn.Sequential(
            *(DualAttentionBlock(width, fusion, channel_attention, spatial_attention) for _ in range(blocks))
        )
        self.expand = make_conv(width, width * scale**2, 3)
        self.tail = make_conv(width, 3, 3, gain=0.1)

    def forward(self, x: Tensor) -> Tensor:
        """Return the upscaled images for `x` (N, 3, H, W)."""
        return self.compute_output(x, self.blocks(self.head(x - 0.5)))

    def compute_output(self, x: Tensor, features: Tensor) -> Tensor:
        """Return the upscaled images for the input `x` and the last block's `features`."""
        return self.reconstruct_detail(features) + self.compute_skip(x)

    def reconstruct_detail(self, features: Tensor) -> Tensor:
        """Return the high-resolution residual for the last block's `features`."""
        return self.tail(F.pixel_shuffle(self.expand(features), self.scale))

    def compute_skip(self, x: Tensor) -> Tensor:
        """Return the skip connection for `x`: its bicubic upsampling, or 0.5 without `global_residual`."""
        if self.global_residual:
            return F.interpolate(x, scale_factor=self.scale, mode="bicubic")
        return x.new_full((1, 1, 1, 1), 0.5)

    @torch.no_grad()
    def load_pretrained(self, pretrained: Network) -> None:
        """Copy the weights of `pretrained`. If its scale differs, interpolate the subpixel filters to this one."""
        super().load_pretrained(pretrained)
        if pretrained.scale == self.scale or not isinstance(pretrained, DRDAN):
            return
        self.tail.load_state_dict(pretrained.tail.state_dict())
        for target, source in zip(self.expand.parameters(), pretrained.expand.parameters(), strict=True):
            phases = source.reshape(self.tail.in_channels, pretrained.scale, pretrained.scale, -1)
            interpolated = F.interpolate(phases.permute(0, 3, 1, 2), size=self.scale, mode="bicubic")
            target.copy_(interpolated.permute(0, 2, 3, 1).reshape(target.shape))
