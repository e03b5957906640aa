"""The public interface: `srcli.prepare`."""

from typing import Annotated

from srcli.api import options
from srcli.api.arguments import to_list, to_local_paths, to_output_directory
from srcli.api.options import Option, PathLike, Paths
from srcli.api.signatures import public_function
from srcli.errors import UsageError
from srcli.models.card import SCALES
from srcli.models.registry import validate_scale
from srcli.progress import Record, Reporter


@public_function
def prepare(
    sources: Annotated[Paths, Option("Directories, images and scenes.", metavar="SOURCE", is_argument=True)],
    output: Annotated[PathLike, Option("The directory of the prepared set.", "-o", metavar="DIR")],
    *,
    scale: options.ModelScales = None,
    degradation: options.Degradation = None,
    chip: Annotated[int, Option("The size in pixels of the chips cut from a scene.", minimum=24, maximum=4096)] = 480,
    val_share: Annotated[
        float, Option("The fraction of images held out for validation.", minimum=0, maximum=0.9)
    ] = 0.1,
    seed: Annotated[int, Option("The random seed of the split and the degradations.")] = 0,
    stack: options.StackDirectories = False,
    nodata: options.Nodata = None,
    labels: options.Labels = None,
    progress: options.ProgressHandler = None,
) -> Record:
    """Convert imagery to lossless high- and low-resolution pairs, split into training and validation sets.

    Returns:
        A dict with the keys `output`, `scales`, `degradation`, `training_images` and `validation_images`.

    Raises:
        UsageError: An argument is invalid, or `sources` is empty.
        SrcliError: The sources have no usable image, or `output` cannot be written.
    """
    from srcli.data.prepare import PrepareConfig, prepare_dataset

    if not (paths := to_local_paths("sources", sources)):
        raise UsageError("there is nothing to prepare; name a directory, an image or a scene")
    directory = to_output_directory("output", output)
    scales = list(map(validate_scale, to_list(scale) or SCALES))
    config = PrepareConfig(scales, degradation or "bicubic", chip, val_share, seed, nodata, labels)
    manifest = prepare_dataset(paths, directory, config, Reporter(progress), stack)
    validation_count = sum(entry.split == "val" for entry in manifest.entries)
    return {
        "output": str(directory),
        "scales": manifest.scales,
        "degradation": manifest.degradation,
        "training_images": len(manifest.entries) - validation_count,
        "validation_images": validation_count,
    }
