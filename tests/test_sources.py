"""Finding and opening images: in directories, in archives and on servers."""

import gzip
import signal
import subprocess
import tarfile
import time
import zipfile
from pathlib import Path

import numpy as np
import pytest
import rasterio
import rasterio.shutil
import tifffile
from helpers import COMMAND, list_names, make_imagery, write_image, write_raster
from PIL import Image, features

from srcli.errors import SrcliError, UsageError, redact_secrets
from srcli.raster.discovery import find_images, is_single_image
from srcli.raster.factory import open_raster
from srcli.raster.paths import GEOTIFF, JPEG, derive_output_name
from srcli.raster.writers.output import WriteOptions

CUBIC = "upscale -m bicubic"
WORLD_FILE = "10\n0\n0\n-10\n500005\n3999995\n"


def read_pixels(name):
    with open_raster(name) as reader:
        return reader.read().data


def write_zip(name, *files):
    with zipfile.ZipFile(name, "w") as archive:
        for file in files:
            archive.write(file)


def test_find_images_lists_only_files_that_open():
    values = make_imagery(16, 16, 1)
    for name, driver in {
        "a.tif": "GTiff",
        "b.asc": "AAIGrid",
        "c.dat": "ENVI",
        "d.gpkg": "GPKG",
        "e.zarr": "Zarr",
    }.items():
        write_raster(f"in/{name}", values, driver=driver)
    write_image("in/f.jfif", format="JPEG"), write_zip("in/g.zip", "in/a.tif"), write_zip("in/h.zip", "in/c.hdr")
    Path("in/points.csv").write_text("0,0,1\n1,0,2\n0,1,3\n1,1,4\n"), Path("in/notes").write_text("x")
    found = list(find_images(Path("in")))
    assert sorted(path.name for path in found) == ["a.tif", "b.asc", "c.dat", "d.gpkg", "e.zarr", "f.jfif", "g.zip"]
    assert all(map(is_single_image, found))
    assert not any(map(is_single_image, ["in", "in/notes", "in/c.hdr", "in/h.zip"]))
    for path in found:
        assert path.suffix == ".jfif" or np.array_equal(read_pixels(path)[:1], values)


@pytest.mark.parametrize(
    ("source", "name"),
    [("d/a.JPG", "a.JPG"), ("a.jp2", "a.tif"), ("https://u:p@127.0.0.1/a%20b.png?sig=1/2", "a b.png"),
     ("a.tar.gz", "a.tif"),
     ('NETCDF:"d/a.nc":rain', "a_rain.tif"), ("S2.SAFE/MTD_MSIL2A.xml", "S2.tif"), ("L8_MTL.txt", "L8.tif")],
)  # fmt: skip
def test_output_name_is_derived_from_any_source(source, name):
    assert derive_output_name(source)[0] == name


def test_an_archive_of_one_image_opens_with_its_sidecars():
    write_image("a.jpg"), Path("a.jgw").write_text(WORLD_FILE), Path("a.prj").write_text("EPSG:32633")
    write_zip("a.zip", "a.jpg", "a.jgw", "a.prj")
    with tarfile.open("a.tar.gz", "w:gz") as archive:
        for name in ("./a.jpg", "./a.jgw", "./a.prj"):
            archive.add(name)
    for name in ("a.zip", "a.tar.gz"):
        with open_raster(name) as reader, open_raster("a.jpg") as unpacked:
            assert reader.metadata.georeference == unpacked.metadata.georeference
            assert np.array_equal(reader.read().data, unpacked.read().data)
    Path("b.tif.gz").write_bytes(gzip.compress(write_raster("b.tif", make_imagery(8, 8)).read_bytes()))
    assert np.array_equal(read_pixels("b.tif.gz"), make_imagery(8, 8))
    assert len(list_names()) == 7


