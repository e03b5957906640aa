"""Images and lists of names on standard input, and images on standard output."""

import os
import shutil
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Self

from srcli.api.signatures import isolate_call
from srcli.errors import SrcliError, UsageError, prefix_errors
from srcli.runtime.distributed import is_under_torchrun

STANDARD_STREAM = "-"


class StandardStreams:
    """Replaces each `-` argument with a temporary file, because readers and writers must be able to seek.

    Attributes:
        inputs: The inputs, with stdin saved to a file.
        output: The output, which is a temporary directory if the image goes to stdout.
        files_from: The list of inputs, with stdin saved to a file.
        writes_image: Whether the image goes to stdout.
    """

    def __init__(self, inputs: list[str], output: str | None, files_from: str | None, as_json: bool) -> None:
        """Take `inputs`, `output` and `files_from` from the command line. `as_json` says whether stdout is for JSON.

        Raises:
            UsageError: A `-` argument conflicts with another argument, with torchrun or with a terminal.
        """
        self.inputs, self.output, self.files_from = inputs, output, files_from
        self._spool: TemporaryDirectory[str] | None = None
        self.writes_image = output == STANDARD_STREAM or (inputs == [STANDARD_STREAM] and output is None)
        if STANDARD_STREAM in (*inputs, output, files_from) and is_under_torchrun():
            raise UsageError("pipes require a single process; run without torchrun")
        if STANDARD_STREAM in (*inputs, output) and (len(inputs) != 1 or files_from is not None):
            raise UsageError("`-` is for one image; for a list of names on stdin use --files-from -")
        if self.writes_image and as_json:
            raise UsageError("--json and an image cannot share stdout; write the image to a file with -o")
        if self.writes_image and sys.stdout.isatty():
            raise UsageError("the image would go to the terminal; redirect it, or write a file with -o")

    def __enter__(self) -> Self:
        if STANDARD_STREAM in (*self.inputs, self.output, self.files_from):
            self._spool = TemporaryDirectory(prefix="srcli-")
            with isolate_call():
                self._spool_streams(Path(self._spool.name))
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if self._spool:
            self._spool.cleanup()
            if isinstance(error, SrcliError):
                # The temporary directory's path means nothing to the user.
                prefix = self._spool.name + os.sep
                parts = (part.replace(prefix, "") if isinstance(part, str) else part for part in error.message.parts)
                raise type(error)(*parts) from error

    def write_image(self, image: Path) -> None:
        """Copy the file `image` to stdout, or raise `SrcliError` if it has sidecar files."""
        if len(list(image.parent.iterdir())) > 1:
            raise SrcliError("a pipe cannot carry this output's sidecar files; use --format tif, or -o FILE")
        with image.open("rb") as file:
            shutil.copyfileobj(file, sys.stdout.buffer)
        sys.stdout.buffer.flush()

    def _spool_streams(self, spool: Path) -> None:
        from srcli.jobs.output_paths import is_image_directory
        from srcli.raster.factory import open_raster
        from srcli.raster.paths import get_format_for_driver

        if self.files_from == STANDARD_STREAM:
            self.files_from = str(_save_stdin(spool))
        elif self.inputs == [STANDARD_STREAM]:
            if sys.stdin.isatty():
                raise UsageError("`-` reads an image from a pipe, and there is none")
            with prefix_errors("stdin"), open_raster(path := _save_stdin(spool)) as reader:
                format = get_format_for_driver(reader.stored_metadata.driver)
            self.inputs = [str(path.rename(path.with_suffix(format.suffixes[0])))]
        elif is_image_directory(self.inputs[0]):
            raise UsageError("`-` is for one image, not a directory")
        if self.writes_image:
            self.output = f"{spool / 'out'}{os.sep}"


def _save_stdin(spool: Path) -> Path:
    with (spool / "stdin").open("wb") as file:
        shutil.copyfileobj(sys.stdin.buffer, file)
    return spool / "stdin"
