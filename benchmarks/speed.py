"""Compares srcli's speed with baselines, on this machine's GPU if it has one and otherwise on its CPU.

usage: python benchmarks/speed.py [--images DIRECTORY] [--small] [--minutes N] [SECTION ...]

A benchmark that fails or times out gets a row with the error, and the others still run.
Baselines are installed into .baselines, which uses this environment's torch so that both sides run one build.
"""

import argparse
import csv
import json
import math
import os
import signal
import subprocess
import sys
import sysconfig
import tempfile
import time
import venv
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from xml.etree import ElementTree

import rasterio.shutil
import torch
from scenes import SAMPLE, MosaicBuilder

from srcli.formatting import format_quantity
from srcli.runtime.devices import explain_gpu_fallback, has_cpu_bf16, has_cpu_vnni, select_device

BENCHMARK_DIRECTORY = Path(__file__).parent.resolve()
VENV_DIRECTORY = BENCHMARK_DIRECTORY.parent / ".baselines"
ON_GPU = select_device().type == "cuda"
SECTIONS = ("network", "command", "onnx", "start", "directory", "inputs", "growth", "train")
TIME_LIMITS = {"deadline": math.inf, "timeout": math.inf}
"""The `time.monotonic` deadline of the whole run, and the timeout of one process in seconds."""
FAILURES = []

# A child inherits its parent's peak memory, so a small intermediate process starts and measures it.
MEASURE_SCRIPT = """import os, subprocess, sys, time
start_time = time.perf_counter()
_, status, usage = os.wait4(subprocess.Popen(sys.argv[1:]).pid, 0)
print(time.perf_counter() - start_time, usage.ru_maxrss * 1024)
sys.exit(os.waitstatus_to_exitcode(status))"""


@dataclass(frozen=True)
class Measurement:
    """A process's wall time, peak resident memory in bytes, and last line of standard output."""

    seconds: float
    memory: float
    last_line: str

    def __str__(self) -> str:
        return f"{self.seconds:.2f} s, {format_quantity(self.memory, 'B')}"


class BenchmarkError(Exception):
    """A measured process failed or timed out."""


def measure_process(*command: object, **environment: str) -> Measurement:
    """Run `command` with the extra `environment` variables, and return its measurement.

    Raises:
        BenchmarkError: It failed, or exceeded `TIME_LIMITS`.
    """
    timeout = min(TIME_LIMITS["timeout"], TIME_LIMITS["deadline"] - time.monotonic())
    if timeout <= 0:
        raise BenchmarkError("the deadline has passed")
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    arguments = [sys.executable, "-c", MEASURE_SCRIPT, *map(str, command)]
    with subprocess.Popen(arguments, env=os.environ | environment, process_group=0, **pipes) as process:
        try:
            stdout, stderr = process.communicate(timeout=None if timeout == math.inf else timeout)
        except subprocess.TimeoutExpired:
            raise BenchmarkError(f"timed out after {timeout:.0f} s") from None
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
    *lines, statistics = ["", *stdout.splitlines()]
    if process.returncode:
        raise BenchmarkError("\n".join([*lines, stderr]).strip())
    return Measurement(*map(float, statistics.split()), lines[-1])


@contextmanager
def report_failure(label: str) -> Iterator[None]:
    """Turn an exception in the block into a row named `label`, and record it in `FAILURES`."""
    try:
        yield
    except Exception as error:
        FAILURES.append(f"{label}:\n{error}")
        print_note(label, "FAILED: " + (str(error).strip() or repr(error)).splitlines()[-1][:160])


def run_srcli(*arguments: object, **environment: str) -> Measurement:
    return measure_process(sys.executable, "-m", "srcli", *arguments, **environment)


def run_upscale(
    source: object, model: str, *options: object, output: str = "out.tif", **environment: str
) -> Measurement:
    return run_srcli("upscale", source, "-m", model, "-s", 3, "-o", output, "--overwrite", *options, **environment)


def run_baseline(function: str, *arguments: object) -> Measurement:
    """Measure the `function` of baselines.py on `arguments`, in the baselines' environment."""
    script = BENCHMARK_DIRECTORY / "baselines.py"
    return measure_process(VENV_DIRECTORY / "bin" / "python", script, function, json.dumps(arguments, default=str))


