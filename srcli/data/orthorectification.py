"""A model of how a satellite product is made: optical blur, sampling on a detector grid, resampling to a map grid.

The detector grid is rotated against the map grid, and its phase differs between bands and dates. So a product's
aliasing cannot be undone as that of an axis-aligned downsampling can. Vectors are (x, y) in LR pixels, and sizes are
(height, width).
"""

import math
from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.nn import functional as F

from srcli.data.batch_random import BatchRandom
from srcli.matrix_filters import compute_offsets, normalize_rows, upsample_lanczos

POLAR_HEADING_RANGE, MAX_HEADING, MAX_SKEW = (0.15, 0.29), 0.38, 0.025
"""In radians. Sentinel-2's axes measure 0.17 to 0.27 in Spain, and the Earth's rotation skews them."""
DENSITY_RANGE = (0.93, 1.03)
"""Detector samples per pixel. Sentinel-2 measures 0.95 along its track, and 0.97 to 1.0 across it."""
MAX_BAND_SHIFT = 0.1
"""The largest standard deviation of the misregistration between bands, in pixels."""


class DetectorGeometry(NamedTuple):
    """Maps a position p, relative to the map grid's central pixel, to detector coordinates `matrix @ p + origin`."""

    matrix: Tensor
    """(..., 2, 2)"""
    origin: Tensor
    """(..., 2)"""

    @classmethod
    def from_heading(cls, heading: Tensor, density: Tensor, origin: Tensor) -> Self:
        """Return the grids with each axis's `heading`, `density` in samples per pixel, and `origin`, all (..., 2)."""
        cos, sin = heading.cos(), heading.sin()
        rotation = torch.stack([cos[..., 0], sin[..., 0], -sin[..., 1], cos[..., 1]], -1).unflatten(-1, (2, 2))
        return cls((rotation * density[..., None]).expand(*origin.shape, 2), origin)

    def to_detector(self, points: Tensor) -> Tensor:
        """Return the detector coordinates (..., H, W, 2) of the map `points` (H, W, 2)."""
        return _transform_points(self.matrix, points) + self.origin[..., None, None, :]

    def to_map(self, points: Tensor) -> Tensor:
        """Return the map coordinates (..., H, W, 2) of the detector `points` (H, W, 2)."""
        a, b, c, d = self.matrix.flatten(-2).unbind(-1)
        inverse = (torch.stack([d, -b, -c, a], -1) / (a * d - b * c)[..., None]).unflatten(-1, (2, 2))
        return _transform_points(inverse, points - self.origin[..., None, None, :])


def _transform_points(matrix: Tensor, points: Tensor) -> Tensor:
    columns = matrix[..., None, None, :, :]
    return points[..., :1] * columns[..., 0] + points[..., 1:] * columns[..., 1]


