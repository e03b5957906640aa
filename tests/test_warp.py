"""Output grids: `crs`, `like`, `align`, resolutions in meters, and one grid for a batch."""

import json
from pathlib import Path

import numpy as np
import pyproj
import pytest
import rasterio
import rasterio.features
from affine import Affine
from helpers import UTM, make_imagery, read_masks, read_raster, repeat_pixels, write_raster
from rasterio.control import GroundControlPoint
from rasterio.merge import merge
from rasterio.warp import Resampling, calculate_default_transform, reproject
from test_safety import run_and_interrupt

from srcli.inference.plan import ScenePlan
from srcli.jobs import warp
from srcli.raster.writers import geotiff

COMMAND = "upscale in.tif -m bicubic"


@pytest.fixture
def small_chunks(monkeypatch):
    for module in (warp, geotiff):
        monkeypatch.setattr(module, "get_chunk_size", lambda _: 256)


def make_unclipped(*shape):
    """Return imagery with no clipping level, at which srcli would stop the warp's overshoot and GDAL would not."""
    values = make_imagery(*shape, "uint16")
    return values + np.random.default_rng(0).integers(2000, 2200, values.shape, "uint16")


def read_grid(path):
    with rasterio.open(path) as dataset:
        return dataset.crs, dataset.transform, dataset.shape


def warp_whole(path, like, resampling=Resampling.cubic, values=None):
    """Return `values`, by default those of `path`, warped in one call to the grid of `like`."""
    with rasterio.open(path) as source, rasterio.open(like) as target:
        values, nodata = (source.read(), source.nodata) if values is None else (values, None)
        result = np.full((len(values), *target.shape), nodata or 0, values.dtype)
        location = {"gcps": source.gcps[0], "src_crs": source.gcps[1]} if source.gcps[0] else {}
        location = location or {"src_transform": source.transform, "src_crs": source.crs}
        options = {"resampling": resampling, "src_nodata": nodata, "tolerance": 1e-5, "XSCALE": 1, "YSCALE": 1}
        return reproject(values, result, dst_transform=target.transform, dst_crs=target.crs, **location, **options)[0]


def assert_equals_whole_warp(output, unwarped):
    assert np.abs(read_raster(output).astype(float) - warp_whole(unwarped, output)).max() <= 1
    expected_masks = warp_whole(unwarped, output, Resampling.nearest, read_masks(unwarped))
    np.testing.assert_array_equal(read_masks(output), expected_masks)


@pytest.mark.parametrize("nodata", [None, 0])
def test_a_reprojected_output_equals_gdals_warp_of_the_whole_result(srcli, small_chunks, nodata):
    values = make_unclipped(150, 280, 2)
    values[:, 100:, 120:160] = values[:, 100:, 120:160] if nodata is None else nodata
    write_raster("in.tif", values, nodata=nodata, transform=Affine(10, 0, 700_000, 0, -10, 6_000_000))
    srcli(f"{COMMAND} -o plain.tif")
    srcli(f"{COMMAND} --crs EPSG:3857 -o out.tif")
    with rasterio.open("plain.tif") as plain:
        transform, width, height = calculate_default_transform(plain.crs, "EPSG:3857", 560, 300, *plain.bounds)
    crs, actual_transform, shape = read_grid("out.tif")
    assert (crs, shape) == ("EPSG:3857", (height, width))
    assert actual_transform.almost_equals(transform, 1e-6)
    assert_equals_whole_warp("out.tif", "plain.tif")


def test_classes_and_undeclared_fill_are_not_blended(srcli):
    values = np.int16([make_imagery(60, 60, 1)[0], repeat_pixels(np.tri(6, 6) * 90 + 10, 10)])
    values[0, :20, :20] = -9999
    write_raster("in.tif", values)
    srcli(f"{COMMAND} --class-band 2 --crs EPSG:32634 -o out.tif")
    measurements, classes = read_raster("out.tif")[:, read_masks("out.tif")[0] > 0]
    assert set(classes) == {10, 100}
    assert set(measurements[measurements < 0]) == {-9999}
    assert measurements.max() < 400


def test_a_warp_does_not_make_reflectance_negative(srcli):
    values = np.where(make_imagery(40, 40, 1) > 120, 9000, 1002).astype("uint16") + make_imagery(40, 40, 1) % 7

    def set_scaling(dataset):
        dataset.scales, dataset.offsets = [1e-4], [-0.1]

    write_raster("in.tif", values, set_scaling, nodata=0)
    srcli(f"{COMMAND} --no-labels -s 1 --crs EPSG:32634 --unscale -o out.tif")
    assert np.nanmin(read_raster("out.tif")) == 0


