"""Guided sharpening: calibration, fallbacks, tiling and the network."""

import json
import random
from dataclasses import replace
from itertools import product

import numpy as np
import pytest
import torch
from device_simulation import DeviceSimulation
from helpers import make_imagery, read_raster, repeat_pixels, write_raster
from scipy import ndimage

import srcli as library
from srcli.inference.sharpening import Sharpener, to_tensors
from srcli.models.backends.base import Backend
from srcli.models.guided.features import INPUT_CHANNELS
from srcli.models.guided.network import Guided
from srcli.models.loading import load_backend
from srcli.models.registry import find_model
from srcli.raster.data import RasterData
from srcli.raster.grid import NativeGrid
from srcli.raster.metadata import Band, RasterMetadata
from srcli.raster.windows import Window
from srcli.runtime.threads import use_torch_threads
from srcli.training.guided_simulation import SceneSimulator

INNER = np.s_[..., 8:-8, 8:-8]


def make_bands(size=120, start=40):
    """Return three guides, and two reference bands that they partly explain."""
    guides = ndimage.gaussian_filter(make_imagery(size, size, start=start).astype("float32"), (0, 0.5, 0.5)) * 20
    red, green, blue = guides
    independent = ndimage.gaussian_filter(make_imagery(size, size, 1, start=200)[0].astype("float32"), 2) * 5
    return guides, np.stack([red**2 / 4000 + 0.3 * blue + independent, 2 * green - 0.6 * red + 2000])


def simulate_sensor(hr, ratio=2, edge=0, mtf=0.3, shift=(0, 0)):
    """Downsample `hr` with scipy rather than the operators under test, and repeat the result on the HR grid."""
    sigma = ratio * np.sqrt(-2 * np.log(mtf)) / np.pi
    blurred = ndimage.gaussian_filter(hr, (0, sigma, sigma))
    centers = [(np.floor((np.arange(n) + 0.5 - edge) / ratio) + 0.5) * ratio + edge - 0.5 for n in hr.shape[1:]]
    positions = np.meshgrid(
        *(center + axis_shift for center, axis_shift in zip(centers, shift, strict=True)), indexing="ij"
    )
    return np.stack([ndimage.map_coordinates(plane, positions, order=5, mode="reflect") for plane in blurred])


def make_lr_band(ratio=2, edge=0, **attributes):
    return Band(native_grid=NativeGrid(edge, edge, ratio, ratio), **attributes)


def make_scene(guides, lr, bands=None, valid_mask=None):
    values = np.concatenate([guides, lr])
    bands = (Band(),) * len(guides) + tuple(bands or [make_lr_band()] * len(lr))
    return RasterMetadata(*values.shape[1:], values.dtype, bands), RasterData(values, valid_mask)


def load_guided_backend(device="cpu"):
    return load_backend(find_model("guided"), torch.device(device), "fp32")


def sharpen_scene(metadata, raster, use_network=True, guided=True):
    """Return the sharpened LR bands and the reports."""
    sharpener = Sharpener(metadata, raster.crop, load_guided_backend() if use_network else None, guided)
    result = sharpener.sharpen_tiled(raster.crop, metadata.window).numpy()
    return result[[index for index, band in enumerate(metadata.bands) if band.native_grid]], sharpener.reports


def compute_gains(result, scene, reference, slices=INNER):
    errors = [
        np.square(planes - reference)[slices].mean((1, 2))
        for planes in (sharpen_scene(*scene, guided=False)[0], result)
    ]
    return 10 * np.log10(errors[0] / errors[1])


@pytest.mark.parametrize(("ratio", "edge"), [(2, 0), (2, 1.5), (3, 1), (4, 0), (6, 2), (2.5, 0.7), (1.5, 0)])
def test_any_ratio_and_grid_offset_beats_bicubic_and_preserves_local_means(ratio, edge):
    guides, reference = make_bands()
    scene = make_scene(guides, simulate_sensor(reference, ratio, edge), [make_lr_band(ratio, edge)] * 2)
    result, [report] = sharpen_scene(*scene)
    assert compute_gains(result, scene, reference).min() > 9
    assert (report["bands"], report["guides"], report["ratio"]) == ([4, 5], [1, 2, 3], ratio)
    displacement = ndimage.gaussian_filter(result - reference, (0, 2 * ratio, 2 * ratio))[INNER]
    assert np.abs(displacement).max() < 0.005 * reference.mean()


