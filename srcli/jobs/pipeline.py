"""The read-compute-write pipeline, which overlaps consecutive jobs and shares work among ranks."""

import math
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from itertools import chain, groupby
from typing import TYPE_CHECKING

from srcli.concurrency import map_on_all_cores
from srcli.errors import FatalError, Parameter, SrcliError, UsageError, prefix_errors
from srcli.jobs.job import Job, JobRun, TileInput
from srcli.jobs.output_paths import JobPaths
from srcli.jobs.provenance import InputFiles
from srcli.jobs.sources import SourcePool
from srcli.progress import Record, Reporter
from srcli.raster.data import RasterData
from srcli.raster.paths import PNG
from srcli.runtime.distributed import SINGLE_PROCESS, Ranks

if TYPE_CHECKING:
    from srcli.inference.plan import Tile

JobResult = Record | SrcliError


@dataclass(eq=False)
class Task:
    """The pipeline's state for one input. `run` is None if the job could not start."""

    paths: JobPaths
    run: JobRun | None = None
    error: SrcliError | None = None
    resources: ExitStack = field(default_factory=ExitStack)

    @contextmanager
    def capture_errors(self) -> Iterator[None]:
        """Store the first error that concerns only this input in `error`, so that other jobs can continue."""
        try:
            with prefix_errors(self.paths.source):
                yield
        except (UsageError, FatalError) as error:
            raise error.__cause__ or error from None
        except SrcliError as error:
            self.error = self.error or error


TaskTile = tuple[Task, TileInput | None]
"""A tile of a task. None marks the end of the task."""


