"""`srcli eval`: protocols, predictions, real pairs and reports."""

import csv
import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from helpers import (
    compute_psnr,
    make_imagery,
    read_raster,
    repeat_pixels,
    to_batch,
    write_image,
    write_images,
    write_raster,
)

from srcli import evaluate
from srcli.data.catalog import DATASET_SPECS
from srcli.errors import SrcliError
from srcli.evaluation import published
from srcli.models.card import ModelCard
from srcli.models.loading import load_network
from srcli.models.registry import Model, find_model


def index_rows(finished):
    return {row["model"]: row for row in json.loads(finished.out)}


def test_eval_scores_the_pixels_that_upscale_writes(srcli):
    write_images("in", count=2, size=50)
    write_raster("in/scene.tif", make_imagery(48, 48, 2, "uint16"))
    srcli("prepare in -o set -s 3")
    srcli("upscale set/x3 -m drdan-lite -s 3 -o results")
    rows = index_rows(srcli("eval --data in -m drdan-lite -s 3 --pred results --json"))
    assert rows["results/"]["psnr"] == rows["drdan-lite"]["psnr"] > rows["bicubic"]["psnr"]
    assert (rows["results/"]["images"], rows["results/"]["protocol"]) == (3, "bands+luma")
    Path("results/1.png").unlink()
    assert "no result for 1.png" in srcli("eval --data in -s 3 --pred results", status=1).err


def test_nodata_is_not_scored(srcli):
    scores = []
    for fill in (-9999, 30000):
        values = make_imagery(64, 64, 1, "int16")
        values[:, :21] = fill
        write_raster(f"in{fill}/a.tif", values, nodata=fill)
        scores.append(index_rows(srcli(f"eval --data in{fill} -m bicubic -s 2 --json"))["bicubic"])
    assert (scores[0]["psnr"], scores[0]["ssim"], scores[0]["sam"]) == (scores[1]["psnr"], scores[1]["ssim"], None)


def test_names_stay_text_in_the_report_and_the_csv(srcli):
    write_image("in/=1+1<img src=x>.png")
    srcli("eval --data in -m drdan-lite -s 2 --csv s.csv --report r.html")
    assert next(csv.DictReader(Path("s.csv").read_text().splitlines()))["image"] == "'=1+1<img src=x>.png"
    page = Path("r.html").read_text()
    assert "=1+1&lt;img src=x&gt;.png" in page
    assert page.count("<img") == page.count('src="data:image/png') == 6
    assert "<svg" in page
    assert "not a .html" in srcli("eval --data in --report s.csv", status=2).err


def test_the_network_alone_is_scored_on_request_and_labeled_in_every_output(srcli):
    write_image("in/a.png", hr := make_imagery(48, 48))
    srcli("prepare in -o set -s 2")
    raw = (
        load_network(find_model("drdan-lite"))(to_batch(read_raster("set/x2/a.png")))[0]
        .clamp(0, 1)
        .mul(255)
        .round()
        .numpy()
    )
    options = {"model": "drdan-lite", "scale": 2, "protocol": "rgb", "precision": "fp32"}
    (_, pipeline), (_, unconstrained) = evaluate("in", **options), evaluate("in", network_alone=True, **options)
    assert (
        unconstrained["psnr"]
        == pytest.approx(compute_psnr(raw[:, 2:-2, 2:-2], hr[:, 2:-2, 2:-2]), abs=2e-4)
        != pipeline["psnr"]
    )
    assert (pipeline["scored"], unconstrained["scored"], unconstrained["precision"]) == ("pipeline", "network", "fp32")
    assert unconstrained["multiply_adds"] == pytest.approx(unconstrained["parameters"] * 640 * 360, rel=0.05)
    output = srcli("eval --data in -m bicubic -s 2 --network-alone --csv s.csv --report r.html").out
    assert all("network" in text for text in (output, Path("s.csv").read_text(), Path("r.html").read_text()))


