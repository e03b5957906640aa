import subprocess
import sys
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
import rasterio
import torch
from affine import Affine
from PIL import Image
from rasterio.rpc import RPC

from srcli.inference.executor import upscale_image
from srcli.inference.predictor import Predictor
from srcli.models.card import ModelCard
from srcli.models.loading import build_network, save_network
from srcli.models.registry import find_model
from srcli.raster.data import RasterData
from srcli.raster.metadata import Band, RasterMetadata

ROOT = Path(__file__).parents[1]
SHARED = ROOT.parent / "shared"
SAMPLE = ROOT / "docs" / "sample" / "scene.tif"
COMMAND = [sys.executable, "-m", "srcli"]
UTM = {"crs": "EPSG:32633", "transform": Affine(10, 0, 500_000, 0, -10, 4_000_000)}


def make_imagery(height, width, bands=3, dtype="uint8", start=0):
    """Return real pixels, mirror-padded to any size, clipped to 1..254 and rescaled for `dtype`."""
    with rasterio.open(SAMPLE) as dataset:
        values = dataset.read().clip(1, 254)[np.arange(bands) % 3, start:, start:]
    values = np.pad(values, ((0, 0), (0, height), (0, width)), mode="symmetric")[:, :height, :width]
    gain, offset = {"uint8": (1, 0), "int8": (1, -127), "int16": (37, -3000)}.get(dtype, (37, 500))
    return (values.astype(float) * gain + offset).astype(dtype)


def write_raster(path, values, edit=None, **options):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    count, height, width = values.shape
    shape = {"driver": "GTiff", "count": count, "height": height, "width": width, "dtype": values.dtype}
    if count == 4:
        shape["photometric"] = "MINISBLACK"
    with rasterio.open(path, "w", **shape | UTM | options) as dataset:
        if edit:
            edit(dataset)
        dataset.write(values)
    return Path(path)


def write_image(path, values=None, **options):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    values = make_imagery(24, 32) if values is None else values
    Image.fromarray(values.transpose(1, 2, 0).squeeze()).save(path, **options)
    return Path(path)


def write_images(directory, count=6, size=96):
    for index in range(count):
        write_image(f"{directory}/{index}.png", make_imagery(size, size, start=index * 300 // count))


def read_raster(path):
    with rasterio.open(path) as dataset:
        return dataset.read()


def read_masks(path):
    with rasterio.open(path) as dataset:
        return dataset.read_masks()


def repeat_pixels(values, scale):
    return values.repeat(scale, -1).repeat(scale, -2)


@cache
def load_predictor(name, scale):
    return Predictor.load(find_model(name, scale), "cpu", "fp32")


def make_metadata(values):
    return RasterMetadata(*values.shape[1:], values.dtype, (Band(),) * len(values))


def upscale_values(values, name="drdan-lite", scale=2):
    return upscale_image(load_predictor(name, scale), RasterData(values), make_metadata(values)).data


def to_batch(values):
    return torch.from_numpy(values)[None] / 255


def compute_psnr(result, reference, peak=255):
    return 10 * np.log10(peak**2 / np.mean((result.astype(float) - reference) ** 2))


def list_names(directory="."):
    return sorted(path.relative_to(directory).as_posix() for path in Path(directory).rglob("*") if path.is_file())


@dataclass
class Server:
    url: str
    log: Path

    @property
    def bytes_sent(self):
        return sum(map(int, self.log.read_text().split()))


@contextmanager
def serve_directory(directory):
    """Serve `directory` from another process, because GDAL holds the GIL while it waits for some responses."""
    log = directory.with_name("sent.log")
    log.write_text("")
    with subprocess.Popen(
        [sys.executable, ROOT / "tests" / "loopback.py", directory, log], stdout=subprocess.PIPE
    ) as process:
        try:
            yield Server(f"http://127.0.0.1:{int(process.stdout.readline())}", log)
        finally:
            process.kill()


def make_rpcs(scale=1, top=0, left=0, skew=0):
    """A linear model of a 16-pixel scene, resampled by `scale` and cropped at `top` and `left`."""
    constant, center, half_size = [1] + [0] * 19, 8 * scale - 0.5, 8 * scale
    line_terms, sample_terms = [0, skew, -1] + [0] * 17, [0, 1] + [0] * 18
    line = constant, line_terms, center - top, half_size
    return RPC(0, 500, 48, 0.001, *line, 15, 0.001, constant, sample_terms, center - left, half_size)


def save_small_fusion_model(scale):
    """Write an untrained multi-date model, and return its file name."""
    torch.manual_seed(0)
    settings = {"blocks": 1, "width": 8, "units": 1, "date_width": 4}
    card = ModelCard("small", "multidate", scale, halo=8, settings=settings)
    save_network(build_network("multidate", scale, settings), card, Path("small.safetensors"))
    return "small.safetensors"
