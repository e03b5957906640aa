"""Trains a DRDAN at x2, x3 and x4 together. The scales share all but their tails, so each learns from every step."""

import argparse
import copy
import shlex
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from itertools import count
from pathlib import Path
from time import monotonic

import torch
from torch import Tensor, nn

from srcli.data.chips import Chip, index_images, list_chips
from srcli.models.architectures.drdan import DRDAN
from srcli.models.card import SCALES
from srcli.models.loading import load_network, save_network
from srcli.models.registry import find_model
from srcli.progress import Reporter
from srcli.runtime.allocator import keep_freed_memory
from srcli.training.optimizers import Adam, Muon, is_muon_parameter
from srcli.training.recipes import Recipe
from srcli.training.step import ADAM_LEARNING_RATE_FACTOR, capture_cuda_graph, mix_pooled_features

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
IS_GPU = DEVICE.type == "cuda"
PRECISION = torch.bfloat16 if IS_GPU else torch.float32
REPORT_COUNT = 12
MAX_GRADIENT_RATIO = 2.5
"""A gradient is clipped to this many times the running mean of the norms."""


def create_parser(description: str | None) -> argparse.ArgumentParser:
    """Return a parser of the options that all recipes take."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, required=True, help="a directory of training images")
    parser.add_argument("--val", type=Path, required=True, help="a directory of validation images")
    parser.add_argument("--from", dest="start", required=True, help="a model's name, or a path with {scale} in it")
    parser.add_argument("--minutes", type=float, required=True)
    parser.add_argument("--rate", type=float, required=True, help="the peak learning rate")
    parser.add_argument("--output", type=Path, required=True, help="the directory for the weights files")
    return parser


def find_chips(directory: Path) -> list[Chip]:
    return list_chips(index_images([directory]), 1024, print)


class JointTrainer:
    """Holds the three networks, their optimizers and their moving average."""

    def __init__(self, arguments: argparse.Namespace, recipe: Recipe) -> None:
        keep_freed_memory()
        torch.manual_seed(0)
        self._arguments, self._recipe = arguments, recipe
        models = {scale: find_model(arguments.start.format(scale=scale), scale) for scale in SCALES}
        self._cards = {scale: model.card for scale, model in models.items()}
        self._modules = nn.ModuleList(map(load_network, models.values()))
        self._modules.to(DEVICE, memory_format=torch.channels_last)
        self.networks: dict[int, DRDAN] = dict(zip(SCALES, self._modules, strict=True))
        body = self.networks[3]
        for name, module in body.named_children():
            for network in self.networks.values() if name.startswith(body.body_prefixes) else ():
                setattr(network, name, module)
        self._averaged_modules = copy.deepcopy(self._modules)
        self._modules.train().requires_grad_()
        for layer in body.get_post_pooling_layers():
            layer.register_forward_pre_hook(mix_pooled_features)

        # A tail has its own Adam, which steps only with a gradient.
        muon_parameters, adam_groups = [], dict[str, list[nn.Parameter]]()
        for full_name, parameter in self._modules.named_parameters():
            index, _, name = full_name.partition(".")
            if is_muon_parameter(name, parameter, recipe.min_muon_channels):
                muon_parameters.append(parameter)
            else:
                adam_groups.setdefault("" if name.startswith(body.body_prefixes) else index, []).append(parameter)
        self._muon = Muon(muon_parameters, recipe.get_weight_decay(body.tail.in_channels))
        self._adams = [(group[0], Adam(group, beta2=0.99)) for group in adam_groups.values()]
        self._learning_rate, self._mean_norm = torch.zeros((), device=DEVICE), torch.ones((), device=DEVICE)

    def run(
        self,
        schedule: Sequence[Callable[[], Tensor]],
        prepare_step: Callable[[int], None],
        validate: Callable[[dict[int, DRDAN]], dict[str, float]],
    ) -> None:
        """Train for `--minutes`, saving the moving average and printing its validation scores at intervals.

        Args:
            schedule: Functions that draw a batch and return its loss. They run in round-robin order.
            prepare_step: Does the host's work for a step.
            validate: Returns scores by name, for networks by scale.
        """
        prepare_step(0)
        with ExitStack() as stack:
            steps = {compute_loss: partial(self._take_step, compute_loss) for compute_loss in schedule}
            if IS_GPU:
                steps = {key: stack.enter_context(capture_cuda_graph(s, [], Reporter())) for key, s in steps.items()}
            start_time, report_count = monotonic(), 0
            for step in count():
                progress = (monotonic() - start_time) / (60 * self._arguments.minutes)
                if progress * REPORT_COUNT >= report_count or progress >= 1:
                    report_count = int(progress * REPORT_COUNT) + 1
                    self._report(step, validate)
                if progress >= 1:
                    return
                self._learning_rate.fill_(self._arguments.rate * self._recipe.get_learning_rate_factor(step, progress))
                prepare_step(step)
                steps[schedule[step % len(schedule)]]()
                with torch.no_grad():
                    averages, parameters = list(self._averaged_modules.parameters()), list(self._modules.parameters())
                    torch._foreach_lerp_(averages, parameters, self._recipe.get_ema_weight(step))
                if IS_GPU and step % 8 == 0:
                    torch.cuda.synchronize()

    def _take_step(self, compute_loss: Callable[[], Tensor]) -> None:
        self._modules.zero_grad()
        compute_loss().backward()
        with torch.no_grad():
            gradients = [parameter.grad for parameter in self._modules.parameters() if parameter.grad is not None]
            flat = torch.cat([gradient.flatten() for gradient in gradients])
            norm, limit = flat.norm(), MAX_GRADIENT_RATIO * self._mean_norm
            is_finite = norm.isfinite()
            chunks = torch.where(is_finite, flat * (limit / norm).clamp(max=1), 0).split([g.numel() for g in gradients])
            torch._foreach_copy_(gradients, [chunk.view(g.shape) for chunk, g in zip(chunks, gradients, strict=True)])
            self._mean_norm.lerp_(torch.where(is_finite, norm.minimum(limit), self._mean_norm), 0.05)
            for parameter, adam in self._adams:
                if parameter.grad is not None:
                    adam.step(ADAM_LEARNING_RATE_FACTOR * self._learning_rate, is_finite.float())
            self._muon.step(self._learning_rate, is_finite.float())

    @torch.no_grad()
    def _report(self, step: int, validate: Callable[[dict[int, DRDAN]], dict[str, float]]) -> None:
        networks = dict(zip(SCALES, self._averaged_modules, strict=True))
        print(
            f"step {step}:", ", ".join(f"{name} {score:.3f}" for name, score in validate(networks).items()), flush=True
        )
        self._arguments.output.mkdir(parents=True, exist_ok=True)
        for scale, network in networks.items():
            card = self._cards[scale]
            recipe = f"{self._recipe.name}: {step:,} steps on a {DEVICE.type.upper()}, shared by the three scales"
            card = replace(card, recipe=recipe, command=f"{card.command}\npython {shlex.join(sys.argv)}".strip())
            save_network(network, card, self._arguments.output / f"{card.name}-x{scale}.safetensors")
