"""A network in the user's own code, named as `package.module:Class`."""

import inspect
import pkgutil
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from torch import nn

from srcli.concurrency import refcounted_context
from srcli.errors import Parameter, SrcliError, UsageError, prefix_errors
from srcli.models import probing
from srcli.models.card import MAX_SCALE, REQUIREMENT_SETTINGS, InputRequirements, ModelCard, Settings, TrustedModuleName
from srcli.models.external.base import ExternalNetwork
from srcli.models.external.state_dict import read_state_dict

SCALE_PARAMETERS = ("scale", "upscale", "scale_factor", "upscale_factor")
BAND_COUNT = 3


def import_class(name: str) -> Callable[..., nn.Module]:
    """Return the class or factory `name`; raise UsageError unless it is a TrustedModuleName and can be imported."""
    if not isinstance(name, TrustedModuleName):
        raise UsageError(
            f"its network is the Python class {name}, and srcli imports no code that only a file names; "
            "if you trust that code, name it yourself with ",
            Parameter("model", name),
        )
    try:
        with _add_working_directory_to_path():
            factory = pkgutil.resolve_name(name)
    except (ImportError, AttributeError) as error:
        cause = probing.summarize_error(error)
        raise UsageError(f"cannot import {name}: {cause}; install it, or run from its directory") from error
    if not callable(factory):
        raise UsageError(f"{name} is not a class or function that returns a torch.nn.Module")
    return factory


@refcounted_context
def _add_working_directory_to_path() -> Iterator[None]:
    """The directory is appended, so that its files cannot shadow installed packages."""
    sys.path.append(directory := str(Path.cwd()))
    try:
        yield
    finally:
        del sys.path[-1 - sys.path[::-1].index(directory)]


def complete_settings(name: str, settings: Settings) -> Settings:
    """Return `settings` with the integer and boolean defaults of the class `name` added."""
    parameters = inspect.signature(import_class(name)).parameters
    defaults = {key: parameter.default for key, parameter in parameters.items() if key not in SCALE_PARAMETERS}
    return {key: value for key, value in defaults.items() if isinstance(value, int)} | settings


def build_network(name: str, scale: int, settings: Settings) -> ExternalNetwork:
    """Return a randomly initialized instance of a user's class, in training mode.

    Args:
        name: The class, as a TrustedModuleName.
        scale: The upscaling factor, passed as the first of SCALE_PARAMETERS that the class accepts.
        settings: Its other arguments.

    Raises:
        UsageError: The class does not upscale by `scale`.
        SrcliError: It cannot be instantiated.
    """
    module = _instantiate_module(name, scale, settings)
    with prefix_errors(name), torch.no_grad():
        actual_scale, multiple, min_size = probing.measure_size_requirements(module.eval(), BAND_COUNT)
        if actual_scale != scale:
            remedy = "use ", Parameter("scale", actual_scale), ", or give the class a scale parameter"
            raise UsageError(f"it upscales by {actual_scale}, not {scale}; ", *remedy)
    requirements = InputRequirements.from_settings(multiple, settings | {"shortest_side": min_size})
    return ExternalNetwork(module, scale, requirements).train()


def probe_card(path: Path, name: TrustedModuleName) -> ModelCard:
    """Return a measured card for the class `name` with the weights at `path`; raise SrcliError if they do not fit."""
    module = _load_module(name, path)
    scale, multiple, min_size = probing.measure_size_requirements(module, BAND_COUNT)
    size = probing.round_up(probing.PROBE_SIZE, multiple)
    value_ranges = probing.measure_value_ranges(module, BAND_COUNT, scale, size, size)
    requirements = InputRequirements(multiple, min_size, *value_ranges)
    halo = probing.probe_halo(ExternalNetwork(module, scale, requirements), BAND_COUNT)
    parameter_count = sum(parameter.numel() for parameter in module.parameters())
    return ModelCard(path.stem, name, scale, halo, requirements.to_settings(), parameter_count, multiple=multiple)


def open_network(path: Path, card: ModelCard) -> ExternalNetwork:
    """Return the class that `card` names, with the weights at `path`; raise SrcliError if they do not fit."""
    requirements = InputRequirements.from_settings(card.multiple, card.settings)
    return ExternalNetwork(_load_module(card.architecture, path), card.scale, requirements)


def _instantiate_module(name: str, scale: int, settings: Settings) -> nn.Module:
    factory = import_class(name)
    signature = inspect.signature(factory)
    scale_parameters = [parameter for parameter in SCALE_PARAMETERS if parameter in signature.parameters]
    arguments = dict.fromkeys(scale_parameters[:1], scale)
    arguments |= {key: value for key, value in settings.items() if key not in REQUIREMENT_SETTINGS}
    try:
        signature.bind(**arguments)
    except TypeError as error:
        raise UsageError(f"{name} cannot be called with {arguments}: {error}") from error
    module = factory(**arguments)
    if not isinstance(module, nn.Module):
        raise UsageError(f"{name} returns a {type(module).__name__}, not a torch.nn.Module")
    return module


def _load_module(name: str, path: Path) -> nn.Module:
    """Instantiate the class `name` at the first scale that fits the weights at `path`."""
    state_dict, first_error = read_state_dict(path), ""
    for scale in (4, 2, 3, 1, *range(5, MAX_SCALE + 1)):
        # A class may reject a scale with any exception.
        try:
            module = _instantiate_module(name, scale, {})
            module.load_state_dict(state_dict)
        except SrcliError:
            raise
        except Exception as error:
            first_error = first_error or " ".join(str(error).split())[:300]
        else:
            return module.eval()
    raise SrcliError(f"its tensors do not fit {name} at any scale: {first_error}")
