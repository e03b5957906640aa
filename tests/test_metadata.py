"""Georeferencing, EXIF and color metadata, as other programs store them."""

import struct
from pathlib import Path

import numpy as np
import pytest
import rasterio
import rasterio.shutil
import tifffile
from helpers import compute_psnr, list_names, make_imagery, read_raster, write_image, write_raster
from PIL import Image, ImageCms, PngImagePlugin
from rasterio.crs import CRS
from rasterio.warp import Resampling, reproject

from srcli.raster import factory
from srcli.raster.factory import open_raster

CUBIC = "upscale -m bicubic"
WORLD_FILE = "10\n0\n0\n-10\n500005\n3999995\n"
WKT = CRS.from_epsg(32633).to_wkt(version="WKT1_ESRI")
KEYWORDS = "Projection UTM\nZone 33\nDatum WGS84\nSpheroid WGS84\nUnits METERS\nParameters\n"
TAB_FILE = """!table
!version 300
Definition Table
  Type "RASTER"
  (500000,4000000) (0,0) Label "a",
  (500320,4000000) (32,0) Label "b",
  (500320,3999760) (32,24) Label "c"
  CoordSys Earth Projection 8, 104, "m", 15, 0, 0.9996, 500000, 0
"""
XMP = (
    b'<x:xmpmeta xmlns:x="adobe:ns:meta/"><d:frame xmlns:d="urn:d" d:GimbalYawDegree="12.5" '
    b'd:CalibratedFocalLength="%d" d:DewarpData="2020-01-02;%s,-0.25"/></x:xmpmeta>'
)


@pytest.mark.parametrize("options", ["", "--cog"])
@pytest.mark.parametrize(
    "crs", ["EPSG:32613+4979", "EPSG:8857", "+proj=ob_tran +o_proj=longlat +o_lon_p=0 +o_lat_p=40 +lon_0=10 +R=6371229"]
)
def test_a_crs_that_geotiff_cannot_hold_is_kept(srcli, crs, options):
    srcli(f"{CUBIC} {options}", write_raster("a.tif", make_imagery(8, 8), crs=crs))
    with rasterio.open("a.tif") as source, rasterio.open("a_x2.tif") as result:
        assert source.crs
        assert (result.crs, result.bounds) == (source.crs, source.bounds)


def test_an_epoch_and_class_attributes_are_kept(srcli):
    fields = "".join(
        f'<FieldDefn index="{index}"><Name>{name}</Name><Type>{kind}</Type><Usage>{usage}</Usage></FieldDefn>'
        for index, (name, kind, usage) in enumerate([("Value", 0, 5), ("Count", 0, 1), ("Crop", 2, 2)])
    )
    table = (
        f'<GDALRasterAttributeTable>{fields}<Row index="0"><F>1</F><F>77</F><F>rye</F></Row></GDALRasterAttributeTable>'
    )
    write_raster("a.tif", make_imagery(8, 8, 1))
    Path("a.tif.aux.xml").write_text(
        '<PAMDataset><SRS coordinateEpoch="2021.3">EPSG:9000</SRS>'
        f'<PAMRasterBand band="1">{table}</PAMRasterBand></PAMDataset>'
    )
    srcli(f"{CUBIC} a.tif")
    rasterio.shutil.copy("a_x2.tif", "seen.vrt", driver="VRT")
    displayed = Path("seen.vrt").read_text()
    assert ('coordinateEpoch="2021.3"' in displayed, "<F>rye</F>" in displayed, "<F>77</F>" in displayed) == (
        True,
        True,
        False,
    )


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    ("image", "sidecars"),
    [
        ("A.JPG", {"A.JGW": WORLD_FILE, "A.PRJ": WKT}),
        ("a.png", {"a.pgw": WORLD_FILE.replace("\n", ",0\n") + "\nmade by hand", "a.prj": KEYWORDS}),
        ("a.tif", {"a.tfw": WORLD_FILE, "a.prj": "EPSG:32633\n"}),
        ("a.jpg", {"a.tab": TAB_FILE}),
        ("a.png", {"a.TAB": TAB_FILE}),
    ],
)
def test_georeferencing_sidecars_are_read_in_any_encoding(srcli, image, sidecars, encoding):
    for name, text in sidecars.items():
        Path(name).write_text(text, encoding=encoding, newline="\r\n")
    with rasterio.open(srcli(CUBIC, write_image(image)).out.strip()) as result:
        assert result.crs.to_epsg() == 32633
        assert tuple(result.bounds) == pytest.approx((500_000, 3_999_760, 500_320, 4_000_000))


