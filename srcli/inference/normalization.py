"""Local contrast normalization, which maps bands of any range to [0, 1]. Tensors are (tiles, bands, height, width).

If a tile were scaled by its range, low-contrast terrain next to a peak or a cloud would fall below the network's own
noise. So each neighborhood is scaled to the same contrast, and only the detail that the network adds is scaled back.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from srcli.raster.data import Array
from srcli.raster.windows import Window
from srcli.resampling import average_neighborhood, pad_antisymmetric, reduce_neighborhood, upsample_extrapolated

# Offsets for `reduce_neighborhood`: the local mean, the maximum deviation from it, and the smoothing of that maximum.
TREND_OFFSETS = (1, 2, 4, 8, 1, 2, 4)
PEAK_OFFSETS = (1, 2, 4, 5)
SMOOTHING_OFFSETS = (1, 2, 4, 1, 2)
NORMALIZATION_HALO = sum((*TREND_OFFSETS, *PEAK_OFFSETS, *SMOOTHING_OFFSETS)) // 2
CHECKERBOARD_OFFSETS = (1, 2, 4, 1)
TARGET_MEAN, TARGET_AMPLITUDE = 0.45, 0.3


def get_lossless_dtype(dtype: np.dtype[np.generic]) -> torch.dtype:
    """Return the floating-point type for arithmetic on `dtype`: float32 up to 16 bits, and otherwise float64."""
    return torch.float32 if dtype.itemsize < 4 else torch.float64


def to_lossless_float(values: Array) -> Tensor:
    """Return `values` as a floating-point tensor, without rounding."""
    return torch.from_numpy(values).to(get_lossless_dtype(values.dtype))


@dataclass(frozen=True)
class NormalizedBands:
    """Bands with their local mean removed and their local contrast equalized."""

    images: Tensor
    """The network's input, in [0, 1]."""
    contrast: Tensor
    """For each pixel, the factor from the units of `images` to the raster's units."""

    @classmethod
    def from_values(cls, values: Tensor, window: Window) -> Self:
        """Return `window` of `values`, normalized. It depends on up to NORMALIZATION_HALO pixels around `window`."""
        trend_radius = sum(TREND_OFFSETS) // 2
        deviations = values - average_neighborhood(pad_antisymmetric(values, trend_radius), TREND_OFFSETS)
        magnitudes = F.pad(deviations.abs(), (NORMALIZATION_HALO - trend_radius,) * 4, mode="replicate")
        peaks = average_neighborhood(reduce_neighborhood(magnitudes, PEAK_OFFSETS, torch.maximum), SMOOTHING_OFFSETS)
        contrast = peaks[..., *window.slices] / TARGET_AMPLITUDE
        images = deviations[..., *window.slices] / contrast.clamp(min=1e-30) + TARGET_MEAN
        return cls(images.clamp_(0, 1).float(), contrast)

    def denormalize_detail(self, predictions: Tensor, scale: int) -> Tensor:
        """Return the network's `predictions` minus bicubic upsampling by `scale`, in the raster's units."""
        detail = predictions - upsample_extrapolated(self.images, scale)
        detail -= _estimate_checkerboard(detail, scale)
        return detail.to(self.contrast).mul_(upsample_extrapolated(self.contrast, scale))


def _estimate_checkerboard(detail: Tensor, scale: int) -> Tensor:
    """Return the local pattern with a period of `scale` pixels: a network artifact that a hillshade would show."""
    offsets = [offset * scale for offset in CHECKERBOARD_OFFSETS]
    return average_neighborhood(F.pad(detail, (sum(offsets) // 2,) * 4), offsets)
