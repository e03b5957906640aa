"""Compiles kernels written with `tracing` to machine code for this CPU, and caches that code on disk.

Compiled code releases the GIL and checks no bounds: its callers must. Numba has no explicit vectors, and does not
support the latest NumPy, so this uses its compiler library, llvmlite, directly.
"""

import ctypes
import inspect
import threading
import zlib
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Any

import llvmlite
import numpy as np
from llvmlite import binding, ir
from numpy.typing import NDArray
from platformdirs import user_cache_path

from srcli.runtime import tracing
from srcli.runtime.tracing import BUILDER, FLOAT, INT, POINTER, Buffer, Pointer, Value
from srcli.storage import compute_digest, write_atomically

type Argument = NDArray[Any] | int | float
type Signature = tuple[tuple[str, int, int], ...]
"""For each argument, the name of its type, its number of axes, and the length of its last axis."""

_C_TYPES = {POINTER: ctypes.c_void_p, INT: ctypes.c_int64, FLOAT: ctypes.c_float}
_COMPILE_LOCK = threading.Lock()


@cache
def get_lane_count() -> int:
    """Return the number of 32-bit lanes in this CPU's vectors. Narrower ones count as 8, and are used in pairs."""
    return 16 if binding.get_host_cpu_features().get("avx512f") else 8


class Kernel:
    """A decorator that compiles `function` at the first call with each signature.

    Positional arguments are integers, floats, or NumPy arrays whose last axis is contiguous. The length of that axis
    is a compile-time constant, as keyword arguments are. The function's helpers must be in its own module, whose
    source is part of the cache key.
    """

    def __init__(self, function: Callable[..., None]) -> None:
        # The sources are read at import, since an upgrade could replace them before the first call.
        sources = [Path(inspect.getfile(item)).read_bytes() for item in (function, tracing, Kernel)]
        self._function, self._source_digest = function, compute_digest(function.__name__, sources)
        self._compiled: dict[Hashable, Callable[..., None]] = {}

    def __call__(self, *arguments: Argument, **constants: Hashable) -> None:
        """Run the kernel on `arguments`, specialized for `constants`."""
        signature = tuple(
            (item.dtype.char, item.ndim, item.shape[-1])
            if isinstance(item, np.ndarray)
            else (type(item).__name__, 0, 0)
            for item in arguments
        )
        with _COMPILE_LOCK:
            if (key := (signature, get_lane_count(), *constants.items())) not in self._compiled:
                self._compiled[key] = _load_function(self._get_object_code(key, signature, constants), signature)
        self._compiled[key](*(field for argument in arguments for field in _flatten_argument(argument)))

    def _get_object_code(self, key: Hashable, signature: Signature, constants: dict[str, Hashable]) -> bytes:
        digest = compute_digest(self._source_digest, key, _describe_target(), llvmlite.__version__)
        # The cache is optional: there may be no home directory, or a read-only one. zlib's checksum reveals damage.
        errors, name = (OSError, RuntimeError, zlib.error), f"kernels/{digest}"
        with suppress(*errors):
            return zlib.decompress((user_cache_path("srcli") / name).read_bytes())
        code = _compile_module(_trace_function(self._function, signature, constants))
        with suppress(*errors), write_atomically(user_cache_path("srcli") / name) as temporary_path:
            temporary_path.write_bytes(zlib.compress(code))
        return code


def _flatten_argument(argument: Argument) -> list[float]:
    if not isinstance(argument, np.ndarray):
        return [argument]
    if argument.shape[-1] > 1 and argument.strides[-1] != argument.itemsize:
        raise ValueError(f"a kernel's array needs a contiguous last axis, but has strides {argument.strides}")
    return [argument.ctypes.data, *argument.shape, *(stride // argument.itemsize for stride in argument.strides[:-1])]


def _get_field_types(signature: Signature) -> list[ir.Type]:
    """Return the types of the fields that `_flatten_argument` gives for arguments with `signature`."""
    types: list[ir.Type] = []
    for name, ndim, _ in signature:
        types += [POINTER, *[INT] * (2 * ndim - 1)] if ndim else [{"int": INT, "float": FLOAT}[name]]
    return types


def _build_argument(name: str, ndim: int, length: int, fields: Sequence[ir.Value]) -> Buffer | Value:
    if not ndim:
        return Value(fields[0])
    dtype, sizes = np.dtype(name), [Value(field) for field in fields[1:]]
    element_type = FLOAT if dtype == np.float32 else ir.IntType(8 * dtype.itemsize)
    return Buffer(Pointer(fields[0], element_type), [*sizes[: ndim - 1], length], [*sizes[ndim:], 1])


def _trace_function(function: Callable[..., None], signature: Signature, constants: dict[str, Hashable]) -> str:
    definition = ir.Function(ir.Module(), ir.FunctionType(ir.VoidType(), _get_field_types(signature)), "kernel")
    builder, fields = ir.IRBuilder(definition.append_basic_block()), iter(definition.args)
    arguments = [_build_argument(*kind, list(islice(fields, 2 * kind[1] or 1))) for kind in signature]
    token = BUILDER.set(builder)
    try:
        function(*arguments, **constants)
        builder.ret_void()
    finally:
        BUILDER.reset(token)
    return str(definition.module)


def _describe_target() -> tuple[str, str, str]:
    return binding.get_process_triple(), binding.get_host_cpu_name(), binding.get_host_cpu_features().flatten()


def _create_target_machine() -> binding.TargetMachine:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    triple, cpu_name, features = _describe_target()
    return binding.Target.from_triple(triple).create_target_machine(cpu_name, features, jit=True)


def _compile_module(text: str) -> bytes:
    module, machine = binding.parse_assembly(text), _create_target_machine()
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    options = binding.create_pipeline_tuning_options(speed_level=1)
    options.loop_unrolling = False
    passes = binding.create_pass_builder(machine, options)
    passes.getModulePassManager().run(module, passes)
    return machine.emit_object(module)


def _load_function(code: bytes, signature: Signature) -> Callable[..., None]:
    engine = binding.create_mcjit_compiler(binding.parse_assembly(""), _create_target_machine())
    engine.add_object_file(binding.ObjectFileRef.from_data(code))
    engine.finalize_object()
    prototype = ctypes.CFUNCTYPE(None, *(_C_TYPES[field] for field in _get_field_types(signature)))
    function: Any = prototype(engine.get_function_address("kernel"))
    # The engine owns the machine code.
    function.engine = engine
    return function
