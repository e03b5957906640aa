"""The backend interface, whose default implementation runs any network unmodified, and shared tensor helpers."""

import torch
from torch import Tensor, nn

from srcli.runtime.devices import get_precision_name, use_mixed_precision


class Backend:
    """Maps fp32 images (N, bands, H, W) in [0, 1] to upscaled fp32 images. Calls are thread-safe."""

    name = "plain torch"
    is_batch_invariant = False
    """Whether an image's output is independent of its batch. cuDNN and oneDNN do not guarantee that."""
    memory_format = torch.channels_last

    def __init__(self, network: nn.Module, device: torch.device, dtype: torch.dtype) -> None:
        """Move `network` to `device`, to run with autocast to `dtype`."""
        self.network = network.to(device, memory_format=self.memory_format)  # type: ignore[call-overload]
        self.device, self.dtype = device, dtype
        self.notice = ""
        """A sentence for the user, such as the reason for a fallback."""

    def __call__(self, images: Tensor) -> Tensor:
        """Return the upscaled `images` in fp32."""
        with use_mixed_precision(self.device, self.dtype):
            return self.network(to_channels_last(images)).float()

    @property
    def precision(self) -> str:
        """The precision's name, as the `precision` option spells it."""
        return get_precision_name(self.dtype)

    def __str__(self) -> str:
        return f"{self.device}, {self.name}, {self.precision}"


def to_channels_last(images: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """Return `images` in channels-last layout, converted to `dtype` if it is given."""
    return images.to(dtype or images.dtype).contiguous(memory_format=torch.channels_last)


def view_as_matrix(features: Tensor) -> Tensor:
    """Return a (pixels, channels) view of channels-last `features`, on which a 1x1 convolution is a matrix product."""
    return features.permute(0, 2, 3, 1).view(-1, features.shape[1])


def upcast_for_exp(values: Tensor) -> Tensor:
    """Return `values` in fp32, or in fp64 on the CPU, where the last bit of `exp` depends on the thread count."""
    return values.double() if values.is_cpu else values.float()


def sum_pixels(matrix: Tensor, width: int) -> Tensor:
    """Return the channel sums of `matrix` (pixels, channels), row by row of `width` pixels.

    That order makes the result independent of the thread count.
    """
    return matrix.view(-1, width, matrix.shape[1]).mean(1).float().sum(0) * width
