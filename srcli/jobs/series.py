"""The inputs of a multi-date job: listing and opening the dates, and choosing the ones that outputs show."""

import re
import sys
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from datetime import UTC, date, datetime
from os.path import realpath
from pathlib import Path
from typing import override

import numpy as np

from srcli.errors import Parameter, SrcliError, UsageError, prefix_errors, redact_secrets
from srcli.jobs.combining import group_band_files, list_images
from srcli.jobs.options import OutputOptions, UpscaleOptions
from srcli.jobs.output_paths import JobPaths, OutputPathResolver
from srcli.jobs.render import measure_render_range
from srcli.jobs.sources import SourcePool
from srcli.progress import Record, Reporter
from srcli.raster.clouds import CLOUD_BRIGHTNESS_RATIO
from srcli.raster.coregistration import map_window
from srcli.raster.factory import open_raster
from srcli.raster.paths import Format, derive_output_name, get_file_name
from srcli.raster.readers.base import RasterReader, ReadOptions
from srcli.raster.readers.mosaic import MosaicName
from srcli.raster.readers.time_series import COMPOSITE, DATE_TAG, TimeSeriesReader
from srcli.raster.windows import Window

MAX_DATE_COUNT = 100
ALL_DATES = "all"
DATE_IN_NAME = re.compile(r"(?<!\d)((?:19|20)\d\d)[-_]?(\d\d)[-_]?(\d\d)(?!\d)")
TIE_BREAK_WEIGHT = 0.01
"""Among equally clear dates the darkest wins, since haze brightens. This is its weight against the clear fraction."""

Dates = dict[str, RasterReader]


def list_dates(inputs: Sequence[str], is_stacked: bool = False, is_mosaic: bool = False) -> list[str]:
    """Return the name of each date.

    Args:
        inputs: Files, products, STAC items and ItemCollections, or directories of them.
        is_stacked: Whether the inputs are band files even if their names are unknown; see `group_band_files`.
        is_mosaic: Whether the rasters of one day, or else of one directory, are the tiles of one date.

    Raises:
        UsageError: There are fewer than 2 dates, or more than MAX_DATE_COUNT.
    """
    names = list({realpath(name): name for name in list_images(inputs)}.values())
    names = group_band_files(names, is_stacked)
    names = _group_tiles(names) if is_mosaic else names
    if not 2 <= len(names) <= MAX_DATE_COUNT:
        raise UsageError(Parameter("multi_date"), f" takes 2 to {MAX_DATE_COUNT} dates, and found {len(names)}")
    return names


def open_dates(names: Sequence[str], options: ReadOptions, resources: ExitStack) -> Dates:
    """Open every date, except the outputs of an earlier multi-date run.

    Args:
        names: The result of `list_dates`.
        options: How to read each date.
        resources: Closes the readers.

    Returns:
        The readers by name, in order of time and then of name, so that the order of the inputs has no effect.

    Raises:
        SrcliError: A date cannot be opened.
    """
    _raise_open_file_limit()
    dates = {}
    for name in names:
        with prefix_errors(name):
            reader = resources.enter_context(open_raster(name, options))
        if DATE_TAG not in reader.stored_metadata.tags.get("", {}):
            dates[name] = reader
    if not dates:
        raise SrcliError("every input is the output of an earlier multi-date run; give the original dates")
    earliest = datetime.min.replace(tzinfo=UTC)
    return dict(sorted(dates.items(), key=lambda item: (get_acquisition_time(*item) or earliest, item[0])))


def get_acquisition_time(name: str, reader: RasterReader) -> datetime | None:
    """Return the time in the metadata of `reader`, or else the day in its file name `name`, or None."""
    if time := reader.stored_metadata.acquisition_time:
        return time
    with suppress(ValueError):
        if match := DATE_IN_NAME.search(get_file_name(name)):
            return datetime(int(match[1]), int(match[2]), int(match[3]), tzinfo=UTC)
    return None


