"""The detail score, in `check --reference` and `eval --coarse`."""

import json
import runpy
from pathlib import Path

import numpy as np
import pytest
from affine import Affine
from helpers import UTM, make_imagery, read_raster, save_small_fusion_model, write_image, write_raster
from hypothesis import given, settings
from hypothesis import strategies as st
from rasterio import warp
from scipy import ndimage

from srcli import check, evaluate, upscale_array
from srcli.data import warping
from srcli.errors import SrcliError, UsageError
from srcli.evaluation.detail import DetailReference, estimate_shift

HR_TRANSFORM = UTM["transform"] * Affine.scale(0.25)


@pytest.fixture
def hr():
    """Write `scene.tif`, 64 x 64 pixels of four 16-bit bands, and return its 8-bit RGB source at four times that."""
    values = make_imagery(256, 256)
    lr = ndimage.gaussian_filter(values.astype(float), (0, 1, 1)).reshape(3, 64, 4, 64, 4).mean((2, 4))
    bands = np.stack([lr[0].T, *lr[::-1]]) * 30 + 1000
    write_raster(
        "scene.tif", bands.astype("uint16"), lambda d: setattr(d, "descriptions", ["B01", "B02", "B03", "B04"])
    )
    return values


def check_lanczos(reference, **options):
    report = check("scene.tif", reference=reference, model="bicubic", **options)
    return report["lanczos"]["gain"], report["reference"]


@settings(max_examples=8)
@given(st.floats(-4, 4), st.floats(-4, 4), st.floats(0.1, 50), st.floats(-1000, 1000))
def test_detail_score_is_invariant_to_shift_gain_and_offset(dy, dx, gain, offset):
    surface = ndimage.gaussian_filter(make_imagery(96, 96, 1).astype(float), (0, 0.8, 0.8))
    baseline, sharper = (ndimage.gaussian_filter(surface, (0, sigma, sigma)) for sigma in (2, 1.2))
    (expected,) = DetailReference(baseline, surface, 2, np.zeros(2)).compute_gains(sharper)
    reference = ndimage.shift(surface, (0, dy, dx), mode="mirror") * gain + offset
    shift = estimate_shift(baseline, reference, 2, 3)
    assert shift == pytest.approx((dy, dx), abs=0.25)
    detail = DetailReference(baseline, reference, 2, shift)
    assert detail.compute_gains(sharper) == pytest.approx([expected], rel=0.15)
    assert detail.compute_gains(3 * baseline + 7) == pytest.approx([0], abs=1e-6)
    assert expected > 1


def test_check_scores_models_against_a_reference_from_another_sensor(hr, srcli):
    write_raster("aerial.tif", hr, transform=HR_TRANSFORM)
    report = json.loads(srcli("check scene.tif --reference aerial.tif -m sensor-lite --report a.html --json").out)
    bicubic, model = report["models"]
    assert report["reference"]["bands"] == {"B02": "3", "B03": "2", "B04": "1"}
    assert model["gain"] > report["lanczos"]["gain"] > bicubic["gain"] == 0
    assert (report["recommended"], list(model["band_gains"])) == ("sensor-lite", ["B02", "B03", "B04"])
    assert "<figcaption>reference</figcaption>" in Path("a.html").read_text()


def test_a_color_that_the_scene_lacks_is_not_matched_with_another_band(hr):
    scene = read_raster("scene.tif")[[3, 2, 1]]
    write_raster("scene.tif", scene, lambda dataset: setattr(dataset, "descriptions", ("B04", "B08", "B02")))
    _, record = check_lanczos(write_raster("a.tif", hr, transform=HR_TRANSFORM))
    assert record["bands"] == {"B04": "1", "B02": "3"}


def test_score_does_not_depend_on_the_grid_of_the_reference(hr, monkeypatch):
    expected, _ = check_lanczos(write_raster("a.tif", hr, transform=HR_TRANSFORM))
    assert check_lanczos(write_image("a.png", hr))[0] == pytest.approx(expected, abs=1e-3)
    gain, record = check_lanczos(write_raster("b.tif", hr, transform=HR_TRANSFORM * Affine.translation(-24, 18)))
    assert (gain, *record["shift"]) == pytest.approx((expected, 4.5, -6), abs=0.15)
    # Another UTM zone, with an undeclared black collar, read in several blocks.
    (x,), (y,) = warp.transform(UTM["crs"], "EPSG:32632", [499_950], [4_000_020])
    grid, warped = Affine(1.2, 0, x, 0, -1.2, y), np.zeros((3, 620, 620), "uint8")
    warp.reproject(hr, warped, HR_TRANSFORM, src_crs=UTM["crs"], dst_transform=grid, dst_crs="EPSG:32632")
    monkeypatch.setattr(warping, "MAX_READ_SIZE", 300)
    gain, _ = check_lanczos(write_raster("c.tif", warped, crs="EPSG:32632", transform=grid))
    assert gain == pytest.approx(expected, abs=0.1)


