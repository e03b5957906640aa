"""Pins the names that users' scripts and stored files depend on, through the public interface only.

A later release may add names, so most assertions check for a subset.
"""

import contextlib
import inspect
import io
import json
import re
import socket
import sys
from importlib.machinery import ModuleSpec
from importlib.metadata import metadata
from pathlib import Path
from runpy import run_module
from unittest.mock import Mock

import pytest
import rasterio
from products import write_item, write_landsat
from rasterio.windows import Window
from safetensors import safe_open

import srcli

SAMPLE = Path(__file__).parents[1] / "docs" / "sample"

FLAGS = {
    "upscale": "-o --output -m --model -s --scale --resolution --bands --bounds --bounds-crs --cutline --dtype --guide "
    "--multi-date --date --count-band --stack --mosaic --crs --like --align --unscale --render --render-range "
    "--native-resolution "
    "--nodata --class-band --labels --no-labels --format --cog --co --files-from --overwrite --skip-existing "
    "--dry-run --json --device --precision --threads -q --quiet",
    "check": "-m --model -s --scale --degradation --bands --guide --nodata --class-band --labels --no-labels --json "
    "--reference --multi-date --date --stack --report --device --precision --threads -q --quiet",
    "models": "--json",
    "export": "-m --model -s --scale -o --output --overwrite --json",
    "prepare": "-o --output -s --scale --degradation --chip --val-share --seed --nodata --labels --no-labels --json "
    "--stack -q --quiet",
    "train": "--data --dataset --coarse --no-align --guide --bands --nodata --labels --no-labels --val --val-every -m "
    "--model -s --scale -o --output --from --set --recipe --degradation --steps --minutes --batch --patch --rate "
    "--stack --seed --name --terms --resume --json --device --precision --threads -q --quiet",
    "curves": "-o --output",
    "eval": "--dataset --data --coarse --no-align -m --model --pred -s --scale --degradation --network-alone "
    "--protocol --data-range --guide --bands --nodata --labels --no-labels --limit --json --csv --report --save "
    "--stack --device --precision --threads -q --quiet",
}
# Positional parameters precede the `*`. A name alone defaults to None, and `!` marks a required parameter.
RUNTIME = "device='auto' precision='auto' threads progress"
SIGNATURES = {
    "upscale": "input=() output * model='sensor' scale resolution bands bounds bounds_crs cutline dtype guide "
    "stack=False nodata class_band labels native_resolution "
    "format cog=False co files_from overwrite=False skip_existing=False "
    "crs like align=False unscale=False render=False render_range "
    "multi_date=False date count_band=False "
    f"mosaic=False dry_run=False distributed=False {RUNTIME}",
    "upscale_array": "pixels! * model='sensor' scale resolution channel_axis bands dtype guide "
    f"multi_date=False date nodata class_band labels native_resolution {RUNTIME}",
    "check": f"scene! * model scale degradation bands guide nodata class_band labels report reference "
    f"multi_date=False date stack=False {RUNTIME}",
    "evaluate": "data * dataset coarse no_align=False model pred scale degradation network_alone=False protocol "
    f"stack=False data_range guide bands nodata labels limit csv report save {RUNTIME}",
    "prepare": "sources! output! * scale degradation chip=480 val_share=0.1 seed=0 stack=False nodata labels progress",
    "train": "data * dataset coarse no_align=False guide bands nodata labels val val_every model scale output from_ "
    "set recipe degradation steps minutes batch patch rate seed name terms resume=False distributed=False command "
    f"stack=False {RUNTIME}",
    "curves": "runs! output='curves.svg' *",
    "export": "output * model='sensor' scale overwrite=False",
    "list_models": "*",
    "load_network": "model='sensor' scale *",
}
CARD_KEYS = "name architecture scale halo settings parameters degradation training_data terms recipe command"
DRDAN_SETTINGS = "blocks width fusion channel_attention spatial_attention global_residual"
DRDAN_LAYERS = "head blocks conv1 conv2 fuse squeeze excite spatial tail expand"
GAMMNET_LAYERS = "head blocks units conv3 conv5 reduce gate gates score lambda1 lambda2 norm fuse branches skip"
FAST_OPTIONS = {"device": "cpu", "precision": "fp32"}


