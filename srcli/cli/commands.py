"""Builds a Typer command from the options that a public function declares."""

import inspect
import re
from collections.abc import Callable
from typing import Annotated, Any, Literal, get_origin

import typer

from srcli.api.options import Option
from srcli.api.signatures import OptionSpec, get_option_specs
from srcli.cli.console import Console
from srcli.errors import Message, Parameter, SrcliError

Arguments = dict[str, Any]
"""The keyword arguments for a public function, as parsed from the command line."""

JSON_OPTION = OptionSpec("json", bool, False, Option("Print the result as JSON."))
LOGGING_OPTIONS = (
    OptionSpec("quiet", bool, False, Option("Show only results and errors.", "-q")),
    OptionSpec("verbose", bool, False, Option("Also show diagnostics, such as the backend and precision.", "-v")),
)


def get_command_options(function: Callable[..., Any]) -> list[OptionSpec]:
    """Return the arguments and options of the command for `function`, including those of the console."""
    specs = get_option_specs(function)
    shared = [spec for spec in specs.values() if not spec.option.is_python_only]
    return [*shared, JSON_OPTION, *(LOGGING_OPTIONS if "progress" in specs else ())]


def build_command(function: Callable[..., Any], handler: Callable[[Arguments, Console], None]) -> Callable[..., None]:
    """Return a Typer command that has the options of `function`, and passes their values to `handler`."""

    def run_command(**values: Any) -> None:
        as_json, quiet, verbose = (values.pop(name, False) for name in ("json", "quiet", "verbose"))
        with Console(as_json=as_json, quiet=quiet, verbose=verbose) as console:
            try:
                handler({name: value for name, value in values.items() if value is not None}, console)
            except SrcliError as error:
                error.message = Message(*(_replace_argument(part, specs) for part in error.message.parts))
                raise

    specs = get_command_options(function)
    vars(run_command)["__signature__"] = inspect.Signature([_build_parameter(spec, specs) for spec in specs])
    return run_command


def get_flags(spec: OptionSpec) -> list[str]:
    """Return the flags of `spec` as Typer declares them, or none for a positional argument."""
    (flag,) = Parameter(spec.name).to_flags()
    if spec.item_types == [bool] and spec.default is not False:
        flag += "/" + Parameter(spec.name, False).format_flags()
    return [] if spec.option.is_argument else list(filter(None, (spec.option.short_flag, flag)))


def describe_option(spec: OptionSpec, specs: list[OptionSpec]) -> str:
    """Return the help text of `spec`, in which the names of the command's other `specs` are spelled as flags."""
    names = {other.name for other in specs}
    description = re.sub(
        r"`(\w+)`",
        lambda match: Parameter(match[1]).format_flags() if match[1] in names else match[0],
        spec.description,
    )
    is_repeatable = get_origin(_get_cli_type(spec)) is list and not spec.option.is_argument
    return f"{description} Repeatable." if is_repeatable else description


def _replace_argument(part: str | Parameter, specs: list[OptionSpec]) -> str | Parameter:
    """Return the metavar if `part` of a message names a positional argument in `specs`, which has no flag."""
    metavars = (spec.option.metavar for spec in specs if spec.option.is_argument and part == Parameter(spec.name))
    return next(metavars, None) or part


def _build_parameter(spec: OptionSpec, specs: list[OptionSpec]) -> inspect.Parameter:
    declare: Callable[..., Any] = typer.Argument if spec.option.is_argument else typer.Option
    declaration = declare(*get_flags(spec), metavar=spec.option.metavar, help=describe_option(spec, specs))
    annotation = Annotated[_get_cli_type(spec), declaration]  # type: ignore[valid-type]
    default = None if spec.default == () else spec.default
    return inspect.Parameter(spec.name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation)


def _get_cli_type(spec: OptionSpec) -> Any:
    if spec.option.cli_type:
        return spec.option.cli_type
    item_type, *other_types = spec.item_types
    if other_types or not (item_type in (bool, int, float) or get_origin(item_type) is Literal):
        item_type = str
    return list[item_type] if spec.is_repeatable else item_type  # type: ignore[valid-type]