@pytest.mark.parametrize(("name", "text"), [("a.pgw", "1\n2\n"), ("a.pgw", "0\n" * 6), ("a.prj", "somewhere")])
def test_invalid_sidecar_error_names_the_file(srcli, name, text):
    Path("a.pgw").write_text(WORLD_FILE), Path(name).write_text(text)
    assert name in srcli(CUBIC, write_image("a.png"), status=1).err


def warp_raster(path):
    target, grid = np.zeros((15, 15), "float32"), rasterio.Affine(0.01, 0, 10.15, 0, -0.01, 49.9)
    with rasterio.open(path) as swath:
        georeference = {
            "dst_crs": "EPSG:4326",
            "dst_transform": grid,
            "SRC_METHOD": "GEOLOC_ARRAY",
            "XSCALE": 1,
            "YSCALE": 1,
        }
        return reproject(rasterio.band(swath, 1), target, resampling=Resampling.bilinear, **georeference)[0]


def test_geolocation_arrays_are_rescaled(srcli, monkeypatch):
    rows, columns = np.mgrid[:40, :40]
    unreferenced = {"crs": None, "transform": None}
    write_raster("x.tif", (10 + columns / 100 + rows / 500)[None], **unreferenced)
    write_raster("y.tif", (50 - rows / 100)[None], **unreferenced)
    arrays = {"X_DATASET": "x.tif", "Y_DATASET": "y.tif", "X_BAND": 1, "Y_BAND": 1, "SRS": CRS.from_epsg(4326).wkt}
    arrays |= {"PIXEL_OFFSET": 0, "LINE_OFFSET": 0, "PIXEL_STEP": 1, "LINE_STEP": 1}
    ramp = (100 + 10 * rows + columns)[None].astype("float32")
    write_raster("a.tif", ramp, lambda dataset: dataset.update_tags(ns="GEOLOCATION", **arrays), **unreferenced)
    srcli(f"{CUBIC} a.tif -o out/")
    expected = warp_raster("a.tif")
    monkeypatch.chdir("out")
    assert expected.min() > 100
    np.testing.assert_allclose(warp_raster("a.tif"), expected, atol=0.5)
    assert "never overwritten" in srcli(f"{CUBIC} a.tif -o ../x.tif --overwrite", status=1).err


@pytest.mark.parametrize(
    ("source", "target"),
    [("a.jpg", "b.jpg"), ("a.tif", "b.tif"), ("located.jpg", "b.jpg"), ("a.jpg", "b.tif"), ("a.tif", "b.png")],
)
def test_exif_and_xmp_are_rescaled(srcli, source, target):
    exif, xmp = Image.Exif(), XMP % (3000, b"3000,3001,-2,4")
    exif[271], exif[0x8825] = "Acme", {1: "N", 2: (1.0, 2.0, 3.0)}
    exif[0x8769] = {0x920A: 8.8, 0xA20E: 4000.0, 0xA20F: 4000.0, 0xA002: 32, 0xA003: 24}
    if source.endswith("tif"):
        exif[700] = xmp
    Path("located.jgw").write_text(WORLD_FILE)
    srcli(CUBIC, write_image(source, exif=exif.tobytes(), xmp=xmp), "-o", target)
    with Image.open(target) as result:
        preserved = result.getexif()
        assert (preserved[271], preserved.get_ifd(0x8825)) == ("Acme", {1: "N", 2: (1, 2, 3)})
        assert preserved.get_ifd(0x8769) == pytest.approx(
            {0x920A: 8.8, 0xA20E: 8000, 0xA20F: 8000, 0xA002: 64, 0xA003: 48}
        )
        assert result.info["xmp"].rstrip(b"\0") == XMP % (6000, b"6000,6002,-4,8")
    assert read_raster(target).shape == (3, 48, 64)