def test_nodata_is_not_scored_and_unnamed_bands_match_by_correlation(hr):
    values = hr[:1].astype("float32")
    expected, record = check_lanczos(write_raster("a.tif", values, transform=HR_TRANSFORM))
    values[:, 100:130, 90:140] = -9999
    gain, _ = check_lanczos(write_raster("b.tif", values, transform=HR_TRANSFORM, nodata=-9999))
    assert (gain, record["bands"]) == (pytest.approx(expected, abs=0.1), {"B04": "1"})


def test_windows_are_found_where_a_sparse_reference_has_data():
    values = np.zeros((1, 256, 3072), "uint8")
    surface = make_imagery(256, 3072, 1)
    values[..., 2560:2816] = surface[..., 2560:2816]
    write_raster("scene.tif", surface.reshape(1, 128, 2, -1, 2).mean((2, 4)).astype("float32"))
    gain, record = check_lanczos(
        write_raster("a.tif", values, transform=UTM["transform"] * Affine.scale(0.5), nodata=0)
    )
    assert gain > 0
    assert record["correlation"] > 0.7


@pytest.mark.parametrize(
    ("edit", "transform", "message"),
    [
        (lambda values: values[:, ::-1], HR_TRANSFORM, "cannot be registered"),
        (lambda values: values, HR_TRANSFORM * Affine.translation(999, 0), "does not overlap"),
        (lambda values: values[:, :80], HR_TRANSFORM, "only 64 x 20 pixels"),
        (lambda values: values[:, ::2, ::2], HR_TRANSFORM * Affine.scale(2), "use `scale=2`"),
        (np.ones_like, HR_TRANSFORM, "too few valid"),
    ],
)
def test_unusable_reference_is_rejected_with_the_cause(hr, edit, transform, message):
    with pytest.raises(SrcliError, match=message):
        check_lanczos(write_raster("a.tif", edit(hr), transform=transform), scale=4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"reference": "a.tif", "degradation": "blur"}, "choose one"),
        ({"multi_date": True}, "requires `reference`"),
        ({"date": "2021-08-01"}, "requires `multi_date`"),
        ({"reference": "a.tif", "multi_date": True, "date": "all"}, "shows one date"),
    ],
)
def test_conflicting_options_are_rejected(options, message):
    with pytest.raises(UsageError, match=message):
        check("scene.tif", **options)


def test_multi_date_check_scores_the_fusion_that_upscale_writes(hr, srcli):
    for day, shift in enumerate((0, 2, 5), 1):
        lr = np.roll(hr[:1], shift, (1, 2)).reshape(1, 64, 4, 64, 4).mean((2, 4))
        write_raster(f"dates/2021080{day}.tif", (30 * lr).astype("uint16"))
    reference, model = write_raster("a.tif", hr[:1], transform=HR_TRANSFORM), save_small_fusion_model(2)
    options = f"dates --multi-date --date 2021-08-02 -m {model}"
    report = json.loads(srcli(f"check {options} --reference a.tif --report a.html --json").out)
    srcli(f"upscale {options} -o fused/20210802.tif")
    _, expected = evaluate(reference, coarse="dates/20210802.tif", pred="fused", scale=2)
    assert (report["date"], [result["dates"] for result in report["models"]]) == ("dates/20210802.tif", [1, 3])
    assert report["models"][1]["gain"] == pytest.approx(expected["detail_gain"], abs=1e-3)
    single_date = check("dates/20210802.tif", reference=reference, model=model)
    assert single_date["models"][1]["gain"] != report["models"][1]["gain"]


def test_eval_gives_real_pairs_the_score_of_check(hr, srcli):
    write_raster("scene.tif", read_raster("scene.tif")[3:])
    reference = write_raster("a.tif", hr[:1], transform=HR_TRANSFORM * Affine.translation(1, 2))
    expected = check("scene.tif", reference=reference, model="sensor-lite")["models"][1]["gain"]
    bicubic, model = evaluate(reference, coarse="scene.tif", model="sensor-lite", scale=2, csv="a.csv")
    assert (bicubic["detail_gain"], model["detail_gain"]) == (0, pytest.approx(expected, abs=0.01))
    assert "detail_gain" in Path("a.csv").read_text()
    assert evaluate(reference, model="bicubic", scale=2)[0]["detail_gain"] is None


def test_score_agrees_with_the_reference_implementation(shared):
    compute_detail_gain = runpy.run_path(shared / "reference/real_pairs.py")["compute_detail_gain"]
    scene, reference = (
        shared / "data/satellite" / name for name in ("dates-test/20210811.tif", "dates-test-reference.tif")
    )
    lr = read_raster(scene)
    expected = compute_detail_gain(upscale_array(lr, model="sensor-lite"), lr, read_raster(reference))
    assert check(scene, reference=reference, model="sensor-lite")["models"][1]["gain"] == pytest.approx(
        expected, abs=2e-3
    )
