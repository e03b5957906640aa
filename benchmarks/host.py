"""Measures the host's bottlenecks for a fast GPU: its time per tile, and its read and write throughput.

usage: python benchmarks/host.py [--images DIRECTORY]

It needs no GPU. The device is torch's meta device, and the network costs nothing.
"""

import argparse
import runpy
import tempfile
import time
from collections import Counter
from contextlib import AbstractContextManager
from itertools import count
from pathlib import Path
from unittest.mock import patch

import numpy as np
import rasterio
from rasterio.windows import Window
from scenes import SAMPLE, MosaicBuilder

import srcli
from srcli.formatting import format_quantity
from srcli.inference.executor import MAX_BATCH_SIZE, TileExecutor
from srcli.inference.plan import DevicePipeline, ScenePlan
from srcli.inference.predictor import Predictor
from srcli.jobs.job import JobRun
from srcli.models.registry import find_model
from srcli.raster.factory import open_raster

simulation = runpy.run_path(str(Path(__file__).parents[1] / "tests" / "device_simulation.py"))
SCALE = 3
RECORDED_TILE_COUNT = 8


def measure_host_time(source: Path) -> str:
    """Return the host's CPU time per interior tile of `source`, and the kernels and synchronizations per batch."""
    model, meta = find_model("drdan", SCALE), simulation["META"]
    predictor, executor = Predictor(model, simulation["NoOpBackend"](SCALE, meta)), TileExecutor(meta, [model])
    with open_raster(source) as scene:
        plan = ScenePlan.from_predictor(predictor, scene.metadata, scene.read)
        grid = plan.build_tile_grid()
        batch = [plan.read_tile(grid.get_window(grid.column_count + 1))] * MAX_BATCH_SIZE
    seconds = []
    with simulation["DeviceSimulation"]() as recorded:
        for _ in range(repeat_count := 9):
            start_time = time.thread_time()
            executor.upscale_tiles(batch)
            seconds.append(time.thread_time() - start_time)
    counts = (
        f"{recorded.kernel_count // repeat_count} kernels and {recorded.sync_count // repeat_count} synchronizations"
    )
    return f"{1000 * np.median(seconds[1:]) / len(batch):.2f} ms per tile; {counts} per batch"


def measure_pipeline(source: Path, output: str, cog: bool = False) -> str:
    """Return the throughput from `source` to `output`. Its first tiles' results are reused, so pixels are real."""
    results, call_numbers, compute = [], count(), DevicePipeline.__call__

    def compute_and_record(self: DevicePipeline, *arguments: object) -> list:
        results.append(batch := compute(self, *arguments))
        return batch

    def replay_result(*_: object) -> list:
        return [result._replace(data=result.data.copy()) for result in results[next(call_numbers) % len(results)]]

    def patch_with_timer(name: str) -> AbstractContextManager:
        method = getattr(JobRun, name)

        def call_with_timer(*arguments: object) -> object:
            start_time = time.thread_time()
            result = method(*arguments)
            cpu_seconds[name] += time.thread_time() - start_time
            return result

        return patch.object(JobRun, name, call_with_timer)

    options, cpu_seconds = (
        {"model": "drdan-lite", "scale": SCALE, "device": "cpu", "overwrite": True, "cog": cog},
        Counter(),
    )
    with rasterio.open(source) as dataset, patch.object(DevicePipeline, "__call__", compute_and_record):
        first_tiles = rasterio.windows.bounds(Window(0, 0, 256 * RECORDED_TILE_COUNT, 256), dataset.transform)
        pixels = dataset.width * dataset.height
        srcli.upscale(source, output, bounds=first_tiles, **options)
    Path(output).unlink()
    replaying = patch.object(DevicePipeline, "__call__", replay_result)
    with replaying, patch_with_timer("read_tile"), patch_with_timer("write_tile"), patch_with_timer("commit"):
        wall_time, cpu_time = time.perf_counter(), time.process_time()
        srcli.upscale(source, output, **options)
        wall_time, cpu_time = time.perf_counter() - wall_time, time.process_time() - cpu_time
    seconds = wall_time, cpu_time, cpu_seconds["read_tile"], cpu_seconds["write_tile"] + cpu_seconds["commit"]
    rates = [format_quantity(pixels / duration, "px/s") for duration in seconds]
    return " | ".join([*rates, format_quantity(Path(output).stat().st_size, "B")])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=Path, default=SAMPLE, help="real images to build scenes from")
    with tempfile.TemporaryDirectory() as directory:
        mosaics = MosaicBuilder(parser.parse_args().images, Path(directory))
        print("| Benchmark | Result |\n| --- | --- |")
        for bands, name in ((3, "8-bit RGB"), (1, "one 16-bit band"), (4, "four 16-bit bands")):
            source = mosaics.write_scene(f"{bands}.tif", 1024, 1024, bands)
            print(f"| Host time, {name} | {measure_host_time(source)} |")
        # "Per core" and the limits are in CPU time. The reader and the writer are one thread each on any machine.
        print("\n| Benchmark | Throughput | Per core | Reader limit | Writer limit | File |\n" + "| --- " * 6 + "|")
        size = 4096
        rgb, uint16 = (mosaics.write_scene(f"large-{bands}.tif", size, size, bands) for bands in (3, 4))
        masked = mosaics.write_scene("masked.tif", size, size, valid_fraction=0.9)
        cases = {
            "RGB to GeoTIFF": (rgb, "tif"),
            "The same, with a nodata border": (masked, "tif"),
            "Four 16-bit bands to GeoTIFF": (uint16, "tif"),
            "RGB to COG": (rgb, "cog.tif"),
            "Four 16-bit bands to COG": (uint16, "cog.tif"),
            "RGB to JPEG": (rgb, "jpg"),
            "RGB to PNG": (rgb, "png"),
        }
        for name, (source, suffix) in cases.items():
            result = measure_pipeline(source, f"{directory}/out.{suffix}", cog=suffix == "cog.tif")
            print(f"| {name} | {result} |", flush=True)


if __name__ == "__main__":
    main()
