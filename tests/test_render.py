"""`render` and `unscale`"""

import json

import numpy as np
import pytest
import rasterio
from affine import Affine
from helpers import make_imagery, read_masks, read_raster, repeat_pixels, write_raster
from PIL import Image
from products import write_sentinel
from scipy import ndimage

from srcli.raster.display_bands import select_display_bands
from srcli.raster.metadata import RGB, Band, RasterMetadata

COMMAND = "upscale in.tif -m bicubic"


def write_reflectance(values, scale=1e-4, offset=-0.1, **options):
    def set_scaling(dataset):
        dataset.scales, dataset.offsets = [scale] * len(values), [offset] * len(values)

    write_raster("in.tif", values.astype("uint16"), set_scaling, nodata=0, **options)


def measure_range(srcli):
    return json.loads(srcli(f"{COMMAND} -s 1 --render --json --overwrite").out)["render_range"]


def test_a_product_is_rendered_in_true_color(srcli):
    write_sentinel("product")
    assert "--render" in srcli("upscale product -o a.jpg", status=1).err
    assert "B04, B03, B02" in srcli("upscale product -m bicubic --render -o a.jpg").err
    assert 40 < np.mean(Image.open("a.jpg")) < 200


def test_render_range_is_linear_in_physical_values_and_nodata_is_transparent(srcli):
    values = make_imagery(30, 30).astype(int) * 10 + 1000
    values[:, :10] = 0
    write_reflectance(values)
    srcli(f"{COMMAND} -s 1 --render-range 0.05 0.101 --bands 3,2,1 -o out.png")
    *colors, alpha = read_raster("out.png")
    np.testing.assert_array_equal(colors, ((values[::-1] - 1500) // 2).clip(0, 255))
    np.testing.assert_array_equal(alpha, 255 * (values[0] > 0))
    assert "-0.1 4.9" in srcli(f"{COMMAND} --render-range 0 50000", status=1).err


@pytest.mark.parametrize(("scale", "offset"), [(1e-4, -0.1), (1, 0)])
@pytest.mark.parametrize("covered_fraction", [0.1, 0.7])
def test_cloud_sea_and_nodata_do_not_affect_the_stretch(srcli, scale, offset, covered_fraction):
    land, generator = make_imagery(200, 200).astype(int) * 8 + 1000, np.random.default_rng(0)
    write_reflectance(land, scale, offset)
    expected = (measure_range(srcli)[1] - offset) / scale - 1000
    field = ndimage.gaussian_filter(generator.normal(size=(200, 200)), 12)
    depth = ((field - np.quantile(field, 1 - covered_fraction)) / field.std()).clip(0)
    cloudy = land + (9000 - land) * (4 * depth).clip(0, 1)
    sea = np.where(depth > 0, generator.normal(1200, 10, land.shape), land)
    for values in (cloudy, sea, land * (depth == 0)):
        write_reflectance(values, scale, offset)
        assert 0.8 * expected < (measure_range(srcli)[1] - offset) / scale - 1000 < 1.4 * expected


@pytest.mark.parametrize(
    ("bands", "expected"),
    [
        ([Band(description=name) for name in ("B1", "B2", "B3", "B4", "B11")], [3, 2, 1]),
        ([Band(color, name) for color, name in zip(RGB, ("Blue", "Green", "Red"), strict=True)], [2, 1, 0]),
        (
            [Band(tags={"IMAGERY": {"CENTRAL_WAVELENGTH_UM": str(nm / 1000)}}) for nm in range(400, 900, 10)],
            [25, 15, 8],
        ),
        ([Band(description=name) for name in ("B2", "B3", "B4", "B8")], [2, 1, 0]),
        ([Band(description=name) for name in ("B01", "B02", "B03", "B04")], [3, 2, 1]),
        ([Band(color, name) for color, name in zip(RGB, ("B02", "B03", "B04"), strict=True)], [2, 1, 0]),
        ([Band(tags={"": {"wavelength": str(nm)}}) for nm in (425, 480, 545, 605, 660, 830)], [4, 2, 1]),
        ([Band(description=name) for name in ("NIR", "Red", "Green", "Blue")], [1, 2, 3]),
        ([Band()] * 8, [4, 2, 1]),
        ([Band()] * 13, [3, 2, 1]),
        ([Band(is_categorical=True), Band(), Band()], [1]),
    ],
)
def test_the_default_bands_are_true_color(bands, expected):
    assert select_display_bands(RasterMetadata(1, 1, np.dtype("uint16"), tuple(bands))) == expected


def test_8bit_color_is_rendered_as_it_is(srcli):
    write_raster("in.tif", make_imagery(30, 30, 4))
    srcli(f"{COMMAND} -o plain.tif")
    srcli(f"{COMMAND} --render -o out.tif")
    np.testing.assert_array_equal(read_raster("out.tif"), read_raster("plain.tif")[:3])


def test_classes_are_rendered_in_their_colors(srcli):
    colors = {1: (200, 0, 0, 255), 2: (0, 0, 90, 255)}
    write_raster("in.tif", np.uint8([1 + np.tri(8, 8)]), lambda dataset: dataset.write_colormap(1, colors))
    srcli(f"{COMMAND} --render -o out.tif")
    assert {tuple(pixel) for pixel in read_raster("out.tif").reshape(3, -1).T} == {(200, 0, 0), (0, 0, 90)}


@pytest.mark.parametrize("value", [0, -5, 7, np.nan])
def test_a_constant_or_empty_scene_is_rendered(srcli, value):
    write_raster("in.tif", np.full((1, 8, 8), value, "float32"))
    srcli(f"{COMMAND} --render -o out.tif")
    assert read_masks("out.tif")[0].any() != np.isnan(value)


def test_unscale_writes_physical_values_and_preserves_classes(srcli):
    values = np.stack([make_imagery(30, 30, 1, "uint16")[0] + 1000, repeat_pixels(np.tri(3, 3) * 4 + 4, 10)])
    values[:, :10] = 0
    write_reflectance(values)
    srcli(f"{COMMAND} --class-band 2 -o stored.tif")
    srcli(f"{COMMAND} --class-band 2 --unscale -o out.tif")
    expected = np.where(read_masks("stored.tif"), read_raster("stored.tif"), np.nan)
    with rasterio.open("out.tif") as result:
        assert (result.dtypes[0], result.scales[0], result.offsets[0]) == ("float32", 1, 0)
        assert np.isnan(result.nodata)
        np.testing.assert_allclose(result.read(1), expected[0] * 1e-4 - 0.1, atol=0.51e-4)
        np.testing.assert_array_equal(result.read(2), expected[1])


def test_unscale_preserves_32bit_flags(srcli):
    write_raster("in.tif", np.uint32([np.tri(8, 8) + 2**31]))
    srcli(f"{COMMAND} --labels --unscale -o out.tif")
    assert set(np.unique(read_raster("out.tif"))) == {2**31, 2**31 + 1}


@pytest.mark.parametrize(
    ("options", "status"),
    [("--render --unscale", 2), ("--unscale --dtype int32", 2), ("--render-range 1 1", 2), ("--render --bands 1,2", 1)],
)
def test_conflicting_options_are_refused(srcli, options, status):
    write_raster("in.tif", make_imagery(8, 8))
    assert options.split()[0] in srcli(f"{COMMAND} {options}", status=status).err


@pytest.mark.parametrize(
    ("pixel_size", "dtype", "bands", "brightness"),
    [(0.3, "uint8", "1,2,3", 4), (0.3, "uint16", "1", 4), (0.3, "uint16", "1,2,3", 2.5), (10, "uint16", "1,2,3", 1.7)],
)
def test_roofs_are_not_taken_for_cloud(srcli, pixel_size, dtype, bands, brightness):
    values = np.random.default_rng(0).normal(30, 3, (3, 64, 64))
    values[:, :40] = 30 * brightness + values[:, :40] / 10
    write_raster("in.tif", values.astype(dtype), transform=Affine.scale(pixel_size, -pixel_size))
    assert json.loads(srcli(f"{COMMAND} -s 1 --render --bands {bands} --json").out)["render_range"][1] > 30 * brightness


@pytest.mark.parametrize(("descriptions", "expected"), [(("B02", "B03", "B04"), [2, 1]), ((None,) * 3, [0, 1])])
def test_common_names_select_the_bands_of_any_raster(srcli, descriptions, expected):
    values = make_imagery(8, 8)
    write_raster("in.tif", values, lambda dataset: setattr(dataset, "descriptions", descriptions))
    srcli(f"{COMMAND} -s 1 --bands red,green -o out.tif")
    np.testing.assert_array_equal(read_raster("out.tif"), values[expected])


def test_unscale_reports_an_input_without_scale_or_offset(srcli):
    write_reflectance(make_imagery(8, 8, 1, "uint16"), scale=1, offset=0)
    assert "--unscale writes its stored values" in srcli(f"{COMMAND} --unscale -o plain.tif").err
    write_reflectance(make_imagery(8, 8, 1, "uint16"))
    assert "stored values" not in srcli(f"{COMMAND} --unscale -o scaled.tif").err
