"""Real pairs: matching, alignment and training."""

from dataclasses import replace
from pathlib import Path
from unicodedata import normalize

import numpy as np
import pytest
import rasterio
import torch
from affine import Affine
from helpers import UTM, compute_psnr, make_imagery, write_image, write_raster
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from rasterio import warp
from scipy import ndimage

from srcli import evaluate, prepare, train
from srcli.data.batch_random import BatchRandom
from srcli.data.chips import map_chips
from srcli.data.datasets import open_dataset
from srcli.data.degradations import DEGRADATIONS
from srcli.data.name_matching import match_names
from srcli.data.registration import estimate_alignment
from srcli.errors import SrcliError, UsageError
from srcli.models.card import read_card
from srcli.progress import Reporter
from srcli.raster.windows import Window
from srcli.training.sampler import PatchSampler

TINY_RUN = {"model": "srcnn", "set": {"width": 4}, "steps": 2, "batch": 2, "patch": 8}


def downsample(values, scale, kind="bicubic"):
    lr = (
        DEGRADATIONS[kind](torch.from_numpy(values.astype(float))[None] / 255, scale, BatchRandom.from_seed(0))[0][0]
        * 255
    )
    return lr.numpy().round().clip(0, 255).astype("uint8") if values.dtype == np.uint8 else lr.numpy()


def write_pairs(hr_pattern, lr_pattern, scale=2, count=3):
    for index in range(count):
        values = make_imagery(48, 61, start=index * 70)
        write_image(hr_pattern.format(index), values)
        write_image(lr_pattern.format(index), downsample(values, scale))


def load_pairs(hr_directory, lr_directory, scale=None):
    skipped = []
    reporter = Reporter(lambda event: event.error and skipped.append(str(event.error)))
    chips = open_dataset(
        [Path(hr_directory)], None, "test", reporter, lr_sources=[Path(lr_directory)], scale=scale
    ).list_test_chips(999, None)
    return list(map_chips(lambda loaded: loaded, chips, None)), skipped


@pytest.mark.parametrize(
    ("images", "candidates", "expected"),
    [
        ("0001 0002", "X2/0001x2 X3/0001x3", {"0001": "X2/0001x2"}),
        ("baby_GT bird_GT", "baby_IMDN_x2 bird_IMDN_x2", {"baby_GT": "baby_IMDN_x2", "bird_GT": "bird_IMDN_x2"}),
        ("img_1_SRF_2_HR", "img_1_SRF_2_LR img_1_SRF_2_ScSR", {"img_1_SRF_2_HR": "img_1_SRF_2_LR"}),
        ("city/001 farm/001", "farm/001", {"farm/001": "farm/001"}),
        ("city/001 farm/001", "001", {}),
        ("city/001", "farm/001", {}),
        ("city/001 farm/002", "001", {"city/001": "001"}),
        ("train/HR/1 val/HR/1", "val/LR_x2/1", {"val/HR/1": "val/LR_x2/1"}),
        ("a a_b", "a_b_out", {"a_b": "a_b_out"}),
        ("img", "img_2 img2", {}),
        ("t_x2_y1 t_x3_y1", "t_x3_y1", {"t_x3_y1": "t_x3_y1"}),
        ("a b city", "a_sw b_sw city_night_sw", {"a": "a_sw", "b": "b_sw"}),
    ],
)
def test_names_match_in_common_dataset_layouts(images, candidates, expected):
    def index_paths(directory, names):
        return {f"{name}.png": Path(directory, f"{name}.png") for name in names.split()}

    actual = match_names(index_paths("reference", images), index_paths("other", candidates), 2)
    assert {image: [match.path for match in matches] for image, matches in actual.items() if matches} == {
        Path("reference", f"{image}.png"): [Path("other", f"{other}.png")] for image, other in expected.items()
    }


@settings(max_examples=10)
@given(st.sampled_from([2, 3, 4]), st.floats(-2, 2), st.floats(-2, 2), st.floats(0.5, 40), st.floats(-500, 500))
def test_a_shift_gain_and_offset_are_found(scale, dy, dx, gain, offset):
    hr = make_imagery(56 * scale, 56 * scale).astype(float)
    observed = downsample(ndimage.shift(hr, (0, dy * scale, dx * scale), mode="mirror"), scale, "blur")
    lr, inner = observed * gain + offset, slice(4 * scale, -4 * scale)
    actual = estimate_alignment(lr[:, 4:-4, 4:-4], hr[:, inner, inner], scale, 0)
    assert actual.shift == pytest.approx((dy * scale, dx * scale), abs=0.2)
    assert actual.gains == pytest.approx([gain] * 3, rel=0.025)
    assert actual.apply(hr)[:, inner, inner].mean() == pytest.approx(lr[:, 4:-4, 4:-4].mean(), abs=0.3 * gain)


