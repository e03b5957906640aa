"""Upscales arrays of any number of dimensions: NumPy, Dask and xarray. Only `lazy` and `graphs` import Dask."""
