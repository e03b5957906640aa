"""An output file, which is written in a locked hidden directory and renamed when it is complete."""

import shutil
from collections.abc import Collection
from contextlib import closing, suppress
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from filelock import FileLock, Timeout

from srcli.errors import Parameter, SrcliError, UsageError
from srcli.raster.data import Array, RasterData
from srcli.raster.image_header import add_exif
from srcli.raster.metadata import RasterMetadata
from srcli.raster.paths import GEOTIFF, JPEG, WEBP, Format, get_sidecar_path
from srcli.raster.sampling import WindowReader
from srcli.raster.writers.cog import write_cog
from srcli.raster.writers.geotiff import (
    CreationOptions,
    GeoTiffWriter,
    ValueLimits,
    check_creation_options,
    check_options_for_any_raster,
    copy_geotiff,
)
from srcli.raster.writers.overviews import OverviewCodec
from srcli.raster.writers.pillow import ImageWriter, check_format_supports
from srcli.raster.writers.sidecars import build_sidecars, check_replaceable, find_stale_sidecars
from srcli.raster.writers.tiff_blocks import MAX_INTERLEAVED_BANDS
from srcli.storage import compute_digest, sync_file, write_text


@dataclass(frozen=True)
class WriteOptions:
    """How outputs are written.

    Attributes:
        cog: Whether GeoTIFFs are Cloud Optimized.
        creation_options: GDAL creation options, or QUALITY for JPEG and WebP.
        overwrite: Whether an existing output is replaced.
        is_rendered: Whether outputs are only for viewing, so that a format without alpha may composite it on white.
    """

    cog: bool = False
    creation_options: CreationOptions = field(default_factory=dict)
    overwrite: bool = False
    is_rendered: bool = False

    def validate(self, format: Format | None = None) -> None:
        """Raise UsageError if no raster could use the options in `format`, or in any format if that is None."""
        if format in (JPEG, WEBP) or (format is None and not self.cog and set(self.creation_options) == {"QUALITY"}):
            _check_quality(self.creation_options, format or JPEG)
        elif self.creation_options and format in (GEOTIFF, None):
            check_options_for_any_raster(self.cog, self.creation_options)


def _check_quality(options: CreationOptions, format: Format) -> None:
    quality = options.get("QUALITY", "1")
    if format in (JPEG, WEBP) and not (quality.isdecimal() and 1 <= int(quality) <= 100):
        raise UsageError(Parameter("co"), f" QUALITY must be an integer from 1 to 100, not {quality!r}")


