"""PSNR, SSIM, SAM and ERGAS."""

import numpy as np
import pytest
import torch
from helpers import (
    make_imagery,
)
from hypothesis import given
from hypothesis import strategies as st
from skimage.color import rgb2ycbcr
from skimage.metrics import peak_signal_noise_ratio, structural_similarity

from srcli.evaluation import metrics
from srcli.evaluation.protocol import ReferenceImage
from srcli.raster.data import RasterData
from srcli.raster.metadata import Band, RasterMetadata


@given(st.integers(8, 20), st.integers(8, 20), st.integers(1, 40), st.sampled_from(["luma", "rgb"]))
def test_metrics_agree_with_scikit_image(height, width, noise, protocol):
    reference = make_imagery(2 * height, 2 * width)
    result = (reference + np.random.default_rng(noise).normal(0, noise, reference.shape)).clip(0, 255).astype("uint8")
    metadata = RasterMetadata(2 * height, 2 * width, reference.dtype, (Band(),) * 3)
    score = ReferenceImage(
        RasterData(reference), RasterData(reference[:, ::2, ::2]), metadata, 2, protocol
    ).compute_score(result)
    pair = [image[:, 2:-2, 2:-2].transpose(1, 2, 0) for image in (reference, result)]
    pair = [rgb2ycbcr(image)[..., :1] for image in pair] if protocol == "luma" else pair
    assert score.psnr == pytest.approx(peak_signal_noise_ratio(*pair, data_range=255), abs=1e-4)
    ssim_options = {"gaussian_weights": True, "use_sample_covariance": False}
    assert score.ssim == pytest.approx(
        structural_similarity(*pair, data_range=255, channel_axis=2, **ssim_options), abs=1e-5
    )


def test_psnr_is_computed_per_image_over_the_valid_pixels():
    error = torch.tensor([[25.5, 255], [0, 255], [torch.nan, 0]]).view(3, 1, 1, 2).expand(-1, 3, -1, -1)
    valid_mask = torch.tensor([[True, False]])
    assert metrics.compute_psnr(error, valid_mask, data_range=255).tolist() == pytest.approx(
        [20, metrics.MAX_PSNR, np.nan], nan_ok=True
    )
    assert float(metrics.compute_psnr(error, valid_mask, mse_floor=1e-3)[1]) == pytest.approx(30)
    assert float(metrics.compute_psnr(error[1], data_range=255)) == pytest.approx(10 * np.log10(2))


def test_spectral_metrics():
    reference, result = torch.tensor([10.0, 10.0]).view(2, 1, 1), torch.tensor([10.0, 0.0]).view(2, 1, 1)
    assert metrics.compute_sam(result, reference) == pytest.approx(45)
    assert metrics.compute_ergas(result, reference, scale=2) == pytest.approx(50 * 0.5**0.5)
