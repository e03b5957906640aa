"""Rectangular pixel windows."""

from collections.abc import Iterator
from typing import NamedTuple


class Window(NamedTuple):
    """A rectangle of whole pixels. Unlike rasterio's `Window`, it holds edges; `bottom` and `right` are exclusive."""

    top: int
    left: int
    bottom: int
    right: int

    @property
    def height(self) -> int:
        """The row count, which is negative for some empty intersections."""
        return self.bottom - self.top

    @property
    def width(self) -> int:
        """The column count, which is negative for some empty intersections."""
        return self.right - self.left

    @property
    def area(self) -> int:
        """The pixel count; 0 if the window is empty."""
        return max(0, self.height) * max(0, self.width)

    @property
    def slices(self) -> tuple[slice, slice]:
        """The row and column slices, for indexing an array."""
        return slice(self.top, self.bottom), slice(self.left, self.right)

    @property
    def ranges(self) -> tuple[tuple[int, int], tuple[int, int]]:
        """The row and column ranges, in the form that rasterio's `window` argument takes."""
        return (self.top, self.bottom), (self.left, self.right)

    def scale(self, factor: int) -> "Window":
        """Return the window with every edge multiplied by `factor`."""
        return Window(*(edge * factor for edge in self))

    def pad(self, margin: int) -> "Window":
        """Return the window extended by `margin` pixels on every side. A negative `margin` shrinks it."""
        return Window(self.top - margin, self.left - margin, self.bottom + margin, self.right + margin)

    def intersection(self, other: "Window") -> "Window":
        """Return the overlap with `other`, whose `area` is 0 if the two are disjoint."""
        top, left = max(self.top, other.top), max(self.left, other.left)
        return Window(top, left, min(self.bottom, other.bottom), min(self.right, other.right))

    def relative_to(self, outer: "Window") -> "Window":
        """Return the window in coordinates whose origin is the top-left corner of `outer`."""
        return Window(self.top - outer.top, self.left - outer.left, self.bottom - outer.top, self.right - outer.left)

    def subdivide(self, size: int) -> Iterator["Window"]:
        """Yield the window's intersections with square tiles of `size` pixels anchored at (0, 0), row by row."""
        for top in range(self.top // size * size, self.bottom, size):
            for left in range(self.left // size * size, self.right, size):
                yield Window(top, left, top + size, left + size).intersection(self)
