"""Prints the real-pair table of docs/quality.md: detail scores against a higher-resolution image, in dB over bicubic.

Each figure is the mean of `srcli check --reference` over the first, third and last of the dates.
"""

import argparse
from collections import defaultdict
from pathlib import Path
from statistics import fmean

import srcli
from srcli.models.registry import MULTI_DATE, find_models


def print_row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("dates", type=Path, help="a directory with a GeoTIFF for each date, named in date order")
    parser.add_argument("reference", type=Path, help="the higher-resolution image")
    parser.add_argument("--model", action="append", help="default: sensor-lite, sensor and multi-date")
    parser.add_argument("--scale", type=int, action="append", help="default: 2 and 4")
    arguments = parser.parse_args()
    if len(dates := sorted(arguments.dates.glob("*.tif"))) < 3:
        parser.error(f"{arguments.dates} has {len(dates)} .tif files; expected at least 3")
    models, scales = arguments.model or ["sensor-lite", "sensor", MULTI_DATE], arguments.scale or [2, 4]
    fusion_models = [name for name in models if find_models(name)[0].takes_dates] or [MULTI_DATE]
    gains: dict[tuple[int, str], dict[int, list[float]]] = defaultdict(lambda: defaultdict(list))
    for scale in scales:
        for date in dict.fromkeys((dates[0], dates[2], dates[-1])):
            options = {"reference": arguments.reference, "scale": scale, "precision": "fp32"}
            single = srcli.check(date, model=models, **options)
            fused = srcli.check(dates, multi_date=True, date=date.name, model=fusion_models, **options)
            for result in (single["lanczos"], *single["models"][1:], *fused["models"][1:]):
                gains[len(dates) if result["dates"] > 1 else 1, result["model"]][scale].append(result["gain"])
    print_row("Dates", "Method", *(f"x{scale}" for scale in scales))
    print_row(*["---"] * (2 + len(scales)))
    for (date_count, method), by_scale in sorted(gains.items(), key=lambda item: item[0][0]):
        print_row(date_count, method, *(f"{fmean(by_scale[scale]):+.2f}" for scale in scales))


if __name__ == "__main__":
    main()
