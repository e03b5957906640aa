"""ONNX files, run by ONNX Runtime."""

import os
import threading
from dataclasses import replace
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from srcli.errors import SrcliError
from srcli.models import probing
from srcli.models.architectures.base import Network
from srcli.models.card import CARD_FORMAT, HEADER_KEY, InputRequirements, ModelCard
from srcli.models.external.base import pad_to_size, run_with_requirements

INPUT_TYPES = {"tensor(float)": torch.float32, "tensor(float16)": torch.float16, "tensor(double)": torch.float64}
TELEMETRY_VARIABLE = "ORT_DISABLE_TELEMETRY"
FIXED_SIZE_HALO = 16
"""The halo of a graph with a fixed input size, which cannot be measured by cropping."""


@cache
def import_runtime() -> ModuleType:
    """Return `onnxruntime` with telemetry disabled; raise SrcliError if it is not installed.

    The library reads TELEMETRY_VARIABLE once, during import.
    """
    previous_value = os.environ.get(TELEMETRY_VARIABLE)
    os.environ[TELEMETRY_VARIABLE] = "1"
    try:
        import onnxruntime

        # For Windows, and for a program that has already imported it.
        onnxruntime.disable_telemetry_events()
    except ImportError as error:
        raise SrcliError("ONNX files need: pip install onnxruntime (or onnxruntime-gpu)") from error
    finally:
        os.environ.pop(TELEMETRY_VARIABLE)
        os.environ.update({} if previous_value is None else {TELEMETRY_VARIABLE: previous_value})
    return onnxruntime


class OnnxSession:
    """Runs a graph on one image (1, C, H, W), whatever layout, dtype and batch size it was exported with."""

    def __init__(self, path: Path, gpu_index: int | None = None) -> None:
        """Load the graph at `path`, on CUDA device `gpu_index` if possible; raise SrcliError if it is unsupported."""
        self._path, self._gpu_index, self._lock = path, gpu_index, threading.Lock()
        self._sessions: dict[int, Any] = {}
        session = self._get_session(torch.get_num_threads())
        self.is_on_gpu = "CUDAExecutionProvider" in session.get_providers()
        self.header: dict[str, str] = session.get_modelmeta().custom_metadata_map
        inputs = session.get_inputs()
        if len(inputs) != 1 or len(inputs[0].shape) != 4 or inputs[0].type not in INPUT_TYPES:
            signature = ", ".join(f"{node.type} {node.shape}" for node in inputs)
            raise SrcliError(f"it takes {signature}; a model must take one batch of images, in floating point")
        self._input_name, self._dtype = inputs[0].name, INPUT_TYPES[inputs[0].type]
        batch_size, *shape = (size if isinstance(size, int) and size > 0 else 0 for size in inputs[0].shape)
        self._batch_size, self._is_channels_last = batch_size or 1, 0 < shape[2] < (shape[0] or probing.PROBE_SIZE)
        band_count, height, width = (shape[2], *shape[:2]) if self._is_channels_last else shape
        self.band_count = band_count or 3
        self.fixed_size = (height or width, width or height) if height or width else None
        """The only (height, width) that the graph accepts, or None if its size is dynamic."""

    def __call__(self, image: Tensor) -> Tensor:
        """Return the graph's output for `image`, channels first and in fp32."""
        batch = (image.permute(0, 2, 3, 1) if self._is_channels_last else image).expand(self._batch_size, -1, -1, -1)
        session = next(iter(self._sessions.values())) if self.is_on_gpu else self._get_session(torch.get_num_threads())
        output = session.run(None, {self._input_name: batch.to(self._dtype).contiguous().numpy()})[0]
        output = torch.from_numpy(output[:1]).float()
        return output.permute(0, 3, 1, 2) if self._is_channels_last else output

    def _get_session(self, thread_count: int) -> Any:
        """Return a session that uses `thread_count` threads, which is fixed when a session is created."""
        with self._lock:
            if thread_count not in self._sessions:
                self._sessions[thread_count] = _create_session(self._path, thread_count, self._gpu_index)
            return self._sessions[thread_count]


