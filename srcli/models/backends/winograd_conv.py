"""Winograd convolution of torch tensors, in fp32 on the CPU."""

import math
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from itertools import pairwise, product

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional as F

from srcli.models.backends import cpu_kernels
from srcli.models.backends.base import to_channels_last
from srcli.models.backends.cpu_kernels import GROUP_SIZE, PANEL_WIDTH, TILE_SIZE
from srcli.runtime.jit import get_lane_count

MAX_KERNEL_SIZE = 5
"""A larger kernel is computed as a sum of shifted pieces of this size."""
MIN_CHANNELS = 16
"""With fewer inputs or outputs, the transforms cost more than they save."""
MIN_TILES_PER_THREAD = 48
GRADIENT_GROUP_SIZE = 128
CACHE_LINE_FLOATS = 16
"""A gap of this length between the rows of a buffer keeps them from sharing cache sets."""


def is_supported(
    weight: Tensor, stride: object = 1, padding: object = 0, dilation: object = 1, groups: int = 1
) -> bool:
    """Return whether `WinogradConv` suits `conv2d`'s `weight`, `stride`, `padding`, `dilation` and `groups`."""
    size = weight.shape[3]
    is_odd_square = weight.shape[2] == size > 1 and size % 2 == 1
    pairs = (stride, 1), (padding, size // 2), (dilation, 1), (groups, 1)
    is_plain = all(value in (expected, (expected, expected)) for value, expected in pairs)
    return is_odd_square and is_plain and min(weight.shape[:2]) >= MIN_CHANNELS


class WinogradConv:
    """A zero-padded convolution that preserves the height and width. Its result does not depend on the thread count."""

    def __init__(self, weight: Tensor, bias: Tensor | None = None) -> None:
        """Transform `weight` (out, in, r, r), for an odd r of at least 3, and store `bias`."""
        self._out_channels, self._in_channels, size = weight.shape[:3]
        piece_size, out_padding = min(size, MAX_KERNEL_SIZE), -self._out_channels % PANEL_WIDTH
        self._step = TILE_SIZE + 1 - piece_size
        padding = [0, -size % piece_size] * 2 + [0, -self._in_channels % get_lane_count(), 0, out_padding]
        taps = F.pad(weight.detach(), padding).unflatten(0, (-1, PANEL_WIDTH)).permute(3, 4, 0, 2, 1)
        self._pieces = {}
        for top, left in product(range(0, size, piece_size), repeat=2):
            piece = taps[top : top + piece_size, left : left + piece_size]
            transformed = _get_weight_transform(piece_size) @ piece.reshape(piece_size**2, -1)
            self._pieces[top - size // 2, left - size // 2] = transformed.view(-1, *piece.shape[2:]).numpy()
        self._bias = F.pad(weight.new_zeros(len(weight)) if bias is None else bias.detach(), (0, out_padding)).numpy()

    def __call__(
        self, x: Tensor, out: Tensor | None = None, rectifies_input: bool = False, accumulates: bool = False
    ) -> Tensor:
        """Return the convolution of `x` (N, in, H, W), with channels last.

        Args:
            x: The input, in fp32.
            out: The tensor to write to. It has channels last, in a multiple of `PANEL_WIDTH`, and no element of `x`.
            rectifies_input: Whether to apply a ReLU to `x` first.
            accumulates: Whether to add the values of `out` in place of the bias.

        Raises:
            ValueError: `x` or `out` has another shape or type than the weights need.
        """
        shape = len(x), len(self._bias), *x.shape[2:]
        result = allocate_features(*shape) if out is None else out
        if x.shape[1] != self._in_channels or result.shape != shape or {x.dtype, result.dtype} != {torch.float32}:
            raise ValueError(f"cannot convolve {x.dtype} {tuple(x.shape)} into {result.dtype} {tuple(result.shape)}")
        source, target = _to_pixel_array(x), result.permute(0, 2, 3, 1).numpy()
        row_length = GROUP_SIZE * max(source.shape[3], target.shape[3]) + CACHE_LINE_FLOATS

        def convolve_range(start: int, stop: int) -> None:
            buffers = _allocate_zeros(TILE_SIZE**2 + 1, row_length), _allocate_scratch(source, target)
            for index, (offset, weights) in enumerate(self._pieces.items()):
                arguments = source, weights, self._bias, target, *buffers, start, stop, *offset
                cpu_kernels.convolve_tiles(
                    *arguments, step=self._step, rectifies=rectifies_input, accumulates=accumulates or index > 0
                )

        split_among_threads(convolve_range, _count_tiles(x, self._step), MIN_TILES_PER_THREAD)
        return result[:, : self._out_channels]


def compute_weight_gradient(x: Tensor, d_output: Tensor, kernel_size: int) -> Tensor:
    """Return the gradient of a convolution's weights.

    Args:
        x: Its input (N, in, H, W).
        d_output: The gradient of its output (N, out, H, W).
        kernel_size: The side of its kernel, 3 or 5.
    """
    step, images = TILE_SIZE + 1 - kernel_size, [_to_pixel_array(x), _to_pixel_array(d_output)]
    channel_counts, tile_count = [image.shape[3] for image in images], _count_tiles(x, step)
    domains = [_allocate_zeros(GRADIENT_GROUP_SIZE, TILE_SIZE**2 + 1, count) for count in channel_counts]
    scratch, total = _allocate_scratch(*images), x.new_zeros(TILE_SIZE**2, *channel_counts)
    for start in range(0, tile_count, GRADIENT_GROUP_SIZE):
        groups = [domain[: tile_count - start, :-1] for domain in domains]
        for image, group, is_gradient in zip(images, groups, (False, True), strict=True):
            cpu_kernels.transform_tiles(image, group, scratch, start, step=step, is_gradient=is_gradient)
        total.baddbmm_(torch.from_numpy(groups[0]).permute(1, 2, 0), torch.from_numpy(groups[1]).transpose(0, 1))
    taps = (_get_weight_transform(kernel_size).T @ total.flatten(1)).view(kernel_size, kernel_size, *channel_counts)
    return taps.permute(3, 2, 0, 1)[: d_output.shape[1], : x.shape[1]]


def allocate_features(count: int, channel_count: int, height: int, width: int) -> Tensor:
    """Return an uninitialized channels-last tensor (`count`, `channel_count`, `height`, `width`) in fp32."""
    # Unlike torch, NumPy requests huge pages, and so avoids thousands of page faults. It does not align to cache lines.
    length = count * channel_count * height * width
    values = np.empty(length + CACHE_LINE_FLOATS, np.float32)
    aligned = values[-values.ctypes.data // values.itemsize % CACHE_LINE_FLOATS :][:length]
    return torch.from_numpy(aligned.reshape(count, height, width, channel_count).transpose(0, 3, 1, 2))


def split_among_threads(function: Callable[[int, int], object], item_count: int, min_items_per_thread: int) -> None:
    """Call `function(start, stop)` on ranges that cover `item_count` items, on up to torch's number of threads."""
    thread_count = max(1, min(torch.get_num_threads(), item_count // min_items_per_thread))
    first, *others = pairwise(item_count * index // thread_count for index in range(thread_count + 1))
    futures = [_get_thread_pool(os.getpid()).submit(function, *bounds) for bounds in others]
    function(*first)
    for future in futures:
        future.result()


@cache
def _get_thread_pool(process_id: int) -> ThreadPoolExecutor:
    """Return the pool of `process_id`, since a forked process has none of its parent's threads."""
    return ThreadPoolExecutor(os.cpu_count())


@cache
def _get_weight_transform(kernel_size: int) -> Tensor:
    return torch.from_numpy(cpu_kernels.build_weight_transform(kernel_size)).float()


def _count_tiles(x: Tensor, step: int) -> int:
    return len(x) * math.ceil(x.shape[2] / step) * math.ceil(x.shape[3] / step)


def _to_pixel_array(x: Tensor) -> NDArray[np.float32]:
    """Return `x` (N, C, H, W) as (N, H, W, C), with zeros that round its channels up to whole vectors."""
    x = x.detach()
    if padding := -x.shape[1] % get_lane_count():
        x = F.pad(x, (0, 0, 0, 0, 0, padding))
    return (x if x.stride(1) == 1 else to_channels_last(x)).permute(0, 2, 3, 1).numpy()


def _allocate_zeros(*shape: int) -> NDArray[np.float32]:
    """Return zeros of `shape`. Torch aligns them to a cache line, which NumPy does not."""
    return torch.zeros(shape, dtype=torch.float32, device="cpu").numpy()


def _allocate_scratch(*images: NDArray[np.float32]) -> NDArray[np.float32]:
    """Return the `scratch` argument of `convolve_tiles` for `images`."""
    pixel_length = max(max(image.shape[3], image.strides[2] // image.itemsize) for image in images)
    return _allocate_zeros(TILE_SIZE + 2, TILE_SIZE * pixel_length + CACHE_LINE_FLOATS)
