"""The published datasets that `--dataset` names: their sources, license terms and splits."""

import hashlib
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, override

from srcli.errors import Parameter, SrcliError, UsageError
from srcli.raster.discovery import find_images

DatasetSplit = Literal["train", "test"]

PROBAV = "probav"
"""A test set with many frames for each reference, which `srcli.evaluation.probav` reads."""

HUB_URL = "https://huggingface.co/datasets"
COWC_URL = "https://gdo152.llnl.gov/cowc/download/cowc/datasets/patch_sets/detection"
COWC_TEST_LIST = "COWC_test_list_detection.txt"
COWC_SAMPLE_SIZE = 3000
SELF_EX_SR = "https://github.com/jbhuang0604/SelfExSR, in data/"

# Published directories contain downsampled copies and other methods' predictions next to the originals.
DERIVED_IMAGE = re.compile(r"(^|/|_)LR(_|\.|/|bic)|x[2348]\.\w+$|_SRF_\d_(?!HR)", re.IGNORECASE)


@dataclass(frozen=True)
class DatasetSpec:
    """The description of a published dataset."""

    title: str
    terms: str
    homepage: str
    test_image_count: int
    downloads: dict[str, str] = field(default_factory=dict)
    """The checksum of each archive, by URL."""
    download_size: str = ""
    split_directories: dict[DatasetSplit, str] = field(default_factory=dict)
    """The directory of each split in the published layout."""
    hr_directory: str = "image_SRF_2"
    """SelfExSR stores the originals once for each scale. This copy is the least cropped or downsampled."""

    def select_images(self, root: Path, split: DatasetSplit) -> dict[str, Path]:
        """Return the images of `split` in the local copy at `root`, by relative name.

        Raises:
            SrcliError: No image is known to belong to `split`.
        """
        images = {path.relative_to(root).as_posix(): path for path in find_images(root)}
        names = [name for name in images if not DERIVED_IMAGE.search(name)]
        names = [name for name in names if "image_SRF_" not in name or self.hr_directory in Path(name).parts]
        # BasicSR stores each image twice: uncropped, and in GTmod12 cropped like its low-resolution copies.
        names = [name for name in names if "GTmod12" in Path(name).parts] or names
        directories = {name: {root.resolve().name, *Path(name).parts} for name in names}
        other_directories = set(self.split_directories.values()) - {self.split_directories.get(split)}
        if in_directory := [name for name in names if self.split_directories.get(split) in directories[name]]:
            names = in_directory
        elif split == "train" and "train" in self.split_directories and other_directories:
            names = []
        else:
            names = [name for name in names if split == "train" or not other_directories & directories[name]]
        if not (names := self.filter_names(names, root, split)):
            raise SrcliError(
                f"{root} has no images that are known to be in the {split} split of {self.title}; point ",
                Parameter("data"),
                f" at a copy laid out as at {self.homepage}, or omit ",
                Parameter("dataset"),
                " to use all of its images",
            )
        return {name: images[name] for name in names}

    def filter_names(self, names: list[str], root: Path, split: DatasetSplit) -> list[str]:
        """Return those `names`, relative to `root`, that belong to `split`. Subclasses define splits by file name."""
        return names


class BenchmarkSpec(DatasetSpec):
    """A dataset that has only a test split."""

    def select_images(self, root: Path, split: DatasetSplit) -> dict[str, Path]:
        """Return the test images at `root`, or raise `UsageError` if `split` is `train`."""
        if split == "train":
            raise UsageError(
                f"{self.title} has only a test split; omit ", Parameter("dataset"), " to train on it anyway"
            )
        return super().select_images(root, split)


class UCMercedSpec(DatasetSpec):
    """In each class, images 00 to 49 are for training, as for the shipped weights, and 50 to 99 for testing."""

    @override
    def filter_names(self, names: list[str], root: Path, split: DatasetSplit) -> list[str]:
        first_digits = "0-4" if split == "train" else "5-9"
        return [name for name in names if re.search(rf"\D[{first_digits}]\d$", Path(name).stem)]


class Div2kSpec(DatasetSpec):
    """Images 0001 to 0800 are for training, and the validation images 0801 to 0900 for testing."""

    @override
    def filter_names(self, names: list[str], root: Path, split: DatasetSplit) -> list[str]:
        numbers = range(1, 801) if split == "train" else range(801, 901)
        return [name for name in names if Path(name).stem.isdecimal() and int(Path(name).stem) in numbers]


class CowcSpec(DatasetSpec):
    """The test split is a fixed sample of the detection task's test list. Patches not in the list are for training."""

    def filter_names(self, names: list[str], root: Path, split: DatasetSplit) -> list[str]:
        """Return those `names` that belong to `split`, by the test list under `root` or else by directory."""
        test_list = read_cowc_test_list(root)
        if test_list is None:
            test_names = {Path(name).name for name in names if "train" not in (root.resolve().name, *Path(name).parts)}
        else:
            test_names = {Path(name).name for name in test_list}
        if split == "train":
            return [name for name in names if Path(name).name not in test_names]
        sample = sample_cowc_names(test_names)
        return [name for name in names if Path(name).name in sample]


