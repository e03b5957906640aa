"""The default model passes the optical bands of a satellite product to the multi-date network."""

from functools import cache

import numpy as np
import pytest
from helpers import ROOT, make_imagery, read_raster, repeat_pixels, write_raster
from scipy.ndimage import gaussian_filter

from srcli import upscale_array
from srcli.inference.orthorectified import find_orthorectified_bands
from srcli.raster.data import RasterData
from srcli.raster.readers.base import ArrayReader, ReadOptions


@cache
def read_product():
    paths = (ROOT / "docs" / "sample" / "sentinel2" / f"{name}.tif" for name in ("B04", "B03", "B02", "B08"))
    return np.concatenate([read_raster(path)[:, :96, :96] for path in paths])


def find_bands(values):
    reader = ArrayReader(RasterData(values), ReadOptions())
    return find_orthorectified_bands(reader.metadata, reader.read)


def test_a_product_gets_the_multi_date_network_whatever_bands_are_written(srcli):
    write_raster("in.tif", read_product())
    assert "with multi-date" in srcli("upscale in.tif -o all.tif").err
    srcli("upscale in.tif --bands 4,2 -o some.tif")
    np.testing.assert_array_equal(read_raster("all.tif"), upscale_array(read_product(), model="multi-date"))
    np.testing.assert_array_equal(read_raster("some.tif"), read_raster("all.tif")[[3, 1]])


def test_other_bands_of_a_product_keep_the_single_image_network():
    smooth = gaussian_filter(read_product()[3:], (0, 1.5, 1.5))
    assert find_bands(np.concatenate([smooth, read_product()])) == [1, 2, 3, 4]


def test_a_rotated_band_does_not_change_the_bands_of_a_product():
    rows, columns = np.mgrid[:96, :96]
    warped = read_product()[
        3:, (rows + 0.1 * columns + 0.3).astype(int) // 2, (columns - 0.1 * rows + 10).astype(int) // 2
    ]
    values = np.concatenate([read_product()[:3], warped])
    np.testing.assert_array_equal(upscale_array(values)[:3], upscale_array(read_product()[:3]))


@pytest.mark.parametrize(
    "make_values",
    [
        lambda: make_imagery(96, 96, 3, "uint16"),
        lambda: (read_product()[:3] // 32).astype("uint8"),
        lambda: read_product()[:1].astype("float32"),
        lambda: repeat_pixels(read_product(), 2),
        lambda: np.zeros((3, 64, 64), "uint16"),
    ],
    ids=["no grid", "8 bits", "one floating-point band", "repeated pixels", "constant"],
)
def test_other_imagery_keeps_the_single_image_network(make_values):
    assert find_bands(make_values()) == []


def test_a_product_accepts_int8():
    actual, expected = (upscale_array(read_product()[:3], precision=name) for name in ("int8", "fp32"))
    assert np.abs(actual - expected.astype(float)).mean() < 0.01 * expected.std()
