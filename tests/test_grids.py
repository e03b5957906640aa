"""The output grid: scale, resolution, area and data type."""

import json
import math
import shutil
from pathlib import Path

import numpy as np
import pytest
import rasterio
import shapely
from affine import Affine
from helpers import compute_psnr, make_imagery, read_masks, read_raster, repeat_pixels, write_raster
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from rasterio.features import geometry_mask
from rasterio.warp import transform, transform_geom
from rio_cogeo import cog_validate

from srcli import upscale, upscale_array
from srcli.inference import tiling
from srcli.inference.executor import TileExecutor
from srcli.models.registry import WEIGHTS_DIRECTORY

BICUBIC_COMMAND = "upscale in.tif -m bicubic -o out.tif --overwrite"
CORNERS = [(500_055, 3_999_980), (506_900, 3_999_900), (500_100, 3_993_103)]
TRIANGLE = {"type": "Polygon", "coordinates": [[*CORNERS, CORNERS[0]]]}


def resize_bicubic(values, height, width):
    planes = (Image.fromarray(band.astype("float32")).resize((width, height), Image.BICUBIC) for band in values)
    return np.stack(list(planes))


@given(
    st.floats(1, 16).map(lambda scale: round(scale, 2)),
    st.integers(12, 40),
    st.sampled_from(["bicubic", "sensor-lite"]),
)
def test_a_linear_ramp_keeps_its_position_at_any_scale(scale, width, model):
    def compute_elevation(rows, columns):
        return 100 + 2 * columns + 3 * rows[:, None]

    write_raster("in.tif", compute_elevation(np.arange(12) + 0.5, np.arange(width) + 0.5)[None].astype("float32"))
    record = upscale("in.tif", "out.tif", scale=scale, model=model, overwrite=True)
    assert (record["scale"], record["width"]) == (scale, math.ceil(round(width * scale, 6)))
    with rasterio.open("out.tif") as result:
        assert result.transform.almost_equals(Affine(10 / scale, 0, 500_000, 0, -10 / scale, 4_000_000), 1e-9)
        expected = compute_elevation(*((np.arange(size) + 0.5) / scale for size in result.shape))
        inner = (slice(math.ceil(2 * scale) + 1, -math.ceil(2 * scale) - 1),) * 2
        np.testing.assert_allclose(result.read(1)[inner], expected[inner], atol=1e-3)


@pytest.mark.parametrize("scale", [1.5, 6, 8])
def test_any_scale_beats_bicubic(scale):
    reference = make_imagery(240, 240, start=100)
    lr = resize_bicubic(reference, *[round(240 / scale)] * 2).round().clip(1, 255).astype("uint8")
    upscaled, bicubic = (upscale_array(lr, model=name, scale=scale) for name in ("drdan-lite", "bicubic"))
    assert compute_psnr(upscaled, reference) > compute_psnr(bicubic, reference) + 0.1
    assert compute_psnr(bicubic[:, 16:-16, 16:-16], resize_bicubic(lr, 240, 240)[:, 16:-16, 16:-16]) > 50


@pytest.mark.parametrize(("scale", "width"), [(1.5, 400), (2.7, 220), (6, 200), (12, 100)])
@pytest.mark.parametrize(("dtype", "bands"), [("uint8", 3), ("uint16", 1)])
def test_tiles_leave_no_seam_at_any_scale(monkeypatch, scale, width, dtype, bands):
    values = make_imagery(6, width, bands, dtype)
    tiled = upscale_array(values, model="drdan-lite", scale=scale, dtype="float32")
    monkeypatch.setattr(tiling, "BLOCK_SIZE", 4096)
    differences = np.abs(tiled - upscale_array(values, model="drdan-lite", scale=scale, dtype="float32"))
    assert 0 < differences.max() < 0.03 * np.ptp(values)


@pytest.mark.parametrize(("resolution", "size", "name"), [(2.5, (80, 120), "2.5m"), (3, (67, 100), "3m")])
def test_a_resolution_keeps_the_extent_or_grows_it_by_under_a_pixel(srcli, resolution, size, name):
    write_raster("in.tif", make_imagery(20, 30))
    assert srcli(f"upscale in.tif -m bicubic --resolution {resolution}").out == f"in_{name}.tif\n"
    with rasterio.open(f"in_{name}.tif") as result:
        assert (result.shape, result.res, result.bounds.left) == (size, (resolution, resolution), 500_000)


def test_non_square_and_rounded_pixel_sizes_give_square_pixels(srcli):
    write_raster("in.tif", make_imagery(20, 30), transform=Affine(0.6000000000000106, 0, 0, 0, -0.9, 0))
    assert "x3 on" in srcli("upscale in.tif -m drdan-lite --resolution 0.3 -o out.tif").err
    with rasterio.open("out.tif") as result:
        assert (result.shape, result.res) == ((60, 60), pytest.approx((0.3, 0.3)))


@pytest.mark.parametrize("scale", [1, 1.7, 5])
def test_masks_and_categorical_bands_use_nearest_neighbor(srcli, scale):
    values, valid = make_imagery(20, 300, 2, "uint16"), np.random.default_rng(0).random((20, 300)) > 0.3
    write_raster("in.tif", values, lambda dataset: dataset.write_mask(valid))
    srcli(f"{BICUBIC_COMMAND} -s {scale} --class-band 2")
    nearest = np.ix_(*(((np.arange(round(size * scale)) + 0.5) / scale).astype(int) for size in valid.shape))
    np.testing.assert_array_equal(read_raster("out.tif")[1], values[1][nearest])
    np.testing.assert_array_equal(read_masks("out.tif")[0] > 0, valid[nearest])