class Pipeline:
    """Runs jobs. One thread reads tiles, several compute and compress them, and the caller's writes them."""

    def __init__(self, sources: SourcePool, inputs: InputFiles, ranks: Ranks, reporter: Reporter) -> None:
        """Create a pipeline.

        Args:
            sources: Opens the inputs, and has the batch's options.
            inputs: Files that must not be replaced.
            ranks: The processes that share the work.
            reporter: Receives progress and messages.
        """
        self._sources, self._inputs, self._ranks, self._reporter = sources, inputs, ranks, reporter
        self._open_tasks: set[Task] = set()
        self._logged_descriptions: set[str] = set()

    def run(self, files: Sequence[JobPaths]) -> Generator[JobResult]:
        """Yield the record or error of each of this rank's `files`. If files are few, ranks share their tiles."""
        try:
            if (own_files := self._ranks.shard_round_robin(files)) is None:
                for paths in files:
                    yield from self._run_shared(paths)
            elif len(own_files) == 1:
                task = self._start_task(own_files[0])
                self._run_alone(task)
                yield self._finish_task(task, self._reporter)
            else:
                self._reporter.start_task("Upscaling", len(own_files), "images")
                # A file of many bands must not get as many workers as the small images next to it.
                for _, tasks in groupby(map(self._start_task, own_files), _get_worker_limit):
                    yield from self._run_overlapped(tasks)
        finally:
            for task in self._open_tasks:
                task.resources.close()

    def _run_overlapped(self, tasks: Iterator[Task]) -> Iterator[JobResult]:
        """Run tasks that one executor suits, or report tasks that could not start."""
        first = next(tasks)
        with ExitStack() as stack:
            finished: Iterator[Task] = chain([first], tasks)
            if first.run:
                finished = stack.enter_context(closing(self._compute_tiles(first.run, finished)))
            for task in finished:
                self._reporter.advance(0 if task.run and task.run.pending_tiles else 1)
                yield self._finish_task(task)

    def _run_shared(self, paths: JobPaths) -> Iterator[JobResult]:
        """Run one job on all ranks. The main rank starts first, to lock the output, and commits it."""
        ranks = self._ranks
        task = self._start_task(paths, ranks) if ranks.is_main_process else Task(paths)
        if ranks.all_reduce_and(not task.error):
            task = task if ranks.is_main_process else self._start_task(paths, ranks)
            # No rank may write a part until all have listed the missing tiles.
            if ranks.all_reduce_and(not task.error) and task.run:
                self._run_alone(task)
                with task.capture_errors():
                    task.run.save_progress()
        if not ranks.all_reduce_and(not task.error) and ranks.is_main_process:
            task.error = task.error or SrcliError(f"{paths.source}: another rank failed; run the command again")
        if ranks.is_main_process or task.error:
            yield self._finish_task(task, self._reporter)
        else:
            task.resources.close()

    def _run_alone(self, task: Task) -> None:
        """Compute the tiles of a task that has all cores to itself, and report progress in input pixels."""
        if run := task.run:
            input_window = run.job.output_grid.scale_factor.to_input_window(run.tile_grid.covered)
            tile_pixels = input_window.area / len(run.tile_grid)
            self._reporter.start_task(task.paths.output.name, tile_pixels * len(run.pending_tiles), "px")
            list(self._compute_tiles(run, [task], tile_pixels))

    def _start_task(self, paths: JobPaths, ranks: Ranks = SINGLE_PROCESS) -> Task:
        self._open_tasks.add(task := Task(paths))
        with task.capture_errors():
            job = task.resources.enter_context(closing(Job(paths, self._sources, self._inputs)))
            task.run = task.resources.enter_context(closing(JobRun(job, ranks)))
            self._log_start(task.run)
        return task

    def _log_start(self, run: JobRun) -> None:
        job, log_message = run.job, self._reporter.log_message
        if (description := job.options.inference.describe_plan(run.plan)) not in self._logged_descriptions:
            self._logged_descriptions.add(description)
            log_message(description)
        if missing := job.source.missing_bands:
            log_message(f"{job.paths.source}: continuing without {', '.join(missing)}, whose files are missing")
        for warning in (*job.source.list_warnings(), *run.plan.notices):
            log_message(f"{job.paths.source}: {warning}")
        bands = job.source.stored_metadata.bands
        if job.options.output_options.unscale and all((band.scale, band.offset) == (1, 0) for band in bands):
            log_message(
                f"{job.paths.source}: declares no scale or offset, so ",
                Parameter("unscale"),
                " writes its stored values; for a satellite product, keep its metadata file with its bands",
            )
        for report in run.sharpened:
            log_message(f"{job.paths.source}: {report['summary']}")
        if run.render_range and not job.options.output_options.render_range:
            names = ", ".join(job.reader.metadata.output_metadata.get_band_names(job.options.read_options.bands))
            low, high = run.render_range
            log_message(
                f"{job.paths.source}: rendering {names} with ", Parameter("render_range"), f" {low:.10g} {high:.10g}"
            )
        if job.paths.format == PNG and job.output.metadata.dtype == "uint16" and job.output.metadata.georeference:
            log_message(
                f"{job.paths.output} has 16-bit values, which look dark; for viewing, pass ", Parameter("render", True)
            )
        if run.resumed_count:
            log_message(f"Resuming {job.paths.output}: {run.resumed_count} of {len(run.tile_grid)} tiles are done")

    def _compute_tiles(self, first: JobRun, tasks: Iterable[Task], tile_pixels: float = 0) -> Generator[Task]:
        """Run `tasks` on the executor of `first`, and yield each once its tiles are written.

        `tile_pixels` is the progress per tile of a single task. If it is 0, progress is counted in tasks.
        """
        computed = first.executor.map_tiles(_read_tiles(tasks), len(first.pending_tiles) if tile_pixels else math.inf)
        with closing(computed), closing(map_on_all_cores(_encode_tile, computed, _count_tile_bytes)) as encoded_tiles:
            for task, index, encoded in encoded_tiles:
                assert task.run
                if index is None:
                    yield task
                    continue
                if not task.error:
                    with task.capture_errors():
                        task.run.write_tile(index, encoded)
                self._reporter.advance(tile_pixels or 1 / len(task.run.pending_tiles))
                # With hundreds of bands, a tile is too large to keep while the next one is computed.
                del encoded

    def _finish_task(self, task: Task, reporter: Reporter | None = None) -> JobResult:
        record: Record = {}
        with task.resources, task.capture_errors():
            if task.run and not task.error:
                record = task.run.commit(reporter)
        self._open_tasks.remove(task)
        return task.error or record


def _get_worker_limit(task: Task) -> int | None:
    return task.run.executor.max_cpu_workers if task.run else None


def _read_tiles(tasks: Iterable[Task]) -> Iterator[tuple[TaskTile, "Tile | None"]]:
    """Yield each task's tiles and then its end marker. The remaining tiles of a failed task are skipped."""
    for task in tasks:
        assert task.run
        with task.capture_errors():
            for index in task.run.pending_tiles:
                if task.error:
                    break
                source = task.run.read_tile(index)
                yield (task, source), source.tile
        yield (task, None), None


def _encode_tile(computed: tuple[TaskTile, RasterData | None]) -> tuple[Task, int | None, object]:
    (task, source), result = computed
    if not (source and task.run):
        return task, None, None
    return task, source.tile_index, task.run.encode_tile(source, result)


def _count_tile_bytes(computed: tuple[TaskTile, RasterData | None]) -> int:
    (task, source), _ = computed
    run = task.run
    return run.plan.count_result_bytes(run.tile_grid.get_window(source.tile_index)) if source and run else 0
