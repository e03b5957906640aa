"""Backends with reparameterized weights, in ordinary torch operations on any device."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from srcli.models.architectures.drdan import DRDAN
from srcli.models.architectures.gammnet import GAMMNet, GlobalAttentionGate, MemoryBlock, MultiScaleUnit
from srcli.models.backends.base import Backend, sum_pixels, to_channels_last, upcast_for_exp, view_as_matrix
from srcli.models.backends.reparameterization import ReparameterizedBlock, reparameterize_tail
from srcli.resampling import compute_subpixel_filters
from srcli.runtime.devices import iter_fixed_batches


class ReparameterizedDrdan(Backend):
    """DRDAN with its consecutive linear layers merged."""

    name = "reparameterized torch"
    network: DRDAN

    def __init__(self, network: DRDAN, device: torch.device, dtype: torch.dtype) -> None:
        """Reparameterize `network`, which must be on the CPU, to run on `device` in `dtype`."""
        # Reparameterize while the weights are on the CPU, where no product is rounded to TF32.
        self.blocks = [ReparameterizedBlock.from_block(block, device, dtype) for block in network.blocks]  # type: ignore[arg-type]
        self._skip_filters = to_channels_last(compute_subpixel_filters(network.compute_skip, network.scale))
        weight, bias = reparameterize_tail(network)
        # Convolution libraries are fastest when the output channels fill whole SIMD vectors.
        channel_padding = -len(bias) % 16
        weight, bias = F.pad(weight, (0, 0, 0, 0, 0, 0, 0, channel_padding)), F.pad(bias, (0, channel_padding))
        self._reparameterized_tail = to_channels_last(weight, dtype).to(device), bias.to(device, dtype)
        super().__init__(network, device, dtype)

    def __call__(self, images: Tensor, extra_features: Tensor | None = None) -> Tensor:
        """Return the upscaled `images` in fp32. `extra_features` are added to the output of the network's head."""
        outputs = []
        for index, image in enumerate(images.split(1)):
            features = self.network.head(to_channels_last(image - 0.5))
            if extra_features is not None:
                features += extra_features[index]
            features = self.run_blocks(to_channels_last(features, self.dtype))
            outputs.append(self.reconstruct_output(image, features, self.run_tail(features)))
        return torch.cat(outputs) if len(outputs) > 1 else outputs[0]

    def run_blocks(self, x: Tensor) -> Tensor:
        """Return the last block's output for the channels-last features `x` (1, C, H, W), which it may overwrite."""
        height, width = x.shape[2:]
        inputs = view_as_matrix(x)
        for block in self.blocks:
            first = to_channels_last(F.conv2d(x, block.conv1, block.bias1, padding=1))
            fused = view_as_matrix(to_channels_last(F.conv2d(first.relu(), block.conv2, block.bias2, padding=1)))
            fused.addmm_(inputs, block.from_input).addmm_(view_as_matrix(first), block.from_first)
            attention = block.compute_channel_attention(sum_pixels(fused, width) / (height * width))
            block.apply_attention(inputs, fused.mul_(attention.to(self.dtype)))
        return x

    def run_tail(self, features: Tensor) -> Tensor:
        """Return the reparameterized tail's output for the last block's `features` (1, C, H, W)."""
        weight, bias = self._reparameterized_tail
        return F.conv2d(features.to(weight.dtype), weight, bias, padding=2)

    def reconstruct_output(self, images: Tensor, features: Tensor, subpixels: Tensor) -> Tensor:
        """Return the upscaled images. Their outermost pixels come from the original tail, run on border strips.

        Args:
            images: The input batch.
            features: The last block's output.
            subpixels: The reparameterized tail's output.
        """
        network = self.network
        detail = subpixels[:, : 3 * network.scale**2]
        # The skip path stays in fp32, or 16-bit data would lose its low bits. That excludes cuDNN, which
        # rounds to TF32. On a CPU the convolution is five times as fast as `interpolate`.
        if not images.is_cpu:
            output = network.compute_skip(images).add_(F.pixel_shuffle(detail, network.scale))
        else:
            skip = F.conv2d(to_channels_last(F.pad(images, (2, 2, 2, 2), mode="replicate")), self._skip_filters)
            # A pixel shuffle. One copy for each column phase has long inner loops, and is twice as fast as one for all.
            phases = skip.add_(detail).unflatten(1, (3, network.scale, network.scale)).permute(3, 0, 1, 4, 2, 5)
            output = torch.stack(phases.unbind(), 5).flatten(4, 5).flatten(2, 3)
        for dim in (2, 3):
            depth = min(2, images.shape[dim])
            image_strips, strips = (_concatenate_borders(tensor, dim, depth) for tensor in (images, features))
            starts, ends = (network.reconstruct_detail(strips.float()) + network.compute_skip(image_strips)).chunk(2)
            output.select(dim, 0).copy_(starts.select(dim, 0))
            output.select(dim, -1).copy_(ends.select(dim, -1))
        return output


