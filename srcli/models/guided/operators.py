"""Linear operators between a window's high-resolution (HR) pixels and the low-resolution (LR) pixels that cover it.

Every operator is separable and is stored as one matrix per axis. The same code therefore handles any ratio, offset and
window size, and an exact deconvolution costs no more than an interpolation.
"""

import math
from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple, Self

import torch
from torch import Tensor

from srcli.matrix_filters import Strip, apply_strips, split_into_strips
from srcli.resampling import evaluate_cubic_kernel, mirror_indexes

MIN_WEIGHT = 1e-5
"""Smaller weights are dropped, because their products are denormal numbers, which are slow."""
NOISE_VARIANCE = 5e-4
"""Noise as a fraction of a band's variance. It limits the amplification of `deconvolve`."""
COVARIANCE_EXPONENT = 1.5
"""Exponent of the surface's spatial covariance: 1 is a random walk, 2 is smooth. Either end costs under 0.01 dB."""
DETAIL_SIGMA = 0.45
"""High-pass sigma in LR pixels. The highest frequencies predict the missing ones best: 0.9 costs 0.34 dB."""
ALIGNMENT_TOLERANCE = 0.15
"""Subpixels within this many HR pixels of the HR grid are treated as aligned, which avoids resampling."""


class Axis(NamedTuple):
    """The LR pixels along one axis of a window. Lengths are in HR pixels from the window's edge."""

    size: int
    """Number of HR pixels."""
    start: float
    """Leading edge of the first LR pixel."""
    step: float
    """Size of an LR pixel."""
    shift: float = 0
    """Misregistration: the true position of the LR pixels minus their georeferenced position."""
    mtf: float = 0.35
    """Response of the LR pixels at their Nyquist frequency, relative to that of the HR pixels."""

    @classmethod
    def from_edge(cls, size: int, edge: float, step: float) -> Self:
        """Return the axis of the LR pixels that contain an HR pixel center.

        Args:
            size: Number of HR pixels.
            edge: Position of the edge of any LR pixel.
            step: Size of an LR pixel.
        """
        return cls(size, round(edge + step * math.floor((0.5 - edge) / step), 6), step)

    @property
    def lr_size(self) -> int:
        """Number of LR pixels."""
        return math.floor((self.size - 0.5 - self.start) / self.step) + 1

    def compute_lr_centers(self) -> Tensor:
        """Return the true centers of the LR pixels, in HR pixels from the window's edge."""
        return self.start + self.shift + self.step * (torch.arange(self.lr_size, dtype=torch.float64) + 0.5)

    def compute_hr_positions(self, margin: int = 0) -> Tensor:
        """Return the HR pixel centers, with `margin` more on each side, in LR pixels from the first LR center."""
        centers = torch.arange(-margin, self.size + margin, dtype=torch.float64) + 0.5
        return (centers - self.start - self.shift) / self.step - 0.5


OperatorBuilder = Callable[..., Tensor]
"""Maps an `Axis` and settings to a matrix (outputs, inputs), or to the index of the input that each output copies."""


class ResamplingGrid(NamedTuple):
    """The LR pixels over a window of HR pixels."""

    rows: Axis
    columns: Axis

    @classmethod
    def from_planes(cls, planes: Tensor, ratio: float) -> Self:
        """Return the grid of LR pixels of size `ratio` that starts at the corner of the HR `planes`."""
        return cls(*(Axis.from_edge(size, 0, ratio) for size in planes.shape[-2:]))

    def with_calibration(self, mtf: float, y_shift: float, x_shift: float) -> Self:
        """Return a copy with the given `mtf`, and with misregistration `y_shift` and `x_shift` in HR pixels."""
        return type(self)(self.rows._replace(mtf=mtf, shift=y_shift), self.columns._replace(mtf=mtf, shift=x_shift))

    def apply(self, operator: OperatorBuilder, planes: Tensor, *settings: float) -> Tensor:
        """Apply an operator along both axes.

        Args:
            operator: One of this module's operator builders.
            planes: Input, shaped (..., height, width).
            *settings: The builder's arguments after the axis.

        Returns:
            The planes on the operator's output grid.
        """
        rows, columns = (_build_strips(operator, axis, settings, planes.device, planes.dtype) for axis in self)
        return apply_strips(rows, columns, planes)

    def extract_detail(self, lr: Tensor, sigma: float = DETAIL_SIGMA) -> Tensor:
        """Return `lr` minus its Gaussian blur of `sigma` LR pixels."""
        return lr - self.apply(blur_lr, lr, sigma)


