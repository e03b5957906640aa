"""The extent, masks and metadata of upscaled rasters."""

import json
import zipfile
from pathlib import Path

import numpy as np
import pytest
import rasterio
import rasterio.shutil
from affine import Affine
from helpers import list_names, make_imagery, read_masks, read_raster, repeat_pixels, write_raster
from hypothesis import given
from hypothesis import strategies as st
from rasterio.control import GroundControlPoint
from rasterio.enums import ColorInterp
from rasterio.rpc import RPC
from rasterio.transform import RPCTransformer, xy
from rio_cogeo import cog_validate

from srcli.raster.factory import open_raster

LITE = "upscale in.tif -m drdan-lite -o out.tif --overwrite"
CUBIC = "upscale in.tif -m bicubic -o out.tif --overwrite"
TRANSFORMS = [
    Affine(10, 0, 5e5, 0, -10, 4e6),
    Affine(0.3, 0.1, 77.7, 0.1, -0.3, 5e6),
    Affine(0.5, 0, -180, 0, 0.5, -90),
]


def get_corners(dataset):
    return xy(dataset.transform, [0, 0, dataset.height], [0, dataset.width, dataset.width], offset="ul")


@given(
    st.sampled_from(["uint8", "int8", "uint16", "int16", "uint32", "int32", "float32", "float64"]),
    st.integers(1, 5),
    st.tuples(st.integers(1, 24), st.sampled_from([1, 2, 17, 257])),
    st.sampled_from(["nodata", "mask", "alpha", "none"]),
    st.sampled_from(TRANSFORMS),
    st.sampled_from([2, 3, 4]),
)
def test_extent_dtype_and_mask_are_preserved(srcli, dtype, bands, size, footprint, transform, scale):
    values, hole = make_imagery(*size, bands, dtype), np.random.default_rng(size[0]).random(size) < 0.2
    options = {}
    if footprint == "nodata":
        # A value in the middle of the data's range, which some output pixels will equal.
        options["nodata"] = values[:, hole] = np.median(values).astype(dtype)
    elif footprint == "mask":
        options["edit"] = lambda dataset: dataset.write_mask(~hole)
    elif footprint == "alpha" and dtype in ("uint8", "uint16") and bands in (2, 4):
        values[-1] = 255 * ~hole
        options["edit"] = lambda d: setattr(d, "colorinterp", [*d.colorinterp[:-1], ColorInterp.alpha])
    write_raster("in.tif", values, transform=transform, **options)
    srcli(LITE, "-s", scale)
    with rasterio.open("in.tif") as source, rasterio.open("out.tif") as result:
        assert (result.dtypes, result.crs, result.nodata) == (source.dtypes, source.crs, source.nodata)
        assert (result.colorinterp, result.mask_flag_enums) == (source.colorinterp, source.mask_flag_enums)
        np.testing.assert_allclose(get_corners(result), get_corners(source), rtol=1e-14, atol=1e-9)
        np.testing.assert_array_equal(result.read_masks() > 0, repeat_pixels(source.read_masks() > 0, scale))


def test_the_default_output(srcli):
    write_raster("scene.tif", make_imagery(20, 30))
    finished = srcli("upscale scene.tif --model drdan --scale 3")
    assert (finished.out, list_names()) == ("scene_x3.tif\n", ["scene.tif", "scene_x3.tif"])
    assert "drdan x3 on" in finished.err
    with rasterio.open("scene_x3.tif") as result:
        assert (result.block_shapes[0], result.compression.name) == ((256, 256), "deflate")
        assert result.tags()["SRCLI_MODEL"] == "drdan"
    assert srcli("upscale scene.tif -q -m bicubic").err == ""


@pytest.mark.parametrize(
    ("dtype", "fill", "declared", "option"),
    [
        ("float32", np.nan, None, ""),
        ("float32", np.finfo("float32").min, None, ""),
        ("uint16", 0, None, ""),
        ("int16", -9999, -9999, ""),
        ("int16", -9999, None, "--nodata -9999"),
    ],
)
def test_fill_leaves_no_fringe(srcli, dtype, fill, declared, option):
    values = make_imagery(40, 300, 1).astype(dtype) // 16 + 5000
    outside = np.indices(values.shape)[2] > 250 + np.indices(values.shape)[1]
    values[outside] = fill
    write_raster("in.tif", values, nodata=declared)
    srcli(f"{LITE} {option}")
    result, outside = read_raster("out.tif"), repeat_pixels(outside, 2)
    np.testing.assert_array_equal(result[outside], fill)
    assert np.abs(result[~outside] - 5008.0).max() < 24


