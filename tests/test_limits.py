"""Inputs past a stated limit are refused from their headers."""

import zipfile
from pathlib import Path

import pytest
from helpers import make_imagery, write_raster

from srcli import UsageError, upscale

NESTED = "[" * 200_000 + "]" * 200_000


def write_vrt(width, height, band_count=1):
    bands = '<VRTRasterBand dataType="Byte"/>' * band_count
    transform = "<GeoTransform>0,1,0,0,0,-1</GeoTransform>"
    Path("a.vrt").write_text(
        f'<VRTDataset rasterXSize="{width}" rasterYSize="{height}">{transform}{bands}</VRTDataset>'
    )


@pytest.mark.parametrize("size", [(2_000_000_000, 1), (20_000_000, 1), (2_000_000, 2_000_000), (8, 8, 17_000)])
def test_oversized_raster_is_refused(srcli, size):
    write_vrt(*size)
    assert "the limit" in srcli("upscale -m bicubic a.vrt", status=1).err
    assert "the limit" in srcli("check -m bicubic a.vrt", status=1).err


def test_small_area_of_an_oversized_raster_is_accepted(srcli):
    write_vrt(2_000_000, 2_000_000)
    srcli("upscale -m bicubic a.vrt --bounds 0 -8 8 0")
    assert "the limit" in srcli("upscale -m bicubic a.vrt -o b.tif --bounds 0 -2e6 2e6 0", status=1).err


@pytest.mark.parametrize("name", ["item.json", "a_MTL.json"])
def test_deeply_nested_metadata_is_refused(srcli, name):
    Path(name).write_text(f'{{"stac_version": "1.0.0", "a": {NESTED}}}')
    assert name in srcli("upscale -m bicubic", name, status=1).err


def test_deeply_nested_cutline_is_refused(srcli):
    write_raster("a.tif", make_imagery(8, 8)), Path("a.geojson").write_text(NESTED)
    assert "a.geojson" in srcli("upscale -m bicubic a.tif --cutline a.geojson", status=2).err
    coordinates = []
    for _ in range(100_000):
        coordinates = [coordinates]
    with pytest.raises(UsageError, match="cutline"):
        upscale("a.tif", model="bicubic", cutline={"type": "Polygon", "coordinates": coordinates})


def test_archive_of_too_many_unknown_files_is_refused(srcli):
    with zipfile.ZipFile("a.zip", "w") as archive:
        archive.write(write_raster("b.tif", make_imagery(8, 8)))
        for index in range(501):
            archive.writestr(f"{index}.dat", "x")
    assert "a.zip}/b.tif" in srcli("upscale -m bicubic a.zip", status=1).err
