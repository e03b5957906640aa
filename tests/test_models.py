"""Shipped models, weights files and their cards."""

import json
import runpy
import shutil
import subprocess
import sys
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from helpers import ROOT, SAMPLE, compute_psnr, make_imagery, make_metadata, read_raster, to_batch, upscale_values
from safetensors.torch import load_file, save_file

import srcli as library
from srcli.data.degradations import DEGRADATIONS, degrade_raster
from srcli.errors import UsageError
from srcli.models.card import ModelCard, read_card
from srcli.models.loading import BACKEND_CACHE_SIZE, BASELINES, load_backend, load_network, save_network
from srcli.models.registry import WEIGHTS_DIRECTORY, find_model, find_models, list_models
from srcli.raster.data import RasterData

SHIPPED = [(model.name, model.scale) for model in list_models() if model.path and not model.takes_guides]


@pytest.mark.parametrize(("name", "scale"), SHIPPED)
def test_each_shipped_model_beats_bicubic_and_has_a_full_card(name, scale):
    reference = make_imagery(144, 144, start=100)
    degradation = DEGRADATIONS["ortho" if find_model(name, scale).takes_dates else "bicubic"]
    lr = degrade_raster(RasterData(reference), make_metadata(reference), scale, degradation, 0).data
    assert (
        compute_psnr(upscale_values(lr, name, scale), reference)
        > compute_psnr(upscale_values(lr, "bicubic", scale), reference) + 0.1
    )
    card = find_model(name, scale).card
    assert all([card.settings, card.halo, card.degradation, card.training_data, card.terms, card.recipe])


@pytest.mark.parametrize("name", ["drdan", "drdan-lite", "gammnet"])
def test_networks_equal_the_reference(shared, name):
    model = find_model(name, 3)
    reference = runpy.run_path(shared / "reference" / "networks.py")["NETWORKS"][name](3)
    reference.load_state_dict(load_file(model.path))
    images = to_batch(make_imagery(21, 30))
    torch.testing.assert_close(load_network(model)(images), reference(images), atol=1e-5, rtol=0)


def test_listing_and_help_do_not_import_torch():
    script = (
        "import sys; from srcli.cli.main import build_app\n"
        "for a in ('models', '--help'): build_app([a])([a], standalone_mode=False)\n"
    )
    process = subprocess.run(
        [sys.executable, "-c", script + "print('torch' in sys.modules)"], capture_output=True, text=True
    )
    assert "gammnet" in process.stdout
    assert process.stdout.endswith("False\n")


def test_listing_as_json(srcli):
    rows = json.loads(srcli("models --json").out)
    assert rows == library.list_models()
    assert {(row["name"], row["scale"]) for row in rows if row["ready"]} > set(SHIPPED)
    assert {row["name"] for row in rows if not row["ready"]} <= {"guided"} | {
        baseline.__name__.lower() for baseline in BASELINES
    }


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ("-m drdn", "drdan, drdan-lite, gammnet"),
        ("-m edsr", "srcli train"),
        ("--device tpu", "cuda:N"),
    ],
)
def test_invalid_choice_lists_the_valid_ones(srcli, options, expected_message):
    assert expected_message in srcli(f"upscale {options} -o out.tif", SAMPLE, status=2).err


def test_weights_file_determines_the_scale(srcli):
    shutil.copy(WEIGHTS_DIRECTORY / "drdan-lite-x3.safetensors", "mine.safetensors")
    with pytest.raises(UsageError, match="upscales by 3"):
        find_model("mine.safetensors", 2)
    srcli("upscale -m mine.safetensors -o out.tif", SAMPLE)
    assert read_raster("out.tif").shape == (3, 1200, 1200)


@pytest.mark.parametrize(
    ("change", "expected_message"),
    [({"format": 3}, "upgrade srcli"), ({"halo": -1}, "damaged"), ({"settings": {"blocks": 3}}, "do not fit")],
)
def test_invalid_card_error_names_the_cause(srcli, change, expected_message):
    model = find_model("drdan-lite")
    card = json.loads(model.card.to_header()["srcli"]) | change
    save_file(load_file(model.path), "bad.safetensors", {"srcli": json.dumps(card)})
    assert expected_message in srcli("upscale -m bad.safetensors -o out.tif", SAMPLE, status=1).err


