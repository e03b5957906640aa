"""All jobs of one `upscale` call: which remain, whether they fit on the disk, and running or listing them."""

import os
from collections.abc import Generator, Iterable, Sequence
from contextlib import closing, suppress
from pathlib import Path

from srcli.errors import Parameter, SrcliError
from srcli.formatting import format_quantity
from srcli.jobs.disk_usage import MIN_ESTIMATE_FRACTION
from srcli.jobs.job import Job
from srcli.jobs.output_paths import JobPaths
from srcli.jobs.pipeline import JobResult, Pipeline, Task
from srcli.jobs.provenance import InputFiles
from srcli.jobs.sources import SourcePool
from srcli.models.card import MAX_SCALE
from srcli.progress import Reporter
from srcli.raster.writers.output import get_free_bytes
from srcli.runtime.distributed import Ranks
from srcli.storage import compute_digest

MAX_INPUT_COMPRESSION_FACTOR = 4
"""Inputs are assumed to expand by at most this factor, to skip the size estimate when the disk is clearly large."""


class PendingFiles:
    """The jobs of a batch that are not done yet, as `files`.

    Under torchrun, a marker file exists until all jobs succeed, and outputs newer than it belong to this command. The
    same command therefore runs only the remaining jobs after a rank has died.
    """

    def __init__(self, files: Sequence[JobPaths], sources: SourcePool, skip_existing: bool, ranks: Ranks) -> None:
        """Select the pending jobs. Every rank must call this.

        Args:
            files: All jobs of the batch.
            sources: Opens the inputs, and has the batch's options.
            skip_existing: Whether any existing output counts as done.
            ranks: The processes that share the batch.
        """
        self._sources, self._ranks, self._skip_existing = sources, ranks, skip_existing
        self._marker = None
        if ranks.count > 1 and len(files) > 1:
            directory, options = files[0].output.parent, sources.options
            # Relative, because machines that share a disk may mount it at different paths.
            names = [os.path.relpath(path, directory) for paths in files for path in (paths.source, paths.output)]
            cards = [model.card for model in options.inference.models]
            key = compute_digest(names, cards, options.read_options, options.output_options, options.write_options)
            self._marker = directory / f".srcli-{key}"
        self._start_time_ns = _get_mtime_ns(self._marker) if self._marker else 0
        self.files = [paths for paths in files if not self._is_done(paths)]
        # Every rank must have its list before any rank changes the directory.
        ranks.barrier()
        if self._marker and ranks.is_main_process and not self._start_time_ns:
            self._marker.parent.mkdir(parents=True, exist_ok=True)
            self._marker.touch()
        ranks.barrier()

    def close(self, succeeded: bool) -> bool:
        """Wait for the other ranks, and return whether all of them passed a true `succeeded`."""
        succeeded = self._ranks.all_reduce_and(succeeded)
        if succeeded and self._marker and self._ranks.is_main_process:
            self._marker.unlink()
        return succeeded

    def _is_done(self, paths: JobPaths) -> bool:
        if self._skip_existing:
            return paths.output.is_file()
        if not self._start_time_ns:
            return False
        is_new = _get_mtime_ns(paths.output) >= max(self._start_time_ns, _get_mtime_ns(Path(paths.source)))
        return is_new and self._sources.is_derived_from(str(paths.output), paths.source) is not False


class Batch:
    """The jobs of one call."""

    def __init__(
        self,
        files: Sequence[JobPaths],
        sources: SourcePool,
        other_inputs: Iterable[str],
        ranks: Ranks,
        reporter: Reporter,
    ) -> None:
        """Create a batch.

        Args:
            files: The input and output of each job.
            sources: Opens the inputs, and has the batch's options. The caller closes it.
            other_inputs: Further files that must not be replaced, such as a list of inputs.
            ranks: The processes that share the batch.
            reporter: Receives progress and messages.
        """
        self._files, self._sources, self._ranks, self._reporter = files, sources, ranks, reporter
        options, names = sources.options, [paths.source for paths in files]
        sources.share_grid(names)
        # A job protects the files that its own input reads. Those of other inputs are at risk only when overwriting.
        if options.write_options.overwrite and len(files) > 1 and any(paths.output.exists() for paths in files):
            names += [file for paths in files for file in sources.get_summary(paths.source).files]
        self._inputs = InputFiles([*names, *other_inputs, *options.inference.weights_paths])

    def run(self, skip_existing: bool, dry_run: bool) -> Generator[JobResult]:
        """Run the jobs.

        Args:
            skip_existing: Skip the jobs whose output exists.
            dry_run: Write nothing, and add `estimated_bytes` to each record.

        Yields:
            The record or the error of each job of this rank.

        Raises:
            SrcliError: The outputs do not fit on the disk, or another rank failed.
        """
        pending = PendingFiles(self._files, self._sources, skip_existing, self._ranks)
        if skipped_count := len(self._files) - len(pending.files):
            self._reporter.log_message(f"Skipping {skipped_count} of {len(self._files)} inputs: their outputs exist")
        if dry_run:
            yield from map(self._estimate_output, pending.files)
            return
        self._check_disk_space(pending.files)
        succeeded = True
        if pending.files:
            pipeline = Pipeline(self._sources, self._inputs, self._ranks, self._reporter)
            with closing(pipeline.run(pending.files)) as results:
                for result in results:
                    succeeded &= not isinstance(result, SrcliError)
                    yield result
        if not pending.close(succeeded) and succeeded:
            raise SrcliError("another rank failed; run the command again")

    def _estimate_output(self, paths: JobPaths) -> JobResult:
        task, record = Task(paths), {}
        with task.capture_errors(), closing(Job(paths, self._sources, self._inputs)) as job:
            record = job.build_record() | {"estimated_bytes": job.estimate_output_bytes()}
        return task.error or record

    def _check_disk_space(self, files: Sequence[JobPaths]) -> None:
        """Check the total of several outputs. Each job also checks its own size when it starts."""
        if len(files) < 2:
            return
        free_bytes, input_bytes, options = get_free_bytes(files[0].output), 0, self._sources.options
        for paths in files:
            with suppress(OSError):
                input_bytes += Path(paths.source).stat().st_size
        requested = options.output_options
        has_pixel_size = requested.resolution or requested.grid_options.like
        scale = MAX_SCALE if has_pixel_size else requested.scale or options.inference.default_scale
        if MAX_INPUT_COMPRESSION_FACTOR * input_bytes * scale**2 < free_bytes:
            return
        results = map(self._estimate_output, files)
        required_bytes = sum(result["estimated_bytes"] for result in results if isinstance(result, dict))
        if MIN_ESTIMATE_FRACTION * required_bytes > free_bytes:
            raise SrcliError(
                f"the {len(files)} outputs need about {format_quantity(required_bytes, 'B')} of disk space, and "
                f"{format_quantity(free_bytes, 'B')} are free; free some, or write to another disk with ",
                Parameter("output"),
            )


def _get_mtime_ns(path: Path) -> int:
    return path.stat().st_mtime_ns if path.is_file() else 0
