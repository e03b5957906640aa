"""Measures what `srcli eval` does not print in one table.

gains      PSNR over bicubic for each kind of degradation
agreement  PSNR in each precision, and of the plain network, against the fast fp32 path's, borders included
hillshade  writes each elevation model's hillshade in fp32 and in each precision, side by side, as a PNG
means      how far upscaling shifts local means and NDVI, at the images' own resolution
"""

import argparse
from itertools import product
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from scipy.ndimage import uniform_filter

from srcli.data.chips import Chip, LoadedChip, map_chips
from srcli.data.datasets import Dataset, open_dataset
from srcli.data.degradations import DEGRADATIONS, degrade_raster
from srcli.evaluation.evaluator import Evaluator, select_models
from srcli.inference.executor import upscale_image
from srcli.inference.predictor import Predictor
from srcli.models.backends.base import Backend
from srcli.models.loading import load_network
from srcli.models.registry import BICUBIC, DEFAULT_MODEL, Model
from srcli.progress import Reporter
from srcli.raster.windows import Window

DEGRADATION_NAMES = ("bicubic", "box", "blur", "noise", "jpeg", "nearest")
BLOCK_SIZE = 16
PRECISIONS = ["plain", "bf16", "int8"]


def print_row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def print_gains(dataset: Dataset, chips: list[Chip], models: list[Model]) -> None:
    predictors = list(map(Predictor.load, models))
    columns = [
        Evaluator(dataset, predictors, kind, "luma").score_chips(chips, None, False, Reporter()).rows
        for kind in DEGRADATION_NAMES
    ]
    print_row("Model", "Scale", *DEGRADATION_NAMES)
    for rows in zip(*columns, strict=True):
        if rows[0]["model"] != BICUBIC:
            print_row(rows[0]["model"], f"x{rows[0]['scale']}", *(f"{row['gain']:+.2f}" for row in rows))


def load_predictor(model: Model, precision: str) -> Predictor:
    if precision == "plain":
        return Predictor(model, Backend(load_network(model), torch.device("cpu"), torch.float32))
    return Predictor.load(model, "cpu" if precision == "int8" else "auto", precision)


def print_agreement(_: Dataset, chips: list[Chip], models: list[Model], precisions: list[str]) -> None:
    loaded_chips = list(map_chips(lambda loaded: loaded, chips, print))

    def compute_psnrs(predictor: Predictor) -> np.ndarray:
        errors = []
        for loaded in loaded_chips:
            lr = degrade_raster(loaded.hr, loaded.metadata, predictor.scale, DEGRADATIONS["bicubic"], 0)
            result = upscale_image(predictor, lr, loaded.metadata)
            errors.append(
                np.square(result.data.astype(float) - loaded.hr.crop(result.window).data)[result.full_mask].mean()
            )
        return -10 * np.log10(errors)

    print_row("Model", "Scale", "Path", "Mean difference (dB)", "Worst", "Where")
    for model in (model for model in models if model.path):
        fp32_result = compute_psnrs(load_predictor(model, "fp32"))
        for other in (load_predictor(model, precision) for precision in precisions):
            differences = compute_psnrs(other) - fp32_result
            cells = (
                f"{differences.mean():+.4f}",
                f"{differences.min():+.4f}",
                loaded_chips[differences.argmin()].chip.name,
            )
            print_row(model.label, f"x{other.scale}", other.backend, *cells)


def write_hillshades(_: Dataset, chips: list[Chip], models: list[Model], precisions: list[str]) -> None:
    """Upscale `chips` at their own resolution, and shade them from the northwest with a stretch that shows noise."""
    print_row("Image", *(f"{precision}: change, % of the shading" for precision in precisions))
    for loaded, model in product(map_chips(lambda loaded: loaded, chips, print), models):
        if model.path:
            predictors = (load_predictor(model, precision) for precision in ("fp32", *precisions))
            heights = (
                upscale_image(predictor, loaded.hr, loaded.metadata).fill_nearest()[0] for predictor in predictors
            )
            fp32_result, *others = shades = [sum(np.gradient(array.astype(float))) for array in heights]
            path = f"{Path(loaded.chip.name).stem}-{model.card.name}-x{model.card.scale}.png"
            Image.fromarray(np.uint8((128 + 50 * np.hstack(shades) / fp32_result.std()).clip(0, 255))).save(path)
            print_row(path, *(f"{100 * (other - fp32_result).std() / fp32_result.std():.2f}" for other in others))


def print_mean_shifts(_: Dataset, chips: list[Chip], models: list[Model]) -> None:
    print_row("Image", "Model", "Worst block, % of range", "% of standard deviation", "NDVI bias (bands 4 and 1)")
    for loaded in map_chips(lambda loaded: loaded, chips, print):
        for model in models:
            print_row(
                loaded.chip.name,
                f"{model.label} x{model.card.scale}",
                *_compute_mean_shifts(loaded, Predictor.load(model)),
            )


def _compute_mean_shifts(loaded: LoadedChip, predictor: Predictor) -> tuple[str, str, str]:
    before, valid, scale = loaded.hr.fill_nearest().astype(float), loaded.hr.full_mask, predictor.scale
    after = upscale_image(predictor, loaded.hr, loaded.metadata).fill_nearest()
    after = after.reshape(len(before), -1, scale, before.shape[2], scale).mean((2, 4), dtype=float)
    fractions = []
    for old, new, valid_mask in zip(before, after, valid, strict=True):
        is_valid_block = uniform_filter(valid_mask.astype(float), BLOCK_SIZE, mode="constant") > 0.999
        if is_valid_block.any() and np.ptp(old[valid_mask]):
            worst = np.abs(uniform_filter(new - old, BLOCK_SIZE))[is_valid_block].max()
            fractions.append((worst / np.ptp(old[valid_mask]), worst / old[valid_mask].std()))
    of_range, of_deviation = 100 * np.max(fractions, 0)
    ndvi = ""
    if len(before) >= 4:
        old, new = ((bands[3] - bands[0])[valid[0]] / (bands[3] + bands[0])[valid[0]] for bands in (before, after))
        ndvi = f"{(new - old).mean():+.5f}"
    return f"{of_range:.2f}", f"{of_deviation:.2f}", ndvi


def main() -> None:
    measures = {
        "gains": print_gains,
        "agreement": print_agreement,
        "hillshade": write_hillshades,
        "means": print_mean_shifts,
    }
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("measure", choices=measures)
    parser.add_argument("data", type=Path, nargs="+")
    parser.add_argument("--model", action="append")
    parser.add_argument("--scale", type=int, action="append")
    parser.add_argument("--precision", action="append", help=f"to compare; default {', '.join(PRECISIONS)}")
    parser.add_argument("--every", type=int, default=1, help="take every Nth image")
    parser.add_argument("--crop", type=int, default=480, help="the size of the central square taken from each")
    arguments = parser.parse_args()
    dataset, chips = open_dataset(arguments.data, None, "test", Reporter()), []
    for chip in dataset.list_test_chips(1 << 30, print)[:: arguments.every]:
        top, left = (max(0, (size - arguments.crop) // 2) for size in (chip.window.height, chip.window.width))
        center = Window(top, left, top + arguments.crop, left + arguments.crop).intersection(chip.window)
        chips.append(Chip(chip.path, chip.name, center, chip.band_count))
    models = select_models(arguments.model or [DEFAULT_MODEL], arguments.scale or [])
    compared = [arguments.precision or PRECISIONS] if arguments.measure in ("agreement", "hillshade") else []
    measures[arguments.measure](dataset, chips, models, *compared)


if __name__ == "__main__":
    main()
