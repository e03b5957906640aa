"""Satellite products as they are downloaded."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import rasterio
from helpers import list_names, make_imagery, read_raster, repeat_pixels, write_raster
from products import RESOLUTIONS, make_sentinel_band, write_item, write_landsat, write_sentinel

from srcli.errors import SrcliError
from srcli.raster.discovery import find_images, is_single_image
from srcli.raster.factory import open_raster
from srcli.raster.readers.base import ReadOptions
from srcli.raster.vsi import read_text

SAFE = "S2B_MSIL2A_T33UUB.SAFE"


def read_product(name, **options):
    with open_raster(name, ReadOptions(**options)) as reader:
        return reader.metadata, reader.read(), reader.missing_bands


def join_band_names(metadata):
    return " ".join(band.description for band in metadata.bands)


def get_scaling(metadata):
    return [(band.scale, band.offset) for band in metadata.bands]


@pytest.mark.parametrize(("level", "offset"), [("2A", -1000), ("1C", -1000), ("1C", 0)])
def test_sentinel2_stacks_its_native_resolution_bands(level, offset):
    directory = write_sentinel(SAFE, level, offset)
    expected = (
        RESOLUTIONS
        if level == "1C"
        else {name: size for name, size in RESOLUTIONS.items() if name != "B10"} | {"SCL": 20}
    )
    for name in (directory, directory / f"MTD_MSIL{level}.xml", shutil.make_archive("a", "zip", ".", SAFE)):
        metadata, pixels, _ = read_product(name)
        assert (join_band_names(metadata), metadata.nodata, metadata.dtype) == (" ".join(expected), 0, "uint16")
        assert [band.pixel_area for band in metadata.bands] == [(size / 10) ** 2 for size in expected.values()]
        assert np.array_equal(
            pixels.data, np.vstack([repeat_pixels(make_sentinel_band(*b), b[1] // 10) for b in expected.items()])
        )
        assert np.array_equal(pixels.valid_mask, pixels.data != 0)
        assert set(get_scaling(metadata)[:12]) == {(1e-4, offset / 10_000)}
        assert [band.is_categorical for band in metadata.bands] == [False] * 12 + [level == "2A"]


def test_product_is_written_as_one_geotiff_with_metadata(srcli):
    srcli("upscale -m bicubic", write_sentinel(SAFE))
    assert [name for name in list_names() if "/" not in name] == ["S2B_MSIL2A_T33UUB_10m.tif"]
    with rasterio.open("S2B_MSIL2A_T33UUB_10m.tif") as result:
        assert (result.descriptions[3], result.colorinterp[3].name, result.res, result.nodata) == (
            "B04",
            "red",
            (10, 10),
            0,
        )
        assert (result.scales[3], result.offsets[3], result.scales[12]) == (1e-4, -0.1, 1)
        assert result.tags(4, ns="IMAGERY") == {"CENTRAL_WAVELENGTH_UM": "0.665", "FWHM_UM": "0.02"}
        assert result.tags()["ACQUISITION_TIME"] == "2023-06-01T10:20:30.024Z"
        assert np.array_equal(
            result.read([4, 13]), [make_sentinel_band("B04", 10)[0], repeat_pixels(make_sentinel_band("SCL", 20), 2)[0]]
        )


def test_missing_band_is_an_error_only_if_requested():
    write_sentinel(SAFE)
    for file in [*Path(SAFE).rglob("*_B03_*"), *Path(SAFE).rglob("*_SCL_*")]:
        file.unlink()
    with pytest.raises(SrcliError, match=r"lacks B03;.*bands='B01,B02,B04"):
        read_product(SAFE)
    metadata, _, missing = read_product(SAFE, bands=("red", "b5", "11"))
    assert (join_band_names(metadata.output_metadata), join_band_names(metadata), missing) == (
        "B04 B05 B11",
        "B04 B05 B11 B02 B06 B07 B08 B8A B12",
        ("B03",),
    )


def test_landsat_uses_the_pan_grid_in_every_container():
    mtl_path = write_landsat("scene")
    for name in ("scene", mtl_path, *(shutil.make_archive("a", kind, "scene") for kind in ("tar", "gztar"))):
        metadata, pixels, _ = read_product(name)
        assert join_band_names(metadata) == "B1 B2 B3 B4 B5 B6 B7 B8 B9 B10 B11 QA_PIXEL"
        assert metadata.georeference.transform == rasterio.open("scene/LC09_L1TP_001002_B8.TIF").transform
        assert get_scaling(metadata) == [(2e-5, -0.1)] * 9 + [(3.8e-4, 0.1)] * 2 + [(1, 0)]
        assert np.array_equal(pixels.data[11:, ::2, ::2], read_raster("scene/LC09_L1TP_001002_QA_PIXEL.TIF"))
        assert (metadata.nodata, metadata.tags[""]["ACQUISITION_TIME"]) == (0, "2023-06-01T10:20:30.1Z")
    assert [name for name in list_names() if "/" not in name] == ["a.tar", "a.tar.gz"]


@pytest.mark.parametrize("form", ["txt", "xml", "json"])
def test_landsat_level_2_ignores_level_1_groups(form):
    metadata, *_ = read_product(write_landsat("scene", level=2, form=form), bands=("B5", "red", "ST_B10"))
    assert (join_band_names(metadata), get_scaling(metadata)) == (
        "SR_B5 SR_B4 ST_B10",
        [(2.75e-5, -0.2)] * 2 + [(0.00341802, 149)],
    )


def test_landsat_legacy_mtl_keys():
    write_raster("L5_B10.TIF", make_imagery(8, 8, 1))
    attributes = (
        'SPACECRAFT_ID = "Landsat5"\nSENSOR_ID = "TM"\nACQUISITION_DATE = 1990-01-02\nBAND1_FILE_NAME = "L5_B10.TIF"'
    )
    scale = "LMAX_BAND1 = 253.0\nLMIN_BAND1 = -1.0\nQCALMAX_BAND1 = 255.0\nQCALMIN_BAND1 = 1.0"
    Path("L5_MTL.txt").write_text(f"GROUP = L1_METADATA_FILE\n{attributes}\n{scale}\nEND\n" + "\0" * 99)
    metadata, *_ = read_product("L5_MTL.txt")
    assert (join_band_names(metadata), get_scaling(metadata)) == ("B1", [(1, -2)])


@pytest.mark.parametrize(
    ("version", "properties", "offset"),
    [("1.0.0", {}, -0.1), ("1.1.0", {}, -0.1), ("1.1.0", {"earthsearch:boa_offset_applied": True}, 0)],
)
def test_a_stac_item_gives_its_bands_in_order(version, properties, offset):
    metadata, pixels, _ = read_product(write_item("item", version=version, **properties))
    assert (join_band_names(metadata), get_scaling(metadata)) == (
        "B04 B08 B8A B11 SCL",
        [(1e-4, offset)] * 4 + [(1, 0)],
    )
    assert (metadata.nodata, metadata.bands[4].is_categorical) == (0, True)
    assert np.array_equal(pixels.data[3:4], repeat_pixels(make_sentinel_band("B11", 20), 2))


def test_a_stac_item_and_its_assets_may_be_remote(server):
    local = read_product(write_item("www"), bands=("swir16",))
    for name in (f"{server.url}/item.json", write_item("here", f"{server.url}/")):
        metadata, pixels, _ = read_product(name, bands=("swir16",))
        assert (metadata, pixels.data.tolist()) == (local[0], local[1].data.tolist())
    (
        Path("www/B8A.tif").unlink(),
        Path("www/item.json").write_text(Path("here/item.json").read_text().replace("B8A", "x_B8A")),
    )
    with pytest.raises(SrcliError, match="lacks B8A"):
        read_product(f"{server.url}/item.json")
    write_item("www", f"file://{Path.cwd()}/www/")
    with pytest.raises(SrcliError, match="not on the web"):
        read_product(f"{server.url}/item.json")


def test_each_product_in_a_directory_is_one_image():
    shutil.make_archive(f"all/{SAFE}", "zip", "all", write_sentinel(f"all/{SAFE}", "1C").name)
    write_item("all/stac"), write_landsat("all/one", level=2), write_landsat("all/one", level=2, form="xml")
    (
        write_landsat("all/two", "A", 2),
        write_landsat("all/two", "B", 2),
        write_raster("all/two/dem.tif", make_imagery(8, 8, 1)),
    )
    write_landsat("all/stray", level=2).rename("all/stray_MTL.txt"), shutil.rmtree("all/stray")
    found = [path.relative_to("all").as_posix() for path in find_images(Path("all"))]
    assert found == [SAFE, "one", "stac", "two/A_MTL.txt", "two/B_MTL.txt", "two/dem.tif"]
    assert [is_single_image(f"all/{name}") for name in (*found, "two", "")] == [True] * 6 + [False] * 2


@pytest.mark.parametrize("name", ["MTD_MSIL2A.xml", "a_MTL.txt", "a_MTL.json"])
def test_corrupt_metadata_error_names_the_file(name):
    Path(name).write_text("<n1:Level")
    with pytest.raises(SrcliError, match=f"{name}, is damaged"):
        read_product(name)


def test_real_products_agree_with_gdal(shared):
    directory = shared / "data" / "satellite" / "products"
    for archive in (*directory.glob("*.zip"), *directory.glob("*.tar*")):
        assert len(read_product(archive)[0].bands) == {"S2": 13, "LC": 12, "LE": 10}[archive.name[:2]]
    (safe,) = directory.glob("*.SAFE")
    with (
        open_raster(safe, ReadOptions(("B09",))) as reader,
        open_raster(f"SENTINEL2_L2A:{safe}/MTD_MSIL2A.xml:60m:EPSG_32629") as gdal_reader,
    ):
        band, gdal_tags = reader.stored_metadata.bands[1], gdal_reader.stored_metadata.bands[1].tags[""]
        assert band.offset == float(gdal_tags["BOA_ADD_OFFSET"]) * band.scale == -0.1
        assert float(band.tags[""]["WAVELENGTH"]) == pytest.approx(float(gdal_tags["WAVELENGTH"]), abs=1)
        assert reader.stored_metadata.georeference.crs == gdal_reader.stored_metadata.georeference.crs


def test_metadata_is_fetched_with_gdal_credentials(server, monkeypatch):
    write_item("www"), Path("www/token").write_text("hunter2")
    with pytest.raises(SrcliError, match="401"):
        read_product(f"{server.url}/item.json")
    monkeypatch.setenv("GDAL_HTTP_HEADERS", "Authorization: Bearer hunter2")
    monkeypatch.setenv("CPL_VSIL_CURL_ALLOWED_EXTENSIONS", ".tif")
    assert join_band_names(read_product(f"{server.url}/item.json")[0]) == "B04 B08 B8A B11 SCL"


def test_metadata_is_fetched_from_a_bucket(server, monkeypatch):
    environment = {"AWS_S3_ENDPOINT": server.url, "AWS_NO_SIGN_REQUEST": "YES", "AWS_VIRTUAL_HOSTING": "FALSE"}
    for name, value in (environment | {"AWS_HTTPS": "NO", "GDAL_DISABLE_READDIR_ON_OPEN": "TRUE"}).items():
        monkeypatch.setenv(name, value)
    mtl_path = write_landsat("www", level=2)
    assert join_band_names(read_product(f"s3://bucket/{mtl_path.name}")[0]) == "SR_B4 SR_B5 ST_B10 QA_PIXEL"
    assert join_band_names(read_product(f"s3://bucket/{write_item('www').name}")[0]) == "B04 B08 B8A B11 SCL"


def test_a_large_item_is_fetched_from_a_server_without_range_support(server):
    item = write_item("www", description="x" * 1_000_000)
    Path("www/no_ranges").touch(), Path("www/failures").write_text("503")
    assert read_text(f"{server.url}/item.json") == item.read_text()
    assert read_text(f"{server.url}/missing.json") is None


def test_a_stac_0_7_item_indexes_the_bands_in_its_properties():
    write_raster("x.tif", make_imagery(8, 8, 1))
    properties = {"datetime": "2019-01-01T00:00:00Z", "eo:bands": [{}, {"name": "N", "center_wavelength": 0.8}]}
    assets = {"x": {"href": "x.tif", "eo:bands": [1]}}
    item = {"type": "Feature", "stac_version": "0.7.0", "id": "a", "properties": properties, "assets": assets}
    Path("a.json").write_text(json.dumps(item))
    (band,) = read_product("a.json")[0].bands
    assert (band.description, band.tags[""]["WAVELENGTH"]) == ("N", "800")


def test_truncated_mtl_is_an_error():
    path = write_landsat("scene", level=2)
    text = path.read_text()
    write_landsat("scene", level=2, form="xml")
    for end in ("FILE_NAME_BAND_5", "REFLECTANCE_ADD_BAND_5", "LEVEL2_PARAMETERS"):
        path.write_text(text[: text.rindex(end)])
        for name in (path, "scene"):
            with pytest.raises(SrcliError, match="truncated"):
                read_product(name)


def test_saturated_flag_is_kept_and_not_blended(srcli):
    path, values = write_item("item"), make_sentinel_band("B04", 10)
    values[:, 30:32, 30:32] = 65535
    write_raster("item/B04.tif", values)
    srcli("upscale -m bicubic -s 2 --bands B04 -o a.tif", path)
    result = read_raster("a.tif")
    assert np.array_equal(result > 11_000, repeat_pixels(values == 65535, 2))
    assert (result[:, 60:64, 60:64] == 65535).all()
