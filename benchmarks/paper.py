"""Trains and scores either paper's comparison or ablations, with the same budget for every entry.

    python benchmarks/paper.py table7 --train "--dataset aid --data AID --minutes 20" --eval "--dataset nwpu"

Networks are scored alone, since the constraints of `upscale` improve a weak one more than a strong one. The runs of
each scale are drawn on one chart beside their directories. Run it again to resume after an interruption.
"""

import argparse
import json
import shlex
import subprocess
import sys
from itertools import product
from pathlib import Path


def list_ablations(model: str, *switches: str) -> dict[str, str]:
    """Return the training options for every combination of the boolean settings `switches` of `model`."""
    entries = {}
    for states in product((False, True), repeat=len(switches)):
        name = "+".join(switch for switch, is_on in zip(switches, states, strict=True) if is_on) or "baseline"
        entries[name] = f"-m {model} " + " ".join(f"--set {s}={on}" for s, on in zip(switches, states, strict=True))
    return entries


def list_models(*models: str) -> dict[str, str]:
    return {name: f"-m {name}" for name in models}


TABLES = {
    "table7": list_models("srcnn", "vdsr", "lgcnet", "lapsrn", "edsr", "wdsr", "drdan"),
    "baselines": list_models("srcnn", "drcn", "drrn", "memnet", "carn", "msrn", "awsrn", "gammnet"),
    "modules": list_ablations("drdan", "fusion", "channel_attention", "spatial_attention"),
    "depth": {f"{blocks}-blocks": f"-m drdan --set blocks={blocks}" for blocks in (5, 10, 15, 20, 25)},
    "residual": list_ablations("drdan", "global_residual"),
    "gammnet": list_ablations("gammnet", "multi_scale", "gates"),
}
PUBLISHED_RESULTS = {
    "residual": "Published: a chart alone (Figure 5), on which the network with the residual rises faster and higher.",
    "gammnet": "Published, on Set5 at x2: multi_scale gains 0.10 dB on the baseline, and gates 0.08 dB.",
}


def run_srcli(*arguments: str) -> str:
    process = subprocess.run([sys.executable, "-m", "srcli", *arguments], stdout=subprocess.PIPE, text=True)
    if process.returncode:
        sys.exit(process.returncode)
    return process.stdout


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("table", choices=TABLES)
    parser.add_argument("--train", required=True, help="options for srcli train: the data, and --steps or --minutes")
    parser.add_argument("--eval", required=True, help="options for srcli eval: the test data")
    parser.add_argument("--scale", action="append", choices=("2", "3", "4"), help="repeatable; default all")
    parser.add_argument("--output", type=Path, default=Path("runs"))
    arguments = parser.parse_args()
    directory, names = arguments.output / arguments.table, {}
    for scale in arguments.scale or "234":
        runs = {name: directory / f"{name}-x{scale}" for name in TABLES[arguments.table]}
        for name, run in runs.items():
            options = [*TABLES[arguments.table][name].split(), *shlex.split(arguments.train)]
            resume = ["--resume"] if (run / "run.json").exists() else []
            names[run_srcli("train", *options, "-s", scale, "-o", str(run), *resume).strip()] = name
        run_srcli("curves", *map(str, runs.values()), "-o", str(directory / f"curves-x{scale}.svg"))
    models = [f"--model={weights}" for weights in names]
    rows = json.loads(run_srcli("eval", *models, *shlex.split(arguments.eval), "--network-alone", "--json"))
    print_row("Model", "Scale", "Parameters", "Mult-adds", "PSNR / SSIM", "Published")
    print_row(*["---"] * 6)
    for row in rows:
        size = f"{row['parameters']:,}", f"{(row['multiply_adds'] or 0) / 1e9:.1f} G"
        scores = [format_scores(row[f"{prefix}psnr"], row[f"{prefix}ssim"]) for prefix in ("", "published_")]
        print_row(names.get(row["model"], row["model"]), f"x{row['scale']}", *size, *scores)
    last = rows[-1]
    print(f"\n{last['data']}: {last['images']} images, {last['protocol']} protocol, ", end="")
    print(f"the network alone in {last['precision']}, srcli {last['version']}.")
    print(PUBLISHED_RESULTS.get(arguments.table, ""))


def format_scores(psnr: float | None, ssim: float | None) -> str:
    return " / ".join(f"{value:.{digits}f}" for value, digits in ((psnr, 3), (ssim, 4)) if value)


def print_row(*cells: str) -> None:
    print("|", " | ".join(cells), "|")


if __name__ == "__main__":
    main()
