"""Merges DRDAN's consecutive linear layers by multiplying their weights."""

from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from srcli.models.architectures.drdan import DRDAN, DualAttentionBlock
from srcli.models.backends.base import upcast_for_exp
from srcli.runtime.devices import use_mixed_precision


def get_weight_and_bias(layer: nn.Conv2d) -> tuple[Tensor, Tensor]:
    """Return the weight and the bias of `layer`, which must have a bias."""
    assert layer.bias is not None
    return layer.weight, layer.bias


def reparameterize_fusion(block: DualAttentionBlock) -> tuple[Tensor, ...]:
    """Return the first six fields of `ReparameterizedBlock` for `block`. The result is differentiable."""
    (conv1, bias1), (conv2, bias2), (fuse, fuse_bias) = map(get_weight_and_bias, (block.conv1, block.conv2, block.fuse))
    from_input, from_first, from_second = fuse.flatten(1).chunk(3, 1)
    conv2 = torch.einsum("om,miyx->oiyx", from_second, conv2).contiguous(memory_format=torch.channels_last)
    return conv1, bias1, conv2, from_second @ bias2 + fuse_bias, from_input.T.contiguous(), from_first.T.contiguous()


def stack_linear_terms(
    conv1: Tensor, bias1: Tensor, conv2: Tensor, bias2: Tensor, from_input: Tensor, from_first: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Return `conv1` and `bias1` with as many outputs again, which are the fused features' other terms, and `conv2`.

    Winograd convolution computes those as fast as two 1x1 convolutions would, in two passes fewer. The arguments are
    the result of `reparameterize_fusion`.
    """
    linear = torch.einsum("mo,miyx->oiyx", from_first, conv1) + F.pad(from_input.T[..., None, None], (1, 1, 1, 1))
    return torch.cat([conv1, linear]), torch.cat([bias1, bias1 @ from_first + bias2]), conv2


@dataclass(frozen=True)
class ReparameterizedBlock:
    """A DRDAN block's weights for equations 7 to 9 of the paper, without the concatenation.

    first = conv(x, conv1) + bias1
    fused = conv(relu(first), conv2) + x @ from_input + first @ from_first + bias2
    """

    conv1: Tensor
    bias1: Tensor
    conv2: Tensor
    bias2: Tensor
    from_input: Tensor
    from_first: Tensor
    squeeze: tuple[Tensor, Tensor]
    excite: tuple[Tensor, Tensor]
    spatial: tuple[float, float, float]
    """The spatial attention's weights for a pixel's mean and maximum, and its bias."""

    @classmethod
    def from_block(cls, block: DualAttentionBlock, device: torch.device, dtype: torch.dtype) -> "ReparameterizedBlock":
        """Return `block` reparameterized, on `device`, with its convolutions in `dtype` and its attention in fp32."""
        squeeze, excite, spatial = map(get_weight_and_bias, (block.squeeze, block.excite, block.spatial))
        mean_weight, max_weight = spatial[0].flatten().tolist()
        conv1, bias1, conv2, bias2, from_input, from_first = (
            tensor.to(device, dtype) for tensor in reparameterize_fusion(block)
        )
        return cls(
            *(conv1, bias1, conv2, bias2, from_input, from_first),
            squeeze=(squeeze[0].flatten(1).to(device), squeeze[1].to(device)),
            excite=(excite[0].flatten(1).to(device), excite[1].to(device)),
            spatial=(mean_weight, max_weight, float(spatial[1])),
        )

    def compute_channel_attention(self, means: Tensor) -> Tensor:
        """Return the channel gains for the fused features' channel `means`."""
        return F.linear(F.linear(means, *self.squeeze).relu(), *self.excite).sigmoid()

    def apply_attention(self, x: Tensor, fused: Tensor) -> None:
        """Apply spatial attention to `fused` and add it to `x` in place (equations 13 to 18).

        Both are (pixels, channels), and `fused` already has its channel attention.
        """
        mean_weight, max_weight, bias = self.spatial
        score = upcast_for_exp(fused.sum(1)).mul_(mean_weight / fused.shape[1])
        score.add_(fused.amax(1), alpha=max_weight).add_(bias)
        x.addcmul_(fused, score.sigmoid_().add_(1).to(x.dtype)[:, None])


def reparameterize_tail(network: DRDAN) -> tuple[Tensor, Tensor]:
    """Return the weight and bias of one 5x5 convolution that replaces the tail of `network`.

    It merges convolution, pixel shuffle and convolution, and has 3 * scale**2 outputs. It is exact except at the
    outermost output pixels, where the original's last convolution reads padding.
    """
    scale, width = network.scale, network.tail.in_channels
    (expand, expand_bias), (tail, tail_bias) = get_weight_and_bias(network.expand), get_weight_and_bias(network.tail)
    index = _build_tail_index(scale, tail.device)
    paths = torch.einsum("omde,mpqcyx->odepqcyx", tail, expand.reshape(width, scale, scale, width, 3, 3))
    weight = torch.einsum("oiYeqcx,jeqxX->oijcYX", torch.einsum("odepqcyx,idpyY->oiYeqcx", paths, index), index)
    bias_index = index[..., 0, :].sum(-1)
    bias_paths = torch.einsum("omde,mpq->odepq", tail, expand_bias.view(width, scale, scale))
    bias = torch.einsum("oieq,jeq->oij", torch.einsum("odepq,idp->oieq", bias_paths, bias_index), bias_index)
    return weight.flatten(0, 2), (bias + tail_bias[:, None, None]).flatten()


def compute_reparameterized_output(network: DRDAN, lr: Tensor, features: Tensor) -> Tensor:
    """Return the training output through the reparameterized tail, which needs a sixth of the arithmetic.

    The first patch uses the original tail, so that the outermost output pixels are trained too.

    Args:
        network: The network in training.
        lr: Its input batch, of at least two patches.
        features: The last block's output for `lr`.
    """
    with use_mixed_precision(lr.device, torch.float32):
        weight, bias = reparameterize_tail(network)
    # Unlike `split`, slicing would not keep the gradient in channels-last layout.
    first, others = features.split([1, len(features) - 1])
    reparameterized = F.pixel_shuffle(F.conv2d(others, weight, bias, padding=2), network.scale)
    return torch.cat([network.reconstruct_detail(first), reparameterized]) + network.compute_skip(lr)


@cache
def _build_tail_index(scale: int, device: torch.device) -> Tensor:
    """Return the one-hot tensor that maps the two 3x3 kernels' taps to the 5x5 kernel's, along one axis.

    It is 1 at (i, d, p, y, Y) if output phase i, through the tail's tap d, reads phase p of a neighboring input pixel,
    whose tap y is tap Y of the 5x5 kernel.
    """
    index = torch.zeros(scale, 3, scale, 3, 5)
    for position in range(scale):
        for tap in range(3):
            shift, source = divmod(position + tap - 1, scale)
            index[position, tap, source, :, shift + 1 : shift + 4] = torch.eye(3)
    return index.to(device)