def assert_has_names(actual, expected):
    missing = sorted(set(expected.split()) - set(actual))
    assert not missing


def run_command(*arguments):
    """Run `python -m srcli` in this process, and return its exit status and standard output."""
    stdout = io.TextIOWrapper(io.BytesIO(), write_through=True)
    with pytest.MonkeyPatch.context() as patch, contextlib.redirect_stdout(stdout), pytest.raises(SystemExit) as caught:
        patch.setattr(sys, "argv", ["srcli", *arguments])
        run_module("srcli")
    return caught.value.code or 0, stdout.buffer.getvalue().decode()


def read_safetensors(path, header_key):
    with safe_open(path, "np") as file:
        return json.loads(file.metadata()[header_key]), list(file.keys())


def write_crop(source, destination, size):
    Path(destination).parent.mkdir(parents=True, exist_ok=True)
    with rasterio.open(source) as dataset:
        profile = {key: dataset.profile[key] for key in ("driver", "count", "dtype", "crs", "transform")}
        with rasterio.open(destination, "w", width=size, height=size, **profile) as output:
            output.write(dataset.read(window=Window(0, 0, size, size)))
    return destination


@pytest.mark.parametrize("command", FLAGS)
def test_command_flags(command):
    status, text = run_command(command, "-h")
    flag_columns = [line.split("  ")[1] for line in text.splitlines() if line.startswith("  -")]
    assert status == 0
    assert_has_names(re.findall(r"-[\w-]+", " ".join(flag_columns)), FLAGS[command])


def test_version_and_exit_statuses():
    Path("corrupt.tif").write_text("not a raster")
    assert run_command("--version") == (0, f"srcli {srcli.__version__}\n")
    assert run_command("upscale", "corrupt.tif", "-m", "bicubic")[0] == 1
    assert run_command("upscale", "corrupt.tif", "--scale", "0")[0] == 2


@pytest.mark.parametrize("name", SIGNATURES)
def test_function_signatures(name):
    def format_parameter(parameter):
        suffix = "!" if parameter.default is parameter.empty else f"={parameter.default!r}"
        return parameter.name + suffix.removesuffix("=None")

    parameters = inspect.signature(getattr(srcli, name)).parameters.values()
    positional, keywords = SIGNATURES[name].split("*")
    assert [format_parameter(p) for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD] == positional.split()
    assert_has_names(map(format_parameter, parameters), keywords)


def test_exported_names_and_extras():
    assert_has_names(srcli.__all__, " ".join(SIGNATURES) + " Progress SrcliError UsageError FatalError BatchError")
    assert_has_names(dir(srcli.Progress()), "task done total unit message error record")
    assert_has_names(dir(srcli.BatchError("failed")), "records errors")
    assert_has_names(metadata("srcli").get_all("Provides-Extra"), "onnx spandrel")


def test_model_names_cards_and_tensor_names():
    models = {row["name"]: row for row in srcli.list_models()}
    assert_has_names(models, "drdan drdan-lite gammnet guided sensor sensor-lite bicubic")
    assert_has_names(models, "srcnn vdsr lgcnet lapsrn edsr wdsr drcn drrn memnet carn msrn awsrn")
    assert_has_names(models["drdan"], f"{CARD_KEYS} bands multiple takes_guides ready default trainable")
    assert_has_names(models["edsr"], "name architecture summary settings ready default trainable")
    assert_has_names(models["drdan"]["settings"], DRDAN_SETTINGS)
    assert_has_names(models["gammnet"]["settings"], "blocks units width wide multi_scale gates")
    assert_has_names(models["guided"]["settings"], "blocks width context")
    for name, expected in (("drdan-lite", DRDAN_LAYERS), ("gammnet", GAMMNET_LAYERS)):
        assert_has_names(".".join(srcli.load_network(name).state_dict()).split("."), expected)