def test_a_nearly_constant_band_does_not_dominate_the_mean(srcli):
    reference, noise = make_imagery(48, 48, 5, "uint16"), np.random.default_rng(0).normal(size=(5, 48, 48))
    reference[3], reference[4] = 100 + reference[3] % 7, 9
    write_raster("in/a.tif", reference, edit=lambda dataset: setattr(dataset, "descriptions", list("abcde")))
    for name, sigmas in {"good": (20, 20, 20, 2, 0), "poor": (80, 80, 80, 1, 0)}.items():
        write_raster(f"{name}/a.tif", (reference + noise * np.reshape(sigmas, (5, 1, 1))).round().astype("uint16"))
    _, good, poor = evaluate("in", pred=["good", "poor"], scale=2)
    assert good["psnr"] == pytest.approx(np.mean([good["bands"][name] for name in "abcd"]))
    assert good["psnr"] - poor["psnr"] == pytest.approx((3 * 12 - 6) / 4, abs=0.2)
    _, selected = evaluate("in", pred="good", scale=2, bands="c,1", data_range=10_000)
    assert selected["bands"] == pytest.approx({"c": 54, "a": 54}, abs=0.3)
    assert "PSNR by band" in srcli("eval --data in -m bicubic -s 2").out


def test_scores_by_class_and_saved_results(srcli):
    for index, name in enumerate(("city/001", "city/002", "farm/001")):
        write_image(f"in/images/{name}.png", make_imagery(24, 24, start=60 * index))
    (whole,), (farm,) = (
        evaluate(data, model="bicubic", scale=2, save=data[-2:] + "2") for data in ("in", "in/images/farm")
    )
    assert whole["classes"]["farm"] == {"images": 1, "psnr": farm["psnr"], "ssim": farm["ssim"]}
    assert whole["classes"]["city"]["images"] == 2
    assert evaluate("in", pred="in2/bicubic-x2", scale=2)[1]["psnr"] == whole["psnr"]
    Path("in2/bicubic-x2/images/city/001.png").unlink()
    assert "no result for images/city/001.png" in srcli("eval --data in -s 2 --pred in2/bicubic-x2", status=1).err


@pytest.mark.parametrize("peak", [1, 255])
def test_float_results_are_scored_unless_they_contain_nan(peak):
    write_image("in/baby.png", reference := make_imagery(24, 24))
    result = ((reference + 2.2) * (peak / 255)).clip(0, peak).astype("float32")
    write_raster("out/baby_IMDN_x2.tif", result, crs=None, transform=None)
    expected = compute_psnr((reference[:, 2:-2, 2:-2] + 2.0).clip(0, 255), reference[:, 2:-2, 2:-2])
    assert evaluate("in", pred="out", scale=2, protocol="rgb")[1]["psnr"] == pytest.approx(expected)
    result[1, 12, 12] = np.nan
    write_raster("out/baby_IMDN_x2.tif", result, crs=None, transform=None)
    with pytest.raises(SrcliError, match="NaN"):
        evaluate("in", pred="out", scale=2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--data deep --protocol rgb", "8-bit RGB or grayscale"),
        ("--data in --data-range 100", "--protocol bands"),
        ("--data in --coarse in --degradation box", "choose one"),
        ("--data in --no-align", "--coarse"),
        ("--data in --pred in --network-alone", "as they are"),
        ("--data in --pred in", "one --scale"),
        ("--data in --pred in -s 2 --precision bf16", "--precision is for a model"),
        ("--data in --save in/results", "choose another --save"),
    ],
)
def test_an_option_that_does_not_apply_is_rejected(srcli, options, message):
    write_image("in/a.png")
    write_raster("deep/a.tif", make_imagery(24, 24, 3, "uint16"))
    assert message in srcli(f"eval {options}", status=2).err


def test_real_pairs_score_like_synthetic_ones_and_replaced_files_are_reported_as_real_pairs(srcli):
    write_images("in", count=2, size=50)
    for kind in ("bicubic", "box"):
        srcli(f"prepare in -o {kind} -s 2 -s 3 --val-share 0 --degradation {kind}")
    (synthetic,) = evaluate("in", model="bicubic", scale=3, degradation="box", save="out")
    real, external = evaluate("in", coarse="box/x3", pred="out/bicubic-x3")
    assert (real["scale"], real["degradation"], real["alignment"]["corrected"]) == (3, "given", 0)
    assert real["psnr"] == external["psnr"] == synthetic["psnr"]
    shutil.copytree("box/x3", "bicubic/x3", dirs_exist_ok=True)
    kept, replaced = evaluate("bicubic", model="bicubic")
    assert (kept["degradation"], replaced["degradation"], replaced["psnr"]) == ("bicubic", "given", synthetic["psnr"])
    assert "given" in srcli("eval --data bicubic -m bicubic").out


