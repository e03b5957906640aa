"""Measures guided sharpening's PSNR gains on real scenes, and its speed against a network of DSen2's size.

usage: python benchmarks/guided.py [--scenes DIRECTORY] [--pan DIRECTORY ...] [--size PIXELS] [--model NAME]

--scenes contains sentinel2-test-*, landsat8-test and worldview2-test, each a directory with one raster per band.
--pan names directories with a pan.tif and an ms.tif of 4 or 8 bands, to score at full resolution.
--size is the size of the synthetic Sentinel-2 tile to time; a real one has 10980.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from statistics import fmean

import numpy as np
import rasterio
import torch
from affine import Affine
from scenes import SAMPLE
from scipy import ndimage
from speed import MEASURE_SCRIPT
from torch import nn

import srcli
from srcli.evaluation.guided import SCORE_BORDER, compute_band_gains, run_reduced_resolution
from srcli.formatting import format_quantity
from srcli.inference.sharpening import Sharpener
from srcli.models.guided.operators import ResamplingGrid, decimate, downsample, upsample_cubic
from srcli.models.loading import load_backend
from srcli.models.registry import find_model
from srcli.raster.data import RasterData
from srcli.raster.factory import open_raster
from srcli.raster.metadata import RasterMetadata
from srcli.raster.readers.base import ReadOptions
from srcli.runtime.devices import has_cpu_bf16, select_device

SENTINEL_BANDS = {1: "B02 B03 B04 B08", 2: "B05 B06 B07 B8A B11 B12", 6: "B01 B09"}
"""The band names by pixel size, in units of 10 m."""
VISIBLE_BANDS = {4: [0, 1, 2], 8: [1, 2, 4]}
"""The indexes of blue, green and red, by a sensor's band count."""
INTERIOR = np.s_[SCORE_BORDER:-SCORE_BORDER, SCORE_BORDER:-SCORE_BORDER]


def read_bands(directory: Path, names: str) -> tuple:
    """Return the metadata and data of the stack of the space-separated band `names` in `directory`."""
    first, *others = (str(next(directory.glob(f"*{name}.*"))) for name in names.split())
    with open_raster(first, ReadOptions(stacked=tuple(others))) as scene:
        return scene.metadata, scene.read()


def score_reduced_resolution(directory: Path, names: str, backends: list, ratio: int, **options: object) -> list[float]:
    """Return the mean gain of each of `backends` on the bands of that `ratio`, by Wald's protocol with `options`."""
    metadata, raster = read_bands(directory, names)
    all_results = run_reduced_resolution(metadata, raster.crop, backends, **options)
    results = [result for result in all_results if result.ratio == ratio]
    return [
        fmean(row["gain"] for row in compute_band_gains(metadata, results, index)) for index in range(len(backends))
    ]


def sharpen_scene(metadata: RasterMetadata, raster: RasterData, backend: object, guided: bool = True) -> np.ndarray:
    """Return all bands of `raster` with `metadata` on the finest grid, by `backend`, or by bicubic if not `guided`."""
    return Sharpener(metadata, raster.crop, backend, guided).sharpen_tiled(raster.crop, metadata.window).numpy()


def correlate_detail(first: np.ndarray, second: np.ndarray, sigma: float) -> float:
    """Return the correlation of planes `first` and `second`, each minus its Gaussian blur of `sigma` pixels."""
    planes = (plane.astype(float) for plane in (first, second))
    return np.corrcoef(*((plane - ndimage.gaussian_filter(plane, sigma))[INTERIOR].ravel() for plane in planes))[0, 1]


def score_weak_guides(directory: Path, names: str, backends: list) -> list[float]:
    """Return the gain of `backends`, then of `sensor`, on the last 20 m band of `names`, guided by RGB, against B08."""
    metadata, raster = read_bands(directory, f"B08 B02 B03 B04 {names}")
    reference, raster = raster.data[0], raster.select_bands(list(range(1, len(raster.data))))
    metadata = replace(metadata, bands=metadata.bands[1:])
    results = [sharpen_scene(metadata, raster, backend) for backend in backends]
    results += srcli.upscale_array(raster.data[3:, ::2, ::2], scale=2), sharpen_scene(metadata, raster, None, False)
    *residuals, bicubic = (1 - correlate_detail(bands[-1], reference, 3) ** 2 for bands in results)
    return [10 * np.log10(bicubic / residual) for residual in residuals]


