"""`srcli eval` and `srcli train` with the guided model."""

import json
from pathlib import Path
from statistics import mode

import numpy as np
import pytest
from affine import Affine
from helpers import read_raster, write_raster
from test_guided import make_bands, make_pan_and_colors, simulate_sensor, write_scene

import srcli as library
from srcli.models.registry import find_model
from srcli.training import guided_pairs


def test_eval_scores_each_lr_band(srcli):
    write_scene("scene.tif", 120)
    rows = library.evaluate("scene.tif", model="guided", degradation="dsen2")
    assert [(row["band"], row["ratio"]) for row in rows] == [("4", 2), ("5", 2)]
    assert all(row["gain"] == pytest.approx(20 * np.log10(row["bicubic_rmse"] / row["rmse"])) for row in rows)
    assert min(row["gain"] for row in rows) > 3
    assert "mean" in srcli("eval --data scene.tif -m guided").out
    for option in ("--scale 2", "--degradation jpeg", "-m sensor"):
        srcli(f"eval --data scene.tif -m guided {option}", status=2)


def test_training_learns_and_its_weights_sharpen(srcli):
    # Blue explains red and green only partly, so the regression leaves a residual to learn.
    colors, _ = make_bands(240)
    write_raster(
        "scenes/one.tif",
        np.concatenate([colors[2:], simulate_sensor(reference := colors[:2])]).round().astype("uint16"),
    )
    run = library.train("scenes", model="guided", steps=60, patch=10, batch=8, val_every=10, output="run")
    scores = np.genfromtxt("run/log.csv", delimiter=",", names=True)["psnr"]
    assert scores[-1] > scores[0] + 0.02 and find_model(run["weights"]).card.takes_guides
    srcli("upscale scenes/one.tif -o sharp.tif -m", run["weights"])
    before, after = (np.square(read_raster(name)[1:] - reference).mean() for name in ("scenes/one.tif", "sharp.tif"))
    assert after < before / 10
    assert "--degradation" in srcli("train --model guided --data scenes --degradation box", status=2).err


def write_pair(size):
    pan, colors = make_pan_and_colors(size)
    for name, values, size in ("ms", simulate_sensor(colors, 3)[:, ::3, ::3], 3), ("pan", pan, 1):
        write_raster(f"pair/{name}.tif", values.round().astype("uint16"), transform=Affine(size, 0, 5e5, 0, -size, 4e6))


def test_eval_takes_a_guide(srcli):
    write_pair(240)
    rows = library.evaluate("pair/ms.tif", guide="pair/pan.tif", bands="3,1")
    assert [(row["model"], row["ratio"]) for row in rows] == [("guided", 3)] * 2
    assert min(row["gain"] for row in rows) > 3
    assert [row["band"] for row in rows] == ["3", "1"]
    output = srcli("eval --data pair --guide pair/pan.tif --json")
    assert [row["data"] for row in json.loads(output.out)] == ["ms.tif"] * 3 and "skipped" not in output.err
    for arguments in ("--data pair -m sensor", "--data pair -m bicubic", "--data pair/pan.tif", ""):
        assert "--guide" in srcli(f"eval --guide pair/pan.tif {arguments}", status=2).err


def test_training_takes_a_guide_and_resumes_with_it(srcli, monkeypatch):
    write_pair(384)
    ratios, pair = [], guided_pairs._build_pair
    monkeypatch.setattr(
        guided_pairs, "_build_pair", lambda grid, *rest: ratios.append(grid.rows.step) or pair(grid, *rest)
    )
    run = library.train("pair", guide="pair/pan.tif", steps=2, patch=8, batch=2, output="run")
    card = find_model(run["weights"]).card
    assert card.takes_guides and "--guide" in card.command and mode(ratios[-8:]) == 3
    assert library.train(resume=True, steps=3, output="run")["steps"] == 3
    Path("pair/pan.tif").rename("moved.tif")
    assert "pan.tif: no such file" in srcli("train --resume --steps 4 -o run", status=1).err
    assert "--guide" in srcli("train --resume -o run --guide moved.tif", status=2).err
    assert "--guide" in srcli("train --data pair --guide moved.tif -m drdan-lite", status=2).err
