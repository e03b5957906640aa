"""The fast backends, compared with the plain networks."""

import json
import os
import subprocess
import sys
from types import SimpleNamespace
from unittest.mock import MagicMock

import numpy as np
import pytest
import torch
from helpers import ROOT, compute_psnr, make_imagery, make_metadata, to_batch, upscale_values
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

from srcli.data.degradations import DEGRADATIONS, degrade_raster
from srcli.errors import SrcliError
from srcli.inference.executor import upscale_image
from srcli.inference.predictor import Predictor
from srcli.models import loading
from srcli.models.architectures.gammnet import GAMMNet
from srcli.models.backends import selection
from srcli.models.backends.base import Backend
from srcli.models.backends.selection import select_backend
from srcli.models.loading import ARCHITECTURES, load_backend, load_network
from srcli.models.registry import find_model
from srcli.raster.data import RasterData
from srcli.runtime import devices
from srcli.runtime.threads import use_torch_threads

CPU, META = torch.device("cpu"), torch.device("meta")


@pytest.mark.parametrize(
    ("name", "scale", "dtype", "backend_name"),
    [
        ("drdan", 3, torch.float32, "Winograd"),
        ("drdan-lite", 2, torch.float32, "Winograd"),
        ("drdan-lite", 4, torch.bfloat16, "reparameterized torch"),
        ("gammnet", 4, torch.float32, "Winograd"),
        ("gammnet", 4, torch.bfloat16, "reparameterized torch"),
    ],
)
def test_fast_backends_match_plain_network_psnr(name, scale, dtype, backend_name):
    model, reference = find_model(name, scale), make_imagery(9 * scale, 61 * scale)
    lr = degrade_raster(RasterData(reference), make_metadata(reference), scale, DEGRADATIONS["bicubic"], 0)
    fast = select_backend(load_network(model), CPU, dtype)
    assert fast.name == backend_name
    fast.network.forward = None
    results = [
        upscale_image(Predictor(model, backend), lr, make_metadata(lr.data)).data
        for backend in (fast, Backend(load_network(model), CPU, torch.float32))
    ]
    assert compute_psnr(results[0], reference) == pytest.approx(compute_psnr(results[1], reference), abs=0.02)
    assert np.abs(results[0].astype(int) - results[1]).max() <= (1 if dtype == torch.float32 else 4)


@settings(max_examples=12)
@given(st.integers(1, 20), st.integers(1, 20), st.sampled_from([2, 3, 4]))
@pytest.mark.parametrize("name", ["drdan", "gammnet"])
def test_winograd_and_reparameterized_tail_are_exact_at_any_size(name, height, width, scale):
    network = load_network(find_model(name, scale))
    network.blocks = network.blocks[:2]
    images = to_batch(make_imagery(height, width))
    expected, backend = network(images), select_backend(network, CPU, torch.float32)
    assert backend.name == "Winograd"
    torch.testing.assert_close(backend(images), expected, atol=2e-5, rtol=0)


@pytest.mark.parametrize("name", ["drdan", "drdan-lite", "gammnet"])
def test_output_is_independent_of_thread_count(name):
    values, results = make_imagery(45, 83, 1, "float32"), []
    for count in (1, 3):
        with use_torch_threads(count):
            results.append(upscale_values(values, name))
    np.testing.assert_array_equal(*results)


@pytest.mark.parametrize(("major", "triton", "reason"), [(7, True, "Ampere"), (9, None, "not installed")])
def test_unsupported_gpu_falls_back_to_torch_with_reason(monkeypatch, major, triton, reason):
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(major=major, minor=0))
    monkeypatch.setattr(selection, "find_spec", lambda _: triton)
    backend = selection._select_cuda_backend(load_network(find_model("drdan-lite")), CPU)
    assert backend.name == "reparameterized torch"
    assert reason in backend.notice


@pytest.mark.parametrize(
    ("corrupt", "reason"),
    [
        (lambda result: result, ""),
        (lambda result: result * torch.nan, "differ from the plain network"),
        (lambda result: result[:1].expand_as(result), "differ from the plain network"),
        (lambda result: result.index_add(3, torch.tensor(5), result[..., :1], alpha=0.02), "differ from the plain"),
        (lambda result: 1 / 0, "Triton failed: division by zero"),
    ],
)
def test_kernels_are_selected_only_if_self_test_passes(monkeypatch, corrupt, reason):
    fused = pytest.importorskip("srcli.models.backends.fused", exc_type=ImportError)
    gpu = SimpleNamespace(major=9, minor=0, multi_processor_count=4)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: gpu)
    monkeypatch.setattr(fused.FusedDrdan, "_launch_kernels", lambda self, images, _: corrupt(self.network(images)))
    backend = selection._select_cuda_backend(load_network(find_model("drdan-lite")), CPU)
    assert backend.name == ("reparameterized torch" if reason else "fused Triton kernels")
    assert reason in backend.notice