@pytest.mark.skipif(not features.check("avif"), reason="this Pillow has no AVIF")
def test_avif_opens():
    assert np.array_equal(read_pixels(write_image("a.avif")).transpose(1, 2, 0), Image.open("a.avif"))


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [("a.heic", b"\0\0\0\x18ftypheic" + bytes(99), "HEIC"), ("a.hdf", b"\x0e\x03\x13\x01" + bytes(99), "HDF4"),
     ("a.tif", b"", "empty"), ("a.tif", b"<html>", "login page"),
     ("a.tif", b"text", "no format"), ("a.zip", b"PK\3\4", "archive")],
)  # fmt: skip
def test_unreadable_file_error_names_the_cause(name, content, cause):
    Path(name).write_bytes(content)
    with pytest.raises(SrcliError, match=cause):
        open_raster(name)


def test_multipage_tiff_requires_a_page_number():
    pages = make_imagery(40, 40, 5) // np.arange(1, 6, dtype="uint8")[:, None, None]
    tifffile.imwrite("a.tif", pages)
    with pytest.raises(SrcliError, match=r"5 pages.*GTIFF_DIR:2:"):
        open_raster("a.tif")
    assert all(np.array_equal(read_pixels(f"GTIFF_DIR:{page + 1}:a.tif")[0], pages[page]) for page in range(5))
    tifffile.imwrite("b.tif", pages[0]), tifffile.imwrite("b.tif", pages[0, :4, :4], append=True)
    assert np.array_equal(read_pixels("b.tif"), pages[:1])


def test_nested_vrt_lists_all_source_files():
    write_raster("a.tif", make_imagery(8, 8))
    for name, source in {"inner.vrt": "GTIFF_DIR:1:a.tif", "outer.vrt": "inner.vrt"}.items():
        Path(name).write_text(
            '<VRTDataset rasterXSize="8" rasterYSize="8"><VRTRasterBand dataType="Byte" band="1">'
            f"<SimpleSource><SourceFilename>{source}</SourceFilename></SimpleSource></VRTRasterBand></VRTDataset>"
        )
    with open_raster("outer.vrt") as reader:
        assert {Path(file).name for file in reader.files} == {"outer.vrt", "inner.vrt", "a.tif"}


def test_input_named_like_a_sidecar_is_not_deleted(srcli):
    write_raster("q.tif.ovr", make_imagery(8, 8))
    assert "never overwritten" in srcli(f"{CUBIC} q.tif.ovr -o q.tif --overwrite", status=1).err
    assert list_names() == ["q.tif.ovr"]


@pytest.mark.parametrize(
    ("other", "world"), [("site.tiff", "site.tfw"), ("SITE.TIFF", "site.tfw"), ("site.dat", "site.wld")]
)
def test_world_file_of_another_image_is_not_overwritten(srcli, other, world):
    write_raster("a.tif", make_imagery(8, 8)), Path(other).touch(), Path(world).write_text(WORLD_FILE)
    srcli(f"{CUBIC} a.tif -o site.tif")
    srcli(f"{CUBIC} a.tif -o site.tif --overwrite --co TFW=YES", status=int(world == "site.tfw"))
    assert Path(world).read_text() == WORLD_FILE


def test_creation_options_are_checked_without_an_image():
    for format, options in [(None, {"COMPRESS": "JPEG"}), (GEOTIFF, {"PREDICTOR": "3"}), (None, {"QUALITY": "80"})]:
        WriteOptions(creation_options=options).validate(format)
    for format, options in [(None, {"COMPRES": "LZW"}), (GEOTIFF, {"COMPRESS": "RAR"}), (JPEG, {"QUALITY": "0"})]:
        with pytest.raises(UsageError, match="`co`"):
            WriteOptions(creation_options=options).validate(format)


def test_remote_image_equals_local_image(server):
    exif = Image.Exif()
    exif[274] = 6
    for name in ("a.jpg", "a.png", "a.tif", "a.bmp", *["a.avif"] * features.check("avif")):
        path = write_image(f"www/{name}", exif=exif)
        assert np.array_equal(read_pixels(f"{server.url}/{name}?v=1"), read_pixels(path))
    write_image("www/b.jpg"), Path("www/b.jgw").write_text(WORLD_FILE), Path("www/b.prj").write_text("EPSG:32633")
    with open_raster(f"{server.url}/b.jpg") as remote, open_raster("www/b.jpg") as local:
        assert remote.metadata == local.metadata
    write_zip("www/d.zip", "www/a.png", "www/a.jpg")
    with pytest.raises(SrcliError, match="download it"):
        open_raster(f"{server.url}/d.zip")
    write_zip("www/c.zip", write_raster("c.tif", make_imagery(8, 8)))
    assert np.array_equal(read_pixels(f"{server.url}/c.zip"), make_imagery(8, 8))


