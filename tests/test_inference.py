"""Batching, memory limits, overflow, and the GPU code path."""

from dataclasses import replace
from fractions import Fraction

import numpy as np
import pytest
import torch
from device_simulation import META, DeviceSimulation, NoOpBackend
from helpers import load_predictor, make_imagery, make_metadata, read_masks, repeat_pixels, upscale_values, write_raster
from products import write_sentinel

from srcli import upscale
from srcli.errors import FatalError
from srcli.inference import plan, stages
from srcli.inference.executor import TileExecutor, upscale_image
from srcli.inference.masking import NearestIndex, avoid_reserved_values
from srcli.inference.native import NativeBands
from srcli.inference.plan import ScenePlan
from srcli.inference.predictor import Predictor
from srcli.inference.sharpening import Sharpener
from srcli.inference.tiling import ScaleFactor
from srcli.models.backends.base import Backend
from srcli.models.loading import load_network
from srcli.models.registry import find_model
from srcli.raster.data import RasterData
from srcli.raster.factory import open_raster
from srcli.raster.grid import NativeGrid
from srcli.raster.metadata import Band
from srcli.raster.readers.base import ReadOptions
from srcli.raster.windows import Window
from srcli.resampling import _upsample_padded, pad_antisymmetric, upsample_extrapolated
from srcli.runtime.threads import use_torch_threads

CPU = torch.device("cpu")
LITE_MODEL = find_model("drdan-lite")


def build_tiles(images, predictor):
    plans = [ScenePlan.from_predictor(predictor, make_metadata(image), RasterData(image).crop) for image in images]
    return [plan.read_tile(plan.output.window) for plan in plans]


@pytest.mark.parametrize(("dtype", "bands"), [("uint8", 3), ("uint16", 1)])
def test_batching_preserves_results_and_halves_the_batch_when_out_of_memory(monkeypatch, dtype, bands):
    images = [make_imagery(24, 24, bands, dtype, start=start) for start in range(8)]
    # One tile that needs many correction iterations, among others that need one.
    images[2][:] = 1 + 254 * (np.random.default_rng(0).random((24, 24)) > 0.1)
    sizes, max_batch_size, upload = [], 2, plan.copy_to_device

    def copy_with_memory_limit(arrays, device):
        if len(arrays) > max_batch_size:
            raise torch.OutOfMemoryError
        sizes.append(len(arrays))
        return upload(arrays, device)

    expected, executor = list(map(upscale_values, images)), TileExecutor(CPU, [LITE_MODEL])
    tiles = build_tiles(images, load_predictor("drdan-lite", 2))
    monkeypatch.setattr(plan, "copy_to_device", copy_with_memory_limit)
    executor.batch_size = 8
    np.testing.assert_array_equal([result.data for result in executor.upscale_tiles(tiles)], expected)
    assert (sizes, executor.batch_size) == ([2] * 4, 2)
    max_batch_size = 0
    with pytest.raises(FatalError, match="device='cpu'"):
        executor.upscale_tiles(tiles)


def test_non_finite_tile_is_recomputed_in_fp32(monkeypatch):
    class OverflowingBackend(Backend):
        def __call__(self, images):
            return super().__call__(images).index_fill_(2, torch.tensor([5]), torch.nan)

    values, overflowing = make_imagery(12, 12), OverflowingBackend(load_network(LITE_MODEL), CPU, torch.float32)
    result = upscale_image(Predictor(LITE_MODEL, overflowing), RasterData(values), make_metadata(values))
    np.testing.assert_array_equal(result.data, upscale_values(values))
    monkeypatch.setattr("srcli.inference.predictor.load_backend", lambda *_: overflowing)
    with pytest.raises(FatalError, match="even in fp32"):
        upscale_image(Predictor(LITE_MODEL, overflowing), RasterData(values), make_metadata(values))


@pytest.mark.parametrize(
    ("core_count", "available_megabytes", "expected"),
    [(8, 16_000, (8, 1)), (24, 16_000, (12, 2)), (8, 900, (2, 4)), (8, 1, (1, 8))],
)
def test_workers_use_all_cores_within_the_available_memory(monkeypatch, core_count, available_megabytes, expected):
    monkeypatch.setattr("srcli.inference.executor.get_available_memory", lambda: available_megabytes << 20)
    with use_torch_threads(core_count), TileExecutor(CPU, [find_model("drdan")]).allocate_workers(100) as worker_count:
        assert (worker_count, torch.get_num_threads()) == expected


