"""Augmentation: makes patches of ordinary imagery cover the range of inputs that `upscale` gives a network."""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

from srcli.data.batch_random import BatchRandom
from srcli.data.degradations import FILTER_RADIUS, Degradation
from srcli.matrix_filters import blur_gaussian
from srcli.training.sampler import Patches

CONTINUOUS_BAND_PROBABILITIES = {"sensor": (0.2, 0.28), "other": (0.03, 0.03)}
"""The probabilities that an RGB patch is treated as one continuous band, and as three."""
FARMLAND_PROBABILITY = 0.15
LINE_COUNT = 6


def make_pairs(
    patches: Patches, scale: int, degradation: Degradation, random: BatchRandom, augment: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """Degrade high-resolution patches into training pairs.

    Args:
        patches: The patches, with a border of FILTER_RADIUS low-resolution pixels that the result lacks.
        scale: The scale factor.
        degradation: How the low-resolution images are made.
        random: The source of per-patch random numbers.
        augment: Whether to vary the bands, contrast and content first.

    Returns:
        The low-resolution images, the high-resolution targets, and which patches are 8-bit RGB.
    """
    hr, is_rgb, is_single_band = patches.hr, patches.is_rgb, patches.band_count == 1
    is_sensor = degradation.kernel == "sensor"
    if augment:
        single_probability, triple_probability = CONTINUOUS_BAND_PROBABILITIES["sensor" if is_sensor else "other"]
        draw = random.uniform()
        is_single_band = is_single_band | (draw < single_probability)
        is_rgb = is_rgb & (draw >= single_probability + triple_probability)
        hr = mix_bands(hr, is_single_band, patches.is_rgb & ~is_rgb, random)
        if is_sensor:
            hr = add_farmland(hr, random.bernoulli(FARMLAND_PROBABILITY) & ~is_rgb, random)
            hr = _add_synthetic_content(torch.where(is_single_band, hr[:, :1], hr), is_single_band, is_rgb, random)
        else:
            hr = _reduce_contrast(hr, random)
    lr, hr = degradation(hr, scale, random, is_single_band, ~is_single_band & ~is_rgb)
    unrounded, hr = crop_border(lr, FILTER_RADIUS), crop_border(hr, FILTER_RADIUS * scale)
    # Most continuous bands have more than 8 bits.
    is_rounded = is_rgb | random.bernoulli(0.15 * augment)
    lr = torch.where(is_rounded, (unrounded * 255).round().clamp(0, 255) / 255, unrounded)
    return torch.where(is_single_band, lr[:, :1], lr), hr, is_rgb


def crop_border(images: Tensor, margin: int) -> Tensor:
    """Return `images` without `margin` pixels on each side."""
    return images[..., margin:-margin, margin:-margin]


def mix_bands(hr: Tensor, is_single_band: Tensor, is_multispectral: Tensor, random: BatchRandom) -> Tensor:
    """Return `hr` with its channels shuffled by `random`, or one of them repeated where `is_single_band`.

    Other patches are blended into those marked `is_multispectral`. That lowers the correlation between channels,
    which is higher in photographs than in satellite bands.
    """
    other_patches = torch.stack([hr[:, channel].roll(channel + 1, 0) for channel in range(3)], 1)
    hr = hr.lerp(other_patches, (is_multispectral & ~is_single_band) * 0.4 * random.uniform().square())
    shuffled = random.uniform(shape=(3, 1, 1)).argsort(1)
    order = torch.where(random.bernoulli(0.1), shuffled, torch.arange(3, device=random.device)[:, None, None])
    return hr.gather(1, torch.where(is_single_band, shuffled[:, :1], order).expand_as(hr))


def _reduce_contrast(hr: Tensor, random: BatchRandom) -> Tensor:
    gain = torch.where(random.bernoulli(0.15), random.uniform(0.4, 1), 1)
    return hr * gain + (1 - gain) * random.uniform(shape=(3, 1, 1))


def _add_synthetic_content(hr: Tensor, is_single_band: Tensor, is_rgb: Tensor, random: BatchRandom) -> Tensor:
    """Add content that aerial photographs lack: radar speckle, smooth terrain, cloud, and map linework."""
    size = hr.shape[-1]
    speckle = random.normal(1, size, size)
    speckle = torch.where(random.bernoulli(0.5), speckle, 2 * F.avg_pool2d(speckle, 3, 1, 1))
    has_speckle = is_single_band & random.bernoulli(0.15)
    hr = torch.where(has_speckle, 0.6 * hr * (speckle * random.uniform(0.1, 0.5)).exp(), hr)

    hr = torch.where(is_single_band & random.bernoulli(0.15), _generate_random_field(size, (1.3, 3.6), random), hr)
    hr = add_cloud(hr, random.bernoulli(0.3 - 0.24 * is_rgb), random)

    is_map = random.bernoulli(0.04)
    background, foreground = (
        torch.where(is_single_band, color[:, :1], color) for color in random.uniform(shape=(2, 3, 1, 1)).unbind(1)
    )
    hr = torch.where(is_map & random.bernoulli(0.5), background.sqrt(), hr)
    return torch.lerp(hr, foreground.square(), _draw_lines(size, random) * is_map).clamp(0, 1)


def add_cloud(hr: Tensor, is_selected: Tensor, random: BatchRandom) -> Tensor:
    """Return `hr` with cloud, drawn by `random`, over the images that `is_selected` marks.

    Most of it is soft, where a model that sharpens edges loses to bicubic.
    """
    thickness, shading = (_generate_random_field(hr.shape[-1], (1.6, 2.4), random) for _ in range(2))
    steepness = (0.5 + 5 * random.uniform() ** 4).exp()
    opacity = ((thickness - random.uniform(0.3, 0.65)) * steepness).clamp(0, 1)
    cloud = random.uniform(0.9, 2) * (1 - random.uniform(0, 0.9) * shading)
    return torch.where(is_selected, torch.lerp(hr * random.uniform(0.15, 1), cloud, opacity), hr)


def _generate_random_field(size: int, slopes: tuple[float, float], random: BatchRandom) -> Tensor:
    """Return fields (N, 1, size, size) in [0, 1] whose spectrum is a power law with an exponent within `slopes`."""
    rows, columns = torch.fft.fftfreq(size, device=random.device), torch.fft.rfftfreq(size, device=random.device)
    corner_frequency = 0.01 * 15 ** random.uniform().square()
    frequency = torch.hypot(torch.hypot(rows[:, None], columns), corner_frequency)
    spectrum = torch.fft.rfft2(random.normal(1, size, size)) * frequency ** -random.uniform(*slopes)
    field = torch.fft.irfft2(spectrum, s=(size, size))
    low, high = field.amin((2, 3), keepdim=True), field.amax((2, 3), keepdim=True)
    return (field - low) / (high - low)


def _draw_lines(size: int, random: BatchRandom) -> Tensor:
    """Return the coverage (N, 1, size, size) of LINE_COUNT random antialiased lines."""
    shape = (LINE_COUNT, 1, 1)
    position = torch.arange(size, device=random.device) - size / 2
    angle = random.uniform(0, math.pi, shape)
    distance = position * angle.cos() + position[:, None] * angle.sin() - random.uniform(-size / 2, size / 2, shape)
    return (random.uniform(0, 2, shape).exp() - distance.abs()).clamp(0, 1).amax(1, keepdim=True)


def add_farmland(hr: Tensor, is_selected: Tensor, random: BatchRandom) -> Tensor:
    """Return `hr` (N, 3, H, H) with fields and narrow roads, drawn by `random`, where `is_selected`.

    Aerial images cover too little land to hold many, but at a satellite's pixel size they cause most of the aliasing.
    """
    size, boundary_count = hr.shape[-1], 10
    shape, x = (boundary_count, 1, 1), torch.arange(size, device=hr.device) - size / 2
    right_angles = math.pi / 2 * random.uniform(0, 1, shape).round()
    angles = torch.where(random.uniform(shape=shape) < 0.5, right_angles, random.uniform(0, 4, shape))
    angles = angles + random.uniform(0, math.pi)
    along, across = (x * angle.cos() + x[:, None] * angle.sin() for angle in (angles + math.pi / 2, angles))
    bends = (along / random.uniform(12, 90, shape) + random.uniform(0, 7, shape)).sin()
    distances = across + random.uniform(-12, 14, shape).relu() * bends - random.uniform(-size / 2, size / 2, shape)
    # The sine of a random sum over the boundaries gives each parcel an unrelated tone.
    parcels = (3 * random.normal(2, boundary_count) @ (distances > 0).float().flatten(2)).unflatten(2, (size, size))
    tones = blur_gaussian(parcels.sin(), 0.6) * random.uniform(0.02, 0.16)
    fields = tones[:, :1] * random.uniform(0.6, 1.2, (3, 1, 1)) + tones[:, 1:] * 0.3 * random.normal(3, 1, 1)
    coverage = (random.uniform(-1.5, 3, shape) - distances.abs()).clamp(0, 1)
    roads = coverage * random.uniform(-0.6, 1, shape) * random.uniform(0.1, 0.5)
    roads = roads.amax(1, keepdim=True).relu() + roads.amin(1, keepdim=True).clamp(max=0)
    texture = (hr - hr.mean((2, 3), keepdim=True)) * random.uniform(0.1, 0.8)
    return torch.where(is_selected, 0.45 + texture + fields + roads * random.uniform(0.8, 1.2, (3, 1, 1)), hr)
