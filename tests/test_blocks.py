"""The parallel GeoTIFF block writer, checked with GDAL and tifffile."""

import threading
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
import rasterio
import tifffile
from helpers import make_imagery, make_metadata

from srcli import concurrency
from srcli.raster.data import RasterData
from srcli.raster.metadata import Band, RasterMetadata
from srcli.raster.paths import GEOTIFF
from srcli.raster.windows import Window
from srcli.raster.writers.geotiff import GeoTiffWriter
from srcli.raster.writers.output import write_image

TYPES = ["uint8", "int8", "uint16", "int16", "uint32", "int32", "int64", "float32", "float64"]


def make_noise(bands, height, width, dtype):
    """Any bits at all, which do not compress."""
    data = np.random.default_rng(0).bytes(bands * height * width * np.dtype(dtype).itemsize)
    return np.frombuffer(data, dtype).reshape(bands, height, width)


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize(("bands", "height", "width"), [(1, 1, 1), (3, 300, 520), (17, 20, 257)])
def test_gdal_reads_what_was_written(dtype, bands, height, width):
    invalid = make_noise(1, height, width, "uint8")[0] < 99
    pixels = RasterData(make_noise(bands, height, width, dtype)).invalidate(invalid)
    metadata = RasterMetadata(height, width, np.dtype(dtype), (Band(),) * bands, has_mask=True)
    writer = GeoTiffWriter(Path("a.tif"), metadata)
    with closing(writer.file):
        writer.write_raster(pixels.crop)
        writer.finish()
    with rasterio.open("a.tif") as dataset:
        assert dataset.read().tobytes() == pixels.data.tobytes()
        assert np.array_equal(dataset.read_masks(1) == 0, invalid)
    window = Window(height // 3, width // 3, height, width)
    assert writer.store.read(window).data.tobytes() == pixels.crop(window).data.tobytes()
    assert np.array_equal(writer.store.read(window).full_mask, pixels.crop(window).full_mask)


def test_tifffile_agrees():
    values = make_imagery(300, 270, 2, "uint16")
    write_image(Path("a.tif"), GEOTIFF, RasterData(values), make_metadata(values))
    assert np.array_equal(tifffile.imread("a.tif"), values.transpose(1, 2, 0))


def test_a_bigtiff_takes_blocks_past_4_gib():
    metadata = RasterMetadata(50_000, 50_000, np.dtype("uint8"), (Band(),), has_mask=True)
    writer, last = GeoTiffWriter(Path("a.tif"), metadata), Window(49_920, 49_920, 50_000, 50_000)
    with Path("a.tif").open("wb") as file:
        file.truncate(5 << 30)
    values = make_imagery(80, 80, 1)
    with closing(writer.file):
        writer.store.append_blocks(writer.file, last, writer.store.codec.encode(RasterData(values)))
        writer.finish()
    with rasterio.open("a.tif") as dataset:
        assert np.array_equal(dataset.read(window=last.ranges), values)
        assert dataset.read_masks(window=last.ranges).all()
    Path("a.tif").unlink()


def test_tiles_are_packed_side_by_side_and_come_back_in_order(monkeypatch):
    monkeypatch.setattr(concurrency, "count_usable_cores", lambda: 4)
    together = threading.Barrier(4, timeout=20)
    results = concurrency.map_on_all_cores(lambda item: (together.wait(), item)[1], range(12), lambda _: 1)
    assert list(results) == list(range(12))
