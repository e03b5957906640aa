"""Tests that need an NVIDIA GPU. `make gpu` runs them; with SRCLI_REHEARSE set, most also run on the CPU."""

import os

import numpy as np
import pytest
import torch
from batch_tiles import read_guided_tiles, read_product_tiles
from helpers import SAMPLE, compute_psnr, make_imagery, read_raster, to_batch

import srcli
from srcli.inference.executor import TileExecutor
from srcli.models.loading import load_backend, load_network
from srcli.models.registry import find_model
from srcli.runtime.devices import select_device

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
pytestmark = pytest.mark.skipif(DEVICE == "cpu" and "SRCLI_REHEARSE" not in os.environ, reason="needs an NVIDIA GPU")


@pytest.mark.skipif(DEVICE == "cpu", reason="the kernels' own tests use Triton's interpreter")
@pytest.mark.parametrize("name", ["drdan", "drdan-lite"])
def test_fused_kernels_are_accurate_and_batch_invariant(name):
    model, images = find_model(name, 3), torch.cat([to_batch(make_imagery(280, 271, start=s)) for s in (0, 50, 100)])
    fused = load_backend(model, DEVICE)
    assert fused.name == "fused Triton kernels", fused.notice
    result = fused(images.cuda())
    assert torch.equal(fused(images[1:2].cuda()), result[1:2])
    torch.testing.assert_close(result.cpu(), load_network(model)(images), atol=1 / 255, rtol=0)


def test_gammnet_is_accurate_and_batch_invariant():
    model, images = find_model("gammnet", 3), torch.cat([to_batch(make_imagery(141, 271, start=s)) for s in range(13)])
    backend = load_backend(model, DEVICE)
    result = backend(images.to(DEVICE))
    assert torch.equal(backend(images[5:].to(DEVICE)), result[5:])
    torch.testing.assert_close(result[-1:].cpu(), load_network(model)(images[-1:]), atol=1 / 255, rtol=0)


@pytest.mark.parametrize("read_tiles", [read_guided_tiles, read_product_tiles])
def test_sharpening_and_fusion_match_cpu_and_are_batch_invariant(read_tiles):
    device, cpu = select_device(DEVICE), torch.device("cpu")
    tiles, executor = read_tiles(device), TileExecutor(device, [])
    expected = TileExecutor(cpu, []).upscale_tiles(read_tiles(cpu))
    for tile, batched, on_cpu in zip(tiles, executor.upscale_tiles(tiles), expected, strict=True):
        np.testing.assert_array_equal(executor.upscale_tiles([tile])[0].data, batched.data)
        np.testing.assert_allclose(batched.data, on_cpu.data, atol=np.ptp(on_cpu.data) / 255)


@pytest.mark.parametrize(
    ("name", "scale", "bands", "dtype", "precision"),
    [
        ("sensor", 2, 3, "uint8", "auto"),
        ("sensor-lite", 4, 7, "uint16", "auto"),
        ("sensor-lite", 1.5, 1, "float32", "fp32"),
        ("gammnet", 3, 1, "uint16", "auto"),
        ("bicubic", 3, 4, "int16", "auto"),
    ],
)
def test_array_matches_cpu(name, scale, bands, dtype, precision):
    values = np.ma.masked_array(make_imagery(300, 40, bands, dtype))
    values[:, 100:130, :9] = np.ma.masked
    actual, expected = (
        srcli.upscale_array(values, model=name, scale=scale, device=device, precision=device_precision)
        for device, device_precision in ((DEVICE, precision), ("cpu", "fp32"))
    )
    np.testing.assert_array_equal(actual.mask, expected.mask)
    assert np.abs(actual.astype(float) - expected).max() <= 2 / 255 * np.ptp(values.astype(float))


def test_file_matches_cpu():
    for name, device, precision in (("actual.tif", DEVICE, "auto"), ("expected.tif", "cpu", "fp32")):
        srcli.upscale(SAMPLE, name, model="sensor-lite", scale=2, device=device, precision=precision)
    assert np.abs(read_raster("actual.tif").astype(int) - read_raster("expected.tif")).max() <= 2


def test_training_exceeds_bicubic_psnr():
    srcli.train(data=SAMPLE, model="drdan-lite", scale=2, output="run", steps=200, batch=8, patch=24, device=DEVICE)
    reference = read_raster(SAMPLE)[:, :200, :200]
    lr = torch.nn.functional.interpolate(to_batch(reference), scale_factor=0.5, mode="bicubic", antialias=True)
    lr = (lr[0] * 255).round().clamp(0, 255).byte().numpy()
    actual, bicubic = (srcli.upscale_array(lr, model=name, scale=2) for name in ("run/best.safetensors", "bicubic"))
    assert compute_psnr(actual, reference) > compute_psnr(bicubic, reference) + 0.2
