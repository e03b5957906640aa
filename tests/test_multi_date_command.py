"""`srcli upscale --multi-date`: inputs, outputs and records, with a small untrained network."""

import json
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest
import rasterio
from affine import Affine
from helpers import (
    UTM,
    list_names,
    make_imagery,
    read_masks,
    read_raster,
    repeat_pixels,
    save_small_fusion_model,
    write_image,
    write_raster,
)
from products import write_item, write_sentinel
from test_time_series import add_cloud, crop_scene, write_date

from srcli import upscale
from srcli.jobs.job import JobRun
from srcli.jobs.series import open_dates
from srcli.raster.readers.base import ReadOptions
from srcli.raster.readers.time_series import TimeSeriesReader

MODEL = "small.safetensors"
COMMAND = f"upscale --multi-date -m {MODEL}"


@pytest.fixture(autouse=True)
def write_inputs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_small_fusion_model(2)
    write_date("dates/20210801.tif", add_cloud(crop_scene()))
    write_date("dates/20210802.tif")
    write_date("dates/20210803.tif", crop_scene(43, 38) + 50)


def test_default_output_shows_the_clearest_date_and_reports_all(srcli):
    write_date("dates/20210804.tif", crop_scene(130, 120))
    result = srcli(f"{COMMAND} dates --json --count-band")
    record = json.loads(result.out)
    assert (record["output"], record["date"], record["class_bands"]) == ("dates_x2.tif", "20210802.tif", [])
    assert "Showing dates/20210802.tif" in result.err
    assert "leaving out dates/20210804.tif" in result.err
    shifts, weights = ([date[key] for date in record["dates"]] for key in ("shift", "weight"))
    assert (shifts[2], shifts[3]) == (pytest.approx([-3, 2], abs=0.1), None)
    assert (sum(weights), weights[3]) == (pytest.approx(1, abs=0.01), 0)
    with rasterio.open("dates_x2.tif") as output, rasterio.open("dates/20210802.tif") as source:
        assert (output.bounds, output.descriptions[-1]) == (source.bounds, "date_count")
        assert 1 <= output.read(3).min() < output.read(3).max() <= 3
        np.testing.assert_allclose(output.read([1, 2]).mean((1, 2)), source.read().mean((1, 2)), rtol=2e-3)


def test_input_order_and_earlier_outputs_have_no_effect():
    names = sorted(map(str, Path("dates").iterdir()))
    first = upscale(names, multi_date=True, model=MODEL, date="2021-08-03")["output"]
    assert first == "dates/20210803_x2.tif"
    upscale([first, *names[::-1]], "second.tif", multi_date=True, model=MODEL, date="2021-08-03")
    assert np.array_equal(read_raster(first), read_raster("second.tif"))


def test_all_dates_equal_their_single_outputs(srcli):
    assert len(srcli(f"{COMMAND} dates --date all --dry-run").out.splitlines()) == 3
    srcli(f"{COMMAND} dates --date all")
    assert list_names("dates_x2") == list_names("dates")
    srcli(f"{COMMAND} dates --date 20210801 -o one.tif")
    assert np.array_equal(read_raster("one.tif"), read_raster("dates_x2/20210801.tif"))


def test_composite_has_no_cloud_of_any_date(srcli):
    write_date("dates/20210802.tif", add_cloud(crop_scene()[:, ::-1])[:, ::-1])
    write_date("dates/20210803.tif", add_cloud(crop_scene()[..., ::-1])[..., ::-1])
    assert json.loads(srcli(f"{COMMAND} dates --date composite -o out.tif --json").out)["date"] == "composite"
    means = read_raster("out.tif").reshape(2, 8, 16, 8, 16).mean((2, 4))
    np.testing.assert_allclose(means, crop_scene().reshape(2, 8, 8, 8, 8).mean((2, 4)), rtol=0.1)


def test_item_collection_is_a_series(srcli):
    features = []
    for day in (1, 2):
        item = json.loads(write_item(f"items/{day}", f"./{day}/").read_text())
        features.append(
            item | {"id": f"S2.{day}", "properties": item["properties"] | {"datetime": f"2021-08-0{day}T10:00:00Z"}}
        )
    Path("items/search.json").write_text(json.dumps({"type": "FeatureCollection", "features": features}))
    options = "items/search.json --bands red -s 2"
    record = json.loads(srcli(f"{COMMAND} {options} --date 2021-08-02 --json").out)
    assert (record["output"], record["date"]) == ("items/search_x2.tif", "S2.2.json")
    srcli(f"{COMMAND} {options} --date all -o series/")
    assert list_names("series") == ["S2.1.tif", "S2.2.tif"]


