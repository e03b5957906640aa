"""The shipped multi-date model, on dates simulated from the sample scene: its gain, and its faithfulness."""

from functools import cache

import numpy as np
import pytest
import torch
from helpers import compute_psnr, make_imagery, to_batch

from srcli.data.batch_random import BatchRandom
from srcli.data.degradations import DEGRADATIONS
from srcli.inference.config import InferenceConfig
from srcli.inference.executor import TileExecutor
from srcli.inference.tiling import ScaleFactor
from srcli.models.loading import load_backend, load_network
from srcli.models.multi_date.network import DateChunk, FusionInputs
from srcli.models.multi_date.registration import estimate_flow, warp
from srcli.models.registry import find_model
from srcli.raster.data import RasterData
from srcli.raster.readers.base import ArrayReader, ReadOptions
from srcli.raster.readers.time_series import TimeSeriesReader

SIZE, PEAK = 96, 3000


def make_surface(scale, start=0):
    return 500 + PEAK * to_batch(make_imagery(SIZE * scale, SIZE * scale, start=start))[0].numpy()


def observe(surface, seed):
    """Return one orthorectified date of `surface`, with noise and its own gain."""
    random = BatchRandom.from_seed(seed)
    date = DEGRADATIONS["ortho"](torch.from_numpy(surface)[None], surface.shape[-1] // SIZE, random)[0]
    return (date * (1 + 0.03 * seed) + 4 * random.normal(3, SIZE, SIZE))[0].numpy()


@cache
def make_dates(scale=2):
    return tuple(observe(make_surface(scale), seed) for seed in range(6))


def fuse(dates, scale=2, model="multi-date", is_composite=False):
    readers = {str(index): ArrayReader(RasterData(date), ReadOptions()) for index, date in enumerate(dates)}
    series = TimeSeriesReader(readers, "0", is_composite=is_composite, registers=False)
    output = series.metadata.crop_and_scale(series.metadata.window, scale)
    config = InferenceConfig.from_name(model, "cpu", "fp32")
    plan = config.build_plan(series.metadata, series.read, ScaleFactor.from_scalar(scale), output, series=series)
    return TileExecutor.from_plan(plan).upscale_scene(plan).data


@cache
def fuse_clear_dates():
    return fuse(make_dates())


def score(result):
    inner = np.s_[:, 12:-12, 12:-12]
    return compute_psnr(result[inner], make_surface(result.shape[-1] // SIZE)[inner], PEAK)


def add_object(date_index, contrast):
    surface = make_surface(2)
    surface[:, 92:98, 92:98] += contrast
    return observe(surface, date_index)


def measure_object(result):
    return (result - fuse_clear_dates())[:, 92:98, 92:98].mean()


def add_cloud(date, left):
    rows, columns = np.indices(date.shape[1:])
    opacity = np.clip(3 - np.hypot(rows - 40, columns - left) / 7, 0, 1)
    return (date + opacity * (6000 - date)).astype("float32")


@pytest.mark.parametrize("scale", [2, 3, 4])
def test_more_dates_give_more_detail(scale):
    dates = make_dates(scale)
    bicubic, alone, fused = fuse(dates[:1], scale, "bicubic"), fuse(dates[:1], scale), fuse(dates, scale)
    assert score(bicubic) + 0.5 < score(alone) < score(fused) - 0.3


@pytest.mark.parametrize("contrast", [-400, 1500])
def test_an_object_on_the_shown_date_keeps_its_contrast(contrast):
    assert 0.85 < measure_object(fuse([add_object(0, contrast), *make_dates()[1:]])) / contrast < 1.1


@pytest.mark.parametrize("contrast", [-150, -400, 1500])
def test_an_object_on_all_other_dates_does_not_leak(contrast):
    dates = [make_dates()[0], *(add_object(index, contrast) for index in range(1, 6))]
    assert abs(measure_object(fuse(dates)) / contrast) < 0.04


def test_unmasked_clouds_on_other_dates_leave_no_trace():
    dates = make_dates()
    result = fuse([*dates[:4], add_cloud(dates[4], 40), add_cloud(dates[5], 55)])
    assert score(result) > score(fuse(dates[:4])) - 0.05
    block_means = (result - fuse_clear_dates()).reshape(3, -1, 8, SIZE // 4, 8).mean((2, 4))
    assert np.abs(block_means).max() < 0.005 * 6000


def test_a_composite_has_no_cloud_of_any_date():
    dates = [date / (1 + 0.03 * index) for index, date in enumerate(make_dates())]
    dates[0], dates[3] = add_cloud(dates[0], 30), add_cloud(dates[3], 54)
    assert score(fuse(dates, is_composite=True)) > score(fuse(make_dates()[:1]))


def test_useless_dates_change_nothing():
    shown = make_dates()[0]
    noise = np.random.default_rng(0).normal(2000, 300, shown.shape).astype("float32")
    useless = observe(make_surface(2, 170), 1), noise, np.full_like(shown, 6000), np.full_like(shown, np.nan)
    assert np.array_equal(fuse([shown, *useless]), fuse([shown]))


def test_the_order_and_the_radiometry_of_other_dates_do_not_matter():
    shown, *others = make_dates()
    result = fuse([shown, *(2.5 * date + 700 for date in reversed(others))])
    assert np.abs(result - fuse_clear_dates()).mean() < 1


def test_the_thread_count_does_not_change_the_pixels():
    previous = torch.get_num_threads()
    try:
        results = [torch.set_num_threads(count) or fuse(make_dates()[:3]) for count in (1, 3)]
    finally:
        torch.set_num_threads(previous)
    assert np.array_equal(*results)


@pytest.mark.parametrize("size", [(1, 1), (5, 40), (33, 7)])
def test_tiny_rasters_are_fused(size):
    dates = [date[:, : size[0], : size[1]] for date in make_dates()[:3]]
    for is_composite in (False, True):
        result = fuse(dates, is_composite=is_composite)
        assert result.shape == (3, 2 * size[0], 2 * size[1])
        assert result.mean() == pytest.approx(dates[0].mean(), rel=0.15)


def test_registration_follows_a_shift_and_a_slight_rotation():
    reference = torch.from_numpy(make_dates()[0][None, :1])
    y, x = torch.meshgrid(*[torch.linspace(-0.3, 0.3, SIZE)] * 2, indexing="ij")
    flow = torch.stack([1.3 + y, -0.7 - x])[None]
    estimate = estimate_flow(warp(reference, flow), 3 * reference + 100, torch.ones_like(reference))
    assert (estimate - flow)[..., 16:-16, 16:-16].abs().mean() < 0.05


def test_the_fast_path_on_single_dates_equals_the_plain_network_on_all_at_once():
    model, random = find_model("multi-date", 3), BatchRandom.from_seed(0)
    images, reference = random.uniform(shape=(3, 20, 24)), 0.2 * random.normal(20, 24, 80)
    chunk = DateChunk(
        0.2 * random.normal(3, 20, 24, 32), random.normal(3, 20, 24, 4, 12).sin(), torch.ones(1, 3, 20, 24, 1)
    )
    backend, chunks = load_backend(model, "cpu", "fp32"), map(DateChunk, *(part.split(1, 1) for part in chunk))
    result = backend(images, backend.network.fusion(FusionInputs(reference, chunks))[0])
    torch.testing.assert_close(result, load_network(model)(images, FusionInputs(reference, [chunk])), atol=1e-3, rtol=0)
