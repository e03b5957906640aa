"""Tunes glibc's allocator for large short-lived tensors. With other C libraries the functions do nothing."""

import ctypes
import platform
from functools import cache

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD, M_ARENA_MAX = -1, -3, -8
MAX_MMAP_THRESHOLD = 32 << 20


def keep_freed_memory() -> None:
    """Keep freed blocks on the heap. By default glibc unmaps each large tensor, so the next one page-faults again."""
    if libc := _load_glibc():
        libc.mallopt(M_MMAP_THRESHOLD, MAX_MMAP_THRESHOLD)
        libc.mallopt(M_TRIM_THRESHOLD, 1 << 30)
        # With one arena per thread, a thread could not reuse the blocks that another has freed.
        libc.mallopt(M_ARENA_MAX, 1)


def release_freed_memory() -> None:
    """Return free heap pages to the kernel, since large buffers of many sizes fragment the heap."""
    if libc := _load_glibc():
        libc.malloc_trim(0)


@cache
def _load_glibc() -> ctypes.CDLL | None:
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