@pytest.mark.parametrize("suffix", ["png", "jpg", "webp", "tif"])
def test_output_has_provenance_tags(srcli, suffix):
    with open_raster(srcli(CUBIC, write_image(f"a.{suffix}")).out.strip()) as result:
        assert result.stored_metadata.tags[""]["SRCLI_MODEL"] == "bicubic"


@pytest.mark.parametrize("kind", ["4 bits", "2 bits", "premultiplied", "turned", "inverted"])
def test_tiff_display_transforms_are_applied(srcli, kind):
    displayed = make_imagery(24, 32)
    pixels = displayed.transpose(1, 2, 0)
    if kind.endswith("bits"):
        step = 255 // (2 ** int(kind[0]) - 1)
        write_raster("a.tif", displayed[:1] // step, nbits=int(kind[0]), crs=None, transform=None)
        displayed = displayed[:1] // step * step
    elif kind == "premultiplied":
        tifffile.imwrite(
            "a.tif", np.dstack([pixels // 3, pixels[..., 0] * 0 + 85]), photometric="rgb", extrasamples=[1]
        )
        displayed = displayed // 3 * 3
    elif kind == "turned":
        tifffile.imwrite(
            "a.tif", np.rot90(pixels) * np.uint16(257), photometric="rgb", extratags=[(274, "H", 1, 6, True)]
        )
        displayed = displayed * np.uint16(257)
    else:
        displayed = displayed[:1] * np.uint16(200)
        tifffile.imwrite("a.tif", 65535 - displayed[0], photometric="miniswhite")
    with open_raster("a.tif") as reader:
        np.testing.assert_array_equal(reader.read().data[:3], displayed)
    srcli(f"{CUBIC} a.tif")
    assert abs(read_raster("a_x2.tif")[:3].mean() / displayed.mean() - 1) < 0.01


@pytest.mark.parametrize("depth", ["uint8", "uint16"])
def test_a_png_keeps_its_gamma_and_printed_size(srcli, depth):
    chunks = PngImagePlugin.PngInfo()
    chunks.add(b"gAMA", struct.pack(">I", 100_000))
    srcli(CUBIC, write_image("a.png", make_imagery(24, 32, 1, depth), pnginfo=chunks, dpi=(300, 300)))
    info = Image.open("a_x2.png").info
    assert (info["gamma"], info["dpi"]) == (1, pytest.approx((600, 600), abs=0.1))


def test_gamma_becomes_an_icc_profile_in_other_formats(srcli):
    chunks = PngImagePlugin.PngInfo()
    chunks.add(b"gAMA", struct.pack(">I", 100_000))
    srcli(CUBIC, write_image("a.png", np.full((3, 8, 8), 55, "uint8"), pnginfo=chunks), "-o", "b.jpg")
    Path("b.icc").write_bytes(Image.open("b.jpg").info["icc_profile"])
    expected_display = ImageCms.profileToProfile(Image.open("b.jpg"), "b.icc", ImageCms.createProfile("sRGB"))
    assert np.mean(expected_display) == pytest.approx(128, abs=1)


@pytest.mark.parametrize(("suffix", "bands"), [("jpg", 3), ("jpg", 1), ("png", 3), ("png", 4)])
def test_streamed_image_equals_in_memory_image(srcli, monkeypatch, suffix, bands):
    source = write_image(f"a.{suffix}", make_imagery(140, 300, bands), dpi=(100, 100), subsampling=0)
    srcli(CUBIC, source, "-o", f"whole.{suffix}")
    monkeypatch.setattr(factory, "MAX_IN_MEMORY_PIXELS", 0)
    monkeypatch.setattr(factory, "PillowReader", None)
    srcli(CUBIC, source, "-o", f"streamed.{suffix}")
    whole, streamed = Image.open(f"whole.{suffix}"), Image.open(f"streamed.{suffix}")
    assert compute_psnr(np.array(streamed), np.array(whole) + 1e-3) > (100 if suffix == "png" else 45)
    assert (streamed.info["dpi"], len(list_names())) == (whole.info["dpi"], 3)
    source.write_bytes(source.read_bytes()[: source.stat().st_size * 3 // 4])
    assert "truncated" in srcli(CUBIC, source, status=1).err
