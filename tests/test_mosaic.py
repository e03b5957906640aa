"""Adjacent and overlapping rasters, read as one."""

import json
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest
import rasterio
from affine import Affine
from helpers import UTM, make_imagery, read_masks, read_raster, write_raster
from hypothesis import given, settings
from hypothesis import strategies as st
from products import write_item
from rasterio.merge import merge

from srcli.errors import SrcliError
from srcli.jobs.series import list_dates, open_dates
from srcli.raster.factory import open_raster
from srcli.raster.readers import mosaic
from srcli.raster.readers.base import ReadOptions
from srcli.raster.readers.mosaic import MosaicName
from srcli.raster.windows import Window


def write_tile(path, values, top=0, left=0, size=1, **options):
    transform = UTM["transform"] * Affine.translation(left, top) * Affine.scale(size)
    return str(write_raster(path, values, transform=transform, **options))


def open_mosaic(tiles, **options):
    return open_raster(MosaicName("tiles", tiles), ReadOptions(**options))


@settings(max_examples=8)
@given(st.lists(st.tuples(st.integers(-9, 9), st.integers(-9, 9)), min_size=1, max_size=7))
def test_mosaic_equals_the_merged_file(monkeypatch, positions):
    monkeypatch.setattr(mosaic, "MAX_OPEN_FILES", 1)
    tiles = []
    for index, position in enumerate(positions):
        values = make_imagery(8, 6, 2, "uint16", start=10 * index)
        values[:, index, :4] = 0
        tiles.append(write_tile(f"{index}.tif", values, *position, nodata=0))
    expected, transform = merge(tiles, method="last")
    with open_mosaic(tiles) as reader:
        assert (reader.metadata.transform, reader.metadata.nodata, reader.metadata.has_mask) == (transform, 0, False)
        for window in (reader.metadata.window, Window(1, 2, 7, 5)):
            pixels = reader.read(window)
            assert np.array_equal(pixels.data, expected[:, *window.slices])
            assert np.array_equal(pixels.full_mask, pixels.data != 0)


def test_tiles_are_upscaled_as_the_whole_raster_is(srcli):
    values = make_imagery(40, 48)
    write_raster("whole.tif", values)
    for top, left in ((0, 0), (0, 20), (18, 0), (18, 20)):
        write_tile(f"tiles/{top}_{left}.tif", values[:, top : top + 22, left : left + 28], top, left)
    srcli("upscale -m sensor-lite whole.tif")
    record = json.loads(srcli("upscale -m sensor-lite tiles --mosaic --json").out)
    assert (record["input"], record["output"]) == ("tiles", "tiles_x2.tif")
    assert np.array_equal(read_raster("tiles_x2.tif"), read_raster("whole_x2.tif"))
    Path("list.txt").write_text("tiles/0_0.tif\ntiles/18_20.tif")
    srcli("upscale -m bicubic --files-from list.txt --mosaic -o gaps.tif")
    assert read_masks("gaps.tif")[0, ::79, ::95].tolist() == [[255, 0], [0, 255]]
    assert (
        "input"
        in srcli("upscale -m bicubic tiles/0_0.tif tiles/0_20.tif --mosaic -o tiles/0_20.tif --overwrite", status=1).err
    )


@pytest.mark.parametrize("kind", ["alpha", "nodata option", "own nodata"])
def test_invalid_pixels_of_the_top_tile_are_transparent(kind):
    values = make_imagery(8, 8, 4)
    values[3] = 255
    top_values = values.copy()
    top_values[:, :4] = 0
    options = {"photometric": "RGB", "alpha": "YES"} if kind == "alpha" else {}
    tiles = [
        write_tile("a.tif", values, **options),
        write_tile("b.tif", top_values, nodata=0 if kind == "own nodata" else None, **options),
    ]
    with open_mosaic(tiles, nodata=0 if kind == "nodata option" else None) as reader:
        pixels = reader.read()
    assert np.array_equal(pixels.data, values)
    assert pixels.valid_mask is None


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"size": 2}, "pixels of 20 x -20"),
        ({"crs": "EPSG:32634"}, "EPSG:32634"),
        ({"values": make_imagery(8, 8, 1)}, "has 1 bands"),
        ({"edit": lambda dataset: setattr(dataset, "offsets", (1, 1, 1))}, "scale or offset"),
    ],
)
def test_incompatible_tile_is_refused(options, message):
    tiles = [write_tile("a.tif", make_imagery(8, 8)), write_tile("b.tif", **{"values": make_imagery(8, 8)} | options)]
    with pytest.raises(SrcliError, match=rf"b\.tif.*{message}"):
        open_mosaic(tiles)


def test_an_earlier_output_among_the_tiles_is_named(srcli):
    write_tile("tiles/a.tif", make_imagery(16, 16))
    srcli("upscale tiles --mosaic -m bicubic -o tiles/first.tif")
    assert "is an earlier output" in srcli("upscale tiles --mosaic -m bicubic -o second.tif", status=1).err


def test_misaligned_tile_is_reported():
    with open_mosaic([write_tile(f"{n}.tif", make_imagery(8, 8), left=8.3 * n) for n in range(2)]) as reader:
        assert reader.metadata.width == 16
        assert "0.30 pixels" in reader.list_warnings()[0]


def test_products_keep_their_bands_and_native_grids():
    items = [str(write_item(directory)) for directory in "ab"]
    for path in Path("b").glob("*.tif"):
        with rasterio.open(path, "r+") as dataset:
            dataset.transform = Affine.translation(600, 0) * dataset.transform
    with open_mosaic(items, bands=("swir16", "SCL")) as reader, open_raster(items[0], reader.options) as single:
        assert (reader.metadata.bands, reader.metadata.nodata) == (single.metadata.bands, 0)
        assert np.array_equal(reader.read().data, np.tile(single.read().data, 2))


def test_band_files_are_grouped_by_scene_and_tiles_by_date():
    for day in ("20230601", "20230611"):
        for left, tile in enumerate(("T33UUB", "T33UVB")):
            for band in ("B03", "B04"):
                write_tile(f"all/{tile}_{day}T1020_{band}.tif", make_imagery(8, 8, 1, "uint16"), left=8 * left)
    assert len(list_dates(["all"], is_stacked=True)) == 4
    with ExitStack() as resources:
        dates = open_dates(list_dates(["all"], is_stacked=True, is_mosaic=True), ReadOptions(("red",)), resources)
        assert [reader.read().data.shape for reader in dates.values()] == [(1, 8, 16)] * 2
