"""`srcli train`: runs, resuming, fine-tuning and recipes."""

import csv
import json
import os
import signal
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import ANY, Mock
from xml.etree import ElementTree

import numpy as np
import pytest
import torch
from helpers import list_names, make_imagery, read_raster, to_batch, write_image, write_images, write_raster
from safetensors.torch import load_file
from test_train_step import create_train_step
from test_training_data import make_rgb_patches

from srcli.data.batch_random import BatchRandom
from srcli.data.chips import index_images, list_chips
from srcli.data.degradations import DEGRADATIONS
from srcli.models.architectures.base import Network
from srcli.models.backends import training
from srcli.models.backends.training import run_training_forward
from srcli.models.card import read_card
from srcli.models.loading import build_network, load_network
from srcli.models.registry import find_model
from srcli.training import loggers, sampler, trainer, validation
from srcli.training.augmentation import make_pairs
from srcli.training.checkpoint import RunDirectory
from srcli.training.optimizers import Adam
from srcli.training.patches import normalize_pairs
from srcli.training.recipes import RECIPES
from srcli.training.step import TrainStep

TINY = "train --data in --batch 2 --patch 12 --device cpu --precision fp32"
SMALL_DRDAN = "-m drdan-lite --set blocks=1"


@pytest.fixture(autouse=True)
def write_training_images(use_temporary_directory, monkeypatch):
    write_images("in", size=48)
    monkeypatch.setattr(validation, "VALIDATION_PATCH_SIZE", 16)


def read_log(run):
    return [
        {k: float(v) for k, v in row.items()} for row in csv.DictReader(Path(run, "log.csv").read_text().splitlines())
    ]


@pytest.mark.parametrize(
    "network",
    [
        "srcnn --set width=16",
        "vdsr --set layers=4 --set width=16",
        "lgcnet --set width=8",
        "lapsrn --set layers=3 --set width=16 -s 3",
        "lapsrn --set layers=3 --set width=8 -s 4",
        "edsr --set blocks=2 --set width=16 -s 4",
        "wdsr --set blocks=2 --set width=16",
        "gammnet --set blocks=1 --set units=1",
        "memnet --set blocks=1 --set recursions=1 --set width=8",
        "gammnet --set blocks=1 --set units=1 --set gates=false --set multi_scale=false",
        "drdan-lite --set blocks=1 --set fusion=false --set channel_attention=false",
        "drdan-lite --set blocks=1 --set spatial_attention=false --set global_residual=false",
    ],
)
def test_every_network_learns_and_runs_through_upscale(srcli, monkeypatch, network):
    monkeypatch.setattr(trainer, "MIN_VALIDATION_INTERVAL_STEPS", 10)
    srcli(f"{TINY} --steps 40 -o run -m {network}")
    log = read_log("run")
    assert log[-1]["psnr"] > log[0]["psnr"]
    srcli("upscale in/0.png -m run/best.safetensors -o out.png")
    assert read_raster("out.png").shape[1] == 48 * read_card(Path("run/best.safetensors")).scale


def test_run_directory_contents(srcli):
    write_raster("in/scene.tif", make_imagery(300, 60, 2, "uint16"))
    command = f"{TINY} {SMALL_DRDAN} --steps 3 -o run --degradation sensor"
    assert srcli(command).out == "run/best.safetensors\n"
    card = read_card(Path("run/best.safetensors"))
    assert (card.command, card.degradation, card.settings["blocks"]) == (f"srcli {command}", "sensor", 1)
    assert "3 steps" in read_card(Path("run/last.safetensors")).recipe
    assert ElementTree.parse("run/curves.svg").findall(".//{*}polyline")
    assert "--resume" in srcli(command, status=1).err
    assert "--batch 2" in srcli("train --resume -o run --batch 9", status=2).err


@pytest.mark.parametrize(("radius", "halo"), [(3, 8), (14, 16)])
def test_card_records_the_measured_halo(srcli, monkeypatch, radius, halo):
    class Wide(Network):
        def __init__(self):
            super().__init__(2)
            self.layer = torch.nn.Conv2d(3, 12, (1, 2 * radius + 1), padding="same")

        def forward(self, x):
            return torch.pixel_shuffle(self.layer(x), 2)

    monkeypatch.setattr(validation, "VALIDATION_PATCH_SIZE", 48)
    monkeypatch.setattr(trainer, "build_network", lambda *_: Wide())
    srcli(f"{TINY} --steps 1 -o run")
    assert read_card(Path("run/best.safetensors")).halo == halo


