"""The baselines that srcli is compared with, and srcli's own backends. speed.py runs each in a new process.

usage: baselines.py FUNCTION JSON_ARGUMENTS, which prints the function's result as JSON.
"""

import io
import json
import sys
import time
from collections.abc import Callable
from statistics import median

import rasterio
import rasterio.shutil
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from srcli.concurrency import map_in_order
from srcli.models.backends.base import to_channels_last
from srcli.models.external.onnx import import_runtime
from srcli.models.loading import build_network, load_backend, load_network
from srcli.models.registry import find_model
from srcli.raster.factory import open_raster
from srcli.runtime.allocator import keep_freed_memory
from srcli.runtime.devices import select_device, select_precision, use_mixed_precision
from srcli.runtime.threads import reserve_workers

SCALE = 3
TILE_SIZE = 256
NETWORK_REPEATS = {"repeat_count": 7, "warmup_count": 3}
"""The heap grows during the first few calls, and its page faults are slow in a virtual machine."""
DEVICE = select_device()
AUTO_PRECISION = select_precision("auto", DEVICE)


class TunedNetwork(nn.Module):
    """The plain network with stock PyTorch's optimizations: channels last, autocast, and compilation on a GPU."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network.to(memory_format=torch.channels_last)
        if DEVICE.type == "cuda":
            self.network.compile()

    def forward(self, images: Tensor) -> Tensor:
        with use_mixed_precision(images.device, AUTO_PRECISION):
            return self.network(to_channels_last(images)).float()


def read_tiles(source: str, halo: int) -> list[Tensor]:
    """Return the tiles of `source`, each padded by `halo`, in [0, 1]."""
    with open_raster(source) as scene:
        extent = scene.metadata.window
        windows = (window.pad(halo).intersection(extent) for window in extent.subdivide(TILE_SIZE))
        return [torch.from_numpy(scene.read(window).data)[None] / 255 for window in windows]


def measure_seconds(run: Callable[[], object], repeat_count: int, warmup_count: int = 1) -> float:
    """Return the median seconds of `repeat_count` calls of `run`, after `warmup_count` calls that are not timed."""
    seconds = []
    for _ in range(warmup_count + repeat_count):
        start_time = time.perf_counter()
        run()
        if DEVICE.type == "cuda":
            torch.cuda.synchronize()
        seconds.append(time.perf_counter() - start_time)
    return median(seconds[warmup_count:])


@torch.inference_mode()
def time_plain_tiles(source: str, tuned: bool) -> float:
    """Return the plain fp32 network's seconds on the tiles of `source`, without I/O. `tuned` selects channels last."""
    model = find_model("drdan", SCALE)
    network, tiles = load_network(model), read_tiles(source, model.card.halo)
    if tuned:
        keep_freed_memory()
        network, tiles = network.to(memory_format=torch.channels_last), list(map(to_channels_last, tiles))
    return measure_seconds(lambda: [network(tile).shape for tile in tiles], repeat_count=1, warmup_count=0)


def time_onnx_tiles(source: str, path: str, worker_count: int) -> float:
    """Return ONNX Runtime's seconds for the model at `path` on the tiles of `source`, on `worker_count` threads."""
    runtime, tiles = import_runtime(), read_tiles(source, find_model(path).card.halo)
    options = runtime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads() // worker_count
    session = runtime.InferenceSession(path, options)

    def run_tile(tile: Tensor) -> None:
        session.run(None, {session.get_inputs()[0].name: tile.numpy()})

    return measure_seconds(lambda: list(map_in_order(run_tile, tiles, worker_count)), repeat_count=1, warmup_count=0)