@pytest.mark.parametrize("kind", ["bicubic", "box", "blur", "noise"])
def test_synthetic_pairs_get_no_correction(kind):
    write_image("hr/0001.png", hr := make_imagery(121, 150))
    write_image("lr/0001x3.png", lr := downsample(hr, 3, kind))
    (pair,), _ = load_pairs("hr", "lr")
    np.testing.assert_array_equal(pair.hr.data, hr[:, :120])
    np.testing.assert_array_equal(pair.lr.data, lr)


def test_pairs_that_do_not_match_are_reported_and_skipped():
    write_pairs("hr/{}.png", "lr/{}.png", count=5)
    Path("lr/1.png").unlink()
    write_image("lr/2.png", downsample(make_imagery(48, 61, start=30), 2))
    write_image("lr/3.png", make_imagery(20, 20))
    pairs, skipped = load_pairs("hr", "lr")
    assert [pair.chip.name for pair in pairs] == ["0.png", "4.png"]
    assert [message[:8] for message in skipped] == ["hr/1.png", "hr/2.png", "hr/3.png"]


@pytest.mark.parametrize("crs", [UTM["crs"], "EPSG:32632"])
def test_rasters_from_two_sensors_match_by_extent(crs):
    surface = ndimage.gaussian_filter(make_imagery(240, 240, 2).astype("float32"), (0, 1, 1))
    hr = surface.copy()
    hr[:, 100:120, 100:120] = -9999
    write_raster("air/flight7.tif", hr, nodata=-9999)
    (x,), (y,) = warp.transform(UTM["crs"], crs, [500_420], [3_999_590])
    grid, observed = Affine(10, 0, x, 0, -10, y), np.zeros((2, 150, 150), "float32")
    warp.reproject(
        surface, observed, UTM["transform"], src_crs=UTM["crs"], dst_transform=grid, dst_crs=crs, resampling=2
    )
    expected = observed * np.reshape([30, 50], (2, 1, 1)) + 900
    lr = downsample(expected, 3).astype("uint16")
    lr[:, :5] = 0
    # The transform has an error of one high-resolution pixel.
    write_raster("space/T33.tif", lr, crs=crs, transform=grid * Affine.translation(1, 0) * Affine.scale(3), nodata=0)
    write_raster("space/elsewhere.tif", lr, transform=Affine(30, 0, 600_000, 0, -30, 4_000_000))
    (pair,), skipped = load_pairs("air", "space")
    alignment, valid_mask = pair.chip.lr_source.alignment, pair.hr.valid_mask
    assert (pair.chip.lr_source.scale, pair.metadata.dtype, skipped) == (3, np.uint16, [])
    assert (*alignment.shift, *alignment.gains) == pytest.approx((0, 1, 30, 50), rel=0.02)
    assert not valid_mask[:, :15].any()
    assert 400 <= (~valid_mask[0, 15:]).sum() < 600
    assert compute_psnr(pair.hr.data[valid_mask], expected[valid_mask], np.ptp(expected)) > 45
    assert pair.metadata.georeference.crs == rasterio.CRS.from_string(crs)


@pytest.mark.parametrize(
    "layout", [("set/HR/{}.png", "set/LR/{}.png"), ("set/a/{}.png", "set/b/{}.jpg"), ("set/{}.png", "set/{}x2.png")]
)
def test_lr_copies_are_never_used_as_references(layout):
    write_pairs(*layout)
    for call in (lambda: train("set", **TINY_RUN), lambda: prepare("set", "out"), lambda: evaluate("set")):
        with pytest.raises(UsageError, match="both high- and low-resolution"):
            call()


def test_different_scenes_with_the_same_name_are_not_copies():
    write_image("set/city/1.png", make_imagery(96, 96))
    write_image("set/farm/1.png", make_imagery(48, 48, start=200))
    assert prepare("set", "out")["training_images"] == 1


