"""Reads and writes rasters, with their masks, georeferencing and metadata."""