@pytest.mark.parametrize(("mtf", "shift"), [(0.2, (1, -1)), (0.45, (-0.4, 2.3)), (0.3, (0, 0.5))])
def test_mtf_and_shift_are_estimated_and_corrected(mtf, shift):
    guides, reference = make_bands()
    aligned = make_scene(guides, simulate_sensor(reference, mtf=mtf))
    # The network's error would hide the cost of calibration on such exact bands, so only the regression runs.
    result, [report] = sharpen_scene(
        *make_scene(guides, simulate_sensor(reference, mtf=mtf, shift=shift)), use_network=False
    )
    assert report["mtf"] == pytest.approx(mtf, abs=0.03) and report["shift"] == pytest.approx(shift, abs=0.08)
    assert "moved" in report["summary"] and json.dumps(report)
    assert (
        compute_gains(result, aligned, reference).mean()
        > compute_gains(sharpen_scene(*aligned, False)[0], aligned, reference).mean() - 0.5
    )


@pytest.mark.parametrize("count", [1, 9])
def test_any_number_of_guides_and_bands(count):
    guides, reference = make_bands(72)
    mixed = np.einsum("gk,khw->ghw", np.random.default_rng(0).random((count, 3), "float32"), guides)
    reference = np.concatenate([reference + 100 * index for index in range(5)])
    scene = make_scene(mixed, simulate_sensor(reference))
    assert compute_gains(sharpen_scene(*scene)[0], scene, reference).min() > 4


def test_a_blurred_band_does_not_lower_the_group_mtf():
    guides, reference = make_bands()
    _, [report] = sharpen_scene(
        *make_scene(guides, np.concatenate([simulate_sensor(reference[:1]), simulate_sensor(reference[1:], mtf=0.15)]))
    )
    assert report["mtf"] == pytest.approx(0.3, abs=0.03)


def test_injected_detail_matches_each_bands_sharpness():
    guides, reference = make_bands()
    reference[1] = ndimage.gaussian_filter(reference[1], 0.55)
    scene = make_scene(guides, simulate_sensor(reference))
    assert compute_gains(sharpen_scene(*scene, use_network=False)[0], scene, reference)[1] > 14


def make_pan_and_colors(size):
    colors, _ = make_bands(size)
    return colors.mean(0, keepdims=True), colors


def test_a_band_offset_within_its_group_is_corrected():
    pan, reference = make_pan_and_colors(200)
    bands = [make_lr_band(4)] * 3
    aligned = make_scene(pan, simulate_sensor(reference, 4), bands)
    offset_scene = make_scene(
        pan,
        np.concatenate([simulate_sensor(reference[:2], 4), simulate_sensor(reference[2:], 4, shift=(0.7, 0))]),
        bands,
    )
    result, [report] = sharpen_scene(*offset_scene)
    assert np.add(report["shift"], report["offsets"][2]) == pytest.approx([0.7, 0], abs=0.15)
    assert (
        compute_gains(result, aligned, reference)[2]
        > compute_gains(sharpen_scene(*aligned)[0], aligned, reference)[2] - 1
    )


def test_cloud_parallax_is_sharpened_without_shifting_the_scene():
    pan, reference = make_pan_and_colors(256)
    clouds = ndimage.gaussian_filter(np.random.default_rng(0).normal(size=(256, 256)), 1.5) * 20_000 + 9000
    cloudy = np.s_[:, :160]
    pan[cloudy] = clouds[:160]
    reference[cloudy] = np.stack(
        [ndimage.shift(clouds, (displacement, 0), mode="reflect") for displacement in (0.2, 0.5, 0.8)]
    )[cloudy]
    scene = make_scene(pan, simulate_sensor(reference))
    result, [report] = sharpen_scene(*scene, use_network=False)
    assert not np.any([report["shift"], *report["offsets"]])
    assert compute_gains(result, scene, reference, np.s_[:, 8:150, 8:-8]).min() > 12


def test_the_network_improves_on_the_regression():
    colors, improvements = make_bands()[0], []
    for guide in range(3):
        scene = make_scene(colors[[guide]], simulate_sensor(reference := np.delete(colors, guide, 0)))
        with_network, without_network = (
            compute_gains(sharpen_scene(*scene, use_network)[0], scene, reference) for use_network in (True, False)
        )
        improvements.append(with_network - without_network)
    assert np.mean(improvements) > 0.2