def _create_session(path: Path, thread_count: int, gpu_index: int | None) -> Any:
    runtime = import_runtime()
    options = runtime.SessionOptions()
    # Failures are raised as exceptions, so logging is off. Spinning threads would take cores from I/O.
    options.log_severity_level, options.intra_op_num_threads = 4, thread_count
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    # For one tile of DRDAN the runtime peaks at 400 MB, against 570 MB with patterns and 1,150 MB without its arena.
    options.enable_mem_pattern = False
    providers: list[object] = ["CPUExecutionProvider"]
    if gpu_index is not None and "CUDAExecutionProvider" in runtime.get_available_providers():
        providers.insert(0, ("CUDAExecutionProvider", {"device_id": gpu_index, "use_tf32": 0}))
    try:
        return runtime.InferenceSession(path, options, providers, enable_fallback=False)
    # The runtime's exceptions have no common base class.
    except Exception as error:
        raise SrcliError(f"ONNX Runtime cannot load it: {probing.summarize_error(error)}") from error


class OnnxNetwork(Network):
    """Adapts an ONNX graph to the `Network` interface."""

    precisions = ("fp32",)
    supports_half = False

    def __init__(self, path: Path, card: ModelCard) -> None:
        """Load the graph at `path`, which `card` describes, on the CPU."""
        super().__init__(card.scale)
        self._path, self._halo, self._session = path, card.halo, OnnxSession(path)
        self.requirements = InputRequirements.from_settings(card.multiple, card.settings)

    @property
    def unwrapped(self) -> Network:
        """Raises SrcliError, because a graph has no torch module."""
        raise SrcliError(f"{self._path} holds no torch module; give the weights that it was exported from")

    def forward(self, x: Tensor) -> Tensor:
        """Return the upscaled images `x`, which may have any size."""
        return torch.cat(
            [run_with_requirements(self._upscale_image, image, self.scale, self.requirements) for image in x.split(1)]
        )

    def move_to_gpu(self, gpu_index: int) -> bool:
        """Reload the graph for CUDA device `gpu_index`, and return whether the runtime uses that device."""
        self._session = OnnxSession(self._path, gpu_index)
        return self._session.is_on_gpu

    def _upscale_image(self, image: Tensor) -> Tensor:
        if not (tile_size := self._session.fixed_size):
            return self._session(image)
        return self._upscale_tiled(pad_to_size(image, *tile_size), tile_size)

    def _upscale_tiled(self, image: Tensor, tile_size: tuple[int, int], dim: int = 2) -> Tensor:
        """Split `image` into overlapping tiles along `dim` and then the next axis, and discard each tile's halo."""
        if dim == image.ndim:
            return self._session(image)
        size, tile_length = image.shape[dim], tile_size[dim - 2]
        halo, parts, position = min(self._halo, tile_length // 4), [], 0
        while position < size:
            start = max(0, min(position - halo, size - tile_length))
            end = size if start + tile_length == size else start + tile_length - halo
            output = self._upscale_tiled(image.narrow(dim, start, tile_length), tile_size, dim + 1)
            parts.append(output.narrow(dim, (position - start) * self.scale, (end - position) * self.scale))
            position = end
        return torch.cat(parts, dim)


def probe_card(path: Path) -> ModelCard:
    """Return the stored card of the graph at `path`, or else a measured one; raise SrcliError if it is unsupported."""
    session = OnnxSession(path)
    band_count, fixed_size = session.band_count, session.fixed_size
    if HEADER_KEY in session.header:
        card = CARD_FORMAT.load(session.header[HEADER_KEY])
        size = fixed_size or (probing.round_up(probing.PROBE_SIZE, card.multiple),) * 2
        if (card.bands, card.scale) == (band_count, probing.measure_scale(session, band_count, *size)):
            return card
        raise SrcliError("its graph does not fit its model card; export it again")
    if fixed_size:
        scale, multiple, min_size = probing.measure_scale(session, band_count, *fixed_size), 1, 1
    else:
        scale, multiple, min_size = probing.measure_size_requirements(session, band_count)
    size = fixed_size or (probing.round_up(probing.PROBE_SIZE, multiple),) * 2
    value_ranges = probing.measure_value_ranges(session, band_count, scale, *size)
    settings = InputRequirements(multiple, min_size, *value_ranges).to_settings()
    card = ModelCard(path.stem, "onnx", scale, FIXED_SIZE_HALO, settings, bands=band_count, multiple=multiple)
    return card if fixed_size else replace(card, halo=probing.probe_halo(OnnxNetwork(path, card), band_count))
