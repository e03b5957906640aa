"""Writes a prepared dataset: lossless high- and low-resolution chips, a split and a manifest."""

import re
import shutil
import time
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from fractions import Fraction
from pathlib import Path

from filelock import FileLock, Timeout

from srcli.data.chips import Chip, LoadedChip, index_images, list_chips, map_chips, select_lossless_format, write_chip
from srcli.data.degradations import degrade_raster, get_divisible_window, parse_degradation
from srcli.data.lr_copies import reject_lr_copies
from srcli.data.manifest import Manifest, ManifestEntry, get_hr_path, get_lr_path, read_manifest, strip_suffix
from srcli.data.splits import extend_splits
from srcli.errors import Message, Parameter, SrcliError
from srcli.progress import Reporter
from srcli.raster.paths import GEOTIFF, PNG, Format
from srcli.raster.readers.base import ReadOptions
from srcli.runtime.threads import use_torch_threads
from srcli.storage import derive_seed

DERIVED_FILE = re.compile(r"(.*?)(@\d+_\d+)?\.(png|tif)(\.aux\.xml|\.msk)?", re.DOTALL)


@dataclass(frozen=True)
class PrepareConfig:
    """The options of `srcli prepare`. Each is stored in the `Manifest` field of the same name."""

    scales: list[int]
    degradation: str
    chip: int
    val_share: float
    seed: int
    nodata: float | None = None
    labels: bool | None = None


def prepare_dataset(
    sources: Sequence[Path], output_directory: Path, config: PrepareConfig, reporter: Reporter, stack: bool = False
) -> Manifest:
    """Create or update a prepared dataset, writing only the chips that are missing or whose source changed.

    Args:
        sources: Image files and directories.
        output_directory: A new or empty directory, or a dataset that was prepared with the same options.
        config: The options. Its scales are added to those of an existing dataset.
        reporter: Receives progress and skipped images.
        stack: Whether the files of each directory are the bands of one image.

    Returns:
        The manifest that was written.

    Raises:
        UsageError: The degradation is invalid, or `sources` mixes high- and low-resolution images.
        SrcliError: `output_directory` is unsuitable or locked, or no image has valid pixels.
    """
    parse_degradation(config.degradation)
    if any(source.resolve().is_relative_to(output_directory.resolve()) for source in sources):
        raise SrcliError(
            f"{output_directory} contains the sources; choose another directory with ", Parameter("output")
        )
    images = index_images(sources, output_directory, stack)
    output_directory.mkdir(parents=True, exist_ok=True)
    try:
        with FileLock(output_directory / ".lock", blocking=False):
            return _DatasetWriter(output_directory, config, images, reporter).run()
    except Timeout as error:
        raise SrcliError(f"{output_directory}: another run is preparing it") from error


