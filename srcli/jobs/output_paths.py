"""Expansion of the named inputs into files, and the output path of each."""

import codecs
import os
import re
from collections.abc import Iterator, Sequence
from os.path import realpath
from pathlib import Path
from typing import NamedTuple

from srcli.errors import Parameter, SrcliError, UsageError
from srcli.iterables import group_by
from srcli.jobs.sources import SourcePool
from srcli.progress import Reporter
from srcli.raster.discovery import IMAGE_SUFFIXES, find_images, is_sidecar, is_single_image
from srcli.raster.grouping import StackName
from srcli.raster.paths import (
    FORMATS,
    GEOTIFF,
    Format,
    derive_output_name,
    get_file_name,
    get_format_for_suffix,
    is_gdal_name,
)
from srcli.raster.products import find_item_stem
from srcli.raster.readers.mosaic import MosaicName

UNDECODED_BYTE = "[\udc80-\udcff]"
"""What `os.fsdecode` makes of a byte that is not valid in the file system's encoding."""


class JobPaths(NamedTuple):
    """The name of one input, with the path and the file format of its output."""

    source: str
    output: Path
    format: Format


def choose_format(name: str | None, cog: bool) -> Format | None:
    """Return the format selected by the extension `name` and by `cog`, or None if neither selects one.

    Raises:
        UsageError: `name` is unknown, or is not GeoTIFF although `cog` is set.
    """
    format = get_format_for_suffix("." + name.lstrip(".").replace("GTiff", "tif")) if name else GEOTIFF if cog else None
    if name and not format:
        choices = ", ".join(format.suffixes[0][1:] for format in FORMATS)
        raise UsageError(f"unknown output format {name!r}; choose {choices}")
    if cog and format != GEOTIFF:
        raise UsageError(Parameter("cog"), " writes only GeoTIFF; omit ", Parameter("format"))
    return format


def read_file_list(path: Path) -> list[str]:
    """Return the names in the file `path`: one per line, or NUL-separated as from `find -print0`.

    Raises:
        UsageError: A line names no file and is not valid text, as in a list that was saved in a legacy code page.
    """
    data = path.read_bytes()
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        data = data.decode("utf-16", "replace").encode()
    if b"\0" in data:
        return [os.fsdecode(name) for name in data.split(b"\0") if name]
    lines = map(os.fsdecode, data.removeprefix(codecs.BOM_UTF8).splitlines())
    # Explorer's "Copy as path" adds quotes, and editors leave trailing spaces.
    names = [line if Path(line).exists() else line.strip().strip('"') for line in lines if line.strip()]
    if name := next((name for name in names if re.search(UNDECODED_BYTE, name) and not Path(name).exists()), None):
        raise UsageError(f"{path} has the line {os.fsencode(name)!r}, which is not UTF-8; save the list as UTF-8")
    return names


def is_image_directory(name: str) -> bool:
    """Return whether `name` is a directory of images, and not one dataset such as a .SAFE product."""
    return Path(name).is_dir() and not is_single_image(name)


