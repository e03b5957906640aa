"""One optimization step, the state that it carries to the next, and its capture as a CUDA graph."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from srcli.data.batch_random import BatchRandom
from srcli.models.architectures.base import Network
from srcli.models.backends.training import run_training_forward
from srcli.progress import Reporter
from srcli.runtime.devices import use_mixed_precision
from srcli.runtime.distributed import Ranks
from srcli.training.datamodule import DataModule
from srcli.training.optimizers import Adam, Muon, is_muon_parameter
from srcli.training.recipes import Recipe

WARM_UP_STEPS = 3


@contextmanager
def capture_cuda_graph(
    step: Callable[[], None], blocks: list[nn.Module], reporter: Reporter
) -> Iterator[Callable[[], None]]:
    """Run `step` a few times, record it as a CUDA graph, and yield the function that replays it.

    Args:
        step: One training step.
        blocks: Modules to compile first. Those of one class share their kernels.
        reporter: Receives a message if compilation fails.
    """
    previous_benchmark, torch.backends.cudnn.benchmark = torch.backends.cudnn.benchmark, True
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    try:
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            _compile_blocks(blocks, step, reporter)
            for _ in range(WARM_UP_STEPS):
                step()
        torch.cuda.synchronize()
        with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
            step()
        yield graph.replay
    finally:
        torch.backends.cudnn.benchmark = previous_benchmark
        # A graph that holds an all-reduce makes `destroy_process_group` block forever (pytorch/pytorch#115388).
        torch.cuda.synchronize()
        graph.reset()


def _compile_blocks(blocks: list[nn.Module], step: Callable[[], None], reporter: Reporter) -> None:
    """Compile `blocks`, and run `step` once whether or not that succeeds, so that ranks stay synchronized."""
    try:
        for block in blocks:
            block.forward = torch.compile(block.forward, dynamic=False)
        step()
    except torch.OutOfMemoryError:
        raise
    # Compilation needs Triton, a recent GPU and a C compiler, and raises many exception types without them.
    except Exception as error:
        for block in blocks:
            vars(block).pop("forward", None)
        step()
        cause = str(error).strip().partition("\n")[0]
        reporter.log_message(f"Training is slower because the network could not be compiled: {cause}")


ADAM_LEARNING_RATE_FACTOR = 0.4
LOSS_SCALE_RANGE = (8, 8192)


class TrainStep:
    """Samples a batch, and updates the network and its EMA.

    A step never synchronizes with the device, so on a GPU all of it, sampling included, is one CUDA graph.

    Args:
        network: The network to train, on its device.
        recipe: Selects the optimizers and regularization.
        weight_decay: Muon's weight decay.
        precision: The autocast type.
        datamodule: Supplies the batches and the loss.
        random: The source of per-patch random numbers.
        ranks: The processes over which gradients are averaged.
    """

    def __init__(
        self,
        network: Network,
        recipe: Recipe,
        weight_decay: float,
        precision: torch.dtype,
        datamodule: DataModule,
        random: BatchRandom,
        ranks: Ranks,
    ) -> None:
        self.network, self.ema_model = network.train(), copy.deepcopy(network).eval().requires_grad_(False)
        self._recipe, self._precision, self._ranks = recipe, precision, ranks
        self._datamodule, self._random = datamodule, random
        trained = {name: parameter for name, parameter in network.named_parameters() if parameter.requires_grad}
        self._parameters = list(trained.values())
        self._device = self._parameters[0].device
        self._learning_rate, self._adam_learning_rate, self._ema_weight, self.loss_sum = (
            self._create_scalar(0) for _ in range(4)
        )
        self._loss_scale = self._create_scalar(1024)
        uses_muon = {
            name: recipe.is_fast and is_muon_parameter(name, p, recipe.min_muon_channels) for name, p in trained.items()
        }
        self._muon = Muon([parameter for name, parameter in trained.items() if uses_muon[name]], weight_decay)
        adam_parameters = [parameter for name, parameter in trained.items() if not uses_muon[name]]
        self._adam = Adam(adam_parameters, beta2=0.99 if recipe.is_fast else 0.999)
        self._run_step: Callable[[], None] = self._run_eagerly
        if recipe.is_fast:
            for layer in network.get_post_pooling_layers():
                layer.register_forward_pre_hook(mix_pooled_features)

    def run(self, learning_rate: float, ema_weight: float) -> None:
        """Take one step at `learning_rate`, and blend the new weights into the EMA by `ema_weight`."""
        self._learning_rate.fill_(learning_rate)
        self._adam_learning_rate.fill_(learning_rate * (ADAM_LEARNING_RATE_FACTOR if self._recipe.is_fast else 1))
        self._ema_weight.fill_(ema_weight)
        self._run_step()

    def state_dict(self) -> dict[str, Tensor]:
        """Return the live tensors of the state, under their names in a checkpoint."""
        tensors = {"loss_scale": self._loss_scale, "loss_sum": self.loss_sum}
        for prefix, module in (("network", self.network), ("average", self.ema_model)):
            tensors |= module.state_dict(prefix=f"{prefix}.")
        tensors |= {f"muon.{index}": momentum for index, momentum in enumerate(self._muon.momenta)}
        for name, moments in self._adam.moments.items():
            tensors |= {f"adam.{index}.{name}": moment for index, moment in enumerate(moments)}
        return tensors

    def clone_state(self) -> dict[str, Tensor]:
        """Return a copy of `state_dict`."""
        return {name: tensor.clone() for name, tensor in self.state_dict().items()}

    def load_state_dict(self, saved: dict[str, Tensor]) -> None:
        """Copy the tensors of `saved` into the live state."""
        for name, tensor in self.state_dict().items():
            tensor.copy_(saved[name])

    @contextmanager
    def use_cuda_graph(self, reporter: Reporter) -> Iterator[None]:
        """Within the block, `run` replays a CUDA graph. `reporter` gets a message if compilation fails."""
        initial_state, blocks = self.clone_state(), getattr(self.network, "blocks", nn.ModuleList())
        with capture_cuda_graph(self._run_eagerly, list(blocks.children()), reporter) as replay:
            self.load_state_dict(initial_state)
            self._run_step = replay
            yield

    def _create_scalar(self, value: float) -> Tensor:
        return torch.full((), float(value), device=self._device)

    def _run_eagerly(self) -> None:
        batch = self._datamodule.sample_batch(self._random)
        self.network.zero_grad()
        with use_mixed_precision(self._device, self._precision):
            result, features = run_training_forward(
                self.network, batch.inputs, allow_reparameterization=self._recipe.is_fast, dates=batch.dates
            )
        loss = objective = self._datamodule.compute_loss(result, batch)
        if self._recipe.is_fast and features is not None:
            objective = loss + compute_power_penalty(features)
        (objective * self._loss_scale).backward()
        with torch.no_grad():
            self.loss_sum += loss
            self._update_weights(self._reduce_gradients())

    def _reduce_gradients(self) -> Tensor:
        """Average the gradients over ranks, unscale them and return 1. If any overflowed, zero them and return 0."""
        for unused in (parameter for parameter in self._parameters if parameter.grad is None):
            unused.grad = torch.zeros_like(unused)
        gradients = [parameter.grad for parameter in self._parameters if parameter.grad is not None]
        flat = torch.cat([gradient.flatten() for gradient in gradients])
        if self._ranks.count > 1:
            torch.distributed.all_reduce(flat)
        is_finite = flat.sum().isfinite()
        flat = torch.where(is_finite, flat / (self._loss_scale * self._ranks.count), 0)
        chunks = flat.split([gradient.numel() for gradient in gradients])
        torch._foreach_copy_(gradients, [p.view(g.shape) for p, g in zip(chunks, gradients, strict=True)])
        return is_finite.float()

    def _update_weights(self, is_finite: Tensor) -> None:
        self._adam.step(self._adam_learning_rate, is_finite)
        self._muon.step(self._learning_rate, is_finite)
        self._loss_scale.mul_(0.5 + 0.501 * is_finite).clamp_(*LOSS_SCALE_RANGE)
        ema_parameters: list[Tensor] = list(self.ema_model.parameters())
        differences = torch._foreach_sub(list(self.network.parameters()), ema_parameters)
        torch._foreach_mul_(differences, self._ema_weight)
        torch._foreach_add_(ema_parameters, differences)
        for ema_buffer, buffer in zip(self.ema_model.buffers(), self.network.buffers(), strict=True):
            ema_buffer.copy_(buffer)


def compute_power_penalty(features: Tensor) -> Tensor:
    """Return a loss term that keeps `features` near unit power, and so within fp16's range."""
    # Unlike `mean`, a norm keeps their gradient channels last; in any other layout it would slow every block.
    power = torch.linalg.vector_norm(features, dtype=torch.float32).square() / features.numel()
    return 1e-3 * power.log().relu()


def mix_pooled_features(_: nn.Module, inputs: tuple[Tensor]) -> Tensor:
    """Blend up to half of another patch's pooled features into each patch's, as pooling over a whole tile does."""
    (pooled,) = inputs
    fractions = torch.arange(len(pooled), device=pooled.device) / (2 * len(pooled))
    return pooled.lerp(pooled.roll(1, 0), fractions.to(pooled.dtype).view(-1, *[1] * (pooled.ndim - 1)))