@pytest.mark.parametrize(("recipe", "signal_number"), [("fast", signal.SIGINT), ("paper", signal.SIGTERM)])
def test_resumed_run_equals_uninterrupted_run(srcli, monkeypatch, recipe, signal_number):
    # Three pools, so that resuming must also find the right one.
    monkeypatch.setattr(sampler, "CPU_POOL_SIZE", 2 * 3 * 48 * 48)
    command = f"{TINY} {SMALL_DRDAN} --steps 24 --recipe {recipe} --degradation sensor"
    srcli(f"{command} -o whole")
    run_step = trainer.Trainer._run_step

    def run_step_and_signal(self):
        run_step(self)
        if self.state.step == 13:
            os.kill(os.getpid(), signal_number)

    monkeypatch.setattr(trainer.Trainer, "_run_step", run_step_and_signal)
    assert "--resume" in srcli(f"{command} -o broken", status=130).err
    srcli("train --resume -o broken --device cpu --precision fp32")
    for name in ("best", "checkpoint"):
        torch.testing.assert_close(
            *(load_file(f"{run}/{name}.safetensors") for run in ("whole", "broken")), atol=0, rtol=0
        )


def test_run_is_logged_extended_and_charted(srcli, monkeypatch):
    events = Mock()
    monkeypatch.setattr(loggers, "find_spec", bool)
    monkeypatch.setitem(sys.modules, "torch.utils.tensorboard", SimpleNamespace(SummaryWriter=lambda *_, **__: events))
    monkeypatch.setattr(trainer, "LOG_INTERVAL_SECONDS", 0)
    srcli(f"{TINY} {SMALL_DRDAN} --steps 4 --val-every 3 -o a")
    held_out = json.loads(Path("a/run.json").read_text())["held_out"]
    write_images("in/000", count=3, size=24)
    assert "give more" in srcli("train --resume -o a --steps 3", status=2).err
    record = json.loads(srcli("train --resume -o a --steps 7 --json").out)
    assert [row["step"] for row in read_log("a")] == [1, 2, 3, 4, 5, 6, 7]
    validated = [row for row in read_log("a") if row["psnr"] > 0]
    assert (
        [row["step"] for row in validated] == [int(Path(name).stem) for name in list_names("a/samples")] == [3, 4, 6, 7]
    )
    assert (len(held_out), len({row["bicubic_psnr"] for row in validated}), events.add_image.call_count) == (1, 1, 4)
    events.add_scalar.assert_any_call("validation/psnr_network_alone", record["psnr"], ANY)
    assert "--steps 7" in read_card(Path("a/last.safetensors")).command
    srcli(f"{TINY} {SMALL_DRDAN} --steps 1 -o b<")
    assert srcli("curves a b< -o both.svg").out == "both.svg\n"
    assert [text.text for text in ElementTree.parse("both.svg").findall(".//{*}text")].count("b<") == 2


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_a_resumed_run_does_not_keep_its_checkpoint_mapped(srcli):
    srcli(f"{TINY} {SMALL_DRDAN} --steps 1 -o run")
    checkpoint = RunDirectory(Path("run")).read_checkpoint()
    assert str(Path("run").resolve()) not in Path("/proc/self/maps").read_text()
    assert checkpoint[0].step == 1


@pytest.mark.parametrize("shape", [(256, 256), (100, 1300)])
def test_nodata_value_does_not_affect_training_on_a_single_scene(srcli, shape):
    for fill in (7, 30000):
        values = make_imagery(*shape, 1, "int16")
        rows, columns = np.indices(shape)
        values[:, (rows + columns < 90) | (columns > 200) | (rows % 40 == 0)] = fill
        write_raster(f"{fill}.tif", values)
        srcli(f"train --data {fill}.tif --nodata {fill} {SMALL_DRDAN} --steps 3 --batch 2 --patch 12 -o run{fill}")
    torch.testing.assert_close(*(load_file(f"run{fill}/best.safetensors") for fill in (7, 30000)), atol=0, rtol=0)


@pytest.mark.parametrize("name", ["fast", "paper", "robust"])
def test_nodata_pixels_have_no_gradient(name):
    recipe = RECIPES[name]
    result, valid = torch.rand(2, 3, 8, 8, requires_grad=True), torch.rand(2, 1, 8, 8) > 0.3
    is_rgb = torch.tensor([True, False]).view(2, 1, 1, 1)
    recipe.loss(result, normalize_pairs(torch.rand(2, 3, 4, 4), torch.rand(2, 3, 8, 8), valid, is_rgb)).backward()
    assert torch.equal(result.grad != 0, valid.expand_as(result))


def test_pretrained_degradation_overrides_the_prepared_set(srcli):
    srcli("prepare in -o set -s 2")
    srcli("train --data set --from sensor-lite --steps 1 --batch 1 --patch 8 -o run")
    card = read_card(Path("run/best.safetensors"))
    assert (card.degradation, card.recipe.partition(":")[0]) == ("sensor", "robust")