def test_a_scale_of_one_copies(srcli):
    write_raster("in.tif", values := make_imagery(20, 300, 2, "int32"))
    srcli("upscale in.tif -s 1 -o out.tif")
    np.testing.assert_array_equal(read_raster("out.tif"), values)


def test_a_weights_file_is_chained_to_reach_other_scales():
    model, values = (
        shutil.copy(WEIGHTS_DIRECTORY / "drdan-lite-x2.safetensors", "mine.safetensors"),
        make_imagery(20, 300),
    )
    twice = upscale_array(upscale_array(values, model=model), model=model)
    assert (
        compute_psnr(upscale_array(values, model=model, scale=4), twice)
        > 40
        > compute_psnr(resize_bicubic(values, 80, 1200), twice)
    )
    assert compute_psnr(upscale_array(values, model=model, scale=3), resize_bicubic(twice, 60, 900).clip(0, 255)) > 45


@pytest.mark.parametrize("nodata", [None, 255])
@pytest.mark.parametrize("crs", ["longitude and latitude", "named", "the raster's"])
def test_a_cutline_crops_masks_and_skips_the_tiles_outside(srcli, monkeypatch, nodata, crs):
    write_raster("in.tif", make_imagery(700, 700, 1), nodata=nodata)
    srcli("upscale in.tif -m bicubic -o whole.tif -s 1.5")
    densified = shapely.segmentize(shapely.geometry.shape(TRIANGLE), 50)
    shape = transform_geom("EPSG:32633", "EPSG:4326", densified) if crs.startswith("long") else TRIANGLE
    document = {"type": "FeatureCollection", "features": [{"type": "Feature", "geometry": shape}]}
    if crs == "named":
        document["crs"] = {"type": "name", "properties": {"name": "urn:ogc:def:crs:EPSG::32633"}}
    Path("area.geojson").write_text(json.dumps(document), encoding="utf-8-sig")
    computed, upscale_tiles = [], TileExecutor.upscale_tiles
    monkeypatch.setattr(
        TileExecutor, "upscale_tiles", lambda executor, tiles: computed.extend(tiles) or upscale_tiles(executor, tiles)
    )
    srcli(f"{BICUBIC_COMMAND} -s 1.5 --cutline area.geojson --cog")
    assert cog_validate("out.tif")[0]
    with rasterio.open("out.tif") as result, rasterio.open("whole.tif") as whole:
        assert result.bounds == pytest.approx((500_050, 3_993_100, 506_900, 3_999_980), abs=7)
        inside = geometry_mask([TRIANGLE], result.shape, result.transform, invert=True)
        assert ((result.read_masks(1) > 0) != inside).sum() < 3
        expected = whole.read(1, window=whole.window(*result.bounds).round_offsets().round_lengths())
        np.testing.assert_array_equal(result.read(1, masked=True).compressed(), expected[result.read_masks(1) > 0])
    assert 10 <= len(computed) <= 15


def test_bounds_in_longitude_and_latitude(srcli):
    write_raster("in.tif", make_imagery(100, 100))
    (west, east), (south, north) = transform("EPSG:32633", "EPSG:4326", [500_205, 500_595], [3_999_305, 3_999_795])
    srcli(f"{BICUBIC_COMMAND} --bounds-crs EPSG:4326 --bounds {west} {south} {east} {north}")
    with rasterio.open("out.tif") as result:
        assert tuple(result.bounds) == (500_200, 3_999_300, 500_600, 3_999_800)


def test_an_integer_elevation_model_as_floats_is_not_terraced(srcli):
    values = np.broadcast_to(np.arange(100, 140, dtype="int16"), (1, 20, 40)).copy()
    values[:, 0, 0] = -32768
    write_raster("in.tif", values, nodata=-32768)
    srcli("upscale in.tif -m sensor-lite -s 4 --dtype float32 -o out.tif")
    with rasterio.open("out.tif") as result:
        assert (result.dtypes, result.nodata) == (("float32",), -32768)
        np.testing.assert_allclose(np.diff(result.read(1)[70]), 0.25, atol=0.01)
        np.testing.assert_array_equal(result.read_masks() > 0, repeat_pixels(values > 0, 4))


def test_bands_by_description_in_a_dry_run(srcli):
    write_raster(
        "in.tif", make_imagery(20, 30, 3, "uint16"), lambda d: setattr(d, "descriptions", ("B02", "B03", "B8A"))
    )
    record = json.loads(srcli(f"{BICUBIC_COMMAND} --bands b8a,1 --resolution 4 --dtype Float32 --dry-run --json").out)
    assert [record[key] for key in ("scale", "width", "bands", "dtype")] == [2.5, 75, 2, "float32"]
    assert "B02, B03, B8A" in srcli(f"{BICUBIC_COMMAND} --bands B99", status=1).err


@pytest.mark.parametrize(
    ("options", "status", "hint"),
    [
        ("-s 17", 2, "from 1 to 16"),
        ("-s nan", 2, "from 1 to 16"),
        ("-s 2 --resolution 5", 2, "--scale or --resolution"),
        ("--resolution 20", 1, "from 0.625 to 10 (m)"),
        ("--dtype complex64", 2, "uint8, int8"),
        ("--dtype uint8", 1, "takes uint16, uint32, int32, float32, float64"),
        ("--bounds 0 0 1 1 --bounds-crs mars", 2, "EPSG:4326"),
        ("--bounds 36 14 37 16 --bounds-crs EPSG:4326", 1, "x before y"),
        ("--cutline in.tif", 2, "cannot be read as vector data"),
    ],
)
def test_an_invalid_value_is_reported_with_the_valid_ones(srcli, options, status, hint):
    write_raster("in.tif", make_imagery(8, 8, 1, "uint16"))
    assert hint in srcli(f"{BICUBIC_COMMAND} {options}", status=status).err