def install_baselines() -> None:
    """Create the baselines' virtual environment, unless it exists."""
    if not (VENV_DIRECTORY / "installed").exists():
        venv.create(VENV_DIRECTORY, with_pip=True, symlinks=True)
        site_hook = f"import site; site.addsitedir({sysconfig.get_path('purelib')!r})\n"
        (next(VENV_DIRECTORY.glob("lib/*/site-packages")) / "host.pth").write_text(site_hook)
        # Without dependencies: OpenVINO's and NNCF's include telemetry, and opensr-utils' would replace torch.
        without_dependencies, dependencies = ["opensr-utils"], ["pytorch-lightning"]
        if not ON_GPU:
            without_dependencies += ["openvino", "nncf"]
            dependencies += ["psutil", "pydot", "scikit-learn", "tabulate"]
        for packages in (dependencies, ["--no-deps", *without_dependencies]):
            command = [VENV_DIRECTORY / "bin" / "python", "-m", "pip", "install", "-q", *packages]
            subprocess.run(command, check=True, stdout=sys.stderr)
        (VENV_DIRECTORY / "installed").touch()


def print_row(label: str, result: object, name: str, baseline: object, ratio: float) -> None:
    print(f"| {label} | {result} | {name} | {baseline} | {ratio:.2f} |", flush=True)


def print_note(label: str, text: str) -> None:
    print(f"| {label} | {text.replace('|', '/')} | | | |", flush=True)


def format_rate(pixels_per_second: float) -> str:
    return format_quantity(pixels_per_second, "px/s")


