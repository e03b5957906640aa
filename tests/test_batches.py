"""Batches: directories, file lists, output paths and pipes."""

import json
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest
import rasterio.shutil
from affine import Affine
from helpers import (
    COMMAND,
    UTM,
    list_names,
    make_imagery,
    read_raster,
    repeat_pixels,
    write_image,
    write_images,
    write_raster,
)

from srcli import BatchError, upscale
from srcli.inference import executor
from srcli.jobs import sources

BICUBIC_COMMAND = "upscale -m bicubic"


def make_tree():
    for name in ("in/a.PNG", "in/sub/[b] é.jpg", "in/.hidden.png", "in/.git/c.png"):
        write_image(name)
    write_raster("in/sub/d.TIF", make_imagery(8, 8))
    Path("in/notes.txt").write_text("no image")
    Path("in/sub/d.TIF.aux.xml").write_text("<PAMDataset/>")
    return ["a.PNG", "sub/[b] é.jpg", "sub/d.TIF"]


def test_the_worker_limit_is_chosen_for_each_file(monkeypatch):
    for name, bands in {"a": 3, "b": 3, "c": 200, "e": 3}.items():
        write_raster(f"in/{name}.tif", make_imagery(8, 8, bands, "uint16"))
    Path("in/d.tif").write_text("no image")
    monkeypatch.setattr(executor, "get_available_memory", lambda: 1 << 20)
    limits, allocate_workers = [], executor.reserve_workers
    monkeypatch.setattr(
        executor, "reserve_workers", lambda *arguments: limits.append(arguments[2]) or allocate_workers(*arguments)
    )
    with pytest.raises(BatchError) as raised:
        upscale("in", "out", model="bicubic")
    assert (len(raised.value.records), len(raised.value.errors), limits) == (4, 1, [16, 1, 16])


def test_a_tree_is_mirrored_and_a_rerun_ignores_its_outputs(srcli):
    images = make_tree()
    assert srcli(f"{BICUBIC_COMMAND} in -o in/out").out.splitlines() == [f"in/out/{name}" for name in images]
    srcli(f"{BICUBIC_COMMAND} in -o in/out --overwrite")
    assert list_names("in/out") == images
    Path("in/out/a.PNG").unlink()
    assert srcli(f"{BICUBIC_COMMAND} in -o in/out --skip-existing").out == "in/out/a.PNG\n"


@pytest.mark.parametrize("extension", ["tif", "png", "jpg"])
@pytest.mark.parametrize("origin", ["another size", "the same size", "made from another image"])
def test_a_rerun_of_a_glob_replaces_only_its_own_output(srcli, extension, origin):
    first, second = f"a.{extension}", f"a_x2.{extension}"
    srcli(BICUBIC_COMMAND, write_image(first))
    assert srcli(f"{BICUBIC_COMMAND} {first} {second} --overwrite").out == f"{second}\n"
    if origin == "made from another image":
        srcli(
            f"{BICUBIC_COMMAND} --overwrite -o {second}", write_image(f"b.{extension}", make_imagery(24, 32, start=9))
        )
    else:
        write_image(second, make_imagery(9, 9) if origin == "another size" else repeat_pixels(make_imagery(24, 32), 2))
    original_bytes = Path(second).read_bytes()
    assert "never overwritten" in srcli(f"{BICUBIC_COMMAND} {first} {second} --overwrite", status=1).err
    assert Path(second).read_bytes() == original_bytes


def test_what_another_input_reads_is_never_replaced(srcli):
    write_raster("new/a.tif", make_imagery(8, 8))
    before = write_raster("t/a.tif", make_imagery(9, 9)).read_bytes()
    rasterio.shutil.copy("t/a.tif", "m.vrt", driver="VRT")
    assert "never overwritten" in srcli(f"{BICUBIC_COMMAND} new/a.tif m.vrt -o t --overwrite", status=1).err
    assert Path("t/a.tif").read_bytes() == before


@pytest.mark.parametrize(
    "arguments", [[""], ["a.png", "-o", ""], ["a.png", "-o", "s3://bucket/x.tif"], ["a.png", "-o", "/vsis3/b/x.tif"]]
)
def test_an_empty_name_and_a_remote_output_are_refused(srcli, arguments):
    write_image("a.png")
    srcli(BICUBIC_COMMAND, *arguments, status=2)
    assert [path.name for path in Path().iterdir()] == ["a.png"]


def test_a_bad_creation_option_fails_once(srcli):
    for name in "abc":
        write_raster(f"in/{name}.tif", make_imagery(8, 8))
    assert srcli(f"{BICUBIC_COMMAND} in --co COMPRES=LZW", status=2).err.count("srcli:") == 1


def test_images_in_a_directory_equal_the_same_images_alone(srcli):
    write_images("in", count=3, size=20)
    srcli("upscale -m drdan-lite in")
    srcli("upscale -m drdan-lite in/1.png -o alone.png")
    np.testing.assert_array_equal(read_raster("in_x2/1.png"), read_raster("alone.png"))


