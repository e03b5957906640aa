"""Training patches: augmentation, normalization and losses."""

from pathlib import Path

import pytest
import torch
from helpers import make_imagery, to_batch, write_raster
from hypothesis import given
from hypothesis import strategies as st

from srcli.data.batch_random import BatchRandom
from srcli.data.chips import list_chips, map_chips
from srcli.data.degradations import DEGRADATIONS
from srcli.inference.executor import upscale_image
from srcli.inference.predictor import Predictor
from srcli.models.registry import find_model
from srcli.resampling import upsample_bicubic
from srcli.training.augmentation import make_pairs
from srcli.training.patches import normalize_pairs
from srcli.training.recipes import RECIPES
from srcli.training.sampler import Patches, decode_patches, encode_chip, get_channel_planes


def make_rgb_patches(hr):
    is_rgb = torch.ones(len(hr), 1, 1, 1, dtype=bool)
    return Patches(hr, None, None, 3 * is_rgb, is_rgb)


@given(st.integers(0, 2**31), st.sampled_from([2, 3, 4]))
def test_augmented_sensor_batch_is_in_range_and_has_continuous_bands(seed, scale):
    hr = to_batch(make_imagery(12 * scale, 12 * scale)).expand(20, -1, -1, -1)
    lr, target, is_rgb = make_pairs(
        make_rgb_patches(hr), scale, DEGRADATIONS["sensor"], BatchRandom.from_seed(seed, 20), True
    )
    inputs = normalize_pairs(lr, target, None, is_rgb).inputs
    assert 0 <= inputs.min() <= inputs.max() <= 1
    assert target.isfinite().all()
    is_gray, stays_gray = ((images == images[:, :1]).flatten(1).all(1) for images in (inputs, target))
    assert (is_gray & stays_gray).sum() >= 4
    assert (~is_rgb.flatten() & ~is_gray).sum() >= 3


@pytest.mark.parametrize("bands", [1, 2, 3])
def test_training_inputs_match_inference_inputs(bands):
    values = make_imagery(40, 40, 3, "uint16")[:bands]
    write_raster("bands.tif", values)
    network_inputs, chips = [], list_chips({"bands": Path("bands.tif")}, 256, print)
    predictor = Predictor.load(find_model("sensor-lite", 2), "cpu", "fp32")

    class Watched(Predictor):
        def __call__(self, images):
            network_inputs.append(images)
            return super().__call__(images)

    (loaded,) = map_chips(lambda loaded: loaded, chips, print)
    upscale_image(Watched(predictor.model, predictor.backend), loaded.hr, loaded.metadata)
    (group,) = encode_chip(loaded)
    planes = torch.from_numpy(group.hr)[None, get_channel_planes(bands, torch.arange(3))]
    lr, _ = decode_patches(planes, torch.tensor(bands))
    batch = normalize_pairs(lr, upsample_bicubic(lr, 2), None, torch.tensor(group.is_rgb))
    torch.testing.assert_close(batch.inputs[:, ::2], network_inputs[0][:, ::2], atol=1e-3, rtol=0)
    torch.testing.assert_close(batch.inputs, network_inputs[0], atol=0.05, rtol=0)
    torch.testing.assert_close(batch.upsample_bicubic(), batch.target)


def test_robust_loss_penalizes_checkerboard_patterns():
    torch.manual_seed(0)
    target, on_grid = torch.zeros(1, 3, 96, 96), torch.zeros(1, 3, 96, 96)
    on_grid[..., 1::3, 1::3] = 0.1 * torch.randn(32, 32)
    shuffled = on_grid.flatten(2)[..., torch.randperm(96 * 96)].view_as(target)
    batch = normalize_pairs(target[..., ::3, ::3], target, None, torch.tensor(True))
    assert RECIPES["robust"].loss(on_grid, batch) > 1.1 * RECIPES["robust"].loss(shuffled, batch)
