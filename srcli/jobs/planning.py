"""From the inputs that the user named to a batch's jobs: one for each image, or one for a stack, mosaic or series."""

from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace

from srcli.errors import Parameter, UsageError
from srcli.jobs.combining import build_mosaic, list_stack_files, suggest_stack
from srcli.jobs.options import UpscaleOptions
from srcli.jobs.output_paths import JobPaths, OutputPathResolver, is_image_directory
from srcli.jobs.series import ALL_DATES, SeriesPool, list_dates
from srcli.jobs.sources import SourcePool
from srcli.progress import Reporter
from srcli.raster.paths import Format


@dataclass(frozen=True)
class BatchInputs:
    """The inputs of one call, and the options of `srcli.upscale` that say how they combine.

    Attributes:
        names: The files, directories and URLs that were given as arguments.
        listed_names: Those from a file list, or None if there is no list.
    """

    names: Sequence[str]
    listed_names: Sequence[str] | None = None
    stack: bool = False
    mosaic: bool = False
    multi_date: bool = False
    date: str | None = None

    @property
    def is_combined(self) -> bool:
        """Whether the options make one output of any number of inputs."""
        return self.date != ALL_DATES if self.multi_date else self.stack or self.mosaic

    @property
    def has_one_output(self) -> bool:
        """Whether the inputs are combined, or are one image."""
        is_one_image = len(self.names) == 1 and self.listed_names is None and not is_image_directory(self.names[0])
        return self.is_combined or (is_one_image and not self.multi_date)

    def plan_jobs(
        self,
        options: UpscaleOptions,
        output: str | None,
        format: Format | None,
        reporter: Reporter,
        resources: ExitStack,
    ) -> tuple[SourcePool, list[JobPaths]]:
        """Return the pool that opens the inputs, and each job's input and output.

        Args:
            options: The batch's options.
            output: The output file or directory, or None for the default.
            format: The requested format, or None for each input's own.
            reporter: Receives the skipped files, and the date that was chosen.
            resources: Closes the pool.

        Raises:
            UsageError: The options conflict, or the inputs do not suit `output`.
            SrcliError: The inputs hold no image, or cannot be combined.
        """
        names, listed_names = list(self.names), self.listed_names or ()
        if self.multi_date:
            dates = list_dates([*names, *listed_names], self.stack, self.mosaic)
            series = resources.enter_context(closing(SeriesPool(options, dates, self.date)))
            return series, series.resolve_jobs(names, output, format, reporter)
        directory = names[0] if self.is_combined and names and is_image_directory(names[0]) else None
        if self.mosaic:
            names = [build_mosaic([*names, *listed_names], self.stack, output)]
        elif self.stack:
            if self.listed_names is not None:
                problem = Parameter("stack"), " reads its bands from the inputs, not from ", Parameter("files_from")
                raise UsageError(*problem)
            names = list_stack_files(names, reporter, output)
            options = replace(options, read_options=replace(options.read_options, stacked=tuple(names[1:])))
        pool = resources.enter_context(closing(SourcePool(options)))
        resolver = OutputPathResolver(pool, output, format, reporter)
        if self.has_one_output:
            jobs = [resolver.resolve_one(names[0], directory)]
        else:
            jobs = resolver.resolve_many(names, listed_names)
        suggest_stack([job.source for job in jobs], reporter)
        return pool, jobs