def _concatenate_borders(images: Tensor, dim: int, depth: int) -> Tensor:
    return torch.cat([images.narrow(dim, 0, depth), images.narrow(dim, -depth, depth)])


UnitFunction = Callable[[MultiScaleUnit, Tensor], Tensor]
"""Applies a unit's convolutions, without its gate or residual connection."""


class ReparameterizedGammnet(Backend):
    """GAMMNet without concatenations, and with each gate's pooling reduced to two matrix-vector products."""

    name = "reparameterized torch"
    is_batch_invariant = True
    network: GAMMNet

    def __init__(self, network: GAMMNet, device: torch.device, dtype: torch.dtype) -> None:
        """Move `network` to `device`, and convert all convolutions except the head and the skip path to `dtype`."""
        super().__init__(network, device, dtype)
        for layer in (*network.blocks.modules(), *network.branches, *network.gates.modules()):
            if isinstance(layer, nn.Conv2d):
                layer.to(dtype)

    def __call__(self, images: Tensor) -> Tensor:
        """Return the upscaled `images` in fp32."""
        batches = iter_fixed_batches(range(len(images)), self.device)
        outputs = [self._upscale_batch(torch.stack([images[index] for index in batch])) for batch in batches]
        return torch.cat(outputs)[: len(images)]

    def _upscale_batch(self, images: Tensor) -> Tensor:
        network = self.network
        x = self.run_blocks(to_channels_last(network.head(to_channels_last(images - 0.5)), self.dtype))
        detail = x.new_zeros(())
        for output, gate in zip(self.run_branches(x), network.gates, strict=True):
            detail = _add_gated(detail, output, gate)
        return network.add_skip(images, detail)

    def run_blocks(self, x: Tensor) -> Tensor:
        """Return the last block's output for the channels-last features `x`."""
        return self.run_blocks_with(_run_unit, x)

    def run_blocks_with(self, run_unit: UnitFunction, x: Tensor) -> Tensor:
        """Return the last block's output for `x`, with `run_unit` computing each unit's convolutions."""
        for block in self.network.blocks:
            assert isinstance(block, MemoryBlock)
            x = _run_block(block, x, run_unit)
        return x

    def run_branches(self, x: Tensor) -> list[Tensor]:
        """Return each reconstruction branch's ungated output for the features `x`."""
        return [branch(x) for branch in self.network.branches]


def _run_unit(unit: MultiScaleUnit, x: Tensor) -> Tensor:
    from_3x3, from_5x5 = unit.split_reduce_weight()
    reduced = F.conv2d(unit.conv3(x).relu_(), from_3x3, unit.reduce.bias, padding=1)
    return reduced.add_(F.conv2d(unit.conv5(x).relu_(), from_5x5, padding=1))


def _run_block(block: MemoryBlock, x: Tensor, run_unit: UnitFunction) -> Tensor:
    assert block.fuse.bias is not None
    fused, state = to_channels_last(block.fuse.bias[:, None, None].expand_as(x)).clone(), x
    for unit, from_state in zip(block.units, block.fuse.weight.flatten(1).split(x.shape[1], 1), strict=True):
        assert isinstance(unit, MultiScaleUnit)
        state = _add_gated(state, run_unit(unit, state), unit.gate)
        view_as_matrix(fused).addmm_(view_as_matrix(state), from_state.T)
    return _add_gated(x, fused, block.gate)


def _add_gated(x: Tensor, features: Tensor, gate: nn.Module) -> Tensor:
    """Return `x + gate(features)`, which may overwrite `features`."""
    assert isinstance(gate, GlobalAttentionGate)
    features = to_channels_last(features)
    count, _, height, width = features.shape
    rows = view_as_matrix(features).view(count * height, width, -1)
    scores = upcast_for_exp(rows @ gate.score.weight.view(-1, 1)).view(count, height, width)
    # Normalized after row-wise sums, because a softmax over a whole tile would underflow in fp16.
    weights = scores.sub_(scores.amax((1, 2), keepdim=True)).exp_()
    row_sums = torch.bmm(weights.view(-1, 1, width).to(rows.dtype), rows).view(count, height, -1).float()
    # CUDA's summation order depends on an image's alignment in the batch. In fp64 that does not affect the result.
    total = weights.sum(2, dtype=torch.float64 if weights.is_cuda else None).sum(1, keepdim=True).float()
    gains = gate.compute_gains(row_sums.sum(1) / total).to(x.dtype)
    return torch.addcmul(x, features, gains[:, :, None, None], out=features)
