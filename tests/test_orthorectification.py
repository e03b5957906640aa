"""The orthorectified degradation, and the recovery of its detector grid from the pixels."""

import pytest
import torch

from srcli.data.batch_random import BatchRandom
from srcli.data.degradations import DEGRADATIONS, parse_degradation
from srcli.data.orthorectification import (
    DetectorGeometry,
    blur_optically,
    build_pixel_coordinates,
    resample_to_map,
    sample_detectors,
)
from srcli.matrix_filters import blur_gaussian
from srcli.models.multi_date.detector_grids import estimate_detector_grids


def make_texture(size, seed=0):
    return blur_gaussian(BatchRandom.from_seed(seed).normal(3, size, size), 0.8)


@pytest.mark.parametrize("scale", [2, 3, 4])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_plane_is_neither_shifted_nor_distorted(scale, dtype):
    def make_plane(factor):
        y, x = ((torch.arange(size * factor, dtype=dtype) + 0.5) / factor for size in (24, 61))
        return (x - 0.6 * y[:, None]).expand(12, 1, -1, -1)

    lr, _ = DEGRADATIONS["ortho"](make_plane(scale), scale, BatchRandom.from_seed(0, 12))
    errors = lr - make_plane(1)
    assert errors[..., 5:-5, 5:-5].abs().max() < 0.2 and errors[..., 5:-5, 5:-5].mean().abs() < 0.005
    assert errors.abs().max() < 1


def test_the_mtf_parameter_sets_the_contrast_at_nyquist():
    wave = torch.sin(torch.pi * (torch.arange(128) + 0.5) / 4).expand(20, 1, 16, -1)
    blurred = blur_optically(wave, 4, parse_degradation("ortho:mtf=0.2").mtf, BatchRandom.from_seed(0, 20))
    contrast = blurred[:, 0, 8, 65] / wave[0, 0, 8, 65]
    assert contrast.mean() == pytest.approx(0.2, abs=0.01) and (contrast - 0.2).abs().max() < 0.03


@pytest.mark.parametrize("heading", [-0.35, -0.08, 0.22])
def test_the_detector_grid_is_recovered(heading):
    random = BatchRandom.from_seed(0)
    origin, size = random.uniform(-0.5, 0.5, (3, 1, 2)), (96, 96)
    geometry = DetectorGeometry.from_heading(torch.full((2,), heading), torch.tensor([0.99, 0.95]), origin)
    blurred = blur_optically(make_texture(192), 2, 0.3, random)
    samples = sample_detectors(blurred[:, :, None], 2, geometry, torch.zeros_like(origin))[:, :, 0]
    grids = estimate_detector_grids(resample_to_map(samples, geometry, size, random)[:, :, 0], torch.ones(1, 1, *size))
    phases = 2 * torch.pi * geometry.to_detector(build_pixel_coordinates(size, origin.device))[:, :, 0].movedim(4, 2)
    assert grids.is_detected.all() and (grids.phases - phases).cos().mean() > 0.85
    torch.testing.assert_close(grids.beats, geometry.matrix[:, 0, 0] - torch.eye(2), atol=0.006, rtol=0)


@pytest.mark.parametrize("images", [make_texture(128), torch.zeros(1, 3, 64, 64), make_texture(5)])
def test_no_grid_is_detected_in_an_image_that_was_not_resampled(images):
    grids = estimate_detector_grids(images, torch.ones_like(images[:, :1]))
    assert not grids.is_detected.any() and not grids.phases.any() and not grids.beats.any()
