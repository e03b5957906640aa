"""Runs models on rasters: planning, tiling, normalization, and the constraints on the result."""
