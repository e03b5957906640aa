"""What users stored must open in every later release. Never regenerate a sample; a new format gets a new directory."""

import json
import shutil
from pathlib import Path

import pytest

VERSIONS = sorted((Path(__file__).parent / "formats").iterdir())
EXPECTED_PSNR = {"1": 44.4, "2": 44.33, "3": 44.55}


@pytest.mark.parametrize("stored", VERSIONS, ids=lambda path: path.name)
def test_stored_sets_weights_and_runs_open(srcli, stored):
    shutil.copytree(stored, ".", dirs_exist_ok=True)
    rows = json.loads(srcli("eval --data set -m run/best.safetensors --precision fp32 --json").out)
    assert [row["psnr"] for row in rows] == pytest.approx([47.6, EXPECTED_PSNR[stored.name]], abs=0.05)
    srcli("train --resume -o run")
    assert [line.split(",")[0] for line in Path("run/log.csv").read_text().split()] == ["step", "50", "60"]
    shutil.copytree("set/hr", "in")
    shutil.copy("in/0.png", "in/00.png")
    srcli("prepare in -o set -s 2")
    entries = json.loads(Path("set/manifest.json").read_text())["entries"]
    assert [entry["file"] for entry in entries if entry["split"] == "val"] == ["1.png"]
