"""Backends with int8 convolutions. Attention, gates and the residual stream stay in fp32."""

from dataclasses import replace

import torch
from torch import Tensor, nn

from srcli.models.architectures.drdan import DRDAN
from srcli.models.architectures.gammnet import GAMMNet, MultiScaleUnit
from srcli.models.backends.base import view_as_matrix
from srcli.models.backends.quantization import (
    QuantizedConv2d,
    QuantizedTensor,
    RangeProbes,
    compute_value_range,
    quantize,
    split_into_strips,
)
from srcli.models.backends.reparameterization import ReparameterizedBlock
from srcli.models.backends.reparameterized import ReparameterizedDrdan, ReparameterizedGammnet
from srcli.runtime.devices import select_precision


class QuantizedBlock:
    """A reparameterized DRDAN block with int8 convolutions."""

    def __init__(self, block: ReparameterizedBlock) -> None:
        self._block = block
        self._conv1, self._conv2 = QuantizedConv2d(block.conv1, block.bias1), QuantizedConv2d(block.conv2, block.bias2)
        self._from_input, self._from_first = (
            QuantizedConv2d(matrix.T[..., None, None]) for matrix in (block.from_input, block.from_first)
        )

    def __call__(self, x: Tensor, value_range: tuple[float, float], probes: RangeProbes) -> tuple[float, float]:
        """Add the block's residual to the features in place.

        Args:
            x: The channels-last features (1, C, H, W).
            value_range: The minimum and maximum of `x`.
            probes: The pixels that predict the first convolution's output range.

        Returns:
            The new minimum and maximum of `x`.
        """
        source = quantize(x, value_range)
        first = self._conv1.convolve_to_uint8(source, probes)
        rectified = _rectify_and_pad(first)
        attention = self._compute_attention(source, rectified.slice_rows(slice(1, -1)))

        def finish_strip(rows: slice) -> Tensor:
            fused = self._conv2(rectified.slice_rows(slice(rows.start, rows.stop + 2)), attention, has_halo=True)
            self._from_input.accumulate_into(fused, source.slice_rows(rows), attention)
            self._from_first.accumulate_into(fused, first.slice_rows(rows), attention)
            self._block.apply_attention(view_as_matrix(x[:, :, rows]), view_as_matrix(fused))
            return x[:, :, rows]

        return compute_value_range(map(finish_strip, split_into_strips(x)))

    def _compute_attention(self, source: QuantizedTensor, rectified: QuantizedTensor) -> Tensor:
        """Return the channel gains before the fused features exist, so that they can scale the weights.

        The fused features' means are linear in the inputs' means. These must be exact: estimating them from 2,000
        pixels loses more PSNR than quantization does.
        """
        block, inputs = self._block, source.compute_tap_means()
        first = (block.conv1 * inputs).sum((1, 2, 3)) + block.bias1
        means = (block.conv2 * rectified.compute_tap_means()).sum((1, 2, 3)) + block.bias2
        means += (block.from_input.T * inputs[:, 1, 1] + block.from_first.T * first).sum(1)
        return block.compute_channel_attention(means)


def _rectify_and_pad(image: QuantizedTensor) -> QuantizedTensor:
    _, channels, height, width = image.data.shape
    data = torch.empty((1, channels, height + 2, width), dtype=torch.uint8, memory_format=torch.channels_last)
    data[:, :, :: height + 1] = image.zero_point
    torch.clamp_min(image.data, image.zero_point, out=data[:, :, 1:-1])
    return replace(image, data=data)


class QuantizedDrdan(ReparameterizedDrdan):
    """Runs the DRDAN `network` on `device`, reparameterized and with int8 convolutions in its blocks."""

    def __init__(self, network: DRDAN, device: torch.device) -> None:
        super().__init__(network, device, torch.float32)
        self._blocks = [QuantizedBlock(block) for block in self.blocks]
        # An int8 tail would add as much noise as all the blocks together.
        weight, bias = (part.to(select_precision("auto", device)) for part in self._reparameterized_tail)
        self._reparameterized_tail = weight, bias

    @property
    def precision(self) -> str:
        """Always "int8"."""
        return "int8"

    def run_blocks(self, x: Tensor) -> Tensor:
        """Return the last block's output for the features `x` (1, C, H, W), which it overwrites."""
        value_range, probes = compute_value_range([x]), RangeProbes(x)
        for block in self._blocks:
            value_range = block(x, value_range, probes)
        return x


class QuantizedUnit:
    """A GAMMNet unit's convolutions in int8."""

    def __init__(self, unit: MultiScaleUnit) -> None:
        from_3x3, from_5x5 = unit.split_reduce_weight()
        self._conv3, self._conv5 = (QuantizedConv2d(layer.weight, layer.bias) for layer in (unit.conv3, unit.conv5))
        self._from_3x3, self._from_5x5 = QuantizedConv2d(from_3x3, unit.reduce.bias), QuantizedConv2d(from_5x5)

    def __call__(self, x: Tensor, probes: RangeProbes) -> Tensor:
        """Return the unit's ungated output for `x`. `probes` predict the range of its wide features."""
        source = quantize(x)
        reduced = self._from_3x3(self._conv3.convolve_to_uint8(source, probes, with_relu=True))
        self._from_5x5.accumulate_into(reduced, self._conv5.convolve_to_uint8(source, probes, with_relu=True))
        return reduced


class QuantizedGammnet(ReparameterizedGammnet):
    """Runs the GAMMNet `network` on `device`, with int8 convolutions in its units and reconstruction branches."""

    def __init__(self, network: GAMMNet, device: torch.device) -> None:
        super().__init__(network, device, torch.float32)
        self._units = {unit: QuantizedUnit(unit) for unit in network.modules() if isinstance(unit, MultiScaleUnit)}
        self._branches = [
            QuantizedConv2d(layer.weight, layer.bias) for layer in network.branches if isinstance(layer, nn.Conv2d)
        ]

    @property
    def precision(self) -> str:
        """Always "int8"."""
        return "int8"

    def run_blocks(self, x: Tensor) -> Tensor:
        """Return the last block's output for the features `x` (1, C, H, W)."""
        probes = RangeProbes(x)
        return self.run_blocks_with(lambda unit, state: self._units[unit](state, probes), x)

    def run_branches(self, x: Tensor) -> list[Tensor]:
        """Return each reconstruction branch's ungated output for the features `x`."""
        source = quantize(x)
        return [branch(source) for branch in self._branches]