def test_upscale_record_default_name_and_tags():
    write_crop(SAMPLE / "scene.tif", "scene.tif", 16)
    assert "estimated_bytes" in srcli.upscale("scene.tif", model="bicubic", dry_run=True)
    record = srcli.upscale("scene.tif", model="bicubic")
    assert_has_names(record, "input output model scale width height bands dtype class_bands")
    with rasterio.open("scene_x2.tif") as dataset:
        assert_has_names(dataset.tags(), "SRCLI_MODEL SRCLI_SCALE SRCLI_VERSION SRCLI_SOURCE")


def test_guided_records():
    guide = write_crop(SAMPLE / "sentinel2" / "B08.tif", "B08.tif", 128)
    band = write_crop(SAMPLE / "sentinel2" / "B8A.tif", "B8A.tif", 64)
    record = srcli.upscale(band, guide=guide, **FAST_OPTIONS)
    assert_has_names(record["sharpened"][0], "bands guided guides ratio mtf shift offsets summary")
    assert_has_names(srcli.evaluate(band, guide=guide, **FAST_OPTIONS)[0], "band ratio rmse bicubic_rmse")


def test_check_record():
    scene = write_crop(SAMPLE / "scene.tif", "scene.tif", 96)
    record = srcli.check(scene, model="drdan-lite", degradation="box", **FAST_OPTIONS)
    assert_has_names(record, "input scale windows recommended note models lanczos guided")
    assert_has_names(record["models"][0], "model gain gains band_gains bias sam seconds disk_bytes")


def test_evaluation_rows_and_csv_columns():
    scene = write_crop(SAMPLE / "scene.tif", "scene.tif", 48)
    row = srcli.evaluate(scene, model="drdan-lite", scale=2, protocol="bands", csv="scores.csv", **FAST_OPTIONS)[-1]
    assert_has_names(row, "model scale data images psnr ssim sam ergas gain bands classes parameters multiply_adds")
    assert_has_names(row, "pixels_per_second scored protocol data_range precision version degradation alignment")
    assert_has_names(row, "framed_images published_psnr published_ssim published_others")
    assert row["scored"] == "pipeline"
    columns = Path("scores.csv").read_text().splitlines()[0].split(",")
    assert_has_names(columns, "image model scale psnr ssim sam ergas scored protocol")
    assert sum(column.startswith("psnr_") for column in columns) == 3


def test_prepared_set_and_run_directory():
    scene = write_crop(SAMPLE / "scene.tif", "scene.tif", 96)
    record = srcli.prepare(scene, "set", scale=2, chip=48, val_share=0.25)
    assert_has_names(record, "output scales degradation training_images validation_images")
    assert_has_names([path.name for path in Path("set").iterdir()], "hr x2 manifest.json")
    manifest = json.loads(Path("set/manifest.json").read_text())
    assert_has_names(manifest, "format kind scales degradation seed chip sources entries is_complete splits val_share")
    assert_has_names(manifest, "nodata labels")
    assert_has_names(manifest["entries"][0], "file source split height width bands")
    assert re.search(r"scene.*@\d+_\d+", manifest["entries"][0]["file"])

    options = {"model": "drdan-lite", "set": {"blocks": 1}, "steps": 2, "batch": 2, "patch": 8}
    record = srcli.train("set", output="run", **options, **FAST_OPTIONS)
    assert_has_names(record, "output weights model scale steps seconds psnr bicubic_psnr scored alignment rank")
    files = [path.name for path in Path("run").iterdir()]
    assert_has_names(files, "run.json checkpoint.safetensors best.safetensors last.safetensors log.csv curves.svg")
    assert_has_names(files, "samples")
    config = json.loads(Path("run/run.json").read_text())
    assert_has_names(config, "format model architecture settings scale start data dataset val degradation recipe steps")
    assert_has_names(config, "minutes batch patch rate seed name terms training_data command changes coarse no_align")
    assert_has_names(config, "guide bands nodata labels val_every held_out alignment")
    assert Path("run/log.csv").read_text().startswith("step,seconds,rate,loss,psnr,bicubic_psnr")
    assert_has_names(read_safetensors("run/best.safetensors", "srcli")[0], f"format {CARD_KEYS}")
    position, tensors = read_safetensors("run/checkpoint.safetensors", "position")
    assert_has_names(position, "format step seconds loss lowest_loss best_psnr recoveries log")
    assert_has_names([re.sub(r"\d+", "N", name) for name in tensors], "muon.N adam.N.step adam.N.exp_avg")
    assert_has_names(tensors, "network.head.weight average.head.weight adam.0.exp_avg_sq loss_scale loss_sum")
    assert_has_names(srcli.curves("run"), "output runs")