def test_isolated_zero_is_valid(srcli):
    values = make_imagery(20, 20, 1, "int16")
    values -= values[0, 10, 10]
    write_raster("in.tif", values)
    srcli(LITE)
    assert np.ptp(read_raster("out.tif")[0, 20:22, 20:22]) > 0


def test_metadata_is_kept_and_stale_metadata_dropped(srcli):
    def add_metadata(dataset):
        dataset.colorinterp = [ColorInterp.blue, ColorInterp.green, ColorInterp.red, ColorInterp.undefined]
        dataset.descriptions, dataset.units = ("B2", "B3", "B4", "near infrared é"), ("W", "W", "W", "K")
        dataset.scales, dataset.offsets = (1e-4, 2, 3, 4), (-0.1, 0, 0, 7)
        dataset.update_tags(AREA_OR_POINT="Point", SENSOR="MSI")
        dataset.update_tags(ns="IMAGERY", CLOUDCOVER="3")
        dataset.update_tags(2, WAVELENGTH="560", STATISTICS_MAXIMUM="999")

    write_raster("in.tif", make_imagery(12, 12, 4, "uint16"), add_metadata, nbits=14)
    Path("out.tif.aux.xml").write_text("<PAMDataset><GeoTransform>0, 1, 0, 0, 0, -1</GeoTransform></PAMDataset>")
    Path("out.tif.ovr").write_text("old")
    srcli(LITE)
    assert list_names() == ["in.tif", "out.tif"]
    with rasterio.open("in.tif") as source, rasterio.open("out.tif") as result:
        for attribute in ("colorinterp", "descriptions", "units", "scales", "offsets", "bounds"):
            assert getattr(result, attribute) == getattr(source, attribute)
        assert source.tags().items() <= result.tags().items()
        assert (result.tags(2), result.tags(ns="IMAGERY")) == ({"WAVELENGTH": "560"}, {"CLOUDCOVER": "3"})
        assert "NBITS" not in result.tags(1, ns="IMAGE_STRUCTURE")


def test_control_points_and_rpcs_follow_the_grid(srcli):
    def make_terms(index):
        return [float(position == index) for position in range(20)]

    rpcs = RPC(0, 100, 45, 0.1, make_terms(0), make_terms(2), 10, 10, 7, 0.1, make_terms(0), make_terms(1), 15, 15)
    points = [GroundControlPoint(row, column, column * 7, row * 5) for row, column in [(0, 0), (0, 30), (20, 4.5)]]
    write_raster("in.tif", make_imagery(20, 30), transform=None, gcps=points, rpcs=rpcs)
    srcli(CUBIC, "-s", 3)
    with rasterio.open("out.tif") as result:
        assert [(p.row, p.col, p.x) for p in result.gcps[0]] == [(3 * p.row, 3 * p.col, p.x) for p in points]
        assert result.gcps[1] == "EPSG:32633"
        before, after = (RPCTransformer(r).rowcol(7.02, 45.03, zs=0, op=float) for r in (rpcs, result.rpcs))
    np.testing.assert_allclose(after, np.multiply(before, 3))


def test_no_georeference_is_invented(srcli):
    write_raster("in.tif", make_imagery(8, 8), transform=None, crs=None)
    srcli(CUBIC)
    with open_raster("out.tif") as result:
        assert not result.metadata.georeference


