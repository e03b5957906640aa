"""Exports a model as one ONNX file."""

import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch.export import Dim
from torch.overrides import TorchFunctionMode

from srcli.concurrency import refcounted_context
from srcli.errors import SrcliError, UsageError
from srcli.models.architectures.base import Network
from srcli.models.card import ModelCard
from srcli.models.external.onnx import OnnxNetwork, import_runtime
from srcli.models.loading import load_network
from srcli.models.probing import generate_test_image, round_up, summarize_error
from srcli.models.registry import Model
from srcli.storage import write_atomically

OPSET = 18
TRACE_SIZE = (70, 90)
VERIFICATION_SIZES = ((37, 51), (3, 1))
TOLERANCE = 0.1 / 255


def export_onnx(model: Model, path: Path) -> float:
    """Write `model` to `path`, if the graph matches the network within TOLERANCE at VERIFICATION_SIZES.

    Returns:
        The largest absolute difference from the network, for values in [0, 1].

    Raises:
        UsageError: The model is guided or multi-date.
        SrcliError: A required package is missing, tracing fails, or the graph does not match.
    """
    if model.takes_guides or model.takes_dates:
        raise UsageError(f"{model.label} is calibrated for each scene; only single-image models can be exported")
    if missing := [package for package in ("onnxscript", "onnxruntime") if not find_spec(package)]:
        raise SrcliError(f"exporting needs: pip install {' '.join(missing)}")
    # The exporter would otherwise import ONNX Runtime with telemetry enabled.
    import_runtime()
    network = load_network(model)
    requirements = network.requirements
    card = replace(
        model.card, multiple=requirements.multiple, settings=model.card.settings | requirements.to_settings()
    )
    with write_atomically(path) as temporary_path:
        # Tracing can leave fake tensors on a module, so it gets a separate instance.
        _trace_network(load_network(model), card).save(temporary_path, external_data=False)
        exported, difference = OnnxNetwork(temporary_path, card), torch.zeros(())
        for size in VERIFICATION_SIZES:
            images = generate_test_image(card.bands, *size)
            try:
                difference = difference.maximum((exported(images) - network(images)).abs().max())
            except Exception as error:
                raise SrcliError(f"as ONNX, {model.label} fails at size {size}: {summarize_error(error)}") from error
        if not difference <= TOLERANCE:
            raise SrcliError(f"as ONNX, {model.label} would be off by {255 * difference:.1f} levels at other sizes")
    return float(difference)


def _trace_network(network: Network, card: ModelCard) -> Any:
    images = generate_test_image(card.bands, *(round_up(size, card.multiple) for size in TRACE_SIZE))
    module = network.traceable.eval()
    module(images)
    try:
        with _silence_exporter(), FrozenWeightsMode():
            program = torch.onnx.export(
                module,
                (images.repeat(2, 1, 1, 1),),
                input_names=["coarse"],
                output_names=["fine"],
                dynamic_shapes=({0: Dim.AUTO, 2: Dim.DYNAMIC, 3: Dim.DYNAMIC},),
                opset_version=OPSET,
                custom_translation_table={torch.ops.aten.remainder.Scalar: _translate_remainder},
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        raise SrcliError(f"torch cannot export {card.name}: {summarize_error(error.__cause__ or error)}") from error
    assert program
    # Node metadata contains stack traces, which would leak local paths.
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()
    program.model.metadata_props.update(card.to_header())
    return program


class FrozenWeightsMode(TorchFunctionMode):
    """Ignores assignments to `weight.data`. Some networks reparameterize in every call, which crashes the tracer."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        data: Any = torch.Tensor.data
        if func == data.__get__:
            return args[0].detach()
        if func == data.__set__ and isinstance(args[0], torch.nn.Parameter):
            return None
        return func(*args, **kwargs or {})


def _translate_remainder(values: Any, divisor: Any) -> Any:
    """Torch's own translation fails if `divisor` is a dynamic size, as in symmetric padding."""
    from onnxscript import opset18

    divisor = opset18.CastLike(divisor, values)
    if values.dtype.is_integer():
        return opset18.Mod(values, divisor)
    return opset18.Sub(values, opset18.Mul(opset18.Floor(opset18.Div(values, divisor)), divisor))


@refcounted_context
def _silence_exporter() -> Iterator[None]:
    with (
        _silence_logger("torch.onnx"),
        _silence_logger("onnxscript"),
        _silence_logger("onnx_ir"),
        warnings.catch_warnings(action="ignore"),
    ):
        yield


@contextmanager
def _silence_logger(name: str) -> Iterator[None]:
    logger = logging.getLogger(name)
    previous_level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(previous_level)