@lru_cache(maxsize=1024)
@torch.inference_mode(False)
def _build_strips(
    operator: OperatorBuilder, axis: Axis, settings: tuple[float, ...], device: torch.device, dtype: torch.dtype
) -> list[Strip]:
    matrix = operator(axis, *settings)
    if matrix.ndim == 1:
        return [Strip(matrix.to(device))]
    matrix = torch.where(matrix.abs() < MIN_WEIGHT, 0, matrix)
    return split_into_strips((matrix / matrix.sum(1, keepdim=True)).to(dtype), device)


def decimate(axis: Axis) -> Tensor:
    """Return the HR index of each LR pixel of `axis`, which inverts `replicate`."""
    return axis._replace(shift=0).compute_lr_centers().floor().long().clamp(0, axis.size - 1)


def replicate(axis: Axis) -> Tensor:
    """Return the LR index of each HR pixel of `axis`: nearest-neighbor upsampling."""
    return (axis.compute_hr_positions() + 0.5).floor().long().clamp(0, axis.lr_size - 1)


def downsample(axis: Axis) -> Tensor:
    """Return the HR-to-LR matrix of the sensor model: a Gaussian point spread function with the MTF of `axis`."""
    sigma = _compute_psf_sigma(axis)
    return _build_gaussian_matrix(axis.compute_lr_centers() - 0.5, axis.size, sigma, 4 * sigma + 1)


def downsample_box(axis: Axis, sigma: float) -> Tensor:
    """Return the HR-to-LR matrix that blurs by `sigma` HR pixels, then averages over each LR pixel of `axis`."""
    centers, half_width = axis.compute_lr_centers() - 0.5, (axis.step + 1) / 2
    means = _build_sampling_matrix(centers, axis.size, lambda d: (half_width - d.abs()).clamp(0, 1), axis.step)
    return means @ blur_hr(axis, sigma / axis.step) if sigma else means


def blur_lr(axis: Axis, sigma: float) -> Tensor:
    """Return the matrix that blurs the LR pixels of `axis` by a Gaussian of `sigma` LR pixels."""
    return _build_gaussian_matrix(torch.arange(axis.lr_size, dtype=torch.float64), axis.lr_size, sigma, 3 * sigma)


def blur_hr(axis: Axis, sigma: float) -> Tensor:
    """Return the matrix that blurs the HR pixels of `axis` by a Gaussian of `sigma` LR pixels."""
    return blur_lr(Axis(axis.size, 0, 1), sigma * axis.step)


def upsample_gaussian(axis: Axis, sigma: float) -> Tensor:
    """Return the LR-to-HR matrix of `axis` with a Gaussian kernel of `sigma` LR pixels."""
    return _build_gaussian_matrix(axis.compute_hr_positions(), axis.lr_size, sigma, 3 * sigma)


def upsample_linear(axis: Axis) -> Tensor:
    """Return the LR-to-HR matrix of linear interpolation along `axis`."""
    return _build_sampling_matrix(axis.compute_hr_positions(), axis.lr_size, lambda d: (1 - d.abs()).relu(), 1)


def upsample_cubic(axis: Axis, margin: int = 0) -> Tensor:
    """Return the LR-to-HR matrix of cubic interpolation along `axis`, with `margin` more HR pixels on each side."""
    return _build_sampling_matrix(axis.compute_hr_positions(margin), axis.lr_size, evaluate_cubic_kernel, 2)