def downsample(images: Tensor) -> Tensor:
    """Return `images` downsampled by `SCALE`."""
    size = [length // SCALE for length in images.shape[2:]]
    return F.interpolate(images, size, mode="bicubic", antialias=True).clamp(0, 1)


def compile_openvino(network: nn.Module, examples: list[Tensor], use_int8: bool) -> object:
    """Compile `network`. `use_int8` applies NNCF's default post-training quantization, calibrated on `examples`."""
    import openvino

    # Through ONNX, since OpenVINO's own converter needs `torch.jit.trace`, which torch no longer has.
    exported = torch.onnx.export(network, (examples[0],), verbose=False)
    converted = openvino.convert_model(io.BytesIO(exported.model_proto.SerializeToString()))
    if use_int8:
        import nncf

        converted = nncf.quantize(converted, nncf.Dataset(examples, Tensor.numpy), subset_size=len(examples))
    return openvino.compile_model(converted, "CPU", {"PERFORMANCE_HINT": "THROUGHPUT"})


@torch.no_grad()
def measure_network(source: str, name: str, runtime: str, precision: str = "auto") -> dict[str, object]:
    """Return a network's input pixels per second on full-sized tiles, and its precision with int8's PSNR change.

    Args:
        source: The raster to take a tile from.
        name: The model.
        runtime: "srcli", "openvino", "stock" or "compiled".
        precision: A value of srcli's `precision` option.
    """
    model, on_gpu = find_model(name, SCALE), DEVICE.type == "cuda"
    with open_raster(source) as scene:
        image = torch.from_numpy(scene.read(scene.metadata.window).data)[None] / 255
    size = SCALE * min(TILE_SIZE + 2 * model.card.halo, image.shape[2] // SCALE)
    network, reference = load_network(model), image[..., :size, :size]
    tile, count = downsample(reference).to(DEVICE), 16 if on_gpu else torch.get_num_threads()
    batch, result = tile.repeat(count, 1, 1, 1), None
    if runtime == "srcli":
        backend = load_backend(model, DEVICE, precision)
        with reserve_workers(DEVICE, 1 if on_gpu else count) as workers:
            batches = [batch] if on_gpu else batch.split(1)
            seconds = measure_seconds(
                lambda: list(map_in_order(torch.no_grad()(backend), batches, workers)), **NETWORK_REPEATS
            )
        precision, result = backend.precision, backend(tile)
    elif runtime == "openvino":
        import openvino

        calibration_tiles = [downsample(image.flip(axes)[..., :size, :size]) for axes in ([2], [3], [2, 3])]
        compiled = compile_openvino(network, calibration_tiles, precision == "int8")
        queue = openvino.AsyncInferQueue(compiled, count)
        seconds = measure_seconds(
            lambda: ([queue.start_async(item.numpy()) for item in batch.split(1)], queue.wait_all()), **NETWORK_REPEATS
        )
        result = torch.from_numpy(compiled(tile.numpy())[0])
        if precision != "int8":
            precision = compiled.get_property("INFERENCE_PRECISION_HINT").get_type_name().replace("f32", "fp32")
    elif on_gpu:
        torch.backends.cudnn.benchmark = True
        network, batch, precision = network.to(DEVICE).half(), batch.half(), "fp16"
        if runtime == "compiled":
            network, batch = torch.compile(network.to(memory_format=torch.channels_last)), to_channels_last(batch)
        seconds = measure_seconds(lambda: network(batch), repeat_count=5, warmup_count=3)
    else:
        seconds, precision = measure_seconds(lambda: [network(item) for item in batch.split(1)], repeat_count=1), "fp32"
    if precision == "int8":
        psnr_change = 10 * (F.mse_loss(network(tile), reference) / F.mse_loss(result, reference)).log10()
        precision = f"int8, {psnr_change:+.3f} dB"
    return {"rate": batch[:, 0].numel() / seconds, "precision": precision}


def run_opensr(source: str, output: str, tuned: bool) -> None:
    """Upscale `source` with opensr-utils, `tuned` or not, and copy the result to `output` with srcli's compression."""
    from opensr_utils import super_resolve

    network, options = load_network(find_model("drdan", SCALE)), {}
    if tuned:
        keep_freed_memory()
        network = TunedNetwork(network)
        options = (
            {"window_size": (256, 256), "batch_size": 16, "num_workers": 4}
            if DEVICE.type == "cuda"
            else {"window_size": (262, 262), "batch_size": 1}
        )
    raw_output = super_resolve(
        source, model=network, output=f"{output}.raw.tif", factor=SCALE, overwrite=True, **options
    )
    compression = {"compress": "deflate", "zlevel": 1, "predictor": 2, "num_threads": "ALL_CPUS", "bigtiff": "IF_SAFER"}
    rasterio.shutil.copy(raw_output, output, tiled=True, **compression)


def time_stock_training_step(batch: int, patch: int) -> float:
    """Return the seconds per step of DRDAN x2 in a plain loop, on `batch` random patches of size `patch`."""
    network = build_network("drdan", 2, {}).to(DEVICE)
    optimizer = torch.optim.Adam(network.parameters(), 1e-4)
    scaler = torch.amp.GradScaler(DEVICE.type, enabled=torch.float16 == AUTO_PRECISION)
    lr, hr = (torch.rand(batch, 3, size, size, device=DEVICE) for size in (patch, 2 * patch))

    def run_step() -> None:
        optimizer.zero_grad()
        with use_mixed_precision(DEVICE, AUTO_PRECISION):
            loss = (network(lr) - hr).abs().mean()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()

    return measure_seconds(run_step, repeat_count=20 if DEVICE.type == "cuda" else 3, warmup_count=2)


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](*json.loads(sys.argv[2]))))
