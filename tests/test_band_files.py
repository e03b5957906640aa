"""Loose band files under `--stack`."""

import json
import shutil
from pathlib import Path

import pytest
import rasterio
from affine import Affine
from helpers import UTM, make_imagery, write_image, write_raster
from products import write_landsat, write_sentinel

from srcli.raster.factory import open_raster
from srcli.raster.readers.base import ReadOptions

HLS = "HLS.{}.T19LDD.2022165T144027.v2.0"


def write_bands(pattern, names, size=12):
    values = make_imagery(size, size, len(names), "uint16")
    return [str(write_raster(pattern.format(name), band[None])) for name, band in zip(names, values, strict=True)]


def read_bands(files, **options):
    with open_raster(files[0], ReadOptions(stacked=tuple(files[1:]), **options)) as reader:
        return reader.metadata.output_metadata.bands


@pytest.mark.parametrize(
    ("pattern", "names", "expected", "scale"),
    [
        ("{}.tif", "B02 B03 B04 B8A", "B04 B03 B02", 1),
        ("T33UUB_20230601T102029_{}_10m_clip.tif", "B02 B03 B04", "B04 B03 B02", 1),
        ("2023-06-01_Sentinel-2_L2A_{}_(Raw).tiff", "B02 B03 B04", "B04 B03 B02", 1),
        ("LC09_L2SP_193024_20230601_02_T1_SR_{}.TIF", "B2 B3 B4 B5", "SR_B4 SR_B3 SR_B2", 2.75e-5),
        ("LT05_L1TP_193024_19900601_02_T1_{}.TIF", "B1 B2 B3 B4", "B3 B2 B1", 1),
        ("LE71930242000155EDC00_{}.TIF", "B1 B2 B3 B4", "B3 B2 B1", 1),
        (HLS.format("L30") + ".{}.tif", "B02 B03 B04 B10", "B04 B03 B02", 1e-4),
        (HLS.format("S30") + ".{}.tif", "B02 B03 B04 B8A", "B04 B03 B02", 1e-4),
    ],
)
def test_bands_are_known_by_their_file_names(pattern, names, expected, scale):
    bands = read_bands(write_bands(pattern, names.split()), bands=("red", "green", "blue"))
    assert [band.description for band in bands] == expected.split()
    assert [(band.color_interp.name, band.scale) for band in bands] == [(c, scale) for c in ("red", "green", "blue")]


@pytest.mark.parametrize(
    "files",
    [
        ["B4.tif", "B10.tif"],
        ["B10.tif", "B11.tif"],
        ["MCD43A4_B01.tif", "MCD43A4_B04.tif"],
        ["S2A_1_B04.tif", "S2A_2_B04.tif"],
    ],
)
def test_ambiguous_files_keep_their_names(files):
    bands = read_bands(write_bands("{}", files))
    assert [(band.description, band.tags.get("IMAGERY")) for band in bands] == [(Path(f).stem, None) for f in files]


def test_scale_and_offset_come_from_the_product_metadata_beside_the_files():
    write_landsat("landsat", "LC09_L1TP_001002"), write_sentinel("a.SAFE", "1C")
    landsat_files = [f"landsat/LC09_L1TP_001002_B{number}.TIF" for number in (4, 10)]
    assert [(band.scale, band.offset) for band in read_bands(landsat_files)] == [(2e-5, -0.1), (3.8e-4, 0.1)]
    (band,) = read_bands(sorted(map(str, Path("a.SAFE").rglob("*_B0[34].jp2"))), bands=("T33UUB_B04",))
    assert (band.description, band.scale, band.offset) == ("B04", 1e-4, -0.1)


def test_directory_is_stacked_in_band_order_without_previews(srcli):
    write_bands("scene/T33UUB_{}.tif", ["B11_20m", "B8A_20m", "B04_10m", "AOT_10m", "TCI_10m", "SCL_20m", "B09_60m"])
    write_raster("scene/T33UUB_B04_20m.tif", make_imagery(6, 6, 1), transform=UTM["transform"] * Affine.scale(2))
    write_image("scene/T33UUB.jpg")
    assert "T33UUB_TCI_10m.tif" in srcli("upscale -m bicubic scene --stack -o a.tif").err
    with rasterio.open("a.tif") as dataset:
        assert dataset.descriptions == ("B04", "B8A", "B09", "B11", "SCL")
    assert "--stack" in srcli("upscale -m bicubic scene --dry-run").err


def test_common_names_work_with_a_guide():
    write_landsat("scene", level=2), write_raster("pan.tif", make_imagery(90, 90, 1))
    with open_raster("scene", ReadOptions(bands=("red",), guide=("pan.tif",))) as reader:
        assert reader.metadata.bands[0].description == "SR_B4"


def test_research_commands_stack_each_directory(srcli):
    write_bands("data/a/{}.tif", ["B02", "B03", "B04", "TCI"], 48), shutil.copytree("data/a", "data/b")
    (row,) = json.loads(srcli("eval --data data --stack --bands red,blue -m bicubic -s 2 --json").out)
    assert (row["images"], list(row["bands"])) == (2, ["B04", "B02"])
    srcli("prepare data --stack -s 2 -o set")
    assert [entry["bands"] for entry in json.loads(Path("set/manifest.json").read_text())["entries"]] == [3, 3]
    assert "takes directories" in srcli("eval --data data/a/B02.tif --stack", status=2).err


def test_band_files_are_not_tiles_of_each_other(srcli):
    write_bands("scene/{}.tif", ["B02", "B03"])
    assert json.loads(srcli("upscale scene --mosaic -m bicubic --json").out)["bands"] == 2


def test_a_cloud_masks_nodata_is_not_that_of_16_bit_bands():
    band = write_raster("B04.tif", make_imagery(12, 12, 1, "uint16") + 1000, nodata=0)
    mask = write_raster("cloud.tif", make_imagery(12, 12, 1) % 2, nodata=255)
    with open_raster(band, ReadOptions(stacked=(str(mask),))) as reader:
        assert reader.metadata.nodata == 65535


@pytest.mark.parametrize("option", ["--stack", "--mosaic"])
def test_only_an_earlier_output_is_replaced_in_the_input_directory(srcli, option):
    write_bands("in/{}.tif", "ab")
    command = f"upscale in {option} -m bicubic --overwrite -o"
    assert "is an input" in srcli(f"{command} in/b.tif", status=1).err
    assert srcli(f"{command} in/out.tif --json").out == srcli(f"{command} in/out.tif --json").out


def test_an_earlier_stack_in_the_directory_is_not_a_band(srcli):
    write_bands("in/{}.tif", "ab")
    for name in ("first", "second"):
        assert json.loads(srcli(f"upscale in --stack -m bicubic -o in/{name}.tif --json").out)["bands"] == 2
