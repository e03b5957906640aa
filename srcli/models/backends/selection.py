"""Selects the fastest backend for a network, a device and a precision."""

from importlib.util import find_spec
from itertools import product

import torch
from torch import Tensor
from torch.nn import functional as F

from srcli.models.architectures.base import Network
from srcli.models.architectures.drdan import DRDAN
from srcli.models.architectures.gammnet import GAMMNet
from srcli.models.backends.base import Backend
from srcli.models.backends.external import ExternalBackend, OnnxBackend
from srcli.models.backends.int8 import QuantizedDrdan, QuantizedGammnet
from srcli.models.backends.quantization import has_exact_accumulation, is_int8_available
from srcli.models.backends.reparameterized import ReparameterizedDrdan, ReparameterizedGammnet
from srcli.models.external.base import ExternalNetwork
from srcli.models.external.onnx import OnnxNetwork
from srcli.models.probing import generate_test_image
from srcli.models.registry import Model
from srcli.runtime.devices import has_cpu_vnni

KERNEL_WIDTHS = (16, 32, 64)
MIN_COMPUTE_CAPABILITY = (8, 0)
STRIP_COMPUTE_CAPABILITY = (9, 0)
"""The strip kernel keeps a block's weights in 168 KiB of shared memory. Hopper has that much; an A100 does not."""
SELF_TEST_SIZE = (19, 71)
"""Both sides are odd, and two adjacent images span more than one strip of the kernels."""
SELF_TEST_TOLERANCE = 1 / 255


def select_backend(network: Network, device: torch.device, dtype: torch.dtype) -> Backend:
    """Return the fastest backend for inference.

    Args:
        network: In eval mode on the CPU. The backend takes ownership of it.
        device: The device to run on.
        dtype: The type of one of `network.precisions`.
    """
    match network:
        case OnnxNetwork():
            return OnnxBackend(network, device)
        case ExternalNetwork():
            return ExternalBackend(network, device, dtype)
        case _ if device.type == "cpu" and dtype == torch.float32 and list(network.parameters()):
            return _select_winograd_backend(network, device, dtype)
        case DRDAN(is_complete=True):
            return _select_drdan_backend(network, device, dtype)
        case GAMMNet(is_complete=True) if dtype == torch.int8:
            return QuantizedGammnet(network, device)
        case GAMMNet(is_complete=True):
            return ReparameterizedGammnet(network, device, dtype)
    return Backend(network, device, dtype)


def _select_winograd_backend(network: Network, device: torch.device, dtype: torch.dtype) -> Backend:
    # LLVM takes 0.1 s and 100 MB to load.
    from srcli.models.backends import cpu_kernels, winograd

    match network:
        case DRDAN(is_complete=True) if network.head.out_channels % cpu_kernels.PANEL_WIDTH == 0:
            return winograd.WinogradDrdan(network, device, dtype)
        case DRDAN(is_complete=True):
            return ReparameterizedDrdan(network, device, dtype)
        case GAMMNet(is_complete=True) if network.head.out_channels % cpu_kernels.PANEL_WIDTH == 0:
            return winograd.WinogradGammnet(network, device, dtype)
    return winograd.WinogradBackend(network, device, dtype)


def _select_drdan_backend(network: DRDAN, device: torch.device, dtype: torch.dtype) -> Backend:
    if dtype == torch.int8:
        return QuantizedDrdan(network, device)
    if device.type == "cuda" and dtype == torch.float16:
        return _select_cuda_backend(network, device)
    return ReparameterizedDrdan(network, device, dtype)


