"""The batching that a GPU uses, run on the CPU and the meta device. test_gpu.py checks that it is bit-exact."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from batch_tiles import read_guided_tiles, read_product_tiles
from device_simulation import META, DeviceSimulation
from helpers import make_imagery, make_metadata, to_batch

from srcli.inference.constraints import apply_consistency_constraints
from srcli.inference.executor import TileExecutor
from srcli.inference.plan import ScenePlan
from srcli.inference.predictor import Predictor
from srcli.models.backends.reparameterized import ReparameterizedDrdan, ReparameterizedGammnet
from srcli.models.loading import load_network
from srcli.models.registry import find_model
from srcli.raster.data import RasterData
from srcli.resampling import ValueRange
from srcli.runtime import devices

CPU = torch.device("cpu")


@pytest.mark.parametrize(
    ("gibibytes", "expected"),
    [(2, [(0,), (1,), (2,), (3,)]), (12, [(0, 1, 2), (3, 3, 3)]), (80, [(0, 1, 2, *[3] * 8)])],
)
def test_fixed_batches_are_padded_to_a_size_that_fits_the_gpu(monkeypatch, gibibytes, expected):
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(total_memory=gibibytes << 30))
    assert list(devices.iter_fixed_batches(range(4), torch.device("cuda", 0))) == expected


def test_batched_gammnet_pools_each_image_separately(monkeypatch):
    monkeypatch.setattr(devices, "get_fixed_batch_size", lambda _: 3)
    images = torch.cat([to_batch(make_imagery(13, 18, start=start)) for start in (0, 60, 120, 180)])
    network = load_network(find_model("gammnet"))
    expected = network(images)
    torch.testing.assert_close(ReparameterizedGammnet(network, CPU, torch.float32)(images), expected, atol=2e-5, rtol=0)


@pytest.mark.parametrize(("read_tiles", "batch_size"), [(read_guided_tiles, 3), (read_product_tiles, 2)])
def test_batched_sharpening_and_fusion_match_single_tiles(monkeypatch, read_tiles, batch_size):
    tiles = read_tiles(CPU)
    expected = TileExecutor(CPU, []).upscale_tiles(tiles)
    monkeypatch.setattr(devices, "get_fixed_batch_size", lambda _: batch_size)
    for batched, single in zip(TileExecutor(CPU, []).upscale_tiles(tiles), expected, strict=True):
        np.testing.assert_allclose(batched.data, single.data, atol=1)


def test_sharpening_operation_count_is_independent_of_tile_count(monkeypatch):
    monkeypatch.setattr(devices, "get_fixed_batch_size", lambda _: 4)
    tile, counts = read_guided_tiles(META)[0], []
    for tile_count in (1, 1, 4):
        with DeviceSimulation() as simulation:
            TileExecutor(META, []).upscale_tiles([tile] * tile_count)
        counts.append(simulation.kernel_count)
    assert counts[1] == counts[2] > 100


def test_fusion_of_one_date_runs_in_one_batch_on_the_device(monkeypatch):
    monkeypatch.setattr(devices, "get_fixed_batch_size", lambda _: 8)
    monkeypatch.setattr(Predictor, "_require_finite", lambda _, output: output)
    model, values, counts = find_model("multi-date", 2), make_imagery(40, 40, 1, "uint16"), []
    predictor = Predictor(model, ReparameterizedDrdan(load_network(model), META, torch.float32))
    plan = ScenePlan.from_predictor(predictor, make_metadata(values), RasterData(values).crop)
    for tile_count in (1, 1, 8):
        with DeviceSimulation() as simulation:
            TileExecutor(META, []).upscale_tiles([plan.read_tile(plan.output.window) for _ in range(tile_count)])
        counts.append(simulation.kernel_count)
    assert not simulation.host_operations
    assert counts[1] < counts[2] < 1.1 * counts[1]


def test_consistency_correction_synchronizes_six_times_in_32_iterations(monkeypatch):
    convergence_tests = []
    monkeypatch.setattr(torch.Tensor, "__bool__", lambda flag: convergence_tests.append(flag) or True)
    source, upscaled = (torch.empty(2, 1, size, size, device=META) for size in (20, 40))
    with DeviceSimulation():
        apply_consistency_constraints(upscaled, source, 2, [ValueRange(0, 255)], [1])
    assert len(convergence_tests) == 6
