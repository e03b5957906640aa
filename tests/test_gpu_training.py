"""The GPU branch of training, on the meta device, with CUDA graphs mocked."""

import warnings
from contextlib import contextmanager, nullcontext
from pathlib import Path

import pytest
import torch
from helpers import make_imagery, write_image, write_images
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from srcli.progress import Reporter
from srcli.runtime.distributed import Ranks
from srcli.training import trainer as loop
from srcli.training.config import TrainOptions
from srcli.training.setup import start_run


def assert_on_device(operation, *values):
    tensors = [leaf for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor)]
    assert all(tensor.is_meta for tensor in tensors), f"{operation} touches the host"


class DeviceOnlyMode(TorchDispatchMode):
    """Meta tensors hold no values, so a synchronizing read raises by itself."""

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **kwargs or {})
        assert_on_device(operation, args, kwargs, result)
        return result


class ReplayStarted(Exception):
    pass


@pytest.fixture
def run_on_meta_device(monkeypatch):
    """Run rank 0 of two up to its first replayed step. Return the recorded events and the messages."""
    events, messages = [], []

    class Graph:
        def replay(self):
            events.append("replay")
            raise ReplayStarted

        def reset(self):
            events.append("reset")

    @contextmanager
    def capture_graph(*_, **__):
        events.clear()
        with DeviceOnlyMode():
            yield

    mocks = {"CUDAGraph": Graph, "graph": capture_graph, "Stream": object, "stream": nullcontext, "synchronize": int}
    for name, mock in mocks.items():
        monkeypatch.setattr(torch.cuda, name, mock)
    monkeypatch.setattr(torch.distributed, "all_reduce", lambda flat, *_: flat.is_meta and events.append("all_reduce"))
    monkeypatch.setattr("srcli.training.step.WARM_UP_STEPS", 0)
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    # Fused Adam has no meta kernel for a tensor learning rate.
    monkeypatch.setattr(
        "srcli.training.optimizers.adam", lambda *args, **kwargs: assert_on_device("Adam", args, kwargs)
    )
    write_images("in", count=2, size=24)

    def run(**options):
        hardware = loop.Hardware(torch.device("meta"), torch.float16, Ranks(0, 2))
        train_options = TrainOptions(data=["in"], batch=4, patch=8, **options)
        trainer = start_run(
            train_options, "", Path("run"), hardware, Reporter(lambda event: messages.append(event.message))
        )
        with warnings.catch_warnings(action="error", category=UserWarning), pytest.raises(ReplayStarted):
            next(trainer.run())
        return events, " ".join(messages)

    return run


@pytest.mark.parametrize(
    "options",
    [
        {"changes": {"blocks": 1}, "recipe": "robust", "degradation": "sensor"},
        {"model": "multi-date", "changes": {"blocks": 1, "units": 1}},
        {"model": "gammnet", "changes": {"blocks": 1, "units": 1}, "recipe": "paper", "degradation": "jpeg"},
        {"model": "edsr", "changes": {"blocks": 1}, "coarse": ["low"]},
    ],
)
def test_captured_step_stays_on_device_and_releases_its_graph(run_on_meta_device, options):
    for index in range(2):
        hr = make_imagery(24, 24, start=index * 150)
        write_image(f"low/{index}.png", hr.reshape(3, 12, 2, 12, 2).mean((2, 4)).astype("uint8"))
    assert run_on_meta_device(**options)[0] == ["all_reduce", "replay", "reset"]
    assert not torch.backends.cudnn.benchmark


def test_training_continues_without_c_compiler(run_on_meta_device, monkeypatch):
    def raise_error(*_):
        raise RuntimeError("Failed to find C compiler")

    monkeypatch.setattr(torch, "compile", lambda *_, **__: raise_error)
    events, messages = run_on_meta_device(model="edsr", changes={"blocks": 1})
    assert "replay" in events
    assert "C compiler" in messages
