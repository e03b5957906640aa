"""Benchmark inputs of any size, tiled from crops of real images."""

from itertools import cycle
from pathlib import Path

import numpy as np
import rasterio
from affine import Affine
from PIL import Image

from srcli.raster.discovery import find_images
from srcli.raster.windows import Window

SAMPLE = Path(__file__).parents[1] / "docs" / "sample"
CROP_SIZE = 256


class MosaicBuilder:
    """Writes benchmark inputs."""

    def __init__(self, images: Path, directory: Path) -> None:
        """Take crops from the directory `images`, and write the inputs to `directory`."""
        arrays = (np.asarray(Image.open(path).convert("RGB")) for path in list(find_images(images))[:97])
        self._crops = [
            image[:CROP_SIZE, :CROP_SIZE].transpose(2, 0, 1).clip(1)
            for image in arrays
            if min(image.shape[:2]) >= CROP_SIZE
        ]
        self._directory = directory

    def write_scene(
        self, name: str, height: int, width: int, bands: int = 3, valid_fraction: float = 1, **options: object
    ) -> Path:
        """Write a georeferenced mosaic, unless it exists, and return its path.

        Args:
            name: The file name.
            height: The number of rows.
            width: The number of columns.
            bands: The number of bands. Three give uint8 RGB, and any other number gives uint16.
            valid_fraction: The fraction of the columns, from the left, that are not nodata.
            **options: Creation options for `rasterio.open`. By default, a tiled and compressed GeoTIFF.
        """
        path, crops = self._directory / name, cycle(self._crops)
        if path.exists():
            return path
        dtype, gain = ("uint8", 1) if bands == 3 else ("uint16", 37)
        georeference = {"crs": "EPSG:32633", "transform": Affine(10, 0, 500_000, 0, -10, 4_000_000), "nodata": 0}
        layout = options or {"driver": "GTiff", "tiled": True, "compress": "deflate", "zlevel": 1, "predictor": 2}
        with rasterio.open(
            path, "w", height=height, width=width, count=bands, dtype=dtype, **georeference, **layout
        ) as dataset:
            for top in range(0, height, CROP_SIZE):
                row = np.concatenate([next(crops) for _ in range(0, width, CROP_SIZE)], 2)[:, : height - top, :width]
                row = row[np.arange(bands) % 3].astype(dtype) * gain
                row[:, :, round(valid_fraction * width) :] = 0
                dataset.write(row, window=Window(top, 0, top + row.shape[1], width).ranges)
        return path

    def write_images(self, count: int) -> tuple[Path, int]:
        """Write `count` PNGs and JPEGs of 32 to 160 pixels a side, and return their directory and total pixel count."""
        directory, sizes = self._directory / "images", np.random.default_rng(0).integers(32, 161, (count, 2))
        directory.mkdir(exist_ok=True)
        for index, ((height, width), crop) in enumerate(zip(sizes, cycle(self._crops))):
            Image.fromarray(crop[:, :height, :width].transpose(1, 2, 0)).save(
                directory / f"{index}.{('png', 'jpg')[index % 2]}"
            )
        return directory, int(sizes.prod(1).sum())