def make_two_grid_scene(size):
    guides, reference = make_bands(size)
    lr = np.concatenate(
        [
            simulate_sensor(reference[:1], shift=(1, 0)),
            simulate_sensor(reference[:1] * 2 + guides[:1], 6, 2),
            guides[:1] // 999,
        ]
    )
    return make_scene(guides, lr, [make_lr_band(), make_lr_band(6, 2), make_lr_band(is_categorical=True)])


def test_tiles_match_the_whole_scene_and_other_bands_are_unchanged():
    metadata, raster = make_two_grid_scene(200)
    sharpener = Sharpener(metadata, raster.crop, load_guided_backend())
    assert [report["guides"] for report in sharpener.reports] == [[1, 2, 3], [1, 2, 3, 4]]
    whole = sharpener.sharpen_window(*to_tensors(raster), metadata.window).numpy()
    assert np.array_equal(whole[[0, 1, 2, 5]], raster.data[[0, 1, 2, 5]])
    for window in Window(71, 64, 120, 133), Window(0, 199, 1, 200):
        part = sharpener.sharpen_tiled(raster.crop, window).numpy()
        assert (np.abs(part - whole[:, *window.slices]).max((1, 2)) < np.abs(np.diff(whole)).mean((1, 2)) / 10).all()


def test_results_do_not_depend_on_thread_count():
    scene, results = make_two_grid_scene(130), []
    for threads in (1, 3):
        with use_torch_threads(threads):
            results.append(sharpen_scene(*scene))
    assert np.array_equal(results[0][0], results[1][0]) and results[0][1] == results[1][1]


def test_a_tile_needs_no_transfer_or_synchronization():
    metadata, raster = make_two_grid_scene(100)
    sharpener = Sharpener(metadata, raster.crop, load_guided_backend("meta"))
    tile = torch.empty(6, 100, 100, device="meta"), torch.empty(6, 100, 100, dtype=torch.bool, device="meta")
    for _ in ("upload the calibration", "count transfers"):
        with DeviceSimulation() as simulation:
            assert sharpener.sharpen_window(*tile, metadata.window).is_meta
    assert (simulation.upload_count, simulation.sync_count, simulation.host_operations) == (0, 0, [])


@pytest.mark.parametrize("value", [np.inf, np.nan])
def test_network_overflow_falls_back_to_the_regression(value):
    metadata, raster = make_two_grid_scene(100)
    overflowing = Backend(torch.nn.Conv2d(INPUT_CHANNELS, 6, 1), torch.device("cpu"), torch.float32)
    overflowing.network.bias.data.fill_(value)
    actual, expected = (
        Sharpener(metadata, raster.crop, backend).sharpen_tiled(raster.crop, metadata.window)
        for backend in (overflowing, None)
    )
    assert (actual - expected).abs().mean() < expected.diff().abs().mean() / 100


@pytest.mark.parametrize("guide", ["unrelated", "noise", "flat", "empty"])
def test_an_uninformative_guide_falls_back_to_the_single_image_model(guide):
    guides, reference = make_bands()
    noise = np.random.default_rng(0).random(guides.shape, "float32")
    uninformative = {"unrelated": guides[:, ::-1, ::-1], "noise": noise}.get(guide, 0 * guides + 7)
    valid_mask = np.arange(5)[:, None, None] + np.zeros((120, 120)) >= 3 if guide == "empty" else None
    scene = make_scene(uninformative, simulate_sensor(reference), valid_mask=valid_mask)
    result, [report] = sharpen_scene(*scene)
    assert compute_gains(result, scene, reference).min() > 0.8
    assert report["guided"] == [] and "upscaled x2 without a guide, because" in report["summary"]


