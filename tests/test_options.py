"""Options are declared once, and the validation, the docstring and the command follow from the declaration."""

import inspect
import logging
import os
import re
import shlex
from pathlib import Path
from typing import Annotated

import numpy as np
import pytest
import typer
from helpers import write_image

import srcli as library
from srcli.api.options import Option
from srcli.api.signatures import public_function
from srcli.cli.commands import build_command
from srcli.errors import Parameter, UsageError

FUNCTIONS = [value for name in library.__all__ if inspect.isfunction(value := getattr(library, name))]


def test_one_declaration_gives_the_keyword_the_flag_and_the_documentation(capsys):
    @public_function
    def run_example(*, tile_size: Annotated[int, Option("The tile's side.", "-t", minimum=8)] = 64):
        """Run an example.

        Returns:
            The tile size.
        """
        return tile_size

    app, results = typer.Typer(rich_markup_mode=None), []
    app.command()(build_command(run_example, lambda arguments, console: results.append(run_example(**arguments))))
    for arguments in ([], ["--tile-size", "9"], ["-t", "10"], ["--help"]):
        app(arguments, standalone_mode=False)
    assert results == [64, 9, 10]
    assert "The tile's side." in capsys.readouterr().out
    assert "tile_size: The tile's side. Takes an integer of 8 or more." in run_example.__doc__
    assert str(inspect.signature(run_example)) == "(*, tile_size: int = 64)"
    with pytest.raises(UsageError, match="of 8 or more, not 7"):
        run_example(tile_size=7)


@pytest.mark.parametrize("function", FUNCTIONS, ids=lambda function: function.__name__)
def test_exported_functions_document_their_parameters_result_and_exceptions(function):
    names = list(inspect.signature(function).parameters)
    assert re.findall(r"^    (\w+): ", function.__doc__.partition("Returns:")[0], re.MULTILINE) == names
    assert "Returns:" in function.__doc__
    assert "Raises:" in function.__doc__ or not names


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("model", 3),
        ("model", None),
        ("output", b"out.tif"),
        ("scale", "2"),
        ("scale", True),
        ("scale", float("nan")),
        ("bands", [1.5]),
        ("bounds", 4),
        ("bounds", "0 0 1 1"),
        ("cutline", 3),
        ("dtype", 3),
        ("guide", [None]),
        ("nodata", "0"),
        ("labels", "no"),
        ("overwrite", "false"),
        ("format", 3),
        ("co", ["COMPRESS"]),
        ("device", 0),
        ("progress", True),
    ],
)
def test_an_argument_of_the_wrong_type_is_a_usage_error_that_names_it(name, value):
    with pytest.raises(UsageError) as caught:
        library.upscale(write_image("a.png"), **{name: value})
    assert caught.value.parameters == [Parameter(name)]
    assert not Path("a_x2.png").exists()


def test_an_array_as_input_points_to_upscale_array():
    with pytest.raises(UsageError, match="upscale_array"):
        library.upscale(np.ones((3, 8, 8)))


def test_numpy_values_generators_and_undecodable_names_are_accepted():
    path = write_image(os.fsdecode(b"caf\xe9.png"))
    options = {"scale": np.int64(3), "bands": np.array([3, 2, 1]), "nodata": np.float32(0), "overwrite": np.True_}
    (record,) = library.upscale((item for item in [path]), model="bicubic", **options)
    assert (record["scale"], record["bands"], record["output"]) == (3, 3, os.fsdecode(b"caf\xe9_x3.png"))


@pytest.mark.parametrize(
    ("parameter", "expected"),
    [
        (Parameter("labels", False), "--no-labels"),
        (Parameter("no_align", True), "--no-align"),
        (Parameter("from_", "drdan"), "--from drdan"),
        (Parameter("nodata", 0), "--nodata 0"),
        (Parameter("data", ["a", "b c"]), "--data a --data 'b c'"),
        (Parameter("set", {"blocks": 2}), "--set blocks=2"),
    ],
)
def test_a_parameter_is_spelled_as_flags_that_parse(parameter, expected):
    assert parameter.to_flags() == shlex.split(expected)


def test_diagnostics_appear_only_with_verbose(srcli):
    write_image("a.png")
    command = "upscale a.png -m drdan-lite --precision fp32 --overwrite"
    assert "fp32" in srcli(f"{command} --verbose").err
    assert "fp32" not in srcli(command).err
    assert logging.getLogger("srcli").level == logging.NOTSET


def test_a_message_names_a_positional_argument_by_its_placeholder(srcli):
    assert srcli("upscale", "", status=2).err == "srcli: INPUT takes a path or a STAC item, not ''\n"