def test_custom_module_trains_and_resumes_only_when_named(srcli, monkeypatch):
    Path("own_nets.py").write_text(
        "from torch import nn\n"
        "class Net(nn.Module):\n"
        "    def __init__(self, scale):\n"
        "        super().__init__()\n"
        "        self.net = nn.Sequential(nn.BatchNorm2d(3), nn.Conv2d(3, 3 * scale**2, 1), nn.PixelShuffle(scale))\n"
        "        self.unused = nn.Conv2d(1, 1, 1)\n"
        "    def forward(self, x):\n"
        "        return self.net(x)\n"
    )
    monkeypatch.syspath_prepend(".")
    weights = srcli(f"{TINY} -m own_nets:Net --steps 3").out.strip()
    assert weights == "runs/Net-x2/best.safetensors"
    assert all(tensor.any() for name, tensor in load_file(weights).items() if name.endswith("running_mean"))
    assert "--model own_nets:Net" in srcli("train --resume -o runs/Net-x2 --steps 4", status=2).err
    srcli("train --resume -m own_nets:Net --steps 4")
    assert "weights are new" not in srcli(f"{TINY} -m own_nets:Net --from {weights} --steps 1 -o tuned").err


def test_a_diverging_run_stops_with_the_reason_and_saves_nothing(srcli):
    assert "diverged" in srcli(f"{TINY} {SMALL_DRDAN} --steps 100 --rate 1e6 -o run", status=1).err
    assert not Path("run/best.safetensors").exists()


def test_run_recovers_from_divergence_at_a_lower_learning_rate(srcli, monkeypatch):
    step, calls = TrainStep.run, iter(range(1000))

    def corrupt_weights(train_step, *arguments):
        if next(calls) == 12:
            train_step.network.head.weight.data.fill_(float("nan"))
        step(train_step, *arguments)

    monkeypatch.setattr(TrainStep, "run", corrupt_weights)
    assert "Diverged at step 20" in srcli(f"{TINY} {SMALL_DRDAN} --steps 40 -o run").err
    assert read_log("run")[-1]["psnr"] > read_log("run")[-1]["bicubic_psnr"] - 1
    srcli(f"{TINY} {SMALL_DRDAN} --steps 40 -o stable")
    assert read_log("run")[-1]["rate"] == pytest.approx(0.4 * read_log("stable")[-1]["rate"])


@pytest.mark.parametrize(("recipe", "final_fraction"), [("fast", 0.1), ("paper", 0.011)])
def test_optimizer_learning_rate_decays(srcli, monkeypatch, recipe, final_fraction):
    step, learning_rates = Adam.step, []

    def record_learning_rate(self, learning_rate, is_finite):
        learning_rates.append(float(learning_rate))
        step(self, learning_rate, is_finite)

    monkeypatch.setattr(Adam, "step", record_learning_rate)
    srcli(f"{TINY} {SMALL_DRDAN} --steps 20 --recipe {recipe} -o run")
    assert learning_rates[1:] == sorted(learning_rates[1:], reverse=True)
    assert 0 < learning_rates[-1] < final_fraction * max(learning_rates)


def test_resuming_rescores_the_best_weights_on_the_current_validation_data(srcli):
    srcli(f"{TINY} {SMALL_DRDAN} --steps 2 -o run")
    directory = RunDirectory(Path("run"))
    state, tensors = directory.read_checkpoint()
    directory.write_checkpoint(replace(state, best_psnr=state.best_psnr + 20), tensors)
    resumed = srcli("train --resume -o run --steps 30 --json")
    assert "Diverged" not in resumed.err
    assert json.loads(resumed.out)["psnr"] == pytest.approx(max(row["psnr"] for row in read_log("run")), abs=1e-4)


def test_fine_tuning_across_scales_starts_ahead_of_bicubic(srcli):
    srcli(f"{TINY} --steps 1 -o run -s 4 --from", find_model("drdan-lite", 3).path)
    assert read_card(Path("run/best.safetensors")).scale == 4
    assert read_log("run")[0]["psnr"] > read_log("run")[0]["bicubic_psnr"]


def test_randomly_initialized_weights_are_reported(srcli):
    assert "weights are new" not in srcli(f"{TINY} --steps 1 -o same --from drdan-lite").err
    assert "weights are new" in srcli(f"{TINY} --steps 1 -o deeper --from drdan-lite --set blocks=9").err


def test_loading_pretrained_weights_at_the_same_scale_is_exact():
    pretrained, images = load_network(find_model("drdan-lite")), to_batch(make_imagery(9, 9))
    network = build_network("drdan", 2, {"blocks": 8, "width": 32}).eval()
    network.load_pretrained(pretrained)
    assert torch.equal(network(images), pretrained(images))


