"""Selects the device and the precision, and copies batches between host and device."""

import re
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from itertools import batched
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from srcli.errors import Parameter, SrcliError, UsageError
from srcli.runtime.distributed import get_local_rank

PRECISIONS = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
MAX_FIXED_BATCH_SIZE = 11
"""A third of the executor's 32 tiles, rounded up: a row of Sentinel-2 tiles has three phases of the 60 m grid."""
GPU_BYTES_PER_FIXED_BATCH_ITEM = 4 << 30
"""Guided sharpening needs up to about 0.7 GB per tile in each of three workers."""


def select_device(name: str = "auto") -> torch.device:
    """Resolve a device name, without changing torch's current device.

    Args:
        name: "auto", "cpu", "mps", "cuda" or "cuda:N". "cuda" selects the GPU of this process's local rank.

    Returns:
        The device. For "auto", the first usable one of CUDA, MPS and the CPU.

    Raises:
        UsageError: `name` is not a device name.
        SrcliError: The named device is absent or cannot run PyTorch.
    """
    if not re.fullmatch(r"auto|cpu|mps|cuda(:\d+)?", name):
        raise UsageError(Parameter("device", name), " is not valid; choose auto, cpu, cuda, cuda:N or mps")
    if name == "auto":
        has_cuda = not explain_gpu_fallback() and torch.cuda.is_available()
        name = "cuda" if has_cuda else "mps" if torch.backends.mps.is_available() else "cpu"
    if name == "mps" and not torch.backends.mps.is_available():
        raise SrcliError("PyTorch found no Apple GPU; use ", Parameter("device", "cpu"))
    if not name.startswith("cuda"):
        return torch.device(name)
    gpu_count = torch.cuda.device_count()
    if not gpu_count:
        raise SrcliError(f"PyTorch {torch.__version__} found no NVIDIA GPU; use ", Parameter("device", "cpu"))
    index = int(name.partition(":")[2] or get_local_rank() % gpu_count)
    if index >= gpu_count:
        raise SrcliError(f"GPU {name} does not exist; the highest index on this machine is cuda:{gpu_count - 1}")
    if gpu_error := _get_gpu_error(index):
        raise SrcliError(f"{gpu_error}, or use ", Parameter("device", "cpu"))
    return torch.device("cuda", index)


def explain_gpu_fallback() -> str:
    """Return the reason why "auto" skips a GPU that the driver lists, or "" if it skips none."""
    gpu_count = torch.cuda.device_count()
    gpu_error = _get_gpu_error(get_local_rank() % gpu_count) if gpu_count else ""
    return gpu_error and f"The GPU is not in use: {gpu_error}."


@cache
def _get_gpu_error(index: int) -> str:
    """Return why GPU `index` is unusable, or "". `is_available` is true even if torch has no kernels for it."""
    with warnings.catch_warnings(action="ignore"):
        try:
            _run_test_convolution(index)
        except (RuntimeError, torch.cuda.DeferredCudaCallError) as error:
            cause = str(error).strip().partition("\n")[0].partition(". ")[0]
            remedy = "update the driver or install a PyTorch built for this GPU"
            if "out of memory" in cause:
                remedy = "free some of its memory"
            return f"PyTorch {torch.__version__} cannot run on cuda:{index} ({cause}); {remedy}"
    return ""


def _run_test_convolution(index: int) -> None:
    """Run a convolution on GPU `index`, because cuDNN drops support for old GPUs before torch does."""
    ones = torch.ones(1, 8, 8, 8, device=torch.device("cuda", index))
    torch.nn.functional.conv2d(ones, ones).item()


def select_precision(name: str, device: torch.device) -> torch.dtype:
    """Return the floating-point type for the precision `name`. "auto" is the fastest one on `device`.

    Raises:
        UsageError: `name` is neither "auto" nor a key of `PRECISIONS`.
    """
    if name == "auto":
        name = "fp16" if device.type != "cpu" else "bf16" if has_cpu_bf16() else "fp32"
    if name not in PRECISIONS:
        raise UsageError(Parameter("precision", name), f" is not valid; choose auto, {', '.join(PRECISIONS)}")
    return PRECISIONS[name]


def has_cpu_bf16() -> bool:
    """Return whether the CPU has bf16 instructions. Emulated bf16 is slower than fp32."""
    return any(map(torch.cpu.get_capabilities().get, ("avx512_bf16", "amx_tile")))


def has_cpu_vnni() -> bool:
    """Return whether the CPU has int8 dot-product instructions. Without them int8 is no faster than fp32."""
    return any(map(torch.cpu.get_capabilities().get, ("avx512_vnni", "avx_vnni", "amx_int8")))


def get_precision_name(dtype: torch.dtype) -> str:
    """Return the key of `dtype` in `PRECISIONS`."""
    return next(name for name, candidate in PRECISIONS.items() if candidate == dtype)


def use_mixed_precision(device: torch.device, dtype: torch.dtype) -> AbstractContextManager[object]:
    """Return a context that autocasts to `dtype` on `device`. For fp32 it disables any enclosing autocast."""
    if not torch.amp.is_autocast_available(device.type):
        return nullcontext()
    # Autocast's weight cache would become stale when a CUDA graph is replayed.
    is_half = dtype != torch.float32
    return torch.autocast(device.type, dtype if is_half else None, enabled=is_half, cache_enabled=False)


def get_fixed_batch_size(device: torch.device) -> int:
    """Return the number of tiles that `iter_fixed_batches` groups on `device`. It depends only on the hardware."""
    if device.type != "cuda":
        return 1
    capacity = torch.cuda.get_device_properties(device).total_memory // GPU_BYTES_PER_FIXED_BATCH_ITEM
    return max(1, min(MAX_FIXED_BATCH_SIZE, capacity))


def iter_fixed_batches(indexes: Iterable[int], device: torch.device) -> Iterator[tuple[int, ...]]:
    """Yield `indexes` in batches of one size for `device`, padding the last by repeating its last index.

    cuDNN and cuBLAS select algorithms by shape, so a varying batch size would change a tile's rounding.
    """
    size = get_fixed_batch_size(device)
    return (batch + batch[-1:] * (size - len(batch)) for batch in batched(indexes, size))


def copy_to_device(arrays: Sequence[NDArray[Any]], device: torch.device) -> Tensor:
    """Return `arrays`, of one shape and dtype, stacked on `device`. On CUDA, other threads' kernels keep running."""
    dtype, is_cuda = getattr(torch, arrays[0].dtype.name), device.type == "cuda"
    pinned = torch.empty(len(arrays), *arrays[0].shape, dtype=dtype, pin_memory=is_cuda)
    np.stack(arrays, out=pinned.numpy())
    if not is_cuda:
        return pinned.to(device)
    compute_stream, copy_stream = torch.cuda.current_stream(device), torch.cuda.Stream(device)
    with torch.cuda.stream(copy_stream):
        batch = pinned.to(device, non_blocking=True)
    compute_stream.wait_stream(copy_stream)
    batch.record_stream(compute_stream)
    return batch


def copy_to_host(batch: Tensor) -> NDArray[Any]:
    """Return `batch` as an array on the host. On CUDA the copy overlaps other threads' kernels."""
    if not batch.is_cuda:
        return batch.cpu().numpy()
    pinned, copy_stream = torch.empty(batch.shape, dtype=batch.dtype, pin_memory=True), torch.cuda.Stream(batch.device)
    copy_stream.wait_stream(torch.cuda.current_stream(batch.device))
    with torch.cuda.stream(copy_stream):
        pinned.copy_(batch, non_blocking=True)
    copy_stream.synchronize()
    return pinned.numpy()
