"""Measures a network's scale, input requirements and halo by running it."""

import math
from collections.abc import Callable
from contextlib import ExitStack, suppress

import torch
from torch import Tensor
from torch.nn import functional as F

from srcli.errors import SrcliError
from srcli.models.architectures.base import Network
from srcli.models.card import MAX_SCALE, MAX_SIZE_MULTIPLE

UpscaleFunction = Callable[[Tensor], Tensor]

PROBE_SIZE = 32
SIZE_MULTIPLES = (*range(1, 65), 128, MAX_SIZE_MULTIPLE)
VALUE_RANGES = ((0, 1), (0, 255), (-1, 1))
MAX_MEAN_ERROR = 0.2
"""As a fraction of the value range. A larger mean absolute error means that the network fails in that range."""
HALO_CANDIDATES = (8, 12, 16, 20, 24, 32)
HALO_TOLERANCE = 0.5 / 255


def summarize_error(error: BaseException) -> str:
    """Return the first line of the message of `error`, since third-party messages can be very long."""
    return str(error).strip().partition("\n")[0][:300] or type(error).__name__


def round_up(size: int, multiple: int) -> int:
    """Return the smallest multiple of `multiple` that is at least `size`."""
    return size + -size % multiple


def generate_test_image(band_count: int, height: int, width: int) -> Tensor:
    """Return a fixed synthetic image (1, `band_count`, `height`, `width`) with sharp edges and correlated bands."""
    generator, image = torch.Generator().manual_seed(0), torch.full((1, band_count, height, width), 0.45)
    for patch_size in (2, 5, 13):
        shape = 1, band_count + 1, height // patch_size + 1, width // patch_size + 1
        noise = torch.rand(shape, generator=generator) - 0.5
        image += F.interpolate(noise[:, :1] + 0.3 * noise[:, 1:], (height, width)) * patch_size**0.5 / 16
    return image


def measure_scale(upscale: UpscaleFunction, band_count: int, height: int, width: int) -> int:
    """Return the scale of `upscale` on a test image of shape (1, `band_count`, `height`, `width`).

    Raises:
        SrcliError: `upscale` fails, or its output is not the same bands at an integer scale.
    """
    try:
        output = upscale(generate_test_image(band_count, height, width))
    except Exception as error:
        raise SrcliError(f"it fails on an image of {band_count} bands: {summarize_error(error)}") from error
    shape = tuple(output.shape) if isinstance(output, Tensor) else f"a {type(output).__name__}"
    for scale in range(1, MAX_SCALE + 1):
        if shape == (1, band_count, scale * height, scale * width):
            return scale
    raise SrcliError(
        f"it returns {shape} for an input of {(1, band_count, height, width)}; "
        f"a model must return the same bands, from 1 to {MAX_SCALE} times as large"
    )


def measure_size_requirements(upscale: UpscaleFunction, band_count: int) -> tuple[int, int, int]:
    """Return the scale, size multiple and smallest size known to work for `upscale` on `band_count` bands.

    Raises:
        SrcliError: No multiple in SIZE_MULTIPLES works.
    """
    errors = []
    for multiple in SIZE_MULTIPLES:
        # The greatest common divisor of two consecutive multiples is `multiple` itself.
        size = round_up(PROBE_SIZE, multiple)
        try:
            scale = measure_scale(upscale, band_count, size, size + multiple)
        except SrcliError as error:
            errors.append(error)
            continue
        with suppress(SrcliError):
            if measure_scale(upscale, band_count, multiple, multiple) == scale:
                size = multiple
        return scale, multiple, size
    raise errors[-1]


def measure_value_ranges(
    upscale: UpscaleFunction, band_count: int, scale: int, height: int, width: int
) -> tuple[int, ...]:
    """Return the input and output ranges that a network was trained on, which no file format records.

    Args:
        upscale: The network.
        band_count: Its number of channels.
        scale: Its upscaling factor.
        height: An input height that it accepts.
        width: An input width that it accepts.

    Returns:
        The lowest and highest input, then those of the output if they differ. The result is (0, 1) unless the network
        fails in that range and works with others of VALUE_RANGES.

    Raises:
        SrcliError: Its output is far outside every one of VALUE_RANGES.
    """
    hr = generate_test_image(band_count, scale * height, scale * width)
    lr = F.interpolate(hr, (height, width), mode="bicubic", antialias=True)
    errors: dict[tuple[int, ...], float] = {}
    for low, high in VALUE_RANGES:
        output = upscale(lr * (high - low) + low)
        for output_low, output_high in VALUE_RANGES:
            error = float(((output - output_low) / (output_high - output_low) - hr).abs().mean().nan_to_num(1e9))
            if (output_low, output_high) == (low, high):
                errors[low, high] = error
            elif error < MAX_MEAN_ERROR:
                errors[low, high, output_low, output_high] = error
    default_error, best = errors[VALUE_RANGES[0]], min(errors, key=errors.__getitem__)
    bicubic_error = float((F.interpolate(lr, hr.shape[2:], mode="bicubic") - hr).abs().mean())
    only_best_gains = errors[best] < 0.95 * bicubic_error < default_error
    selected = best if only_best_gains or default_error > max(MAX_MEAN_ERROR, 4 * errors[best]) else VALUE_RANGES[0]
    if errors[selected] > 1 and math.isfinite(mean := float(upscale(lr).mean())):
        known_ranges = ", ".join(f"{low} to {high}" for low, high in VALUE_RANGES)
        raise SrcliError(
            f"it returns a mean of {mean:.4g} for an input with a mean of {float(lr.mean()):.2f}; "
            f"a model must take and return values in one of the ranges {known_ranges}"
        )
    return selected


@torch.no_grad()
def measure_network_halo(network: Network, images: Tensor, period: int | None = None) -> int:
    """Return the distance from a cropped edge beyond which cropping changes no output by more than HALO_TOLERANCE.

    No halo can make globally pooled features equal, so the cropped pass reuses those of the full pass.

    Args:
        network: The network to measure.
        images: Its input (N, C, H, W).
        period: The horizontal period of `images`, if they repeat. One period is then cropped, which keeps pooled
            features nearly equal without hooks. The error that remains far from the edge raises the tolerance.
    """
    crop = period or images.shape[-1] // 4
    pooled: list[tuple[Tensor, ...]] = []

    def run_network(x: Tensor, hook: Callable[..., tuple[Tensor, ...] | None]) -> Tensor:
        with ExitStack() as hooks:
            for layer in network.get_post_pooling_layers():
                hooks.enter_context(layer.register_forward_pre_hook(hook))
            return network(x)

    full = run_network(images, lambda _, inputs: pooled.append(inputs))
    cropped = run_network(images[..., crop:], lambda *_: pooled.pop(0))
    errors = (full[..., crop * network.scale :] - cropped).abs().amax((0, 1, 2))
    errors = errors.view(-1, network.scale).amax(1)[:period]
    tolerance = max(HALO_TOLERANCE, 2 * float(errors[-period // 4 :].max()) if period else 0)
    return next((halo for halo in HALO_CANDIDATES if (errors[halo:] <= tolerance).all()), HALO_CANDIDATES[-1])


def probe_halo(network: Network, band_count: int) -> int:
    """Return the halo of `network`, measured on a periodic test image of `band_count` bands."""
    height, period = (round_up(size, network.requirements.multiple) for size in (PROBE_SIZE, 2 * HALO_CANDIDATES[-1]))
    return measure_network_halo(network, generate_test_image(band_count, height, period).tile(3), period)
