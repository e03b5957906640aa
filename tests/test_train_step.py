"""One training step, compared with independent implementations."""

import copy
from types import SimpleNamespace

import pytest
import torch
from helpers import make_imagery, to_batch
from torch.optim.adam import adam

from srcli.models.loading import build_network
from srcli.runtime.distributed import SINGLE_PROCESS, Ranks
from srcli.training import optimizers
from srcli.training.optimizers import is_muon_parameter
from srcli.training.patches import normalize_pairs
from srcli.training.recipes import RECIPES
from srcli.training.step import TrainStep


@pytest.fixture
def network():
    torch.manual_seed(0)
    return build_network("edsr", 2, {"blocks": 1, "width": 32})


def make_batch(*starts):
    hr = torch.cat([to_batch(make_imagery(16, 16, start=start)) for start in starts])
    return normalize_pairs(torch.nn.functional.avg_pool2d(hr, 2), hr, None, torch.tensor(True))


def create_train_step(network, batch, recipe="fast", ranks=SINGLE_PROCESS, weight_decay=0):
    datamodule = SimpleNamespace(sample_batch=lambda _: batch, compute_loss=RECIPES[recipe].loss)
    return TrainStep(network, RECIPES[recipe], weight_decay, torch.float32, datamodule, None, ranks)


def run_one_step(network, batch, **options):
    train_step = create_train_step(copy.deepcopy(network), batch, **options)
    train_step.run(1e-2, 1)
    return train_step.network


def test_two_ranks_get_the_gradient_of_their_whole_batch(network, monkeypatch):
    sent = []
    monkeypatch.setattr(torch.distributed, "all_reduce", lambda flat: sent.append(flat.clone()))
    run_one_step(network, make_batch(100), ranks=Ranks(1, 2))
    monkeypatch.setattr(torch.distributed, "all_reduce", lambda flat: flat.add_(sent[0]))
    distributed, single_process = (
        run_one_step(network, make_batch(0), ranks=Ranks(0, 2)),
        run_one_step(network, make_batch(0, 100)),
    )
    for actual, expected in zip(distributed.parameters(), single_process.parameters(), strict=True):
        assert (actual.grad - expected.grad).norm() < 1e-4 * expected.grad.norm()


def test_muon_update_matches_torch(network):
    after = dict(run_one_step(network, make_batch(0, 100), weight_decay=0.1).named_parameters())
    body = {name: weight.detach() for name, weight in network.named_parameters() if is_muon_parameter(name, weight)}
    assert body
    for name, before in body.items():
        matrix = torch.nn.Parameter(before.flatten(1).clone())
        matrix.grad = after[name].grad.flatten(1)
        torch.optim.Muon([matrix], 1e-2, weight_decay=0.1, adjust_lr_fn="match_rms_adamw").step()
        expected = matrix.view_as(before) - before
        # Torch's works in bf16.
        assert (after[name] - before - expected).norm() < 0.2 * expected.norm()


def test_paper_recipe_matches_torch_adam(network):
    train_step, (lr, hr, *_) = create_train_step(copy.deepcopy(network), make_batch(0), "paper"), make_batch(0)
    adam = torch.optim.Adam(network.parameters(), 1e-4)
    for _ in range(3):
        train_step.run(1e-4, 1)
        adam.zero_grad()
        (network(lr) - hr).abs().mean().backward()
        adam.step()
    torch.testing.assert_close(train_step.ema_model.state_dict(), network.state_dict(), atol=5e-6, rtol=0)


@pytest.mark.parametrize("recipe", ["fast", "paper", "robust"])
def test_step_updates_every_parameter(network, recipe):
    after = run_one_step(network, make_batch(0, 100), recipe=recipe)
    assert not any(map(torch.equal, network.parameters(), after.parameters()))


def test_overflowed_step_changes_no_weight_where_adam_ignores_found_inf(network, monkeypatch):
    monkeypatch.setattr(optimizers, "adam", lambda *args, found_inf, **kwargs: adam(*args, **kwargs))
    batch = make_batch(0, 100)
    train_step = create_train_step(network, batch)
    train_step.run(1e-2, 1)
    expected = copy.deepcopy(network.state_dict())
    batch.inputs.fill_(float("nan"))
    train_step.run(1e-2, 1)
    torch.testing.assert_close(network.state_dict(), expected, atol=0, rtol=0)
