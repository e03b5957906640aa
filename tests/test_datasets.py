"""Named datasets: downloads and splits."""

import bz2
import hashlib
import io
import json
import shutil
import tarfile
import threading
from contextlib import nullcontext
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import pytest
from helpers import (
    write_image,
    write_images,
)
from hypothesis import given
from hypothesis import strategies as st

from srcli.data import catalog, download
from srcli.data.catalog import DATASET_SPECS
from srcli.data.splits import split_windows
from srcli.errors import SrcliError
from srcli.progress import Reporter


def redirect_downloads(server, monkeypatch, name):
    """Replace the URLs and checksums of the dataset `name` with those of the files on `server`."""
    files = [Path("www", Path(url).name.replace("%20", " ")) for url in DATASET_SPECS[name].downloads]
    downloads = {f"{server.url}/{file.name}": f"md5:{hashlib.md5(file.read_bytes()).hexdigest()}" for file in files}
    monkeypatch.setitem(DATASET_SPECS, name, replace(DATASET_SPECS[name], downloads=downloads))


def list_scored_images(srcli, options):
    completed = srcli(f"eval -m bicubic -s 2 --csv scores.csv {options}")
    return [Path(line.split(",")[0]).name for line in Path("scores.csv").read_text().splitlines()[1:]], completed


def test_nwpu_downloads_once(srcli, server, monkeypatch):
    for name in ("positive image set/001.jpg", "negative image set/002.jpg"):
        write_image(f"zip/NWPU VHR-10 dataset/{name}")
    shutil.make_archive("www/NWPU VHR-10 dataset", "zip", "zip")
    redirect_downloads(server, monkeypatch, "nwpu")
    images, completed = list_scored_images(srcli, "--dataset nwpu")
    assert images == ["001.jpg"]
    assert all(text in completed.err for text in ("MB", "research only"))
    assert "not the 650 test images" in completed.out
    sent = server.bytes_sent
    list_scored_images(srcli, "--dataset nwpu")
    assert server.bytes_sent == sent > 0


def test_ucmerced_is_split_by_number_and_is_the_default_training_data(srcli, server, monkeypatch):
    for number in ("00", "49", "50", "99"):
        write_image(f"zip/UCMerced_LandUse/Images/beach/beach{number}.tif")
    shutil.make_archive("www/UCMerced_LandUse", "zip", "zip")
    redirect_downloads(server, monkeypatch, "ucmerced")
    for copy in ("", "--data zip", "--data zip/UCMerced_LandUse/Images/beach"):
        assert list_scored_images(srcli, f"--dataset ucmerced {copy}")[0] == ["beach50.tif", "beach99.tif"]
    assert [path.name for path in DATASET_SPECS["ucmerced"].select_images(Path("zip"), "train").values()] == [
        "beach00.tif",
        "beach49.tif",
    ]
    assert srcli("train --set blocks=1 --steps 1 --batch 1 --patch 8").out == "runs/drdan-x2/best.safetensors\n"


def test_cowc_scores_a_fixed_sample_of_test_patches(srcli, server, monkeypatch):
    monkeypatch.setattr(catalog, "COWC_SAMPLE_SIZE", 5)
    monkeypatch.setitem(DATASET_SPECS, "cowc", replace(DATASET_SPECS["cowc"], test_image_count=5))
    patch, rows = write_image("patch.png").read_bytes(), []
    for url in list(DATASET_SPECS["cowc"].downloads)[1:]:
        site = Path(url).stem.removeprefix("COWC_Detection_")
        with tarfile.open(f"www/{Path(url).name}", "w:bz2") as archive:
            for name in (
                f"{site}/test/car.{site}.1.png",
                f"{site}/test/neg.{site}.2.png",
                f"{site}/train/car.{site}.3.png",
            ):
                member = tarfile.TarInfo(name)
                member.size = len(patch)
                archive.addfile(member, io.BytesIO(patch))
                rows += [f"{name} 1\n"] * ("/test/" in name)
        # Parallel compressors write several bzip2 streams.
        content = bz2.decompress((path := Path("www", Path(url).name)).read_bytes())
        path.write_bytes(bz2.compress(content[:1000]) + bz2.compress(content[1000:]))
    Path("www/COWC_test_list_detection.txt.bz2").write_bytes(bz2.compress("".join(rows).encode()))
    redirect_downloads(server, monkeypatch, "cowc")
    table = json.loads(srcli("eval --dataset cowc --json").out)
    assert [(row["model"], row["scale"], row["images"]) for row in table] == [
        (m, s, 5) for s in (2, 3, 4) for m in ("bicubic", "drdan")
    ]
    assert table[1]["published_psnr"] == 36.236
    for archive in Path("www").glob("*.tbz"):
        shutil.unpack_archive(archive, "copy", "bztar", filter="data")
    assert list_scored_images(srcli, "--dataset cowc --data copy")[0] == list_scored_images(srcli, "--dataset cowc")[0]


