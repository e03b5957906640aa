"""The loss of the multi-date network, against a high-resolution target or a held-out real date."""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

from srcli.data.orthorectification import DetectorGeometry
from srcli.matrix_filters import blur_gaussian, upsample_lanczos
from srcli.models.multi_date.alignment import DETAIL_SIGMA, DIFFERENCE_GAIN
from srcli.models.multi_date.network import VALUE_COUNT
from srcli.models.multi_date.registration import warp
from srcli.training.datamodule import Batch, HeldOutDate

LOSS_WEIGHT = 0.05
"""The losses are relative to bicubic's. This brings them to the size of the other recipes'."""
SENSOR_MTF = 0.32
"""The contrast at Nyquist of a held-out date, relative to the output's. Sentinel-2's is about 0.3."""
HALF_WEIGHT_CHANGE, ROBUST_ERROR = 0.3, 0.1
"""In the units of the network's differences between dates."""


def hold_out_date(batch: Batch, reference: Tensor, beats: Tensor) -> Batch:
    """Hide date 1 from the network, and make it the target.

    A date equals the blurred surface only at its detector samples. Between them it is band-limited, and a loss that
    looked there, even with a low weight, would teach the network to ring. So each pixel stands for its nearest sample.

    Args:
        batch: It has a single chunk of dates.
        reference: Its date 0.
        beats: The `DetectorGrids.beats` (B, 2, 2) of date 1.

    Returns:
        `batch` with `held_out` set.
    """
    assert batch.dates and batch.contrast is not None
    (chunk,), scale = batch.dates.chunks, batch.target.shape[-1] // batch.inputs.shape[-1]
    differences, masks = chunk.features[:, 1, ..., :VALUE_COUNT].movedim(3, 1), chunk.valid_mask.movedim(4, 2)
    change = blur_gaussian(differences.square().mean(1, keepdim=True), 1.5) / HALF_WEIGHT_CHANGE**2
    unit = DIFFERENCE_GAIN / F.avg_pool2d(batch.contrast, scale).clamp(min=1e-9)
    detail = F.pixel_shuffle(differences / unit.repeat_interleave(4, 1), 2) + _extract_detail(
        upsample_lanczos(reference)
    )

    cos, sin = chunk.carriers[:, 1].unflatten(4, (-1, 4)).mean(5).permute(0, 4, 1, 2, 3).chunk(2, 4)
    phases = torch.atan2(sin, cos)
    geometry = DetectorGeometry((beats + torch.eye(2, device=beats.device))[:, None], beats.new_zeros(2))
    centers = torch.arange(phases.shape[2], device=beats.device) + 0.5
    # In the form that `warp` takes for an image of twice the size.
    flow = torch.stack(torch.meshgrid(centers, centers, indexing="xy"), 2) - 2 * geometry.to_map(phases / (2 * math.pi))
    held_out = HeldOutDate(detail, flow.movedim(4, 2), masks[:, 0] * masks[:, 1] / (1 + change).square(), unit)
    is_shown = torch.arange(masks.shape[1], device=masks.device).view(-1, 1, 1, 1) != 1
    dates = batch.dates._replace(chunks=[chunk._replace(valid_mask=chunk.valid_mask * is_shown)])
    return batch._replace(dates=dates, held_out=held_out)


def _extract_detail(subpixels: Tensor) -> Tensor:
    """Return the frequencies of `subpixels` (B, C, 2H, 2W) that dates are compared by."""
    return subpixels - blur_gaussian(subpixels, 2 * DETAIL_SIGMA)


def measure_date_errors(images: Tensor, batch: Batch) -> Tensor:
    """Return the RMSE of each of the upscaled `images` against its held-out date in `batch`, or else its target."""
    scale, real_count = images.shape[-1] // batch.inputs.shape[-1], len(batch.held_out.detail) if batch.held_out else 0
    # Inference restores local means, so most of their error is discounted.
    error = (images - batch.target)[real_count:] * (1 if batch.valid is None else batch.valid[real_count:])
    squares = [(error - 0.7 * blur_gaussian(error, 3 * scale)).square().mean((1, 2, 3))]
    if batch.held_out:
        detail, flow, weight, unit = batch.held_out
        sigma = scale * math.sqrt(-2 * math.log(SENSOR_MTF)) / math.pi
        error = _extract_detail(blur_gaussian(images[:real_count], sigma, 2 / scale)) - detail
        error = unit * warp(error.flatten(0, 1)[:, None], flow.flatten(0, 1)).view_as(unit)
        robust = 2 * ROBUST_ERROR * ((error.square() + ROBUST_ERROR**2).sqrt() - ROBUST_ERROR)
        mean = (robust.mean(1, keepdim=True) * weight).sum((1, 2, 3)) / weight.sum((1, 2, 3)).clamp(min=1e-6)
        squares.insert(0, mean * unit.reciprocal().mean((1, 2, 3)).square())
    return (torch.cat(squares) + 1e-10).sqrt()


def compute_date_loss(result: Tensor, batch: Batch) -> Tensor:
    """Return the mean RMSE of `result` relative to bicubic's on `batch`, so that smooth patches count too."""
    assert batch.contrast is not None
    baseline = measure_date_errors(batch.upsample_bicubic(), batch) + 0.01 * batch.contrast.mean((1, 2, 3)) + 1e-4
    return LOSS_WEIGHT * (measure_date_errors(result, batch) / baseline).mean()
