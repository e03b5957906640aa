"""Fine-tuning: initializes a network from pretrained weights."""

import torch

from srcli.errors import Message, Parameter, UsageError
from srcli.models.architectures.base import Network
from srcli.models.loading import build_network, load_network
from srcli.models.registry import Model, find_model, is_weights_path
from srcli.progress import Reporter


def find_pretrained_model(name: str, scale: int | None) -> Model:
    """Return the model that a run starts from.

    Args:
        name: A shipped model's name, or the path of a weights file of any scale.
        scale: The scale of a shipped model, or None for the default.

    Raises:
        UsageError: The model has no weights, or is in a format that cannot be trained.
    """
    model = find_model(name, None if is_weights_path(name) else scale)
    if not model.path:
        raise UsageError(f"{name} has no weights to start from")
    if not model.is_trainable:
        raise UsageError(f"{name} can be run but not trained; to train it, name its class: package.module:Class@FILE")
    return model


def check_weights_compatible(pretrained_model: Model, architecture: str, settings: dict[str, int | bool]) -> None:
    """Check that all weights of `pretrained_model` fit `architecture` with `settings`.

    Raises:
        UsageError: The architecture differs, or the settings would discard weights.
    """
    card = pretrained_model.card
    remedy = Message(
        "leave ",
        Parameter("model"),
        " and ",
        Parameter("set"),
        " out to keep its network, or ",
        Parameter("from_"),
        " to start afresh",
    )
    if card.architecture != architecture:
        raise UsageError(f"the weights of {pretrained_model.label} do not fit {architecture}; ", remedy)
    if card.settings == settings:
        return
    with torch.device("meta"):
        pretrained, requested = (
            build_network(architecture, card.scale, variant).state_dict() for variant in (card.settings, settings)
        )
    if discarded_count := sum(
        tensor.numel()
        for name, tensor in pretrained.items()
        if name not in requested or requested[name].shape != tensor.shape
    ):
        changed = ", ".join(f"{name}={value}" for name, value in settings.items() if card.settings.get(name) != value)
        raise UsageError(
            f"{discarded_count:,} weights of {pretrained_model.label} do not fit a network with {changed}; ", remedy
        )


def load_pretrained(network: Network, pretrained_model: Model, reporter: Reporter) -> None:
    """Copy the weights of `pretrained_model` into `network`, and log to `reporter` how many stay random."""
    initial_values = [parameter.clone() for parameter in network.parameters()]
    network.load_pretrained(pretrained := load_network(pretrained_model))
    pretrained_state = pretrained.state_dict()
    pairs = zip(network.named_parameters(), initial_values, strict=True)
    if new_count := sum(
        initial.numel()
        for (name, current), initial in pairs
        if current.equal(initial) and not (name in pretrained_state and current.equal(pretrained_state[name]))
    ):
        reporter.log_message(
            f"{new_count:,} of {sum(map(torch.numel, initial_values)):,} weights are new; "
            f"the rest are {pretrained_model.label}'s"
        )