def pansharpen_classically(pan: np.ndarray, bicubic: np.ndarray, grid: ResamplingGrid) -> dict[str, np.ndarray]:
    """Return MTF-GLP with high-pass modulation, and Brovey, of the `bicubic` bands on `grid` with the `pan` band."""
    low_pass = grid.apply(upsample_cubic, grid.apply(downsample, torch.from_numpy(pan))).numpy()
    brovey = bicubic * pan / bicubic.mean(0).clip(1)
    return {"MTF-GLP": bicubic * pan / low_pass.clip(1), "Brovey": brovey * bicubic.mean() / pan.mean()}


def print_pansharpening_scores(directory: Path, model: str) -> None:
    """Print the full-resolution scores of `model` and of classical methods on pan.tif and ms.tif in `directory`."""
    metadata, raster = read_bands(directory, "pan ms")
    pan, visible = raster.data[0].astype("float32"), VISIBLE_BANDS[len(raster.data) - 1]
    # Every method gets the same registration.
    (band_set,) = Sharpener(metadata, raster.crop, None).band_sets
    grid = band_set.build_grid(metadata.window).with_calibration(0.3, *band_set.shift)
    lr = grid.apply(decimate, torch.from_numpy(raster.data[1:].astype("float32")))
    bicubic = grid.apply(upsample_cubic, lr).numpy()
    results = {model: sharpen_scene(metadata, raster, load_backend(find_model(model)))[1:]}
    print(f"| {directory.name} | Correlation with pan | Consistency error |\n| --- | --- | --- |")
    for name, bands in (results | pansharpen_classically(pan, bicubic, grid) | {"Bicubic": bicubic}).items():
        correlation = fmean(correlate_detail(band, pan, 2) for band in bands[visible])
        error = (grid.apply(downsample, torch.from_numpy(bands)) - lr).square().mean((1, 2)).sqrt() / lr.std((1, 2))
        print(f"| {name} | {correlation:.3f} | {error.mean():.3f} |")


def print_gains(scenes: Path, model: str) -> None:
    """Print the gains of the closed-form estimate and of `model` on the test `scenes`."""
    backends, sentinel = [None, load_backend(find_model(model))], sorted(scenes.glob("sentinel2-test-*"))
    ten_bands = f"{SENTINEL_BANDS[1]} {SENTINEL_BANDS[2]}"
    tests = {
        "Sentinel-2, 40 m to 20 m": (sentinel, ten_bands, 2, {}),
        "The same, by DSen2's degradation": (sentinel, ten_bands, 2, {"degradation": "dsen2"}),
        "The same, MTF 0.3, shifted by one HR pixel": (sentinel, ten_bands, 2, {"offset": 1}),
        "Sentinel-2, 360 m to 60 m": (sentinel, " ".join(SENTINEL_BANDS.values()), 6, {}),
        "Landsat 8, six bands": ([scenes / "landsat8-test"], "B8 B2 B3 B4 B5 B6 B7", 2, {}),
        "WorldView-2, eight bands": ([scenes / "worldview2-test"], "pan ms", 4, {}),
    }
    rows = {
        name: [score_reduced_resolution(directory, bands, backends, ratio, **options) for directory in directories]
        for name, (directories, bands, ratio, options) in tests.items()
    }
    for name, bands in ("Real scale, B8A guided by RGB", "B8A"), ("The same, with B06 and B07", "B06 B07 B8A"):
        rows[name] = [score_weak_guides(directory, bands, backends) for directory in sentinel]
    print("| dB over bicubic | Closed form | With the network | No guide |\n| --- | --- | --- | --- |")
    for name, by_scene in rows.items():
        cells = [
            f"{fmean(gains):+.2f}" + f" ({', '.join(f'{gain:+.2f}' for gain in gains)})" * (len(gains) > 1)
            for gains in zip(*by_scene, strict=True)
        ]
        print(f"| {name} | {' | '.join([*cells, ''][:3])} |")


