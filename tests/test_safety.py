"""Protection of existing files, failures on full disks and truncated inputs, and resuming."""

import json
import resource
import shutil
import signal
import subprocess
import sys
from contextlib import closing, contextmanager
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import rasterio.shutil
from helpers import list_names, make_imagery, read_masks, read_raster, write_image, write_raster
from products import write_sentinel

from srcli import SrcliError, upscale
from srcli.inference.config import InferenceConfig
from srcli.jobs.job import Job, JobRun
from srcli.jobs.options import UpscaleOptions
from srcli.jobs.output_paths import JobPaths
from srcli.jobs.provenance import InputFiles
from srcli.jobs.sources import SourcePool
from srcli.raster.paths import GEOTIFF
from srcli.runtime.distributed import SINGLE_PROCESS

BICUBIC_COMMAND = "upscale in.tif -m bicubic -o out.tif"


@contextmanager
def limit_file_size(size):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def run_and_interrupt(srcli, command, after):
    write, calls = JobRun.write_tile, iter(range(after))

    def count_and_write(*arguments):
        if next(calls, None) is None:
            raise KeyboardInterrupt
        write(*arguments)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(JobRun, "write_tile", count_and_write)
        srcli(command, status=130)


def test_an_existing_output_needs_overwrite_and_an_input_is_never_replaced(srcli):
    before = write_raster("in.tif", make_imagery(8, 8)).read_bytes()
    Path("out.tif").write_text("mine")
    assert "--overwrite" in srcli(BICUBIC_COMMAND, status=1).err
    assert Path("out.tif").read_text() == "mine"
    Path("link.tif").symlink_to("in.tif")
    rasterio.shutil.copy("in.tif", "in.vrt", driver="VRT")
    for source, target in [("in.tif", "in.tif"), ("link.tif", "in.tif"), ("in.vrt", "in.tif"), ("in.tif", ".")]:
        assert "never overwritten" in srcli(f"upscale {source} -o {target} --overwrite", status=1).err
    assert Path("in.tif").read_bytes() == before


def test_the_sidecars_of_other_images_are_preserved(srcli):
    write_image("a.jpg")
    Path("a.wld").write_text("1\n0\n0\n-1\n0\n0\n")
    srcli("upscale a.jpg -m bicubic -o a.tif")
    assert Path("a.wld").exists()


@pytest.mark.parametrize(
    "options", ["", "--cog", "--co COMPRESS=NONE", *(f"--format {name}" for name in ("png", "jpg", "bmp", "webp"))]
)
@pytest.mark.parametrize("size_fraction", [0.5, 0.999])
def test_a_full_disk_leaves_the_existing_output_unchanged(srcli, options, size_fraction):
    write_raster("in.tif", make_imagery(300, 300))
    command = f"upscale in.tif -m bicubic --overwrite {options}"
    output = Path(srcli(command).out.strip())
    original_bytes = output.read_bytes()
    with limit_file_size(int(size_fraction * len(original_bytes))):
        assert "srcli: in.tif" in srcli(command, status=1).err
    assert output.read_bytes() == original_bytes
    srcli(command)
    assert not list(Path().glob(".*"))


def test_a_full_disk_during_the_header_of_a_masked_geotiff_is_an_error(srcli):
    write_raster("in.tif", make_imagery(8, 8), lambda dataset: dataset.write_mask(np.tri(8, 8, dtype=bool)))
    with limit_file_size(100), pytest.raises(SrcliError, match="could not be written"):
        upscale("in.tif", model="bicubic")
    assert list_names() == ["in.tif"]


def test_a_job_that_cannot_fit_is_refused(srcli, monkeypatch):
    write_raster("in.tif", make_imagery(300, 300))
    write_raster("empty.tif", np.zeros((3, 300, 300), "uint8"))
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=100_000))
    assert "100 kB are free" in srcli(BICUBIC_COMMAND, status=1).err
    assert "2 outputs need" in srcli("upscale in.tif empty.tif -o out", status=1).err
    assert list_names() == ["empty.tif", "in.tif"]
    srcli("upscale empty.tif -m bicubic")


@pytest.mark.parametrize(
    ("name", "driver"), [("in.tif", "COG"), ("in.jpg", "JPEG"), ("in.png", "PNG"), ("in.jp2", "JP2OpenJPEG")]
)
def test_a_truncated_input_gives_no_output(srcli, name, driver):
    rasterio.shutil.copy(write_raster("whole.tif", make_imagery(200, 200)), name, driver=driver)
    Path(name).write_bytes(Path(name).read_bytes()[: Path(name).stat().st_size * 2 // 3])
    assert f"srcli: {name}: " in srcli(f"upscale {name} -m bicubic -o out.tif", status=1).err
    assert not Path("out.tif").exists()


@pytest.mark.parametrize("layout", [{}, {"tiled": True}, {"tiled": True, "compress": "deflate"}, {"compress": "lzw"}])
def test_a_truncated_input_gives_no_output_with_threaded_decoding(srcli, layout):
    path = write_raster("in.tif", make_imagery(1030, 1030, 1), **layout)
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3])
    assert "damaged or truncated" in srcli(BICUBIC_COMMAND, status=1).err
    assert not Path("out.tif").exists()


