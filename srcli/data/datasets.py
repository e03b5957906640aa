"""Opens what `--data`, `--dataset` and `--coarse` refer to: image files, a named dataset or a prepared one."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from srcli.data.catalog import DatasetSplit, get_dataset_spec
from srcli.data.chips import Chip, LoadedChip, SkipCallback, index_images, list_chips, map_chips
from srcli.data.degradations import degrade_raster, parse_degradation
from srcli.data.lr_copies import reject_lr_copies
from srcli.data.manifest import Manifest, get_hr_path, get_lr_path, read_manifest
from srcli.data.pairing import REAL_PAIRS, PairMatcher, separate_hr_and_lr
from srcli.errors import Parameter, SrcliError, UsageError, prefix_errors
from srcli.progress import Reporter
from srcli.raster.factory import open_raster
from srcli.raster.readers.base import DEFAULT_READ_OPTIONS, ReadOptions
from srcli.raster.windows import Window
from srcli.storage import derive_seed

MAX_ROUNDING_MISMATCH = 0.02
"""The fraction of a low-resolution chip's values that another machine may round differently."""


@dataclass(frozen=True)
class Dataset:
    """High-resolution images by name, with their license terms and any real low-resolution images."""

    title: str
    images: dict[str, Path]
    terms: str = "Not stated."
    read_options: ReadOptions = DEFAULT_READ_OPTIONS
    pairing: PairMatcher | None = None

    @property
    def degradation(self) -> str | None:
        """The degradation that the dataset prescribes, if any; `REAL_PAIRS` for real pairs."""
        return REAL_PAIRS if self.pairing else None

    def list_test_chips(self, chip_size: int, on_skip: SkipCallback) -> list[Chip]:
        """Return the chips to score, at most `chip_size` pixels wide. `on_skip` gets unusable images."""
        return self._list_chips(self.images, chip_size, on_skip)

    def split_chips(self, chip_size: int, on_skip: SkipCallback) -> tuple[list[Chip], list[Chip]]:
        """Return training and any validation chips, at most `chip_size` wide. `on_skip` gets unusable images."""
        return self.list_test_chips(chip_size, on_skip), []

    def get_seed(self, chip: Chip) -> int:
        """Return the seed of a random degradation of `chip`."""
        return derive_seed(0, chip.name)

    def pair_with(self, lr_sources: Sequence[Path], scale: int | None, align: bool, reporter: Reporter) -> "Dataset":
        """Pair the images with real low-resolution images.

        Args:
            lr_sources: The low-resolution files and directories.
            scale: Their downsampling factor; None infers it from the images.
            align: Whether to correct each high-resolution image's shift, gain and offset.
            reporter: Receives progress and unmatched images.

        Returns:
            A copy of the dataset, without any low-resolution images that were among its own.
        """
        hr_images, lr_images = separate_hr_and_lr(self.images, lr_sources)
        return replace(self, images=hr_images, pairing=PairMatcher(lr_images, scale, align, reporter))

    def find_replaced_lr_directory(self, scale: int, chips: Sequence[Chip]) -> Path | None:
        """Return the xN/ directory for `scale` if a user replaced its file for any of `chips`, or None."""
        return None

    def _list_chips(self, images: dict[str, Path], chip_size: int, on_skip: SkipCallback) -> list[Chip]:
        if self.pairing:
            return self.pairing.list_chips(images, self.images, chip_size, self.read_options) if images else []
        return list_chips(images, chip_size, on_skip, self.read_options)


@dataclass(frozen=True, kw_only=True)
class PreparedDataset(Dataset):
    """A directory that `srcli prepare` wrote."""

    directory: Path
    manifest: Manifest

    @property
    def degradation(self) -> str:
        """The manifest's degradation, or `REAL_PAIRS` for real pairs."""
        return super().degradation or self.manifest.degradation

    def list_test_chips(self, chip_size: int, on_skip: SkipCallback) -> list[Chip]:
        """Return the validation chips, since a model may have trained on the rest; without a split, all chips.

        Only real pairs use `chip_size` and `on_skip`.
        """
        return self._list_split("val", chip_size, on_skip) or self._list_split("train", chip_size, on_skip)

    def split_chips(self, chip_size: int, on_skip: SkipCallback) -> tuple[list[Chip], list[Chip]]:
        """Return the manifest's training and validation chips. Only real pairs use `chip_size` and `on_skip`."""
        return self._list_split("train", chip_size, on_skip), self._list_split("val", chip_size, on_skip)

    def get_seed(self, chip: Chip) -> int:
        """Return the seed with which `prepare` degraded `chip`."""
        entry = self.manifest.entries_by_file[chip.name]
        return derive_seed(self.manifest.seed, entry.source + entry.position)

    def find_replaced_lr_directory(self, scale: int, chips: Sequence[Chip]) -> Path | None:
        """Return the directory for `scale` if its file for any of `chips` differs from the degradation's result."""
        degradation = parse_degradation(self.manifest.degradation)

        def is_replaced(loaded: LoadedChip) -> bool:
            path = get_lr_path(self.directory, loaded.chip.name, scale)
            if not path.exists():
                return any(other.stem == path.stem for other in path.parent.glob("*"))
            expected = degrade_raster(loaded.hr, loaded.metadata, scale, degradation, self.get_seed(loaded.chip))
            with prefix_errors(path), open_raster(path, loaded.chip.read_options) as reader:
                stored = reader.read().data
            if stored.shape != expected.data.shape:
                return True
            is_close = np.isclose(stored, expected.data, rtol=1e-5 * (stored.dtype.kind == "f"), atol=0)
            return bool(1 - (is_close | ~expected.full_mask).mean() > MAX_ROUNDING_MISMATCH)

        if self.pairing or scale not in self.manifest.scales:
            return None
        continuous_chips = (replace(chip, read_options=ReadOptions(labels=False)) for chip in chips)
        has_replaced_file = any(map_chips(is_replaced, continuous_chips, lambda _: None))
        return get_lr_path(self.directory, "", scale) if has_replaced_file else None

    def _list_split(self, split: str, chip_size: int, on_skip: SkipCallback) -> list[Chip]:
        entries = [entry for entry in self.manifest.entries if entry.split == split]
        if self.pairing:
            return self._list_chips({entry.file: self.images[entry.file] for entry in entries}, chip_size, on_skip)
        return [
            Chip(
                self.images[entry.file],
                entry.file,
                Window(0, 0, entry.height, entry.width),
                entry.bands,
                self.read_options,
            )
            for entry in entries
        ]


