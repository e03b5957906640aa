"""Dynamically quantized convolutions, through the oneDNN operators in torch.

Ranges come from each tile, so there is no calibration and no clipping. Each torch operation is one pass over memory,
so floating-point values are processed in strips that fit in cache.
"""

import math
import platform
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cache
from itertools import product

import torch
from torch import Tensor
from torch.nn import functional as F

from srcli.models.backends.base import to_channels_last, view_as_matrix

STRIP_VALUES = 1 << 20
PROBE_COUNT = 1024
HEADROOM = 1.4
"""Multiplies the probes' range. At 1.2, up to a third of DRDAN's convolutions are recomputed on aerial tiles."""
MIN_SCALE = 1e-12
ROUNDING_OFFSET = 2.0**23
"""Adding it to an fp32 value leaves the rounded integer in the low byte, much faster than a cast to uint8."""


@dataclass(frozen=True)
class QuantizedTensor:
    """A channels-last uint8 image (1, C, H, W) that represents `(data - zero_point) * scale`."""

    data: Tensor
    scale: float
    zero_point: int

    def slice_rows(self, rows: slice) -> "QuantizedTensor":
        """Return a view of `rows`."""
        return replace(self, data=self.data[:, :, rows])

    def compute_tap_means(self) -> Tensor:
        """Return the mean input of each tap of a zero-padded 3x3 convolution, as (C, 3, 3)."""
        rows = self.data[0].permute(1, 2, 0)
        height, width, _ = rows.shape
        # Integer sums do not depend on the thread count, and the sum of 128 uint8 values fits in int16.
        partial_sums = torch.stack([part.sum(0, dtype=torch.int16) for part in rows.split(128)])
        columns = partial_sums.sum(0) - height * self.zero_point
        first, last = (rows[index].long() - self.zero_point for index in (0, -1))
        tap_rows = torch.stack([columns - last, columns, columns - first])
        total = tap_rows.sum(1)
        sums = torch.stack([total - tap_rows[:, -1], total, total - tap_rows[:, 0]], 1)
        return sums.permute(2, 0, 1).float() * (self.scale / (height * width))


