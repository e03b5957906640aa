"""STAC items with the fields that public catalogs use."""

import json
from pathlib import Path

import numpy as np
import pytest
import rasterio
from helpers import list_names, make_imagery, write_raster
from products import write_landsat

from srcli.errors import SrcliError
from srcli.raster.factory import open_raster
from srcli.raster.readers.base import ReadOptions

SENTINEL = {"platform": "sentinel-2a"}
RED = {"bands": [{"name": "B04", "eo:common_name": "red"}]}
FLAGS = np.where(make_imagery(16, 16, 1) > 100, 66, 0).astype("uint8")


def write_asset(file_name, fields=None, values=None, **options):
    write_raster(file_name, make_imagery(16, 16, 1, "uint16") if values is None else values, **options)
    return {"href": file_name, "type": "image/tiff", "roles": ["data"]} | (fields or {})


def write_stac(assets, properties=None, path="item.json", identifier="scene"):
    item = {"type": "Feature", "stac_version": "1.1.0", "id": identifier, "properties": properties or {}}
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).write_text(json.dumps(item | {"assets": assets}))
    return path


def read_item(assets, properties=None, **options):
    with open_raster(write_stac(assets, properties), ReadOptions(**options)) as reader:
        return reader.metadata.output_metadata, reader.read()


def get_names(metadata):
    return [band.description for band in metadata.bands]


@pytest.mark.parametrize("fields", [{"alternate:name": "S3"}, {"eo:bands": [{"name": "b1"}]}])
def test_assets_that_share_a_name_are_named_by_key(fields):
    metadata, _ = read_item({key: write_asset(f"{key}.tif", fields) for key in ("red", "green", "nir")})
    assert [(band.description, band.color_interp.name) for band in metadata.bands] == [
        ("red", "red"),
        ("green", "green"),
        ("nir", "undefined"),
    ]


def test_only_the_native_copy_of_a_band_is_read():
    assets = {f"B05_{size}m": write_asset(f"T_B05_{size}m.tif") for size in (60, 20, 10)}
    with open_raster(write_stac(assets)) as reader:
        assert [Path(file).name for file in reader.files] == ["T_B05_20m.tif", "item.json"]


@pytest.mark.parametrize(
    ("properties", "fields", "expected"),
    [
        ({"raster:scale": 2, "raster:offset": -1, "nodata": 7}, {}, (2, -1, 7)),
        ({"raster:bands": [{"scale": 2, "nodata": 7}]}, {}, (2, 0, 7)),
        ({"raster:scale": 2, "nodata": 7}, {"raster:scale": 3, "bands": [{"nodata": 8}]}, (3, 0, 8)),
        ({"bands": [{"name": "B04", "raster:scale": 2}]}, {}, (2, 0, None)),
        (SENTINEL | {"s2:processing_baseline": "05.11"}, {"raster:scale": 1}, (1, 0, 0)),
        (SENTINEL | {"s2:processing_baseline": "05.11"}, {}, (1e-4, -0.1, 0)),
        (SENTINEL | {"s2:product_uri": "S2A_MSIL2A_20230601T102029_N0509_R065"}, {}, (1e-4, -0.1, 0)),
        (SENTINEL | {"processing:version": "05.11"}, {}, (1e-4, -0.1, 0)),
        (SENTINEL | {"processing:version": "5.2"}, {}, (1e-4, 0, 0)),
        (SENTINEL | {"processing:version": "1.2.0"}, {}, (1e-4, 0, 0)),
    ],
)
def test_scale_offset_and_nodata_are_inherited(properties, fields, expected):
    metadata, _ = read_item({"red": write_asset("B04.tif", RED | fields)}, properties)
    assert (metadata.bands[0].scale, metadata.bands[0].offset, metadata.nodata) == expected


def test_asset_fields_apply_to_all_bands_of_its_file():
    values = make_imagery(16, 16, 2, "uint16")
    metadata, _ = read_item({"ms": write_asset("ms.tif", {"raster:scale": 2}, values)})
    assert [(band.description, band.scale) for band in metadata.bands] == [("ms_1", 2), ("ms_2", 2)]
    values[:, 0, :2] = 7, 8
    metadata, pixels = read_item({"ms": write_asset("ms.tif", {"bands": [{"nodata": 7}, {"nodata": 8}]}, values)})
    assert np.argwhere(~pixels.valid_mask).tolist() == [[0, 0, 0], [1, 0, 1]]
    assert set(pixels.data[~pixels.valid_mask]) == {metadata.nodata}


@pytest.mark.parametrize(("dtype", "nodata"), [("int16", -9999), ("uint8", 255), ("float32", None)])
@pytest.mark.parametrize("platform", ["landsat-8", "sentinel-2a"])
def test_mission_defaults_do_not_override_the_file(platform, dtype, nodata):
    values = make_imagery(16, 16, 1).astype(dtype)
    values[0, 0, :2] = 0
    metadata, pixels = read_item({"red": write_asset("B04.tif", RED, values, nodata=nodata)}, {"platform": platform})
    assert (metadata.nodata, pixels.valid_mask) == (nodata, None)
    assert metadata.bands[0].scale == (1e-4 if (platform, dtype) == ("sentinel-2a", "int16") else 1)


