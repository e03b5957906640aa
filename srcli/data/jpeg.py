"""Baseline JPEG compression as tensor operations, which run on the device that holds the images."""

from functools import cache

import torch
from torch import Tensor
from torch.nn import functional as F

# Quantization tables K.1 and K.2 of ITU-T T.81.
LUMA_TABLE = (
    (16, 11, 10, 16, 24, 40, 51, 61),
    (12, 12, 14, 19, 26, 58, 60, 55),
    (14, 13, 16, 24, 40, 57, 69, 56),
    (14, 17, 22, 29, 51, 87, 80, 62),
    (18, 22, 37, 56, 68, 109, 103, 77),
    (24, 35, 55, 64, 81, 104, 113, 92),
    (49, 64, 78, 87, 103, 121, 120, 101),
    (72, 92, 95, 98, 112, 100, 103, 99),
)
CHROMA_TABLE_CORNER = ((17, 18, 24, 47), (18, 21, 26, 66), (24, 26, 56, 99), (47, 66, 99, 99))
RGB_TO_YCBCR = ((0.299, 0.587, 0.114), (-0.168736, -0.331264, 0.5), (0.5, -0.418688, -0.081312))


def simulate_jpeg(images: Tensor, quality: Tensor) -> Tensor:
    """Return `images` (N, C, H, W) in [0, 1] after JPEG compression at `quality` (N, 1, 1, 1).

    Three channels are RGB with 4:2:0 chroma subsampling, libjpeg's default. Otherwise each channel is grayscale.
    """
    _, luma_table, chroma_table, to_ycbcr, to_rgb = _get_constants(images.device, images.dtype)
    height, width = images.shape[-2:]
    levels = F.pad((images * 255).clamp(0, 255).round(), (0, -width % 16, 0, -height % 16), mode="replicate") - 128
    if images.shape[1] == 3:
        luma, chroma = torch.einsum("oc,nchw->nohw", to_ycbcr, levels).split([1, 2], 1)
        luma = _quantize_blocks(luma, luma_table, quality)
        chroma = _quantize_blocks(F.avg_pool2d(chroma, 2), chroma_table, quality)
        chroma = F.interpolate(chroma, scale_factor=2, mode="bilinear")
        levels = torch.einsum("oc,nchw->nohw", to_rgb, torch.cat([luma, chroma], 1))
    else:
        levels = _quantize_blocks(levels, luma_table, quality)
    return (levels[..., :height, :width] + 128).clamp(0, 255) / 255


def _quantize_blocks(planes: Tensor, table: Tensor, quality: Tensor) -> Tensor:
    dct_matrix = _get_constants(planes.device, planes.dtype)[0]
    percent = torch.where(quality < 50, 5000 / quality, 200 - 2 * quality)[..., None, None]
    steps = ((table * percent + 50) / 100).floor().clamp(1, 255)
    coefficients = dct_matrix @ planes.unfold(2, 8, 8).unfold(3, 8, 8) @ dct_matrix.T
    blocks = dct_matrix.T @ ((coefficients / steps).round() * steps) @ dct_matrix
    return blocks.transpose(3, 4).reshape(planes.shape)


@cache
def _get_constants(device: torch.device, dtype: torch.dtype) -> tuple[Tensor, ...]:
    """Return the DCT, quantization and color matrices. Cached, because a CUDA graph cannot copy from the host."""
    index = torch.arange(8.0)
    dct_matrix = torch.cos(torch.pi * index[:, None] * (index + 0.5) / 8) / 2
    dct_matrix[0] /= 2**0.5
    chroma_table = F.pad(torch.tensor(CHROMA_TABLE_CORNER), (0, 4, 0, 4), value=99)
    to_ycbcr = torch.tensor(RGB_TO_YCBCR)
    constants = dct_matrix, torch.tensor(LUMA_TABLE), chroma_table, to_ycbcr, to_ycbcr.inverse()
    return tuple(constant.to(device, dtype) for constant in constants)
