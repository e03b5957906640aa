"""Inputs that were upsampled or decimated before they reached srcli."""

import numpy as np
import pytest
from affine import Affine
from helpers import UTM, compute_psnr, make_imagery, read_masks, read_raster, repeat_pixels, write_raster
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy.ndimage import gaussian_filter, map_coordinates

from srcli import upscale_array
from srcli.raster.data import RasterData
from srcli.raster.factory import open_raster
from srcli.raster.grid import ROTATION
from srcli.raster.grouping import StackName
from srcli.raster.lattice import Edges, fit_lattice
from srcli.raster.readers.base import ArrayReader, ReadOptions
from srcli.raster.rotation import fit_rotation

LITE = {"model": "sensor-lite"}


def resize_bands(values, size, kernel=Image.Resampling.BICUBIC):
    bands = [Image.fromarray(band.astype("float32")).resize((size, size), kernel) for band in values]
    return np.rint(bands).astype(values.dtype)


def locate_native_pixels(size, ratio, angle, offset, scale=1):
    rows, columns = (np.mgrid[: size * scale, : size * scale] + 0.5) / scale / np.reshape(ratio, (-1, 1, 1))
    cosine, sine = np.cos(np.radians(angle)), np.sin(np.radians(angle))
    return np.array([cosine * rows + sine * columns, cosine * columns - sine * rows + abs(sine) * size]) + offset


def warp_scene(ratio, angle=0, offset=0, size=64, bands=1):
    """Return a nearest-neighbor warp of a downsampled scene, and the scene on twice the warp's grid."""
    scene = gaussian_filter(make_imagery(360, 360, bands, "uint16"), (0, 1, 1))
    indexes = np.floor(locate_native_pixels(size, ratio, angle, offset) + 1e-9).astype(int)
    positions = 4 * locate_native_pixels(size, ratio, angle, offset, 2) - 0.5
    expected = np.stack([map_coordinates(band.astype(float), positions, mode="nearest") for band in scene])
    return resize_bands(scene, 90)[:, *indexes], expected


def detect_upsampling(values):
    return [band.upsampling for band in ArrayReader(RasterData(values), ReadOptions()).metadata.bands]


@given(st.floats(1.15, 4), st.sampled_from([-8, -3, 3, 6]), st.floats(0, 1))
def test_the_lattice_is_recovered(ratio, angle, offset):
    expected = locate_native_pixels(96, ratio, angle, offset)
    values = np.random.default_rng(0).random((1, 140, 140))[:, *expected.astype(int)]
    lattice = fit_lattice(Edges.from_pixels(RasterData(values)))
    errors = lattice.locate(*(np.mgrid[:96, :96] + 0.5)) - expected
    assert np.abs(errors - errors.mean((1, 2), keepdims=True).round()).max() < 0.1


@pytest.mark.parametrize("ratio", [2, 3])
@pytest.mark.parametrize("bands", [1, 3])
def test_repeated_pixels_give_the_result_of_the_native_pixels(ratio, bands):
    native = make_imagery(30, 36, bands)
    actual = upscale_array(repeat_pixels(native, ratio), scale=4 / ratio if ratio == 2 else 1, **LITE)
    # Repeated extremes can be detected as clipping levels.
    expected = upscale_array(native, scale=4 if ratio == 2 else 3, **LITE)
    assert (actual == expected).mean() > 0.99


@pytest.mark.parametrize(("ratio", "angle", "offset"), [(4 / 3, 0, 0), (1.5, 0, 0), (1.37, 2, 0.3), (2, -2, 0.3)])
def test_warped_input_gains_over_bicubic(ratio, angle, offset):
    values, expected = warp_scene(ratio, angle, offset)
    actual, bicubic = (upscale_array(values, model=name) for name in ("sensor-lite", "bicubic"))
    assert compute_psnr(actual, expected) > compute_psnr(bicubic, expected) + 1


@given(st.floats(0.995, 1.005), st.floats(1.5, 8), st.sampled_from([-1, 1]), st.floats(0, 1))
def test_a_rotation_at_the_same_pixel_size_is_recovered(ratio, angle, sign, offset):
    expected = locate_native_pixels(160, ratio, sign * angle, offset + 24)
    lattice = fit_rotation(gaussian_filter(make_imagery(240, 240), (0, 0.7, 0.7))[:, *expected.astype(int)])
    errors = lattice.locate(*(np.mgrid[:160, :160] + 0.5)) - expected
    assert np.abs(errors - errors.mean((1, 2), keepdims=True).round()).mean() < 0.05


@pytest.mark.parametrize("order", [1, 3])
@pytest.mark.parametrize("angle", [0, 3, 11])
def test_an_interpolated_rotation_is_not_detected(angle, order):
    scene = gaussian_filter(make_imagery(240, 240, 1, "float32")[0], 0.7)
    positions = locate_native_pixels(160, 1, angle, 0.3)
    assert fit_rotation(map_coordinates(scene, positions, order=order)[None]) is None


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_extreme_values_show_no_rotation(dtype):
    values = make_imagery(64, 64, 1, dtype)
    values[:, :9], values[:, 40:] = np.finfo(dtype).min, np.finfo(dtype).max
    assert fit_rotation(values) is None


