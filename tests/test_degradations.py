"""Degradations, and the random numbers that they draw."""

import runpy

import numpy as np
import pytest
import torch
from helpers import (
    compute_psnr,
    make_imagery,
    to_batch,
    write_image,
)
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from srcli.data import jpeg
from srcli.data.batch_random import BatchRandom
from srcli.data.degradations import DEGRADATIONS, parse_degradation
from srcli.errors import UsageError
from srcli.resampling import upsample_bicubic


@given(st.sampled_from(["bicubic", "box", "blur", "nearest"]), st.sampled_from([2, 3, 4]), st.floats(0, 6.28))
def test_no_degradation_shifts_the_image(kind, scale, angle):
    def make_ramp(count, step):
        centers = (torch.arange(count) + 0.5) * step / 100
        return (np.cos(angle) * centers + np.sin(angle) * centers[:, None])[None, None]

    lr, _ = DEGRADATIONS[kind](make_ramp(10 * scale, 1), scale, BatchRandom.from_seed(0))
    torch.testing.assert_close(lr[..., 2:-2, 2:-2], make_ramp(10, scale)[..., 2:-2, 2:-2], atol=1e-5, rtol=0)


@pytest.mark.parametrize("scale", [2, 3, 4])
def test_the_sensor_mix_is_seeded_varied_and_centered(scale):
    size = 16 * scale
    ramp = ((torch.arange(size) + 0.5) / size).expand(200, 3, size, size)
    lr, repeated_lr = (DEGRADATIONS["sensor"](ramp, scale, BatchRandom.from_seed(1, 200))[0] for _ in range(2))
    assert torch.equal(lr, repeated_lr)
    errors = (lr - (torch.arange(16) + 0.5) / 16)[..., 5:-5]
    assert abs(errors.mean()) * size < 0.02
    assert 40 < (errors.abs().amax((1, 2, 3)) > 1e-3).sum() < 120


@given(st.integers(0, 2**31), st.integers(1, 64), st.floats(0, 1))
def test_batch_samples_are_stratified(seed, count, probability):
    random = BatchRandom.from_seed(seed, count)
    assert abs(int(random.bernoulli(probability).sum()) - probability * count) <= 1


def test_samples_are_independent_of_the_batch_index():
    draws = BatchRandom.from_seed(0, 4).uniform(shape=(2, 4000))
    torch.testing.assert_close(draws.mean(2), torch.full((4, 2), 0.5), atol=0.02, rtol=0)
    assert torch.corrcoef(draws[0])[0, 1].abs() < 0.05


def test_oversampled_imagery_gets_no_optical_blur():
    slow, fast = (torch.cos(torch.pi * (torch.arange(96) + 0.5) / half_period) for half_period in (12, 3))
    hr = (0.5 + 0.2 * slow + 0.2 * fast).expand(300, 3, 32, -1)
    lr, reference = DEGRADATIONS["sensor"](hr, 2, BatchRandom.from_seed(0, 300), is_single_band=True)

    def measure_contrast(images, wave):
        center = slice(len(wave) // 4, -len(wave) // 4)
        return (images.mean((1, 2)) - 0.5)[:, center] @ wave[center] / wave[center].square().sum()

    retained_contrast = measure_contrast(lr, torch.cos(torch.pi * (torch.arange(48) + 0.5) / 6)) / measure_contrast(
        reference, slow
    )
    is_oversampled = measure_contrast(reference, fast) < 0.1
    assert is_oversampled.sum() > 30
    assert retained_contrast[is_oversampled].min() > 0.985 > 0.97 > retained_contrast[~is_oversampled].min()


@pytest.mark.parametrize("scale", [2, 3, 4])
def test_blur_has_the_requested_mtf_at_nyquist(scale):
    wave = torch.sin(torch.pi * (torch.arange(16 * scale) + 0.5) / scale).expand(1, 1, 4 * scale, -1)
    lr, _ = parse_degradation("blur:mtf=0.2")(wave, scale, BatchRandom.from_seed(0))
    assert float(lr[0, 0, 0, 8].abs()) == pytest.approx(0.2, abs=0.002)


def test_bicubic_matches_matlab(shared):
    imresize = runpy.run_path(shared / "reference" / "protocol.py")["imresize"]
    images = to_batch(make_imagery(36, 24))
    for scale in (2, 3, 4):
        torch.testing.assert_close(
            DEGRADATIONS["bicubic"](images, scale, None)[0], imresize(images, 36 // scale, 24 // scale)
        )
        torch.testing.assert_close(upsample_bicubic(images, scale), imresize(images, 36 * scale, 24 * scale))


@pytest.mark.parametrize("bands", [1, 3])
def test_jpeg_matches_libjpeg(bands):
    values = make_imagery(48, 64, bands)
    expected = np.atleast_3d(Image.open(write_image("a.jpg", values, quality=75))).transpose(2, 0, 1)
    simulated = jpeg.simulate_jpeg(to_batch(values), torch.full((1, 1, 1, 1), 75.0))[0].numpy() * 255
    assert compute_psnr(simulated, expected) > compute_psnr(values, expected) + 10


@pytest.mark.parametrize("text", ["fog", "box:mtf=0.3", "blur:mtf=7", "jpeg:quality=high", "sensor:noise=1"])
def test_invalid_degradations_are_rejected(text):
    with pytest.raises(UsageError):
        parse_degradation(text)
