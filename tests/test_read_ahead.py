"""The read-ahead buffer of the GDAL reader."""

from pathlib import Path

import numpy as np
import pytest
import tifffile
from helpers import make_imagery, make_metadata, read_raster, write_raster
from hypothesis import given
from hypothesis import strategies as st

from srcli.errors import SrcliError
from srcli.raster.data import RasterData
from srcli.raster.factory import open_raster
from srcli.raster.readers import cache
from srcli.raster.readers.gdal import GdalReader
from srcli.raster.windows import Window


def record_decoded_windows(monkeypatch, values, window_size):
    """Read a.tif in row-major order, compare each window with `values`, and return the windows decoded."""
    decode, decoded = GdalReader._decode, []
    monkeypatch.setattr(GdalReader, "_decode", lambda *args, bands: decoded.append(args[1]) or decode(*args, bands))
    with open_raster("a.tif") as reader:
        windows = [
            cell.pad(9).intersection(reader.metadata.window) for cell in reader.metadata.window.subdivide(window_size)
        ]
        decoded.clear()
        for window in windows:
            pixels, expected = reader.read(window), values[:, *window.slices]
            assert np.array_equal(pixels.data, expected)
            assert pixels.valid_mask is None if expected.all() else np.array_equal(pixels.valid_mask, expected > 0)
    return decoded


def test_read_ahead_decodes_in_chunks_and_gives_the_same_pixels(monkeypatch):
    values = make_imagery(600, 2000)
    values[:, 100:150, 900:1000] = 0
    write_raster("a.tif", values, nodata=0, tiled=True, compress="deflate")
    assert len(record_decoded_windows(monkeypatch, values, 256)) == 2 * 3


@pytest.mark.parametrize(("nodata", "dtype"), [(0, "uint8"), (None, "uint16"), (0, "float32")])
@pytest.mark.parametrize("max_bytes", [1, cache.MAX_READ_AHEAD_BYTES])
def test_read_ahead_decodes_each_column_once_and_gives_the_same_pixels(monkeypatch, nodata, dtype, max_bytes):
    values = make_imagery(300, 1500, 3, dtype).clip(1)
    values[:, 100:150, 700:1000] = 0
    write_raster("a.tif", values, nodata=nodata, tiled=True, compress="deflate")
    monkeypatch.setattr(cache, "MAX_READ_AHEAD_BYTES", max_bytes)
    decoded = record_decoded_windows(monkeypatch, values, 100)
    ahead = [window for window in decoded if window.left]
    assert sum(window.width for window in ahead) < 3 * 1500
    assert all(window.right % 256 == 0 or window.right == 1500 for window in ahead)


@given(st.lists(st.tuples(st.integers(-12, 12), st.integers(-30, 50), st.integers(1, 60)), max_size=12))
def test_read_ahead_gives_any_window_after_any_others(moves):
    whole, top, left = RasterData(np.arange(60 * 400).reshape(1, 60, 400)), 20, 0
    reader = cache.ReadAheadBuffer(whole.crop, make_metadata(whole.data), 32)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cache, "MAX_READ_AHEAD_WINDOWS", 1)
        for step_y, step_x, width in moves:
            top, left = min(max(0, top + step_y // 3), 39), min(max(0, left + step_x), 399)
            window = Window(top, left, top + 20, left + width).intersection(whole.window)
            assert np.array_equal(reader.read(window).data, whole.crop(window).data)


def test_corrupt_block_fails_only_the_window_that_contains_it():
    write_raster("a.tif", make_imagery(600, 2000), tiled=True, compress="deflate")
    values = read_raster("a.tif")
    with tifffile.TiffFile("a.tif") as tiff, Path("a.tif").open("rb+") as file:
        file.seek(tiff.pages[0].dataoffsets[5])
        file.write(bytes(99))
    with open_raster("a.tif") as reader:
        for window in Window(0, 0, 256, 1280).subdivide(256):
            assert np.array_equal(reader._read_raw(window, [0, 1, 2]).data, values[:, *window.slices])
        with pytest.raises(SrcliError, match="damaged"):
            reader.read(Window(0, 1280, 256, 1536))