def write_tile(directory: Path, size: int) -> list[Path]:
    """Write twelve synthetic bands at three resolutions to `directory`, `size` pixels wide, and return their paths."""
    with rasterio.open(SAMPLE / "scene.tif") as sample:
        image = sample.read()[:3, :396, :396].astype("float32")
    random, paths = np.random.default_rng(0), []
    for ratio, names in SENTINEL_BANDS.items():
        band_size, transform = size // ratio, Affine(10 * ratio, 0, 500_000, 0, -10 * ratio, 4_000_000)
        for name in names.split():
            band = np.tensordot(random.uniform(-3, 12, 3), image ** random.uniform(0.9, 1.1), 1) + 3000
            band = ndimage.gaussian_filter(band, 0.4 * ratio * (ratio > 1))
            band = band.reshape(-1, ratio, band.shape[1] // ratio, ratio).mean((1, 3)).astype("uint16")
            paths.append(directory / f"{name}.tif")
            layout = {"tiled": True, "compress": "deflate", "zlevel": 1, "predictor": 2}
            with rasterio.open(
                paths[-1], "w", "GTiff", band_size, band_size, 1, "EPSG:32633", transform, "uint16", **layout
            ) as dataset:
                dataset.write(np.pad(band, (0, band_size), mode="symmetric")[None, :band_size, :band_size])
    return paths


@torch.inference_mode()
def time_dsen2() -> tuple[float, str]:
    """Return the seconds per pixel of DSen2's 14 convolutions, without halo or I/O, and the fastest configuration."""
    device = select_device("auto")
    dtypes = [torch.float16] if device.type != "cpu" else [torch.float32, *[torch.bfloat16] * has_cpu_bf16()]
    widths, times = [10, *[128] * 13, 6], {}
    layers = [nn.Conv2d(widths[index], widths[index + 1], 3, padding=1) for index in range(14)]
    torch.backends.cudnn.benchmark = True
    for dtype in dtypes:
        head, *body, tail = (layer.to(device, dtype, memory_format=torch.channels_last) for layer in layers)
        for size in (128, 256) if device.type == "cpu" else (512, 1024):
            bands = torch.rand(1, 10, size, size).to(device, dtype, memory_format=torch.channels_last)
            for repetition in range(4):
                start_time, x = time.perf_counter(), head(bands).relu_()
                for first, second in zip(body[::2], body[1::2], strict=True):
                    x.add_(second(first(x).relu_()), alpha=0.1)
                float(tail(x)[0, 0, 0, 0])
                times[f"{dtype}, tiles of {size}", repetition] = (time.perf_counter() - start_time) / size**2
    best = min(times, key=times.get)
    return times[best], best[0]


def print_speed(size: int, model: str) -> None:
    """Print the time of `model` on a synthetic tile of `size` pixels, and DSen2's extrapolated time."""
    with tempfile.TemporaryDirectory() as directory:
        bands = write_tile(Path(directory), size)
        command = [
            sys.executable,
            "-m",
            "srcli",
            "upscale",
            *bands,
            "--stack",
            "-qm",
            model,
            "-o",
            f"{directory}/all.tif",
        ]
        measured = subprocess.run([sys.executable, "-c", MEASURE_SCRIPT, *command], check=True, stdout=subprocess.PIPE)
    seconds, memory = map(float, measured.stdout.split()[-2:])
    seconds_per_pixel, configuration = time_dsen2()
    print(f"srcli, {size} pixels wide, files included: {seconds:.1f} s, {format_quantity(memory, 'B')}")
    dsen2_seconds = seconds_per_pixel * size**2
    print(f"DSen2's network alone ({configuration}): {dsen2_seconds:.1f} s, {dsen2_seconds / seconds:.1f}x")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--scenes", type=Path)
    parser.add_argument("--pan", type=Path, nargs="+", default=[])
    parser.add_argument("--size", type=int)
    parser.add_argument("--model", default="guided")
    arguments = parser.parse_args()
    if not (arguments.scenes or arguments.pan or arguments.size):
        parser.error("give at least one of --scenes, --pan and --size")
    for pan_directory in arguments.pan:
        print_pansharpening_scores(pan_directory, arguments.model)
    if arguments.scenes:
        print_gains(arguments.scenes, arguments.model)
    if arguments.size:
        print_speed(arguments.size, arguments.model)