def test_categorical_band_in_a_stack_is_not_interpolated(srcli):
    values = make_imagery(16, 16, 4, "uint16")
    write_raster("in.tif", values, lambda d: setattr(d, "descriptions", ("B04", "SCL", "mine", "B08")))
    names = "<CategoryNames><Category>sea</Category><Category>R&amp;D</Category></CategoryNames>"
    Path("in.tif.aux.xml").write_text(f'<PAMDataset><PAMRasterBand band="4">{names}</PAMRasterBand></PAMDataset>')
    assert "band 2, 3, 4" in srcli(f"{LITE} --class-band mine").err
    assert [np.array_equal(*pair) for pair in zip(read_raster("out.tif"), repeat_pixels(values, 2), strict=True)] == [
        False,
        True,
        True,
        True,
    ]
    with open_raster("out.tif") as result:
        assert result.metadata.bands[3].categories == ("sea", "R&D")


def test_color_table_in_a_stack_is_written_to_a_sidecar(srcli):
    values = make_imagery(16, 16, 3, "uint16")
    rasterio.shutil.copy(write_raster("in.tif", values), "in.vrt", driver="VRT")
    with rasterio.open("in.vrt", "r+") as stack:
        stack.write_colormap(1, {0: (1, 2, 3, 255)})
    srcli("upscale in.vrt -m bicubic -o out.tif")
    with rasterio.open("out.tif") as result:
        assert result.colormap(1) == {0: (1, 2, 3, 255)}
        np.testing.assert_array_equal(result.read(1), repeat_pixels(values[0], 2))


@pytest.mark.parametrize(
    ("name", "is_categorical"),
    [("T32_SCL_20m.tif", True), ("LC08_QA_PIXEL.TIF", True), ("SCL_airport.tif", False), ("table.tif", True)],
)
def test_categorical_band_is_detected_by_file_name(srcli, name, is_categorical):
    values, table = make_imagery(16, 16, 1), {index: (index, 0, 9, 255) for index in range(256)}
    write_raster(name, values, (lambda dataset: dataset.write_colormap(1, table)) if name == "table.tif" else None)
    srcli("upscale -m bicubic -o out.tif", name)
    assert np.array_equal(read_raster("out.tif"), repeat_pixels(values, 2)) == is_categorical
    with open_raster("out.tif") as result:
        assert result.metadata.bands[0].color_table == (table if name == "table.tif" else {})


def test_bands_are_chosen_and_a_dropped_alpha_becomes_a_mask(srcli):
    values = make_imagery(16, 16, 4)
    values[3] = 255 * (np.arange(16) > 4)
    write_raster("in.tif", values, photometric="RGB", alpha="YES")
    srcli(CUBIC)
    full = read_raster("out.tif")
    srcli(f"{CUBIC} --bands 3,1")
    np.testing.assert_array_equal(read_raster("out.tif"), full[[2, 0]])
    np.testing.assert_array_equal(read_masks("out.tif")[0], repeat_pixels(values[3], 2))
    assert "from 1 to 4" in srcli(f"{CUBIC} --bands 5", status=1).err


def test_subset_equals_crop_of_full_output(srcli):
    write_raster("in.tif", make_imagery(270, 300), lambda dataset: dataset.write_mask(np.tri(270, 300, 100, bool)))
    srcli("upscale in.tif -m drdan-lite -o whole.tif")
    srcli(LITE, "--bounds", 500_070, 3_997_350, 502_900, 3_999_980)
    with rasterio.open("out.tif") as subset:
        assert tuple(subset.bounds) == (500_070, 3_997_350, 502_900, 3_999_980)
    for load_raster in (read_raster, read_masks):
        np.testing.assert_array_equal(load_raster("out.tif"), load_raster("whole.tif")[:, 4:530, 14:580])
    assert "outside --bounds" in srcli(f"{LITE} --bounds 0 0 1 1", status=1).err


def test_cog_and_creation_options(srcli):
    write_raster("in.tif", make_imagery(300, 520), nodata=0)
    srcli(CUBIC)
    plain = read_raster("out.tif")
    srcli(f"{CUBIC} --cog --co compress=zstd")
    assert cog_validate("out.tif", strict=True) == (True, [], [])
    with rasterio.open("out.tif") as result:
        assert (result.overviews(1), result.compression.name) == ([2, 4], "zstd")
    np.testing.assert_array_equal(read_raster("out.tif"), plain)
    srcli(f"{CUBIC} --co TILED=NO --co BIGTIFF=YES --co TFW=YES")
    assert Path("out.tif").read_bytes()[2] == 43
    assert list_names() == ["in.tif", "out.tfw", "out.tif"]
    assert "COMPRES" in srcli(f"{CUBIC} --co COMPRES=LZW", status=2).err