def test_a_real_pairs_shift_gain_and_offset_are_corrected_and_reported(srcli):
    extent_values = make_imagery(100, 100, 2, "uint16")
    write_raster("hr/a.tif", extent_values[:, :96, :96])
    write_raster("seen/a.tif", extent_values[:, 2:98, 1:97] * 2 + 300)
    srcli("prepare seen -o set -s 2")
    (ideal,) = evaluate("seen", model="bicubic", scale=2)
    (aligned,), (raw,) = (
        evaluate("hr", coarse="set/x2", model="bicubic", no_align=no_align) for no_align in (False, True)
    )
    assert aligned["psnr"] == pytest.approx(ideal["psnr"], abs=0.15)
    assert raw["psnr"] < 15
    output = " ".join(srcli("eval --data hr --coarse set/x2 -m bicubic").out.split())
    assert "-2.00 high-resolution pixels down and -1.00 right" in output


def test_a_constant_frame_is_excluded():
    framed, inner = np.full((3, 128, 128), np.reshape([123, 117, 104], (3, 1, 1)), "uint8"), slice(32, 97)
    framed[:, inner, inner] = make_imagery(65, 65)
    write_image("framed/a.jpg", framed, quality=95)
    write_image("bare/a.png", read_raster("framed/a.jpg")[:, inner, inner])
    (with_frame,), (without_frame,) = (evaluate(data, model="bicubic", scale=2) for data in ("framed", "bare"))
    assert (with_frame["framed_images"], without_frame["framed_images"]) == (1, 0)
    assert with_frame["psnr"] == pytest.approx(without_frame["psnr"], abs=0.3)


def test_published_scores_appear_only_for_the_complete_dataset(srcli, monkeypatch):
    write_images("in", count=5, size=24)
    assert evaluate("in", dataset="nwpu", model="bicubic", scale=2)[0]["published_psnr"] is None
    monkeypatch.setitem(DATASET_SPECS, "nwpu", replace(DATASET_SPECS["nwpu"], test_image_count=5))
    (row,) = evaluate("in", dataset="nwpu", model="bicubic", scale=2)
    assert row["published_psnr"] is None
    monkeypatch.setitem(published.BICUBIC_LUMA_PSNR, "nwpu", [row["psnr"]])
    assert "32.760 / 0.8991" in srcli("eval --dataset nwpu --data in -m bicubic -s 2").out
    assert "32.760" not in srcli("eval --dataset nwpu --data in -m bicubic -s 2 --limit 4").out
    assert published.get_published_scores("ucmerced", "rgb", 4, 25) == {"HAUNet": (28.06, 0.7726)}
    ablated = Model(ModelCard("mine", "drdan", 2, 8, {"blocks": 20, "spatial_attention": False}))
    assert published.PUBLISHED["nwpu"][published.get_published_name(ablated)][0] == (34.692, 0.9227)


def test_replicated_bands_are_scored_at_their_native_resolution():
    lr = make_imagery(48, 48, 1, "uint16", start=100)
    write_raster("alone/a.tif", lr)
    write_raster("stack/a.tif", np.concatenate([make_imagery(96, 96, 2, "uint16"), repeat_pixels(lr, 2)]))
    options = {"model": "bicubic", "scale": 2}
    assert list(evaluate("stack", **options)[0]["bands"]) == ["1", "2"]
    assert evaluate("stack", bands=3, **options)[0]["psnr"] == evaluate("alone", **options)[0]["psnr"]


def test_known_scores_on_set5(srcli, shared):
    rows = index_rows(srcli("eval --dataset set5 -m drdan-lite -s 4 --json --data", shared / "data" / "set5"))
    assert rows["drdan-lite"]["psnr"] == pytest.approx(31.50, abs=0.02)
