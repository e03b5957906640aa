"""Recovers, from an orthorectified image alone, where its sensor sampled the surface.

Interpolation attenuates the finest detail between the original samples and preserves it at them. So the energy of
that detail beats at the difference between the detector grid's frequency and the pixel grid's, along each axis.
"""

import math
from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.nn import functional as F

from srcli.matrix_filters import blur_gaussian

BEAT_RANGE = (0.03, 0.42)
"""Across an axis, in cycles a pixel: the sine of the heading, which reaches 0.34 for Sentinel-2 in Norway."""
MAX_BEAT_ALONG_AXIS = 0.14
MAX_SKEW = 0.06
"""Between the two axes' headings, in radians. Sentinel-2 has up to 0.035; texture gives peaks at unrelated angles."""
MIN_PEAK_HEIGHT = 15
"""In mean deviations of the whitened spectrum, which shrink with the number of independent bands. In windows of 128
pixels, most bands of Sentinel-2 and Landsat 8 have 25 to 80. At 8, a third of PROBA-V's frames get a false grid, which
costs 0.4 dB."""
MIN_SIZE, MIN_FFT_SIZE = 32, 256
PHASE_SIGMA = 14
"""In pixels. Relief bends the grid, so its phase is estimated locally."""


class DetectorGrids(NamedTuple):
    """The detector grids of images (..., C, H, W), relative to their pixel grid. Axis 0 is the one nearer to x."""

    phases: Tensor
    """(..., C, 2, H, W) in radians: 0 where a pixel's center lies on a line of detector samples."""
    beats: Tensor
    """(..., 2, 2): each axis's phase gradient, as (x, y) in cycles a pixel."""
    is_detected: Tensor
    """(...). Where it is false, the pixels themselves are taken to be the detector's samples."""

    @classmethod
    def from_pixel_grid(cls, images: Tensor) -> Self:
        """Return the grids of `images` (..., C, H, W) for which no other than their pixel grid was detected."""
        leading, phases = images.shape[:-3], images.new_zeros(*images.shape[:-2], 2, *images.shape[-2:])
        return cls(phases, images.new_zeros(*leading, 2, 2), images.new_zeros(leading, dtype=torch.bool))


def estimate_detector_grids(images: Tensor, valid_mask: Tensor) -> DetectorGrids:
    """Return the grids of `images` (N, C, H, W) from the pixels where `valid_mask` (N, 1, H, W) is 1.

    The bands of an image share the direction and spacing of a grid, and each has its own phase.
    """
    height, width = images.shape[2:]
    if min(height, width) < MIN_SIZE:
        return DetectorGrids.from_pixel_grid(images)
    power = blur_gaussian((images - blur_gaussian(images, 1)).square(), 3)
    power = power + (1e-6 * images.abs().amax((2, 3), keepdim=True)).square() + 1e-30
    differences = F.pad(images.diff(4, 3), (2, 2)), F.pad(images.diff(4, 2), (0, 0, 2, 2))
    energy = torch.stack(differences, 2).square() / power[:, :, None]
    energy = (energy - blur_gaussian(energy, 6)) * valid_mask[:, None]

    (x_beat, x_height), (y_beat, y_height) = _find_peak(energy[:, :, 0]), _find_peak(energy[:, :, 1].mT)
    beats = torch.stack([x_beat, -y_beat.flip(1)], 1)
    # The spectrum is symmetric. Of the two solutions, a rotation is the one that lowers each axis's own frequency.
    beats = beats * torch.where(beats[:, 0, 0] + beats[:, 1, 1] > 0, -1, 1)[:, None, None]
    is_detected = (torch.minimum(x_height, y_height) > MIN_PEAK_HEIGHT) & ((x_beat - y_beat)[:, 1].abs() < MAX_SKEW)

    y, x = (torch.arange(size, device=images.device) for size in (height, width))
    ramps = 2 * math.pi * (beats[..., 0, None, None] * x + beats[..., 1, None, None] * y[:, None])[:, None]
    sums = (blur_gaussian(energy * carrier, PHASE_SIGMA) for carrier in (-ramps.sin(), ramps.cos()))
    # In double precision, the result does not depend on where threads split the work.
    offsets = torch.atan2(*(part.double() for part in sums)).float()
    phases = (ramps + offsets) * is_detected.view(-1, 1, 1, 1, 1)
    return DetectorGrids(phases, beats * is_detected.view(-1, 1, 1), is_detected)


def _find_peak(energy: Tensor) -> tuple[Tensor, Tensor]:
    """Return the beat (N, 2) of the x axis in `energy` (N, C, H, W), with a positive y, and its peak's height (N)."""
    size = max(MIN_FFT_SIZE, *energy.shape[2:])
    spectrum = torch.view_as_real(torch.fft.rfft2(energy.mT, (size, size))).square().sum((1, 4))
    spectrum = torch.fft.fftshift(spectrum, 1)
    along = torch.fft.fftshift(torch.fft.fftfreq(size, device=energy.device))
    across = torch.fft.rfftfreq(size, device=energy.device)
    is_plausible = (along.abs() < MAX_BEAT_ALONG_AXIS)[:, None] & (across > BEAT_RANGE[0]) & (across < BEAT_RANGE[1])
    excess = (spectrum / (blur_gaussian(spectrum, size / 25) + 1e-30) - 1) * is_plausible
    peak, index = excess.flatten(1).max(1)
    deviation = excess.abs().sum(2).sum(1) / is_plausible.sum()
    return torch.stack([along[index // len(across)], across[index % len(across)]], 1), peak / deviation