class OutputPathResolver:
    """Assigns an output path to each input."""

    def __init__(self, sources: SourcePool, output: str | None, format: Format | None, reporter: Reporter) -> None:
        """Create a resolver.

        Args:
            sources: Opens the inputs, and has the batch's options.
            output: The output file or directory, or None to write next to each input.
            format: The requested format, or None for each input's own.
            reporter: Receives the skipped files.
        """
        self._sources, self._output, self._format, self._reporter = sources, output, format, reporter
        self._skipped_names: list[str] = []

    def resolve_one(self, source: str, stack_directory: str | None = None) -> JobPaths:
        """Return the paths of a single job.

        Args:
            source: The input's name.
            stack_directory: The directory whose images are stacked. The output is named after it and placed next to it.

        Raises:
            UsageError: The output's extension is unknown, or conflicts with the requested format.
        """
        output = Path(self._output or "")
        if not self._output or output.is_dir() or self._output.endswith(("/", os.sep)):
            return self._build_paths(source, base_name=stack_directory)
        if not (format := get_format_for_suffix(output.suffix)):
            if not output.suffix and not output.exists():
                return self._build_paths(source, base_name=stack_directory)
            suffixes = ", ".join(format.suffixes[0] for format in FORMATS)
            raise UsageError(f"cannot write {output}; end its name in {suffixes}, or in / for a directory")
        if self._format not in (None, format):
            raise UsageError(
                f"the extension of {output} conflicts with ", Parameter("format"), " or ", Parameter("cog")
            )
        return JobPaths(source, output, format)

    def resolve_many(self, arguments: Sequence[str], listed_names: Sequence[str]) -> list[JobPaths]:
        """Return the paths of several jobs.

        Args:
            arguments: Names of files and directories.
            listed_names: Names from a file list.

        Raises:
            UsageError: The output is not a directory, or two inputs would have the same output.
            SrcliError: `arguments` contain no image.
        """
        self._check_output_is_directory()
        files = [paths for name in arguments for paths in self._resolve_argument(name, len(arguments) > 1)]
        files += self._resolve_list(listed_names)
        distinct = {(realpath(file.source), file.output): file for file in files}
        files = self._drop_earlier_outputs(list(distinct.values()))
        _check_unique_outputs(files)
        if not files and arguments:
            raise SrcliError(f"there are no images in {', '.join(arguments[:3])}")
        if skipped := self._skipped_names:
            self._reporter.log_message(
                f"Skipping files that are not images: {', '.join(skipped[:3])}{', ...' * bool(skipped[3:])}"
            )
        return files

    def resolve_each(self, sources: Sequence[str]) -> list[JobPaths]:
        """Return the paths of one job for each of `sources`, which are not expanded. Raises as `resolve_many` does."""
        self._check_output_is_directory()
        files = list(map(self._build_paths, sources))
        _check_unique_outputs(files)
        return files

    def _check_output_is_directory(self) -> None:
        output = Path(self._output or "")
        if output.is_file() or (get_format_for_suffix(output.suffix) and not output.is_dir()):
            raise UsageError(f"{output} must be a directory, because there are several outputs")

    def _build_paths(
        self,
        source: str,
        subdirectory: Path | str = "",
        output_directory: Path | None = None,
        base_name: str | None = None,
    ) -> JobPaths:
        """Put the output in `subdirectory` of `output_directory` or of the output option, or else next to `source`."""
        item_stem = None if base_name else find_item_stem(source)
        name, source_format = (f"{item_stem}.tif", GEOTIFF) if item_stem else derive_output_name(base_name or source)
        is_combined = self._sources.options.read_options.stacked or isinstance(source, StackName | MosaicName)
        format = self._format or (GEOTIFF if is_combined else source_format)
        file = Path(name) if format == source_format else Path(name).with_suffix(format.suffixes[0])
        if output_directory or self._output:
            return JobPaths(source, (output_directory or Path(self._output or "")) / subdirectory / file, format)
        file = file.with_stem(f"{file.stem}_{self._get_name_suffix(source)}")
        return JobPaths(source, _get_sibling_directory(base_name or source) / file, format)

    def _get_name_suffix(self, source: str) -> str:
        """Open `source` only if the suffix can depend on its pixel size."""
        options = self._sources.options
        requested, is_plain = options.output_options, Path(get_file_name(source)).suffix.lower() in IMAGE_SUFFIXES
        may_mix_resolutions = options.read_options.guide or options.read_options.stacked or not is_plain
        if requested.resolution or (may_mix_resolutions and not requested.scale):
            return self._sources.get_summary(source).name_suffix
        return options.get_name_suffix(None)

    def _resolve_argument(self, name: str, is_one_of_several: bool) -> Iterator[JobPaths]:
        if not is_image_directory(name):
            if self._is_image(name):
                yield self._build_paths(name)
            return
        path, resolved_path = Path(name), _resolve_dot_path(name)
        directory = Path(self._output or "")
        if not self._output and (first := next(find_images(path), None)):
            directory = resolved_path.parent / f"{resolved_path.name}_{self._get_name_suffix(str(first))}"
        prefix = Path(resolved_path.name if is_one_of_several and self._output else "")
        for image in find_images(path, excluded_directory=directory):
            yield self._build_paths(str(image), prefix / image.parent.relative_to(path), directory)

    def _resolve_list(self, names: Sequence[str]) -> Iterator[JobPaths]:
        """Mirror the directory tree below the deepest directory that contains all of `names`."""
        names = _expand_directories(names, self._output)
        local_paths = {name: _normalize_path(name) for name in names if not is_gdal_name(name)}
        outside_output = [path for name, path in local_paths.items() if not _is_inside(name, self._output)]
        outside_output = outside_output or list(local_paths.values())
        root = Path(os.path.commonpath([path.parent for path in outside_output])) if outside_output else Path()
        for name in names:
            is_under_root = name in local_paths and local_paths[name].parent.is_relative_to(root)
            subdirectory = local_paths[name].parent.relative_to(root) if is_under_root else Path()
            is_hidden = any(part.startswith(".") for part in (*subdirectory.parts, Path(name).name))
            if not is_hidden and self._is_image(name):
                yield self._build_paths(name, subdirectory)

    def _is_image(self, name: str) -> bool:
        if not (is_image := is_single_image(name)) and not is_sidecar(name):
            self._skipped_names.append(name)
        return is_image

    def _drop_earlier_outputs(self, files: list[JobPaths]) -> list[JobPaths]:
        """Drop inputs whose source tag proves them outputs of this batch, as when a glob or `find` is run again."""
        by_output = group_by(files, lambda paths: realpath(paths.output))

        def is_earlier_output(name: str) -> bool:
            return any(self._sources.is_derived_from(name, job.source) for job in by_output.get(realpath(name), ()))

        return [paths for paths in files if not is_earlier_output(paths.source)]


def _expand_directories(names: Sequence[str], output: str | None) -> list[str]:
    """Replace each directory by its images, unless `names` select among its contents, as the output of `find` does."""
    ancestors = {parent for name in names for parent in _normalize_path(name).parents}
    expanded = []
    for name in names:
        if not is_image_directory(name):
            expanded.append(name)
        elif _normalize_path(name) not in ancestors:
            expanded += map(str, find_images(Path(name), Path(output) if output else None))
    return expanded


def _check_unique_outputs(files: list[JobPaths]) -> None:
    owners: dict[str, JobPaths] = {}
    for paths in files:
        owner = owners.setdefault(os.path.normcase(realpath(paths.output)), paths)
        if owner is not paths:
            raise UsageError(f"{owner.source} and {paths.source} would both become {paths.output}; rename one of them")


def _get_sibling_directory(source: str) -> Path:
    """Return the directory that contains `source`, but never the inside of a .SAFE product."""
    if is_gdal_name(source):
        return Path()
    directory = _resolve_dot_path(source).parent
    return directory.parent if directory.suffix.upper() == ".SAFE" else directory


def _normalize_path(name: str) -> Path:
    return Path(os.path.normpath(Path(name).absolute()))


def _resolve_dot_path(name: str) -> Path:
    return Path(name).resolve() if Path(name).name in ("", "..") else Path(name)


def _is_inside(name: str, directory: str | None) -> bool:
    return bool(directory) and Path(realpath(name)).is_relative_to(realpath(str(directory)))