@pytest.mark.parametrize(
    ("crs", "transform"),
    [
        ("EPSG:32633", Affine(5, 0, 499_902, 0, -5, 3_999_801)),
        ("EPSG:32633", Affine(4, 2, 500_100, 2, -4, 3_999_800)),
        ("EPSG:4326", Affine(5.5e-5, 0, 15.001, 0, -4.5e-5, 36.144)),
    ],
)
def test_like_gives_exactly_that_grid(srcli, crs, transform):
    write_raster("in.tif", make_unclipped(60, 60, 1))
    write_raster("like.tif", make_imagery(70, 90), crs=crs, transform=transform)
    srcli(f"{COMMAND} --like like.tif -o out.tif")
    srcli(f"{COMMAND} -s {3 if transform.b else 2} -o plain.tif")
    assert read_grid("out.tif") == read_grid("like.tif")
    if not transform.b:
        assert_equals_whole_warp("out.tif", "plain.tif")


def test_a_grid_within_the_upscaled_one_is_not_resampled(srcli):
    write_raster("in.tif", make_imagery(60, 60))
    write_raster("like.tif", make_imagery(20, 30), transform=Affine(2.5, 0, 500_012.5, 0, -2.5, 3_999_900))
    assert srcli(f"{COMMAND} --like like.tif").out == "in_2.5m.tif\n"
    srcli(f"{COMMAND} -s 4")
    np.testing.assert_array_equal(read_raster("in_2.5m.tif"), read_raster("in_x4.tif")[:, 40:60, 5:35])
    assert read_grid("in_2.5m.tif") == read_grid("like.tif")


def test_align_extends_the_extent_to_multiples_of_the_pixel_size(srcli):
    write_raster("in.tif", make_imagery(20, 20), transform=Affine(10, 0, 500_003, 0, -10, 4_000_001))
    srcli(f"{COMMAND} --resolution 4 --align -o out.tif")
    with rasterio.open("out.tif") as result:
        assert tuple(result.bounds) == (500_000, 3_999_800, 500_204, 4_000_004)
        assert (result.read_masks(1) > 0).sum() == 50 * 50


@pytest.mark.parametrize("options", ["", "--crs EPSG:4326"])
def test_a_resolution_in_meters_is_square_on_the_ground(srcli, options):
    degrees = {"crs": "EPSG:4326", "transform": Affine(9e-5, 0, 15, 0, -9e-5, 66)}
    write_raster("in.tif", make_imagery(20, 20), **UTM if options else degrees)
    assert srcli(f"{COMMAND} --resolution 5m {options}").out == "in_5m.tif\n"
    _, transform, _ = read_grid("in_5m.tif")
    for step in ((1, 0), (0, 1)):
        assert pyproj.Geod(ellps="WGS84").inv(*transform * (0, 0), *transform * step)[2] == pytest.approx(5, 1e-3)


def test_a_resolution_in_meters_is_converted_to_feet(srcli):
    write_raster("in.tif", make_imagery(20, 20), crs="EPSG:2263")
    srcli(f"{COMMAND} --resolution 1m -o out.tif")
    assert read_grid("out.tif")[1].a == pytest.approx(3937 / 1200)


@pytest.mark.parametrize("options", ["--resolution 3", "--resolution 4", "--resolution 3 --crs EPSG:32634"])
def test_adjacent_tiles_land_on_one_grid(srcli, options):
    for row, column in np.ndindex(2, 2):
        transform = Affine(10, 0, 500_001 + 250 * column, 0, -10, 4_000_001 - 250 * row)
        write_raster(f"in/{row}{column}.tif", make_imagery(25, 25), transform=transform)
    srcli(f"upscale in -m bicubic -o out {options}")
    outputs = sorted(Path("out").iterdir())
    origins = np.array([~read_grid(outputs[0])[1] * (read_grid(path)[1] * (0, 0)) for path in outputs])
    np.testing.assert_allclose(origins, origins.round(), atol=1e-6)
    merged, _ = merge(outputs, masked=True)
    assert merged.count() == sum(np.count_nonzero(read_masks(path)) for path in outputs)
    assert merged.count() == merged.size or "--crs" in options


