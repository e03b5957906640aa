"""`srcli prepare`: pairs, splits and updates."""

import json
from pathlib import Path

import numpy as np
import rasterio
import rasterio.shutil
from helpers import (
    list_names,
    make_imagery,
    read_masks,
    read_raster,
    write_image,
    write_images,
    write_raster,
)
from hypothesis import given
from hypothesis import strategies as st

from srcli.data.splits import extend_splits


def test_prepare_makes_georeferenced_pairs_split_by_source(srcli):
    write_images("in", count=3, size=50)
    values = make_imagery(96, 144, 5, "uint16")
    values[:, :52, :48] = 0
    write_raster("in/scene.tif", values)
    Path("in/broken.png").write_text("no")
    completed = srcli("prepare in -o set --chip 48 --val-share 0.5")
    assert "broken.png" in completed.err
    assert "Skipped 1 of 9" in completed.err
    entries = json.loads(Path("set/manifest.json").read_text())["entries"]
    assert len({(entry["source"], entry["split"]) for entry in entries}) == 4
    assert {entry["split"] for entry in entries} == {"train", "val"}
    assert list_names("set/hr") == list_names("set/x3") == sorted(entry["file"] for entry in entries)
    assert (read_masks("set/hr/scene@48_0.tif") > 0).sum() == 5 * 44 * 48
    assert (read_masks("set/x3/scene@48_0.tif") > 0).sum() == 5 * 14 * 16
    np.testing.assert_array_equal(read_raster("set/hr/scene@48_96.tif"), values[:, 48:, 96:])
    with rasterio.open("set/x3/scene@48_96.tif") as lr:
        assert (lr.shape, lr.dtypes[0]) == ((16, 16), "uint16")
        assert tuple(lr.bounds) == (500_960, 3_999_040, 501_440, 3_999_520)


def test_prepare_rewrites_only_missing_or_changed_chips(srcli):
    write_images("in", count=3, size=48)
    srcli("prepare in -o set -s 2")
    inode = Path("set/x2/0.png").stat().st_ino
    Path("set/x2/1.png").unlink()
    changed = write_image("in/2.png", make_imagery(48, 48, start=7))
    srcli("prepare in -o set -s 3")
    assert Path("set/x2/0.png").stat().st_ino == inode
    assert list_names("set/x2") == list_names("set/x3") == ["0.png", "1.png", "2.png"]
    np.testing.assert_array_equal(read_raster("set/hr/2.png"), read_raster(changed))
    assert "--degradation bicubic" in srcli("prepare in -o set --degradation box", status=1).err
    assert "not a prepared set" in srcli("prepare set/hr -o in", status=1).err


def read_splits(directory):
    return {
        entry["file"]: entry["split"] for entry in json.loads(Path(directory, "manifest.json").read_text())["entries"]
    }


@given(st.lists(st.sets(st.integers(0, 30), min_size=1), min_size=2, max_size=5), st.integers(0, 9))
def test_no_chip_ever_changes_its_split(history, seed):
    splits = {}
    for images in history:
        positions = {str(image): [f"@{chip}" for chip in range(1 + image % 3)] for image in images}
        before, splits = splits, extend_splits(splits, positions, 0.2, seed)
        assert all(splits[source] == assigned for source, assigned in before.items())
        assert all(list(splits[source]) == chip_positions for source, chip_positions in positions.items())


def test_prepare_updates_changed_sources_and_keeps_the_split(srcli):
    write_images("in", count=8, size=24)
    write_raster("parts/a.tif", make_imagery(48, 24))
    rasterio.shutil.copy("parts/a.tif", "in/mosaic.vrt", driver="VRT")
    command = "prepare in -o set -s 2 --chip 24 --val-share 0.4"
    srcli(command)
    before = read_splits("set")
    Path("in/3.png").rename("3.png")
    write_images("in/added", count=6, size=24)
    write_raster("parts/a.tif", changed := make_imagery(48, 24, start=50))
    write_image("set/hr/mine.png")
    srcli(command)
    assert list_names("set/hr") == sorted([*read_splits("set"), "mine.png"])
    assert "3.png" not in list_names("set/x2")
    np.testing.assert_array_equal(read_raster("set/hr/mosaic@24_0.tif"), changed[:, 24:])
    Path("3.png").rename("in/3.png")
    srcli(command)
    assert before.items() <= read_splits("set").items()
    assert {split for file, split in read_splits("set").items() if "added" in file} == {"train", "val"}
    assert "--val-share 0.4" in srcli("prepare in -o set --chip 24", status=1).err


def test_prepare_applies_the_nodata_option(srcli):
    values = make_imagery(24, 24, 1, "int16")
    values[:, :6] = 77
    write_raster("a.tif", values)
    srcli("prepare a.tif -o set -s 2 --nodata 77")
    np.testing.assert_array_equal(read_masks("set/x2/a.tif")[0].all(1), np.arange(12) >= 3)


def test_a_prepared_set_scores_as_its_sources_do(srcli):
    write_images("in", count=2, size=50)
    srcli("prepare in -o set -s 3 --val-share 0 --degradation noise")
    prepared, direct = (
        json.loads(srcli(f"eval --data {data} -m bicubic --json").out)
        for data in ("set", "in -s 3 --degradation noise")
    )
    assert [(row["scale"], row["psnr"]) for row in prepared] == [(row["scale"], row["psnr"]) for row in direct]