class Benchmark:
    """Has one `run_` method for each section. `small` selects tiny inputs."""

    def __init__(self, mosaics: MosaicBuilder, small: bool) -> None:
        self.mosaics, self.small = mosaics, small
        self.size = 256 if small else 10_980 if ON_GPU else 1024

    def write_scene(self, size: int | None = None) -> Path:
        size = size or self.size
        return self.mosaics.write_scene(f"square-{size}.tif", size, size)

    def run_tests(self) -> None:
        """Print a row for each GPU test. Without a GPU the tests run on the CPU."""
        tests = BENCHMARK_DIRECTORY.parent / "tests" / "test_gpu.py"
        with report_failure("pytest"):
            try:
                measure_process(
                    sys.executable, "-m", "pytest", "-q", tests, "--junit-xml", "tests.xml", SRCLI_REHEARSE="1"
                )
            except BenchmarkError:
                if not Path("tests.xml").exists():
                    raise
            for case in ElementTree.parse("tests.xml").iter("testcase"):
                with report_failure(label := f"`{case.get('name')}`"):
                    if failures := [*case.iter("failure"), *case.iter("error")]:
                        raise BenchmarkError(
                            f"{failures[0].text}\n{failures[0].get('message', '').partition(chr(10))[0]}"
                        )
                    print_note(label, "passed" if case.find("skipped") is None else "skipped")

    def run_network(self) -> None:
        """Time each network alone, on tiles in memory."""

        def measure_network(*arguments: str) -> tuple[float, str]:
            result = json.loads(
                run_baseline("measure_network", self.write_scene(min(self.size, 1024)), *arguments).last_line
            )
            return result["rate"], f"{format_rate(result['rate'])} ({result['precision']})"

        for model in ("drdan", "drdan-lite", "gammnet"):
            baselines = {"stock PyTorch": ["stock"]}
            if not ON_GPU:
                baselines |= {"OpenVINO": ["openvino"], "OpenVINO with NNCF": ["openvino", "int8"]}
            elif model == "drdan":
                baselines |= {"torch.compile": ["compiled"]}
            with report_failure(label := f"`{model}`, network alone"):
                precisions = ["auto"] if ON_GPU else ["fp32", *["bf16"] * has_cpu_bf16(), *["int8"] * has_cpu_vnni()]
                results = [measure_network(model, "srcli", precision) for precision in precisions]
                for name, arguments in baselines.items():
                    with report_failure(f"{label}, against {name}"):
                        baseline_rate, baseline = measure_network(model, *arguments)
                        for srcli_rate, description in results:
                            print_row(label, description, name, baseline, srcli_rate / baseline_rate)

    def run_command(self) -> None:
        """Time `srcli upscale` on one large scene."""
        label = f"`drdan`, whole command, {self.size} x {self.size}"
        first = run_upscale(self.write_scene(), "drdan", TRITON_CACHE_DIR=str(Path("triton").absolute()))
        result = run_upscale(self.write_scene(), "drdan", TRITON_CACHE_DIR=str(Path("triton").absolute()))
        if ON_GPU:
            print_row(label, result, "its first run, compiling", first, first.seconds / result.seconds)
        for tuned in () if ON_GPU else (False, True):
            with report_failure(name := "plain fp32 network, tiles only" + ", tuned" * tuned):
                seconds = float(run_baseline("time_plain_tiles", self.write_scene(), tuned).last_line)
                print_row(label, result, name, f"{seconds:.2f} s", seconds / result.seconds)
        for tuned in (True,) if ON_GPU else (False, True):
            with report_failure(name := "opensr-utils" + ", tuned" * tuned):
                baseline = run_baseline("run_opensr", self.write_scene(), "baseline.tif", tuned)
                print_row(label, result, name, baseline, baseline.seconds / result.seconds)

    def run_onnx(self) -> None:
        """Time `srcli upscale` with an ONNX model against the runtime alone, with its faster division of the cores."""
        scene = self.write_scene(size := max(self.size, 4096))
        run_srcli("export", "-m", "drdan-lite", "-s", 3, "-o", "lite.onnx")
        result, worker_counts = run_upscale(scene, "lite.onnx"), {1, torch.get_num_threads()}
        seconds = min(float(run_baseline("time_onnx_tiles", scene, "lite.onnx", n).last_line) for n in worker_counts)
        label = f"`drdan-lite` as ONNX, whole command, {size} x {size}"
        print_row(label, result, "ONNX Runtime, tiles only", f"{seconds:.2f} s", seconds / result.seconds)

    def run_start(self) -> None:
        """Time short commands against `import torch`."""
        image = self.mosaics.write_scene("small.png", 128, 128, driver="PNG")
        Path(f"{image}.aux.xml").unlink()
        commands = {
            "`srcli models`": ["models"],
            "`srcli --help`": ["--help"],
            "A 128 x 128 PNG, default model": ["upscale", image, "-s", 3, "--overwrite"],
            "The same, `drdan`": ["upscale", image, "-s", 3, "--overwrite", "-m", "drdan"],
        }
        for label, arguments in commands.items():
            pairs = [
                (run_srcli(*arguments).seconds, measure_process(sys.executable, "-c", "import torch").seconds)
                for _ in range(3)
            ]
            result, baseline = map(median, zip(*pairs, strict=True))
            print_row(label, f"{result:.2f} s", "`import torch`", f"{baseline:.2f} s", baseline / result)

    def run_directory(self) -> None:
        """Compare the throughput on many small images with that on one scene."""
        (images, pixels), size = self.mosaics.write_images(2000), max(self.size, 2048)
        result = pixels / run_upscale(images, "drdan-lite", output="images-out").seconds
        baseline = size**2 / run_upscale(self.write_scene(size), "drdan-lite").seconds
        print_row(
            "`drdan-lite`, 2,000 small images",
            format_rate(result),
            f"its rate on {size} x {size}",
            format_rate(baseline),
            result / baseline,
        )

    def run_inputs(self) -> None:
        """Time unusual inputs. Throughput counts each pass of the network over a valid pixel."""
        size, mosaics = 4096 if ON_GPU else 1536, self.mosaics
        reference_rate = size**2 / run_upscale(self.write_scene(size), "drdan-lite").seconds

        def compare_input(label: str, source: object, pixels: float, *options: str) -> None:
            run = run_upscale(source, "drdan-lite", *options, NO_PROXY="127.0.0.1", no_proxy="127.0.0.1")
            result = pixels / run.seconds
            print_row(
                f"`drdan-lite`, {label}",
                f"{format_rate(result)}, {format_quantity(run.memory, 'B')}",
                "its rate on tiled RGB",
                format_rate(reference_rate),
                result / reference_rate,
            )

        compare_input("13 bands of uint16", mosaics.write_scene("uint16.tif", 512, size // 2, 13), 13 * 512 * size // 2)
        compare_input("87% nodata", mosaics.write_scene("sparse.tif", size, 4096, valid_fraction=1 / 8), size * 512)
        compare_input(
            "striped, 40,000 wide",
            mosaics.write_scene("wide.tif", 200, 40_000, driver="GTiff", compress="lzw"),
            200 * 40_000,
        )
        rasterio.shutil.copy(self.write_scene(size), "scene.jp2", driver="JP2OpenJPEG", reversible="YES", quality=100)
        compare_input("JPEG 2000", "scene.jp2", size**2)
        compare_input("`--cog`", self.write_scene(size), size**2, "--cog")
        rasterio.shutil.copy(self.write_scene(size), "remote.tif", driver="COG", overviews="NONE")
        command = [sys.executable, BENCHMARK_DIRECTORY.parent / "tests" / "loopback.py", ".", "sent.log"]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
            try:
                assert server.stdout
                compare_input(
                    "COG over loopback HTTP", f"http://127.0.0.1:{int(server.stdout.readline())}/remote.tif", size**2
                )
            finally:
                server.kill()
        sent, file_bytes = sum(map(int, Path("sent.log").read_text().split())), Path("remote.tif").stat().st_size
        print_row(
            "Bytes fetched for it",
            format_quantity(sent, "B"),
            "its size",
            format_quantity(file_bytes, "B"),
            sent / file_bytes,
        )

    def run_growth(self) -> None:
        """Compare the time and memory for a scene with those for ten times its area."""
        for model, size in (("drdan-lite", self.size // 3 if ON_GPU else 1024), ("bicubic", 3072)):
            small, large = (run_upscale(self.write_scene(n), model) for n in (size, round(size * 10**0.5)))
            print_row(
                f"`{model}`, ten times {size} x {size}", large, f"{size} x {size}", small, large.seconds / small.seconds
            )

    def run_train(self) -> None:
        """Time a training step against a plain PyTorch loop."""
        batch, patch, steps = (4, 16, 10) if self.small else (32, 64, 1500) if ON_GPU else (12, 36, 30)
        sizes = "--batch", batch, "--patch", patch, "--steps", steps
        run_srcli("train", "--data", self.write_scene(512 if self.small else 2048), "-m", "drdan", "-o", "run", *sizes)
        *_, last = csv.DictReader(Path("run/log.csv").read_text().splitlines())
        result = float(last["seconds"]) / steps
        baseline = float(run_baseline("time_stock_training_step", batch, patch).last_line)
        label = f"Training step, `drdan` x2, {batch} patches of {patch}"
        print_row(label, f"{1000 * result:.1f} ms", "stock loop", f"{1000 * baseline:.1f} ms", baseline / result)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", help=f"any of {', '.join(SECTIONS)}, which are the default, or tests")
    parser.add_argument("--small", action="store_true", help="rehearse network, command and train on tiny inputs")
    parser.add_argument(
        "--minutes", type=float, default=math.inf, help="the deadline; one process may take a third of it"
    )
    parser.add_argument("--images", type=Path, default=SAMPLE, help="real images to build scenes from")
    arguments = parser.parse_args()
    if unknown := set(arguments.sections) - {*SECTIONS, "tests"}:
        parser.error(f"no section {min(unknown)}")
    hardware = f"CPU with{'' if has_cpu_bf16() else 'out'} bf16 and with{'' if has_cpu_vnni() else 'out'} VNNI"
    hardware = torch.cuda.get_device_name() if ON_GPU else hardware
    print(
        f"{hardware}, {torch.get_num_threads()} cores, torch {torch.__version__}, x3. {explain_gpu_fallback()}".strip()
    )
    print("\n| Benchmark | srcli | Baseline | Its result | Ratio |\n| --- | --- | --- | --- | --- |")
    with report_failure("Installing the baselines"):
        install_baselines()
    start_time, images = time.monotonic(), arguments.images.resolve()
    TIME_LIMITS.update(deadline=start_time + 60 * arguments.minutes, timeout=20 * arguments.minutes)
    with tempfile.TemporaryDirectory() as directory:
        os.chdir(directory)
        benchmark = Benchmark(MosaicBuilder(images, Path(directory)), arguments.small)
        for section in arguments.sections or SECTIONS:
            with report_failure(f"Section `{section}`"):
                getattr(benchmark, f"run_{section}")()
    print(f"\n{time.monotonic() - start_time:.0f} s in total")
    sys.exit("\n\n".join(["", *FAILURES]) or None)


if __name__ == "__main__":
    main()