def test_a_file_that_is_not_weights_is_refused(srcli):
    Path("model.pt").write_bytes(b"PK not weights")
    assert "safetensors" in srcli("upscale -m model.pt", SAMPLE, status=1).err
    Path("cut.safetensors").write_bytes(find_model("drdan-lite").path.read_bytes()[:-9])
    assert "truncated" in srcli("upscale -m cut.safetensors -o out.tif", SAMPLE, status=1).err


def test_the_wheel_holds_everything_and_runs_outside_the_checkout():
    for name in ("srcli", "weights"):
        shutil.copytree(ROOT / name, f"source/{name}")
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, "source")
    subprocess.run([sys.executable, "-m", "build", "-wn", "-o", ".", "source"], check=True, capture_output=True)
    with zipfile.ZipFile(next(Path().glob("*.whl"))) as wheel:
        expected = {f"srcli/weights/{name}-x{scale}.safetensors" for name, scale in SHIPPED}
        expected |= {
            p.relative_to(ROOT).as_posix() for p in (ROOT / "srcli").rglob("*") if p.suffix in (".py", ".jinja")
        }
        assert expected <= set(wheel.namelist())
        wheel.extractall("site")
    script = "from srcli.models.registry import find_model; print(find_model('drdan').path)"
    process = subprocess.run([sys.executable, "-c", script], cwd="site", capture_output=True, text=True)
    assert Path(process.stdout.strip()).is_relative_to(Path("site").resolve())


def test_a_name_has_a_model_at_each_scale():
    assert [model.scale for model in find_models("Sensor")] == [2, 3, 4]


def test_loaded_network_is_a_trainable_copy():
    network, images = library.load_network("drdan-lite", 3), to_batch(make_imagery(9, 8))
    before = network(images)
    before.mean().backward()
    torch.optim.SGD(network.parameters(), 0.1).step()
    assert not torch.equal(network(images), before)
    assert torch.equal(library.load_network("drdan-lite", 3)(images), before)


def test_backend_is_cached_until_its_file_changes_or_it_is_evicted():
    shutil.copy(WEIGHTS_DIRECTORY / "drdan-lite-x2.safetensors", "mine.safetensors")
    model, state = find_model("mine.safetensors"), torch.get_rng_state()
    with ThreadPoolExecutor(3) as pool:
        (first,) = set(pool.map(lambda _: load_backend(find_model("mine.safetensors"), "cpu"), range(3)))
    network = load_network(model)
    assert torch.equal(torch.get_rng_state(), state)
    network.tail.bias += 0.25
    save_network(network, model.card, model.path)
    second, images = load_backend(model, "cpu"), to_batch(make_imagery(9, 8))
    assert float((second(images) - first(images)).mean()) == pytest.approx(0.25, abs=0.01)
    others = [(bicubic, precision) for bicubic in find_models("bicubic") for precision in ("fp32", "fp16", "bf16")]
    for bicubic, precision in others[:BACKEND_CACHE_SIZE]:
        load_backend(bicubic, "cpu", precision)
    assert load_backend(model, "cpu") is not second


@pytest.mark.parametrize(
    ("stored", "card"),
    [
        (
            '{"format": 1, "name": "a", "architecture": "srcnn", "scale": 2, "halo": 8, "settings": {"width": 4}, '
            '"parameters": 5, "degradation": "box", "training_data": "", "terms": "", "recipe": "", "command": ""}',
            ModelCard("a", "srcnn", 2, 8, {"width": 4}, 5, "box"),
        ),
        (
            '{"format": 2, "name": "b", "architecture": "onnx", "scale": 8, "halo": 8, "settings": {}, '
            '"parameters": 0, "degradation": "", "training_data": "", "terms": "", "recipe": "", "command": "", '
            '"bands": 1, "multiple": 4, "takes_guides": true}',
            ModelCard("b", "onnx", 8, 8, bands=1, multiple=4, takes_guides=True),
        ),
    ],
)
def test_every_card_format_is_read_and_the_current_one_is_written(stored, card):
    save_file({}, "stored.safetensors", {"srcli": stored})
    assert read_card(Path("stored.safetensors")) == card
    assert json.loads(card.to_header()["srcli"]) == {"bands": 3, "multiple": 1, "takes_guides": False} | json.loads(
        stored
    ) | {"format": 2}


def test_shipped_cards_pass_the_validation_that_listing_skips():
    assert all(read_card(model.path) == model.card for model in list_models() if model.path)
