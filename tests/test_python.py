"""`import srcli`"""

import json
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from helpers import ROOT, make_imagery, read_raster, write_image, write_images, write_raster

from srcli import BatchError, SrcliError, check, upscale, upscale_array
from srcli.models import loading


def test_the_call_and_the_command_give_the_same_file_and_record(srcli):
    write_raster("in.tif", make_imagery(20, 70))
    printed = json.loads(srcli("upscale in.tif --model drdan --scale 3 --json").out)
    Path("in_x3.tif").rename("command.tif")
    assert upscale(Path("in.tif"), model="drdan", scale=3) == printed
    assert Path("in_x3.tif").read_bytes() == Path("command.tif").read_bytes()
    assert upscale("in.tif", scale=3, skip_existing=True) is None
    assert check("in.tif", model="bicubic").keys() == json.loads(srcli("check in.tif -m bicubic --json").out).keys()


def test_a_loop_loads_its_model_once_and_threads_may_share_it(monkeypatch):
    shutil.copy(ROOT / "weights" / "sensor-lite-x2.safetensors", "mine.safetensors")
    loads, load = [], loading.load_network
    monkeypatch.setattr(loading, "load_network", lambda model: loads.append(model) or load(model))
    chips = [make_imagery(8, 8 + 20 * start, start=start) for start in range(16)]
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(lambda chip: upscale_array(chip, model="mine.safetensors"), chips))
    for chip, result in zip(chips, results, strict=True):
        np.testing.assert_array_equal(result, upscale_array(chip, model="mine.safetensors"))
    assert len(loads) == 1


def test_a_directory_reports_each_output_and_raises_at_the_end(capfd):
    write_images("in", count=3, size=20)
    Path("in/1.png").write_text("not an image")
    events = []
    with pytest.raises(BatchError, match="1 of 3") as raised:
        upscale("in", "out", model="bicubic", progress=events.append)
    assert [record["output"] for record in raised.value.records] == ["out/0.png", "out/2.png"]
    assert [event.record for event in events if event.record] == raised.value.records
    assert [event.error for event in events if event.error] == raised.value.errors
    assert events[-1].done == events[-1].total == 3
    assert capfd.readouterr() == ("", "")


def test_errors_name_parameters():
    upscale(write_image("a.png"), model="bicubic")
    with pytest.raises(SrcliError, match=r"`overwrite(=True)?`"):
        upscale("a.png", model="bicubic")


def test_importing_and_calling_leave_the_process_as_it_was():
    write_raster("in.tif", make_imagery(9, 600, 1), crs=None, transform=None)
    script = """
import logging, sys, threading, warnings
filters = list(warnings.filters)
import srcli
assert "torch" not in sys.modules
srcli.upscale("in.tif", "first.png", model="bicubic")
assert warnings.filters == filters

import PIL.Image, rasterio.env, torch
logging.basicConfig(level=logging.INFO)
logging.getLogger("srcli").setLevel(logging.WARNING)
torch.set_num_threads(3)
def get_settings():
    fresh = []
    (thread := threading.Thread(target=lambda: fresh.append(torch.get_num_threads()))).start(), thread.join()
    cache, random = rasterio.env.get_gdal_config("GDAL_CACHEMAX"), torch.get_rng_state().tolist()
    return PIL.Image.MAX_IMAGE_PIXELS, cache, list(warnings.filters), torch.get_num_threads(), fresh, random
before = get_settings()
lite = {"model": "sensor-lite"}
calls = [threading.Thread(target=srcli.upscale, args=("in.tif", f"{n}.tif"), kwargs=lite) for n in "ab"]
[call.start() for call in calls], [call.join() for call in calls]
assert get_settings() == before and before[0]
"""
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (process.stderr, process.stdout, process.returncode) == ("", "", 0)
    np.testing.assert_array_equal(read_raster("a.tif"), read_raster("b.tif"))


def test_the_manuals_examples_run():
    write_raster("scene.tif", make_imagery(48, 48))
    write_images("photos", count=2, size=48)
    examples = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "python.md").read_text(), re.DOTALL)
    assert len(examples) >= 5
    exec("\n".join(examples), {})
