"""Raster readers. `factory.open_raster` opens any source as a `base.RasterReader`."""
