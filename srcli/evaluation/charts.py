"""Renders the Jinja templates of this package, and line and scatter charts as SVG."""

import math
from dataclasses import dataclass

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from srcli.formatting import escape_control_characters


def _escape_value(value: object) -> object:
    """Escape the control characters of a string `value`, which `autoescape` leaves and XML forbids."""
    return escape_control_characters(value) if isinstance(value, str) and not isinstance(value, Markup) else value


_ENVIRONMENT = Environment(
    loader=PackageLoader(__package__, "."),
    autoescape=True,
    finalize=_escape_value,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)


def render_template(template: str, **values: object) -> str:
    """Return the file `template` rendered with `values`, which are escaped so that file names stay text."""
    return _ENVIRONMENT.get_template(template).render(values)


@dataclass(frozen=True)
class Series:
    """Labeled (x, y) points, joined by a line."""

    label: str
    points: list[tuple[float, float]]


@dataclass(frozen=True)
class Axis:
    """A linear axis from its first tick to its last."""

    ticks: list[float]

    @classmethod
    def from_values(cls, values: list[float]) -> "Axis":
        """Return an axis with about five round-numbered ticks that covers `values`."""
        low, high = min(values), max(values)
        rough_step = (high - low or abs(high) or 1) / 5
        power = 10 ** math.floor(math.log10(rough_step))
        step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough_step)
        first = math.floor(low / step)
        return cls([index * step for index in range(first, max(first + 1, math.ceil(high / step)) + 1)])

    def to_position(self, value: float, start: float, end: float) -> float:
        """Return the SVG coordinate of `value` on this axis when it is drawn from `start` to `end`."""
        return round(start + (end - start) * (value - self.ticks[0]) / (self.ticks[-1] - self.ticks[0]), 1)


@dataclass(frozen=True)
class Chart:
    """Series that share a pair of axes."""

    x_label: str
    y_label: str
    series: list[Series]

    def build_axis(self, dimension: int) -> Axis:
        """Return the axis that covers all points along `dimension`: 0 for x, 1 for y."""
        return Axis.from_values([point[dimension] for series in self.series for point in series.points])


def render_charts(*charts: Chart) -> str:
    """Return one SVG image with `charts` side by side."""
    return render_template("charts.svg.jinja", charts=charts)