@pytest.mark.parametrize("shape", [(1, 6, 6), (3, 13, 17)])
@pytest.mark.parametrize(("name", "settings"), [("drdan", {}), ("gammnet", {"units": 1}), ("edsr", {})])
def test_winograd_training_gives_the_plain_result_and_gradients(monkeypatch, name, settings, shape):
    torch.manual_seed(0)
    network = build_network(name, 2, {"blocks": 2} | settings)
    count, height, width = shape
    lr, direction = torch.rand(count, 3, height, width), torch.randn(count, 3, 2 * height, 2 * width)
    monkeypatch.setattr(training, "compute_weight_gradient", spy := Mock(wraps=training.compute_weight_gradient))
    actual, plain = (
        (result, *torch.autograd.grad(result, list(network.parameters()), direction))
        for result in (run_training_forward(network, lr, allow_reparameterization=False)[0], network(lr))
    )
    assert spy.call_count >= 4
    for actual_value, expected in zip(actual, plain, strict=True):
        assert (actual_value - expected).norm() <= 1e-3 * expected.norm()


@pytest.mark.parametrize("recipe", ["paper", "robust"])
def test_winograd_run_matches_plain_run(srcli, monkeypatch, recipe):
    command = f"{TINY} -m drdan --set blocks=1 --steps 10 --recipe {recipe}"
    srcli(f"{command} -o winograd")
    monkeypatch.setattr(training, "supports_winograd", lambda *_: False)
    srcli(f"{command} -o plain")
    assert read_log("winograd")[0]["loss"] == pytest.approx(read_log("plain")[0]["loss"], rel=1e-3)


@pytest.mark.parametrize("recipe", ["paper", "robust"])
def test_gradients_stay_channels_last_without_winograd(monkeypatch, recipe):
    monkeypatch.setattr(training, "supports_winograd", lambda _: False)
    network = build_network("drdan", 2, {"blocks": 2, "width": 16}).to(memory_format=torch.channels_last)
    gradients = []

    def record_gradient(_, __, features):
        features.register_hook(gradients.append)

    for layer in (network.head, *network.blocks, *(block.fuse for block in network.blocks)):
        layer.register_forward_hook(record_gradient)
    lr, hr, is_rgb = make_pairs(
        make_rgb_patches(torch.rand(3, 3, 24, 24)),
        2,
        DEGRADATIONS["bicubic"],
        BatchRandom.from_seed(0, 3),
        augment=False,
    )
    create_train_step(network, normalize_pairs(lr, hr, torch.ones_like(hr[:, :1], dtype=bool), is_rgb), recipe).run(
        1e-3, 1
    )
    assert [gradient.is_contiguous(memory_format=torch.channels_last) for gradient in gradients] == [True] * 5


def test_paper_recipe_schedule():
    paper = RECIPES["paper"]
    assert (paper.get_batch_and_patch_size(False), paper.get_step_count(True, 10_000, 16)) == ((16, 48), 937_500)
    rates = [
        paper.get_peak_learning_rate(64, False) * paper.get_learning_rate_factor(0, epoch / 1500)
        for epoch in (0, 499, 500, 1000, 1499)
    ]
    assert rates == pytest.approx([1e-4, 1e-4, 1e-5, 1e-6, 1e-6])


def test_sampler_covers_every_pool(monkeypatch):
    monkeypatch.setattr(sampler, "CPU_POOL_SIZE", 2 * 3 * 24 * 24)
    for level in range(6):
        write_image(f"flat/{level}.png", make_imagery(24, 24) * 0 + level)
    images = sampler.PatchSampler(
        list_chips(index_images([Path("flat")]), 256, None), torch.device("cpu"), 0, True, None
    )
    sampled_levels = []
    for pool_index in range(3):
        images.load_pool(pool_index * 2 * 24 * 24)
        sampled_levels += (images.sample(30, BatchRandom.from_seed(0, 20)).hr * 255).round().unique().tolist()
    assert sorted(sampled_levels) == list(range(6))


@pytest.mark.parametrize(
    ("options", "hint"),
    [
        ("--set depth=3", "blocks, width"),
        ("--set blocks=0", "from 1 to"),
        ("-m esrgan", "srcnn"),
        ("--from gammnet -m drdan", "do not fit"),
        ("--from drdan-lite --set blocks=2", "do not fit a network with blocks=2"),
        ("--from drdan-lite --set fusion=false", "do not fit a network with fusion=False"),
        ("--coarse in --degradation box", "choose one"),
    ],
)
def test_invalid_options_are_named(srcli, options, hint):
    assert hint in srcli(f"{TINY} {options}", status=2).err
