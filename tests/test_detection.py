"""Detection of undeclared fill, categorical bands, value ranges and mislabeled alpha."""

import json
from pathlib import Path

import numpy as np
import pytest
import rasterio
from helpers import make_imagery, read_masks, read_raster, repeat_pixels, write_image, write_raster
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy.ndimage import binary_dilation, gaussian_filter, rotate, zoom

from srcli import upscale_array
from srcli.raster.data import RasterData
from srcli.raster.factory import open_raster
from srcli.raster.readers.base import ArrayReader, ReadOptions
from srcli.raster.windows import Window

LITE = "upscale in.tif -m drdan-lite -o out.tif --overwrite"
ROWS, COLUMNS = np.mgrid[:120, :120]
HOLE = (ROWS + COLUMNS < 50) | ((ROWS - 80) ** 2 + (COLUMNS - 80) ** 2 < 36)


def open_array(values, **options):
    return ArrayReader(RasterData(values), ReadOptions(**options))


def make_smooth_field(seed=0, size=120, blur=4):
    field = gaussian_filter(np.random.default_rng(seed).normal(size=(size, size)), blur)
    return field / field.std()


def make_class_map(codes, blur=3):
    return np.array(codes)[np.argmax([make_smooth_field(seed, blur=blur) for seed in range(len(codes))], 0)][None]


def detect_categorical(source):
    with source if isinstance(source, ArrayReader) else open_raster(source) as reader:
        return [band.is_categorical for band in reader.metadata.bands]


@pytest.mark.parametrize(
    ("dtype", "fill"),
    [("float32", -9999), ("float32", 1e20), ("float64", -88.5), ("int16", -32768), ("int16", 32767), ("uint16", 65535),
     ("int32", -99999), ("uint32", 2**32 - 1), ("uint8", 255)],
)  # fmt: skip
def test_undeclared_fill_equals_declared_nodata(srcli, dtype, fill):
    values = np.where(HOLE, fill, make_imagery(120, 120, 1) * 0.7 + 20).astype(dtype)
    write_raster("in.tif", values, nodata=fill)
    srcli(LITE)
    declared = read_raster("out.tif")
    write_raster("in.tif", values)
    srcli(LITE)
    np.testing.assert_array_equal(read_raster("out.tif"), declared)
    np.testing.assert_array_equal(declared[0] == values[0, 0, 0], repeat_pixels(HOLE, 2))


def test_fill_outside_the_sample_is_masked():
    values = make_imagery(1500, 1500, 1).astype("int16") + 100
    values[0, 3, 700] = -32768
    assert np.argwhere(~open_array(values).read().valid_mask).tolist() == [[0, 3, 700]]


@pytest.mark.parametrize("size", [120, 4500])
def test_two_fill_values_with_little_valid_data(size):
    values = np.full((1, size, size), -9999, "int16")
    values[:, -5:], values[:, :20, :20] = -32768, make_imagery(20, 20, 1)
    np.testing.assert_array_equal(open_array(values).read().valid_mask, values > 0)


def test_a_white_collar_is_fill():
    collar = np.add.outer(np.arange(900), np.arange(900)) < 200
    valid = open_array(np.where(collar, np.uint8(255), make_imagery(900, 900))).read().valid_mask
    np.testing.assert_array_equal(valid, [~collar] * 3)