@pytest.mark.parametrize("kind", ["jp2", "vrt", "zip", "url", "netcdf"])
def test_other_sources_give_the_same_pixels(srcli, server, kind):
    write_raster("in.tif", make_imagery(30, 40, 1, "int16"))
    srcli(CUBIC)
    if kind == "zip":
        with zipfile.ZipFile("a.zip", "w") as archive:
            archive.write("in.tif", "a.tif")
    else:
        target, options = {
            "jp2": ("a.jp2", {"driver": "JP2OpenJPEG", "reversible": "YES", "quality": 100}),
            "vrt": ("a.vrt", {"driver": "VRT"}),
            "url": ("www/a.tif", {"driver": "COG"}),
            "netcdf": ("a.nc", {"driver": "netCDF"}),
        }[kind]
        rasterio.shutil.copy("in.tif", target, **options)
    source = {"zip": "/vsizip/a.zip/a.tif", "url": f"{server.url}/a.tif?v=1", "netcdf": "NETCDF:a.nc:Band1"}.get(
        kind, f"a.{kind}"
    )
    written = srcli("upscale -m bicubic", source).out.strip()
    assert written == ("a_Band1_x2.tif" if kind == "netcdf" else "a_x2.tif")
    np.testing.assert_array_equal(read_raster(written), read_raster("out.tif"))


def test_a_remote_scene_is_fetched_about_once(srcli, server):
    rasterio.shutil.copy(write_raster("in.tif", make_imagery(1100, 1100)), "www/a.tif", driver="COG", overviews="NONE")
    srcli("upscale -m bicubic", f"{server.url}/a.tif")
    assert 1 <= server.bytes_sent / Path("www/a.tif").stat().st_size < 1.2


def test_unsupported_data_error_names_the_cause(srcli):
    write_raster("in.tif", make_imagery(8, 8, 1, "complex64"))
    assert "complex" in srcli(CUBIC, status=1).err
    rasterio.shutil.copy(write_raster("two.tif", make_imagery(8, 8, 2, "int16")), "two.nc", driver="netCDF")
    assert '":Band2' in srcli("upscale two.nc", status=1).err
    assert "--format tif" in srcli("upscale two.tif -o two.png", status=1).err
    assert "int16" in srcli("upscale two.tif --nodata 0.5", status=1).err


def test_real_files_keep_their_extent_and_mask(srcli, shared):
    finished = srcli("upscale -m bicubic -o out --json", shared / "data" / "rasters", status=1)
    records = [json.loads(line) for line in finished.out.splitlines()]
    assert len(records) >= 40
    assert "2 of" in finished.err
    for record in records:
        with open_raster(record["input"]) as source, open_raster(record["output"]) as result:
            before, after = source.metadata, result.metadata
            assert (after.window, after.dtype, after.georeference.crs) == (
                before.window.scale(2),
                before.dtype,
                before.georeference.crs,
            )
            if before.georeference.transform is not None:
                np.testing.assert_allclose(
                    get_metadata_corners(after), get_metadata_corners(before), rtol=1e-12, atol=1e-9
                )
            if after.driver != "JPEG":
                actual = result.read().select_bands([0])
                expected = source.read().select_bands([0]).map_arrays(lambda array: repeat_pixels(array, 2))
                assert np.array_equal(actual.unprotect().full_mask, expected.unprotect().full_mask), record["input"]
                if (is_fill := expected.fill_mask) is not None:
                    assert np.array_equal(actual.data[is_fill], expected.data[is_fill]), record["input"]


def get_metadata_corners(metadata):
    return xy(metadata.georeference.transform, [0, metadata.height], [0, metadata.width], offset="ul")


def test_multiband_mask_is_written_without_warnings(srcli):
    write_raster(
        "in.tif", make_imagery(300, 300, 3, "uint16"), lambda dataset: dataset.write_mask(np.tri(300, dtype=bool))
    )
    assert srcli(f"{CUBIC} -q").err == ""