# For each architecture: its settings, and the parts of its tensor names other than indexes, weight and bias.
BATCH_NORM = "running_mean running_var num_batches_tracked"
WEIGHT_NORM = "parametrizations original0 original1"
ARCHITECTURES = {
    "guided": ("blocks width context", "head tail blocks expand reduce"),
    "srcnn": ("width", "head blocks tail"),
    "vdsr": ("layers width", "head blocks tail"),
    "lgcnet": ("width", "head blocks combine tail"),
    "lapsrn": ("layers width", "head blocks embed enlarge_features enlarge_image residual"),
    "edsr": ("blocks width", "head blocks enlarge tail"),
    "wdsr": ("blocks width", f"head blocks tail skip {WEIGHT_NORM}"),
    "drcn": ("recursions width", "shares head blocks tail"),
    "drrn": ("recursions width", f"head blocks conv1 conv2 before1 before2 tail {BATCH_NORM}"),
    "memnet": (
        "blocks recursions width",
        f"shares head blocks unit conv1 conv2 before1 before2 gate before_tail tail {BATCH_NORM}",
    ),
    "carn": ("blocks units width", "head blocks stages merges enlarge tail"),
    "msrn": ("blocks width", "head blocks first second merge fuse enlarge tail"),
    "awsrn": ("blocks units width wide", f"shares head blocks branch branches skip {WEIGHT_NORM}"),
}


def train_one_step(**options):
    for name, path in (("a", "scene.tif"), ("b", "sentinel2/B04.tif")):
        srcli.upscale(write_crop(SAMPLE / path, f"lr/{name}.tif", 32), f"hr/{name}.tif", model="bicubic")
    return srcli.train("hr", output="run", steps=1, batch=2, patch=8, **options, **FAST_OPTIONS)


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_settings_and_tensor_names_of_other_architectures(name):
    settings, layers = ARCHITECTURES[name]
    if name == "guided":
        card, tensors = read_safetensors(SAMPLE.parents[1] / "weights" / "guided.safetensors", "srcli")
    else:
        smallest = {key: {"width": 8, "wide": 8, "layers": 3}.get(key, 1) for key in settings.split()}
        record = train_one_step(model=name, set=smallest)
        card, tensors = read_safetensors(record["weights"], "srcli")
    assert card["architecture"] == name
    assert_has_names(card["settings"], settings)
    assert_has_names(".".join(tensors).split("."), layers)


def test_alignment_keys_last_good_tensors_and_tensorboard_tags(monkeypatch):
    writer = Mock()
    monkeypatch.setitem(sys.modules, "tensorboard", Mock(__spec__=ModuleSpec("tensorboard", None)))
    monkeypatch.setitem(sys.modules, "torch.utils.tensorboard", Mock(SummaryWriter=writer))
    record = train_one_step(coarse="lr", model="drdan-lite", set={"blocks": 1})
    assert_has_names(record["alignment"], "pairs corrected shift largest_shift gains offsets")
    tensors = read_safetensors("run/checkpoint.safetensors", "position")[1]
    assert_has_names(tensors, "sound.network.head.weight sound.average.head.weight sound.adam.0.step sound.loss_scale")
    assert Path(writer.call_args.args[0]).name == "tensorboard"
    tags = [call.args[0] for call in writer.return_value.method_calls if call.args]
    assert_has_names(tags, "training/loss training/rate validation/psnr_network_alone validation/psnr_bicubic")
    assert_has_names(tags, "validation/samples")
    rows = srcli.evaluate("hr", coarse="lr", pred="hr", model="drdan-lite", network_alone=True, **FAST_OPTIONS)
    assert_has_names([row[key] for row in rows for key in ("scored", "degradation")], "network files given")