@pytest.mark.parametrize(
    "message",
    [
        "CUDA error: no kernel image is available for execution on the device\nCUDA kernel errors might be reported",
        "The NVIDIA driver on your system is too old (found version 11040). Please update your GPU driver",
    ],
)
def test_unusable_gpu_falls_back_to_cpu_with_reason(monkeypatch, message):
    def raise_error(index):
        raise RuntimeError(message)

    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    monkeypatch.setattr(devices, "_run_test_convolution", raise_error)
    monkeypatch.setattr(devices, "_get_gpu_error", devices._get_gpu_error.__wrapped__)
    monkeypatch.setattr(loading, "_load_cached_backend", loading._load_cached_backend.__wrapped__)
    backend = load_backend(find_model("drdan-lite"))
    assert backend.device == CPU
    assert message[:40] in backend.notice
    with pytest.raises(SrcliError, match=message[:40]):
        devices.select_device("cuda")


class OperationRecorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        assert all(value.is_meta for value in args if isinstance(value, torch.Tensor)), func
        self.calls.append((func, args))
        return func(*args, **kwargs or {})


def record_operations(backend, batch_size):
    with OperationRecorder() as recorder:
        assert backend(torch.empty(batch_size, 3, 9, 8, device=META)).shape == (batch_size, 3, 18, 16)
    return recorder.calls


def test_fused_operation_count_is_independent_of_batch_size(monkeypatch):
    fused = pytest.importorskip("srcli.models.backends.fused", exc_type=ImportError)
    monkeypatch.setattr(fused, "kernels", MagicMock())
    backend = fused.FusedDrdan(load_network(find_model("drdan-lite")), META, 4, use_strip_kernel=True)
    assert len(record_operations(backend, 2)) == len(record_operations(backend, 16))


def test_gammnet_skip_path_disables_tf32_on_gpu():
    network = load_network(find_model("gammnet"))
    network.blocks = network.blocks[:1]
    calls = record_operations(select_backend(network, META, torch.float16), 1)
    ((func, arguments),) = [call for call in calls if any(value is network.skip.weight for value in call[1])]
    assert (
        dict(zip((argument.name for argument in func._schema.arguments), arguments, strict=True))["allow_tf32"] is False
    )
    assert arguments[0].dtype == torch.float32


def run_kernel_check(*arguments, **environment):
    pytest.importorskip("triton")
    command = [sys.executable, ROOT / "tests" / "kernel_checks.py", *arguments]
    return json.loads(subprocess.run(command, env=os.environ | environment, stdout=subprocess.PIPE, check=True).stdout)


def test_interpreted_kernels_match_plain_network():
    result = run_kernel_check("interpret", TRITON_INTERPRET="1")
    assert all(result["launches"].values())
    assert max(result["errors"]) < 0.25
    # Nonzero, because the interpreter's matrix products round differently by position, unlike tensor cores.
    assert max(result["batch_differences"]) < 0.1


@pytest.mark.parametrize(("capability", "limit"), [("80", 99 << 10), ("90", 227 << 10)])
def test_kernels_compile_and_fit_in_shared_memory(capability, limit):
    shared_bytes = run_kernel_check("compile", capability)
    used = {name: size for name, size in shared_bytes.items() if capability == "90" or "strips" not in name}
    assert len(used) >= 5
    assert max(used.values()) <= limit


@pytest.mark.parametrize(("width", "wide"), [(8, 9), (16, 9), (20, 35)])
def test_winograd_runs_a_gammnet_whose_channels_do_not_fill_vectors(width, wide):
    network, image = GAMMNet(2, blocks=1, units=1, width=width, wide=wide).eval(), torch.rand(1, 3, 9, 64)
    with torch.inference_mode():
        expected, backend = network(image), selection.select_backend(network, torch.device("cpu"), torch.float32)
        assert backend.name == "Winograd"
        torch.testing.assert_close(backend(image), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", sorted(ARCHITECTURES.keys() - {"guided", "multidate"}))
def test_every_architecture_gives_its_plain_result_in_fp32(name):
    network, images = loading.build_network(name, 2, {}).eval(), to_batch(make_imagery(13, 22))
    with torch.inference_mode():
        expected = network(images)
        actual = select_backend(network, CPU, torch.float32)(images)
    torch.testing.assert_close(actual, expected, atol=1e-4 * float(expected.abs().max()), rtol=0)
