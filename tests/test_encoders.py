"""The COG, PNG and JPEG writers, compared with GDAL's and Pillow's."""

import io
import zlib
from pathlib import Path

import numpy as np
import pytest
import rasterio
import rasterio.shutil
import tifffile
from helpers import make_imagery, make_metadata, read_masks, read_raster, repeat_pixels, write_raster
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from rio_cogeo import cog_validate
from test_safety import run_and_interrupt

from srcli.raster.data import RasterData
from srcli.raster.paths import JPEG, PNG
from srcli.raster.writers.output import write_image

COG_COMMAND = "upscale in.tif -m bicubic -s 1 --cog -o out.tif"


@pytest.mark.parametrize("validity", ["none", "nodata", "mask", "alpha"])
@pytest.mark.parametrize(("height", "width"), [(200, 1200), (131, 1301)])
def test_a_cog_has_the_pixels_and_overviews_of_gdals(srcli, validity, height, width):
    values, is_valid = make_imagery(height, width, 3), np.tri(height, width, 700, bool)
    if validity == "nodata":
        write_raster("in.tif", make_imagery(height, width, 2, "uint16") * is_valid, nodata=0)
    elif validity == "alpha":
        write_raster("in.tif", np.uint8([*values, is_valid * 255]), photometric="RGB", alpha="YES")
    else:
        write_raster("in.tif", values, lambda dataset: validity == "mask" and dataset.write_mask(is_valid))
    srcli(COG_COMMAND)
    assert cog_validate("out.tif", strict=True, quiet=True)[0]
    rasterio.shutil.copy("in.tif", "gdal.tif", driver="COG", BLOCKSIZE=256, RESAMPLING="AVERAGE")
    for read in (read_raster, read_masks):
        np.testing.assert_array_equal(read("out.tif"), read("in.tif"))
    with rasterio.open("out.tif") as result, rasterio.open("gdal.tif") as expected:
        assert result.tags(ns="IMAGE_STRUCTURE")["LAYOUT"] == "COG"
        assert (result.overviews(1), result.crs) == (expected.overviews(1), expected.crs)
    for level in range(3):
        with rasterio.open("out.tif", overview_level=level) as result:
            actual = result.read(masked=True).astype(float)
        with rasterio.open("gdal.tif", overview_level=level) as expected:
            reference = expected.read(masked=True)
        assert (actual.mask != reference.mask).mean() < 0.005
        assert (np.abs(actual - reference) > 1).mean() < 0.005


@pytest.mark.parametrize("first_options", ["", "--cog"])
def test_a_cog_is_the_same_after_an_interrupted_run(srcli, first_options):
    write_raster("in.tif", make_imagery(20, 800))
    srcli(f"{COG_COMMAND} -o whole.tif")
    run_and_interrupt(srcli, COG_COMMAND.replace("--cog", first_options), after=2)
    assert ("Resuming" in srcli(COG_COMMAND).err) == bool(first_options)
    assert Path("out.tif").read_bytes() == Path("whole.tif").read_bytes()


def test_overviews_of_a_categorical_band_have_only_its_classes(srcli):
    write_raster("in.tif", np.stack([make_imagery(99, 301, 1)[0], make_imagery(99, 301, 1)[0] // 100 * 100]))
    srcli(f"{COG_COMMAND} --class-band 2")
    with rasterio.open("out.tif", overview_level=0) as overview:
        assert set(np.unique(overview.read(2))) <= {0, 100, 200}


def test_a_cog_has_framed_blocks_from_the_smallest_overview_up(srcli):
    write_raster("in.tif", make_imagery(300, 600, 1), lambda dataset: dataset.write_mask(np.tri(300, 600, 9, bool)))
    srcli(COG_COMMAND)
    data = Path("out.tif").read_bytes()
    with tifffile.TiffFile("out.tif") as tiff:
        assert [page.subfiletype for page in tiff.pages] == [0, 4, 1, 1, 5, 5]
        blocks = [list(zip(page.dataoffsets, page.databytecounts, strict=True)) for page in tiff.pages]
    levels = (zip(blocks[image], blocks[mask], strict=True) for image, mask in ((3, 5), (2, 4), (0, 1)))
    ordered = [block for level in levels for pair in level for block in pair]
    framed = (size.to_bytes(4, "little") + data[start : start + size] for start, size in ordered)
    assert data[ordered[0][0] - 4 :] == b"".join(block + block[-4:] for block in framed)


@given(st.integers(1, 600), st.integers(1, 40), st.sampled_from([1, 3]), st.sampled_from(["uint8", "uint16"]))
def test_a_png_is_lossless_and_has_a_valid_checksum(height, width, band_count, dtype):
    values = np.random.default_rng(0).integers(0, np.iinfo(dtype).max, (band_count, height, width), dtype, True)
    write_image(Path("a.png"), PNG, RasterData(values), make_metadata(values))
    np.testing.assert_array_equal(read_raster("a.png"), values)
    data, position, stream = Path("a.png").read_bytes(), 8, b""
    while position < len(data):
        size = int.from_bytes(data[position : position + 4])
        stream += data[position + 8 : position + 8 + size] * (data[position + 4 : position + 8] == b"IDAT")
        position += size + 12
    assert len(zlib.decompress(stream)) == values.nbytes + height


@pytest.mark.parametrize("repeat_count", [1, 20])
def test_a_png_is_about_as_small_as_pillows(repeat_count):
    values = repeat_pixels(make_imagery(400 // repeat_count, 400 // repeat_count), repeat_count)
    write_image(Path("a.png"), PNG, RasterData(values), make_metadata(values))
    Image.fromarray(values.transpose(1, 2, 0)).save(expected := io.BytesIO(), "PNG", compress_level=3)
    assert Path("a.png").stat().st_size < 1.15 * expected.tell()


@given(st.integers(1, 800), st.integers(1, 40), st.sampled_from([1, 3]))
def test_joined_jpeg_strips_decode_as_one_image_does(height, width, band_count):
    values = make_imagery(height, width, band_count)
    write_image(Path("a.jpg"), JPEG, RasterData(values), make_metadata(values))
    channels = [Image.fromarray(channel) for channel in values]
    Image.merge("RGB" if band_count == 3 else "L", channels).save("b.jpg", quality=95, subsampling="4:4:4")
    np.testing.assert_array_equal(read_raster("a.jpg"), read_raster("b.jpg"))
