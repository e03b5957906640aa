"""`srcli.prepare`, `srcli.train` and `srcli.evaluate`, called from Python."""

import json
import shlex
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from helpers import write_images
from safetensors.torch import load_file

from srcli import evaluate, prepare, train
from srcli.errors import UsageError
from srcli.models.card import read_card

TINY = {"model": "drdan-lite", "set": {"blocks": 1, "fusion": False}, "steps": 3, "batch": 2, "patch": 8}


@pytest.fixture(autouse=True)
def images(use_temporary_directory):
    write_images("in", count=3, size=24)


def assert_same_weights(*paths):
    torch.testing.assert_close(*map(load_file, paths), atol=0, rtol=0)


def test_the_calls_are_silent_leave_no_trace_and_do_what_the_commands_do(srcli, capfd, monkeypatch):
    def get_process_state():
        return torch.get_rng_state().tolist(), signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM)

    before, events = get_process_state(), []
    with monkeypatch.context() as under_torchrun:
        under_torchrun.setenv("TORCHELASTIC_RUN_ID", "someone else's job")
        assert prepare("in", Path("set"), scale=2)["training_images"] == 2
        run = train("set", output="run", progress=events.append, **TINY)
        rows = evaluate("set", model=Path(run["weights"]))
    assert (get_process_state(), tuple(capfd.readouterr())) == (before, ("", ""))
    assert (run["steps"], events[-1].done) == (3, 1)
    printed = json.loads(srcli("eval --data set --json -m", run["weights"]).out)
    assert [(row["model"], row["psnr"]) for row in rows] == [(row["model"], row["psnr"]) for row in printed]
    Path("run").rename("first")
    srcli(*shlex.split(read_card(Path("first/best.safetensors")).command)[1:])
    assert_same_weights("first/best.safetensors", "run/best.safetensors")


def test_runs_on_two_threads_do_not_disturb_each_other():
    with ThreadPoolExecutor(2) as threads:
        assert_same_weights(*threads.map(lambda run: train("in", output=run, **TINY)["weights"], "ab"))


@pytest.mark.parametrize(
    ("call", "arguments", "hint"),
    [
        (train, {"batch": 0}, "from 1 to 4096"),
        (train, {"steps": 2.5}, "integer of 1 or more"),
        (train, {"rate": float("nan")}, "number of 1e-09 or more"),
        (train, {"set": "blocks"}, "KEY=VALUE"),
        (train, {"recipe": "slow"}, "fast, paper"),
        (train, {"output": "in/0.png"}, "takes a directory"),
        (evaluate, {"protocol": "y"}, "luma, rgb, bands"),
        (evaluate, {"limit": 0}, "1 or more"),
        (evaluate, {"scale": "2"}, "an integer"),
        (evaluate, {"csv": "in/0.png"}, "not a .csv"),
        (prepare, {"output": "set", "val_share": 1}, "from 0 to 0.9"),
        (prepare, {"output": ""}, "takes a path"),
        (prepare, {"output": "s3://bucket/set"}, "on this machine"),
    ],
)
def test_an_invalid_value_is_reported_with_the_valid_ones(call, arguments, hint):
    with pytest.raises(UsageError, match=hint):
        call("in", **arguments)
