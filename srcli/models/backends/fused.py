"""The Triton backend for DRDAN: three kernel launches per block, in fp16."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from srcli.models.architectures.drdan import DRDAN
from srcli.models.backends import kernels
from srcli.models.backends.reparameterization import ReparameterizedBlock, get_weight_and_bias, reparameterize_tail
from srcli.models.backends.reparameterized import ReparameterizedDrdan

MARGIN = int(kernels.MARGIN.value)
PIXELS_PER_PROGRAM = 128
HEAD_IN_CHANNELS = 16
"""The minimum dimension of a tensor-core matrix product."""
# The fastest launch configurations measured on an H100.
TAPS_LAUNCH = {"num_warps": 4, "num_stages": 3}
STRIPS_LAUNCH = {"num_warps": 8, "num_stages": 2}
MAX_BUFFER_ELEMENTS = 2**31 - 1


def to_tap_matrices(weight: Tensor, in_channels: int = 0, out_channels: int = 0) -> Tensor:
    """Return `weight` (out, in, size, size) as (tap, in, out), zero-padded to `in_channels` and `out_channels`."""
    taps = weight.permute(2, 3, 1, 0).flatten(0, 1)
    return F.pad(taps, (0, max(0, out_channels - taps.shape[2]), 0, max(0, in_channels - taps.shape[1]))).contiguous()


@dataclass(frozen=True)
class KernelBlock:
    """A block's weights in the order of each kernel's parameters."""

    first: tuple[Tensor, ...]
    attention: tuple[Tensor, ...]
    second: tuple[Tensor, ...]
    spatial: Tensor

    @classmethod
    def from_block(cls, block: ReparameterizedBlock) -> "KernelBlock":
        """Return the kernels' weights for the fp32 `block`."""
        first = to_tap_matrices(block.conv1)
        second = torch.cat([to_tap_matrices(block.conv2), block.from_first[None], block.from_input[None]]).half()
        through_first = first @ block.from_first
        through_first[4] += block.from_input
        mean_bias = block.bias1 @ block.from_first + block.bias2
        attention = through_first, second, mean_bias, *block.squeeze, *block.excite
        return cls(
            (first.half(), block.bias1),
            tuple(tensor.contiguous() for tensor in attention),
            (second, block.bias2),
            block.bias1.new_tensor(block.spatial),
        )


class FusedDrdan(ReparameterizedDrdan):
    """DRDAN through the fused kernels, a whole batch per launch."""

    name = "fused Triton kernels"
    is_batch_invariant = True

    def __init__(self, network: DRDAN, device: torch.device, multiprocessor_count: int, use_strip_kernel: bool) -> None:
        """Convert the weights to the kernels' layout.

        Args:
            network: A complete DRDAN on the CPU.
            device: The GPU.
            multiprocessor_count: Its number of streaming multiprocessors.
            use_strip_kernel: Whether it has the shared memory for `finish_block_by_strips`.
        """
        super().__init__(network, device, torch.float32)
        self.dtype = torch.float16
        self._multiprocessor_count, self._use_strip_kernel = multiprocessor_count, use_strip_kernel
        self._channels = network.tail.in_channels
        self._blocks = [KernelBlock.from_block(block) for block in self.blocks]
        weight, bias = get_weight_and_bias(network.head)
        self._head = to_tap_matrices(weight, in_channels=HEAD_IN_CHANNELS).half(), bias
        weight, bias = reparameterize_tail(network)
        out_channels = 1 << len(bias).bit_length()
        self._tail = (
            to_tap_matrices(weight, out_channels=out_channels).half(),
            F.pad(bias, (0, out_channels - len(bias))),
        )

    def __call__(self, images: Tensor, extra_features: Tensor | None = None) -> Tensor:
        """Return the upscaled `images` in fp32. `extra_features` are added to the output of the network's head.

        Raises:
            torch.OutOfMemoryError: The batch exceeds the GPU's memory or the kernels' 32-bit offsets.
        """
        # Triton launches on the current device, wherever its operands are.
        with torch.cuda.device_of(images):
            return self._launch_kernels(images, extra_features)

    def _launch_kernels(self, images: Tensor, extra_features: Tensor | None) -> Tensor:
        tile_count, _, height, width = images.shape
        channels, used_width = self._channels, tile_count * (width + MARGIN)
        # The last strip may read past the last tile, so the pitch covers a whole number of strips.
        pitch = -(-used_width // PIXELS_PER_PROGRAM) * PIXELS_PER_PROGRAM + 2 * MARGIN
        if (height + 2 * MARGIN) * pitch * max(channels, len(self._tail[1])) > MAX_BUFFER_ELEMENTS:
            raise torch.OutOfMemoryError("the batch is too large for 32-bit offsets")

        def create_buffer(channel_count: int) -> Tensor:
            return images.new_zeros(height + 2 * MARGIN, pitch, channel_count, dtype=torch.float16)

        def view_tiles(buffer: Tensor) -> Tensor:
            slotted = buffer[MARGIN:-MARGIN, MARGIN : MARGIN + used_width].unflatten(1, (tile_count, -1))
            return slotted[:, :, :width].permute(1, 3, 0, 2)

        sizes, program_count = (height, width, pitch), -(-height * width // PIXELS_PER_PROGRAM)
        sums = images.new_empty(tile_count, program_count, 2, channels)
        attention = images.new_empty(tile_count, channels).half()

        def convolve(source: Tensor, target: Tensor, weights: tuple[Tensor, ...], size: int, with_sums: bool) -> Tensor:
            shape = size, source.shape[2], target.shape[2], with_sums, PIXELS_PER_PROGRAM
            kernels.convolve_tiles[program_count, tile_count](
                source, target, *weights, sums, *sizes, *shape, **TAPS_LAUNCH
            )
            return target

        centered = create_buffer(HEAD_IN_CHANNELS)
        view_tiles(centered)[:, :3] = images - 0.5
        x, first = convolve(centered, create_buffer(channels), self._head, 3, False), create_buffer(channels)
        if extra_features is not None:
            view_tiles(x).add_(extra_features)
        strip_count = pitch // PIXELS_PER_PROGRAM
        row_count = self._select_rows_per_program(strip_count, height)
        for block in self._blocks:
            convolve(x, first, block.first, 3, True)
            kernels.compute_channel_attention[(tile_count,)](
                x,
                first,
                sums,
                *block.attention,
                attention,
                *sizes,
                program_count,
                channels,
                channels // 16,
                num_warps=8,
            )
            operands = x, first, *block.second, attention, block.spatial, *sizes
            if self._use_strip_kernel:
                kernels.finish_block_by_strips[strip_count, -(-height // row_count)](
                    *operands, tile_count, row_count, channels, PIXELS_PER_PROGRAM, **STRIPS_LAUNCH
                )
            else:
                kernels.finish_block_by_taps[program_count, tile_count](
                    *operands, channels, PIXELS_PER_PROGRAM, **TAPS_LAUNCH
                )
        subpixels = convolve(x, create_buffer(len(self._tail[1])), self._tail, 5, False)
        return self.reconstruct_output(images, view_tiles(x), view_tiles(subpixels))

    def _select_rows_per_program(self, strip_count: int, height: int) -> int:
        """Return the fastest strip height. A multiprocessor runs one program at a time, which loads two extra rows."""

        def estimate_cost(row_count: int) -> int:
            wave_count = math.ceil(strip_count * math.ceil(height / row_count) / self._multiprocessor_count)
            return wave_count * (row_count + 2)

        return min((math.ceil(height / segment_count) for segment_count in range(1, 17)), key=estimate_cost)
