"""Pixel values: tiling, data types, local bounds and means, and groups of bands."""

from types import SimpleNamespace

import numpy as np
import pytest
import rasterio
import torch
from affine import Affine
from helpers import (
    UTM,
    compute_psnr,
    load_predictor,
    make_imagery,
    make_metadata,
    read_raster,
    repeat_pixels,
    to_batch,
    upscale_values,
    write_raster,
)
from products import write_sentinel
from scipy.ndimage import gaussian_filter

from srcli.data.degradations import DEGRADATIONS, degrade_raster
from srcli.inference import band_groups, tiling
from srcli.inference.executor import TileExecutor, upscale_image
from srcli.inference.plan import ScenePlan
from srcli.inference.predictor import Predictor
from srcli.models.registry import DEFAULT_MODEL, find_model
from srcli.raster.data import RasterData


def downsample(values, scale=2, kind="bicubic"):
    return degrade_raster(RasterData(values), make_metadata(values), scale, DEGRADATIONS[kind], 0).data


def average_to_input_grid(values, result):
    bands, height, width = values.shape
    return result.reshape(bands, height, result.shape[1] // height, width, -1).mean((2, 4))


def compute_block_bias(values, result):
    errors = average_to_input_grid(values, result) - values
    return np.lib.stride_tricks.sliding_window_view(errors, (16, 16), (1, 2)).mean((3, 4))


@pytest.mark.parametrize("size", [(1, 1), (1, 257), (257, 9), (40, 513)])
def test_tiled_is_close_to_untiled(monkeypatch, size):
    values = make_imagery(*size)
    tiled = upscale_values(values, scale=3)
    monkeypatch.setattr(tiling, "BLOCK_SIZE", 1024)
    assert tiled.shape == (3, size[0] * 3, size[1] * 3)
    difference = np.abs(tiled.astype(int) - upscale_values(values, scale=3))
    assert difference.max() <= 6
    assert difference.mean() < 0.5


def test_pipeline_stays_close_to_the_raw_network_output():
    values = downsample(make_imagery(128, 128))
    raw_output = load_predictor("drdan-lite", 2).backend.network(to_batch(values))[0].clamp(0, 1).numpy() * 255
    assert compute_psnr(upscale_values(values), raw_output) > 48


@pytest.mark.parametrize(("dtype", "bands", "slope"), [("uint8", 3, 0.4), ("uint16", 1, 60), ("float32", 1, 0.37)])
def test_a_ramp_has_no_step_at_a_tile_border(dtype, bands, slope):
    ramp = np.broadcast_to(np.rint(100 * slope * np.arange(560)) / 100 + 5, (bands, 40, 560)).astype(dtype)
    steps = np.diff(upscale_values(ramp)[0, 40].astype(float))
    assert np.abs(steps[[511, 1023]] - slope / 2).max() <= (1 if dtype == "uint8" else slope / 2)


@pytest.mark.parametrize("name", ["drdan-lite", "gammnet"])
def test_constant_areas_stay_exact_and_edges_stay_bounded(name):
    values = np.full((1, 40, 40), 1000, "uint16")
    values[:, :, 20:] = 9000
    values[:, 20:, 20:] += 8000 * (np.indices((20, 20)).sum(0) % 2).astype("uint16")
    result = upscale_values(values, name)
    assert (result[:, :, :38] == 1000).all()
    assert (result[:, :38, 42:] == 9000).all()
    assert result.min() > 0
    assert result.max() <= 17000 + 16000


@pytest.mark.parametrize("dtype", ["uint16", "int16", "int32", "uint32", "float32", "float64"])
def test_every_dtype_beats_bicubic_without_bias(dtype):
    reference = make_imagery(96, 96, 1, dtype)
    result = upscale_values(downsample(reference))
    assert result.dtype == dtype
    assert (
        compute_psnr(result, reference)
        > compute_psnr(upscale_values(downsample(reference), "bicubic"), reference) + 0.3
    )
    assert abs(result.mean() - reference.mean()) < 1e-3 * reference.std()


def test_small_detail_on_a_large_offset_survives():
    detail = make_imagery(32, 32, 1).astype("uint32")
    assert (
        np.abs(
            upscale_values(detail + 4_000_000_000).astype(int) - 4_000_000_000 - upscale_values(detail + 1000) + 1000
        ).max()
        <= 1
    )


def test_hot_pixel_does_not_degrade_its_tile():
    reference = make_imagery(128, 128, 1, "float32")
    lr = downsample(reference)
    lr[0, 3, 3] = 1e7
    distant_window = np.s_[:, 24:, 24:]
    assert (
        compute_psnr(upscale_values(lr)[distant_window], reference[distant_window])
        > compute_psnr(upscale_values(lr, "bicubic")[distant_window], reference[distant_window]) + 0.3
    )


def test_water_beside_cloud_is_neither_negative_nor_black():
    values = 0.02 + make_imagery(48, 48, 1, "float32") / 1e7
    values[:, 20:30, 20:30] = 1
    assert upscale_values(values, DEFAULT_MODEL).min() >= 0.005


@pytest.mark.parametrize("arguments", ["-m sensor-lite", "-m bicubic -s 1.5", "--guide guide.tif"])
@pytest.mark.parametrize("darkest", [20, -5])
def test_bounds_apply_to_physical_values(srcli, arguments, darkest):
    def declare_scaling(dataset):
        dataset.scales, dataset.offsets = [1e-4], [-0.1]

    scene = make_imagery(96, 96, 1).astype("uint16")
    write_raster("guide.tif", scene, transform=UTM["transform"] * Affine.scale(0.5))
    values = downsample(scene)
    values += 1000 + darkest - values.min()
    values[:, 20:22, 20] = 9000
    write_raster("in.tif", values, declare_scaling)
    srcli(f"upscale in.tif {arguments} -o out.tif")
    assert read_raster("out.tif").min() >= 1000 + min(0, 4 * darkest)


def test_local_means_and_ndvi_hold_by_default():
    values = make_imagery(96, 96, 2, "float32")
    values[1] = 12000 - values[1]
    result = upscale_values(values, DEFAULT_MODEL, 3)
    assert (np.abs(compute_block_bias(values, result)).max((1, 2)) < 0.005 * np.ptp(values, axis=(1, 2))).all()
    before, after = ((bands[1] - bands[0]) / bands.sum(0) for bands in (values, average_to_input_grid(values, result)))
    assert abs((after - before).mean()) < 1e-3


def test_local_means_hold_among_saturated_clouds():
    values = make_imagery(64, 64) // 8
    values[:, np.random.default_rng(0).random((32, 64)).repeat(2, 0) < np.linspace(0, 0.6, 64)] = 255
    assert np.abs(compute_block_bias(values, upscale_values(values, "sensor-lite", 3))).max() < 0.005 * 250


@pytest.mark.parametrize("pattern", ["rings", "hatching", "holes"])
def test_local_means_hold_in_black_and_white(pattern):
    rows, columns = np.indices((72, 72))
    is_white = {
        "rings": np.sin((rows**2 + columns**2) / 60) > 0,
        "hatching": (rows + columns) % 3 == 0,
        "holes": np.random.default_rng(0).random(rows.shape) > 0.07,
    }[pattern]
    values = np.stack([is_white.astype("uint8") * 255] * 3)
    assert np.abs(compute_block_bias(values, upscale_values(values, "sensor-lite", 4))).max() < 0.005 * 255


@pytest.mark.parametrize("seed", range(3))
def test_mean_correction_does_not_degrade_decimated_clouds(seed):
    thickness = gaussian_filter(np.random.default_rng(seed).normal(size=(144, 144)), 2.5)
    clouds = 600 * (thickness / thickness.std() - 0.3).clip(0)
    reference = (make_imagery(144, 144) // 6 + clouds).clip(0, 255).astype("uint8")
    actual, bicubic = (
        upscale_values(downsample(reference, 3, "nearest"), name, 3) for name in (DEFAULT_MODEL, "bicubic")
    )
    assert compute_psnr(actual, reference) > compute_psnr(bicubic, reference) + 0.2


def test_constant_and_empty_tiles_skip_inference(monkeypatch):
    predictor = Predictor(find_model("drdan-lite"), SimpleNamespace(device=torch.device("cpu")))
    constant, varying = np.full((3, 20, 20), 7, "uint8"), make_imagery(20, 20)
    np.testing.assert_array_equal(
        upscale_image(predictor, RasterData(constant), make_metadata(constant)).data, repeat_pixels(constant, 2)
    )
    empty = RasterData(varying, np.zeros(varying.shape, bool))
    np.testing.assert_array_equal(
        upscale_image(predictor, empty, make_metadata(varying)).data, repeat_pixels(varying, 2)
    )


@pytest.mark.parametrize("scale", [2, 3, 4])
def test_a_planes_slope_is_exact(scale):
    rows, columns = np.indices((30, 280))
    result = upscale_values((100 + 2 * columns + rows)[None].astype("float32"), "sensor-lite", scale)[0]
    np.testing.assert_allclose(np.diff(result, axis=1), 2 / scale, rtol=1e-3)
    np.testing.assert_allclose(np.diff(result, axis=0), 1 / scale, rtol=1e-3)


def test_gain_on_low_contrast_terrain_is_unaffected_by_a_peak():
    terrain, (rows, columns) = make_imagery(160, 160, 1, "float32") / 3000, np.indices((160, 160))
    peak = (1500 * np.exp(-((rows - 10) ** 2 + (columns - 10) ** 2) / 200)).astype("float32")
    distant_window = np.s_[:, 90:, 90:]
    psnr_without_peak, psnr_with_peak = (
        compute_psnr(upscale_values(downsample(image, 2, "blur"), "sensor-lite")[distant_window], image[distant_window])
        for image in (terrain, terrain + peak)
    )
    assert (
        psnr_with_peak
        > psnr_without_peak - 0.1
        > compute_psnr(
            upscale_values(downsample(terrain, 2, "blur"), "bicubic")[distant_window], terrain[distant_window]
        )
    )


@pytest.mark.parametrize("count", [7, 18])
def test_uncorrelated_bands_match_their_single_band_results(count):
    values = np.concatenate([make_imagery(32, 32, 1, "uint16", 19 * index) for index in range(count)])
    np.testing.assert_array_equal(
        upscale_values(values), np.concatenate([upscale_values(band[None]) for band in values])
    )


@pytest.mark.parametrize(("count", "max_passes"), [(3, 1), (16, 6), (60, 12)])
def test_correlated_bands_share_passes_and_lose_nothing_by_regression(monkeypatch, count, max_passes):
    rgb = make_imagery(64, 64).astype(float)
    reference = np.tensordot(np.random.default_rng(0).uniform(1, 20, (count, 3)), rgb, 1).astype("uint16")
    lr = downsample(reference, 2, "blur")
    plan = ScenePlan.from_predictor(load_predictor("sensor-lite", 2), make_metadata(lr), RasterData(lr).crop)
    grouping = plan.pipeline.stages[0].grouping
    assert len(grouping.groups) <= max_passes
    assert bool(grouping.regressed) == (count > 16)
    result = TileExecutor.from_plan(plan).upscale_scene(plan).data
    monkeypatch.setattr(band_groups, "MAX_INDEPENDENT_BANDS", count)
    unregressed = upscale_values(lr, "sensor-lite")
    for actual, own, bicubic, band in zip(result, unregressed, upscale_values(lr, "bicubic"), reference, strict=True):
        assert compute_psnr(actual, band) > max(compute_psnr(bicubic, band) + 0.3, compute_psnr(own, band) - 0.2)


@pytest.mark.parametrize(
    ("dtype", "count", "bands"), [("uint16", 5, "5"), ("uint16", 5, "3,1,3"), ("uint8", 4, "4,1,2"), ("uint8", 3, "2")]
)
def test_a_bands_pixels_do_not_depend_on_the_selection(srcli, dtype, count, bands):
    values = make_imagery(24, 300, count, dtype)
    values[:, np.tri(24, 300, 270, bool) & ~np.tri(24, 300, 250, bool)] = 0
    write_raster("in.tif", values, nodata=0)
    srcli("upscale in.tif -m sensor-lite -o all.tif")
    srcli(f"upscale in.tif -m sensor-lite -o some.tif --bands {bands}")
    indexes = [int(number) - 1 for number in bands.split(",")]
    np.testing.assert_array_equal(read_raster("some.tif"), read_raster("all.tif")[indexes])


def test_a_products_pixels_do_not_depend_on_the_selection(srcli):
    def read_bands(arguments):
        srcli(f"upscale -m sensor-lite --resolution 5 -o out.tif --overwrite {arguments}", product)
        with rasterio.open("out.tif") as dataset:
            return dict(zip(dataset.descriptions, dataset.read(), strict=True))

    product = write_sentinel(".", size=96)
    expected = read_bands("")
    for bands in ("B04,B02", "B05,B03"):
        for name, actual in read_bands(f"--bands {bands}").items():
            np.testing.assert_array_equal(actual, expected[name], name)


def test_smooth_hill_has_no_checkerboard_artifact():
    def generate_hill(size):
        centers = (np.arange(size) + 0.5) * 48 / size
        return 1500 * np.exp(-((centers - 24) ** 2 + (centers[:, None] - 24) ** 2) / 200)

    errors = (upscale_values(generate_hill(48)[None].astype("float32"), DEFAULT_MODEL, 4)[0] - generate_hill(192))[
        32:160, 32:160
    ]
    assert errors.reshape(32, 4, 32, 4).mean((0, 2)).std() < 0.01
