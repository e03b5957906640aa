"""Training recipes: the loss, optimizer, learning-rate schedule and default sizes."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import override

from torch import Tensor

from srcli.models.registry import GUIDED, MULTI_DATE
from srcli.training import losses
from srcli.training.datamodule import Batch
from srcli.training.date_losses import compute_date_loss

PAPER_EPOCHS = 1500


@dataclass(frozen=True)
class Recipe:
    """A named set of training hyperparameters."""

    name: str
    loss: Callable[[Tensor, Batch], Tensor]
    min_muon_channels: int = 32
    """Layers with fewer channels are optimized by Adam."""

    @property
    def is_fast(self) -> bool:
        """Whether training uses Muon, augmentation and a weight EMA. The paper's recipe uses none of them."""
        return self.name != "paper"

    def get_batch_and_patch_size(self, on_gpu: bool) -> tuple[int, int]:
        """Return the default batch size and low-resolution patch size, which are larger if `on_gpu`."""
        if not self.is_fast:
            return 16, 48
        return (32, 64) if on_gpu else (12, 36)

    def get_step_count(self, on_gpu: bool, image_count: int, batch_size: int) -> int:
        """Return the default number of steps.

        Args:
            on_gpu: Whether the device is a GPU.
            image_count: The number of training chips, which is the length of the paper's epoch.
            batch_size: The number of patches per step.
        """
        if not self.is_fast:
            return max(1, PAPER_EPOCHS * image_count // batch_size)
        return 40_000 if on_gpu else 2_000

    def get_peak_learning_rate(self, width: int, is_finetuning: bool) -> float:
        """Return the default peak learning rate for a network of `width` channels, lower if `is_finetuning`."""
        if not self.is_fast:
            return 1e-4
        # Gains compound along DRDAN's linear paths: at 64 channels, 2e-3 diverged in fp16 within 10,000 steps.
        learning_rate = 1e-3 if width >= 64 else 2.5e-3
        return 0.4 * learning_rate if is_finetuning else learning_rate

    def get_weight_decay(self, width: int) -> float:
        """Return Muon's weight decay for a network of `width` channels."""
        return 0.15 if width >= 64 else 0.05

    def get_learning_rate_factor(self, step: int, progress: float) -> float:
        """Return the fraction of the peak learning rate for `step`, at `progress` from 0 to 1 through the run."""
        if not self.is_fast:
            return 0.1 ** min(2, int(3 * progress))
        warm_up = max((step + 1) / 300, progress / 0.05)
        return max(0.005, min(1, warm_up, (1 - progress) / 0.85))

    def get_ema_weight(self, step: int) -> float:
        """Return the weight of `step` in the exponential moving average that is validated and saved."""
        return max(0.001, min(1, 20 / (step + 1))) if self.is_fast else 1


class GuidedRecipe(Recipe):
    """The recipe of the guided network, whose small size and normalized input allow a far higher learning rate."""

    @override
    def get_batch_and_patch_size(self, on_gpu: bool) -> tuple[int, int]:
        return (64 if on_gpu else 16), 24

    @override
    def get_step_count(self, on_gpu: bool, image_count: int, batch_size: int) -> int:
        return 40_000 if on_gpu else 5_000

    @override
    def get_peak_learning_rate(self, width: int, is_finetuning: bool) -> float:
        return 2e-3 if is_finetuning else 6e-3

    @override
    def get_weight_decay(self, width: int) -> float:
        return 0.03


class MultiDateRecipe(Recipe):
    """The recipe of the multi-date network, for which each patch has several dates."""

    @override
    def get_batch_and_patch_size(self, on_gpu: bool) -> tuple[int, int]:
        return (32, 48) if on_gpu else (6, 32)


RECIPES = {
    recipe.name: recipe
    for recipe in (
        Recipe("fast", losses.compute_l1_rmse_loss),
        Recipe("paper", losses.compute_l1_loss),
        Recipe("robust", losses.compute_robust_loss),
        GuidedRecipe(GUIDED, losses.compute_guided_loss, min_muon_channels=16),
        MultiDateRecipe(MULTI_DATE, compute_date_loss, min_muon_channels=24),
    )
}