@pytest.mark.parametrize("nodata", [None, -9999])
def test_hls_item_keeps_fmask_and_skips_angles(nodata):
    values, flags = make_imagery(16, 16, 1, "int16"), FLAGS.copy()
    values[..., :2], flags[..., :2] = -9999, 255
    assets = {
        "sza": write_asset("HLS.SZA.tif"),
        "fmask": write_asset("HLS.Fmask.tif", {"raster:bands": [{"nodata": 255}]}, flags, nodata=255),
        "red": write_asset("HLS.B04.tif", RED | {"nodata": -9999}, values, nodata=-9999),
    }
    metadata, pixels = read_item(assets, {"platform": "landsat-8"}, nodata=nodata)
    assert (get_names(metadata), metadata.nodata, metadata.dtype) == (["B04", "Fmask"], -9999, "int16")
    assert np.array_equal(pixels.data, [values[0], np.where(flags[0] == 255, -9999, flags[0].astype(int))])
    assert get_names(read_item(assets, bands=("sza",))[0]) == ["sza"]


def test_masks_and_angles_are_recognized_without_spectral_fields():
    assets = {
        "oa_contiguity": write_asset("a.tif", values=FLAGS),
        "oa_fmask": write_asset("b.tif", values=FLAGS),
        "oa_solar_zenith": write_asset("c.tif", values=make_imagery(16, 16, 1, "float32")),
        "nbart_red": write_asset("d.tif"),
    }
    metadata, _ = read_item(assets, {"raster:scale": 2})
    assert [(band.description, band.is_categorical, band.scale) for band in metadata.bands] == [
        ("nbart_red", False, 2),
        ("oa_fmask", True, 1),
    ]


def test_outputs_are_named_by_item_id(srcli):
    assets = {"red": write_asset("red.tif") | {"href": "../red.tif"}}
    paths = [write_stac(assets, path=f"{n}/item.json", identifier=name) for n, name in enumerate(("a.v2.0", "../b"))]
    srcli("upscale -m bicubic -o out", *paths)
    assert list_names("out") == ["_b.tif", "a.v2.0.tif"]


@pytest.mark.parametrize(("divisor", "is_reported"), [(12, True), (1, False)])
def test_offset_that_makes_a_band_negative_is_reported(srcli, divisor, is_reported):
    values = make_imagery(16, 16, 1, "uint16") // divisor
    path = write_stac({"red": write_asset("B04.tif", RED | {"raster:scale": 1e-4, "raster:offset": -0.1}, values)})
    assert ("makes B04 negative" in srcli("upscale -m bicubic", path).err) == is_reported


def test_remote_mtl_is_absent_only_if_not_found(srcli, server, monkeypatch):
    monkeypatch.setenv("GDAL_HTTP_MAX_RETRY", "0")
    mtl_name = write_landsat("www", "L", level=2).name
    write_stac({"red": {"href": "L_SR_B4.TIF"}, "mtl": {"href": mtl_name}}, {"platform": "LANDSAT_9"}, "www/item.json")
    command = f"upscale -m bicubic {server.url}/item.json --overwrite -o a.tif"
    srcli(command)
    with rasterio.open("a.tif") as dataset:
        assert dataset.scales == (2.75e-5,)
    for status, message in [(403, "403"), (500, "500"), ("page", "login page")]:
        Path("www/statuses").write_text(f"{mtl_name} {status}")
        with pytest.raises(SrcliError, match=f"{mtl_name}.*{message}"):
            open_raster(f"{server.url}/item.json")
    Path("www/statuses").write_text(f"{mtl_name} 404")
    assert "no scale and offset" in srcli(command).err
    for name in ("item.json", "L_SR_B4.TIF"):
        Path("www/statuses").write_text(f"{name} page")
        assert "login page" in srcli(command, status=1).err


def test_acquisition_time_is_converted_to_utc():
    metadata, _ = read_item({"red": write_asset("B04.tif", RED)}, {"datetime": "2021-08-02T01:30:00+05:30"})
    assert metadata.acquisition_time.isoformat() == "2021-08-01T20:00:00+00:00"


def test_a_search_result_names_the_options_that_read_it(srcli):
    item = json.loads(Path(write_stac({"red": write_asset("B04.tif", RED)})).read_text())
    Path("search.json").write_text(json.dumps({"type": "FeatureCollection", "features": [item]}))
    assert "--mosaic" in srcli("upscale search.json", status=1).err
    assert json.loads(srcli("upscale search.json --mosaic --dry-run --json").out)["bands"] == 1
