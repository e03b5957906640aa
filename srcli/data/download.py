"""Downloads a named dataset into the cache. An interrupted download or extraction resumes on the next attempt."""

import bz2
import shutil
import tarfile
import zipfile
from collections.abc import Callable
from pathlib import Path, PurePosixPath
from urllib.parse import unquote

import pooch
import requests
import tenacity
from filelock import FileLock

from srcli.data.catalog import DatasetSpec, DatasetSplit, read_cowc_test_list, sample_cowc_names
from srcli.errors import Parameter, SrcliError
from srcli.formatting import format_quantity
from srcli.progress import Reporter

CACHE_VARIABLE = "SRCLI_CACHE"
RETRY_DELAYS = (1, 4, 15, 60)
"""Seconds before each retry, counted from the last request that received any bytes."""
TIMEOUT = 30


def download_dataset(name: str, spec: DatasetSpec, split: DatasetSplit, reporter: Reporter) -> Path:
    """Download and extract a dataset, unless it is already cached.

    Args:
        name: The dataset's name, which is also that of its cache directory.
        spec: Its URLs and checksums.
        split: The split that is needed.
        reporter: Receives progress.

    Returns:
        The directory of the extracted files.

    Raises:
        SrcliError: The dataset has no direct download, or a download failed.
    """
    if not spec.downloads:
        raise SrcliError(
            f"{name} has no direct download; get it from {spec.homepage} and pass its path with ", Parameter("data")
        )
    cache = pooch.utils.cache_location(pooch.os_cache("srcli"), env=CACHE_VARIABLE) / name
    cache.mkdir(parents=True, exist_ok=True)
    directory, temporary_directory = cache / split, cache / f".{split}"
    with FileLock(cache / ".lock"):
        if directory.exists():
            return directory
        reporter.log_message(f"Downloading {spec.title} into {cache}: {spec.download_size}. Terms: {spec.terms}")
        temporary_directory.mkdir(exist_ok=True)
        for url, checksum in spec.downloads.items():
            archive = cache / unquote(url.rpartition("/")[2])
            if (marker := temporary_directory / f".{archive.name}.unpacked").exists():
                continue
            member_filter = _build_member_filter(temporary_directory, split)
            try:
                # Extracting every image doubles the disk space that the archive needs.
                _download_archive(url, checksum, archive, 1.1 if member_filter else 2.1, reporter)
            except SrcliError as error:
                raise SrcliError(
                    f"could not download {url} ({error}); run the command again to resume, or use a local copy with ",
                    Parameter("dataset", name),
                    " and ",
                    Parameter("data", "DIR"),
                ) from error
            reporter.start_task(f"Extracting {archive.name}", None, "files")
            _extract_archive(archive, temporary_directory, member_filter or bool)
            marker.touch()
            archive.unlink()
        return temporary_directory.rename(directory)


def _download_archive(url: str, checksum: str, archive: Path, disk_space_factor: float, reporter: Reporter) -> None:
    """Download with range requests. Pooch would restart a download of gigabytes at every dropped connection."""
    partial_path = archive.with_name(f"{archive.name}.partial")
    retry = tenacity.Retrying(
        retry=tenacity.retry_if_exception(_is_transient),
        stop=tenacity.stop_after_attempt(len(RETRY_DELAYS) + 1),
        wait=tenacity.wait_chain(*map(tenacity.wait_fixed, RETRY_DELAYS)),
        reraise=True,
    )
    try:
        while not archive.exists():
            if retry(_resume_download, url, partial_path, disk_space_factor, reporter):
                partial_path.rename(archive)
    except requests.RequestException as error:
        cause = type(error).__name__ if error.response is None else f"HTTP {error.response.status_code}"
        raise SrcliError(cause) from error
    if not pooch.hashes.hash_matches(archive, checksum):
        archive.unlink()
        raise SrcliError(f"its checksum is not {checksum}")


def _is_transient(error: BaseException) -> bool:
    return isinstance(error, requests.RequestException) and (
        error.response is None or error.response.status_code >= 500 or error.response.status_code == 429
    )


def _resume_download(url: str, partial_path: Path, disk_space_factor: float, reporter: Reporter) -> bool:
    """Append to `partial_path`. Return True if it is complete, and False if the connection dropped after it grew."""
    partial_path.touch()
    initial_size = partial_path.stat().st_size
    headers = {"Accept-Encoding": "identity"} | ({"Range": f"bytes={initial_size}-"} if initial_size else {})
    with requests.get(url, headers=headers, stream=True, timeout=TIMEOUT) as response:
        if response.status_code == requests.codes.range_not_satisfiable:
            return True
        response.raise_for_status()
        offset = initial_size if response.status_code == requests.codes.partial_content else 0
        total = offset + int(response.headers.get("Content-Length", 0))
        if (required := disk_space_factor * total - offset) > (free := shutil.disk_usage(partial_path.parent).free):
            raise SrcliError(
                f"it needs {format_quantity(required, 'B')} and {partial_path.parent} has "
                f"{format_quantity(free, 'B')} free; free some space, or set {CACHE_VARIABLE} to another directory"
            )
        reporter.start_task(partial_path.stem, total or None, "B")
        reporter.advance(offset)
        try:
            with partial_path.open("ab" if offset else "wb") as file:
                for chunk in response.iter_content(1 << 16):
                    reporter.advance(file.write(chunk))
        except requests.RequestException:
            if partial_path.stat().st_size > initial_size:
                return False
            raise
    return True


def _build_member_filter(directory: Path, split: DatasetSplit) -> Callable[[str], bool] | None:
    """Select the 3,000 of COWC's 400,000 patches that a test needs. None means that every file is extracted."""
    if split != "test" or not (test_list := read_cowc_test_list(directory)):
        return None
    sample = sample_cowc_names({PurePosixPath(name).name for name in test_list})
    return lambda member: PurePosixPath(member).name in sample


def _extract_archive(archive: Path, directory: Path, member_filter: Callable[[str], bool]) -> None:
    if archive.suffix == ".zip":
        with zipfile.ZipFile(archive) as zipped:
            zipped.extractall(directory)
    elif archive.suffix == ".tbz":
        # The mode "r|bz2" would stop after the first of the streams that parallel compressors write.
        with bz2.open(archive) as stream, tarfile.open(fileobj=stream, mode="r|") as tar:
            members = (member for member in tar if member.isfile() and member_filter(member.name))
            tar.extractall(directory, members, filter="data")
    else:
        shutil.copy(archive, directory)