def build_pixel_coordinates(size: tuple[int, int], device: torch.device) -> Tensor:
    """Return the coordinates (H, W, 2) on `device` of the pixels of a grid of `size`, relative to its central one."""
    y, x = (torch.arange(length, device=device, dtype=torch.float32) - length // 2 for length in size)
    return torch.stack(torch.meshgrid(x, y, indexing="xy"), 2)


def _interpolate(images: Tensor, points: Tensor, size: tuple[int, int], mode: str = "bicubic") -> Tensor:
    """Sample `images` at `points` (N, H, W, 2) of a grid of `size` that covers them."""
    axes = [(points[..., axis] + length // 2 + 0.5) * (2 / length) - 1 for axis, length in enumerate(size[::-1])]
    return F.grid_sample(images, torch.stack(axes, 3).to(images.dtype), mode, "reflection", align_corners=False)


def draw_heading(random: BatchRandom) -> Tensor:
    """Return both axes' headings (N, 1, 1, 2) for each image of `random`. Over half are those of a polar orbit."""
    polar = random.uniform(*POLAR_HEADING_RANGE) * random.uniform(-1, 1).sign()
    heading = torch.where(random.bernoulli(0.55), polar, random.uniform(-MAX_HEADING, MAX_HEADING))
    return heading + random.uniform(-MAX_SKEW, MAX_SKEW, (1, 1, 2))


def blur_optically(hr: Tensor, scale: int, mtf: Tensor | float, random: BatchRandom) -> Tensor:
    """Blur by a random point spread function: Gaussian optics, a square detector, and a wider halo of stray light.

    Args:
        hr: Images (N, C, H, W).
        scale: HR pixels per LR pixel.
        mtf: The contrast (N, 1, 1, 1) that remains at the LR grid's Nyquist frequency. Each axis deviates by up to 12%.
        random: Draws the function's shape.

    Returns:
        The blurred images, on the same grid.
    """
    # A wide detector or a halo would leave less contrast than a high `mtf`.
    headroom = (3 * (1 - mtf * hr.new_ones(()))).clamp(0.1, 1)
    width, halo_share = headroom * random.uniform(0.3, 1), headroom * random.uniform(-0.05, 0.18).relu()

    def build_matrix(size: int) -> Tensor:
        offsets = compute_offsets(size, size, hr.device) / scale
        halo = torch.exp(-offsets.square().clamp(max=30) / 2) * (offsets.abs() < 5)
        optical_mtf = (mtf * random.uniform(0.88, 1.12) / (1 - halo_share) / (width / 2).sinc()).clamp(max=0.95)
        spread = 2 * (-optical_mtf.log()).sqrt() / math.pi
        core = ((offsets + width / 2) / spread).erf() - ((offsets - width / 2) / spread).erf()
        return normalize_rows(normalize_rows(core).lerp(normalize_rows(halo), halo_share).to(hr.dtype))

    return build_matrix(hr.shape[2]) @ (hr @ build_matrix(hr.shape[3]).mT)


def sample_detectors(blurred: Tensor, scale: int, geometry: DetectorGeometry, shifts: Tensor) -> Tensor:
    """Sample each band at the detector positions of several acquisitions.

    Args:
        blurred: (N, C, K, H, W), K images for each band.
        scale: HR pixels per LR pixel.
        geometry: The detector grids (N, C, D) of each band's D acquisitions.
        shifts: Their geolocation errors (N, C, D, 2).

    Returns:
        The samples (N, C, K, D, h, w), on grids that cover the map grid at any heading.
    """
    height, width = blurred.shape[3] // scale, blurred.shape[4] // scale
    overhang = math.sin(MAX_HEADING)
    size = height + math.ceil(overhang * width) + 2, width + math.ceil(overhang * height) + 2
    points = geometry.to_map(build_pixel_coordinates(size, blurred.device)) + shifts[..., None, None, :]
    samples = _interpolate(blurred.flatten(0, 1), points.flatten(0, 1).flatten(1, 2), (height, width))
    return samples.view(*blurred.shape[:3], -1, *size)


def resample_to_map(samples: Tensor, geometry: DetectorGeometry, size: tuple[int, int], random: BatchRandom) -> Tensor:
    """Interpolate detector samples at the map grid's pixels, by a bilinear kernel or one between cubic and sinc.

    Args:
        samples: (N, C, D, h, w)
        geometry: Their detector grids (N, C, D).
        size: The map grid's size.
        random: Draws each image's kernel.

    Returns:
        The products (N, C, D, H, W). With an origin of 0, the two grids are taken to coincide, and samples are copied.
    """
    planes, detector_size = samples.flatten(0, 2)[:, None], (samples.shape[3], samples.shape[4])
    points = geometry.to_detector(build_pixel_coordinates(size, samples.device)).flatten(0, 2)
    linear, cubic, sinc = (
        _interpolate(source, points, detector_size, mode).view(len(samples), -1, *size)
        for source, mode in ((planes, "bilinear"), (planes, "bicubic"), (upsample_lanczos(planes), "bicubic"))
    )
    is_linear = random.bernoulli(0.08) | (geometry.origin == 0).flatten(1).all(1).view(-1, 1, 1, 1)
    products = torch.where(is_linear, linear, cubic.lerp(sinc, random.uniform(-0.3, 1.2).clamp(0, 1).to(sinc.dtype)))
    return products.view(*samples.shape[:3], *size)


def simulate_product(
    hr: Tensor, scale: int, mtf: Tensor | float, random: BatchRandom, is_single_band: Tensor | bool
) -> Tensor:
    """Simulate one orthorectified acquisition without noise.

    Args:
        hr: Images (N, C, H, W).
        scale: The downsampling factor.
        mtf: As for `blur_optically`.
        random: Draws the geometry.
        is_single_band: (N, 1, 1, 1), true where the channels repeat one band. Other bands are slightly misregistered.

    Returns:
        The LR images.
    """
    band_count, size = hr.shape[1], (hr.shape[2] // scale, hr.shape[3] // scale)
    origin, density = random.uniform(-0.5, 0.5, (band_count, 1, 2)), random.uniform(*DENSITY_RANGE, (1, 1, 2))
    geometry = DetectorGeometry.from_heading(draw_heading(random), density, origin)
    shifts = random.normal(band_count, 1, 2) * random.uniform(0, MAX_BAND_SHIFT) * (1 - 1.0 * is_single_band)
    blurred = blur_optically(hr[..., : size[0] * scale, : size[1] * scale], scale, mtf, random)
    samples = sample_detectors(blurred[:, :, None], scale, geometry, shifts - shifts.mean(1, keepdim=True))
    return resample_to_map(samples[:, :, 0], geometry, size, random)[:, :, 0]
