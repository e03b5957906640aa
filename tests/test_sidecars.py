"""A sidecar is absent only if it is not found."""

from pathlib import Path

import numpy as np
import pytest
import rasterio
from helpers import make_imagery, make_rpcs, write_image, write_raster

from srcli.errors import SrcliError
from srcli.raster.env import configure_raster_libraries
from srcli.raster.factory import open_raster

SIDECARS = {"a.jgw": "a.jpg", "b.tif.msk": "b.tif", "c.RPB": "c.tif", "d.png.aux.xml": "d.png"}


@pytest.fixture(autouse=True)
def rasters(monkeypatch, tmp_path, request):
    monkeypatch.setenv("GDAL_HTTP_MAX_RETRY", "0")
    if "server" in request.fixturenames:
        request.getfixturevalue("server")
    directory, values = tmp_path / "www", make_imagery(8, 8)
    write_image(directory / "a.jpg"), (directory / "a.jgw").write_text("10 0 0 -10 5 5")
    with rasterio.Env(GDAL_TIFF_INTERNAL_MASK=False):
        write_raster(directory / "b.tif", values, lambda dataset: dataset.write_mask(np.eye(8, dtype=bool)))
    write_raster(directory / "c.tif", values, crs=None, transform=None, rpcs=make_rpcs(), PROFILE="BASELINE")
    write_raster(directory / "d.png", values, driver="PNG")
    with configure_raster_libraries():
        yield


def read_header(name):
    with open_raster(name) as reader:
        metadata = reader.stored_metadata
        return metadata.transform, metadata.has_mask, bool(metadata.georeference.rpcs)


@pytest.mark.parametrize("sidecar", SIDECARS)
def test_failed_request_for_a_sidecar_is_an_error(server, sidecar):
    url, expected = f"{server.url}/{SIDECARS[sidecar]}", read_header(f"www/{SIDECARS[sidecar]}")
    for status in ("500", "403", "500-on-get", "page"):
        Path("www/statuses").write_text(f"{sidecar} {status}")
        with pytest.raises(SrcliError, match=f"sidecar {sidecar}"):
            read_header(url)
    # S3 answers 403 for a missing key unless the bucket may be listed.
    for status in ("404", "403"):
        Path("www/statuses").write_text(f"* {status}")
        assert read_header(url) == expected


def test_stalled_sidecar_is_an_error_unless_sidecars_are_disabled(server, monkeypatch):
    monkeypatch.setenv("GDAL_HTTP_TIMEOUT", "1")
    Path("www/statuses").write_text("b.tif.msk stall")
    with pytest.raises(SrcliError, match=r"sidecar b\.tif\.msk"):
        read_header(f"{server.url}/b.tif")
    monkeypatch.setenv("GDAL_DISABLE_READDIR_ON_OPEN", "EMPTY_DIR")
    assert read_header(f"{server.url}/b.tif")[1] is False


def test_sidecars_of_a_signed_url_are_read_or_refused(server):
    assert read_header(f"{server.url}/a.jpg?sig=1") == read_header("www/a.jpg")
    for sidecar in list(SIDECARS)[1:]:
        with pytest.raises(SrcliError, match=f"sidecar {sidecar}, which GDAL does not read"):
            read_header(f"{server.url}/{SIDECARS[sidecar]}?sig=1")
    # A signature for the raster alone is refused for every other name.
    write_raster("www/e.tif", make_imagery(8, 8)), Path("www/statuses").write_text("* 403")
    assert read_header(f"{server.url}/e.tif?sig=1") == read_header("www/e.tif")


def test_server_that_sends_a_page_for_missing_files(server):
    write_raster("www/e.tif", make_imagery(8, 8)), Path("www/statuses").write_text("* page")
    assert read_header(f"{server.url}/e.tif") == read_header("www/e.tif")


@pytest.mark.parametrize("sidecar", SIDECARS)
def test_truncated_sidecar_is_an_error(sidecar):
    path = Path("www", sidecar)
    path.write_bytes(path.read_bytes()[: 7 if sidecar == "a.jgw" else 40])
    with pytest.raises(SrcliError, match=sidecar):
        read_header(f"www/{SIDECARS[sidecar]}")


def test_mask_sidecar_of_a_jpeg_is_read():
    write_image("www/e.jpg", make_imagery(8, 8)), Path("www/b.tif.msk").rename("www/e.jpg.msk")
    assert read_header("www/e.jpg")[1] is True


def test_empty_world_file_is_an_error():
    Path("www/a.jgw").write_text("")
    with pytest.raises(SrcliError, match=r"a\.jgw"):
        read_header("www/a.jpg")