def read_cowc_test_list(root: Path) -> list[str] | None:
    """Return the file names in the COWC test list under `root`, or None if there is no list."""
    import bz2

    path = next(iter(sorted(root.rglob(f"{COWC_TEST_LIST}*"))), None)
    if path is None:
        return None
    text = bz2.decompress(path.read_bytes()) if path.suffix == ".bz2" else path.read_bytes()
    return [line.rsplit(maxsplit=1)[0] for line in text.decode("utf-8-sig").splitlines() if line.strip()]


def sample_cowc_names(file_names: set[str]) -> set[str]:
    """Return the `COWC_SAMPLE_SIZE` `file_names` with the lowest SHA-256, which no order or Python version changes."""
    return set(sorted(file_names, key=lambda name: hashlib.sha256(name.encode()).digest())[:COWC_SAMPLE_SIZE])


DATASET_SPECS = {
    "cowc": CowcSpec(
        "COWC (Mundhenk et al.)",
        "Published by Lawrence Livermore National Laboratory; each site's imagery keeps its provider's terms.",
        "https://gdo152.llnl.gov/cowc/",
        COWC_SAMPLE_SIZE,
        {
            f"{COWC_URL}/{COWC_TEST_LIST}.bz2": "md5:c6c2d0a78f12a2ad88b286b724a57c1a",
            f"{COWC_URL}/COWC_Detection_Toronto_ISPRS.tbz": "md5:11af24f43b198b0f13c8e94814008a48",
            f"{COWC_URL}/COWC_Detection_Selwyn_LINZ.tbz": "md5:22fd37a86961010f5d519a7da0e1fc72",
            f"{COWC_URL}/COWC_Detection_Potsdam_ISPRS.tbz": "md5:bf053545cc1915d8b6597415b746fe48",
            f"{COWC_URL}/COWC_Detection_Vaihingen_ISPRS.tbz": "md5:23945d5b22455450a938382ccc2a8b27",
            f"{COWC_URL}/COWC_Detection_Columbus_CSUAV_AFRL.tbz": "md5:f40522dc97bea41b10117d4a5b946a6f",
            f"{COWC_URL}/COWC_Detection_Utah_AGRC.tbz": "md5:195da7c9443a939a468c9f232fd86ee3",
        },
        download_size="about 20 GB and over an hour, one archive on disk at a time; a test keeps 3,000 patches",
    ),
    "nwpu": DatasetSpec(
        "NWPU VHR-10 (Cheng et al.)",
        "For research only.",
        f"{HUB_URL}/isaaccorley/vhr10",
        650,
        {
            f"{HUB_URL}/isaaccorley/vhr10/resolve/60ecc4be33609184e2224606858cd00b7daba8df/"
            "NWPU%20VHR-10%20dataset.zip": ("sha256:3e8c0299bad6b5d2b4d4034095c3581f50a02bc0dcb97fca70f6ad739f7cbf53")
        },
        download_size="about 75 MB",
        split_directories={"train": "negative image set", "test": "positive image set"},
    ),
    "ucmerced": UCMercedSpec(
        "UC Merced Land Use (Yang and Newsam)",
        "Public-domain USGS imagery.",
        f"{HUB_URL}/torchgeo/ucmerced",
        1050,
        {
            f"{HUB_URL}/torchgeo/ucmerced/resolve/7c5ef3454d9b1cccfa7ccde0c01fc8f00a45909a/UCMerced_LandUse.zip": (
                "sha256:06c539ef28703a58fb07bd2837991ac7c48b813b00bb12ac197efd813a18daeb"
            )
        },
        download_size="about 330 MB",
        split_directories={"train": "Images", "test": "Images"},
    ),
    "aid": DatasetSpec(
        "AID (Xia et al.)", "Google Earth imagery, for research.", "https://captain-whu.github.io/AID/", 10_000
    ),
    "div2k": Div2kSpec(
        "DIV2K (Agustsson and Timofte)", "For academic research.", "https://data.vision.ee.ethz.ch/cvl/DIV2K/", 100
    ),
    "set5": BenchmarkSpec("Set5", "For research.", SELF_EX_SR, 5, split_directories={"test": "Set5"}),
    "set14": BenchmarkSpec("Set14", "For research.", SELF_EX_SR, 14, split_directories={"test": "Set14"}),
    "b100": BenchmarkSpec("B100", "For research.", SELF_EX_SR, 100, split_directories={"test": "BSD100"}),
    "urban100": BenchmarkSpec(
        "Urban100", "For research.", SELF_EX_SR, 100, split_directories={"test": "Urban100"}, hr_directory="image_SRF_4"
    ),
    "manga109": BenchmarkSpec("Manga109", "For academic use, on application.", "http://www.manga109.org/", 109),
}


def get_dataset_spec(name: str) -> DatasetSpec:
    """Return the dataset called `name`, or raise `UsageError` if there is none."""
    if name == PROBAV:
        raise UsageError(f"{PROBAV} is only for `srcli eval`")
    if name not in DATASET_SPECS:
        raise UsageError(
            f"there is no dataset {name!r}; choose {', '.join([*DATASET_SPECS, PROBAV])}, or pass a directory with ",
            Parameter("data"),
        )
    return DATASET_SPECS[name]