class OutputFile:
    """One output with its sidecars. Call `acquire_lock`, then `commit`, and always `release_lock`."""

    def __init__(
        self, path: Path, format: Format, metadata: RasterMetadata, options: WriteOptions, inputs: Collection[str]
    ) -> None:
        """Validate an output, without writing anything.

        Args:
            path: The output's final path.
            format: Its file format.
            metadata: Its metadata.
            options: How it is written.
            inputs: The real paths of the files that must not change.

        Raises:
            SrcliError: The output exists, would replace an input, or cannot be stored in `format`.
            UsageError: A creation option is invalid.
        """
        self.path, self.format, self.metadata = path, format, metadata
        self.work_directory = path.with_name(f".{path.name[:40]}.{compute_digest(path.name)[:8]}.partial")
        self._options, self._inputs = options, inputs
        self._lock = FileLock(self.work_directory / "lock", blocking=False, thread_local=False)
        self._sidecars = build_sidecars(path, metadata, format)
        check_replaceable([path, *self._sidecars], inputs, path)
        find_stale_sidecars(path, inputs)
        self._check_overwrite()
        is_interleaved = len(metadata.bands) <= MAX_INTERLEAVED_BANDS
        self._assembles_cog = options.cog and is_interleaved and not options.creation_options
        self.value_limits: ValueLimits | None = None
        """The range to which creation options such as NBITS limit the values, if any."""
        if format != GEOTIFF:
            check_format_supports(metadata, format, options.is_rendered)
            _check_quality(options.creation_options, format)
        elif options.creation_options:
            self.value_limits = check_creation_options(metadata, options.cog, options.creation_options)

    def check_values(self, values: Array) -> None:
        """Raise SrcliError if one of `values` is outside `value_limits`, because GDAL would clip it."""
        if self.value_limits:
            low, high = self.value_limits
            if (outliers := values[((values < low) | (values > high)) & np.isfinite(values)]).size:
                problem = f"has the value {outliers[np.abs(outliers).argmax()]:g}, and "
                raise SrcliError(
                    problem, Parameter("co"), f" limits the output to {low:g} to {high:g}; raise or omit NBITS"
                )

    def add_tags(self, **tags: str) -> None:
        """Add `tags` that require reading the input's pixels, which validation should not wait for."""
        self.metadata = self.metadata.add_tags(**tags)
        if self._sidecars:
            self._sidecars = build_sidecars(self.path, self.metadata, self.format)

    def acquire_lock(self) -> None:
        """Create and lock the work directory.

        Raises:
            SrcliError: Another process holds the lock, the directory is not writable, or the output now exists.
        """
        try:
            self.work_directory.mkdir(parents=True, exist_ok=True)
            self._lock.acquire()
        except Timeout as error:
            raise SrcliError(f"another run is writing {self.path}; wait for it, or choose another output") from error
        except OSError as error:
            raise SrcliError(
                f"cannot write in {self.path.parent} ({error.strerror}); choose another directory with ",
                Parameter("output"),
            ) from error
        self._check_overwrite()

    @property
    def copies_geotiff(self) -> bool:
        """Whether the output is made from a temporary GeoTIFF, for a COG or for other creation options."""
        return self.format == GEOTIFF and (self._options.cog or bool(self._options.creation_options))

    def create_writer(self, path: Path) -> GeoTiffWriter:
        """Return a writer for `commit`, of a GeoTIFF output's blocks to the file `path` in the work directory."""
        codec = OverviewCodec.from_even_size(self.metadata) if self._assembles_cog else None
        return GeoTiffWriter(path, self.metadata, self.copies_geotiff, codec)

    def commit(self, content: WindowReader | GeoTiffWriter) -> None:
        """Write the output and its sidecars, and rename them to their final paths.

        Args:
            content: A thread-safe function that returns any window of the output, or a writer in the work directory
                whose store has all of its blocks.

        Raises:
            SrcliError: The disk is full, or a final path may no longer be replaced.
        """
        temporary_path = self.work_directory / f"output{self.format.suffixes[0]}"
        temporary_path.unlink(missing_ok=True)
        if isinstance(content, GeoTiffWriter):
            temporary_path = self._finish_geotiff(content)
        elif self.format == GEOTIFF:
            with closing((writer := self.create_writer(temporary_path)).file):
                writer.write_raster(content)
                temporary_path = self._finish_geotiff(writer)
        else:
            ImageWriter(self.metadata, self.format, self._options.creation_options).write(temporary_path, content)
        temporary_sidecars = {
            path: self.work_directory / f"sidecar{index}" for index, path in enumerate(self._sidecars)
        }
        for path, text in self._sidecars.items():
            write_text(temporary_sidecars[path], text)
        # Options such as TFW=YES and PROFILE=BASELINE make GDAL write sidecars of its own.
        for created in self.work_directory.glob("copy.?*"):
            if created.name.startswith("copy.tif."):
                temporary_sidecars[get_sidecar_path(self.path, created.name.removeprefix("copy.tif"))] = created
            elif created != temporary_path:
                temporary_sidecars[self.path.with_suffix(created.suffix)] = created
        sync_file(temporary_path)
        self._check_overwrite()
        check_replaceable(temporary_sidecars, self._inputs, self.path)
        # Nothing after this point can run out of disk space, and the output itself is renamed last.
        for path in find_stale_sidecars(self.path, self._inputs):
            path.unlink(missing_ok=True)
        for path, created in temporary_sidecars.items():
            created.replace(path)
        temporary_path.replace(self.path)

    def release_lock(self, keep: Collection[Path] = ()) -> None:
        """Delete the temporary files, except `keep` for a later run, and release the lock if it is held."""
        if not self._lock.is_locked:
            return
        self.clear_work_directory(keep)
        self._lock.release()
        with suppress(OSError):
            if not keep:
                Path(self._lock.lock_file).unlink(missing_ok=True)
                self.work_directory.rmdir()

    def clear_work_directory(self, keep: Collection[Path]) -> None:
        """Delete all temporary files except `keep`."""
        for path in set(self.work_directory.iterdir()) - {*keep, self.work_directory / "lock"}:
            path.unlink(missing_ok=True)

    def _finish_geotiff(self, writer: GeoTiffWriter) -> Path:
        """Return the path of the complete GeoTIFF that has the blocks of `writer`."""
        options, path = self._options, self.work_directory / "copy.tif"
        if self._assembles_cog:
            write_cog(path, self.metadata, writer.store)
            return path
        writer.finish()
        if self.copies_geotiff:
            if text := self._sidecars.get(get_sidecar_path(self.path, ".aux.xml")):
                write_text(get_sidecar_path(writer.file.path, ".aux.xml"), text)
            copy_geotiff(writer.file.path, path, self.metadata, options.cog, options.creation_options)
        else:
            path = writer.file.path
        if self.metadata.exif and not options.cog:
            add_exif(path, self.metadata.exif)
        return path

    def _check_overwrite(self) -> None:
        if self.path.is_dir():
            raise SrcliError(f"{self.path} is a directory; choose another output with ", Parameter("output"))
        if self.path.exists() and not self.path.is_file():
            raise SrcliError(f"{self.path} is not a regular file; use `-o -` to write to a pipe")
        if self.path.exists() and not self._options.overwrite:
            raise SrcliError(
                f"{self.path} exists; pass ",
                Parameter("overwrite", True),
                " to replace it, or ",
                Parameter("skip_existing", True),
                " to keep it",
            )


def get_free_bytes(path: Path) -> int:
    """Return the free space on the disk of `path`, whose parent directories need not exist."""
    return shutil.disk_usage(next(directory for directory in path.absolute().parents if directory.is_dir())).free


def write_image(path: Path, format: Format, pixels: RasterData, metadata: RasterMetadata) -> None:
    """Write an image that is in memory, replacing any existing file.

    Args:
        path: The file to write.
        format: Its file format.
        pixels: The whole image.
        metadata: Its metadata.

    Raises:
        SrcliError: `format` cannot store the image, or the file could not be written.
    """
    output = OutputFile(path, format, metadata, WriteOptions(overwrite=True), inputs=())
    try:
        output.acquire_lock()
        output.commit(pixels.crop)
    finally:
        output.release_lock()
