"""A view of a global raster that starts at another longitude."""

from typing import override

from srcli.raster.data import RasterData
from srcli.raster.readers.base import RasterReader
from srcli.raster.windows import Window


class RolledReader(RasterReader):
    """Reads a raster that spans 360 degrees of longitude with its columns rotated, as `numpy.roll` does.

    An area that crosses the raster's left and right edges is contiguous in the view.
    """

    def __init__(self, source: RasterReader, first_column: int) -> None:
        """View `source` from its column `first_column`, which may be negative. Closing the view closes both."""
        self._source, self._first_column, stored = source, first_column, source.stored_metadata
        self.needs_detection, self.has_slow_blocks = source.needs_detection, source.has_slow_blocks
        view_window = Window(0, first_column, stored.height, first_column + stored.width)
        super().__init__(stored.crop_and_scale(view_window), source.options, source.files)

    @override
    def close(self) -> None:
        self._source.close()

    @override
    def _read_stored(self, window: Window, bands: list[int]) -> RasterData:
        grid, tiles = self.stored_metadata, []
        for turn in (-1, 0, 1):
            source_extent = grid.window.relative_to(Window(0, self._first_column - turn * grid.width, 0, 0))
            if (part := window.intersection(source_extent)).area:
                tiles.append((part, self._source._read_stored(part.relative_to(source_extent), bands)))
        return RasterData.from_tiles(window, tiles)
