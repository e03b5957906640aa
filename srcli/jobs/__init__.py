"""Upscaling of files: output paths and grids, disk estimates, resuming, and the read-compute-write pipeline."""
