"""Draws the sample's color and one of its 20 m bands, by bicubic and by srcli: demo.py SAMPLE RESULT FIGURE"""

import sys
from pathlib import Path

import numpy as np
import rasterio
from PIL import Image, ImageDraw

import srcli

CROP_SIZE, GAP = 400, 6
WINDOW = np.s_[:, 290:690, 140:540]


def render_stretched(bands: np.ndarray, reference: np.ndarray) -> Image.Image:
    low, high = np.quantile(reference, (0.005, 0.975), (1, 2), keepdims=True)
    levels = 255 * ((bands - low) / (high - low)).clip(0, 1) ** 0.8
    image = Image.fromarray(levels.round().astype("uint8").transpose(1, 2, 0).squeeze())
    return image.convert("RGB")


def read_bands(path: str, *names: str) -> np.ndarray:
    with rasterio.open(path) as dataset:
        return dataset.read([dataset.descriptions.index(name) + 1 for name in names])


def main(sample: str, result: str, figure_path: str) -> None:
    baseline = str(Path(result).with_name("bicubic.tif"))
    srcli.upscale(sample, baseline, stack=True, resolution=2.5, model="bicubic", overwrite=True)
    rows = {"10 m color": ("B04", "B03", "B02"), "20 m band B11": ("B11",)}
    figure = Image.new("RGB", (2 * CROP_SIZE + GAP, 2 * CROP_SIZE + GAP), "white")
    for row, (title, names) in enumerate(rows.items()):
        before, after = (read_bands(path, *names)[WINDOW] for path in (baseline, result))
        for column, (method, bands) in enumerate({"bicubic": before, "srcli": after}.items()):
            left, top = column * (CROP_SIZE + GAP), row * (CROP_SIZE + GAP)
            figure.paste(render_stretched(bands, after), (left, top))
            label = f"{title}, {method}"
            ImageDraw.Draw(figure).text((left + 10, top + 8), label, font_size=18, stroke_width=2, stroke_fill="black")
    figure.save(figure_path)
    print(f"Result: {result}\nBefore and after: {figure_path}")


if __name__ == "__main__":
    main(*sys.argv[1:])
