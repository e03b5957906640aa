"""Devices, precisions, memory allocation, worker threads, distributed ranks and the compiler of CPU kernels."""
