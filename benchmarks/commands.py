"""Times every command and Python call on a small and a large input, to reveal disproportionate costs.

usage: python benchmarks/commands.py [--images DIRECTORY] [FILTER ...]

With filters, only the rows whose names contain one of them run.
"""

import argparse
import json
import os
import shlex
import shutil
import sys
import tempfile
import timeit
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import rasterio
import rioxarray
from affine import Affine
from rasterio.enums import Resampling
from scenes import SAMPLE, MosaicBuilder
from speed import BENCHMARK_DIRECTORY, measure_process
from xarray import DataArray

import srcli
from srcli.formatting import format_quantity

sys.path.append(str(BENCHMARK_DIRECTORY.parent / "tests"))
from products import write_sentinel

SIZES = 240, 1920
"""The size of each scene. A directory input has as many pixels, in images of size 240."""
LITE = "-m sensor-lite -s 2"
COMMANDS = {
    "upscale": f"upscale rgb.tif {LITE} -o out/o.tif",
    "upscale to PNG": f"upscale rgb.tif {LITE} -o out/o.png",
    "upscale, a directory": f"upscale hr {LITE} -o out",
    "upscale --scale 1.5": "upscale rgb.tif -m sensor-lite -s 1.5 -o out/o.tif",
    "upscale --scale 8": "upscale rgb.tif -m sensor-lite -s 8 -o out/o.tif",
    "upscale --cutline, half": f"upscale rgb.tif {LITE} --cutline half.geojson -o out/o.tif",
    "upscale --cog": f"upscale rgb.tif {LITE} --cog -o out/o.tif",
    "upscale --dtype float32": f"upscale rgb.tif {LITE} --dtype float32 -o out/o.tif",
    "upscale, 4 bands of uint16": f"upscale uint16.tif {LITE} -o out/o.tif",
    "upscale, a Sentinel-2 zip": "upscale sentinel.zip -o out/o.tif",
    "upscale, an ONNX model": "upscale rgb.tif -m lite.onnx -o out/o.tif",
    "upscale --render --crs --cog": f"upscale rgb.tif {LITE} --render --crs EPSG:3857 --cog -o out/o.tif",
    "upscale --like --unscale": "upscale lr.tif -m sensor-lite --like rgb.tif --unscale -o out/o.tif",
    "upscale --mosaic": f"upscale hr --mosaic {LITE} -o out/o.tif",
    "upscale --multi-date, 6 dates": "upscale dates --multi-date -s 2 -o out/o.tif",
    "check --reference": f"check lr.tif --reference rgb.tif {LITE}",
    "check": f"check rgb.tif {LITE}",
    "check, a Sentinel-2 zip": "check sentinel.zip",
    "prepare": "prepare rgb.tif -o out",
    "eval": f"eval --data hr {LITE}",
    "eval --report --save": f"eval --data hr {LITE} --report out/r.html --save out/saved",
    "eval --coarse": f"eval --data hr --coarse lr {LITE}",
    "eval --pred": "eval --data hr --pred results -s 2",
    "eval, a Sentinel-2 zip": "eval --data sentinel.zip -m guided",
    "train, 10 steps": "train --data hr --from drdan-lite -s 2 --steps 10 -o out/run",
    "train --coarse, 10 steps": "train --data hr --coarse lr --from drdan-lite -s 2 --steps 10 -o out/run",
    "train guided, 10 steps": "train --data sentinel.zip --from guided --steps 10 -o out/run",
    "export": f"export {LITE} -o out/o.onnx",
}
OPTIONS = {"model": "sensor-lite", "scale": 2}
CALLS = {
    "srcli.upscale": lambda _: srcli.upscale("rgb.tif", "call.tif", overwrite=True, **OPTIONS),
    "srcli.upscale_array": lambda scene: srcli.upscale_array(scene.values, **OPTIONS),
    "srcli.upscale_array, masked": lambda scene: srcli.upscale_array(np.ma.masked_less(scene.values, 30), **OPTIONS),
    "srcli.upscale_array, Dask": lambda scene: srcli.upscale_array(scene.chunk(), **OPTIONS).compute(),
    "srcli.upscale_array, xarray": lambda scene: srcli.upscale_array(scene, **OPTIONS),
}


def make_inputs(mosaics: MosaicBuilder, size: int) -> None:
    """Write every command's input to the current directory, from `mosaics`, with `size` pixels in each dimension."""
    mosaics.write_scene("uint16.tif", size, size, 4)
    with rasterio.open(mosaics.write_scene("rgb.tif", size, size)) as scene:
        (west, south, east, north), crs = scene.bounds, {"type": "name", "properties": {"name": str(scene.crs)}}
        values, profile = scene.read(), scene.profile
        lr = scene.read(out_shape=(3, size // 2, size // 2), resampling=Resampling.average)
    lr_grid = {"height": size // 2, "width": size // 2, "transform": profile["transform"] * Affine.scale(2)}
    with rasterio.open("lr.tif", "w", **profile | lr_grid) as dataset:
        dataset.write(lr)
    Path("dates").mkdir()
    for index in range(6):
        with rasterio.open(f"dates/{index}.tif", "w", **profile) as dataset:
            dataset.write(np.roll(values, index, 2))
    half = [[[west, south], [east, south], [west, north], [west, south]]]
    Path("half.geojson").write_text(json.dumps({"type": "Polygon", "coordinates": half, "crs": crs}))
    srcli.prepare("rgb.tif", "set", scale=2, chip=SIZES[0], val_share=0)
    Path("set/hr").rename("hr")
    Path("set/x2").rename("lr")
    shutil.copytree("hr", "results")
    shutil.make_archive("sentinel", "zip", ".", write_sentinel("S2.SAFE", size=size))
    srcli.export(model="sensor-lite", scale=2, output="lite.onnx")


def run_command(line: str) -> str:
    """Run the srcli command `line`, and return its time and peak memory."""
    shutil.rmtree("out", ignore_errors=True)
    Path("out").mkdir()
    run = measure_process(sys.executable, "-m", "srcli", *shlex.split(line))
    return f"{run.seconds:.1f} s, {format_quantity(run.memory, 'B')}"


def run_call(call: Callable[[DataArray], object]) -> str:
    """Return the time of `call`, after a first call has loaded the model."""
    scene = rioxarray.open_rasterio("rgb.tif").load()
    srcli.upscale_array(scene.values[:, :64, :64], **OPTIONS)
    return f"{timeit.timeit(partial(call, scene), number=1):.2f} s"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("filters", nargs="*", default=[""])
    parser.add_argument("--images", type=Path, default=SAMPLE, help="real images to build scenes from")
    arguments = parser.parse_args()
    rows = {name: partial(run_command, line) for name, line in COMMANDS.items()}
    rows |= {name: partial(run_call, call) for name, call in CALLS.items()}
    warnings.simplefilter("ignore", rasterio.errors.NotGeoreferencedWarning)
    images = arguments.images.resolve()
    with tempfile.TemporaryDirectory() as temporary:
        directories = [Path(temporary, str(size)) for size in SIZES]
        for size, directory in zip(SIZES, directories, strict=True):
            directory.mkdir()
            os.chdir(directory)
            make_inputs(MosaicBuilder(images, directory), size)
        print("| Benchmark |", " | ".join(f"{size} x {size}" for size in SIZES), "|\n| --- | --- | --- |")
        for name, run in rows.items():
            if any(pattern in name for pattern in arguments.filters):
                print(f"| {name} |", end="")
                for directory in directories:
                    os.chdir(directory)
                    print("", run(), "|", end="", flush=True)
                print()


if __name__ == "__main__":
    main()