def test_a_reprojection_at_the_same_pixel_size_gains_over_bicubic(srcli):
    values, expected = warp_scene(1, 4, 0.3, size=80, bands=3)
    write_raster("in.tif", values)
    assert "by nearest neighbor displaced" in srcli("upscale in.tif -m sensor-lite -o out.tif").err
    assert "displaced" not in srcli("upscale in.tif -m sensor-lite --native-resolution 10 -o stored.tif").err
    assert compute_psnr(read_raster("out.tif"), expected) > compute_psnr(read_raster("stored.tif"), expected) + 2


@pytest.mark.parametrize(("size", "expected"), [(1, [ROTATION] * 2), (2, [None] * 2)])
def test_all_bands_of_a_stack_are_marked_as_rotated_or_none(size, expected):
    write_raster("a.tif", warp_scene(1, 4, 0.3, size=80)[0])
    other = make_imagery(80 // size, 80 // size, 1, "uint16")
    write_raster("b.tif", other, transform=UTM["transform"] * Affine.scale(size))
    with open_raster(StackName("stack", ["a.tif", "b.tif"])) as reader:
        assert [band.upsampling for band in reader.metadata.bands] == expected


def test_tiles_of_a_rotated_input_join_and_keep_the_mask(srcli):
    rows, columns = locate_native_pixels(300, 1.4, 2, 0.2)[:, :40].astype(int)
    values = make_imagery(300, 300, 1, "uint16")[:, rows, columns]
    values[:, np.tri(40, 300, -10, bool)] = 0
    write_raster("in.tif", values, nodata=0)
    assert "native pixels of 1.4 x 1.4" in srcli("upscale in.tif -m sensor-lite -o out.tif").err
    np.testing.assert_array_equal(read_masks("out.tif"), repeat_pixels(read_masks("in.tif"), 2))
    steps = np.abs(np.diff(read_raster("out.tif")[0].astype(float))).mean(0)
    assert steps[511] < 1.5 * steps[505:518].mean()


def test_full_resolution_detail_in_a_repeated_scene_is_kept():
    values = repeat_pixels(make_imagery(64, 64, 1, "uint16"), 2)
    values[:, 40:64, 40:64] = make_imagery(24, 24, 1, "uint16", start=150)
    assert detect_upsampling(values)[0].ratios == (2, 2)
    actual, bicubic = (upscale_array(values, model=name)[:, 96:112, 96:112] for name in ("sensor-lite", "bicubic"))
    np.testing.assert_array_equal(actual, bicubic)


@pytest.mark.parametrize("ratio", [2, 1.5])
def test_bands_repeated_within_a_low_resolution_file_are_sharpened(srcli, ratio):
    scene = make_imagery(144, 144, 2, "uint16")
    native = resize_bands(scene, round(72 / ratio))
    write_raster("in.tif", resize_bands(native, 72, Image.Resampling.NEAREST))
    write_raster("native.tif", native, transform=UTM["transform"] * Affine.scale(ratio))
    write_raster("pan.tif", scene[:1], transform=UTM["transform"] * Affine.scale(0.5))
    srcli("upscale in.tif --guide pan.tif -o out.tif")
    srcli("upscale native.tif --guide pan.tif -o expected.tif")
    np.testing.assert_array_equal(read_raster("out.tif"), read_raster("expected.tif"))


def test_a_rotated_band_beside_a_high_resolution_one_does_not_change_it():
    fine, (coarse, _) = make_imagery(64, 64, 1, "uint16"), warp_scene(2, 3)
    expected = np.concatenate([upscale_array(band, **LITE) for band in (coarse, fine)])
    np.testing.assert_array_equal(upscale_array(np.concatenate([coarse, fine]), **LITE), expected)


@pytest.mark.parametrize("kernel", [Image.Resampling.BILINEAR, Image.Resampling.BICUBIC])
@pytest.mark.parametrize("start", [0, 1])
def test_a_stated_native_resolution_undoes_interpolation(srcli, kernel, start):
    native = resize_bands(make_imagery(160, 160, 1, "uint16"), 40)
    write_raster("in.tif", resize_bands(native, 120, kernel)[:, start:, start:])
    srcli("upscale in.tif -m sensor-lite --native-resolution 30 -s 1 -o out.tif")
    expected = upscale_array(native, scale=3, **LITE)[:, start:, start:]
    assert np.abs(read_raster("out.tif").astype(int) - expected)[:, 16:-16, 16:-16].mean() < 0.01 * expected.std()


def test_a_native_resolution_equal_to_the_pixel_size_disables_detection(srcli):
    write_raster("in.tif", repeat_pixels(make_imagery(24, 24, 1), 2))
    assert "native" not in srcli("upscale in.tif -m sensor-lite --native-resolution 10 -o out.tif").err
    message = srcli("upscale in.tif --native-resolution 5", status=1).err
    assert "--native-resolution must be from 10 to 160" in message


@pytest.mark.parametrize("divisor", [1, 16])
@pytest.mark.parametrize("bands", [1, 3])
def test_ordinary_imagery_is_not_upsampled(divisor, bands):
    assert not any(detect_upsampling(make_imagery(200, 200, bands) // divisor))


def test_smooth_bands_of_a_decimated_stack_are_interpolated():
    sharp = make_imagery(192, 192, 1, "float32")
    values = np.concatenate([sharp, gaussian_filter(sharp, (0, 1.3, 1.3))])[:, 1::3, 1::3]
    actual, bicubic = (upscale_array(values, scale=3, model=name) for name in ("sensor-lite", "bicubic"))
    assert [np.array_equal(*pair) for pair in zip(actual, bicubic, strict=True)] == [False, True]
