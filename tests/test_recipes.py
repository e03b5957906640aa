"""The scripts in recipes/, which train the shipped weights."""

import importlib
import sys

import pytest
import torch
from helpers import ROOT, write_images
from safetensors.torch import load_file
from test_date_training import write_dates
from test_probav import write_scene

from srcli.models.registry import find_model


@pytest.fixture
def run_recipe(monkeypatch):
    def run(name, options, step_count, **constants):
        write_images("images", 2, 128)
        monkeypatch.syspath_prepend(ROOT / "recipes")
        recipe, trainer = map(importlib.import_module, (name, "joint_training"))
        for constant, value in constants.items():
            monkeypatch.setattr(recipe, constant, value)
        monkeypatch.setattr(trainer, "REPORT_COUNT", 1)
        # Each step takes one minute.
        minutes = iter(range(0, 6000, 60))
        monkeypatch.setattr(trainer, "monotonic", lambda: next(minutes))
        common = f"--data images --val images --rate 0.001 --minutes {step_count + 1} --output out"
        monkeypatch.setattr(sys, "argv", [f"{name}.py", *f"{common} {options}".split()])
        with torch.random.fork_rng():
            recipe.main()

    return run


def assert_only_the_body_is_shared(name, start):
    first, second = (load_file(f"out/{name}-x{scale}.safetensors") for scale in (2, 4))
    assert torch.equal(first["blocks.0.conv1.weight"], second["blocks.0.conv1.weight"])
    assert not torch.equal(first["blocks.0.conv1.weight"], load_file(start.path)["blocks.0.conv1.weight"])
    assert not torch.equal(first["tail.weight"], second["tail.weight"])


def test_the_sensor_recipe_trains_three_scales(run_recipe):
    run_recipe("sensor", "--from sensor-lite", 3, BATCH_SIZE=2, PATCH_SIZE=18)
    assert_only_the_body_is_shared("sensor-lite", find_model("sensor-lite", 3))
    assert find_model("out/sensor-lite-x2.safetensors").card.command.endswith("--from sensor-lite")


def test_the_multi_date_recipe_takes_a_step_on_each_kind_of_data(run_recipe):
    write_dates("dates/field", 6)
    for index in range(2):
        write_scene(f"probav/NIR/{index}")
    options = "--from multi-date --probav probav --dates dates --val-dates dates"
    constants = {"PATCH_SIZE": 12, "PADDED_SIZE": 20, "PROBAV_VALIDATION_COUNT": 1, "VALIDATION_BATCH_COUNT": 1}
    run_recipe("multi_date", options, 4, **constants)
    assert_only_the_body_is_shared("multi-date", find_model("multi-date", 3))