def select_dates(dates: Dates, requested: str | None, options: OutputOptions) -> list[str]:
    """Return the names of the dates that outputs show, or for a composite all names, the clearest first.

    Args:
        dates: The result of `open_dates`.
        requested: A day, an input's name, ALL_DATES or COMPOSITE. None selects the clearest date.
        options: The area, within which clarity is measured.

    Raises:
        UsageError: No date matches `requested`.
        SrcliError: No date overlaps the area.
    """
    if requested == ALL_DATES:
        return list(_locate_areas(dates, options))
    if requested in (None, COMPOSITE):
        ranked = _rank_by_clarity(dates, options)
        return ranked if requested else ranked[:1]
    matches = {name: reader for name, reader in dates.items() if _matches_date(name, reader, str(requested))}
    if not matches:
        times = (get_acquisition_time(*item) or get_file_name(item[0]) for item in dates.items())
        choices = dict.fromkeys(time if isinstance(time, str) else str(time.date()) for time in times)
        problem = f"no input matches {requested!r}; "
        raise UsageError(problem, Parameter("date"), f" takes {', '.join([*choices, ALL_DATES])} or {COMPOSITE}")
    return _rank_by_clarity(matches, options)[:1] if len(matches) > 1 else list(matches)


class SeriesPool(SourcePool):
    """Opens each date once for all outputs, and gives each job a time series whose reference is its input.

    Attributes:
        dates: The result of `open_dates`.
        selected: The names of the dates that get an output. A composite is named after the clearest date.
    """

    def __init__(self, options: UpscaleOptions, names: Sequence[str], requested: str | None) -> None:
        """Open the dates `names` with `options`, and select among them by `requested` as `select_dates` does.

        Raises:
            UsageError: `options` has a guide.
        """
        if options.read_options.guide:
            problem = Parameter("guide"), " would replace the detail of every date; omit it or "
            remedy = "; to sharpen with each date's own bands, put them in one directory per date and use "
            raise UsageError(*problem, Parameter("multi_date"), remedy, Parameter("stack", True))
        super().__init__(options)
        self._requested = requested
        with ExitStack() as resources:
            self.dates = open_dates(names, options.read_options, resources)
            self.selected = select_dates(self.dates, requested, options.output_options)
            if requested == COMPOSITE:
                self.dates = {name: self.dates[name] for name in self.selected} | self.dates
                self.selected = self.selected[:1]
            self.options = replace(options, output_options=self._complete_output_options())
            self._resources = resources.pop_all()

    @override
    def describe_dates(self, reader: RasterReader, reports: Sequence[Record]) -> Record:
        assert isinstance(reader, TimeSeriesReader)
        entries = {
            name: {
                "input": redact_secrets(name),
                "time": (time := get_acquisition_time(name, date_reader)) and time.isoformat(),
                "shift": None,
                "weight": 0.0 if reports else None,
                "excluded": reader.excluded.get(name),
            }
            for name, date_reader in self.dates.items()
        }
        for report in reports:
            shift = np.add(reader.get_shift(report["index"]), report["shift"]).round(2).tolist()
            entries[reader.names[report["index"]]] |= {"shift": shift, "weight": report["weight"]}
        return {"date": reader.metadata.tags[""][DATE_TAG], "dates": list(entries.values())}

    def resolve_jobs(
        self, inputs: Sequence[str], output: str | None, format: Format | None, reporter: Reporter
    ) -> list[JobPaths]:
        """Return a job for each selected date.

        Args:
            inputs: What the user named. A single directory or collection gives its name to the default output.
            output: The output file or directory, or None for the default.
            format: The requested format, or None for each date's own.
            reporter: Receives the name of the chosen date, or of each date that gets no output.

        Raises:
            UsageError: `output` is one file for several dates, or two dates would have the same output.
        """
        container, first = inputs[0] if len(inputs) == 1 else None, self.selected[0]
        resolver = OutputPathResolver(self, output, format, reporter)
        if self._requested != ALL_DATES:
            if self._requested is None:
                reporter.log_message(f"Showing {first}, the clearest of {len(self.dates)} dates")
            return [resolver.resolve_one(first, container)]
        for name in self.dates:
            if name not in self.selected:
                reporter.log_message(f"Skipping {name}, which lies outside the requested area")
        if container and not output:
            directory = resolver.resolve_one(first, container).output.with_suffix("")
            resolver = OutputPathResolver(self, str(directory), format, reporter)
        return resolver.resolve_each(self.selected)

    @override
    def close(self) -> None:
        super().close()
        self._resources.close()

    def _complete_output_options(self) -> OutputOptions:
        """Return the output options with the defaults of a series: a scale that fuses dates, and one stretch."""
        options = self.options.output_options
        # The default for bands of mixed resolutions is a scale of 1, at which no dates are fused.
        if not (options.scale or options.resolution or options.grid_options.like):
            options = replace(options, scale=self.options.inference.default_scale)
        if options.render and not options.render_range and len(self.selected) > 1:
            clearest = self.dates[_rank_by_clarity(self.dates, options)[0]]
            options = replace(options, render_range=measure_render_range(clearest))
        return options

    @override
    def _open_reader(self, name: str) -> RasterReader:
        area = self.options.output_options.locate_area(self.dates[name].stored_metadata)
        return TimeSeriesReader(self.dates, name, area, self._requested == COMPOSITE)


