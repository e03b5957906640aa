"""The readers of a batch's inputs. No other module of this package opens an input."""

from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from srcli.errors import SrcliError
from srcli.jobs.options import UpscaleOptions
from srcli.jobs.provenance import compute_fingerprint, read_source_tag
from srcli.jobs.target_grid import BatchLayout
from srcli.progress import Record
from srcli.raster.factory import open_raster
from srcli.raster.grid import Grid
from srcli.raster.readers.base import RasterReader

MAX_IDLE_READERS = 16
"""Bounds the file descriptors and memory that a batch holds for inputs whose jobs have not started."""


class SourceSummary(NamedTuple):
    """What a batch needs from an input's header before any job starts."""

    name_suffix: str
    """For the default output name, such as x2 or 10m."""
    files: list[str]
    """All files that it reads: its sidecars, and whatever a VRT or a product refers to."""
    grid: Grid | None = None


class SourcePool:
    """Opens inputs, and keeps a reader that was opened to plan the batch until its job takes it.

    A job's input is thus opened once. In a large batch, a reader past `MAX_IDLE_READERS`, or one that has decoded
    pixels, is closed and reopened by its job.
    """

    def __init__(self, options: UpscaleOptions) -> None:
        """Create an empty pool that opens inputs with `options`."""
        self.options = options
        self._idle: dict[str, RasterReader | SrcliError | OSError] = {}
        self._summaries: dict[str, SourceSummary] = {}
        self.batch_layout: BatchLayout | None = None
        """Set by `share_grid`."""

    def share_grid(self, names: Sequence[str]) -> None:
        """Make the outputs of the inputs `names` share one grid, if there are several and they have one resolution."""
        if self.options.output_options.resolution and len(names) > 1:
            self.batch_layout = BatchLayout.from_grids(filter(None, (self.get_summary(name).grid for name in names)))

    def take_reader(self, name: str) -> RasterReader:
        """Return an open reader of the input `name`, which the caller must close.

        Raises:
            SrcliError: The input cannot be opened.
        """
        reader = self._idle.pop(name, None) or self._open_reader(name)
        if isinstance(reader, Exception):
            raise reader
        return reader

    def get_summary(self, name: str) -> SourceSummary:
        """Return the summary of the input `name`. If it cannot be opened, return defaults: its job reports why."""
        if name not in self._summaries:
            get_suffix = self.options.get_name_suffix
            try:
                reader = self._idle[name] = self.take_reader(name)
                stored = reader.stored_metadata
                grid = Grid(stored.height, stored.width, georeference=stored.georeference)
                self._summaries[name] = SourceSummary(get_suffix(reader), reader.files, grid)
                if len(self._idle) > MAX_IDLE_READERS:
                    self.take_reader(name).close()
            except (SrcliError, OSError) as error:
                self._idle[name], self._summaries[name] = error, SourceSummary(get_suffix(None), [])
        return self._summaries[name]

    def is_derived_from(self, output: str, name: str) -> bool | None:
        """Return whether the file `output` was made from the input `name`, or None if that cannot be determined."""
        with suppress(SrcliError, OSError):
            if fingerprint := read_source_tag(output):
                with self.take_reader(name) as reader:
                    return fingerprint == compute_fingerprint(reader)
        return None

    def describe_dates(self, reader: RasterReader, reports: Sequence[Record]) -> Record:
        """Return what a record says of the dates of `reader`, given the plan's `reports`: nothing for a single date."""
        return {}

    def close(self) -> None:
        """Close the readers that no job took."""
        while self._idle:
            if not isinstance(reader := self._idle.popitem()[1], Exception):
                reader.close()

    def _open_reader(self, name: str) -> RasterReader:
        return open_raster(name, self.options.read_options)
