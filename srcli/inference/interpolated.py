"""Recovers the native pixels of bands that were upsampled by interpolation, given their native resolution."""

import logging
from collections.abc import Sequence
from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.nn import functional as F

from srcli.models.guided.operators import Axis, ResamplingGrid, decimate, replicate, upsample_cubic
from srcli.raster.data import RasterData
from srcli.raster.grid import NativeGrid
from srcli.raster.windows import Window
from srcli.resampling import ValueRange, compute_local_bounds

KERNELS = ("cubic", "bilinear", "nearest")
"""Nearest neighbor leaves no exact repeats after lossy compression. Other kernels are closest to cubic."""
PHASE_COUNT = 24
"""The offsets of the native grid to test, in each of its pixels. It is a multiple of the common whole ratios."""
MIN_PHASE_EVIDENCE = 0.9
"""The native grid is taken to start at the raster's corner unless another offset leaves this fraction of its error."""
MIN_KERNEL_EVIDENCE = 1.5
"""The kernel is taken to be cubic unless its error is this many times another's. At a ratio of 2, bilinear fits
equally well, and inverting it would oversharpen a cubic input."""
RIDGE = 1e-4
MAX_FITTED_BANDS = 4

logger = logging.getLogger(__name__)


class InterpolatedGrid(NamedTuple):
    """A `native_grid`, and the index in `KERNELS` of the `kernel` that interpolated it."""

    native_grid: NativeGrid
    kernel: int

    @classmethod
    def from_samples(cls, samples: Sequence[tuple[Window, RasterData]], ratios: Sequence[float]) -> Self:
        """Return the kernel and offsets that best reproduce `samples` from native pixels of the size `ratios`."""
        fits = []
        for kernel in range(len(KERNELS)):
            (row_error, top), (column_error, left) = (_fit_offset(samples, ratios[a], a, kernel) for a in range(2))
            weight = 1 if KERNELS[kernel] == "cubic" else MIN_KERNEL_EVIDENCE
            fits.append((weight * (row_error + column_error), kernel, NativeGrid(top, left, *ratios)))
        _, kernel, grid = min(fits)
        logger.info("Input interpolated by %s from %s", KERNELS[kernel], grid)
        return cls(grid, kernel)

    def recover_pixels(self, values: Tensor, window: Window, value_ranges: Sequence[ValueRange]) -> Tensor:
        """Return the native pixels that contain a pixel center of a window, by least squares.

        Args:
            values: The window's pixels (tiles, bands, height, width).
            window: Its position.
            value_ranges: The range of each band.
        """
        top, left, height, width = self.native_grid
        grid = ResamplingGrid(
            Axis.from_edge(window.height, top - window.top, height),
            Axis.from_edge(window.width, left - window.left, width),
        )
        bounds = compute_local_bounds(grid.apply(decimate, values), value_ranges)
        return grid.apply(_invert_interpolation, values, self.kernel).clamp_(*bounds)


def _fit_offset(
    samples: Sequence[tuple[Window, RasterData]], ratio: float, dim: int, kernel: int
) -> tuple[float, float]:
    """Return the least error with which `kernel` reproduces `samples` along the axis `dim`, and the offset for it."""
    errors = [0.0] * PHASE_COUNT
    for window, pixels in samples:
        planes = torch.from_numpy(pixels.fill_nearest()[:MAX_FITTED_BANDS].astype(float)).movedim(1 + dim, 0).flatten(1)
        planes = planes - planes.mean(0)
        for phase in range(PHASE_COUNT):
            axis = Axis.from_edge(len(planes), phase * ratio / PHASE_COUNT - window[dim], ratio)
            residuals = planes - _build_interpolation(axis, kernel) @ (_invert_interpolation(axis, kernel) @ planes)
            # The pixels at a window's edge were interpolated from native pixels outside it.
            margin = min(round(3 * ratio), len(planes) // 4)
            errors[phase] += float(residuals[margin : len(planes) - margin].square().sum())
    phase = errors.index(min(errors)) if min(errors) < MIN_PHASE_EVIDENCE * errors[0] else 0
    return errors[phase], phase * ratio / PHASE_COUNT


def _build_interpolation(axis: Axis, kernel: int) -> Tensor:
    """Return the matrix from the native pixels of `axis` to its stored pixels."""
    if KERNELS[kernel] == "cubic":
        return upsample_cubic(axis)
    if KERNELS[kernel] == "nearest":
        return F.one_hot(replicate(axis), axis.lr_size).double()
    positions = axis.compute_hr_positions().clamp(0, axis.lr_size - 1)
    return (1 - (positions[:, None] - torch.arange(axis.lr_size)).abs()).clamp(min=0)


def _invert_interpolation(axis: Axis, kernel: int) -> Tensor:
    matrix = _build_interpolation(axis, kernel)
    return torch.linalg.solve(matrix.T @ matrix + RIDGE * torch.eye(axis.lr_size), matrix.T)