class _DatasetWriter:
    def __init__(self, directory: Path, config: PrepareConfig, images: dict[str, Path], reporter: Reporter) -> None:
        self._directory, self._config, self._images, self._reporter = directory, config, images, reporter
        self._degradation = parse_degradation(config.degradation)
        self._read_options = ReadOptions(nodata=config.nodata, labels=config.labels)
        self._source_names = {path: name for name, path in images.items()}
        self._stem_counts = Counter(strip_suffix(name).casefold() for name in images)
        self._previous_manifest = self._read_previous_manifest()
        self._scales = sorted({*config.scales, *(self._previous_manifest.scales if self._previous_manifest else ())})

    def run(self) -> Manifest:
        """Write the missing chips, and return the completed manifest."""
        config, reporter = self._config, self._reporter
        reject_lr_copies(self._images, self._read_options)
        chips = list_chips(self._images, config.chip, reporter.report_skipped, self._read_options)
        if not chips:
            raise SrcliError("none of the images can be prepared")
        manifest = self._start_manifest(chips)
        previous_entries = self._previous_manifest.entries_by_file if self._previous_manifest else {}
        entries = {
            chip: previous_entries[file]
            for chip in chips
            if (file := self._find_complete_file(chip)) in previous_entries
        }
        missing = [chip for chip in chips if chip not in entries]
        reporter.start_task("Preparing", sum(chip.window.area for chip in missing), "px")
        # `map_chips` already uses every core.
        with use_torch_threads(1):
            written = dict(map_chips(self._write_chip_files, missing, reporter.report_skipped))
        entries |= {chip: entry for chip, entry in written.items() if entry}
        if empty_count := sum(entry is None for entry in written.values()):
            reporter.log_message(f"Skipped {empty_count} of {len(chips)} chips because they have no valid pixels")
        if not (current_entries := [entries[chip] for chip in chips if chip in entries]):
            raise SrcliError("no readable chip has valid pixels")
        positions = defaultdict(list)
        for entry in current_entries:
            positions[entry.source].append(entry.position)
        splits = extend_splits(manifest.splits, positions, config.val_share, config.seed)
        current_entries = [replace(entry, split=splits[entry.source][entry.position]) for entry in current_entries]
        manifest = replace(manifest, entries=current_entries, splits=splits, is_complete=True)
        manifest.write(self._directory)
        return manifest

    def _read_previous_manifest(self) -> Manifest | None:
        previous, config, directory = read_manifest(self._directory), self._config, self._directory
        if not previous:
            if any(not path.name.startswith(".") for path in directory.iterdir()):
                raise SrcliError(
                    f"{directory} is not empty and is not a prepared set; choose another with ", Parameter("output")
                )
            return None
        for option in ("degradation", "seed", "chip", "val_share", "nodata", "labels"):
            previous_value, requested = getattr(previous, option), getattr(config, option)
            # Strings are compared too, because NaN is unequal to itself. Format 1 does not record `val_share`.
            is_recorded = previous_value is not None or option != "val_share"
            if is_recorded and previous_value != requested and str(previous_value) != str(requested):
                preposition = "without " if previous_value is None else "with "
                description = Message(preposition, Parameter(option, previous_value))
                raise SrcliError(
                    f"{directory} was prepared ", description, "; repeat that, or choose another ", Parameter("output")
                )
        if previous.sources and not self._images.keys() & previous.sources:
            other = min(previous.sources)
            raise SrcliError(
                f"{directory} was prepared from other images, such as {other}; choose another ", Parameter("output")
            )
        return previous

    def _start_manifest(self, chips: list[Chip]) -> Manifest:
        """Delete the chips of changed and removed sources, then record that the remaining files are current."""
        previous, source_files = self._previous_manifest, {self._source_names[chip.path]: chip.files for chip in chips}
        signatures = {
            source: [number for file in files for number in _get_file_signature(file)]
            for source, files in source_files.items()
        }
        options, splits = asdict(replace(self._config, scales=self._scales)), previous.splits if previous else {}
        manifest = Manifest(**options, sources=signatures, entries=[], splits=splits, is_complete=False)
        for partial_directory in list(self._directory.rglob(".*.partial")):
            shutil.rmtree(partial_directory)
        if previous:
            unchanged = {name for name in signatures if previous.sources.get(name) == signatures[name]}
            self._remove_stale_files(previous, unchanged)
        if not previous or (previous.sources, previous.scales) != (signatures, self._scales):
            manifest.write(self._directory)
        return manifest

    def _remove_stale_files(self, previous: Manifest, unchanged: set[str]) -> None:
        """Delete only files that are named after a source image, so that a user's other files survive."""
        managed_names = {
            name for source in (*previous.sources, *self._images) for name in (source, strip_suffix(source))
        }
        stale_names = managed_names - set(map(self._get_base_name, unchanged))
        for directory in self._list_paths(""):
            for path in list(directory.rglob("*")):
                parts = DERIVED_FILE.fullmatch(path.relative_to(directory).as_posix())
                names = {parts[1], parts[1] + (parts[2] or "")} if parts else set()
                if names & stale_names and path.is_file():
                    path.unlink()

    def _get_base_name(self, source: str) -> str:
        return strip_suffix(source) if self._stem_counts[strip_suffix(source).casefold()] == 1 else source

    def _get_filename(self, chip: Chip, format: Format) -> str:
        source = self._source_names[chip.path]
        return self._get_base_name(source) + chip.name.removeprefix(source) + format.suffixes[0]

    def _list_paths(self, file: str) -> list[Path]:
        lr_paths = (get_lr_path(self._directory, file, scale) for scale in self._scales)
        return [get_hr_path(self._directory, file), *lr_paths]

    def _find_complete_file(self, chip: Chip) -> str | None:
        files = (self._get_filename(chip, format) for format in (PNG, GEOTIFF))
        return next((file for file in files if all(map(Path.exists, self._list_paths(file)))), None)

    def _write_chip_files(self, loaded: LoadedChip) -> tuple[Chip, ManifestEntry | None]:
        chip, loaded = loaded.chip, loaded.select_highest_resolution()
        raster, metadata = loaded.hr, loaded.metadata
        self._reporter.advance(chip.window.area)
        if not raster.full_mask.any() or min(metadata.height, metadata.width) < max(self._scales):
            return chip, None
        file = self._get_filename(chip, select_lossless_format(raster, metadata))
        hr_path, *lr_paths = self._list_paths(file)
        if not hr_path.exists():
            write_chip(hr_path, raster, metadata)
        for scale, path in zip(self._scales, lr_paths, strict=True):
            if not path.exists():
                seed = derive_seed(self._config.seed, chip.name)
                lr = degrade_raster(raster, metadata, scale, self._degradation, seed)
                write_chip(path, lr, metadata.crop_and_scale(get_divisible_window(metadata, scale), Fraction(1, scale)))
        source = self._source_names[chip.path]
        return chip, ManifestEntry(file, source, "", metadata.height, metadata.width, len(metadata.bands))


def _get_file_signature(file: str) -> tuple[int, int]:
    """Return the size and modification time of `file`. A remote file gets the current time, so it counts as changed."""
    stat = Path(file).stat() if Path(file).exists() else None
    return (stat.st_size, stat.st_mtime_ns) if stat else (0, time.time_ns())
