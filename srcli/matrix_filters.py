"""Separable filters as matrix products, whose cost hardly depends on the kernel's radius.

They suit tiles and patches: the matrices are as large as the image. At a border, a kernel is truncated and rescaled.
"""

import math
from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

LANCZOS_RADIUS = 4
GAUSSIAN_RADIUS = 4
"""In standard deviations."""
STRIP_SIZE = 56
"""Pixels per strip. The matrices are banded, so multiplying strip by strip skips most of the zeros."""


class Strip(NamedTuple):
    """Consecutive rows of a matrix, restricted to the `inputs` columns where they are nonzero.

    If `weights` is a vector, it has the index of the input that each output copies.
    """

    weights: Tensor
    inputs: slice = slice(None)


def split_into_strips(matrix: Tensor, device: torch.device) -> list[Strip]:
    """Return the banded `matrix` (outputs, inputs), which is on the CPU, as strips on `device`."""
    strips = []
    # On a GPU, multiplying zeros costs less than launching more kernels.
    for rows in matrix.tensor_split(math.ceil(max(matrix.shape) / STRIP_SIZE) if device.type == "cpu" else 1):
        if len(nonzero_columns := rows.any(0).nonzero()):
            inputs = slice(int(nonzero_columns[0]), int(nonzero_columns[-1]) + 1)
            strips.append(Strip(rows[:, inputs].contiguous().to(device), inputs))
    return strips


def apply_strips(rows: list[Strip], columns: list[Strip], planes: Tensor) -> Tensor:
    """Return `planes` (..., H, W) with the matrix `rows` applied vertically, and `columns` horizontally."""
    # The passes commute, so the order is chosen to minimize the work.
    if sum(len(strip.weights) for strip in rows) < planes.shape[-2]:
        return _apply_horizontal(columns, _apply_vertical(rows, planes))
    return _apply_vertical(rows, _apply_horizontal(columns, planes))


def _apply_vertical(strips: list[Strip], planes: Tensor) -> Tensor:
    if strips[0].weights.ndim == 1:
        return planes.index_select(-2, strips[0].weights)
    return _concatenate([weights @ planes[..., inputs, :] for weights, inputs in strips], -2)


def _apply_horizontal(strips: list[Strip], planes: Tensor) -> Tensor:
    if strips[0].weights.ndim == 1:
        return planes.gather(-1, strips[0].weights.expand(*planes.shape[:-1], -1))
    rows = planes.flatten(0, -2)
    return _concatenate([rows[:, inputs] @ weights.T for weights, inputs in strips], 1).unflatten(0, planes.shape[:-1])


def _concatenate(parts: list[Tensor], dim: int) -> Tensor:
    return torch.cat(parts, dim) if len(parts) > 1 else parts[0]


def compute_offsets(size: int, output_size: int, device: torch.device) -> Tensor:
    """Return the distances (`output_size`, `size`) on `device`, in input pixels, between two grids' pixel centers."""
    centers = (torch.arange(output_size, device=device) + 0.5) * (size / output_size) - 0.5
    return centers[:, None] - torch.arange(size, device=device)


def normalize_rows(weights: Tensor) -> Tensor:
    """Return `weights` scaled so that each row sums to 1."""
    return weights / weights.sum(-1, keepdim=True)


def _evaluate_gaussian(distances: Tensor) -> Tensor:
    return torch.exp(-distances.clamp(max=GAUSSIAN_RADIUS).square() / 2) * (distances <= GAUSSIAN_RADIUS)


def _evaluate_lanczos(distances: Tensor) -> Tensor:
    return distances.sinc() * (distances / LANCZOS_RADIUS).sinc() * (distances < LANCZOS_RADIUS)


@lru_cache(256)
# A cached inference tensor could not be used in training.
@torch.inference_mode(False)
def _build_strips(
    kernel: Callable[[Tensor], Tensor], width: float, sizes: tuple[int, int], device: torch.device, dtype: torch.dtype
) -> list[Strip]:
    matrix = normalize_rows(kernel(compute_offsets(*sizes, torch.device("cpu")).abs() / width))
    return split_into_strips(matrix.to(dtype), device)


def _apply_kernel(images: Tensor, kernel: Callable[[Tensor], Tensor], width: float, scale: float) -> Tensor:
    rows, columns = (
        _build_strips(kernel, width, (size, round(size * scale)), images.device, images.dtype)
        for size in images.shape[-2:]
    )
    return apply_strips(rows, columns, images)


def blur_gaussian(images: Tensor, sigma: float, scale: float = 1) -> Tensor:
    """Return `images` (..., H, W) blurred by a Gaussian of `sigma` pixels, at `scale` times their size."""
    return _apply_kernel(images, _evaluate_gaussian, sigma, scale)


def blur_masked(images: Tensor, weights: Tensor, sigma: float) -> Tensor:
    """Return the local mean of `images`, weighted by `weights` and by a Gaussian of `sigma` pixels."""
    return blur_gaussian(images * weights, sigma) / blur_gaussian(weights, sigma).clamp(min=1e-12)


def upsample_lanczos(images: Tensor) -> Tensor:
    """Return `images` (..., H, W) at twice the size. Unlike bicubic, it is nearly exact to 0.38 cycles a pixel."""
    return _apply_kernel(images, _evaluate_lanczos, 1, 2)