def test_products_of_different_baselines_and_a_burst_are_series():
    products = [write_sentinel("a.SAFE"), write_sentinel("b.SAFE", offset=0)]
    record = upscale(products, "out.tif", multi_date=True, model=MODEL, resolution=5, bands="B04,SCL")
    assert (record["width"], [date["excluded"] for date in record["dates"]]) == (120, [None, None])
    for index in range(2):
        write_image(f"burst/{index}.png", (crop_scene(40 + index)[[0, 1, 1]] // 64).astype("uint8"))
    assert upscale("burst", "out.png", multi_date=True, model=MODEL)["width"] == 128


def test_interrupted_job_resumes_to_the_same_pixels(srcli, monkeypatch):
    for index, path in enumerate(Path("dates").iterdir()):
        write_date(path, make_imagery(32, 400, 1, "uint16", start=index))
    srcli(f"{COMMAND} dates -o whole.tif")
    write_tile = JobRun.write_tile

    def interrupt_second_tile(run, index, encoded):
        if index:
            run.save_progress()
            raise KeyboardInterrupt
        write_tile(run, index, encoded)

    with monkeypatch.context() as patch:
        patch.setattr(JobRun, "write_tile", interrupt_second_tile)
        srcli(f"{COMMAND} dates -o resumed.tif", status=130)
    assert "Resuming" in srcli(f"{COMMAND} dates -o resumed.tif").err
    assert np.array_equal(read_raster("resumed.tif"), read_raster("whole.tif"))


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("upscale dates --date all", "--date requires --multi-date"),
        (f"{COMMAND} dates/20210801.tif", "takes 2 to 100 dates, and found 1"),
        ("upscale dates --multi-date -m drdan", "drdan takes one date"),
        (f"{COMMAND} dates --date all -o one.tif", "must be a directory"),
        (f"{COMMAND} dates --guide dates/20210802.tif", "--guide would replace the detail"),
    ],
)
def test_invalid_options_are_named(srcli, command, expected):
    assert expected in srcli(command, status=2).err


def test_band_files_are_one_date_and_are_fused_by_default(srcli):
    for day in (1, 2):
        for name, values in zip(("B03", "B04"), crop_scene(40 + day), strict=True):
            write_date(f"bands/{day}/{name}.tif", values[None])
        transform = UTM["transform"] @ Affine.translation(40, 40) @ Affine.scale(2)
        write_raster(f"bands/{day}/B11.tif", crop_scene()[:1, ::2, ::2], transform=transform)
    record = json.loads(srcli(f"{COMMAND} bands --dry-run --json").out)
    assert (len(record["dates"]), record["bands"], record["scale"]) == (2, 3, 2)


def test_all_dates_are_rendered_with_one_stretch():
    records = upscale("dates", "out", multi_date=True, model=MODEL, date="all", render=True)
    expected = upscale("dates/20210802.tif", "one.tif", model="bicubic", render=True)["render_range"]
    assert [record["render_range"] for record in records] == [expected] * 3


def test_count_band_keeps_transparency_as_a_mask():
    values = np.concatenate([crop_scene()[[0, 1, 1]] // 64, np.full((1, 64, 64), 255)]).astype("uint8")
    values[3, :8] = 0
    for index in range(2):
        write_raster(f"rgba/{index}.tif", values, photometric="RGB", alpha="YES")
    upscale("rgba", "out.tif", multi_date=True, model=MODEL, count_band=True)
    assert np.array_equal(read_masks("out.tif")[0], repeat_pixels(values[3], 2))


def test_writing_no_fused_band_is_reported():
    products = [write_sentinel("a.SAFE"), write_sentinel("b.SAFE")]
    for bands, is_reported in (("B11", True), ("B04", False)):
        with ExitStack() as resources:
            dates = open_dates(list(map(str, products)), ReadOptions((bands,)), resources)
            warnings = TimeSeriesReader(dates, next(iter(dates)), registers=False).list_warnings()
        assert any("add no detail" in warning for warning in warnings) == is_reported


def test_a_date_outside_the_area_is_named(srcli):
    write_date("dates/20210804.tif", left=120)
    result = srcli(f"{COMMAND} dates --date all --bounds 500400 3999400 500600 3999600 --dry-run")
    assert (len(result.out.splitlines()), "Skipping dates/20210804.tif" in result.err) == (3, True)
