"""Formats evaluation results as CSV, and as text tables for both the terminal and HTML reports."""

import csv
import io
import math
from collections.abc import Iterator
from dataclasses import dataclass

from srcli.data.pairing import REAL_PAIRS, format_alignment
from srcli.evaluation.protocol import METRICS, PROTOCOLS
from srcli.evaluation.published import PUBLISHED_CAVEAT
from srcli.evaluation.results import ImageResult
from srcli.formatting import format_quantity
from srcli.models.registry import BICUBIC
from srcli.progress import Record

SCORED_DESCRIPTIONS = {"pipeline": "scored as upscale writes them", "network": "scored on the network alone"}
DETAIL_DESCRIPTION = (
    "the detail score: the fall from bicubic, in dB, in the share of the reference's high-frequency detail that a "
    "result does not explain"
)
FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r", "\n")


@dataclass(frozen=True)
class Table:
    """A titled table of formatted cells, with notes to show below it."""

    title: str
    columns: list[str]
    rows: list[list[str]]
    notes: list[str]

    @classmethod
    def from_records(cls, title: str, records: list[dict[str, str]], notes: list[str]) -> "Table":
        """Return a table with `title` and `notes` whose rows are `records`, omitting columns that are all empty."""
        columns = [column for column in records[0] if any(record[column] for record in records)]
        return cls(title, columns, [[record[column] for column in columns] for record in records], notes)


def build_evaluation_table(rows: list[Record]) -> Table:
    """Return the main table for the summary `rows`."""
    first = rows[0]
    varying = {name for name in ("images", "degradation") if len({row[name] for row in rows}) > 1}
    records = [
        {
            "Model": row["model"],
            "Scale": f"x{row['scale']}",
            **{name.title(): str(row[name]) for name in sorted(varying)},
            "PSNR": format_number(row["psnr"], ".3f"),
            "SSIM": format_number(row["ssim"], ".4f"),
            "Gain": "" if row["model"] == BICUBIC else format_number(row["gain"], "+.3f"),
            "Detail": "" if row["model"] == BICUBIC else format_number(row["detail_gain"], "+.3f"),
            "SAM": format_number(row["sam"], ".3f"),
            "ERGAS": format_number(row["ergas"], ".3f"),
            "Parameters": _format_amount(row["parameters"], ""),
            "Mult-adds": _format_amount(row["multiply_adds"], ""),
            "Precision": row["precision"] or "",
            "Speed": _format_amount(row["pixels_per_second"], "px/s"),
            "Published": _format_published_scores(row["published_psnr"], row["published_ssim"]),
        }
        for row in rows
    ]
    unimplemented = {(name, row["scale"]): scores for row in rows for name, scores in row["published_others"].items()}
    for (name, scale), scores in unimplemented.items():
        records.append(
            dict.fromkeys(records[0], "")
            | {"Model": name, "Scale": f"x{scale}", "Published": _format_published_scores(*scores)}
        )
    notes = list(_format_notes(rows))
    if any(record["Published"] for record in records):
        notes.append(PUBLISHED_CAVEAT)
    pairs = "real pairs" if first["degradation"] == REAL_PAIRS else f"{first['degradation']} degradation"
    title_parts = {
        "images": f"{first['images']} images",
        "degradation": pairs,
        "scored": SCORED_DESCRIPTIONS[first["scored"]],
    }
    return Table.from_records(
        f"{first['data']}: {', '.join(title_parts[name] for name in title_parts if name not in varying)}",
        records,
        notes,
    )


def build_breakdown_tables(rows: list[Record]) -> list[Table]:
    """Return tables of PSNR by band (`bands` protocol only) and by class, with a column for each of `rows`."""
    by_band: list[Record] = [row["bands"] if "bands" in row["protocol"] else {} for row in rows]
    by_class = [{name: score["psnr"] for name, score in row["classes"].items()} for row in rows]
    tables = []
    for heading, columns in (("Band", by_band), ("Class", by_class)):
        names = list(dict.fromkeys(name for column in columns for name in column))
        cells = [[name, *(format_number(column.get(name), ".3f") for column in columns)] for name in names]
        if names not in ([], ["1"]):
            headings = [heading, *(f"{row['model']} x{row['scale']}" for row in rows)]
            tables.append(Table(f"PSNR by {heading.lower()}", headings, cells, []))
    return tables


def format_results_csv(results: list[ImageResult]) -> str:
    """Return CSV text with a line for each of `results`."""
    text, bands = io.StringIO(), list(dict.fromkeys(name for result in results for name in result.band_psnr))
    writer = csv.writer(text)
    has_detail = any(math.isfinite(result.detail_gain) for result in results)
    extra_columns = [*(f"psnr_{name}" for name in bands), *["detail_gain"] * has_detail]
    writer.writerow(["image", "model", "scale", *METRICS, "scored", "protocol", *extra_columns])
    for result in results:
        names = map(escape_formula, (result.image, result.model))
        scores = (format_number(getattr(result.score, name), ".6f") for name in METRICS)
        by_band = (format_number(result.band_psnr.get(name), ".6f") for name in bands)
        detail = [format_number(result.detail_gain, ".6f")] * has_detail
        writer.writerow([*names, result.scale, *scores, result.scored, result.protocol, *by_band, *detail])
    return text.getvalue()


def _format_notes(rows: list[Record]) -> Iterator[str]:
    first = rows[0]
    peak = f", against a peak of {first['data_range']:g}" if first["data_range"] else ", against its range in the image"
    protocols = sorted({name for row in rows for name in row["protocol"].split("+")})
    description = "; ".join(PROTOCOLS[name] + peak * (name == "bands") for name in protocols)
    multiply_adds_note = " Mult-adds are for a 1280 x 720 result." if any(row["multiply_adds"] for row in rows) else ""
    yield (
        f"Protocol: {description}; a border as wide as the scale is excluded. "
        f"Gain is dB over bicubic, and speed counts input pixels.{multiply_adds_note} srcli {first['version']}."
    )
    if any(row["detail_gain"] for row in rows):
        yield f"Detail is {DETAIL_DESCRIPTION}. Unlike PSNR, it ignores differences in brightness between sensors."
    if framed_count := max(row["framed_images"] for row in rows):
        yield f"The constant frame around {framed_count} of the images was not scored."
    yield from dict.fromkeys(format_alignment(row["alignment"]) for row in rows if row["alignment"])


def _format_amount(amount: float | None, unit: str) -> str:
    return format_quantity(amount, unit) if amount else ""


def _format_published_scores(psnr: float | None, ssim: float | None) -> str:
    return " / ".join(filter(None, (format_number(psnr, ".3f"), format_number(ssim, ".4f"))))


def escape_formula(text: str) -> str:
    """Return `text`, prefixed with an apostrophe if a spreadsheet would evaluate it as a formula."""
    return "'" + text if text.lstrip(" ").startswith(FORMULA_PREFIXES) else text


def format_number(value: float | None, format_spec: str) -> str:
    """Return `value` formatted with `format_spec`, or an empty string if it is None or NaN."""
    return "" if value is None or math.isnan(value) else format(value, format_spec)
