"""Optimizers that skip an overflowed step without synchronizing with the host, as a CUDA graph requires."""

import torch
from torch import Tensor, nn
from torch.optim.adam import adam


class Adam:
    """Torch's fused Adam, with its state allocated before the first step.

    The class `torch.optim.Adam` imports torch's compiler, allocates its state lazily, and warns at the warm-up steps
    that must precede graph capture.

    Args:
        parameters: The parameters to optimize.
        beta2: The decay of the second moment.
    """

    def __init__(self, parameters: list[nn.Parameter], beta2: float) -> None:
        self._parameters, self._beta2 = parameters, beta2
        self.moments = {
            "step": [parameter.new_zeros(()) for parameter in parameters],
            "exp_avg": [torch.zeros_like(parameter) for parameter in parameters],
            "exp_avg_sq": [torch.zeros_like(parameter) for parameter in parameters],
        }

    @torch.no_grad()
    def step(self, learning_rate: Tensor, is_finite: Tensor) -> None:
        """Update the parameters at `learning_rate` if `is_finite` is 1, and leave them if it is 0."""
        steps, means, squares = self.moments.values()
        adam(
            list(self._parameters),
            [parameter.grad for parameter in self._parameters if parameter.grad is not None],
            means,
            squares,
            [],
            steps,
            fused=True,
            # MPS ignores `found_inf`, so an overflowed step also gets a learning rate of 0.
            lr=learning_rate * is_finite,
            beta1=0.9,
            beta2=self._beta2,
            weight_decay=0,
            eps=1e-8,
            amsgrad=False,
            maximize=False,
            found_inf=1 - is_finite,
        )


MOMENTUM = 0.95
NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)
ADAM_UPDATE_RMS = 0.2


def is_muon_parameter(name: str, parameter: Tensor, min_channels: int = 32) -> bool:
    """Return whether Muon optimizes a parameter: a convolution's weights in the network's body.

    Args:
        name: The parameter's name in its network.
        parameter: The parameter.
        min_channels: The least number of input and output channels.
    """
    return name.startswith(("blocks", "fusion")) and parameter.ndim == 4 and min(parameter.shape[:2]) >= min_channels


class Muon:
    """Muon (Jordan et al., 2024): momentum, with each update replaced by the nearest orthogonal matrix.

    Unlike `torch.optim.Muon`, it takes convolution weights, and updates all of one shape in a batch.

    Args:
        parameters: The convolution weights to optimize.
        weight_decay: The decoupled weight decay.
    """

    def __init__(self, parameters: list[nn.Parameter], weight_decay: float) -> None:
        self._weight_decay = weight_decay
        shapes = dict.fromkeys(parameter.shape for parameter in parameters)
        self._groups = [[parameter for parameter in parameters if parameter.shape == shape] for shape in shapes]
        self.momenta = [group[0].new_zeros(len(group), *group[0].flatten(1).shape) for group in self._groups]

    @torch.no_grad()
    def step(self, learning_rate: Tensor, is_finite: Tensor) -> None:
        """Update the parameters at `learning_rate` if `is_finite` is 1, and leave them if it is 0."""
        for group, momentum in zip(self._groups, self.momenta, strict=True):
            gradients = torch.stack([p.grad for p in group if p.grad is not None]).flatten(2)
            momentum.lerp_(gradients, (1 - MOMENTUM) * is_finite)
            update = (
                _orthogonalize(gradients.lerp(momentum, MOMENTUM)) * ADAM_UPDATE_RMS * max(momentum.shape[1:]) ** 0.5
            )
            weights = torch.stack(list(group))
            # An overflowed step must not move at all: its stale momentum would be normalized to full size.
            change = (update.view_as(weights) + self._weight_decay * weights) * (learning_rate * is_finite)
            torch._foreach_sub_(list(group), list(change))


def _orthogonalize(matrices: Tensor) -> Tensor:
    is_tall = matrices.shape[1] > matrices.shape[2]
    x = matrices.mT if is_tall else matrices
    x = x / (x.norm(dim=(1, 2), keepdim=True) + 1e-12)
    x = x if x.is_cpu or x.is_mps else x.bfloat16()
    a, b, c = NEWTON_SCHULZ
    for _ in range(5):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return (x.mT if is_tall else x).float().contiguous()