def test_a_cutline_masks_on_the_target_grid_and_skips_other_tiles(srcli, monkeypatch):
    write_raster("in.tif", make_imagery(300, 600, 1))
    ring = [(15.002, 36.143), (15.02, 36.14), (15.005, 36.13), (15.002, 36.143)]
    Path("area.json").write_text(json.dumps(polygon := {"type": "Polygon", "coordinates": [ring]}))
    srcli(f"{COMMAND} --crs EPSG:4326 -o whole.tif")
    windows, read_tile = [], ScenePlan.read_tile
    monkeypatch.setattr(ScenePlan, "read_tile", lambda plan, window: windows.append(window) or read_tile(plan, window))
    srcli(f"{COMMAND} --crs EPSG:4326 --cutline area.json -o out.tif")
    assert len(windows) == 1
    with rasterio.open("out.tif") as result, rasterio.open("whole.tif") as whole:
        inside = rasterio.features.geometry_mask([polygon], result.shape, result.transform, invert=True)
        np.testing.assert_array_equal(result.read_masks(1) > 0, inside)
        expected = whole.read(1, window=whole.window(*result.bounds).round_offsets(pixel_precision=3).round_lengths())
        assert np.abs(result.read(1).astype(int) - expected)[inside].max() <= 1


def test_bounds_are_in_the_output_crs(srcli):
    write_raster("in.tif", make_imagery(60, 60))
    srcli(f"{COMMAND} --crs EPSG:4326 --resolution 0.00005 --align --bounds 15.001 36.141 15.003 36.143 -o out.tif")
    with rasterio.open("out.tif") as result:
        assert tuple(result.bounds) == pytest.approx((15.001, 36.141, 15.003, 36.143), abs=1e-9)
        assert result.read_masks().all()


def test_a_warped_job_resumes_and_its_dry_run_has_its_size(srcli):
    write_raster("in.tif", make_imagery(9, 800, 1, "uint16"))
    command = f"{COMMAND} --crs EPSG:3857 --render --json"
    estimate, record = (json.loads(srcli(f"{command} -o whole.tif {flag}").out) for flag in ("--dry-run", ""))
    assert all(estimate[key] == record[key] for key in ("width", "height", "bands", "dtype"))
    run_and_interrupt(srcli, f"{command} -o out.tif", after=3)
    assert "3 of 4 tiles" in srcli(f"{command} -o out.tif").err
    np.testing.assert_array_equal(read_raster("out.tif"), read_raster("whole.tif"))


@pytest.mark.parametrize("crs", ["EPSG:4326", "EPSG:3857"])
def test_an_output_continues_across_the_antimeridian(srcli, crs):
    write_raster("in.tif", make_imagery(40, 40), crs="EPSG:32660", transform=Affine(1e3, 0, 810e3, 0, -1e3, 1e6))
    srcli(f"{COMMAND} --crs {crs} -o out.tif")
    assert read_grid("out.tif")[2] == pytest.approx((80, 80), abs=3)
    assert read_masks("out.tif").mean() > 0.95 * 255


@pytest.mark.parametrize(
    ("crs", "transform"),
    [("EPSG:4326", Affine(2, 0, -40, 0, -2, 40)), ("EPSG:3413", Affine(2e5, 0, -4e6, 0, -2e5, 4e6))],
)
def test_a_global_input_wraps_at_its_edge_and_its_pole(srcli, crs, transform):
    longitudes, latitudes = np.meshgrid(np.radians(np.arange(2, 360, 4)), np.radians(np.arange(88, -90, -4)))
    write_raster(
        "in.tif",
        np.float32([np.sin(longitudes) * np.cos(latitudes)]),
        crs="EPSG:4326",
        transform=Affine(4, 0, 0, 0, -4, 90),
    )
    write_raster("like.tif", make_imagery(40, 40, 1), crs=crs, transform=transform)
    srcli(f"{COMMAND} --like like.tif -o out.tif")
    centers = transform * np.meshgrid(np.arange(40) + 0.5, np.arange(40) + 0.5)
    longitudes, latitudes = np.radians(pyproj.Transformer.from_crs(crs, 4326, always_xy=True).transform(*centers))
    assert read_masks("out.tif").all()
    np.testing.assert_allclose(read_raster("out.tif")[0], np.sin(longitudes) * np.cos(latitudes), atol=0.03)


