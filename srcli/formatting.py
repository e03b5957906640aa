"""Human-readable quantities, durations and names."""

import re

CONTROL_CHARACTERS = re.compile(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]")


def escape_control_characters(text: str) -> str:
    """Return `text` with the characters escaped that a terminal would interpret or that XML forbids."""
    return CONTROL_CHARACTERS.sub(lambda match: ascii(match[0])[1:-1], text)


def format_quantity(amount: float, unit: str) -> str:
    """Return `amount` of `unit` with three significant digits and an SI prefix, such as `1.25 GB`."""
    prefixes = ["", "k", "M", "G", "T", "P"]
    while amount >= 999.5 and len(prefixes) > 1:
        amount, prefixes = amount / 1000, prefixes[1:]
    return f"{amount:.3g} {prefixes[0]}{unit}"


def format_duration(seconds: float) -> str:
    """Return `seconds` in the largest unit of which there are at least two, such as `2.5 min`."""
    for unit, length in (("days", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:.1f} {unit}"
    return f"{seconds:.1f} s"