def _select_cuda_backend(network: DRDAN, device: torch.device) -> Backend:
    """Return the Triton backend if it passes a self-test, and otherwise a torch backend whose `notice` says why."""
    gpu = torch.cuda.get_device_properties(device)
    capability = gpu.major, gpu.minor
    if not find_spec("triton"):
        reason = "Triton is not installed"
    elif torch.version.hip or capability < MIN_COMPUTE_CAPABILITY:
        reason = "they need an NVIDIA GPU of the Ampere generation or later"
    elif network.tail.in_channels not in KERNEL_WIDTHS:
        reason = f"the network's width is {network.tail.in_channels}, and they support {KERNEL_WIDTHS}"
    else:
        from srcli.models.backends.fused import FusedDrdan

        sample = generate_test_image(3, *SELF_TEST_SIZE)
        images = torch.cat([sample, sample.flip(1, 2, 3).square()])
        expected = DRDAN.forward(network, images)
        fused = FusedDrdan(network, device, gpu.multi_processor_count, capability == STRIP_COMPUTE_CAPABILITY)
        try:
            difference = float((fused(images.to(device)).cpu() - expected).abs().max())
        # Triton needs a C compiler, which many GPU images lack, and raises many exception types without one.
        except Exception as error:
            reason = f"Triton failed: {(str(error).strip() or type(error).__name__).splitlines()[-1]}"
        else:
            if difference <= SELF_TEST_TOLERANCE:
                return fused
            reason = f"on a test image they differ from the plain network by {255 * difference:.1f} levels of 255"
    backend = ReparameterizedDrdan(network.cpu(), device, torch.float16)
    backend.notice = f"Running without the fast GPU kernels: {reason}."
    return backend


INT8_VALIDATED_MODELS = {
    *product(("sensor", "drdan", "drdan-lite", "gammnet"), (2, 3, 4)),
    *product(["sensor-lite"], (3, 4)),
}
"""The (name, scale) of shipped weights whose int8 PSNR loss is below 0.02 dB on average and 0.05 dB at worst.

`sensor-lite` x2 is within 0.01 dB of those limits. After retraining a model, measure it again with
`benchmarks/quality.py agreement` and `hillshade`.
"""
PATCH_SIZE, MIN_ROUGHNESS, MAX_SMOOTH_FRACTION = 16, 6 / 255, 0.05
"""A patch's mean third difference is 1 to 5 levels of 255 in resampled terrain, and over 10 in satellite bands."""


def should_default_to_int8(model: Model, device: torch.device) -> bool:
    """Return whether the precision "auto" selects int8 for `model` on `device`."""
    is_validated = model.is_shipped and (model.name, model.scale) in INT8_VALIDATED_MODELS
    return is_validated and device.type == "cpu" and has_cpu_vnni() and is_int8_available() and has_exact_accumulation()


def is_sensitive_to_quantization(image: Tensor) -> bool:
    """Return whether int8 noise would be visible in the output for `image` (1, C, H, W).

    Fine texture and rounding to 8 bits hide the noise. The slopes of smooth terrain do not.
    """
    levels = image * 255
    if (levels - levels.round()).abs().max() < 1e-3:
        return False
    if min(image.shape[2:]) <= 3:
        return True
    roughness = image.diff(3, 2)[..., 3:].abs() + image.diff(3, 3)[:, :, 3:].abs()
    is_smooth = F.avg_pool2d(roughness, PATCH_SIZE, ceil_mode=True) < MIN_ROUGHNESS
    return bool(is_smooth.float().mean() > MAX_SMOOTH_FRACTION)


class AdaptiveInt8Backend(Backend):
    """Selects int8 or floating point from each tile's own pixels, and so identically in any batch and on any rank."""

    def __init__(self, int8_backend: Backend, float_backend: Backend) -> None:
        """Use `float_backend` for tiles that are sensitive to quantization, and `int8_backend` for the others."""
        super().__init__(int8_backend.network, int8_backend.device, int8_backend.dtype)
        self._int8_backend, self._float_backend = int8_backend, float_backend
        self.name = f"{int8_backend.name} ({float_backend.precision} for smooth tiles)"

    @property
    def precision(self) -> str:
        """Always "int8"."""
        return self._int8_backend.precision

    def __call__(self, images: Tensor) -> Tensor:
        """Return the upscaled `images` in fp32."""
        return torch.cat([self._select_backend(image)(image) for image in images.split(1)])

    def _select_backend(self, image: Tensor) -> Backend:
        return self._float_backend if is_sensitive_to_quantization(image) else self._int8_backend