def test_a_global_input_becomes_a_square_web_map(srcli):
    write_raster("in.tif", make_imagery(18, 36), crs="EPSG:4326", transform=Affine(10, 0, -180, 0, -10, 90))
    srcli(f"{COMMAND} --crs EPSG:3857 -o out.tif")
    with rasterio.open("out.tif") as result:
        assert np.abs(result.bounds) == pytest.approx([20_037_508] * 4, rel=0.02)


def test_pixels_outside_a_projections_domain_are_masked(srcli):
    write_raster("in.tif", make_imagery(60, 120, 1), crs="EPSG:4326", transform=Affine(3, 0, -180, 0, -3, 90))
    write_raster("like.tif", make_imagery(20, 20), crs="+proj=ortho", transform=Affine(1e5, 0, 5e6, 0, -1e5, 1e6))
    srcli(f"{COMMAND} --like like.tif -o out.tif")
    assert read_masks("out.tif")[0, 10].tolist() == [255] * 14 + [0] * 6


@pytest.mark.parametrize("transform", [Affine(8, 6, 500_000, 6, -8, 4e6), Affine(10, 0, 500_000, 0, 10, 4e6)])
@pytest.mark.parametrize("options", ["--crs EPSG:32634", "--align"])
def test_a_rotated_or_south_up_input_becomes_north_up(srcli, transform, options):
    write_raster("in.tif", make_unclipped(30, 40, 1), transform=transform)
    srcli(f"{COMMAND} -o plain.tif")
    srcli(f"{COMMAND} {options} -o out.tif")
    assert read_grid("out.tif")[1][:6:4] == pytest.approx((5, -5), rel=0.01)
    assert np.count_nonzero(read_masks("out.tif")) == pytest.approx(60 * 80, rel=0.01)
    assert_equals_whole_warp("out.tif", "plain.tif")


def test_control_points_are_rectified(srcli):
    corners = [(0, 0, 15, 36), (0, 50, 15.005, 36.001), (40, 0, 15.001, 35.996), (40, 50, 15.006, 35.997)]
    gcps = [GroundControlPoint(*corner) for corner in corners]
    write_raster("in.tif", make_unclipped(40, 50, 1), gcps=gcps, crs="EPSG:4326", transform=None)
    srcli(f"{COMMAND} -o plain.tif")
    srcli(f"{COMMAND} --crs EPSG:4326 -o out.tif")
    assert_equals_whole_warp("out.tif", "plain.tif")


@pytest.mark.parametrize(
    ("options", "status", "expected"),
    [
        ("--like in.tif --resolution 5", 2, "not both"),
        ("--crs EPSG:0", 2, "unknown CRS"),
        ("--resolution 5km", 2, "2.5m"),
        ("--crs EPSG:4326 --resolution 2.5", 1, "2.5m"),
        ("--like far.tif", 1, "outside --like"),
        ("--like coarse.tif", 1, "scale of 0.333"),
        ("--like missing.tif", 1, "missing.tif"),
    ],
)
def test_an_unsuitable_grid_is_refused(srcli, options, status, expected):
    write_raster("in.tif", make_imagery(9, 9))
    write_raster("far.tif", make_imagery(9, 9), transform=Affine(5, 0, 400_000, 0, -5, 4_000_000))
    write_raster("coarse.tif", make_imagery(9, 9), transform=UTM["transform"] * Affine.scale(3))
    assert expected in srcli(f"{COMMAND} {options}", status=status).err


@pytest.mark.parametrize("crs", ["EPSG:4978", "EPSG:5773"])
def test_a_geocentric_or_vertical_crs_is_refused(srcli, crs):
    write_raster("in.tif", make_imagery(8, 8))
    assert "projected or geographic" in srcli(f"upscale in.tif --crs {crs}", status=2).err


def test_reprojected_tiles_leave_no_gap_at_their_common_corner(srcli):
    for row, column in np.ndindex(2, 2):
        transform = Affine(1, 0, 231_431 + 50 * column, 0, -1, 4_057_292 - 50 * row)
        write_raster(f"in/{row}{column}.tif", make_imagery(50, 50, 1), crs="EPSG:26918", transform=transform)
    srcli("upscale in -m bicubic -o out --crs EPSG:3857 --resolution 0.35")
    merged, _ = merge(sorted(Path("out").iterdir()), masked=True)
    assert not np.ma.getmaskarray(merged)[:, 20:-20, 20:-20].any()