def _group_tiles(names: Sequence[str]) -> list[str]:
    """Return a mosaic of the rasters `names` for each day, and for each directory of those that have no date."""
    groups: dict[date | str, list[str]] = {}
    for name in names:
        with prefix_errors(name), open_raster(name) as reader:
            time = get_acquisition_time(name, reader)
        groups.setdefault(time.date() if time else str(Path(name).parent), []).append(name)
    return [MosaicName(key if isinstance(key, str) else tiles[0], tiles) for key, tiles in groups.items()]


def _matches_date(name: str, reader: RasterReader, requested: str) -> bool:
    """Return whether `requested` is the date's day, path, file name, stem or product identifier."""
    with suppress(ValueError):
        if (time := get_acquisition_time(name, reader)) and time.date() == date.fromisoformat(requested):
            return True
    product_id = reader.stored_metadata.tags.get("", {}).get("PRODUCT_ID")
    names = name, get_file_name(name), Path(derive_output_name(name)[0]).stem, product_id
    return requested in names or realpath(requested) == realpath(name)


def _locate_areas(dates: Dates, options: OutputOptions) -> dict[str, Window]:
    """Return the requested area on each date that overlaps it. If none does, raise the last date's error."""
    areas = {}
    for number, (name, reader) in enumerate(dates.items(), 1):
        try:
            with prefix_errors(name):
                areas[name] = options.locate_area(reader.stored_metadata)
        except SrcliError:
            if number == len(dates) and not areas:
                raise
    return areas


def _rank_by_clarity(dates: Dates, options: OutputOptions) -> list[str]:
    """Return the names of the comparable `dates` by their fraction of valid, cloud-free pixels, descending."""
    areas = _locate_areas(dates, options)

    def measure_overlap(name: str) -> float:
        grid, area, total = dates[name].stored_metadata, areas[name], 0.0
        for other in (reader.stored_metadata for reader in dates.values()):
            with suppress(SrcliError):
                x, y = map_window(grid, area, other) @ (area.left, area.top)
                moved = Window(round(y), round(x), round(y) + area.height, round(x) + area.width)
                total += moved.intersection(other.window).area
        return total

    base = max(areas, key=measure_overlap)
    series = TimeSeriesReader(dates, base, areas[base], registers=False)
    ratios = np.concatenate(
        [series.compare_dates(w).reshape(len(series.names), -1) for w in series.list_sample_windows()], 1
    )
    scores = np.where(ratios <= CLOUD_BRIGHTNESS_RATIO, 1 - TIE_BREAK_WEIGHT * ratios.clip(0), 0).mean(1)
    return [name for index in np.argsort(-scores, kind="stable") if (name := series.names[index]) in areas]


def _raise_open_file_limit() -> None:
    """A hundred Sentinel-2 products are 1,300 files, and a process may usually open 1,024."""
    if sys.platform != "win32":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        with suppress(ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 32 * MAX_DATE_COUNT), hard))
