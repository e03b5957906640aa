"""`eval --dataset probav`, on simulated scenes in the dataset's layout."""

import csv
import runpy
from pathlib import Path

import numpy as np
import pytest
from helpers import make_imagery, save_small_fusion_model, write_image
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

from srcli import evaluate
from srcli.errors import UsageError
from srcli.evaluation import probav
from srcli.evaluation.metrics import compute_cpsnr


def write_scene(directory, start=0, frame_count=5):
    """Write shifted frames, of which the first has a masked cloud."""
    hr = make_imagery(120, 120, 1, "uint16", start)
    write_image(f"{directory}/HR.png", hr)
    write_image(f"{directory}/SM.png", np.full(hr.shape, 255, "uint8"))
    for index in range(frame_count):
        shifted = np.roll(hr, (index % 3 - 1, index * 2 // 3 % 3), (1, 2))
        frame, mask = shifted.reshape(1, 40, 3, 40, 3).mean((2, 4)), np.full((1, 40, 40), 255, "uint8")
        if index == 0:
            frame[:, :20], mask[:, :20] = 60_000, 0
        write_image(f"{directory}/LR{index:03}.png", frame.astype("uint16"))
        write_image(f"{directory}/QM{index:03}.png", mask)


@given(st.integers(-3, 3), st.integers(-3, 3), st.floats(-99, 99))
def test_cpsnr_ignores_a_shift_a_bias_and_masked_pixels(dy, dx, bias):
    reference = make_imagery(30, 36, 1, "uint16")[0]
    error = np.where(np.indices(reference.shape).sum(0) % 2, 10, -10)
    prediction, valid_mask = np.roll(reference + error + bias, (dy, dx), (0, 1)), np.ones(reference.shape, bool)
    reference[10:14, 10:14], valid_mask[10:14, 10:14] = 0, False
    assert compute_cpsnr(prediction, reference, valid_mask, 10_000) == pytest.approx(60)


def test_cpsnr_agrees_with_the_reference_implementation(shared):
    reference = make_imagery(48, 48, 1, "uint16")[0]
    prediction, valid_mask = ndimage.gaussian_filter(np.roll(reference, 2, 0), 1), reference < 7000
    expected = runpy.run_path(shared / "reference/real_pairs.py")["compute_cpsnr"](prediction, reference, valid_mask)
    assert compute_cpsnr(prediction, reference, valid_mask, 65535) == pytest.approx(expected)


def test_only_validation_scenes_are_scored_and_complete_bands_get_published_figures(srcli, monkeypatch):
    monkeypatch.setitem(probav.VALIDATION_SCENE_COUNTS, "NIR", 1)
    for index, name in enumerate(("val/NIR/imgset0600", "val/RED/imgset0007", "train/RED/imgset0000")):
        write_scene(f"data/{name}", 50 * index)
    rows = evaluate("data", dataset="probav", model="sensor-lite", csv="scores.csv")
    assert [(row["band"], row["images"], row["published"].get("RAMS")) for row in rows[::2]] == [
        ("NIR", 1, 48.23),
        ("RED", 1, None),
    ]
    # The clouded frame would score under 15 dB.
    assert min(row["cpsnr"] for row in rows) > 30 and rows[0]["cpsnr"] != rows[1]["cpsnr"]
    scores = [float(line["cpsnr"]) for line in csv.DictReader(Path("scores.csv").read_text().splitlines())]
    assert scores == pytest.approx([row["cpsnr"] for row in rows])
    assert "RAMS, published" in srcli("eval --dataset probav --data data -m bicubic").out


def test_a_multi_date_model_gets_every_frame_without_its_clouds():
    write_scene("data/RED/a", frame_count=3)
    bicubic, fused = evaluate("data", dataset="probav", model=save_small_fusion_model(3))
    assert (bicubic["dates"], fused["dates"]) == (1, 3)
    assert fused["cpsnr"] > 30


def test_a_damaged_scene_is_named_and_skipped(srcli):
    for name in "ab":
        write_scene(f"data/RED/{name}")
    Path("data/RED/a/QM001.png").unlink()
    result = srcli("eval --dataset probav --data data -m bicubic")
    assert "QM001.png" in result.err
    assert "not the validation scenes): 1 RED scenes" in result.out


@pytest.mark.parametrize("options", [{"data": None}, {"scale": 2}, {"degradation": "blur"}, {"nodata": 0}])
def test_options_that_do_not_apply_are_rejected(options):
    with pytest.raises(UsageError, match=f"`{next(iter(options))}`"):
        evaluate(**{"data": ".", "dataset": "probav"} | options)