def test_patches_of_real_pairs_stay_aligned_under_flips_and_rotations():
    write_image("hr/a.png", hr := make_imagery(36, 90))
    write_image("lr/a.png", downsample(hr, 3, "box"))
    chips = [pair.chip for pair in load_pairs("hr", "lr")[0]]
    sampler = PatchSampler(chips, torch.device("cpu"), 0, True, None)
    sampler.load_pool(0)
    patches = sampler.sample(48, BatchRandom.from_seed(0, 16))
    torch.testing.assert_close(torch.nn.functional.avg_pool2d(patches.hr, 3), patches.lr, atol=0.51 / 255, rtol=0)


def test_training_takes_its_scale_from_the_pairs_and_resumes(srcli):
    write_pairs("set/HR/{}.png", "set/LR/X3/{}x3.png", scale=3)
    run = train("set", coarse="set/LR", **TINY_RUN)
    card = read_card(Path(run["weights"]))
    assert (run["output"], card.scale, card.degradation, run["alignment"]["pairs"]) == ("runs/srcnn-x3", 3, "given", 3)
    assert "3 pairs need no shift" in srcli("train --resume -o runs/srcnn-x3 --steps 3").err
    write_pairs("set/HR/{}.png", "set/LR/X2/{}x2.png")
    with pytest.raises(SrcliError, match="x2, x3; choose one with `scale`"):
        train("set/HR", coarse="set/LR", **TINY_RUN)


def test_validation_pairs_may_have_the_names_of_training_ones():
    write_pairs("train/HR/{}.png", "train/LR/{}.png")
    write_image("val/HR/0.png", hr := make_imagery(48, 48, start=250))
    write_image("val/LR/0.png", downsample(hr, 2))
    assert train("train/HR", val="val/HR", coarse=["train/LR", "val/LR"], **TINY_RUN)["alignment"]["pairs"] == 4


def test_a_prepared_set_whose_lr_images_were_replaced_trains_on_them():
    write_pairs("in/{}.png", "unused/{}.png")
    prepare("in", "set", scale=2, degradation="noise", seed=3)
    assert read_card(Path(train("set", output="a", **TINY_RUN)["weights"])).degradation == "noise"
    write_pairs("in/{}.png", "set/x2/{}.png")
    assert read_card(Path(train("set", output="b", **TINY_RUN)["weights"])).degradation == "given"


def test_names_match_across_unicode_normal_forms():
    composed, decomposed = (Path(normalize(form, "São/Zürich.png")) for form in ("NFC", "NFD"))
    matches = match_names({str(composed): "hr" / composed}, {str(decomposed): "lr" / decomposed})
    assert [match.path for match in matches["hr" / composed]] == ["lr" / decomposed]


@pytest.mark.parametrize(("hr_size", "lr_size"), [((203, 203), (50, 50)), ((121, 401), (60, 200))])
def test_resized_pairs_score_like_cropped_pairs(hr_size, lr_size):
    # Resampling attenuates the sample's detail at the Nyquist frequency, which would raise the score.
    values = ndimage.gaussian_filter(make_imagery(*hr_size[::-1]), (0, 0.7, 0.7))
    hr, scale = Image.open(write_image("hr/a.png", values)), hr_size[0] // lr_size[0]
    rows = []
    for name, image in {"resized": hr, "cropped": hr.crop((0, 0, lr_size[0] * scale, lr_size[1] * scale))}.items():
        Path(name).mkdir()
        image.resize(lr_size, Image.Resampling.BICUBIC).save(f"{name}/a.png")
        rows += evaluate("hr", coarse=name, model="bicubic")
    resized, cropped = rows
    assert resized["psnr"] == pytest.approx(cropped["psnr"], abs=0.3)
    assert resized["alignment"]["largest_stretch"] == pytest.approx(hr_size[0] / lr_size[0] / scale - 1, rel=0.15)
    assert (resized["alignment"]["stretched"], cropped["alignment"]["corrected"]) == (1, 0)


def test_a_rotation_is_corrected_in_any_window_of_a_pair():
    write_image("hr/a.png", hr := make_imagery(160, 160))
    expected = ndimage.rotate(hr.astype(float), 1, (1, 2), reshape=False, mode="mirror")
    write_image("lr/a.png", downsample(expected, 2).clip(0, 255).round().astype("uint8"))
    (pair,), _ = load_pairs("hr", "lr")
    window = Window(100, 10, 150, 60)
    (corner,) = map_chips(lambda loaded: loaded, [replace(pair.chip, window=window)], None)
    assert compute_psnr(corner.hr.data, expected[:, *window.slices]) > 40
