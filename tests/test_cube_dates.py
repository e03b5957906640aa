"""`multi_date=True` for arrays, and pystac objects as inputs. The model is a small untrained network."""

import json
from pathlib import Path

import numpy as np
import pytest
from helpers import read_raster, save_small_fusion_model
from test_cubes import dask, forbid_computing, rioxarray, write_items, xr
from test_time_series import add_cloud, crop_scene, write_date

from srcli import UsageError, upscale, upscale_array

DAYS = ("2021-08-01", "2021-08-02", "2021-08-03")


@pytest.fixture
def options():
    return {"model": save_small_fusion_model(2), "multi_date": True}


@pytest.fixture
def cube():
    for day, values in zip(DAYS, (add_cloud(crop_scene()), crop_scene(), crop_scene(41, 39) + 50), strict=True):
        write_date(f"dates/{day}.tif", values)
    dates = [rioxarray.open_rasterio(f"dates/{day}.tif") for day in DAYS]
    return xr.concat(dates, "time").assign_coords(time=np.array(DAYS, "datetime64[ns]"), band=["red", "nir"])


@pytest.mark.parametrize("date", [DAYS[2], "composite"])
def test_a_cube_gets_the_pixels_that_its_files_get(cube, options, date):
    expected = read_raster(upscale("dates", "out.tif", date=date, **options)["output"])
    result = upscale_array(cube.transpose("band", "time", ...), date=date, **options)
    np.testing.assert_array_equal(result, expected, strict=True)
    assert result.coords.get("time") == (None if date == "composite" else cube.time[2])
    unlabeled = upscale_array(cube.values, date=date if date == "composite" else -1, **options)
    np.testing.assert_array_equal(unlabeled, expected, strict=True)


@pytest.mark.parametrize("small_scene_bytes", [1 << 20, 0])
def test_every_date_is_shown_by_default_in_memory_and_lazily(cube, options, monkeypatch, small_scene_bytes):
    monkeypatch.setattr("srcli.cubes.lazy.MAX_SMALL_SCENE_BYTES", small_scene_bytes)
    with forbid_computing():
        result = upscale_array(cube.chunk(x=40, time=2), **options)
    with dask.config.set(scheduler="sync"):
        xr.testing.assert_identical(result[1], upscale_array(cube, date=1, **options))
    assert result.shape == (3, 2, 128, 128)


def test_a_cloud_variable_of_another_type_masks_its_date(cube, options):
    dataset = cube.to_dataset("band").assign(
        SCL=lambda data: xr.full_like(data.red, 4, "uint8"), sun=("time", [1, 2, 3])
    )
    clear = upscale_array(dataset, date=DAYS[1], **options)
    dataset.SCL[2] = 9
    masked = upscale_array(dataset, date=DAYS[1], **options)
    xr.testing.assert_identical(masked, upscale_array(dataset.isel(time=[0, 1]), date=DAYS[1], **options))
    assert (masked.red != clear.red).any()
    assert (list(masked), masked.sun, masked.SCL.shape) == (list(dataset), 2, (128, 128))
    assert list(upscale_array(dataset, date="composite", **options)) == ["red", "nir"]


def test_unsuitable_dates_are_refused(cube, options):
    for pixels, date, hint in (
        (cube[0], None, "dimension of dates"),
        (cube[:1], None, "2 to 100"),
        (cube.values[:, 0], None, "dates, bands"),
        (cube, "2021-08", "3 dates"),
        (cube, "2020-01-01", "0 dates"),
        (cube, 3, "index"),
        (cube.values, DAYS[0], "without labels"),
    ):
        with pytest.raises(UsageError, match=hint):
            upscale_array(pixels, date=date, **options)
    with pytest.raises(UsageError, match="requires"):
        upscale_array(cube, date=0)


def test_upscale_takes_pystac_items_and_collections(options):
    import pystac

    items = write_items()
    Path("item.json").write_text(json.dumps(items[0].to_dict()))
    expected = read_raster(upscale("item.json", "expected.tif", model="bicubic")["output"])
    assert upscale(items[0], model="bicubic")["output"] == "day1_x2.tif"
    np.testing.assert_array_equal(read_raster("day1_x2.tif"), expected)
    records = upscale(pystac.ItemCollection(items), "all", model="bicubic")
    assert [record["output"] for record in records] == ["all/day1.tif", "all/day2.tif"]
    assert len(upscale(pystac.ItemCollection(items), "fused.tif", date="day2", **options)["dates"]) == 2
