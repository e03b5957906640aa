"""Simulates a time series of orthorectified products from one high-resolution image.

The amplitudes give differences between dates like those of clear Sentinel-2 dates, with a longer tail.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from srcli.data.batch_random import BatchRandom
from srcli.data.orthorectification import (
    DENSITY_RANGE,
    DetectorGeometry,
    blur_optically,
    build_pixel_coordinates,
    draw_heading,
    resample_to_map,
    sample_detectors,
)
from srcli.matrix_filters import blur_gaussian
from srcli.models.multi_date.detector_grids import DetectorGrids

MARGIN = 4
"""The LR pixels that a patch loses on each side to border effects and shifts."""
DATE_COUNT = 8
"""The dates of a training patch. Masking some of them teaches the network smaller numbers."""
BURST_PROBABILITY = 0.18
"""A burst's frames are not resampled: their pixels are the detector's samples."""
UNBLURRED_PROBABILITY = 0.2
"""For a burst: that it was decimated by nearest neighbor or a box filter, and so has almost no optical blur."""
STABLE_PROBABILITY, STABLE_CHANGE = 0.45, 0.4
"""Dates a few weeks apart differ by little more than their aliasing. Their changes and noise are scaled down."""


class DatePatches(NamedTuple):
    """N dates of B patches, with the estimates of registration. Date 0 is clear, and defines the common grid."""

    values: Tensor
    """(B, N, 3, H, W)"""
    valid_mask: Tensor
    """(B, N, 1, H, W), 0 or 1. It misses some clouds."""
    grids: DetectorGrids
    flow: Tensor
    """(B, N, 2, H, W)"""


def _draw_field(random: BatchRandom, shape: tuple[int, ...], cell_size: float, size: int) -> Tensor:
    """Return smooth noise (B, *shape, size, size) of about unit deviation, which varies over `cell_size` pixels."""
    cell_count = max(2, round(size / cell_size))
    noise = random.normal(math.prod(shape), cell_count, cell_count)
    return 1.4 * F.interpolate(noise, size=size, mode="bilinear").unflatten(1, shape)


def _draw_surfaces(
    hr: Tensor, scale: int, date_count: int, is_composite: Tensor, change: Tensor, random: BatchRandom
) -> tuple[Tensor, Tensor]:
    """Return basis images (B, 3, 4, H, W), and the coefficients (B, 3, 4, N) that mix them into each date's surface.

    The basis is the image, objects that only some dates have, and two functions of the image's colors, which stand for
    land cover classes whose contrast changes with the season.
    """

    def draw_field(cell_size: float) -> Tensor:
        return _draw_field(random, (1,), cell_size * scale, hr.shape[-1])

    patches = (12 * (torch.maximum(draw_field(7), draw_field(3) - 0.6) - random.uniform(1, 4.5))).clamp(0, 1)
    spots = (8 * (draw_field(2.5) - random.uniform(2.4, 4.4))).clamp(0, 1)
    spot_contrast = random.log_uniform(0.08, 1.2) * torch.where(random.bernoulli(0.7), 1, -0.6)
    objects = (hr.roll(1, 0) - hr) * patches + spots * spot_contrast * random.uniform(0.7, 1.3, (3, 1, 1))
    projections = (4 * random.normal(2, 3) @ hr.flatten(2)).unflatten(2, hr.shape[2:])
    covers = (projections + random.uniform(0, 7, (2, 1, 1))).sin()
    basis = torch.cat([hr[:, :, None], objects[:, :, None], covers[:, None].expand(-1, 3, -1, -1, -1)], 2)

    per_date, is_other = (1, 1, date_count), torch.arange(date_count, device=hr.device) > 0
    differs = (random.uniform(shape=per_date) < random.uniform(-0.2, 1.6)) & is_other
    has_objects = torch.where(is_composite, random.uniform(shape=per_date) < 0.1, differs ^ random.bernoulli(0.5))
    has_objects = has_objects.float().expand(-1, 3, -1, -1)
    seasons = random.normal(1, 2, date_count) + 0.4 * random.normal(3, 2, date_count)
    seasons = seasons * change * random.log_uniform(0.0015, 0.045)
    return basis, torch.cat([torch.ones_like(has_objects), has_objects, seasons], 2)


def _disturb_dates(dates: Tensor, change: Tensor, random: BatchRandom) -> tuple[Tensor, Tensor]:
    """Return `dates` with unrelated content, blur, illumination, clouds and shadows, and a mask of most clouds."""
    date_count = dates.shape[1]
    per_scene, per_date = (1, 1, 1, 1), (date_count, 1, 1, 1)

    def draw_field(cell_size: float) -> Tensor:
        return _draw_field(random, (date_count, 1), cell_size, dates.shape[-1])

    unrelated = dates.flatten(0, 1)[random.uniform(shape=(date_count,)).flatten().argsort()].view_as(dates).mT
    texture = unrelated - blur_gaussian(unrelated, 3)
    dates = dates + texture * change[..., None] * random.log_uniform(0.01, 0.25, per_scene) * draw_field(8)
    is_useless = random.uniform(shape=per_date) < torch.where(random.uniform(shape=per_scene) < 0.04, 0.9, 0.03)
    replaced = (4 * (draw_field(6) - random.uniform(1, 9, per_date))).clamp(0, 1)
    dates = dates.lerp(unrelated, torch.where(is_useless, 1, replaced))
    dates = dates.lerp(blur_gaussian(dates, 0.7), random.uniform(-4, 0.7, per_date).relu())
    illumination = change[..., None] * random.log_uniform(0.01, 0.2, per_scene) * draw_field(8)
    dates = dates * (illumination + 0.06 * random.normal(date_count, 3, 1, 1)).exp()

    thickness = draw_field(7) + 0.3 * draw_field(2.5) - random.uniform(-0.5, 1.8, per_date)
    thickness = torch.where(random.uniform(shape=per_date) < random.uniform(-0.4, 0.5, per_scene), thickness, -9)
    cloud = random.log_uniform(0.8, 3, per_date) * (1 + 0.1 * thickness)
    opacity = (thickness * random.log_uniform(0.2, 5, per_date)).clamp(0, 1)
    dates = dates.lerp(torch.where(random.uniform(shape=per_date) < 0.7, cloud, 0.3 * dates), opacity)
    is_unmasked = random.uniform(shape=per_date) < 0.45
    return dates, ((thickness < random.uniform(-0.4, 0.4, per_date)) | is_unmasked).float()


def _estimate_grids(geometry: DetectorGeometry, size: int, is_burst: Tensor, random: BatchRandom) -> DetectorGrids:
    """Return the grids of `geometry` with the errors and the failures of `estimate_detector_grids`."""
    date_count, pixels = geometry.origin.shape[2], build_pixel_coordinates((size, size), random.device)
    phases = 2 * math.pi * (geometry.to_detector(pixels) - pixels).permute(0, 2, 1, 5, 3, 4)
    phases = phases + random.log_uniform(0.08, 0.7, (1,) * 5) * _draw_field(random, (date_count, 3, 2), 12, size)
    phases = phases + 3 * (random.uniform(shape=(date_count, 1, 2, 1, 1)) < 0.01)
    is_detected = (random.uniform(shape=(date_count,)) < 0.96) & (random.bernoulli(0.87) & ~is_burst)[:, 0, 0]
    beats = (geometry.matrix[:, 0] - torch.eye(2, device=random.device)) * is_detected[..., None, None]
    return DetectorGrids(phases * is_detected[..., None, None, None, None], beats, is_detected)


def simulate_dates(
    hr: Tensor, scale: int, date_count: int, is_single_band: Tensor, is_composite: Tensor, random: BatchRandom
) -> tuple[DatePatches, Tensor]:
    """Simulate acquisitions of a changing surface, by one random sensor for each image.

    Args:
        hr: Square images (B, 3, H, H) in [0, 1].
        scale: HR pixels per LR pixel.
        date_count: The number of dates.
        is_single_band: (B, 1, 1, 1), true where the three channels are to repeat the first.
        is_composite: (B, 1, 1, 1), true where the target is the mean surface and not that of date 0.
        random: Draws everything else.

    Returns:
        The dates and the HR target. They include MARGIN.
    """
    size, is_other = hr.shape[-1] // scale, (torch.arange(date_count, device=hr.device) > 0).view(-1, 1, 1, 1)
    change = torch.where(random.bernoulli(STABLE_PROBABILITY), STABLE_CHANGE, 1)
    basis, mixing = _draw_surfaces(hr, scale, date_count, is_composite, change, random)
    mean_without_objects = mixing.mean(3, keepdim=True) * (torch.arange(4, device=hr.device) != 1)[:, None]
    target = (basis * torch.where(is_composite, mean_without_objects, mixing[..., :1])[..., None]).sum(2)

    is_burst = random.bernoulli(BURST_PROBABILITY)
    heading = draw_heading(random) + 0.025 * random.normal(1, date_count, 1) * random.bernoulli(0.6)
    density = random.uniform(*DENSITY_RANGE, (1, 1, 2)) + 0.005 * random.normal(1, date_count, 2)
    origin = random.uniform(-0.5, 0.5, (3, date_count, 2))
    geometry = DetectorGeometry.from_heading(heading * ~is_burst, torch.where(is_burst, 1, density), origin * ~is_burst)
    shifts = random.normal(1, date_count, 2) * torch.where(is_burst, 0.6, random.log_uniform(0.1, 0.7))
    shifts = shifts.clamp(-1.5, 1.5) * is_other[:, :, 0, 0]
    band_shifts = random.normal(3, 1, 2) + random.uniform(0, 0.5) * random.normal(3, date_count, 2)
    band_shifts = band_shifts * random.uniform(-0.02, 0.08).relu() * ~is_single_band

    mtf = torch.where(random.bernoulli(0.65), random.uniform(0.24, 0.42), random.uniform(0.13, 0.65))
    mtf = torch.where(is_burst & random.bernoulli(UNBLURRED_PROBABILITY), random.uniform(0.6, 1.05), mtf)
    blurred = blur_optically(basis.flatten(1, 2), scale, mtf, random).view_as(basis)
    samples = sample_detectors(blurred, scale, geometry, shifts + band_shifts - band_shifts.mean(1, keepdim=True))
    samples = (samples * mixing[..., None, None]).sum(2)
    noise = (change * random.log_uniform(0.2 / 255, 3.5 / 255))[..., None] * random.normal(*samples.shape[1:])
    clear = resample_to_map(samples + noise, geometry, (size, size), random).transpose(1, 2)
    disturbed, valid_mask = _disturb_dates(clear, change, random)

    flow_error = 0.7 * random.normal(date_count, 2, 1, 1) + _draw_field(random, (date_count, 2), 10, size)
    flow = flow_error * random.log_uniform(0.005, 0.08)[..., None] * is_other - shifts[:, 0, :, :, None, None]

    def repeat_first_band(planes: Tensor) -> Tensor:
        return torch.where(is_single_band.view(-1, *[1] * (planes.ndim - 1)), planes[:, :, :1], planes)

    grids = _estimate_grids(geometry, size, is_burst, random)
    values = repeat_first_band(torch.where(is_other, disturbed, clear))
    valid_mask = torch.where(is_other, valid_mask, 1)
    patches = DatePatches(values, valid_mask, grids._replace(phases=repeat_first_band(grids.phases)), flow)
    return patches, torch.where(is_single_band, target[:, :1], target)