def test_a_second_process_cannot_write_a_locked_output(srcli):
    write_raster("in.tif", make_imagery(8, 8))
    sources = SourcePool(UpscaleOptions(InferenceConfig.from_name("bicubic")))
    paths = JobPaths("in.tif", Path("out.tif"), GEOTIFF)
    with closing(Job(paths, sources, InputFiles([]))) as first, closing(JobRun(first, SINGLE_PROCESS)):
        assert "another run" in srcli(BICUBIC_COMMAND, status=1).err
        assert first.output.work_directory.exists()
    srcli(BICUBIC_COMMAND)


@pytest.mark.parametrize("output", ["out.tif", "out.png"])
def test_an_interrupted_scene_resumes_to_the_same_pixels(srcli, output):
    write_raster(
        "in.tif", make_imagery(260, 2100, 1), lambda dataset: dataset.write_mask(np.tri(260, 2100, 2000, bool))
    )
    srcli(f"upscale in.tif -m bicubic -o whole-{output}")
    command = f"upscale in.tif -m bicubic -o {output}"
    run_and_interrupt(srcli, command, after=4)
    run_and_interrupt(srcli, command, after=7)
    assert not Path(output).exists()
    assert "11 of 18 tiles" in srcli(command).err
    for load in (read_raster, read_masks):
        np.testing.assert_array_equal(load(output), load(f"whole-{output}"))
    assert not list(Path().glob(".*"))


@pytest.mark.parametrize("change", ["input", "--scale 3", "--nodata 9", "--model drdan-lite"])
def test_a_changed_job_is_not_resumed(srcli, change):
    write_raster("in.tif", make_imagery(9, 800))
    run_and_interrupt(srcli, BICUBIC_COMMAND, after=2)
    if change == "input":
        write_raster("in.tif", make_imagery(9, 800, start=5))
    command = BICUBIC_COMMAND if change == "input" else f"{BICUBIC_COMMAND} {change}"
    assert "Resuming" not in srcli(command).err
    srcli(f"{command} -o whole.tif")
    np.testing.assert_array_equal(read_raster("out.tif"), read_raster("whole.tif"))


@pytest.mark.parametrize("suffix", ["part", "journal"])
@pytest.mark.parametrize(("damage", "resumed_count"), [("emptied", 0), ("zeroed", 0), ("cut", 2), ("one bit", 2)])
def test_a_damaged_tile_is_recomputed(srcli, suffix, damage, resumed_count):
    write_raster("in.tif", make_imagery(9, 800))
    srcli(f"{BICUBIC_COMMAND} -o whole.tif")
    run_and_interrupt(srcli, BICUBIC_COMMAND, after=3)
    (path,) = Path().glob(f".*/*.{suffix}")
    data = path.read_bytes()
    flipped = data[:-9] + bytes([data[-9] ^ 1]) + data[-8:]
    path.write_bytes({"emptied": b"", "cut": data[:-9], "zeroed": bytes(len(data)), "one bit": flipped}[damage])
    messages = srcli(BICUBIC_COMMAND).err
    assert f"{resumed_count} of 4 tiles" in messages if resumed_count else "Resuming" not in messages
    np.testing.assert_array_equal(read_raster("out.tif"), read_raster("whole.tif"))


def test_a_killed_run_resumes(srcli):
    write_raster("in.tif", make_imagery(9, 2000))
    srcli(f"{BICUBIC_COMMAND} -o whole.tif")
    script = (
        "import time; from srcli.cli.main import main; from srcli.jobs.sinks import PartSink\n"
        "write = PartSink.write\n"
        "def write_and_block(self, index, encoded):\n"
        "    write(self, index, encoded)\n"
        "    if index == 2: print(flush=True); time.sleep(60)\n"
        "PartSink.write = write_and_block; main()"
    )
    with subprocess.Popen([sys.executable, "-c", script, *BICUBIC_COMMAND.split()], stdout=subprocess.PIPE) as run:
        run.stdout.readline()
        run.send_signal(signal.SIGKILL)
    assert not Path("out.tif").exists()
    assert "Resuming" in srcli(BICUBIC_COMMAND).err
    np.testing.assert_array_equal(read_raster("out.tif"), read_raster("whole.tif"))


@pytest.mark.parametrize("source", ["in.tif", "product --bands B11,B04,SCL"])
def test_any_grid_and_cutline_resume_to_the_same_pixels(srcli, source):
    write_raster("in.tif", make_imagery(360, 360, 1, "int16"))
    if "product" in source:
        write_sentinel("product", size=360)
    ring = [(500_700, 4_000_000), (503_600, 3_999_000), (500_900, 3_996_400), (500_700, 4_000_000)]
    Path("area.json").write_text(json.dumps({"type": "Polygon", "coordinates": [ring]}))
    command = f"upscale {source} -m bicubic --resolution 6 --dtype float32 --cutline area.json"
    srcli(f"{command} -o whole.tif")
    run_and_interrupt(srcli, f"{command} -o out.tif", after=6)
    assert "6 of 9 tiles" in srcli(f"{command} -o out.tif").err
    for load in (read_raster, read_masks):
        np.testing.assert_array_equal(load("out.tif"), load("whole.tif"))
