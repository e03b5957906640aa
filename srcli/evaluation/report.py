"""Self-contained HTML reports for `srcli eval` and `srcli check`, and the tables of `srcli check`."""

from markupsafe import Markup

from srcli.errors import Message, Parameter
from srcli.evaluation.charts import Chart, Series, render_charts, render_template
from srcli.evaluation.evaluator import Evaluation
from srcli.evaluation.previews import Comparison
from srcli.evaluation.tables import (
    DETAIL_DESCRIPTION,
    Table,
    build_breakdown_tables,
    build_evaluation_table,
    format_number,
)
from srcli.formatting import format_duration, format_quantity
from srcli.models.registry import BICUBIC
from srcli.progress import Record
from srcli.version import __version__


def render_evaluation_page(evaluation: Evaluation) -> str:
    """Return the HTML report of `evaluation`."""
    charts, rows = [], evaluation.rows
    for scale in sorted({row["scale"] for row in rows}):
        sized_rows = [row for row in rows if row["scale"] == scale and (row["parameters"] or row["model"] == BICUBIC)]
        points = [Series(row["model"], [(row["parameters"] / 1e6, row["psnr"])]) for row in sized_rows]
        charts.append(Markup(render_charts(Chart("Parameters (millions)", f"PSNR at x{scale} (dB)", points))))
    sections = {"breakdowns": build_breakdown_tables(rows), "charts": charts, "comparisons": evaluation.comparisons}
    return render_page(build_evaluation_table(rows), **sections)


def render_page(table: Table, **sections: object) -> str:
    """Return an HTML page with `table` and any of the `sections` breakdowns, charts, comparisons and slider."""
    defaults = dict.fromkeys(("breakdowns", "charts", "comparisons", "slider"))
    return render_template("report.html.jinja", table=table, version=__version__, **defaults | sections)


SYNTHETIC_CAVEAT = Message(
    "This test is synthetic: it downsamples your scene and upscales it again. Real gains, against a higher-resolution "
    "sensor, are several times smaller; measure them with ",
    Parameter("reference"),
    ". The detail that a model adds is an estimate, not a measurement.",
)
REFERENCE_CAVEAT = (
    "This test is real: it upscales your scene at its own resolution, and compares the result with the reference. "
    "Differences between the two sensors and dates reduce every gain."
)


def build_check_table(report: Record) -> Table:
    """Return the main table of the check record `report`, with the recommendation as a note."""
    rows = [
        {
            "Model": result["model"],
            "Dates": str(result["dates"]) if report["date"] else "",
            "Gain (dB)": format_number(result["gain"], "+.2f"),
            **{
                degradation: format_number(gain, "+.2f")
                for degradation, gain in result["gains"].items()
                if len(result["gains"]) > 1
            },
            "Angle (deg)": format_number(result["sam"], ".2f"),
            "Time": "" if result["seconds"] is None else format_duration(result["seconds"]),
            "Disk": "" if result["disk_bytes"] is None else format_quantity(result["disk_bytes"], "B"),
            "Bias by band": " ".join(
                f"{bias:+.2g}" if abs(bias) < 10 else f"{bias:+.0f}" for bias in result["bias"].values()
            ),
        }
        for result in _list_model_results(report)
    ]
    best, scale = report["recommended"], report["scale"]
    uses_dates = any(result["model"] == best and result["dates"] > 1 for result in report["models"])
    advice = "No model gains enough here to be worth its time: use" if best == BICUBIC else "Recommended:"
    degradations = ", ".join(report["lanczos"]["gains"])
    gain = (
        DETAIL_DESCRIPTION
        if report["reference"]
        else f"PSNR over bicubic, with the scene downsampled by {degradations}"
    )
    notes = [
        f"{advice} {'--multi-date ' * uses_dates}--model {best} --scale {scale}",
        *([f"Date shown: {report['date']}. Single-image models get only that image."] if report["date"] else []),
        f"Gain is {gain}. Bias is the shift of each band's mean. "
        "Time and disk are estimates for the whole scene on this machine.",
        *([_format_registration(report["reference"])] if report["reference"] else []),
        report["note"],
    ]
    return Table.from_records(f"{report['input']} at x{scale}, windows sampled: {report['windows']}", rows, notes)


def _format_registration(reference: Record) -> str:
    matches = ", ".join(f"{band} with {counterpart}" for band, counterpart in reference["bands"].items())
    return (
        f"Reference: {reference['input']}. Bands compared: {matches}. "
        "Median shift: {:+.2f} input pixels down and {:+.2f} right. ".format(*reference["shift"])
        + f"Bicubic's detail correlates with it by {reference['correlation']:.2f}."
    )


def build_band_tables(report: Record) -> list[Table]:
    """Return the tables of gain by band for the check record `report`."""
    tables, results = [], _list_model_results(report)[1:]
    if len(bands := results[0]["band_gains"]) > 1:
        rows = [
            {"Band": band} | {result["model"]: f"{result['band_gains'][band]:+.2f}" for result in results}
            for band in bands
        ]
        tables.append(Table.from_records("Gain by band (dB)", rows, []))
    by_band: dict[str, dict[str, str]] = {}
    for gain in report["guided"]:
        row = by_band.setdefault(gain["band"], {"Band": gain["band"], "Ratio": f"{gain['ratio']:g}"})
        row[gain["model"]] = f"{gain['gain']:+.2f}"
    if by_band:
        note = "These gains are synthetic. The injected detail was measured by the higher-resolution bands."
        tables.append(
            Table.from_records(
                "Gain of guided sharpening on the low-resolution bands (dB)", [*by_band.values()], [note]
            )
        )
    return tables


def _list_model_results(report: Record) -> list[Record]:
    bicubic, *models = report["models"]
    return [bicubic, report["lanczos"], *models]


def render_check_page(report: Record, slider: Comparison, crops: list[Comparison]) -> str:
    """Return the HTML page of the check record `report`, with a before-and-after `slider` and any `crops`."""
    return render_page(
        build_check_table(report), slider=slider, breakdowns=build_band_tables(report), comparisons=crops
    )
