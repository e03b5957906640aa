"""Tiles for the tests of batched guided sharpening and fusion."""

from helpers import ROOT, read_raster
from products import write_sentinel

from srcli.inference.config import InferenceConfig
from srcli.inference.plan import ScenePlan
from srcli.inference.sharpening import Sharpener
from srcli.inference.tiling import ScaleFactor
from srcli.models.loading import load_backend
from srcli.models.registry import find_model
from srcli.raster.data import RasterData
from srcli.raster.factory import open_raster
from srcli.raster.readers.base import ArrayReader, ReadOptions
from srcli.raster.windows import Window

CORNERS = (120, 120), (126, 132), (121, 120), (138, 126), (132, 150), (0, 120), (0, 126), (60, 60), (60, 66)
"""Tiles at equal and different phases of the 60 m grid, at the scene's edge, and with and without nodata."""


def read_guided_tiles(device):
    """Return tiles of a synthetic Sentinel-2 product, with a plan that sharpens them on `device`."""
    path = write_sentinel(f"{device.type}.SAFE", size=240)
    with open_raster(path, ReadOptions(bands=("B04", "B05", "B06", "B01"))) as reader:
        sharpener = Sharpener(reader.metadata, reader.read, load_backend(find_model("guided"), device))
        assert all(report["guided"] for report in sharpener.reports)
        arguments = reader.metadata, reader.read, ScaleFactor.from_scalar(1), [], device
        plan = ScenePlan(*arguments, sharpener=sharpener, read_native=reader.read_native)
        return [plan.read_tile(Window(top, left, top + 31, left + 29)) for top, left in CORNERS]


def read_product_tiles(device):
    """Return tiles of a real Sentinel-2 band, with the default model's plan on `device`."""
    reader = ArrayReader(RasterData(read_raster(ROOT / "docs/sample/sentinel2/B04.tif")), ReadOptions())
    metadata, config = reader.metadata, InferenceConfig.from_name("sensor", str(device))
    plan = config.build_plan(
        metadata, reader.read, ScaleFactor.from_scalar(2), metadata.crop_and_scale(metadata.window, 2)
    )
    assert plan.fusion
    return [plan.read_tile(Window(start, start, start + 40, start + 40)) for start in (190, 200, 220)]
