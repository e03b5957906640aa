"""Derives validation and documentation from the annotated signature of a public function."""

import inspect
import os
import re
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, cached_property, reduce, wraps
from operator import or_
from types import NoneType, UnionType
from typing import TYPE_CHECKING, Annotated, Any, Literal, TypeVar, Union, get_args, get_origin

from srcli.api.arguments import StacItem
from srcli.api.options import Option
from srcli.concurrency import refcounted_context
from srcli.errors import Parameter, SrcliError, UsageError, format_os_error

if TYPE_CHECKING:
    from pydantic import TypeAdapter

TYPE_DESCRIPTIONS: dict[object, str] = {
    bool: "True or False",
    int: "an integer",
    float: "a number",
    str: "a string",
    os.PathLike: "a path",
    StacItem: "a STAC item",
    Mapping: "a mapping",
    Callable: "a function",
}


@dataclass(frozen=True)
class OptionSpec:
    """One parameter of a public function: its name, type, default and `Option`."""

    name: str
    annotation: Any
    default: Any
    option: Option

    @cached_property
    def is_repeatable(self) -> bool:
        """Whether the parameter takes several values."""
        return any(get_origin(member) is Iterable for member in _split_union(self.annotation))

    @cached_property
    def item_types(self) -> list[Any]:
        """The types of a single value, without None, and without the arguments of generics other than `Literal`."""
        members = _split_union(self.annotation)
        items = [item for m in members for item in (_split_union(*get_args(m)) if get_origin(m) is Iterable else [m])]
        origins = (item if get_origin(item) is Literal else get_origin(item) or item for item in items)
        return [origin for origin in dict.fromkeys(origins) if origin is not NoneType]

    @property
    def range_text(self) -> str:
        """The valid range, such as `from 1 to 16`, or an empty string if there is no minimum."""
        minimum, maximum = self.option.minimum, self.option.maximum
        if minimum is None:
            return ""
        return f"of {minimum:g} or more" if maximum is None else f"from {minimum:g} to {maximum:g}"

    @property
    def description(self) -> str:
        """The help text, followed by the valid range if there is one."""
        return f"{self.option.help} Takes {self._describe_values()}." if self.range_text else self.option.help

    def validate(self, value: Any) -> Any:
        """Return `value` in built-in types, with several values as a list, or raise `UsageError` if it is invalid."""
        is_unconstrained = any(item is Any or isinstance(item, TypeVar) for item in self.item_types)
        if is_unconstrained or (value is None and NoneType in _split_union(self.annotation)):
            return value
        if self.is_repeatable and getattr(value, "ndim", 0) > 1:
            problem = f" takes {self._describe_values()}, not an array; pass arrays to srcli.upscale_array"
            raise UsageError(Parameter(self.name), problem)
        if self.is_repeatable and isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping):
            return list(map(self._validate_item, value))
        return self._validate_item(value)

    def _validate_item(self, value: Any) -> Any:
        is_path = os.PathLike in self.item_types
        if is_path and isinstance(value, os.PathLike):
            value = os.fspath(value)
        elif getattr(value, "shape", None) == ():
            value = value.item()
        try:
            validated = self._adapter.validate_python(value, strict=True)
        except ValueError:
            pass
        else:
            # An empty path would mean the whole current directory.
            if not (is_path and isinstance(value, str) and not value):
                return validated
        raise UsageError(Parameter(self.name), f" takes {self._describe_values()}, not {value!r:.200}")

    @cached_property
    def _adapter(self) -> "TypeAdapter[Any]":
        from pydantic import ConfigDict, Field, TypeAdapter

        item_type = reduce(or_, (item for item in self.item_types if item is not os.PathLike))
        if item_type in (int, float):
            option = self.option
            allows_nonfinite = option.allows_nonfinite if item_type is float else None
            item_type = Annotated[
                item_type, Field(ge=option.minimum, le=option.maximum, allow_inf_nan=allows_nonfinite)
            ]
        return TypeAdapter(item_type, config=ConfigDict(arbitrary_types_allowed=True))

    def _describe_values(self) -> str:
        descriptions = [
            f"one of {', '.join(get_args(item))}"
            if get_origin(item) is Literal
            else TYPE_DESCRIPTIONS.get(item) or f"a {item.__name__}"
            for item in self.item_types
            if not (item is str and os.PathLike in self.item_types)
        ]
        return f"{' or '.join(descriptions)} {self.range_text}".rstrip()


@cache
def get_option_specs(function: Callable[..., Any]) -> dict[str, OptionSpec]:
    """Return the options that `function` declares, by name and in order."""
    specs = {}
    for name, parameter in inspect.signature(inspect.unwrap(function)).parameters.items():
        annotation, option = get_args(parameter.annotation)
        specs[name] = OptionSpec(name, annotation, parameter.default, option)
    return specs


def public_function[**Parameters, Result](function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Wrap `function`, whose parameters are all annotated with `Option`, for export.

    The returned function validates its arguments, runs inside `isolate_call`, applies its `threads` option, and has an
    `Args:` section in its docstring.
    """
    signature, specs = inspect.signature(function), get_option_specs(function)

    @wraps(function)
    def call_validated(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        try:
            bound = signature.bind(*args, **kwargs)
        except TypeError as error:
            raise TypeError(f"{function.__name__}() {error}") from None
        with isolate_call():
            bound.arguments.update({name: specs[name].validate(value) for name, value in bound.arguments.items()})
            if (thread_count := bound.arguments.get("threads")) is None:
                return function(*bound.args, **bound.kwargs)
            from srcli.runtime.threads import limit_threads

            with limit_threads(thread_count):
                return function(*bound.args, **bound.kwargs)

    # `help` and Sphinx would otherwise print each `Option` inside the signature.
    parameters = [item.replace(annotation=specs[item.name].annotation) for item in signature.parameters.values()]
    vars(call_validated)["__signature__"] = signature.replace(parameters=parameters)
    call_validated.__annotations__ = function.__annotations__ | {item.name: item.annotation for item in parameters}
    # One line for each entry: wrapping them would add 10 ms to the start of every command.
    entries = "\n".join(f"    {name}: {spec.description}" for name, spec in specs.items())
    docstring = inspect.getdoc(function) or ""
    call_validated.__doc__ = re.sub("^(?=Returns:)", lambda _: f"Args:\n{entries}\n\n", docstring, flags=re.MULTILINE)
    return call_validated


@contextmanager
def isolate_call() -> Iterator[None]:
    """Configure the raster libraries and restore the process's settings on exit. `OSError` becomes `SrcliError`."""
    with _configure_libraries():
        try:
            yield
        except BrokenPipeError:
            raise
        except OSError as error:
            raise SrcliError(format_os_error(error)) from error


@refcounted_context
def _configure_libraries() -> Iterator[None]:
    # Outermost, because libraries add warning filters when they are imported.
    with warnings.catch_warnings():
        from srcli.raster.env import configure_raster_libraries

        with configure_raster_libraries():
            yield


def _split_union(annotation: Any) -> tuple[Any, ...]:
    return get_args(annotation) if get_origin(annotation) in (Union, UnionType) else (annotation,)
