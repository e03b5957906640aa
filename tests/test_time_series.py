"""Reading several dates: registration, cloud masks, and the choice of the date that is shown."""

from contextlib import ExitStack, closing

import numpy as np
import pytest
from affine import Affine
from helpers import UTM, make_imagery, write_image, write_raster
from hypothesis import given, settings
from hypothesis import strategies as st
from rasterio import warp
from scipy import ndimage

from srcli.errors import UsageError
from srcli.jobs.options import OutputOptions
from srcli.jobs.series import list_dates, open_dates, select_dates
from srcli.raster.data import RasterData
from srcli.raster.readers.base import ArrayReader, ReadOptions
from srcli.raster.readers.time_series import TimeSeriesReader
from srcli.raster.windows import Window

SCENE = make_imagery(200, 200, 2, "uint16")


def crop_scene(top=40, left=40, size=64):
    return SCENE[:, top : top + size, left : left + size].copy()


def write_date(name, values=None, top=40, left=40, names=None, offset=0):
    def edit(dataset):
        dataset.descriptions, dataset.offsets = names or dataset.descriptions, [offset] * dataset.count

    values = crop_scene(top, left) if values is None else values
    write_raster(name, values, edit, transform=UTM["transform"] @ Affine.translation(left, top))


def add_cloud(values, size=30):
    values[:, :size, :size] = 60_000
    return values


@pytest.fixture
def open_directory():
    with ExitStack() as resources:
        yield lambda name="dates": open_dates(list_dates([name]), ReadOptions(), resources)


def create_series(*arrays):
    return TimeSeriesReader({str(i): ArrayReader(RasterData(a), ReadOptions()) for i, a in enumerate(arrays)}, "0")


@settings(max_examples=8)
@given(st.integers(-12, 12), st.integers(-12, 12))
def test_shifted_date_is_read_at_the_same_map_position(rows, columns):
    series = create_series(crop_scene(), crop_scene(40 + rows, 40 + columns))
    reference, date = series.read_dates(Window(16, 16, 48, 48))
    assert series.get_shift(1) == (-rows, -columns)
    assert np.array_equal(date.raster.data, reference.raster.data)
    assert not date.flow.any()


def test_rotated_burst_frame_gets_an_affine_flow():
    scene = make_imagery(400, 400, 1, "float32")
    series = create_series(scene, ndimage.rotate(scene, 1, (1, 2), reshape=False, order=1))
    reference, date = series.read_dates(Window(20, 20, 100, 100))
    aligned = ndimage.map_coordinates(date.raster.data[0], np.indices((80, 80)) + date.flow[::-1], order=1)
    assert np.corrcoef(aligned[4:-4, 4:-4].ravel(), reference.raster.data[0, 4:-4, 4:-4].ravel())[0, 1] > 0.9
    assert date.flow[0, -1, 0] - date.flow[0, 0, 0] == pytest.approx(80 * np.sin(np.radians(1)), abs=0.3)


def test_dates_keep_their_own_grids_and_are_converted_to_the_reference_units(open_directory):
    write_date("dates/a.tif", names=["red", "nir"])
    write_date("dates/b.tif", crop_scene(50, 30)[::-1] + 1000, 50.25, 30, ["nir", "red"], offset=-1000)
    _, date = TimeSeriesReader(open_directory(), "dates/a.tif").read_dates(Window(0, 0, 64, 64))
    assert np.array_equal(date.raster.data[:, 10:, :54], crop_scene()[:, 10:, :54])
    assert date.raster.full_mask[0].sum() == 54 * 54
    assert date.flow[:, 0, 0].tolist() == [0, -0.25]


