"""Raster writers."""
