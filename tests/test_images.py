"""PNG, JPEG, WebP and BMP inputs and outputs."""

from pathlib import Path

import numpy as np
import pytest
import rasterio
from helpers import (
    compute_psnr,
    list_names,
    make_imagery,
    read_raster,
    repeat_pixels,
    upscale_values,
    write_image,
    write_raster,
)
from PIL import Image, ImageCms, ImageOps

from srcli.raster.readers import pillow

CUBIC = "upscale -m bicubic"


def read_as_displayed(path, mode="RGB"):
    with Image.open(path) as image:
        return np.atleast_3d(ImageOps.exif_transpose(image).convert(mode)).transpose(2, 0, 1).copy()


@pytest.mark.parametrize(
    ("suffix", "format"), [("png", "PNG"), ("JPG", "JPEG"), ("webp", "WEBP"), ("bmp", "BMP"), ("tif", "TIFF")]
)
def test_output_format_defaults_to_input_format(srcli, suffix, format):
    source = write_image(f"a.{suffix}")
    srcli(CUBIC, source)
    assert Image.open(f"a_x2.{suffix}").format == format
    assert compute_psnr(
        read_as_displayed(f"a_x2.{suffix}") + 1e-3, upscale_values(read_as_displayed(source), "bicubic")
    ) > (36 if format in ("JPEG", "WEBP") else 100)


def test_the_output_name_or_option_sets_the_format(srcli):
    write_image("a.png")
    srcli(f"{CUBIC} a.png -o b.jpeg")
    srcli(f"{CUBIC} a.png --format webp")
    assert (Image.open("b.jpeg").format, Image.open("a_x2.webp").format) == ("JPEG", "WEBP")
    assert ".png" in srcli(f"{CUBIC} a.png -o b.xyz", status=2).err


def test_lossless_webp_stays_lossless(srcli):
    srcli(CUBIC, write_image("a.webp", lossless=True))
    np.testing.assert_array_equal(
        read_as_displayed("a_x2.webp"), upscale_values(read_as_displayed("a.webp"), "bicubic")
    )


@pytest.mark.parametrize(
    ("mode", "suffix", "result_mode"),
    [
        ("L", "png", "L"),
        ("1", "png", "L"),
        ("LA", "png", "LA"),
        ("P", "png", "RGB"),
        ("P", "tif", "RGB"),
        ("CMYK", "jpg", "RGB"),
        ("CMYK", "tif", "RGB"),
    ],
)
def test_color_modes_are_converted(srcli, mode, suffix, result_mode):
    Image.open(write_image("rgb.png")).convert(mode).save(f"a.{suffix}")
    srcli(f"{CUBIC} a.{suffix} -o out.png")
    assert Image.open("out.png").mode == result_mode
    assert (
        np.abs(
            read_as_displayed("out.png").astype(int) - upscale_values(read_as_displayed(f"a.{suffix}"), "bicubic")
        ).max()
        <= 1
    )


def test_transparency_is_kept_and_transparent_colors_do_not_bleed(srcli):
    values = np.full((4, 16, 16), 200, "uint8")
    values[3] = 255
    values[:, :, :8] = 0
    srcli(CUBIC, write_image("a.png", values))
    np.testing.assert_array_equal(read_as_displayed("a_x2.png", "RGBA"), repeat_pixels(values, 2))
    srcli(f"{CUBIC} a.png -o flat.bmp")
    assert set(np.unique(read_as_displayed("flat.bmp"))) == {200, 255}


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tif"])
def test_orientation_and_icc_profile(srcli, suffix):
    exif, metadata = Image.Exif(), ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    exif[274] = 6
    srcli(CUBIC, write_image(f"a.{suffix}", exif=exif, icc_profile=metadata))
    assert Image.open(f"a_x2.{suffix}").info["icc_profile"] == metadata
    assert read_as_displayed(f"a_x2.{suffix}").shape == (3, 64, 48)
    assert (
        compute_psnr(
            read_as_displayed(f"a_x2.{suffix}") + 1e-3, upscale_values(read_as_displayed(f"a.{suffix}"), "bicubic")
        )
        > 36
    )


@pytest.mark.parametrize("orientation", range(1, 9))
def test_every_exif_orientation_is_applied(srcli, orientation):
    exif = Image.Exif()
    exif[274], exif[271] = orientation, "Maker"
    srcli(CUBIC, write_image("a.png", exif=exif))
    np.testing.assert_array_equal(read_as_displayed("a_x2.png"), upscale_values(read_as_displayed("a.png"), "bicubic"))
    assert dict(Image.open("a_x2.png").getexif()) == {271: "Maker"}


def test_a_damaged_exif_record_is_ignored(srcli):
    srcli(CUBIC, write_image("a.jpg", exif=b"Exif\0\0nonsense"))
    assert Image.open("a_x2.jpg").size == (64, 48)


def test_a_projection_file_gives_the_crs(srcli):
    Path("a.pgw").write_text("1\n0\n0\n-1\n9\n9\n")
    Path("a.prj").write_text(rasterio.CRS.from_epsg(32633).to_wkt(version="WKT1_ESRI"))
    srcli(CUBIC, write_image("a.png"))
    with rasterio.open("a_x2.png") as result:
        assert result.crs.to_epsg() == 32633


@pytest.mark.parametrize("bands", [1, 3])
def test_sixteen_bits_stay_sixteen(srcli, bands):
    values = make_imagery(12, 12, bands, "uint16")
    srcli(CUBIC, write_raster("a.png", values, driver="PNG", crs=None, transform=None))
    np.testing.assert_array_equal(read_raster("a_x2.png"), upscale_values(values, "bicubic"))
    assert list_names() == ["a.png", "a_x2.png"]


@pytest.mark.parametrize(("suffix", "world"), [("png", "pgw"), ("jpg", "jgw"), ("bmp", "bpw"), ("webp", "wpw")])
def test_world_files_are_rescaled(srcli, suffix, world):
    Path(f"a.{world}").write_bytes(b"6\r\n0\r\n0\r\n-6\r\n103\r\n197\r\n")
    srcli(f"{CUBIC} -s 3", write_image(f"a.{suffix}"))
    assert [float(term) for term in Path(f"a_x3.{world}").read_text().split()] == [2, 0, 0, -2, 101, 199]


def test_auxiliary_georeferencing_is_rescaled(srcli):
    srcli(CUBIC, write_raster("a.png", make_imagery(12, 12), driver="PNG"))
    with rasterio.open("a.png") as source, rasterio.open("a_x2.png") as result:
        assert (result.crs, result.bounds, result.shape) == ("EPSG:32633", source.bounds, (24, 24))


def test_a_georeferenced_palette_stays_a_palette(srcli):
    Image.open(write_image("rgb.png")).quantize(5).save("a.png")
    Path("a.pgw").write_text("1\n0\n0\n-1\n0\n0\n")
    srcli(f"{CUBIC} a.png")
    assert Image.open("a_x2.png").mode == "P"
    np.testing.assert_array_equal(read_as_displayed("a_x2.png"), repeat_pixels(read_as_displayed("a.png"), 2))


def test_oversized_images_are_rejected_before_processing(srcli, monkeypatch):
    assert "16383" in srcli(CUBIC, write_image("wide.webp", make_imagery(2, 9000)), status=1).err
    monkeypatch.setattr(pillow, "MAX_DECODED_PIXELS", 100)
    assert "tiled GeoTIFF" in srcli(CUBIC, write_image("a.png"), status=1).err