def open_dataset(
    sources: Sequence[Path],
    dataset_name: str | None,
    split: DatasetSplit,
    reporter: Reporter,
    read_options: ReadOptions = DEFAULT_READ_OPTIONS,
    lr_sources: Sequence[Path] = (),
    scale: int | None = None,
    align: bool = True,
    stack: bool = False,
) -> Dataset:
    """Open a dataset, downloading it if it is named and `sources` is empty.

    Args:
        sources: Image files and directories, one prepared dataset, or a local copy of `dataset_name`.
        dataset_name: A key of `DATASET_SPECS`, or None.
        split: Which images of a named dataset to use.
        reporter: Receives progress and skipped images.
        read_options: How to read the images.
        lr_sources: Real low-resolution images to pair with the dataset's.
        scale: The downsampling factor of `lr_sources`; None infers it.
        align: Whether to correct the shift, gain and offset of real pairs.
        stack: Whether the files of each directory are the bands of one image.

    Returns:
        The dataset.

    Raises:
        UsageError: The arguments conflict, or `sources` mixes high- and low-resolution images.
        SrcliError: There are no images, a prepared dataset is incomplete, or the download failed.
    """
    if stack and (dataset_name or lr_sources):
        raise UsageError(
            "give ", Parameter("stack"), " or ", Parameter("dataset" if dataset_name else "coarse"), ", not both"
        )
    if dataset_name:
        dataset = _open_named_dataset(dataset_name, sources, split, reporter, read_options)
    elif not sources:
        raise UsageError(
            "pass a dataset name with ", Parameter("dataset"), ", or a directory of images with ", Parameter("data")
        )
    elif any(map(read_manifest, sources)):
        dataset = _open_prepared_dataset(sources, read_options)
    else:
        images = _exclude_guides(index_images(sources, stack=stack), read_options)
        dataset = Dataset(_format_title(sources), images, read_options=read_options)
    if lr_sources:
        dataset = dataset.pair_with(lr_sources, scale, align, reporter)
    if not isinstance(dataset, PreparedDataset):
        reject_lr_copies(dataset.images, read_options)
    return dataset


def _exclude_guides(images: dict[str, Path], read_options: ReadOptions) -> dict[str, Path]:
    """Remove the guides from `images`: a guide is usually in the same directory as the image it sharpens."""
    guides = {Path(name).resolve() for name in read_options.guide}
    if remaining := {name: path for name, path in images.items() if path.resolve() not in guides}:
        return remaining
    raise UsageError(
        "the only image is the ", Parameter("guide"), "; pass the low-resolution image with ", Parameter("data")
    )


def _format_title(sources: Sequence[Path]) -> str:
    return ", ".join(source.resolve().name for source in sources)


def _open_prepared_dataset(sources: Sequence[Path], read_options: ReadOptions) -> PreparedDataset:
    directory, manifest = sources[0], read_manifest(sources[0])
    if len(sources) > 1 or not manifest:
        raise UsageError("a prepared set cannot be mixed with other data; prepare them together")
    if not manifest.is_complete:
        raise SrcliError(f"{directory} is only partly prepared; run the same `srcli prepare` again")
    images = {entry.file: get_hr_path(directory, entry.file) for entry in manifest.entries}
    # `prepare` detected categorical bands on the whole scene. Detection would misclassify a constant chip.
    return PreparedDataset(
        _format_title(sources),
        images,
        read_options=replace(read_options, labels=False),
        directory=directory,
        manifest=manifest,
    )


def _open_named_dataset(
    name: str, sources: Sequence[Path], split: DatasetSplit, reporter: Reporter, read_options: ReadOptions
) -> Dataset:
    spec = get_dataset_spec(name)
    if len(sources) > 1 or (sources and not sources[0].is_dir()):
        raise UsageError(
            "with ", Parameter("dataset"), ", ", Parameter("data"), f" must be one directory that contains {name}"
        )
    if sources and read_manifest(sources[0]):
        raise UsageError(f"{sources[0]} is a prepared set; omit ", Parameter("dataset"))
    if not sources:
        from srcli.data.download import download_dataset

        sources = [download_dataset(name, spec, split, reporter)]
    images, title = spec.select_images(sources[0], split), spec.title
    if split == "test" and len(images) != spec.test_image_count:
        title = f"{_format_title(sources)} (not the {spec.test_image_count:,} test images of {title})"
    return Dataset(title, images, spec.terms, read_options)
