"""The interface between the training loop and its data."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from srcli.data.batch_random import BatchRandom
from srcli.models.architectures.base import Network
from srcli.models.card import ModelCard
from srcli.models.multi_date.network import FusionInputs
from srcli.resampling import upsample_bicubic


class HeldOutDate(NamedTuple):
    """A real date that the multi-date network does not see, and must predict."""

    detail: Tensor
    """(B, 3, 2H, 2W), in the units of the date that is shown."""
    flow: Tensor
    """(B, 3, 2, H, W), from each pixel to the nearest detector sample in `detail`."""
    weight: Tensor
    """(B, 1, H, W), low where the surface changed."""
    unit: Tensor
    """(B, 3, H, W), the factor from `detail` to the network's differences between dates."""


class Batch(NamedTuple):
    """Training pairs, stacked along the first dimension."""

    inputs: Tensor
    """The network's input."""
    target: Tensor
    """The expected output."""
    valid: Tensor | None = None
    """The mask of valid target pixels, in a shape that broadcasts to `target`. None means all are valid."""
    contrast: Tensor | None = None
    """For normalized inputs, the factor from the network's units to the target's."""
    offset: Tensor | None = None
    is_rgb: Tensor | None = None
    dates: FusionInputs | None = None
    """The other input of a multi-date network."""
    held_out: HeldOutDate | None = None
    """For the first pairs, in place of `target`."""

    def denormalize(self, result: Tensor) -> Tensor:
        """Return the network's output `result` in the units of `target`."""
        return result if self.contrast is None or self.offset is None else self.offset.addcmul(result, self.contrast)

    def upsample_bicubic(self) -> Tensor:
        """Return the bicubic upsampling of `inputs`, in the units of `target`."""
        return self.denormalize(upsample_bicubic(self.inputs, self.target.shape[-1] // self.inputs.shape[-1]))

    def select(self, indexes: Tensor) -> "Batch":
        """Return the pairs at `indexes`."""
        return Batch._make(part[indexes] if isinstance(part, Tensor) else part for part in self)


def concatenate_batches(batches: Sequence[Batch], device: torch.device | None = None) -> Batch:
    """Return the tensors of `batches` joined, on `device` if given. Other fields are left unset."""
    fields = zip(*batches, strict=True)
    return Batch._make(torch.cat(parts).to(device) if isinstance(parts[0], Tensor) else None for parts in fields)


@dataclass(frozen=True)
class ValidationResult:
    """The validation PSNR of a network and of bicubic, in dB, with a preview image."""

    psnr: float
    bicubic_psnr: float
    samples: Tensor
    """A preview image (3, H, W) in [0, 1]."""


class DataModule(ABC):
    """Supplies a run's training batches, loss and validation."""

    @abstractmethod
    def prepare_step(self, step: int) -> None:
        """Do the host's work for `step`. The data loaded must depend only on `step`, so that resuming is exact."""

    @abstractmethod
    def sample_batch(self, random: BatchRandom) -> Batch:
        """Return a batch drawn from `random`. A CUDA graph replays this: no synchronization and no host tensors."""

    @abstractmethod
    def compute_loss(self, result: Tensor, batch: Batch) -> Tensor:
        """Return the loss of the network's output `result` for `batch`: positive, and under 4 unless diverged."""

    @abstractmethod
    def validate(self, network: Network) -> ValidationResult:
        """Return the scores of `network` without post-processing. The PSNR is NaN if its output has a NaN."""

    @abstractmethod
    def complete_card(self, card: ModelCard, network: Network) -> ModelCard:
        """Return `card` with the fields that are measured from `network` on the data, such as the halo."""

    @abstractmethod
    def close(self) -> None:
        """Stop background loading."""
