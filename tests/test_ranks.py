"""Upscaling and training under torchrun."""

import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import list_names, make_imagery, read_raster, write_image, write_images, write_raster

from srcli import upscale
from srcli.inference.config import InferenceConfig
from srcli.jobs.batch import PendingFiles
from srcli.jobs.options import UpscaleOptions
from srcli.jobs.output_paths import JobPaths
from srcli.jobs.sources import SourcePool
from srcli.models.card import read_card
from srcli.raster.paths import PNG
from srcli.runtime.distributed import Ranks, init_process_group


def run_on_two_ranks(command):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launcher = f"-m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port} -m srcli"
    return subprocess.run(
        [sys.executable, *launcher.split(), *command.split()], capture_output=True, text=True, timeout=300
    )


def test_ranks_share_a_scene(srcli, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    write_raster("in.tif", make_imagery(20, 800))
    shared = run_on_two_ranks("upscale in.tif -m drdan-lite -s 2.5 -o two.tif")
    assert shared.stdout == "two.tif\n", shared.stderr
    srcli("upscale in.tif -m drdan-lite -s 2.5 -o one.tif")
    np.testing.assert_array_equal(read_raster("two.tif"), read_raster("one.tif"))
    assert list_names() == ["in.tif", "one.tif", "two.tif"]


def test_ranks_share_a_directory_and_a_rerun_finishes_it(srcli, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    write_images("in", count=5, size=20)
    srcli("upscale in -m bicubic -o one")
    Path("in/3.png").rename("3.png")
    Path("in/3.png").touch()
    assert run_on_two_ranks("upscale in -m bicubic -o two").returncode
    Path("3.png").replace("in/3.png")
    rerun = run_on_two_ranks("upscale in -m bicubic -o two")
    assert (rerun.returncode, rerun.stdout) == (0, "two/3.png\n"), rerun.stderr
    assert list_names("two") == list_names("one")
    assert all(Path("one", name).read_bytes() == Path("two", name).read_bytes() for name in list_names("one"))


def test_the_marker_of_a_failed_batch_does_not_apply_to_other_inputs():
    class MainRank(Ranks):
        def all_reduce_max(self, value):
            return value

    def count_pending(directory):
        files = [JobPaths(f"{directory}/{n}.png", Path(f"out/{n}.png"), PNG) for n in range(2)]
        return len(
            PendingFiles(
                files, SourcePool(UpscaleOptions(InferenceConfig.from_name("bicubic"))), False, MainRank(0, 2)
            ).files
        )

    for directory, start in (("first", 0), ("other", 50)):
        for index in range(2):
            write_image(f"{directory}/{index}.png", make_imagery(9, 9, start=start))
    assert count_pending("first") == 2
    upscale("first", "out", model="bicubic")
    assert (count_pending("first"), count_pending("other")) == (0, 2)
    Path("first").rename("moved")
    Path("other").rename("first")
    assert count_pending("first") == 2


def test_ranks_train_together(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    write_images("in")
    trained = run_on_two_ranks("train --data in -m drdan-lite --set blocks=1 --steps 5 --batch 4 --patch 16 -o run")
    assert trained.stdout == "run/best.safetensors\n", trained.stderr
    assert "5 steps of 4 patches" in read_card(Path("run/best.safetensors")).recipe


@pytest.mark.parametrize(("has_nccl", "expected"), [(True, "cpu:gloo,cuda:nccl"), (False, "gloo")])
def test_gpus_without_nccl_use_gloo_and_no_cuda_graph(monkeypatch, has_nccl, expected):
    backends = []
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "test")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.distributed, "init_process_group", lambda backend, timeout: backends.append(backend))
    results = {"is_nccl_available": has_nccl, "get_rank": 0, "get_world_size": 2, "destroy_process_group": None}
    for name, result in results.items():
        monkeypatch.setattr(torch.distributed, name, lambda result=result: result)
    with init_process_group() as ranks:
        assert (backends, ranks.supports_cuda_graphs) == ([expected], has_nccl)