def deconvolve(axis: Axis) -> Tensor:
    """Return the LR-to-HR matrix that inverts `downsample` on `axis`: cubic interpolation, then residual kriging."""
    # The point spread function of the outer LR pixels extends beyond the window.
    margin = math.ceil(2 * axis.step + abs(axis.shift))
    hr_positions, lr_positions = axis.compute_hr_positions(margin), torch.arange(axis.lr_size, dtype=torch.float64)
    psf = _evaluate_gaussian(lr_positions[:, None] - hr_positions, _compute_psf_sigma(axis) / axis.step)
    psf /= psf.sum(1, keepdim=True)
    covariance = torch.exp(-(((hr_positions[:, None] - hr_positions).abs() / 2) ** COVARIANCE_EXPONENT)) @ psf.T
    identity, bicubic = torch.eye(axis.lr_size, dtype=torch.float64), upsample_cubic(axis, margin)
    residual_weights = torch.linalg.solve(psf @ covariance + NOISE_VARIANCE * identity, identity - psf @ bicubic)
    return (bicubic + covariance @ residual_weights)[margin:-margin]


def blur_as_bicubic(axis: Axis) -> Tensor:
    """Return the LR-to-LR matrix of `axis` after which `deconvolve` approximates `upsample_cubic`."""
    return downsample(axis) @ upsample_cubic(axis)


def resample_to_half_pixels(axis: Axis) -> Tensor:
    """Return the operator from the HR pixels of `axis` to half LR pixels, the network's grid at every ratio."""
    start, count = axis.start + axis.shift, 2 * axis.lr_size
    if _are_subpixels_aligned(axis, 2):
        return mirror_indexes(torch.arange(count) + round(start), axis.size)
    positions = start + axis.step / 2 * (torch.arange(count, dtype=torch.float64) + 0.5) - 0.5
    return _build_lanczos_matrix(positions, axis.size, axis.step / 2)


def resample_from_subpixels(axis: Axis, count: int = 2) -> Tensor:
    """Return the operator from `count` subpixels per LR pixel of `axis` to its HR pixels."""
    if _are_subpixels_aligned(axis, count):
        return mirror_indexes(torch.arange(axis.size) - round(axis.start + axis.shift), count * axis.lr_size)
    positions = count * axis.compute_hr_positions() + (count - 1) / 2
    return _build_lanczos_matrix(positions, count * axis.lr_size, count / axis.step)


def _compute_psf_sigma(axis: Axis) -> float:
    """Return the sigma, in HR pixels, of the Gaussian point spread function that has the MTF of `axis`."""
    return axis.step * math.sqrt(-2 * math.log(axis.mtf)) / math.pi


def _are_subpixels_aligned(axis: Axis, count: int) -> bool:
    return axis.step == count and abs(math.remainder(axis.start + axis.shift, 1)) < ALIGNMENT_TOLERANCE


def _build_gaussian_matrix(positions: Tensor, size: int, sigma: float, radius: float) -> Tensor:
    return _build_sampling_matrix(positions, size, lambda d: _evaluate_gaussian(d, sigma), radius)


def _build_lanczos_matrix(positions: Tensor, size: int, step: float) -> Tensor:
    width = max(1, step)
    return _build_sampling_matrix(
        positions, size, lambda d: (d / width).sinc() * (d / width / 3).clamp(-1, 1).sinc(), 3 * width
    )


def _build_sampling_matrix(positions: Tensor, size: int, kernel: Callable[[Tensor], Tensor], radius: float) -> Tensor:
    """Build the matrix that samples `size` pixels at `positions` (0 is the first center), with mirrored edges."""
    taps = positions.round()[:, None] + torch.arange(-math.ceil(radius), math.ceil(radius) + 1)
    weights = kernel(taps - positions[:, None])
    matrix = torch.zeros(len(positions), size, dtype=torch.float64)
    return matrix.scatter_add_(1, mirror_indexes(taps.long(), size), weights / weights.sum(1, keepdim=True))


def _evaluate_gaussian(distance: Tensor, sigma: float) -> Tensor:
    return torch.exp(-(distance / sigma).square().clamp(max=200) / 2)