@pytest.mark.parametrize(("is_served", "cause"), [(True, "checksum"), (False, "HTTP 404")])
def test_a_failed_download_points_to_the_data_option(srcli, server, monkeypatch, is_served, cause):
    archive = Path("www/UCMerced_LandUse.zip")
    archive.write_text("as published")
    redirect_downloads(server, monkeypatch, "ucmerced")
    archive.write_text("altered") if is_served else archive.unlink()
    message = srcli("eval --dataset ucmerced", status=1).err
    assert cause in message
    assert "--data DIR" in message


def test_a_download_survives_dropped_connections_and_requests_no_byte_twice(monkeypatch):
    body, offsets = np.random.default_rng(0).bytes(5 << 16), []

    class FlakyHandler(BaseHTTPRequestHandler):
        def do_GET(self):
            offsets.append(start := int(self.headers.get("Range", "bytes=0-")[6:-1]))
            self.send_response(503 if len(offsets) == 2 else 206 if start else 200)
            self.send_header("Content-Length", str(len(body) - start))
            self.end_headers()
            self.wfile.write(body[start : start + (2 << 16)] * (len(offsets) != 2))

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(download, "RETRY_DELAYS", (0, 0))
    with HTTPServer(("127.0.0.1", 0), FlakyHandler) as flaky:
        threading.Thread(target=flaky.serve_forever, args=[0.01]).start()
        downloads = {f"http://127.0.0.1:{flaky.server_port}/a.bin": f"md5:{hashlib.md5(body).hexdigest()}"}
        spec = replace(DATASET_SPECS["nwpu"], downloads=downloads)
        try:
            assert (download.download_dataset("a", spec, "test", Reporter()) / "a.bin").read_bytes() == body
            assert offsets == [0, 2 << 16, 2 << 16, 4 << 16]
            monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=len(body)))
            with pytest.raises(SrcliError, match="needs 688 kB"):
                download.download_dataset("b", spec, "test", Reporter())
        finally:
            flaky.shutdown()
    assert not Path("cache/a/a.bin").exists()


@pytest.mark.parametrize(
    ("name", "files", "expected"),
    [
        ("nwpu", ["001.jpg"], None),
        ("nwpu", ["positive image set/001.jpg"], None),
        ("nwpu", ["positive image set/001.jpg", "negative image set/001.jpg"], "negative image set/001.jpg"),
        ("cowc", ["car.1.png"], None),
        ("div2k", ["0800.png", "0800x2.png", "0801.png"], "0800.png"),
    ],
)
def test_a_named_dataset_never_trains_on_its_test_images(name, files, expected):
    for file in files:
        write_image(f"copy/{file}")
    with nullcontext() if expected else pytest.raises(SrcliError, match="train split"):
        assert list(DATASET_SPECS[name].select_images(Path("copy"), "train")) == [expected]


def test_a_dataset_with_no_split_is_not_both_trained_and_scored_on(srcli):
    write_images("copy", count=2, size=24)
    options = "--data copy -m srcnn --set width=4 --steps 1 --batch 1 --patch 8 -o run"
    assert "only a test split" in srcli(f"train --dataset set5 {options}", status=2).err
    srcli(f"train --dataset aid {options}")
    assert "no test split" in srcli("eval --dataset aid --data copy -m run/best.safetensors", status=2).err


def test_datasets_without_a_download_name_their_homepage_and_open_from_a_local_copy(srcli):
    assert "github.com" in srcli("eval --dataset set5", status=1).err
    for name in ("2/img_001_SRF_2_HR", "2/img_001_SRF_2_LR", "2/img_001_SRF_2_ScSR", "3/img_001_SRF_3_HR"):
        write_image(f"data/Set5/image_SRF_{name}.png")
    write_image("data/Set14/image_SRF_2/img_009_SRF_2_HR.png")
    assert list_scored_images(srcli, "--dataset set5 --data data")[0] == ["img_001_SRF_2_HR.png"]
    # Urban100's copies for x2 are half the size of the originals.
    for scale in (2, 4):
        write_image(f"data/Urban100/image_SRF_{scale}/img_001_SRF_{scale}_HR.png")
    assert list_scored_images(srcli, "--dataset urban100 --data data")[0] == ["img_001_SRF_4_HR.png"]


class RowRange(NamedTuple):
    top: int
    height: int

    def slice_rows(self, start, stop):
        return RowRange(self.top + start, stop - start)


@given(st.lists(st.integers(10, 200), min_size=2, max_size=24))
def test_every_row_of_guided_windows_is_in_exactly_one_split(heights):
    windows = [RowRange(1000 * index, height) for index, height in enumerate(heights)]
    training, validation = split_windows(windows, min_height=10)

    def list_rows(ranges):
        return sorted(row for top, height in ranges for row in range(top, top + height))

    assert list_rows(training + validation) == list_rows(windows)
    assert min(window.height for window in training) >= 10 <= min(window.height for window in validation)
