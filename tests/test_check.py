"""`srcli check` without a reference."""

import json
import shutil
from itertools import permutations
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from helpers import SAMPLE, make_imagery, write_image, write_images, write_raster
from products import write_sentinel

from srcli import check
from srcli.evaluation.charts import Chart, Series, render_charts
from srcli.evaluation.check import ModelChecker, recommend_model
from srcli.evaluation.scoring import ModelResult
from srcli.inference.executor import TileExecutor
from srcli.models.registry import find_model
from srcli.runtime.threads import limit_threads


def test_data_is_found_in_a_large_and_mostly_empty_scene():
    values = np.zeros((1, 300, 9000), "uint16")
    values[:, 160:290, 370:490] = make_imagery(130, 120, 1, "uint16")
    assert (
        check(write_raster("a.tif", values, nodata=0), model="drdan-lite", degradation="blur")["models"][1]["gain"] > 0
    )


def test_gains_are_reported_by_band_and_for_sharpened_lanczos(srcli):
    write_raster("a.tif", make_imagery(128, 128, 2, "uint16"), lambda d: setattr(d, "descriptions", ("B11", "B12")))
    report = check("a.tif", model="sensor-lite", degradation="blur")
    lite, lanczos = report["models"][1]["band_gains"], report["lanczos"]["band_gains"]
    assert all(lite[band] > lanczos[band] > 0 for band in ("B11", "B12"))
    assert all(text in srcli("check a.tif -m bicubic").out for text in ("Lanczos + unsharp", "B12"))


def test_a_product_is_checked_on_its_highest_resolution_bands_and_with_guided_sharpening():
    report = check(write_sentinel(".", size=240), model="sensor-lite", degradation="blur", report="page.html")
    assert list(report["models"][1]["band_gains"]) == ["B02", "B03", "B04", "B08"]
    assert {row["band"] for row in report["guided"] if row["gain"] > 1} >= {"B05", "B8A", "B12"}


def test_bands_that_share_a_description_have_separate_gains():
    write_raster("a.tif", make_imagery(64, 64, 3, "uint16"), lambda d: setattr(d, "descriptions", ("VV", "VV", "VH")))
    report = check("a.tif", model="sensor-lite", degradation="blur", bands="3,2,1")
    assert list(report["models"][1]["band_gains"]) == ["VH", "2", "1"]


@pytest.mark.parametrize(
    ("candidates", "expected"),
    [
        ({"slow": ((2.0, 2.0), 9), "fast": ((1.95, 1.95), 2), "medium": ((1.98, 1.98), 5)}, "fast"),
        ({"slow": ((2.0, 2.0), 9), "fast": ((1.85, 1.85), 2), "medium": ((1.98, 1.98), 5)}, "medium"),
        ({"erratic": ((5.0, -1.0), 1), "steady": ((1.5, 1.5), 9)}, "steady"),
        ({"weak": ((0.09, 0.09), 0.01)}, "bicubic"),
    ],
)
def test_the_fastest_near_best_model_is_recommended(candidates, expected):
    results = [
        ModelResult(name, np.mean(gains), dict(zip(("blur", "nearest"), gains, strict=True)), {}, {}, 0, seconds)
        for name, (gains, seconds) in ({"bicubic": ((0, 0), 0.1)} | candidates).items()
    ]
    assert all(recommend_model(list(order), 0.1) == expected for order in permutations(results))


@pytest.mark.parametrize("fastest", ["a", "b"])
def test_check_recommends_the_faster_of_two_equal_models(monkeypatch, fastest):
    for name in "ab":
        shutil.copy(find_model("drdan-lite", 2).path, f"{name}.safetensors")
    expected = f"{fastest}.safetensors"
    monkeypatch.setattr(ModelChecker, "_estimate_seconds", lambda _, one: 1 if one.model.label == expected else 2)
    scene = write_raster("scene.tif", make_imagery(64, 64))
    assert check(scene, model=["a.safetensors", "b.safetensors"], degradation="bicubic")["recommended"] == expected


def test_a_directory_of_bands_is_one_scene(srcli):
    for name, band in zip(("red", "nir"), make_imagery(64, 64, 2, "uint16"), strict=True):
        write_raster(f"bands/{name}.tif", band[None])
    assert set(check("bands", model="bicubic")["lanczos"]["band_gains"]) == {"red", "nir"}
    write_images("photos", 2)
    assert "one scene, not 2 images" in srcli("check photos", status=2).err


def test_control_characters_in_a_label_leave_a_chart_well_formed():
    svg = render_charts(Chart("x", "y", [Series("run\x1b\udc80<", [(0, 1)])]))
    assert r"run\x1b\udc80<" in ElementTree.fromstring(svg).itertext()


def test_the_default_degradation_is_ortho_only_for_a_georeferenced_scene():
    values = make_imagery(48, 48)
    product, photo = (
        check(path, model="bicubic") for path in (write_raster("a.tif", values), write_image("a.png", values))
    )
    assert list(product["lanczos"]["gains"]) == ["ortho"]
    assert list(photo["lanczos"]["gains"]) == ["blur", "box", "bicubic", "nearest"]
    assert "several times smaller" in product["note"]


def test_check_recommends_a_model_and_states_its_limitation(srcli):
    report = json.loads(srcli("check -m drdan-lite --degradation blur --json --report r.html", SAMPLE).out)
    bicubic, lite_result = report["models"]
    assert (report["recommended"], bicubic["gain"]) == ("drdan-lite", 0)
    assert lite_result["gain"] > 0.3
    assert max(map(abs, lite_result["bias"].values())) < 0.1
    assert "several times smaller" in report["note"]
    assert 'type="range"' in Path("r.html").read_text()


def test_check_recommends_bicubic_over_a_model_that_scores_lower(srcli):
    write_raster("a.tif", make_imagery(100, 100, 1, "uint16"))
    assert "--model bicubic" in srcli("check a.tif -m drdan-lite -s 3 --degradation nearest").out
    write_raster("empty.tif", np.zeros((1, 100, 100), "uint8"))
    assert "valid pixels" in srcli("check empty.tif -m bicubic", status=1).err


def test_timing_gives_each_worker_its_own_tiles(monkeypatch):
    batches, upscale_tiles = [], TileExecutor.upscale_tiles
    monkeypatch.setattr(
        TileExecutor, "upscale_tiles", lambda self, tiles: batches.append(tiles) or upscale_tiles(self, tiles)
    )
    with limit_threads(2):
        check(write_raster("a.tif", make_imagery(40, 600)), model="sensor-lite", degradation="blur")
    identities = [id(tile) for batch in batches for tile in batch]
    assert len(set(identities)) == len(identities) > 1
