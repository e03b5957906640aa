"""The public interface: `srcli.evaluate`."""

from dataclasses import replace
from typing import Annotated, Literal

from srcli.api import options
from srcli.api.arguments import (
    build_read_options,
    to_list,
    to_local_paths,
    to_output_directory,
    to_report_path,
    validate_pairing,
)
from srcli.api.options import Option, PathLike, Paths
from srcli.api.signatures import public_function
from srcli.errors import Parameter, UsageError
from srcli.models.registry import DEFAULT_MODEL, GUIDED, MULTI_DATE, PAPER_MODEL
from srcli.progress import Record, Reporter
from srcli.storage import write_text


@public_function
def evaluate(
    data: options.Data = None,
    *,
    dataset: options.DatasetName = None,
    coarse: options.LrImages = None,
    no_align: options.NoAlign = False,
    model: Annotated[
        Paths | None,
        Option("A model name or a weights file. Default: drdan, or guided with `guide`.", "-m", metavar="MODEL"),
    ] = None,
    pred: Annotated[Paths | None, Option("A directory of another tool's predictions.", metavar="DIR")] = None,
    scale: options.ModelScales = None,
    degradation: options.Degradation = None,
    network_alone: Annotated[
        bool, Option("Score each network without the consistency constraints of upscaling, as papers do.")
    ] = False,
    protocol: Annotated[
        Literal["luma", "rgb", "bands"] | None,
        Option("The scoring protocol. Default: luma for 8-bit RGB and grayscale, otherwise bands."),
    ] = None,
    data_range: Annotated[
        float | None, Option("The PSNR peak value of every band. Default: its range in each image.", minimum=1e-30)
    ] = None,
    guide: options.Guides = None,
    stack: options.StackDirectories = False,
    bands: options.Bands = None,
    nodata: options.Nodata = None,
    labels: options.Labels = None,
    limit: Annotated[int | None, Option("Score only this many images, evenly spaced.", minimum=1)] = None,
    csv: Annotated[PathLike | None, Option("Write the scores of each image to this file.", metavar="FILE")] = None,
    report: options.Report = None,
    save: Annotated[
        PathLike | None, Option("Save the upscaled images here, in one directory per model.", metavar="DIR")
    ] = None,
    device: options.Device = "auto",
    precision: options.Precision = "auto",
    threads: options.Threads = None,
    progress: options.ProgressHandler = None,
) -> list[Record]:
    """Score models and other tools' predictions against reference images, with bicubic as the baseline.

    Every scene shares the images in `guide`.

    Returns:
        A dict for each model at each scale, whose keys include `model`, `scale`, `psnr`, `ssim`, `sam`, `ergas` and
        `gain`. A guided model instead has one for each low-resolution band of each scene, whose keys include `band`,
        `ratio`, `rmse` and `bicubic_rmse`. The dataset `probav` has one for each model and band, with `cpsnr`.

    Raises:
        UsageError: An argument is invalid, or does not apply to these models or images.
        SrcliError: The images cannot be downloaded, read or paired.
    """
    validate_pairing(coarse, degradation, no_align)
    if data_range and protocol in ("luma", "rgb"):
        problem = f"the {protocol} protocol has a peak value of 255; "
        raise UsageError(problem, Parameter("data_range"), " requires ", Parameter("protocol", "bands"))
    if network_alone and pred and not model:
        problem = "; predictions are scored as they are"
        raise UsageError(Parameter("network_alone"), " requires ", Parameter("model"), problem)
    csv_path = to_report_path("csv", csv, ".csv") if csv else None
    report_path = to_report_path("report", report, ".html") if report else None

    from srcli.data.catalog import PROBAV
    from srcli.evaluation.config import EvaluationConfig
    from srcli.evaluation.guided import evaluate_guided, select_guided_models
    from srcli.evaluation.report import render_evaluation_page
    from srcli.evaluation.tables import format_results_csv

    config = EvaluationConfig(
        data=to_local_paths("data", data),
        dataset=dataset,
        coarse=to_local_paths("coarse", coarse),
        align=not no_align,
        read_options=build_read_options(bands, nodata, labels=labels, guide=guide),
        models=to_list(model) or ([] if pred else [GUIDED if guide else PAPER_MODEL]),
        predictions=list(dict.fromkeys(to_local_paths("pred", pred))),
        scales=sorted(set(to_list(scale))),
        degradation=degradation,
        network_alone=network_alone,
        protocol=protocol,
        data_range=data_range,
        limit=limit,
        save=to_output_directory("save", save) if save else None,
        device=device,
        precision=precision,
        stack=stack,
    )
    if dataset == PROBAV:
        from srcli.evaluation.probav import evaluate_probav, format_probav_csv

        unused: dict[str, object] = {
            "coarse": coarse,
            "pred": pred,
            "stack": stack,
            "degradation": degradation,
            "network_alone": network_alone,
        }
        unused |= {"protocol": protocol, "data_range": data_range, "guide": guide, "bands": bands, "report": report}
        for name, value in (
            unused | {"save": save, "nodata": nodata is not None, "labels": labels is not None}
        ).items():
            if value:
                raise UsageError(Parameter(name), " does not apply to ", Parameter("dataset", PROBAV), "; omit it")
        rows, results = evaluate_probav(
            replace(config, models=to_list(model) or [DEFAULT_MODEL, MULTI_DATE]), Reporter(progress)
        )
        if csv_path:
            write_text(csv_path, format_probav_csv(results))
        return rows
    if guided := select_guided_models(config.models):
        return evaluate_guided(config, guided, Reporter(progress), csv=csv, report=report)
    if guide:
        raise UsageError(Parameter("guide"), " requires a guided model; omit it, or use ", Parameter("model", GUIDED))
    evaluation = config.evaluate(bool(report), Reporter(progress))
    if csv_path:
        write_text(csv_path, format_results_csv(evaluation.image_results))
    if report_path:
        write_text(report_path, render_evaluation_page(evaluation))
    return evaluation.rows
