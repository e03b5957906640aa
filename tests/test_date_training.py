"""`srcli train --multi-date`, and the simulated and real dates that it learns from."""

import json
from pathlib import Path

import pytest
import torch
from affine import Affine
from helpers import make_imagery, to_batch, write_images, write_raster

from srcli import upscale
from srcli.data.batch_random import BatchRandom
from srcli.data.degradations import DEGRADATIONS
from srcli.models.multi_date.detector_grids import DetectorGrids, estimate_detector_grids
from srcli.models.multi_date.network import MultiDate
from srcli.models.multi_date.registration import estimate_flow
from srcli.models.registry import find_model
from srcli.raster.readers.base import ReadOptions
from srcli.training.date_datamodule import build_date_batch
from srcli.training.date_losses import hold_out_date, measure_date_errors
from srcli.training.date_simulation import DatePatches, simulate_dates
from srcli.training.real_dates import RealDateSampler, find_time_series, load_date_windows

TRAIN = "train --multi-date --set blocks=1 --set width=8 --set units=1 --set date_width=4 --batch 2 --patch 16 --json"


def write_dates(directory, count=4, **options):
    hr = to_batch(make_imagery(192, 192))
    dates = (DEGRADATIONS["ortho"](hr, 2, BatchRandom.from_seed(seed))[0][0] for seed in range(count))
    return [
        str(write_raster(f"{directory}/{index}.tif", (3000 * date + 500).numpy().astype("uint16"), **options))
        for index, date in enumerate(dates)
    ]


def test_simulated_flow_is_what_registration_finds():
    random = BatchRandom.from_seed(0, 12)
    hr, never = to_batch(make_imagery(128, 128)).expand(12, -1, -1, -1), random.bernoulli(0)
    dates, target = simulate_dates(hr, 2, 2, never, never, random)
    flow = estimate_flow(dates.values[:, 0, :1], dates.values[:, 1, :1], dates.valid_mask[:, 1])
    expected = dates.flow[:, 1].mean((2, 3))
    assert (flow.mean((2, 3)) - expected).abs().median() < 0.06 < expected.abs().median()
    assert (target - hr).abs().median() < 0.03


def test_only_rasters_of_one_area_are_a_time_series():
    dates = write_dates("data/field")
    for column in range(3):
        write_dates(f"data/mosaic{column}", 1, transform=Affine(10, 0, 600_000 + 900 * column, 0, -10, 4_000_000))
    write_images("data/photographs", 3)
    assert find_time_series(["data"], ReadOptions()) == [dates]


def test_flipped_patches_keep_their_detector_grids():
    sampler = RealDateSampler(load_date_windows([write_dates("dates", 3)], ReadOptions()), torch.device("cpu"))
    patches = sampler.sample(88, BatchRandom.from_seed(0, 8))
    grids = estimate_detector_grids(patches.values[:, 0], patches.valid_mask[:, 0])
    found = grids.is_detected & patches.grids.is_detected[:, 0]
    assert found.sum() >= 4
    assert (grids.phases - patches.grids.phases[:, 0])[found].cos().mean((1, 2, 3, 4)).min() > 0.8
    torch.testing.assert_close(grids.beats[found], patches.grids.beats[found, 0], atol=0.02, rtol=0)


def test_the_held_out_date_does_not_reach_the_network():
    sampler = RealDateSampler(load_date_windows([write_dates("dates", 3)], ReadOptions()), torch.device("cpu"))
    patches, network = sampler.sample(24, BatchRandom.from_seed(0)), MultiDate(2, blocks=1)

    def predict(changed_date):
        values = patches.values.clone()
        values[:, changed_date:][:, :1] = values[:, changed_date:][:, :1].flip(3)
        batch = build_date_batch(patches._replace(values=values), torch.zeros(1, 1, 1, 1, dtype=torch.bool), 2)
        batch = hold_out_date(batch, values[:, 0, :, 4:-4, 4:-4], patches.grids.beats[:, 1])
        return network(batch.inputs, batch.dates)

    unchanged = predict(7)
    assert torch.equal(predict(1), unchanged) and not torch.equal(predict(2), unchanged)


def test_the_held_out_loss_prefers_the_true_surface_to_a_band_limited_one():
    random = BatchRandom.from_seed(0, 4)
    hr = to_batch(make_imagery(448, 448)).expand(4, -1, -1, -1)
    dates = [DEGRADATIONS["ortho"](hr, 4, random, is_single_band=True)[0] for _ in range(2)]
    values, valid_mask = torch.stack(dates, 1), torch.ones(4, 2, 1, 112, 112)
    grids = (estimate_detector_grids(date, valid_mask[:, 0]) for date in dates)
    grids = DetectorGrids(*(torch.stack(pair, 1) for pair in zip(*grids, strict=True)))
    batch = build_date_batch(
        DatePatches(values, valid_mask, grids, torch.zeros(4, 2, 2, 112, 112)), random.bernoulli(0), 4
    )
    batch = hold_out_date(batch, values[:, 0, :, 4:-4, 4:-4], grids.beats[:, 1])
    is_below_nyquist = torch.fft.fftfreq(448).abs() < 0.5 / 4
    band_limited = torch.fft.ifft2(torch.fft.fft2(hr) * is_below_nyquist * is_below_nyquist[:, None]).real
    true, ringing = (measure_date_errors(images[..., 16:-16, 16:-16], batch) for images in (hr, band_limited))
    assert grids.is_detected.all() and (true < ringing).all()


@pytest.mark.parametrize("has_real_dates", [False, True])
def test_a_trained_model_resumes_and_upscales(srcli, has_real_dates):
    dates = write_dates("dates")
    write_images("images")
    result = srcli(f"{TRAIN} --data {'dates' if has_real_dates else 'images'} --steps 2 -o run")
    assert ("1 time series of 4 dates" in result.err) == has_real_dates
    assert json.loads(srcli("train --multi-date --resume --steps 3 -o run --json").out)["steps"] == 3
    assert find_model("run/best.safetensors").takes_dates
    assert Path(upscale(dates, "fused.tif", multi_date=True, model="run/best.safetensors")["output"]).exists()


@pytest.mark.parametrize(
    ("flags", "expected"),
    [("--degradation box", "--degradation"), ("--model drdan", "--model"), ("--from drdan-lite", "--from")],
)
def test_options_of_single_image_training_are_refused(srcli, flags, expected):
    write_images("images")
    assert expected in srcli(f"train --multi-date --data images {flags}", status=2).err