def test_date_in_the_next_utm_zone_is_located_without_resampling(open_directory):
    origin = Affine(10, 0, 720_000, 0, -10, 5_000_000)
    write_raster("dates/a.tif", SCENE, crs="EPSG:32632", transform=origin)
    values, transform = warp.reproject(
        SCENE, src_transform=origin, src_crs="EPSG:32632", dst_crs="EPSG:32633", dst_resolution=10, resampling=2
    )
    write_raster("dates/b.tif", values, crs="EPSG:32633", transform=transform, nodata=0)
    reference, date = TimeSeriesReader(open_directory(), "dates/a.tif").read_dates(Window(60, 60, 140, 140))
    assert np.abs(date.flow).max() > 2
    assert np.isin(date.raster.data, values).all()
    aligned = ndimage.map_coordinates(date.raster.data[0], np.indices((80, 80)) + date.flow[::-1], order=1)
    assert np.corrcoef(aligned[8:-8, 8:-8].ravel(), reference.raster.data[0, 8:-8, 8:-8].ravel())[0, 1] > 0.97


@pytest.mark.parametrize(("name", "clear", "cloud"), [("SCL", 4, 9), ("QA_PIXEL", 21824, 22280), ("Fmask", 64, 72)])
def test_quality_band_masks_clouds(open_directory, name, clear, cloud):
    flags = np.full((1, 64, 64), clear, "uint16")
    write_date("dates/a.tif", np.concatenate([crop_scene(), flags]), names=["red", "nir", name])
    flags[:, :20] = cloud
    write_date("dates/b.tif", np.concatenate([crop_scene(), flags]), names=["red", "nir", name])
    reference, date = TimeSeriesReader(open_directory(), "dates/a.tif").read_dates(Window(0, 0, 64, 64))
    assert reference.raster.valid_mask is None
    assert np.array_equal(date.raster.full_mask, np.repeat(flags == clear, 2, 0))


def test_unusable_dates_are_excluded_with_the_reason(open_directory):
    write_date("dates/a.tif", names=["red", "nir"])
    write_date("dates/distant.tif", crop_scene(), top=5000)
    write_date("dates/elsewhere.tif", crop_scene(130, 120))
    write_date("dates/one_band.tif", crop_scene()[:1], names=["red"])
    write_raster("dates/coarse.tif", crop_scene(), transform=UTM["transform"] @ Affine.scale(3))
    write_image("dates/photo.png")
    series = TimeSeriesReader(open_directory(), "dates/a.tif")
    expected = {
        "coarse.tif": "3 x 3",
        "distant.tif": "overlap",
        "elsewhere.tif": "does not match",
        "one_band.tif": "lacks nir",
        "photo.png": "georeferenced",
    }
    assert series.names == ["dates/a.tif"]
    assert all(reason in series.excluded[f"dates/{name}"] for name, reason in expected.items())


@pytest.mark.parametrize(
    ("requested", "expected"),
    [(None, [2]), ("2021-08-01", [1]), ("b_20210803", [3]), ("all", [1, 2, 3]), ("composite", [2, 3, 1])],
)
def test_date_selection(open_directory, requested, expected):
    write_date("dates/b_20210801.tif", add_cloud(crop_scene(), 40))
    write_date("dates/b_20210802.tif")
    write_date("dates/b_20210803.tif", add_cloud(crop_scene()[:, ::-1], 15)[:, ::-1])
    assert select_dates(open_directory(), requested, OutputOptions()) == [f"dates/b_2021080{n}.tif" for n in expected]


def test_unknown_date_lists_the_choices(open_directory):
    write_date("dates/20210801.tif"), write_date("dates/undated.tif")
    with pytest.raises(UsageError, match=r"undated\.tif, 2021-08-01, all or composite"):
        select_dates(open_directory(), "2021-08-02", OutputOptions())


def test_composite_reads_other_dates_under_clouds(open_directory):
    write_date("dates/a.tif", add_cloud(crop_scene()))
    write_date("dates/b.tif", top=35), write_date("dates/c.tif", left=35)
    with closing(TimeSeriesReader(open_directory(), "dates/a.tif", is_composite=True)) as series:
        assert np.array_equal(series.read().data, crop_scene())