def split_into_strips(image: Tensor) -> list[slice]:
    """Return row slices of `image` (1, C, H, W) with at most about `STRIP_VALUES` values each."""
    _, channels, height, width = image.shape
    row_count = max(1, STRIP_VALUES // (channels * width))
    return [slice(top, min(height, top + row_count)) for top in range(0, height, row_count)]


def compute_value_range(parts: Iterable[Tensor]) -> tuple[float, float]:
    """Return the minimum and maximum of `parts`. Each is reduced as soon as it is produced, while it is in cache."""
    low, high = torch.stack([extreme for part in parts for extreme in view_as_matrix(part).aminmax()]).aminmax()
    return float(low), float(high)


def _compute_quantization_parameters(low: float, high: float) -> tuple[float, int]:
    """Return the scale and zero point. Levels 0 (if `low` < 0) and 255 stay unused, to make saturation detectable."""
    if not math.isfinite(high - low):
        return math.nan, 0
    scale = max((max(high, 0) - min(low, 0)) / 252, MIN_SCALE)
    return scale, 0 if low >= 0 else round(-low / scale + 1.5)


def quantize(image: Tensor, value_range: tuple[float, float] | None = None) -> QuantizedTensor:
    """Return the channels-last `image` as uint8. `value_range` is its minimum and maximum, if they are known."""
    scale, zero_point = _compute_quantization_parameters(*value_range or compute_value_range([image]))
    data, offset = torch.empty_like(image, dtype=torch.uint8), torch.tensor(ROUNDING_OFFSET + zero_point)
    for rows in split_into_strips(image):
        data[:, :, rows] = torch.add(offset, image[:, :, rows], alpha=1 / scale).view(torch.int32)
    return QuantizedTensor(data, scale, zero_point)


class RangeProbes:
    """The pixels most likely to hold a feature map's extremes, from which a convolution's range is predicted."""

    def __init__(self, features: Tensor) -> None:
        """Select the corners, and the pixels where the head's `features` have the largest range over channels."""
        height, width = features.shape[2:]
        matrix = view_as_matrix(features)
        ranges = (matrix.amax(1) - matrix.amin(1)).view(height, width)
        for rows, columns in product((slice(2), slice(-2, None)), repeat=2):
            ranges[rows, columns] = torch.inf
        # `topk` breaks ties arbitrarily, so the low 32 bits of each key hold the pixel's index.
        sort_keys = (ranges.flatten().view(torch.int32).long() << 32) - torch.arange(height * width)
        indexes = sort_keys.topk(min(PROBE_COUNT, height * width)).indices[:, None]
        self._patches = {}
        for size in (3, 5):
            offsets = torch.arange(size) - size // 2
            y, x = indexes // width + offsets[:, None, None], indexes % width + offsets
            outside = ((y < 0) | (y >= height) | (x < 0) | (x >= width)).flatten()
            self._patches[size] = (y * width + x).flatten().masked_fill(outside, 0), outside.nonzero()[:, 0]

    def gather_patches(self, source: QuantizedTensor, size: int) -> QuantizedTensor:
        """Return each probe's `size` x `size` neighborhood in `source`, concatenated horizontally."""
        pixels, outside = self._patches[size]
        matrix = view_as_matrix(source.data).index_select(0, pixels).index_fill_(0, outside, source.zero_point)
        return replace(source, data=matrix.view(1, size, -1, matrix.shape[1]).permute(0, 3, 1, 2))


class QuantizedConv2d:
    """A zero-padded convolution with per-channel int8 weights that preserves the height and width."""

    def __init__(self, weight: Tensor, bias: Tensor | None = None, split_weights: bool | None = None) -> None:
        """Quantize and prepack the weights.

        Args:
            weight: The fp32 weights (out, in, size, size).
            bias: The fp32 bias, if any.
            split_weights: Whether to split each weight into two halves. By default, if the CPU needs it.
        """
        self._kernel_size, self._bias = weight.shape[-1], bias
        self._scales = (weight.abs().amax((1, 2, 3)) / 127).clamp(min=MIN_SCALE)
        self._zero_points = torch.zeros(len(weight), dtype=torch.long)
        data = (weight / self._scales[:, None, None, None]).round()
        # Without VNNI, oneDNN adds pairs of products in 16 bits. Halved weights cannot overflow, and sum identically.
        self._split_weights = not has_exact_accumulation() if split_weights is None else split_weights
        if self._split_weights:
            data = torch.cat([data // 2, data - data // 2], 1)
        self._padding = (self._kernel_size // 2,) * 2
        self._packed = torch.ops.onednn.qconv_prepack(
            data.to(torch.int8).contiguous(), self._scales, 1.0, 1, [1, 1], self._padding, [1, 1], 1, None
        )

    def __call__(self, source: QuantizedTensor, gains: Tensor | None = None, has_halo: bool = False) -> Tensor:
        """Return the convolution in fp32.

        Args:
            source: The input.
            gains: A factor for each output channel, if any.
            has_halo: Whether `source` includes the rows above and below the output, in place of zero padding.
        """
        return self._run_operator(source, gains, padding=(0, self._padding[1]) if has_halo else self._padding)

    def accumulate_into(self, total: Tensor, source: QuantizedTensor, gains: Tensor | None = None) -> None:
        """Add the convolution of `source`, times the optional channel `gains`, to the fp32 `total` in place."""
        operands, bias = self._build_operands(source, gains)
        geometry = [1, 1], self._padding, [1, 1], 1
        torch.ops.onednn.qconv2d_pointwise.binary(
            *operands, total, bias, *geometry, 1.0, 0, torch.float32, 1.0, 0, "sum", 1.0, "none", [], ""
        )

    def convolve_to_uint8(
        self, source: QuantizedTensor, probes: RangeProbes, with_relu: bool = False
    ) -> QuantizedTensor:
        """Return the convolution as uint8. If it saturates, it is recomputed with a wider range.

        Args:
            source: The input.
            probes: The pixels that predict the output range, which oneDNN needs in advance.
            with_relu: Whether to clamp negative outputs to zero.
        """
        patches = probes.gather_patches(source, self._kernel_size)
        low, high = compute_value_range([self._run_operator(patches, stride=self._kernel_size, padding=(0, 0))])
        low, high = 0 if with_relu else low * HEADROOM, high * HEADROOM
        while True:
            scale, zero_point = _compute_quantization_parameters(low, high)
            data = self._run_operator(source, padding=self._padding, output=(scale, zero_point, torch.uint8))
            minimum, maximum = compute_value_range([data])
            too_low, too_high = minimum == 0 and not with_relu, maximum == 255
            if not (too_low or too_high) or math.isnan(scale):
                return QuantizedTensor(data, scale, zero_point)
            margin = 64 * scale
            low, high = min(low, 0) - margin * too_low, max(high, 0) + margin * too_high

    def _run_operator(
        self,
        source: QuantizedTensor,
        gains: Tensor | None = None,
        *,
        padding: tuple[int, ...],
        stride: int = 1,
        output: tuple[float, int, torch.dtype] = (1.0, 0, torch.float32),
    ) -> Tensor:
        operands, bias = self._build_operands(source, gains)
        result = torch.ops.onednn.qconv_pointwise(
            *operands, bias, [1, stride], padding, [1, 1], 1, *output, "none", [], ""
        )
        return to_channels_last(result)

    def _build_operands(
        self, source: QuantizedTensor, gains: Tensor | None
    ) -> tuple[tuple[object, ...], Tensor | None]:
        data = torch.cat([source.data] * 2, 1) if self._split_weights else source.data
        scales, bias = self._scales, self._bias
        if gains is not None:
            scales, bias = scales * gains, None if bias is None else bias * gains
        return (data, source.scale, source.zero_point, self._packed, scales, self._zero_points), bias


def is_int8_available() -> bool:
    """Return whether this machine has oneDNN's int8 operators, which need an x86-64 CPU."""
    return torch.backends.mkldnn.is_available() and platform.machine().lower() in ("x86_64", "amd64")


@cache
def has_exact_accumulation() -> bool:
    """Return whether int8 sums cannot saturate. It runs a test, because oneDNN can be configured not to use VNNI."""
    saturated = QuantizedTensor(to_channels_last(torch.full((1, 64, 8, 8), 255, dtype=torch.uint8)), 1 / 255, 0)
    ones = torch.ones(64, 64, 3, 3)
    expected = F.conv2d(torch.ones(1, 64, 8, 8), ones, padding=1)
    return torch.allclose(QuantizedConv2d(ones, split_weights=False)(saturated), expected)