@pytest.mark.parametrize(("dtype", "bands"), [("uint8", 3), ("uint8", 1), ("uint16", 1)])
@pytest.mark.parametrize(("size", "center"), [(120, 0), (120, 60), (1500, 20)])
def test_saturated_cloud_is_not_fill(dtype, bands, size, center):
    white, distance = np.iinfo(dtype).max, np.hypot(*np.mgrid[:size, :size] - center)
    values = (make_imagery(size, size, bands, dtype) // 4 + 1 + white * ((20 - distance) / 8).clip(0)).clip(0, white)
    pixels = open_array(values.astype(dtype)).read()
    assert pixels.full_mask[:, (distance > 7) & (distance < 30)].all()


def make_coast(size=120):
    return (30 * make_smooth_field(size=size, blur=6) + 10).clip(0).astype("float32")[None]


@pytest.mark.parametrize("fill", [0, -500])
@pytest.mark.parametrize("arguments", ["--cutline all.geojson", "other.tif --stack", "--dtype float64"])
def test_detected_fill_is_never_masked(srcli, fill, arguments):
    values = np.where(HOLE, fill, make_imagery(120, 120, 1).astype("float32"))
    has_mask = "dtype" in arguments
    write_raster("in.tif", values, (lambda dataset: dataset.write_mask(ROWS < 119)) if has_mask else None)
    write_raster("other.tif", make_imagery(120, 120, 1, "float32"), nodata=fill)
    ring = [[10, 30], [20, 30], [20, 40], [10, 40], [10, 30]]
    Path("all.geojson").write_text(json.dumps({"type": "Polygon", "coordinates": [ring]}))
    srcli(f"upscale in.tif {arguments} -m bicubic -o out.tif")
    np.testing.assert_array_equal(read_masks("out.tif")[0] > 0, repeat_pixels(120 - has_mask > ROWS, 2))
    if fill or not has_mask:
        np.testing.assert_array_equal(read_raster("out.tif")[0] == fill, repeat_pixels(HOLE, 2))


def test_a_sea_at_zero_is_blended_and_a_collar_beside_it_is_not():
    is_sea, is_collar = make_coast()[0] == 0, COLUMNS >= 100
    pixels = open_array(make_coast() * ~is_collar).read()
    is_shore, is_cliff = (
        is_sea & binary_dilation(~is_sea) & (COLUMNS < 90),
        ~binary_dilation(is_sea[:, 99], iterations=12),
    )
    assert pixels.full_mask[0, is_shore].all()
    assert is_cliff.any()
    assert not pixels.full_mask[0, is_cliff, 100].any()


def test_a_sea_at_zero_costs_no_gain():
    def compute_error(level):
        lr = (reference + level).reshape(1, 48, 2, 48, 2).mean((2, 4))
        return np.square(upscale_array(lr, model="sensor-lite") - level - reference).mean()

    reference = make_coast(96)
    assert compute_error(0) < 1.05 * compute_error(100)


def test_scan_line_gaps_that_differ_by_band_are_fill():
    is_gap = np.stack([(ROWS + 0.2 * COLUMNS + band) % 32 < 6 for band in range(3)])
    np.testing.assert_array_equal(open_array(make_imagery(120, 120) * ~is_gap).read().valid_mask, ~is_gap)


def test_a_color_clipped_in_shadows_is_not_fill():
    values = (make_imagery(120, 120) - np.array([60, 65, 70])[:, None, None]).clip(0).astype("uint8")
    assert (values == 0).all(0).any()
    assert open_array(values).read().full_mask[:, values.any(0)].all()


@given(st.integers(0, 100), st.integers(0, 100), st.integers(1, 20))
def test_fill_mask_is_independent_of_the_window(top, left, size):
    reader = open_array(np.where(make_smooth_field(blur=1) > 1, 0, make_coast()))
    window = Window(top, left, top + size, left + size)
    np.testing.assert_array_equal(reader.read(window).full_mask, reader.read().crop(window).full_mask)


@pytest.mark.parametrize(
    "labels",
    [make_class_map([0, 255]), make_class_map([1, 2, 3, 4, 5]), make_class_map([11, 21, 41, 42, 90], blur=1),
     make_class_map([10, 20, 30]),
     make_class_map(range(60), blur=2), (ROWS == COLUMNS)[None], (COLUMNS // 30 * 10)[None]],
)  # fmt: skip
@pytest.mark.parametrize("dtype", ["uint8", "float32"])
def test_categorical_bands_are_detected(labels, dtype):
    assert detect_categorical(open_array(labels.astype(dtype))) == [True]
    assert detect_categorical(open_array(labels.astype(dtype), labels=False)) == [False]


@pytest.mark.parametrize(
    "continuous",
    [make_imagery(120, 120, 1) // 16, make_imagery(120, 120, 1) // 40, np.rint(2 * make_smooth_field() + 9)[None],
     repeat_pixels(make_imagery(30, 30, 1), 4),
     np.random.default_rng(0).integers(1, 5, (1, 120, 120)), (20 * make_smooth_field()).clip(0)[None]],
)  # fmt: skip
def test_quantized_continuous_bands_are_not_categorical(continuous):
    assert detect_categorical(open_array(continuous.astype("uint8"))) == [False]
    assert detect_categorical(open_array(continuous.astype("uint8"), labels=True)) == [True]


@pytest.mark.parametrize(("relief", "step"), [(2, 1), (7, 1), (6, 10)])
def test_integer_elevation_with_little_relief_is_not_categorical(relief, step):
    surface = make_smooth_field(size=400, blur=40)[None]
    elevation = step * np.rint((surface - surface.min()) / np.ptp(surface) * relief + 3)
    assert detect_categorical(open_array(elevation.astype("int16"))) == [False]


@pytest.mark.parametrize(("ratio", "angle"), [(1.5, 0), (2.5, 3), (8, 0)])
def test_resampled_radar_is_not_categorical(ratio, angle):
    speckle = np.random.default_rng(0).rayleigh(40, (60, 60)).clip(1, 255).astype("uint8")
    resampled = rotate(zoom(speckle, ratio, order=0), angle, reshape=False, order=0, mode="reflect")
    assert detect_categorical(open_array(resampled[None])) == [False]


def test_categorical_bands_mixed_with_continuous_and_constant_bands(srcli):
    values = np.vstack([make_imagery(120, 120, 1, "uint16"), make_class_map([3, 7, 20, 21])]).astype("uint16")
    write_raster("in.tif", values)
    srcli(LITE)
    assert [np.array_equal(*pair) for pair in zip(read_raster("out.tif"), repeat_pixels(values, 2), strict=True)] == [
        False,
        True,
    ]
    masks = np.stack([HOLE, make_smooth_field() > 1, HOLE & False]).astype("uint16")
    assert detect_categorical(open_array(masks)) == [True] * 3


@pytest.mark.parametrize("mode", ["P", "RGB", "L"])
def test_label_image_keeps_its_values_and_palette(srcli, mode):
    image = Image.fromarray(make_class_map([0, 1, 2, 3])[0].astype("uint8"))
    image.putpalette([0, 0, 0, 128, 0, 0, 0, 128, 0, 0, 0, 128])
    image.convert(mode).save("a.png")
    srcli("upscale a.png -m drdan-lite")
    source, result = Image.open("a.png"), Image.open("a_x2.png")
    assert (result.mode, result.getpalette()) == (mode, source.getpalette())
    np.testing.assert_array_equal(result, np.array(source).repeat(2, 0).repeat(2, 1))


@pytest.mark.parametrize("color_count", [8, 16, 256])
def test_paletted_image_is_not_categorical(color_count):
    Image.open(write_image("rgb.png", make_imagery(120, 120))).quantize(color_count).save("a.png")
    assert detect_categorical("a.png") == [False] * 3
    for options in (ReadOptions(labels=True), ReadOptions(class_bands=("1",))):
        with open_raster("a.png", options) as reader:
            np.testing.assert_array_equal(reader.read().data[0], Image.open("a.png"))


def test_gray_ramp_color_table_is_not_categorical():
    grays = {level: (level, level, level, 255) for level in range(256)}
    assert detect_categorical(
        write_raster("in.tif", make_imagery(64, 64, 1), lambda d: d.write_colormap(1, grays))
    ) == [False]


@pytest.mark.parametrize(
    ("values", "value_range"),
    [(make_smooth_field().clip(-1, 1).astype("float32"), (-1, 1)), (np.tanh(make_smooth_field()), (-1, 1)),
     (np.tanh(make_smooth_field()) ** 2, (0, 1)),
     ((80 * make_smooth_field() + 50).clip(0, 100).astype("uint8"), (0, 100)),
     ((900 * make_smooth_field() + 3000).clip(0, 4095).astype("uint16"), (-np.inf, 4095)),
     (COLUMNS // 4 + 500.0, (-np.inf, np.inf)), (100 * make_smooth_field() + 500, (-np.inf, np.inf))],
)  # fmt: skip
def test_value_range_is_detected(values, value_range):
    assert open_array(values[None]).metadata.bands[0].value_range == pytest.approx(value_range)


def test_per_band_nodata_preserves_valid_pixels(srcli):
    first, second = make_imagery(120, 120, 1, "uint16") * ~HOLE.T[::-1], make_imagery(120, 120, 1, "uint16") * ~HOLE
    write_raster("1.tif", first), write_raster("2.tif", second)
    bands = "".join(
        f'<VRTRasterBand dataType="UInt16" band="{n}"><NoDataValue>{nodata}</NoDataValue>'
        f"<SimpleSource><SourceFilename>{n}.tif</SourceFilename></SimpleSource></VRTRasterBand>"
        for n, nodata in ((1, 0), (2, 65535))
    )
    Path("in.vrt").write_text(f'<VRTDataset rasterXSize="120" rasterYSize="120">{bands}</VRTDataset>')
    srcli("upscale in.vrt -m drdan-lite -o out.tif")
    np.testing.assert_array_equal(read_masks("out.tif"), repeat_pixels(read_masks("in.vrt"), 2))
    assert not read_raster("out.tif")[1, :20, :20].any()


def test_near_infrared_tagged_as_alpha_masks_nothing(srcli):
    values = make_imagery(120, 120, 4)
    values[3, :70] = 0
    write_raster("in.tif", values[:3])
    srcli(LITE)
    color = read_raster("out.tif")
    write_raster("in.tif", values, photometric="RGB", alpha="YES")
    srcli(LITE)
    np.testing.assert_array_equal(read_raster("out.tif")[:3], color)
    assert rasterio.open("out.tif").colorinterp == rasterio.open("in.tif").colorinterp


def test_only_categorical_real_rasters_are_detected(shared):
    found = set()
    for path in (shared / "data" / "rasters").iterdir():
        if path.suffix in (".tif", ".png", ".jp2") and "complex" not in path.name and any(detect_categorical(path)):
            found.add(path.name)
    assert found - {"map-rgba-world-file.png"} == {"landcover-paletted.tif"}
    assert detect_categorical(open_array(read_raster(shared / "data" / "rasters" / "landcover-paletted.tif"))) == [True]
