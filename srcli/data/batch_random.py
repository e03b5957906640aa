"""Random numbers for each image of a batch."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

MAX_FLOAT32_BELOW_ONE = 1 - 2**-24


@dataclass(frozen=True)
class BatchRandom:
    """Draws random numbers for each image of a batch.

    Draws stay on `device` and never affect Python control flow, so that a CUDA graph can replay them.
    """

    batch_size: int
    device: torch.device
    generator: torch.Generator | None = None

    @classmethod
    def from_seed(cls, seed: int, batch_size: int = 1) -> "BatchRandom":
        """Return a CPU generator, seeded with `seed`, for `batch_size` images."""
        return cls(batch_size, torch.device("cpu"), torch.Generator().manual_seed(seed))

    def uniform(self, low: float = 0, high: float = 1, shape: tuple[int, ...] = (1, 1, 1)) -> Tensor:
        """Draw stratified uniform samples.

        Each image draws from its own stratum, so every batch covers the whole range and gradients have less variance.

        Args:
            low: The inclusive lower bound.
            high: The exclusive upper bound.
            shape: The shape of each image's samples. The default broadcasts to (N, C, H, W).

        Returns:
            A tensor (batch_size, *shape).
        """
        order, jitter = torch.rand(2, self.batch_size, *shape, device=self.device, generator=self.generator)
        return low + (high - low) * ((order.argsort(0) + jitter) / self.batch_size).clamp(max=MAX_FLOAT32_BELOW_ONE)

    def log_uniform(self, low: float, high: float, shape: tuple[int, ...] = (1, 1, 1)) -> Tensor:
        """Return samples (batch_size, *`shape`) from `low` to `high` whose logarithms are as from `uniform`."""
        return self.uniform(math.log(low), math.log(high), shape).exp()

    def bernoulli(self, probability: Tensor | float) -> Tensor:
        """Return stratified booleans (batch_size, 1, 1, 1), each true with `probability`."""
        return self.uniform() < probability

    def normal(self, *shape: int) -> Tensor:
        """Return standard normal samples (batch_size, *shape)."""
        return torch.randn(self.batch_size, *shape, device=self.device, generator=self.generator)
