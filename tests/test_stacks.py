"""Rasters of several resolutions, read as one."""

from fractions import Fraction

import numpy as np
import pytest
import rasterio
from affine import Affine
from helpers import UTM, make_imagery, make_rpcs, repeat_pixels, write_raster
from hypothesis import given
from hypothesis import strategies as st
from rasterio.control import GroundControlPoint
from rasterio.crs import CRS
from rasterio.transform import RPCTransformer

from srcli.errors import SrcliError
from srcli.raster.data import RasterData
from srcli.raster.factory import open_raster
from srcli.raster.georeference import Georeference
from srcli.raster.grid import Grid
from srcli.raster.paths import GEOTIFF
from srcli.raster.readers.base import ArrayReader, ReadOptions
from srcli.raster.readers.cache import BlockRowCache
from srcli.raster.windows import Window
from srcli.raster.writers.output import write_image


def write_on_grid(path, values, ratio=1, top=0, left=0, **options):
    transform = UTM["transform"] * Affine.translation(left, top) * Affine.scale(ratio)
    return write_raster(path, values, transform=transform, **options)


def make_band(size, dtype="uint16", bands=1):
    return make_imagery(size, size, bands, dtype)


def test_stack_keeps_band_order_on_the_highest_resolution_grid():
    (
        write_on_grid("B05.tif", make_band(30), 2),
        write_on_grid("B02.tif", make_band(60)),
        write_on_grid("B01.tif", make_band(10), 6),
    )
    with open_raster("B05.tif", ReadOptions(stacked=("B02.tif", "B01.tif"))) as reader:
        bands = [(b.description, b.native_grid) for b in reader.metadata.bands]
        assert bands == [("B05", (0, 0, 2, 2)), ("B02", None), ("B01", (0, 0, 6, 6))]
        assert reader.metadata.georeference.transform == UTM["transform"]
        assert np.array_equal(
            reader.read().data,
            np.vstack([repeat_pixels(make_band(30), 2), make_band(60), repeat_pixels(make_band(10), 6)]),
        )
        assert len(reader.files) == 3


@pytest.mark.parametrize(
    ("requested", "read"),
    [(("B01",), "B01 B05 B02"), (("B05",), "B05 B02"), (("B02",), "B02"), (("3", "1"), "B01 B05 B02")],
)
def test_omitted_high_resolution_bands_are_read_as_guides(requested, read):
    (
        write_on_grid("B05.tif", make_band(30), 2),
        write_on_grid("B02.tif", make_band(60)),
        write_on_grid("B01.tif", make_band(10), 6),
    )
    with open_raster("B05.tif", ReadOptions(requested, stacked=("B02.tif", "B01.tif"))) as reader:
        assert [b.description for b in reader.metadata.bands] == read.split()
        assert len(reader.metadata.output_metadata.bands) == len(requested)
        assert reader.read().data.shape == (len(read.split()), 60, 60)


@given(st.sampled_from([1.5, 2, 3, 4, 6]), st.sampled_from([-0.5, 0, 0.25, 3]), st.integers(0, 10))
def test_each_value_is_at_the_center_of_its_native_pixel(ratio, shift, corner):
    lr = np.arange(1, 145, dtype="uint16").reshape(1, 12, 12)
    write_on_grid("ms.tif", lr, ratio, shift, shift), write_on_grid("pan.tif", make_band(80))
    with open_raster("ms.tif", ReadOptions(guide=("pan.tif",))) as reader:
        values, metadata = reader.read().data, reader.metadata
        _, _, left, _, _, top = (~metadata.georeference.transform * rasterio.open("ms.tif").transform)[:6]
        assert metadata.bands[0].native_grid == pytest.approx((top % ratio, left % ratio, ratio, ratio))
        centers = np.floor(top + (np.arange(12) + 0.5) * ratio + 1e-6).astype(int)
        assert np.array_equal(values[0][np.ix_(centers, centers)], lr[0])
        window = Window(corner, 3, corner + 5, 17)
        assert np.array_equal(reader.read(window).data, values[:, *window.slices])


def test_landsat_is_read_on_its_pan_grid():
    write_on_grid("ms.tif", make_band(20, bands=2), 2, -0.5, -0.5), write_on_grid("pan.tif", make_band(39))
    with open_raster("ms.tif", ReadOptions(guide=("pan.tif",))) as reader:
        assert (reader.metadata.window, reader.metadata.georeference.transform) == ((0, 0, 39, 39), UTM["transform"])
        assert [(b.native_grid, b.is_guide_only) for b in reader.metadata.bands] == [((1.5, 1.5, 2, 2), False)] * 2 + [
            (None, True)
        ]
        assert np.array_equal(reader.read().data[:2, ::2, ::2], make_band(20, bands=2))
        assert reader.read().valid_mask is None