@pytest.mark.parametrize("ratio", [3, 5])
def test_a_decimated_band_is_not_deconvolved(ratio):
    guides, reference = make_bands()
    guides += guides[:, ::-1, ::-1] / 2
    lr = repeat_pixels(reference[:, ratio // 2 :: ratio, ratio // 2 :: ratio], ratio)
    scene = make_scene(guides, lr, [make_lr_band(ratio)] * 2)
    result, (report,) = sharpen_scene(*scene)
    assert report["mtf"] == 0.95
    assert compute_gains(result, scene, reference).min() > 1


@pytest.mark.parametrize("noise_level", [1, 3, 6])
def test_a_weak_guide_is_no_worse_than_none(noise_level):
    guides, reference = make_bands(160)
    guides += noise_level * guides[:, ::-1, ::-1]
    scene = make_scene(guides, lr := simulate_sensor(reference))
    unguided = library.upscale_array(lr[:, ::2, ::2], scale=2, model="sensor-lite")
    gains = [compute_gains(result, scene, reference).mean() for result in (sharpen_scene(*scene)[0], unguided)]
    assert gains[0] > gains[1] - 0.1


@pytest.mark.parametrize(("ratio", "shift"), [(2, (5, 0)), (2, (-7.4, 12.5)), (4, (20, -9))])
def test_a_shift_of_many_pixels_is_corrected(ratio, shift):
    guides, reference = make_bands(200)
    bands = [make_lr_band(ratio)] * 2
    result, [report] = sharpen_scene(*make_scene(guides, simulate_sensor(reference, ratio, shift=shift), bands))
    assert report["shift"] == pytest.approx(shift, abs=0.15)
    aligned = make_scene(guides, simulate_sensor(reference, ratio), bands)
    assert compute_gains(result, aligned, reference, np.s_[:, 32:-32, 32:-32]).min() > 8


@pytest.mark.parametrize("shift", [(23, 0), (-30, 41), (0, 90)])
def test_a_shift_beyond_the_limit_is_not_applied_as_a_smaller_one(shift):
    guides, reference = make_bands(200)
    _, [report] = sharpen_scene(*make_scene(guides, simulate_sensor(reference, shift=shift)))
    assert (report["shift"], report["guided"]) == ([0, 0], []) and "misaligned" in report["summary"]


def write_scene(path, size=200):
    guides, reference = make_bands(size)
    write_raster(path, np.concatenate([guides, simulate_sensor(reference)]).round().astype("uint16"))
    return reference


def test_a_band_does_not_depend_on_which_others_are_written(srcli):
    write_scene("scene.tif", 120)
    srcli("upscale scene.tif -m guided -o all.tif")
    record = library.upscale("scene.tif", "one.tif", model="guided", bands="5")
    assert record["sharpened"][0]["guided"] == [1]
    np.testing.assert_allclose(read_raster("one.tif")[0], read_raster("all.tif")[4], atol=1)


@pytest.mark.parametrize("corruption", ["cloud", "unrelated", "nodata"])
@pytest.mark.parametrize("ratio", [2, 4])
def test_a_corrupted_guide_is_no_worse_than_bicubic(corruption, ratio):
    guides, reference = make_bands(160)
    corrupted, valid_mask = np.s_[:3, 20:100, 30:110], np.ones((5, 160, 160), bool)
    if corruption == "cloud":
        clouds = ndimage.gaussian_filter(np.random.default_rng(0).normal(size=(80, 80)), 2)
        guides[corrupted] += (clouds * 30_000).clip(0)
    elif corruption == "unrelated":
        guides[corrupted] = guides[:, ::-1, ::-1][corrupted].copy()
    else:
        guides[corrupted], valid_mask[corrupted] = -9999, False
    scene = make_scene(guides, simulate_sensor(reference, ratio), [make_lr_band(ratio)] * 2, valid_mask)
    result, _ = sharpen_scene(*scene)
    assert compute_gains(result, scene, reference, corrupted).min() >= 0
    assert compute_gains(result, scene, reference, np.s_[:, 120:-8, 8:-8]).min() > 3


def test_water_gets_no_guide_texture_and_stays_positive():
    guides, reference = make_bands()
    reference[:, :, 60:] = 3
    lr = simulate_sensor(reference).clip(3)
    lr[..., 64:] = 3
    lr[1, :, 60:] += repeat_pixels(np.random.default_rng(0).random((60, 30)), 2)
    result, [report] = sharpen_scene(*make_scene(guides, lr))
    assert report["guided"] == [4, 5] and result.min() > 0
    assert np.ptp(result[0, :, 72:]) < 1e-4
    texture = [ndimage.laplace(plane)[:, 72:].ravel() for plane in (result[1], guides[1])]
    assert abs(np.corrcoef(*texture)[0, 1]) < 0.1 and result[1, :, 84:].std() < 0.5


@pytest.mark.parametrize("detected_by", ["wavelength", "blur"])
def test_a_thermal_band_gets_no_guide_texture(detected_by):
    guides, reference = make_bands()
    tags = {"IMAGERY": {"CENTRAL_WAVELENGTH_UM": "10.9"}} if detected_by == "wavelength" else {}
    reference[1] = ndimage.gaussian_filter(reference[1], 0 if tags else 3)
    scene = make_scene(guides, simulate_sensor(reference), [make_lr_band(), make_lr_band(tags=tags)])
    result, [report] = sharpen_scene(*scene)
    bicubic = sharpen_scene(*scene, guided=False)[0][1]
    assert report["guided"] == [4]
    assert np.abs(result[1] - bicubic).mean() <= (0 if tags else 0.1 * np.abs(np.diff(bicubic)).mean())


@pytest.mark.parametrize(("factor", "offset"), [(1e-12, 0), (1e30, 0), (1, 1e9)])
def test_results_are_invariant_to_scale_and_offset(factor, offset):
    guides, reference = make_bands(64)
    metadata, raster = make_scene(guides, simulate_sensor(reference))
    rescaled = raster.data.astype("float64") * factor + offset
    result, _ = sharpen_scene(replace(metadata, dtype=rescaled.dtype), RasterData(rescaled))
    assert np.abs((result - offset) / factor - sharpen_scene(metadata, raster)[0]).max() < 1


@pytest.mark.parametrize(("height", "width"), [(1, 1), (3, 40), (15, 15)])
def test_tiny_scenes(height, width):
    guides, reference = make_bands(40)
    scene = make_scene(guides[:, :height, :width], simulate_sensor(reference)[:, :height, :width])
    assert np.abs(sharpen_scene(*scene)[0] - reference[:, :height, :width]).mean() < 0.2 * reference.mean()


def simulate_resampled_product(hr, ratio):
    """Sample each band of `hr` on its own rotated grid, then resample it to the LR grid. The pixels are repeated."""
    size, cos, sin = hr.shape[-1] // ratio, np.cos(0.2), np.sin(0.2)
    rotation, planes = np.array([[cos, -sin], [sin, cos]]), []
    for index, plane in enumerate(ndimage.gaussian_filter(hr, (0, 0.38 * ratio, 0.38 * ratio))):
        origin = np.array([-0.3, -0.4]) * size + 0.3 * index
        samples = ndimage.affine_transform(
            plane, ratio * rotation, ratio * origin + (ratio - 1) / 2, (2 * size, 2 * size), mode="reflect"
        )
        planes.append(ndimage.affine_transform(samples, rotation.T, -rotation.T @ origin, (size, size), mode="reflect"))
    return repeat_pixels(np.stack(planes), ratio)


def test_the_network_removes_the_aliasing_of_a_resampled_product():
    pan, reference = make_pan_and_colors(200)
    scene = make_scene(pan, simulate_resampled_product(reference, 4), [make_lr_band(4)] * 3)
    with_network, without_network = (
        compute_gains(sharpen_scene(*scene, use_network)[0], scene, reference) for use_network in (True, False)
    )
    assert (with_network - without_network).min() > 2


@pytest.mark.parametrize("seed", range(8))
def test_simulated_lr_bands_are_registered_to_their_reference(seed):
    bands = torch.from_numpy(make_bands(96)[0])[None].repeat(2, 1, 1, 1)
    reference, lr, _ = SceneSimulator(random.Random(seed), 3).simulate_scene(bands, None)
    means = torch.nn.functional.avg_pool2d(reference, 3)
    errors = {
        shift: (lr - means.roll(shift, (2, 3)))[..., 2:-2, 2:-2].abs().mean() for shift in product((-1, 0, 1), repeat=2)
    }
    assert errors.pop((0, 0)) < 0.8 * min(errors.values())


def test_weights_without_gains_still_sharpen():
    guides, reference = make_bands()
    metadata, raster = scene = make_scene(guides, simulate_sensor(reference))
    backend = Backend(Guided(1, blocks=1, context=True), torch.device("cpu"), torch.float32)
    assert backend.network.state_dict()["head.weight"].shape[1] == 28
    result = Sharpener(metadata, raster.crop, backend).sharpen_tiled(raster.crop, metadata.window).numpy()
    assert compute_gains(result[3:], scene, reference).min() > 9
