"""The kernel compiler and its cache, and Winograd convolution compared with torch's."""

from unittest.mock import Mock

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional as F

from srcli.models.backends import cpu_kernels, winograd_conv
from srcli.models.backends.winograd_conv import WinogradConv, compute_weight_gradient, is_supported
from srcli.runtime import jit
from srcli.runtime.jit import Kernel
from srcli.runtime.threads import use_torch_threads
from srcli.runtime.tracing import Variable, loop

SHAPES = st.tuples(st.integers(1, 3), st.integers(1, 30), st.integers(1, 30))


def make_random(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=2e-5 * float(expected.abs().max()), rtol=0)


@pytest.fixture(params=[8, 16], ids=["AVX2", "AVX-512"])
def lane_count(request, monkeypatch):
    """Generate the kernels for each vector width. LLVM splits vectors that are wider than the CPU's."""
    for module in (jit, cpu_kernels, winograd_conv):
        monkeypatch.setattr(module, "get_lane_count", lambda: request.param)


@pytest.mark.parametrize(("in_channels", "out_channels", "size"), [(32, 32, 3), (21, 27, 5), (21, 27, 7), (21, 27, 9)])
@given(shape=SHAPES)
def test_convolution_matches_torch(lane_count, in_channels, out_channels, size, shape):
    x = make_random(shape[0], in_channels, *shape[1:])
    weight, bias = make_random(out_channels, in_channels, size, size, seed=1), make_random(out_channels, seed=2)
    assert_close(WinogradConv(weight, bias)(x), F.conv2d(x, weight, bias, padding=size // 2))


@given(shape=SHAPES)
def test_convolution_accumulates_into_a_view_and_writes_nothing_else(lane_count, shape):
    count, height, width = shape
    storage, weight = make_random(count, height + 16, width + 16, 64), make_random(32, 32, 3, 3, seed=1)
    expected = storage.clone()
    (x, out), (_, expected_out) = (item[:, 8:-8, 8:-8].permute(0, 3, 1, 2).chunk(2, 1) for item in (storage, expected))
    expected_out += F.conv2d(x.relu(), weight, padding=1)
    WinogradConv(weight)(x, out, rectifies_input=True, accumulates=True)
    assert_close(storage, expected)


@settings(max_examples=10)
@pytest.mark.parametrize("size", [3, 5])
@given(shape=SHAPES)
def test_weight_gradient_matches_torch(size, shape):
    x, d_output = make_random(shape[0], 21, *shape[1:]), make_random(shape[0], 32, *shape[1:], seed=1)
    expected = torch.nn.grad.conv2d_weight(x, (32, 21, size, size), d_output, padding=size // 2)
    assert_close(compute_weight_gradient(x, d_output, size), expected)


def test_convolution_is_independent_of_threads_and_batch():
    x, convolve, results = make_random(2, 32, 70, 83), WinogradConv(make_random(32, 32, 3, 3)), []
    for count in (1, 3):
        with use_torch_threads(count):
            results.append(convolve(x))
    assert torch.equal(*results)
    assert torch.equal(convolve(x[1:]), results[0][1:])


def test_nan_passes_through_the_relu():
    x = torch.full((1, 32, 3, 3), torch.nan)
    assert WinogradConv(make_random(32, 32, 3, 3))(x, rectifies_input=True).isnan().all()


@pytest.mark.parametrize(
    ("x", "out"),
    [
        (torch.zeros(1, 16, 4, 4), None),
        (torch.zeros(1, 32, 4, 4, dtype=torch.float16), None),
        (torch.zeros(1, 32, 4, 4), torch.zeros(1, 32, 4, 3)),
        (torch.zeros(1, 32, 4, 4), torch.zeros(1, 32, 4, 4)),
    ],
)
def test_convolution_rejects_tensors_that_it_would_overrun(x, out):
    with pytest.raises(ValueError, match=r"cannot convolve|contiguous last axis"):
        WinogradConv(make_random(32, 32, 3, 3))(x, out)


@pytest.mark.parametrize("options", [{"stride": 2}, {"padding": (1, 0)}, {"dilation": 2}, {"groups": 2}])
def test_only_plain_convolutions_are_supported(options):
    weight = torch.zeros(32, 32, 3, 3)
    assert is_supported(weight, padding=1)
    assert not is_supported(weight, **{"padding": 1} | options)


def store_column_sum(values, result, *, column):
    total = Variable(0)
    for row in loop(0, values.shape[0]):
        total.value += values[row, column].load()
    result[0].store(total.value)


def sum_column(values, column):
    """Use a new `Kernel`, which has no compiled code in memory."""
    Kernel(store_column_sum)(values, result := np.zeros(1, np.int64), column=column)
    return result[0]


def test_compiled_code_is_reused_from_disk_only_for_the_same_constants(tmp_path, monkeypatch):
    monkeypatch.setattr(jit, "user_cache_path", lambda _: tmp_path)
    values = np.arange(12, dtype=np.int64).reshape(4, 3)
    assert [sum_column(values, column=column) for column in (0, 2)] == [18, 26]
    monkeypatch.setattr(jit, "_compile_module", None)
    assert sum_column(values[::2], column=2) == 10


def test_damaged_cache_file_is_compiled_again(tmp_path, monkeypatch):
    monkeypatch.setattr(jit, "user_cache_path", lambda _: tmp_path)
    values = np.ones((5, 2), np.int64)
    sum_column(values, column=1)
    (path,) = tmp_path.glob("kernels/*")
    path.write_bytes((original := path.read_bytes())[:-9])
    assert sum_column(values, column=1) == 5
    assert path.read_bytes() == original


@pytest.mark.parametrize("error", [None, RuntimeError("no home directory")], ids=["unwritable", "no home"])
def test_kernel_runs_without_a_cache(tmp_path, monkeypatch, error):
    (tmp_path / "file").touch()
    monkeypatch.setattr(jit, "user_cache_path", Mock(return_value=tmp_path / "file", side_effect=error))
    assert sum_column(np.ones((5, 2), np.int64), column=1) == 5
