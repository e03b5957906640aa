"""Quantized convolutions, and the backends that use them."""

import pytest
import torch
from helpers import make_imagery, to_batch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F

from srcli.errors import UsageError
from srcli.models import loading
from srcli.models.backends import quantization, selection
from srcli.models.backends.base import to_channels_last
from srcli.models.backends.quantization import QuantizedConv2d, QuantizedTensor, RangeProbes, quantize
from srcli.models.backends.selection import select_backend
from srcli.models.loading import load_backend, load_network
from srcli.models.registry import Model, find_model
from srcli.runtime.devices import has_cpu_bf16, has_cpu_vnni
from srcli.runtime.threads import use_torch_threads

pytestmark = pytest.mark.skipif(not quantization.is_int8_available(), reason="needs an x86 processor")
CPU = torch.device("cpu")


def dequantize(image):
    return (image.data.double() - image.zero_point) * image.scale


@given(st.integers(1, 9), st.integers(1, 9), st.sampled_from([1, 3, 5]), st.integers(0, 255), st.integers(0, 99))
def test_accumulation_is_exact_near_uint8_maximum(height, width, size, zero_point, seed):
    torch.manual_seed(seed)
    weight = torch.randint(2, (16, 16, size, size)) * 254.0 - 127
    source = QuantizedTensor(
        to_channels_last(torch.randint(250, 256, (1, 16, height, width), dtype=torch.uint8)), 1.0, zero_point
    )
    expected = F.conv2d(dequantize(source), weight.double(), padding=size // 2)
    for split_weights in (None, True):
        assert torch.equal(QuantizedConv2d(weight, split_weights=split_weights)(source).double(), expected)


@given(st.floats(-50, 50), st.sampled_from([0, 1e-3, 1, 30]), st.integers(0, 99))
def test_quantization_error_is_at_most_half_the_scale(center, spread, seed):
    torch.manual_seed(seed)
    image = to_channels_last(center + spread * torch.randn(1, 4, 5, 3))
    result = quantize(image)
    assert (dequantize(result) - image).abs().max() <= 0.501 * result.scale
    assert result.scale <= max(1e-12, image.abs().max() / 125)


@given(st.sampled_from([1, 2, 7, 300]), st.integers(1, 5), st.integers(0, 255))
def test_tap_means_predict_convolution_mean(height, width, zero_point):
    torch.manual_seed(0)
    image = QuantizedTensor(
        to_channels_last(torch.randint(200, 256, (1, 4, height, width), dtype=torch.uint8)), 0.01, zero_point
    )
    weight = torch.randn(2, 4, 3, 3).double()
    expected = F.conv2d(dequantize(image), weight, padding=1).mean((0, 2, 3))
    torch.testing.assert_close((weight * image.compute_tap_means()).sum((1, 2, 3)), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(("peak", "with_relu"), [(9, False), (-9, False), (9, True)])
def test_peak_outside_probes_is_not_clipped(monkeypatch, peak, with_relu):
    monkeypatch.setattr(quantization, "PROBE_COUNT", 4)
    image = to_channels_last(torch.full((1, 4, 11, 11), 0.1))
    probes, convolve = RangeProbes(image), QuantizedConv2d(torch.ones(4, 4, 3, 3))
    image[..., 5, 5] = peak
    result, expected = convolve.convolve_to_uint8(quantize(image), probes, with_relu), convolve(quantize(image))
    assert (dequantize(result) - expected).abs().max() <= 0.501 * result.scale < 0.2


@pytest.mark.parametrize(("name", "height", "width"), [("sensor", 31, 43), ("drdan-lite", 1, 2), ("gammnet", 31, 43)])
def test_int8_is_accurate_and_independent_of_threads_batch_and_strips(monkeypatch, name, height, width):
    model, images = find_model(name, 3), torch.cat([to_batch(make_imagery(height, width, start=s)) for s in (0, 70)])
    backend = load_backend(model, "cpu", "int8")
    result = backend(images)
    assert backend.precision == "int8"
    assert 0.02 < 255 * (result - load_network(model)(images)).square().mean().sqrt() < 0.5
    monkeypatch.setattr(quantization, "STRIP_VALUES", 40_000)
    with use_torch_threads(3):
        assert torch.equal(backend(images[1:]), result[1:])


@pytest.mark.parametrize("name", ["drdan-lite", "gammnet"])
def test_non_finite_features_propagate(name):
    network = load_network(find_model(name))
    network.blocks = network.blocks[:1]
    network.head.bias[0] = torch.inf
    assert not select_backend(network, CPU, torch.int8)(torch.zeros(1, 3, 6, 6)).isfinite().any()


def test_auto_selects_int8_only_with_vnni_and_validated_weights(monkeypatch, tmp_path):
    monkeypatch.setattr(selection, "INT8_VALIDATED_MODELS", {("sensor-lite", 2)})
    monkeypatch.setattr(loading, "_load_cached_backend", loading._load_cached_backend.__wrapped__)
    model = find_model("sensor-lite")
    assert has_cpu_vnni() or load_backend(model, "cpu").precision != "int8"
    monkeypatch.setattr(selection, "has_cpu_vnni", lambda: True)
    monkeypatch.setattr(selection, "has_exact_accumulation", lambda: True)
    (copy := tmp_path / model.path.name).write_bytes(model.path.read_bytes())
    models = model, find_model("sensor-lite", 3), Model(model.card, copy)
    assert [load_backend(candidate, "cpu").precision == "int8" for candidate in models] == [True, False, False]
    monkeypatch.setattr(selection, "has_exact_accumulation", lambda: False)
    assert load_backend(model, "cpu").precision != "int8"


def test_auto_uses_floating_point_for_smooth_terrain(monkeypatch):
    monkeypatch.setattr(loading, "should_default_to_int8", lambda *_: True)
    model = find_model("sensor-lite", 4)
    adaptive = loading._load_cached_backend.__wrapped__(model, None, "cpu", "auto")
    int8_backend, float_backend = (
        load_backend(model, "cpu", name) for name in ("int8", "bf16" if has_cpu_bf16() else "fp32")
    )
    terrain = (torch.arange(40.0) / 5).sin().outer((torch.arange(40.0) / 7).cos()).expand(1, 3, -1, -1) / 4 + 0.5
    textured, rounded = 0.9 * to_batch(make_imagery(40, 40)), (terrain * 255).round() / 255
    expected = [float_backend(terrain), int8_backend(textured), int8_backend(rounded)]
    assert torch.equal(adaptive(torch.cat([terrain, textured, rounded])), torch.cat(expected))


def test_int8_requires_cpu_and_is_ignored_for_bicubic():
    with pytest.raises(UsageError, match="device='cpu'"):
        load_backend(find_model("drdan-lite"), torch.device("meta"), "int8")
    assert load_backend(find_model("bicubic"), "cpu", "int8").precision == "fp32"
