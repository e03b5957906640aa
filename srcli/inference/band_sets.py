"""The sets of low-resolution bands that share a native grid, and their pixels in a window."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from srcli.inference.unguided import UnguidedUpscaler
from srcli.models.guided.calibration import Calibration, CalibrationSample
from srcli.models.guided.operators import Axis, ResamplingGrid, decimate
from srcli.models.guided.sharpen import GUIDED_HALO, compute_usable_mask
from srcli.raster.grid import NativeGrid
from srcli.raster.metadata import RasterMetadata
from srcli.raster.windows import Window

MIN_SHARED_SHIFT = 0.5
"""In high-resolution pixels. A smaller shift of the guided bands is not applied to the other bands of their set."""
BICUBIC_HALO = 3


class WindowData(NamedTuple):
    """All bands of a window, with invalid pixels filled."""

    window: Window
    values: Tensor
    valid_mask: Tensor | None
    lr_planes: Mapping[int, Tensor] | None = None
    """The low-resolution bands on their native grids, by index. If None, `values` has them with repeated pixels."""


@dataclass
class LrBandSet:
    """The bands that share a native grid, and therefore a point spread function and a registration error."""

    native_grid: NativeGrid
    bands: list[int]
    guide_bands: list[int] = field(default_factory=list)
    guided_bands: list[int] = field(default_factory=list)
    """The bands that `calibration` describes."""
    calibration: Calibration | None = None
    unguided_weights: dict[int, float] = field(default_factory=dict)
    """For each band that its guides explain poorly or not at all, the weight of the single-image model's result."""
    unguided_upscaler: UnguidedUpscaler | None = None

    @property
    def pixel_area(self) -> float:
        """The area of a native pixel, in high-resolution pixels."""
        return self.native_grid.height * self.native_grid.width

    @property
    def shift(self) -> tuple[float, float]:
        """The registration error (y, x), in high-resolution pixels."""
        return self.calibration.shift if self.calibration else (0.0, 0.0)

    @property
    def offsets(self) -> dict[int, tuple[float, float]]:
        """The registration error of each guided band beyond `shift`, in the order of the bands' indexes."""
        return dict(sorted(zip(self.guided_bands, self.calibration.offsets, strict=True))) if self.calibration else {}

    @property
    def halo(self) -> int:
        """The context that a tile needs, in high-resolution pixels."""
        lr_halo = GUIDED_HALO if self.calibration or self.unguided_weights else BICUBIC_HALO
        return math.ceil(lr_halo * max(self.native_grid.height, self.native_grid.width) + max(map(abs, self.shift)))

    def get_band_shift(self, band: int) -> tuple[float, float]:
        """Return the registration error (y, x) of `band`, in high-resolution pixels."""
        if offset := self.offsets.get(band):
            return self.shift[0] + offset[0], self.shift[1] + offset[1]
        return self.shift if max(map(abs, self.shift)) >= MIN_SHARED_SHIFT else (0.0, 0.0)

    def build_grid(self, window: Window) -> ResamplingGrid:
        """Return the native pixels that cover `window`, at their nominal position."""
        top, left, height, width = self.native_grid
        return ResamplingGrid(
            Axis.from_edge(window.height, top - window.top, height),
            Axis.from_edge(window.width, left - window.left, width),
        )

    def extract_lr(self, bands: list[int], data: WindowData, window: Window) -> Tensor:
        """Return the native pixels of `bands` that cover `window`, which lies within the window of `data`."""
        grid, crop = self.build_grid(window), window.relative_to(data.window)
        if data.lr_planes is None:
            return grid.apply(decimate, stack_bands(data.values[..., *crop.slices], bands))
        index = []
        for offset, axis, outer_axis in zip((crop.top, crop.left), grid, self.build_grid(data.window), strict=True):
            start = round((offset + axis.start - outer_axis.start) / axis.step)
            index.append(slice(start, start + axis.lr_size))
        rows, columns = index
        return torch.stack([data.lr_planes[band][..., rows, columns] for band in bands])

    def build_sample(self, bands: list[int], data: WindowData, window: Window) -> CalibrationSample:
        """Return `window` of `bands` in `data` on their native grid, with their guides."""
        grid, index = self.build_grid(window), (..., *window.relative_to(data.window).slices)
        usable = None
        if data.valid_mask is not None:
            shifted_grid = grid.with_calibration(grid.rows.mtf, *self.shift)
            usable = compute_usable_mask(shifted_grid, stack_bands(data.valid_mask[index], self.guide_bands))
        guides = stack_bands(data.values[index], self.guide_bands)
        return CalibrationSample(grid, self.extract_lr(bands, data, window), guides, usable)


def group_lr_bands(metadata: RasterMetadata) -> list[LrBandSet]:
    """Return the continuous bands of `metadata` that have a native grid, grouped by it, smallest pixels first."""
    return [LrBandSet(grid, bands) for grid, bands in metadata.native_groups.items() if grid]


def stack_bands(planes: Tensor | Mapping[int, Tensor], bands: Iterable[int]) -> Tensor:
    """Return `bands` of `planes` as one tensor. List indexing would copy `bands` to the device for every tile."""
    return torch.stack([planes[band] for band in bands])
