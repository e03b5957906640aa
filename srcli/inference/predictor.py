"""A model loaded on a device."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from srcli.errors import FatalError, Parameter
from srcli.models.backends.base import Backend
from srcli.models.backends.reparameterized import ReparameterizedDrdan
from srcli.models.loading import load_backend
from srcli.models.multi_date.network import FusionInputs, MultiDate
from srcli.models.registry import Model
from srcli.runtime.devices import use_mixed_precision


@dataclass(frozen=True)
class Predictor:
    """Runs a model's backend on tensors from any device, and guarantees finite output."""

    model: Model
    backend: Backend

    @classmethod
    def load(cls, model: Model, device: str = "auto", precision: str = "auto") -> Self:
        """Return a predictor for `model`. `device`, `precision` and the exceptions are as in `load_backend`."""
        return cls(model, load_backend(model, device, precision))

    @property
    def scale(self) -> int:
        """The model's upscaling factor."""
        return self.model.scale

    @property
    def device(self) -> torch.device:
        """The device of the backend's input."""
        return self.backend.device

    @property
    def precision(self) -> str:
        """The name of the backend's precision."""
        return self.backend.precision

    def __call__(self, images: Tensor) -> Tensor:
        """Return the upscaled `images` (N, C, H, W), on the device they came from.

        Half precision can overflow on out-of-distribution content, so a non-finite result is recomputed in fp32.

        Raises:
            FatalError: The result is not finite in fp32 either.
        """
        batch = images.to(self.device)
        with torch.cuda.device(self.device) if self.device.type == "cuda" else nullcontext():
            parts = [self.backend(part) for part in ([batch] if self.backend.is_batch_invariant else batch.split(1))]
            outputs = torch.cat(parts) if len(parts) > 1 else parts[0]
            for index, is_finite in enumerate(outputs.sum((1, 2, 3)).isfinite().tolist()):
                if not is_finite:
                    outputs[index] = self._predict_in_fp32(batch[index : index + 1])[0]
        return outputs.to(images.device)

    def fuse_dates(self, images: Tensor, build_inputs: Callable[[], FusionInputs]) -> tuple[Tensor, Tensor]:
        """Run a multi-date model on a batch of tiles, on the predictor's device.

        Args:
            images: The normalized references (B, 3, H, W).
            build_inputs: Returns the dates. It is called again if the result must be recomputed in fp32.

        Returns:
            The upscaled images, and each date's weight (B, N, H, W).

        Raises:
            FatalError: The result is not finite in fp32 either.
        """
        backend = self.backend
        assert isinstance(backend, ReparameterizedDrdan) and isinstance(backend.network, MultiDate)
        inputs = build_inputs()
        with use_mixed_precision(self.device, backend.dtype):
            features, weights = backend.network.fusion(inputs)
        output = backend(images, features)
        if self.precision != "fp32" and not output.sum().isfinite():
            return replace(self, backend=load_backend(self.model, self.device, "fp32")).fuse_dates(images, build_inputs)
        return self._require_finite(output), weights

    def _predict_in_fp32(self, image: Tensor) -> Tensor:
        return self._require_finite(load_backend(self.model, self.device, "fp32")(image))

    def _require_finite(self, output: Tensor) -> Tensor:
        if not output.isfinite().all():
            problem = f"{self.model.label} gives values that are not finite, even in fp32"
            raise FatalError(f"{problem}; try another ", Parameter("model"))
        return output