@pytest.fixture
def unverified_regression(monkeypatch):
    """A simulated device returns no pixels to verify regression with."""
    monkeypatch.setattr("srcli.inference.chains.verify_regression", lambda stage, _: stage.grouping)


@pytest.mark.usefixtures("unverified_regression")
@pytest.mark.parametrize(("dtype", "bands"), [("uint8", 3), ("uint16", 1), ("float32", 20)])
def test_gpu_transfer_synchronization_and_kernel_counts_do_not_grow_with_batch_size(dtype, bands):
    values, counts = make_imagery(40, 40, bands, dtype), []
    raster = RasterData(values).invalidate(np.tri(40, 40, -30, bool))
    scene = ScenePlan.from_predictor(Predictor(LITE_MODEL, NoOpBackend(2, META)), make_metadata(values), raster.crop)
    for size in (1, 8):
        with DeviceSimulation() as simulation:
            results = TileExecutor(META, [LITE_MODEL]).upscale_tiles([scene.read_tile(scene.output.window)] * size)
        counts.append((simulation.upload_count, simulation.sync_count, simulation.kernel_count))
        assert not simulation.host_operations
    assert (results[7].data.shape, results[7].data.dtype) == ((bands, 80, 80), dtype)
    assert counts[0] == counts[1]
    assert counts[0][0] == 1


@pytest.mark.parametrize(("top", "data_type"), [(0, RasterData), (390, NativeBands)])
def test_gpu_sharpening_and_resampling_run_no_host_operations(top, data_type):
    with open_raster(write_sentinel(".", size=300), ReadOptions(bands=("B05", "B01", "SCL"))) as reader:
        _, scene_plan = build_plans(reader, Fraction(3, 2), [Predictor(LITE_MODEL, NoOpBackend(2, META))], META)
        tile, copies = scene_plan.read_tile(Window(top, 0, top + 60, 90)), []
    assert isinstance(tile.raster, data_type)
    for size in (1, 1, 3):
        with DeviceSimulation() as simulation:
            results = TileExecutor(META, [LITE_MODEL]).upscale_tiles([tile] * size)
        copies.append((simulation.upload_count, simulation.sync_count))
    assert results[2].data.shape == (3, 60, 90)
    # The first tile also uploads the scene's calibration.
    assert (copies[1], simulation.host_operations) == (copies[2], [])


def build_plans(reader, scale, predictors=(), device=CPU):
    """Return a plan that reads every band on the finest grid, and one that reads native grids."""
    arguments = reader.metadata, reader.read, ScaleFactor.from_scalar(scale), predictors, device
    sharpener = Sharpener(reader.metadata, reader.read, None)
    return [ScenePlan(*arguments, sharpener=sharpener, read_native=read) for read in (None, reader.read_native)]


@pytest.mark.parametrize("scale", [1, Fraction(3, 2)])
def test_native_grid_tiles_match_tiles_of_repeated_pixels(scale):
    with open_raster(write_sentinel(".", size=240), ReadOptions(bands=("B04", "B05", "B01", "SCL"))) as reader:
        plans = build_plans(reader, scale)
        corners = np.random.default_rng(0).integers(120, 200, (4, 2)).tolist()
        windows = [Window(top, left, top + 30, left + 31) for top, left in corners]
        repeated, native = ([scene_plan.read_tile(window) for window in windows] for scene_plan in plans)
    assert all(isinstance(tile.raster, NativeBands) for tile in native)
    assert sum(array.size for array in native[0].arrays) < 0.6 * repeated[0].raster.data.size
    for actual, expected in zip(*map(TileExecutor(CPU, []).upscale_tiles, (native, repeated)), strict=True):
        np.testing.assert_array_equal(actual.data, expected.data)


def test_nodata_smaller_than_a_native_pixel_stays_masked():
    values = make_imagery(96, 96, 2, "uint16")
    values[1] = repeat_pixels(values[1, ::2, ::2], 2)
    values[1, 40, 40] = 0
    for name, band in zip(("hr", "lr"), values, strict=True):
        write_raster(f"bands/{name}.tif", band[None], nodata=0)
    record = upscale("bands", "out.tif", stack=True, scale=1, model="bicubic")
    assert record["sharpened"][0]["bands"] == [2]
    assert np.argwhere(read_masks("out.tif") == 0).tolist() == [[1, 40, 40]]


