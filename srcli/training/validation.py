"""The fixed validation pairs on which a run is monitored and its best weights are selected."""

import random
from collections.abc import Sequence
from itertools import product

import torch
from torch import Tensor
from torch.nn import functional as F

from srcli.data.chips import Chip, SkipCallback, map_chips
from srcli.errors import Parameter, SrcliError
from srcli.evaluation.metrics import compute_psnr, rgb_to_luma
from srcli.models.architectures.base import Network
from srcli.resampling import mirror_indexes
from srcli.training.datamodule import Batch, ValidationResult
from srcli.training.sampler import EncodedBands, Patches, decode_patches, encode_chip, get_channel_planes

VALIDATION_PATCH_SIZE = 48
VALIDATION_BATCH_SIZE = 8
PREVIEW_COUNT = 4


def load_validation_patches(
    chips: Sequence[Chip], scale: int, margin: int, device: torch.device, on_skip: SkipCallback
) -> Patches:
    """Return one validation patch from each band group of `chips`.

    Args:
        chips: The validation chips.
        scale: The scale factor.
        margin: Extra low-resolution pixels on each side.
        device: The training device. A GPU gets up to 128 patches, and a CPU 32.
        on_skip: Called with the error of each unreadable chip.

    Raises:
        SrcliError: No chip has valid pixels.
    """
    max_count, border = 32 if device.type == "cpu" else 128, (margin + 1) * scale
    patch_size = (VALIDATION_PATCH_SIZE + 2 * margin) * scale
    crops: list[list[Tensor]] = []
    for groups in map_chips(encode_chip, random.Random(0).sample(list(chips), len(chips)), on_skip):
        candidates = (_crop_most_valid(group, patch_size, scale) for group in groups[:4])
        crops += [crop for crop in candidates if (crop[2][:, border:-border, border:-border] >= 0).any()]
        if len(crops) >= max_count:
            break
    if not crops:
        raise SrcliError("every validation chip is unreadable or all nodata; pass other images as ", Parameter("val"))
    band_count, is_rgb, hr, *lr = map(torch.stack, zip(*crops[:max_count], strict=True))
    return Patches(
        *decode_patches(hr, band_count), decode_patches(lr[0], band_count)[0] if lr else None, band_count, is_rgb
    )


class ValidationSet:
    """Scores networks on the batch `pairs`."""

    def __init__(self, pairs: Batch) -> None:
        assert pairs.valid is not None
        self._pairs, self._scale = pairs, pairs.target.shape[-1] // pairs.inputs.shape[-1]
        self._valid = F.pad(pairs.valid.float(), (-self._scale,) * 4)
        self._bicubic_psnr = self._compute_psnr(pairs.upsample_bicubic())
        self._preview_indexes = pairs.target.diff().abs().mean((1, 2, 3)).argsort(descending=True)[:PREVIEW_COUNT]

    @property
    def most_detailed(self) -> Batch:
        """The pairs whose targets have the largest mean gradient."""
        return self._pairs.select(self._preview_indexes)

    @torch.no_grad()
    def evaluate(self, network: Network) -> ValidationResult:
        """Return the PSNR of `network`, with a preview of bicubic, its output and the target side by side."""
        outputs = [network(batch) for batch in self._pairs.inputs.split(VALIDATION_BATCH_SIZE)]
        results = self._pairs.denormalize(torch.cat(outputs))
        columns = self.most_detailed.upsample_bicubic(), results[self._preview_indexes], self.most_detailed.target
        return ValidationResult(self._compute_psnr(results), self._bicubic_psnr, tile_previews(columns))

    def _compute_psnr(self, results: Tensor) -> float:
        """Return the mean luma PSNR of `results`, without a border of one low-resolution pixel."""
        errors = rgb_to_luma(results.clamp(0, 1) * 255) - rgb_to_luma(self._pairs.target * 255)
        errors = F.pad(errors, (-self._scale,) * 4)
        # 1/36 is the luma error of rounding to 8 bits, which bounds the PSNR of a constant crop.
        return float(compute_psnr(errors, self._valid, data_range=255, mse_floor=1 / 36).mean())


def tile_previews(columns: Sequence[Tensor]) -> Tensor:
    """Return one image (3, H, W) that shows each of `columns`, a batch of images, from top to bottom."""
    return torch.cat(list(torch.cat([F.pad(column, (1,) * 4, value=1) for column in columns], 3)), 1)


def _crop_most_valid(group: EncodedBands, patch_size: int, scale: int) -> list[Tensor]:
    """Return the group's band count, RGB flag, the square with the most valid pixels, and any low-resolution one."""
    hr, stride = torch.from_numpy(group.hr), 1 if group.lr is None else scale

    def list_axis_indexes(size: int) -> list[Tensor]:
        starts = dict.fromkeys(((size - patch_size) // (2 * stride) * stride, 0, max(0, size - patch_size)))
        return [mirror_indexes(torch.arange(patch_size) + start, size) for start in starts]

    squares = product(*map(list_axis_indexes, hr.shape[1:]))
    rows, columns = max(squares, key=lambda square: int((hr[0, square[0][:, None], square[1]] >= 0).sum()))
    crops = [hr[:, rows[:, None], columns]]
    if group.lr is not None:
        crops.append(torch.from_numpy(group.lr)[:, rows[::scale, None] // scale, columns[::scale] // scale])
    attributes = [torch.tensor([[[attribute]]]) for attribute in (len(hr), group.is_rgb)]
    return attributes + [crop[get_channel_planes(len(hr), torch.arange(3))] for crop in crops]