def test_export_record_and_onnx_names():
    onnx, _ = map(pytest.importorskip, ("onnx", "onnxscript"))
    weights = train_one_step(model="srcnn", set={"width": 8})["weights"]
    assert_has_names(srcli.export("model.onnx", model=weights), "output model scale bands halo largest_difference")
    graph = onnx.load("model.onnx").graph
    assert [node.name for node in (*graph.input, *graph.output)] == ["coarse", "fine"]


def test_guided_rows_of_check():
    guide = write_crop(SAMPLE / "sentinel2" / "B08.tif", "B08.tif", 192)
    band = write_crop(SAMPLE / "sentinel2" / "B8A.tif", "B8A.tif", 96)
    record = srcli.check(band, guide=guide, model=["bicubic", "guided"], **FAST_OPTIONS)
    assert_has_names(record["guided"][0], "model band ratio rmse bicubic_rmse")


def test_product_tags():
    write_item(Path("item"), **{"eo:cloud_cover": 3})
    mtl_path, keys = write_landsat(Path("landsat")), "SUN_ELEVATION SUN_AZIMUTH K1_CONSTANT_BAND_10 K2_CONSTANT_BAND_10"
    entries = "".join(f"{key} = 1.5\n" for key in keys.split())
    mtl_path.write_text(mtl_path.read_text().replace("SPACECRAFT_ID", f"{entries}SPACECRAFT_ID"))
    expected_tags = {
        "item": "SATELLITE PRODUCT_ID CLOUD_COVER",
        "landsat": "SUN_ELEVATION SUN_AZIMUTH K1_CONSTANT K2_CONSTANT",
    }
    for name, expected in expected_tags.items():
        with rasterio.open(srcli.upscale(name, f"{name}.tif", model="bicubic")["output"]) as dataset:
            tags = [key for band in (0, *dataset.indexes) for key in dataset.tags(band)]
            assert_has_names(tags, f"ACQUISITION_TIME WAVELENGTH {expected}")
    with rasterio.open("landsat.tif") as dataset:
        assert_has_names(dataset.tags(1, ns="IMAGERY"), "CENTRAL_WAVELENGTH_UM FWHM_UM")


@pytest.mark.parametrize(
    ("function", "options", "expected"),
    [
        ("train", {"recipe": "unknown"}, "fast paper robust"),
        ("evaluate", {"degradation": "unknown"}, "bicubic box blur noise jpeg nearest sensor"),
        ("evaluate", {"degradation": "blur:unknown=1"}, "mtf noise speckle quality"),
        ("evaluate", {"protocol": "unknown"}, "luma rgb bands"),
        ("evaluate", {"dataset": "unknown"}, "cowc nwpu ucmerced aid div2k set5 set14 b100 urban100 manga109"),
        ("upscale", {"device": "unknown"}, "auto cpu cuda mps"),
        ("upscale", {"precision": "unknown"}, "auto fp32 fp16 bf16 int8"),
    ],
)
def test_value_names_are_offered_in_place_of_an_unknown_one(function, options, expected):
    with pytest.raises(srcli.UsageError) as caught:
        getattr(srcli, function)(write_crop(SAMPLE / "scene.tif", "scene.tif", 48), **options)
    assert_has_names(re.findall(r"\w+", str(caught.value)), expected)


def test_the_cache_variable_locates_datasets(monkeypatch):
    monkeypatch.setenv("SRCLI_CACHE", str(Path("datasets").absolute()))
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: pytest.fail("the cached dataset was not used"))
    write_crop(SAMPLE / "scene.tif", "datasets/ucmerced/test/river/river50.tif", 48)
    assert srcli.evaluate(dataset="ucmerced", model="bicubic", scale=2)[0]["images"] == 1
