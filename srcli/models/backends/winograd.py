"""Backends that use Winograd convolution, in fp32 on the CPU."""

import torch
from torch import Tensor, nn

from srcli.models.architectures.drdan import DRDAN
from srcli.models.architectures.gammnet import GAMMNet, MultiScaleUnit
from srcli.models.backends import cpu_kernels
from srcli.models.backends.base import Backend, sum_pixels, view_as_matrix
from srcli.models.backends.reparameterization import ReparameterizedBlock, stack_linear_terms
from srcli.models.backends.reparameterized import ReparameterizedDrdan, ReparameterizedGammnet
from srcli.models.backends.winograd_conv import WinogradConv, allocate_features, is_supported, split_among_threads
from srcli.models.multi_date.network import MultiDate

MIN_PIXELS_PER_THREAD = 8192


def replace_convolutions(module: nn.Module) -> None:
    """Make each suitable convolution in `module` run as a `WinogradConv` of its current weights."""
    for layer in module.modules():
        if (
            isinstance(layer, nn.Conv2d)
            and layer.padding_mode == "zeros"
            and is_supported(layer.weight, layer.stride, layer.padding, layer.dilation, layer.groups)
        ):
            vars(layer)["forward"] = WinogradConv(layer.weight, layer.bias)


class WinogradBackend(Backend):
    """Runs any built-in `network` on `device` in `dtype`, with Winograd convolution in the layers that it suits."""

    name = "Winograd"

    def __init__(self, network: nn.Module, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(network, device, dtype)
        replace_convolutions(network)


class WinogradBlock:
    """The reparameterized DRDAN `block` in two convolutions, the first of which also computes both 1x1 terms."""

    def __init__(self, block: ReparameterizedBlock) -> None:
        self._block = block
        conv1, bias1, conv2 = stack_linear_terms(
            block.conv1, block.bias1, block.conv2, block.bias2, block.from_input, block.from_first
        )
        self._conv1, self._conv2 = WinogradConv(conv1, bias1), WinogradConv(conv2)

    def __call__(self, x: Tensor, workspace: Tensor) -> None:
        """Add the block's residual to the channels-last features `x` (1, C, H, W), using `workspace` (1, 2C, H, W)."""
        first, fused = self._conv1(x, workspace).chunk(2, 1)
        self._conv2(first, fused, rectifies_input=True, accumulates=True)
        pixels = view_as_matrix(fused)
        gains = self._block.compute_channel_attention(sum_pixels(pixels, x.shape[3]) / len(pixels)).detach().numpy()
        inputs, features = view_as_matrix(x).detach().numpy(), pixels.numpy()
        mean_weight, *others = self._block.spatial

        def apply_attention(start: int, stop: int) -> None:
            arrays = inputs[start:stop], features[start:stop], gains
            cpu_kernels.add_attended_features(*arrays, mean_weight / len(gains), *others)

        split_among_threads(apply_attention, len(pixels), MIN_PIXELS_PER_THREAD)


class WinogradDrdan(ReparameterizedDrdan):
    """Runs the DRDAN `network`, whose width is a multiple of `PANEL_WIDTH`, on `device` in `dtype`."""

    name = "Winograd"

    def __init__(self, network: DRDAN, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(network, device, dtype)
        self._blocks, self._tail = list(map(WinogradBlock, self.blocks)), WinogradConv(*self._reparameterized_tail)
        if isinstance(network, MultiDate):
            replace_convolutions(network.fusion)

    def run_blocks(self, x: Tensor) -> Tensor:
        """Return the last block's output for the features `x` (1, C, H, W), which it overwrites."""
        workspace = allocate_features(1, 2 * x.shape[1], *x.shape[2:])
        for block in self._blocks:
            block(x, workspace)
        return x

    def run_tail(self, features: Tensor) -> Tensor:
        """Return the reparameterized tail's output for the last block's `features` (1, C, H, W)."""
        return self._tail(features)


class WinogradUnit:
    """The convolutions of the GAMMNet `unit`."""

    def __init__(self, unit: MultiScaleUnit) -> None:
        from_3x3, from_5x5 = unit.split_reduce_weight()
        self._conv3, self._conv5 = (WinogradConv(layer.weight, layer.bias) for layer in (unit.conv3, unit.conv5))
        self._from_3x3, self._from_5x5 = WinogradConv(from_3x3, unit.reduce.bias), WinogradConv(from_5x5)

    def __call__(self, x: Tensor) -> Tensor:
        """Return the unit's ungated output for `x`."""
        reduced = self._from_3x3(self._conv3(x), rectifies_input=True)
        return self._from_5x5(self._conv5(x), reduced, rectifies_input=True, accumulates=True)


class WinogradGammnet(ReparameterizedGammnet):
    """Runs the GAMMNet `network`, whose width is a multiple of `PANEL_WIDTH`, on `device` in `dtype`."""

    name = "Winograd"

    def __init__(self, network: GAMMNet, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(network, device, dtype)
        self._units = {unit: WinogradUnit(unit) for unit in network.modules() if isinstance(unit, MultiScaleUnit)}
        replace_convolutions(network.branches)

    def run_blocks(self, x: Tensor) -> Tensor:
        """Return the last block's output for the features `x` (1, C, H, W)."""
        return self.run_blocks_with(lambda unit, state: self._units[unit](state), x)
