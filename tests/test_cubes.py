"""`upscale_array` with xarray objects, as rioxarray, odc-stac and stackstac make them, in memory and on Dask."""

import datetime
import re
from pathlib import Path

import numpy as np
import pytest
import rasterio
from affine import Affine
from helpers import ROOT, SAMPLE, UTM, make_imagery, read_raster, repeat_pixels, save_small_fusion_model, write_raster
from rasterio.control import GroundControlPoint
from rasterio.rpc import RPC

from srcli import UsageError, upscale, upscale_array

xr, rioxarray, dask = map(pytest.importorskip, ("xarray", "rioxarray", "dask"))
LITE = {"model": "sensor-lite"}
BAND_NAMES = ("red", "nir")


def make_cube(height=20, width=24, dtype="uint16"):
    values = np.stack([make_imagery(height, width, 2, dtype, start) for start in (0, 100)])
    coords = {
        "time": np.array(["2021-08-01", "2021-08-06"], "datetime64[ns]"),
        "band": list(BAND_NAMES),
        "y": 4_000_000 - 10 * (np.arange(height) + 0.5),
        "x": 500_000 + 10 * (np.arange(width) + 0.5),
    }
    return xr.DataArray(values, coords, name="reflectance")


def write_items():
    """Return two STAC items with the assets red, nir and SCL."""
    import pystac

    items = []
    for day, date in enumerate(make_cube().values, 1):
        projection = {"proj:epsg": 32633, "proj:shape": [20, 24], "proj:transform": list(UTM["transform"])}
        ring = [[14.9, 36], [15.1, 36], [15.1, 36.2], [14.9, 36.2], [14.9, 36]]
        geometry, time = {"type": "Polygon", "coordinates": [ring]}, datetime.datetime(2021, 8, day)
        extensions = [f"https://stac-extensions.github.io/{n}/v1.1.0/schema.json" for n in ("projection", "raster")]
        item = pystac.Item(f"day{day}", geometry, [14.9, 36, 15.1, 36.2], time, projection, stac_extensions=extensions)
        date[:, :3, :3] = 0
        for name, values in (*zip(BAND_NAMES, date, strict=True), ("SCL", (date[0] // 999 + 1).astype("uint8"))):
            path = write_raster(f"{day}/{name}.tif", values[None], nodata=0).absolute()
            fields = {"raster:bands": [{"nodata": 0, "data_type": values.dtype.name}]}
            item.add_asset(name, pystac.Asset(str(path), None, None, pystac.MediaType.GEOTIFF, ["data"], fields))
        items.append(item)
    return items


def forbid_computing():
    return dask.config.set(scheduler=lambda *_, **__: pytest.fail("a Dask array was computed"))


@pytest.mark.parametrize("options", [{"scale": 3}, {"resolution": 3, "bands": ["nir", "red"]}])
@pytest.mark.parametrize("masked", [False, True])
def test_a_data_array_comes_back_as_rioxarray_would_open_the_file(options, masked):
    values = make_imagery(20, 30, 2, "uint16")
    values[:, :3, :3] = 9
    write_raster("in.tif", values, lambda dataset: setattr(dataset, "descriptions", ("red", "nir")), nodata=9)
    upscale("in.tif", "out.tif", model="bicubic", **options)
    source, expected = (rioxarray.open_rasterio(name, masked=masked) for name in ("in.tif", "out.tif"))
    before = source.spatial_ref.GeoTransform
    result = upscale_array(source.transpose("y", "x", "band"), model="bicubic", **options).transpose("band", ...)
    np.testing.assert_allclose(result, expected, atol=0.501 * masked)
    for axis in "xy":
        np.testing.assert_allclose(result[axis], expected[axis], rtol=1e-12)
    assert result.rio.transform().almost_equals(expected.rio.transform())
    assert (result.long_name, source.spatial_ref.GeoTransform) == (expected.long_name, before)
    result.rio.to_raster("saved.tif")
    with rasterio.open("saved.tif") as saved:
        assert (saved.crs, saved.nodata) == ("EPSG:32633", 9)


def test_gcps_and_rpcs_are_rescaled():
    gcps = [GroundControlPoint(row, column, column / 100, -row / 100, 0) for row in (0, 8) for column in (0, 9)]
    terms = {f"{axis}_{term}": 4.0 for axis in ("height", "lat", "long", "line", "samp") for term in ("off", "scale")}
    terms |= {f"{axis}_{term}_coeff": [1.0] * 20 for axis in ("line", "samp") for term in ("num", "den")}
    for name, georeference in (("gcps", gcps), ("rpcs", RPC(**terms))):
        path = write_raster("in.tif", make_imagery(8, 9, 1), transform=None, crs="EPSG:4326", **{name: georeference})
        with rioxarray.open_rasterio(path) as source:
            upscale_array(source, model="bicubic", scale=3).rio.to_raster(f"{name}.tif")
    with rasterio.open("gcps.tif") as saved:
        assert [(point.row, point.col) for point in saved.gcps[0]] == [(0, 0), (0, 27), (24, 0), (24, 27)]
    with rasterio.open("rpcs.tif") as saved:
        assert (saved.rpcs.line_scale, saved.rpcs.samp_off) == (12, 13) and saved.transform.is_identity


def test_a_slice_of_a_rotated_grid_keeps_its_position():
    transform = UTM["transform"] * Affine.rotation(20)
    source = rioxarray.open_rasterio(write_raster("in.tif", make_imagery(12, 12), transform=transform))[:, 2:, 3:]
    result, expected = upscale_array(source, model="bicubic"), transform * Affine.translation(3, 2) * Affine.scale(0.5)
    assert result.rio.transform().almost_equals(expected)
    centers = expected * tuple(np.meshgrid(np.arange(18) + 0.5, np.arange(20) + 0.5))
    np.testing.assert_allclose([result.xc, result.yc], centers, rtol=1e-12)


@pytest.mark.filterwarnings("ignore:.*differ across bands")
def test_per_band_attributes_follow_the_selected_bands():
    def describe_bands(dataset):
        dataset.scales, dataset.offsets, dataset.units = (1, 2, 3), (4, 5, 6), ("a", "b", "c")
        dataset.update_tags(1, WAVELENGTH="490", STATISTICS_MEAN="7")

    source = rioxarray.open_rasterio(write_raster("in.tif", make_imagery(8, 8), describe_bands, nodata=255))
    result = upscale_array(source, model="bicubic", bands=[3, 2], nodata=0)
    assert (result.scales, result.offsets, result.units, result.rio.nodata) == ((3, 2), (6, 5), ("c", "b"), 0)
    assert not {"WAVELENGTH", "STATISTICS_MEAN"} & set(result.attrs)


def test_2d_coordinates_are_interpolated_across_the_antimeridian():
    rows, columns = np.mgrid[:6, :8] + 0.5
    coords = {"lat": (("j", "i"), rows + columns / 4), "lon": (("j", "i"), (columns + 356) % 360 - 180)}
    source = xr.DataArray(make_imagery(6, 8).transpose(1, 2, 0), coords, ("j", "i", "band"))
    result = upscale_array(source, model="bicubic")
    rows, columns = (np.mgrid[:12, :16] + 0.5) / 2
    assert result.sizes == {"j": 12, "i": 16, "band": 3}
    np.testing.assert_allclose([result.lat, result.lon], [rows + columns / 4, (columns + 356) % 360 - 180])


def test_dates_are_independent():
    cube = make_cube()
    for source in (cube.transpose("x", "time", "y", "band"), cube.sel(band="red")):
        result = upscale_array(source, **LITE)
        assert result.dims == source.dims and result.name == "reflectance"
        for index in range(2):
            xr.testing.assert_identical(result.isel(time=index), upscale_array(source.isel(time=index), **LITE))


def test_a_dataset_upscales_its_imagery_and_keeps_the_other_variables():
    cube = make_cube()
    dataset = cube.to_dataset("band").assign(is_water=cube[0, 0].drop_vars(["time", "band"]) < 4000)
    dataset = dataset.assign(cover=("time", [0.1, 0.7]), x_bounds=(("x", "side"), dataset.x.values[:, None] + [-5, 5]))
    dataset.x.attrs["bounds"], dataset.attrs["title"] = "x_bounds", "farm"
    result = upscale_array(dataset, **LITE)
    assert list(result) == list(dataset) and result.title == "farm"
    np.testing.assert_array_equal(
        result[list(BAND_NAMES)].to_dataarray().values.swapaxes(0, 1), upscale_array(cube, **LITE)
    )
    np.testing.assert_array_equal(result.is_water, repeat_pixels(dataset.is_water.values, 2), strict=True)
    np.testing.assert_array_equal(result.x_bounds, result.x.values[:, None] + [-2.5, 2.5])
    xr.testing.assert_identical(result.cover, dataset.cover)
    selected = upscale_array(dataset, bands="nir", class_band="nir", model="bicubic")
    assert "red" not in selected
    np.testing.assert_array_equal(selected.nir, repeat_pixels(dataset.nir.values, 2))


@pytest.mark.parametrize(
    ("edit", "hint"),
    [
        (lambda cube: cube.isel(x=[0, 1, 5]), "evenly spaced"),
        (lambda cube: cube.isel(x=0), "y and x"),
        (lambda cube: cube.astype("int64").to_dataset("band"), "'red'"),
        (lambda cube: xr.Dataset(), "bands, height"),
        (lambda cube: xr.DataArray(np.ones((30, 30, 13))), "channel_axis"),
    ],
)
def test_unsupported_cubes_are_refused(edit, hint):
    with pytest.raises(UsageError, match=hint):
        upscale_array(edit(make_cube()))


def test_an_odc_stac_cube_keeps_its_geobox_types_and_nodata():
    source = pytest.importorskip("odc.stac").load(write_items(), chunks={"x": 16, "y": 16})
    with forbid_computing():
        result = upscale_array(source, resolution=5, **LITE)
    assert result.odc.geobox == source.odc.geobox.zoom_to(resolution=5) and result.x.resolution == 5
    xr.testing.assert_identical(result.compute(), upscale_array(source.compute(), **LITE))
    np.testing.assert_array_equal(result.SCL, repeat_pixels(source.SCL.values, 2), strict=True)
    np.testing.assert_array_equal(result.red == result.red.nodata, repeat_pixels(source.red.values == 0, 2))


@pytest.mark.parametrize("xy_coords", ["topleft", "center"])
def test_a_stackstac_cube_keeps_its_origin_and_its_coordinate_convention(xy_coords):
    stackstac, items = pytest.importorskip("stackstac"), write_items()
    options = {"epsg": 32633, "bounds": (500_000, 3_999_800, 500_240, 4_000_000), "xy_coords": xy_coords}
    source, expected = (stackstac.stack(items, resolution=size, **options) for size in (10, 5))
    result = upscale_array(source, model="bicubic")
    assert result.attrs == expected.attrs
    xr.testing.assert_identical(result.coords.to_dataset(), expected.coords.to_dataset())
    for sliced in (source[..., 2:, 3:], source[..., 2:, 3:].drop_attrs()):
        np.testing.assert_array_equal(upscale_array(sliced, model="bicubic").x, expected.x[6:])


def open_sentinel2(name, size):
    with rasterio.open(SAMPLE.parent / "sentinel2" / f"{name}.tif") as dataset:
        values, placement = dataset.read()[:, :size, :size], {"crs": dataset.crs, "transform": dataset.transform}
    return rioxarray.open_rasterio(write_raster(f"{name}.tif", values, **placement))


def test_a_guide_may_be_an_array_or_a_file_and_is_matched_by_date():
    band, guide = open_sentinel2("B8A", 48), open_sentinel2("B08", 96)
    assert upscale("B8A.tif", "out.tif", guide="B08.tif")["sharpened"][0]["guided"] == [1]
    expected = read_raster("out.tif")
    np.testing.assert_array_equal(upscale_array(band, guide=Path("B08.tif")), expected)
    assert upscale_array(band.values[0], guide=guide.values).shape == (96, 96)
    guides = xr.concat([guide * 0, guide], "time").assign_coords(time=[1, 2]).chunk(x=50)
    result = upscale_array(band.expand_dims(time=[2]).chunk(y=30), guide=guides)
    np.testing.assert_array_equal(result[0], expected)
    np.testing.assert_array_equal(result.x, rioxarray.open_rasterio("out.tif").x)
    with pytest.raises(UsageError, match="each time"):
        upscale_array(band.expand_dims(time=[3]), guide=guides)


@pytest.mark.filterwarnings("ignore:Consolidated metadata")
def test_the_manuals_examples_run():
    examples = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "cubes.md").read_text(), re.DOTALL)
    examples = [
        text.replace("multi_date=True", f"multi_date=True, model={save_small_fusion_model(2)!r}") for text in examples
    ]
    exec("\n".join(examples), {"items": write_items()})
    assert xr.open_zarr("upscaled.zarr").red.shape == (2, 80, 96)


@pytest.mark.parametrize("margin", [192, 0])
def test_a_large_lazy_scene_gives_the_pixels_of_one_in_memory(monkeypatch, margin):
    from srcli.cubes import lazy

    for name, value in {"MAX_SMALL_SCENE_BYTES": 0, "MAX_CHUNK_SIZE": 512, "PREFETCH_MARGIN": margin}.items():
        monkeypatch.setattr(lazy, name, value)
    cube = make_cube(12, 600, "float32")
    cube[..., :5, 250:260], cube[0, ..., 500:] = 0, np.nan
    source = cube.chunk(x=170, y=7, band=1)
    with forbid_computing():
        result = upscale_array(source + 0, **LITE)
    assert result.chunks == ((1, 1), (2,), (24,), (512, 512, 176))
    xr.testing.assert_identical(result.compute(), upscale_array(cube, **LITE))


def test_a_masked_dask_array_stays_masked():
    values = np.ma.masked_less(make_imagery(9, 12, 2), 150)
    result, expected = upscale_array(dask.array.from_array(values, 5), **LITE).compute(), upscale_array(values, **LITE)
    np.testing.assert_array_equal(result.filled(0), expected.filled(0))
    assert result.mask.any()


@pytest.mark.filterwarnings("ignore:Consolidated metadata")
def test_a_cluster_of_two_processes_writes_the_same_pixels_to_zarr(monkeypatch):
    from srcli.cubes import lazy

    distributed, _ = map(pytest.importorskip, ("distributed", "zarr"))
    monkeypatch.setattr(lazy, "MAX_CHUNK_SIZE", 512)
    dataset, path = make_cube(12, 600).to_dataset("band"), Path("cube.zarr").absolute()
    dataset.chunk(x=200, time=1).to_zarr(path)
    expected = upscale_array(dataset, **LITE)
    cluster = {"n_workers": 2, "threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    with distributed.LocalCluster(**cluster) as workers, distributed.Client(workers):
        source = xr.open_zarr(path)[list(dataset)]
        for limit, array in ((1 << 20, source), (0, source), (0, source.persist())):
            monkeypatch.setattr(lazy, "MAX_SMALL_SCENE_BYTES", limit)
            upscale_array(array, **LITE).to_zarr(path.with_stem("out"), mode="w")
            xr.testing.assert_equal(xr.open_zarr(path.with_stem("out"), chunks=None), expected)


@pytest.mark.parametrize(("first_offset", "step", "expected_left"), [(0, 1, 500_000), (5, 1, 500_000), (5, 2, 499_995)])
def test_a_transform_attribute_tells_corner_coordinates_from_centers(first_offset, step, expected_left):
    distances = first_offset + 10.0 * step * np.arange(12)
    coords, attrs = {"y": 4e6 - distances, "x": 5e5 + distances}, {"transform": Affine(10, 0, 5e5, 0, -10, 4e6)}
    source = xr.DataArray(make_imagery(12, 12, 1)[0], coords, ("y", "x"), attrs=attrs)
    assert upscale_array(source, model="bicubic").attrs["transform"].c == expected_left