@pytest.fixture
def remote(server, monkeypatch):
    monkeypatch.setenv("GDAL_HTTP_RETRY_DELAY", "0.01")
    write_raster("www/a.tif", make_imagery(600, 600), tiled=True)
    return f"{server.url}/a.tif".replace("://", "://me:hunter2@") + "?sig=hunter3"


@pytest.mark.parametrize("start", ["", "ok ok"])
def test_http_503_is_retried_and_then_reported(srcli, remote, start):
    Path("www/failures").write_text(f"{start} 503 503 503")
    assert np.array_equal(read_pixels(remote), make_imagery(600, 600))
    Path("www/failures").write_text(f"{start} 503 ...")
    stderr = srcli(CUBIC, remote + "0", status=1).err
    assert ("503" in stderr, "damaged" in stderr, "hunter" in stderr) == (True, False, False)
    Path("www/failures").unlink()
    assert np.array_equal(read_pixels(remote + "0"), make_imagery(600, 600))


def test_stalled_request_times_out(srcli, remote, monkeypatch):
    monkeypatch.setenv("GDAL_HTTP_LOW_SPEED_TIME", "1")
    Path("www/failures").write_text("stall ...")
    assert "could not be fetched" in srcli(CUBIC, remote, status=1).err


def test_sigint_interrupts_a_stalled_request(remote, monkeypatch):
    monkeypatch.setenv("GDAL_HTTP_LOW_SPEED_TIME", "600")
    Path("www/failures").write_text("stall ...")
    with subprocess.Popen([*COMMAND, *CUBIC.split(), remote]) as process:
        while process.poll() is None and not Path("www/stalled").exists():
            time.sleep(0.05)
        process.send_signal(signal.SIGINT)
        assert process.wait() == 130


def test_secrets_are_redacted_in_output_tags(srcli, remote):
    write_raster(
        "a.tif", make_imagery(8, 8), lambda dataset: dataset.update_tags(FROM=remote, PAGE="https://x.test/p?id=7")
    )
    for suffix in ("tif", "png"):
        srcli(f"{CUBIC} a.tif -o out/a.{suffix}")
        assert rasterio.open(f"out/a.{suffix}").tags()["PAGE"] == "https://x.test/p?id=7"
    assert not any(b"hunter" in path.read_bytes() for path in Path("out").iterdir())


@pytest.mark.parametrize(
    "text",
    ["https://me:hunter@2@h/a.tif", "(a.tif?sv=1&sig=hunter%2B: failed)",
     "/vsicurl?url=http%3A%2F%2Fme%3Ahunter%40h%2Fa",
     'NETCDF:"https://h/a.nc?t=hunter":rain', "PG:dbname=a password='my hunter'"],
)  # fmt: skip
def test_secrets_are_redacted_in_any_url_syntax(text):
    assert "hunter" not in redact_secrets(text) + str(SrcliError(text))


def test_gzip_suffix_is_matched_in_any_case():
    Path("a.TIF.GZ").write_bytes(gzip.compress(write_raster("in/a.tif", make_imagery(8, 8)).read_bytes()))
    assert np.array_equal(read_pixels("a.TIF.GZ"), make_imagery(8, 8))
    assert Path("a.TIF.GZ") in find_images(Path())


def test_half_float_geotiff_is_written_as_float32(srcli):
    values = make_imagery(16, 16, 1).astype("float32")
    values[:, :2] = -9999
    write_raster("a.tif", values, nodata=-9999, NBITS=16)
    srcli(f"{CUBIC} a.tif -o b.tif")
    with rasterio.open("b.tif") as dataset:
        assert dataset.dtypes == ("float32",)
        assert np.array_equal(dataset.read_masks(1).any(1), np.arange(32) >= 4)
        assert dataset.read(1)[4:].mean() == pytest.approx(values[:, 2:].mean(), abs=0.5)