def test_guide_changes_neither_dtype_nor_extent():
    write_on_grid("ms.tif", make_band(30, "uint8", 3), 2), write_on_grid("pan.tif", make_band(40, "float32"))
    with open_raster("ms.tif", ReadOptions(guide=("pan.tif",))) as reader:
        pixels = reader.read()
        assert (pixels.data.dtype, pixels.data.shape, reader.metadata.rgb_indexes) == ("uint8", (4, 60, 60), (0, 1, 2))
        assert pixels.valid_mask.sum((1, 2)).tolist() == [3600, 3600, 3600, 1600]
        assert np.corrcoef(pixels.data[3, :40, :40].ravel(), make_band(40).ravel())[0, 1] > 0.999


def test_members_with_different_nodata_share_one_that_no_valid_pixel_has():
    first, second = make_band(40), make_band(20)
    first[:, :4], second[:, :, :5], second[:, 10:, 10:] = 0, 65535, 0
    write_on_grid("a.tif", first, nodata=0), write_on_grid("b.tif", second, 2, nodata=65535)
    with open_raster("a.tif", ReadOptions(stacked=("b.tif",))) as reader:
        pixels = reader.read()
        assert np.array_equal(pixels.valid_mask, np.vstack([first != 0, repeat_pixels(second, 2) != 65535]))
        assert np.array_equal(pixels.data != reader.metadata.nodata, pixels.valid_mask)
        assert np.array_equal(pixels.data[1:], repeat_pixels(second, 2))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"crs": "EPSG:32634"}, "reproject"),
        ({"left": 500}, "does not overlap"),
        ({"ratio": 2}, "already has the resolution"),
    ],
)
def test_incompatible_guide_is_rejected(options, message):
    write_on_grid("ms.tif", make_band(20), 2), write_on_grid("pan.tif", make_band(40), **options)
    with pytest.raises(SrcliError, match=message), open_raster("ms.tif", ReadOptions(guide=("pan.tif",))) as reader:
        reader.read()


@given(st.sampled_from([2, 3, 4, 6]), st.integers(0, 5), st.integers(0, 5))
def test_native_grid_detection_needs_a_full_resolution_band(ratio, top, left):
    lr = repeat_pixels(make_band(60), ratio)[:, top : top + 100, left : left + 100]
    mixed = ArrayReader(RasterData(np.vstack([make_band(100), lr])), ReadOptions())
    assert [b.native_grid for b in mixed.metadata.bands] == [None, (-top % ratio, -left % ratio, ratio, ratio)]
    uniform = ArrayReader(RasterData(np.vstack([lr, lr])), ReadOptions())
    assert [b.native_grid for b in uniform.metadata.bands] == [None, None]


@pytest.mark.parametrize(("bands", "interleaving"), [(16, "pixel"), (17, "band")])
def test_more_than_16_bands_are_band_interleaved(tmp_path, bands, interleaving):
    reader = ArrayReader(RasterData(make_band(16, bands=bands)), ReadOptions())
    write_image(tmp_path / "out.tif", GEOTIFF, reader.read(), reader.metadata)
    assert rasterio.open("out.tif").profile["interleave"] == interleaving


@given(st.sampled_from([16, 32]), st.integers(0, 12))
def test_block_row_cache_decodes_each_block_once(tile_size, halo):
    raster, decoded = RasterData(make_band(200), make_band(200) % 5 > 0), []
    cache = BlockRowCache(lambda block, _: decoded.append(block) or raster.crop(block), raster.window, 64)
    for window in (tile.pad(halo).intersection(raster.window) for tile in raster.window.subdivide(tile_size)):
        pixels = cache.read(window, [0])
        assert np.array_equal(pixels.data, raster.crop(window).data)
        assert np.array_equal(pixels.full_mask, raster.crop(window).valid_mask)
    assert sorted(decoded) == list(raster.window.subdivide(64))


@given(st.sampled_from([1.5, 2, 3, 6]), st.sampled_from([-0.5, 0, 0.25, 3]), st.integers(0, 8), st.integers(4, 9))
def test_read_native_returns_each_source_pixel_once(ratio, shift, start, size):
    source = np.arange(1, 145, dtype="uint16").reshape(1, 12, 12)
    write_on_grid("ms.tif", source, ratio, shift, shift, nodata=14), write_on_grid("pan.tif", make_band(80))
    with open_raster("ms.tif", ReadOptions(guide=("pan.tif",))) as reader:
        native_grid, window = reader.metadata.bands[0].native_grid, Window(start, 2, start + size, 15)
        assert list(reader.metadata.native_groups.items()) == [(None, [1]), (native_grid, [0])]
        actual, repeated = reader.read_native(window), reader.read(window)
        for key, expected in reader.metadata.split_native_grids(repeated, window).items():
            assert np.array_equal(actual[key].data, expected.data)
            assert np.array_equal(actual[key].full_mask, expected.full_mask)
        if ratio % 1 == shift == 0:
            assert np.array_equal(actual[native_grid].data.ravel(), np.unique(repeated.data[0]))