def test_pixel_at_nodata_moves_toward_its_native_source_pixel():
    source = np.array([[[9, 1, 9], [1, 9, 1]]], "uint8")
    bands = Band(), Band(native_grid=NativeGrid(0, 0, 2, 2))
    raster = RasterData(np.concatenate([repeat_pixels(source, 2)] * 2))
    metadata = replace(make_metadata(raster.data), bands=bands, nodata=5)
    native = NativeBands.read(lambda window: metadata.split_native_grids(raster, window), metadata, raster.window)
    result = np.full((4, 6), 5, "uint8")
    nearest = NearestIndex(raster.window, raster.window, ScaleFactor.from_scalar(1))
    avoid_reserved_values({1: result}, native.upsample_band, metadata, nearest, None)
    np.testing.assert_array_equal(result, np.where(raster.data[1] > 5, 6, 4))


@pytest.mark.parametrize(
    ("reason", "is_guided", "guide_gain", "wavelength"),
    [("bicubic model", False, 1, "1"), ("thermal", True, 1, "11"), ("varying", True, 0, "1"), ("uncorr", True, 1, "1")],
)
def test_interpolated_band_reports_why_it_is_not_guided(reason, is_guided, guide_gain, wavelength):
    noise = np.random.default_rng(0).integers(1, 255, (1, 48, 48), "uint8")
    raster = RasterData(np.concatenate([make_imagery(96, 96, 1) * guide_gain, repeat_pixels(noise, 2)]))
    lr_band = Band(native_grid=NativeGrid(0, 0, 2, 2), tags={"IMAGERY": {"CENTRAL_WAVELENGTH_UM": wavelength}})
    metadata = replace(make_metadata(raster.data), bands=(Band(), lr_band))
    (report,) = Sharpener(metadata, raster.crop, None, is_guided).reports
    assert report["summary"].startswith("band 2 interpolated x2, because")
    assert reason in report["summary"]


@pytest.mark.usefixtures("unverified_regression")
def test_hyperspectral_x4_uses_two_block_tiles_and_never_allocates_all_bands_as_floats():
    values = make_imagery(128, 136, 224, "uint16")
    model = find_model("drdan-lite", 4)
    scene = ScenePlan.from_predictor(
        Predictor(model, NoOpBackend(4, META)), make_metadata(values), RasterData(values).crop
    )
    assert scene.build_tile_grid().tile_size == 512
    allocation_sizes = []

    class AllocationRecorder(DeviceSimulation):
        def __torch_dispatch__(self, *args, **kwargs):
            result = super().__torch_dispatch__(*args, **kwargs)
            allocation_sizes.extend([result.nbytes] if isinstance(result, torch.Tensor) else [])
            return result

    with AllocationRecorder():
        (result,) = TileExecutor(META, [model]).upscale_tiles([scene.read_tile(scene.build_tile_grid().get_window(0))])
    assert max(allocation_sizes) == result.data.nbytes


def test_batched_band_groups_match_separate_ones(monkeypatch):
    values = np.concatenate([make_imagery(40, 40, 3, "uint16"), make_imagery(40, 40, 1, "uint16", start=99)])
    # A band that needs many correction iterations, beside three that need few.
    values[3] = 500 + 9000 * (np.random.default_rng(0).random((40, 40)) > 0.1)
    apply_constraints, sizes = stages.apply_consistency_constraints, []
    monkeypatch.setattr(
        stages, "apply_consistency_constraints", lambda *args: sizes.append(args[-1]) or apply_constraints(*args)
    )
    batched = upscale_values(values)
    monkeypatch.setattr(stages, "MAX_CHUNK_BANDS", 1)
    np.testing.assert_array_equal(upscale_values(values), batched)
    assert sizes == [[3, 1], [3], [1]]


@pytest.mark.parametrize("scale", [1, 2, 3, 4, 7])
@pytest.mark.parametrize("size", [(1, 1), (2, 9), (13, 8)])
def test_extrapolated_upsampling_matches_torch_bicubic_and_preserves_a_ramp(scale, size):
    planes = torch.rand(2, 3, *size, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(
        upsample_extrapolated(planes, scale), _upsample_padded(pad_antisymmetric(planes, 2), scale)
    )
    ramp = torch.arange(9.0).expand(1, 1, size[0], 9)
    assert torch.equal(pad_antisymmetric(ramp, 3), torch.arange(-3.0, 12).expand(1, 1, size[0] + 6, 15))