def test_a_shared_output_is_refused_before_any_work(srcli):
    write_image("in/a.png"), write_image("in/b.png"), write_image("in/b.jpg")
    assert "would both become" in srcli(f"{BICUBIC_COMMAND} in -o out --format png", status=2).err
    assert not Path("out").exists()


def test_one_bad_file_does_not_stop_the_rest(srcli):
    write_images("in", count=3, size=20)
    Path("in/1.png").write_bytes(Path("in/1.png").read_bytes()[:200])
    Path("in/\x1b[31mempty.tif").touch()
    result = srcli(f"{BICUBIC_COMMAND} in -o out --json", status=1)
    assert [json.loads(line)["output"] for line in result.out.splitlines()] == ["out/0.png", "out/2.png"]
    assert "in/1.png: is damaged" in result.err
    assert "\x1b" not in result.err
    assert sorted(path.name for path in Path("out").iterdir()) == ["0.png", "2.png"]


def test_a_dry_run_writes_nothing(srcli):
    make_tree()
    result = srcli(f"{BICUBIC_COMMAND} in -o out -s 3 --dry-run")
    assert result.out.startswith("out/a.PNG  96 x 72, 3 x uint8, about ")
    assert "3 to write" in result.err
    assert not Path("out").exists()


def test_names_from_a_list(srcli):
    images = make_tree()
    all_names = [str(path) for path in (Path("in"), *sorted(Path("in").rglob("*")))]
    lines, quoted = "\r\n".join(all_names) + "\r\n\r\n", "".join(f'"{name}" \n' for name in all_names)
    encoded_lists = "\0".join(all_names).encode(), lines.encode("utf-8-sig"), lines.encode("utf-16"), quoted.encode()
    for index, data in enumerate(encoded_lists):
        Path("list").write_bytes(data)
        srcli(f"{BICUBIC_COMMAND} --files-from list -o out{index}")
        assert list_names(f"out{index}") == images


def test_a_list_in_a_legacy_code_page_is_refused(srcli):
    write_image("café.png")
    Path("list").write_bytes("café.png".encode("cp1252"))
    assert "save the list as UTF-8" in srcli(f"{BICUBIC_COMMAND} --files-from list -o out", status=2).err


def test_a_listed_directory_stands_for_its_images_unless_some_of_them_are_listed(srcli):
    write_images("in/all", count=2, size=8), write_images("in/some", count=2, size=8)
    Path("list").write_text("in/all\nin/some\nin/some/1.png\n")
    srcli(f"{BICUBIC_COMMAND} --files-from list -o out")
    assert list_names("out") == ["all/0.png", "all/1.png", "some/1.png"]


def test_an_image_through_a_pipe():
    source = write_raster("a.tif", make_imagery(8, 8)).read_bytes()
    piped = subprocess.run(
        [*COMMAND, *BICUBIC_COMMAND.split(), "-", "-o", "-"], input=source, capture_output=True, check=True
    )
    Path("b.tif").write_bytes(piped.stdout)
    assert read_raster("b.tif").shape == (3, 16, 16)
    assert b"\x1b" not in piped.stderr


def test_a_closed_pipe_prints_no_error():
    write_images("in", count=3, size=20)
    reader, writer = os.pipe()
    os.close(reader)
    process = subprocess.run([*COMMAND, *BICUBIC_COMMAND.split(), "in", "-q"], stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert process.stderr == b""
    assert [path.name for path in Path("in_x2").iterdir()] == ["0.png"]


def test_a_stacked_directory_is_written_next_to_it_and_guided_needs_guides(srcli):
    write_raster("bands/hr.tif", make_imagery(16, 16, 1))
    write_raster("bands/wide.tif", make_imagery(8, 8, 1), transform=UTM["transform"] * Affine.scale(2))
    assert srcli(f"{BICUBIC_COMMAND} bands --stack").out == "bands_10m.tif\n"
    assert "--guide" in srcli("upscale bands/hr.tif -m guided", status=1).err


@pytest.mark.parametrize(("input", "expected_names"), [("in/a.tif", ["in/a.tif"]), ("in", ["in/a.tif", "in/b.tif"])])
def test_each_input_is_opened_once_and_closed(monkeypatch, input, expected_names):
    for name in expected_names:
        write_raster(name, make_imagery(8, 8))
    upscale(input, model="bicubic", resolution=5)
    opened_names, closed_names, open_raster = [], [], sources.open_raster

    def open_and_record(name, options):
        opened_names.append(name)
        reader = open_raster(name, options)
        close = reader.close
        reader.close = lambda: (closed_names.append(name), close())
        return reader

    monkeypatch.setattr(sources, "open_raster", open_and_record)
    for options in ({"overwrite": True}, {"skip_existing": True}):
        upscale(input, model="bicubic", resolution=5, **options)
        assert opened_names == sorted(closed_names)
        assert opened_names == expected_names
        opened_names.clear()
        closed_names.clear()