def test_read_native_decimates_the_repeated_band_of_a_single_raster():
    reader = ArrayReader(RasterData(np.vstack([repeat_pixels(make_band(40), 3), make_band(120)])), ReadOptions())
    groups = reader.read_native(Window(4, 0, 10, 120))
    assert np.array_equal(groups[None].data, make_band(120)[:, 4:10])
    assert np.array_equal(groups[0, 0, 3, 3].data, make_band(40)[:, 1:4])


def test_a_grid_is_cropped_scaled_and_projected():
    grid = Grid(30, 40, georeference=Georeference(CRS.from_string(UTM["crs"]), UTM["transform"]))
    scaled = grid.crop_and_scale(Window(10, 20, 15, 40), Fraction(5, 2))
    assert (scaled.height, scaled.width, scaled.resolution) == (13, 50, (4, 4))
    assert scaled.bounds == (500_200, 3_999_848, 500_400, 3_999_900)
    assert scaled.project_window(scaled.window, grid) == (10, 20, 16, 40)
    # The grid's left edge is the zone's central meridian, 15 degrees east.
    degrees = Grid(180, 360, georeference=Georeference(CRS.from_epsg(4326), Affine(1, 0, -180, 0, -1, 90)))
    assert grid.project_window(grid.window, degrees) == (53, 195, 54, 196)
    with pytest.raises(SrcliError, match="no transform"):
        Grid(1, 1).project_window(grid.window, grid)


def test_guide_without_a_crs_takes_the_bands_crs():
    lr_transform = UTM["transform"] * Affine.scale(2)
    write_raster("a.tif", make_imagery(8, 8), transform=lr_transform)
    write_raster("b.tif", make_imagery(8, 8), transform=lr_transform, crs="EPSG:32634")
    write_raster("pan.tif", make_imagery(16, 16, 1), crs=None)
    with open_raster("a.tif", ReadOptions(guide=("pan.tif",))) as reader:
        assert reader.metadata.crs == UTM["crs"]
    with pytest.raises(SrcliError, match=r"b\.tif: is in EPSG:32634"):
        open_raster("pan.tif", ReadOptions(stacked=("a.tif", "b.tif")))


def build_sensor_model(kind, scale, top=0, left=0, skew=0):
    rpcs = make_rpcs(scale, top, left, skew)
    if kind == "rpcs":
        return {"rpcs": rpcs, "crs": None, "transform": None}
    rows, columns = np.indices((3, 3)).reshape(2, -1) * 10
    with RPCTransformer(rpcs) as model:
        points = zip(rows, columns, *model.xy(rows, columns, offset="ul"), strict=True)
    return {"gcps": [GroundControlPoint(*map(float, point)) for point in points], "crs": "EPSG:4326", "transform": None}


@pytest.mark.parametrize("kind", ["rpcs", "gcps"])
def test_unrectified_pair_is_registered_by_its_sensor_models(kind):
    pan = make_imagery(80, 80, 1)
    write_raster("ms.tif", make_imagery(16, 16), **build_sensor_model(kind, 1))
    write_raster("pan.tif", pan[:, 12:, 20:], **build_sensor_model(kind, 4, 12, 20))
    with open_raster("ms.tif", ReadOptions(guide=("pan.tif",))) as reader:
        data, georeference = reader.read().data, reader.metadata.georeference
    assert np.array_equal(data[:3], repeat_pixels(make_imagery(16, 16), 4))
    assert np.array_equal(data[3, 12:, 20:], pan[0, 12:64, 20:64])
    assert georeference.rpcs.samp_off == make_rpcs(4).samp_off if kind == "rpcs" else georeference.gcps[0].col == 20
    write_raster("pan.tif", pan, **build_sensor_model(kind, 4, skew=0.2))
    with pytest.raises(SrcliError, match="orthorectify"):
        open_raster("ms.tif", ReadOptions(guide=("pan.tif",)))


def test_guide_without_rpcs_keeps_the_bands_rpcs():
    write_raster("ms.tif", make_imagery(16, 16), **build_sensor_model("rpcs", 1))
    write_raster("pan.tif", make_imagery(64, 64, 1), crs=None, transform=None)
    with open_raster("ms.tif", ReadOptions(guide=("pan.tif",))) as reader:
        rpcs = reader.metadata.georeference.rpcs
    assert (rpcs.line_off, rpcs.line_scale) == (make_rpcs(4).line_off, make_rpcs(4).line_scale)
