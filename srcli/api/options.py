"""The declaration of an option, and the options that several functions share.

An option is one parameter of a public function, annotated with `Option`. Its validation, its entry in the docstring,
its command-line flag and both reference pages are derived from that parameter, so adding an option changes no other
file. The types map to the command line as follows: `bool` is a switch, `bool | None` is a `--name/--no-name` pair, and
a union that includes `Iterable` is repeatable.
"""

import os
from collections.abc import Iterable
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, Annotated, Any

from srcli.models.card import MAX_SCALE
from srcli.progress import ProgressCallback

if TYPE_CHECKING:
    from numpy.typing import DTypeLike
else:
    # NumPy is too slow to import for `srcli --help`.
    DTypeLike = Any


@dataclass(frozen=True)
class Option:
    """What a parameter's name, type and default do not say about it.

    Attributes:
        help: The description. Another parameter's name in backquotes is shown as a flag on the command line.
        short_flag: A one-letter flag, such as `-o`.
        metavar: The placeholder for the value in `--help`.
        is_argument: Whether the command takes it as a positional argument.
        is_python_only: Whether the command omits it.
        cli_type: The type on the command line, where it does not follow from the annotation.
        minimum: The smallest valid number.
        maximum: The largest valid number.
        allows_nonfinite: Whether NaN and infinity are valid.
    """

    help: str
    short_flag: str | None = None
    _: KW_ONLY
    metavar: str | None = None
    is_argument: bool = False
    is_python_only: bool = False
    cli_type: object = None
    minimum: float | None = None
    maximum: float | None = None
    allows_nonfinite: bool = False


PathLike = str | os.PathLike[str]
Paths = PathLike | Iterable[PathLike]
BandNames = int | str | Iterable[int | str]

ModelName = Annotated[
    PathLike, Option("A name that `srcli models` lists, or a .safetensors, .pth or .onnx file.", "-m", metavar="MODEL")
]
ModelScale = Annotated[int | None, Option("2, 3 or 4. Default: 2, or the scale of a weights file.", "-s")]
ModelScales = Annotated[int | Iterable[int] | None, Option("2, 3 or 4. Default: all three.", "-s")]
OutputScale = Annotated[
    float | None,
    Option(
        "The scale factor. Default: 2, the scale of a weights file, or 1 for bands of mixed resolutions.",
        "-s",
        minimum=1,
        maximum=MAX_SCALE,
    ),
]
Resolution = Annotated[
    float | str | None,
    Option(
        "The output pixel size, instead of `scale`: in the output CRS's units, or in meters as in 2.5m.",
        metavar="SIZE",
        cli_type=str,
    ),
]
DataType = Annotated[
    DTypeLike | None,
    Option("The output data type, such as float32. Default: the input's.", metavar="TYPE", cli_type=str),
]
Bands = Annotated[
    BandNames | None,
    Option("The bands to read, in order: numbers from 1, or descriptions.", metavar="BAND,...", cli_type=str),
]
Guides = Annotated[Paths | None, Option("A higher-resolution image of the same area to sharpen with.", metavar="IMAGE")]
Stack = Annotated[bool, Option("Read the inputs as the bands of one image.")]
StackDirectories = Annotated[bool, Option("Read the files of each directory as the bands of one image.")]
NativeResolution = Annotated[
    float | None,
    Option(
        "The input's pixel size before it was upsampled, in the CRS's units. Default: detected from repeated pixels.",
        metavar="SIZE",
        minimum=0,
    ),
]
Nodata = Annotated[float | None, Option("A nodata value that the input does not declare.", allows_nonfinite=True)]
ClassBands = Annotated[
    BandNames | None,
    Option("The number or description of a categorical band, such as classes or bit flags.", metavar="BAND"),
]
Labels = Annotated[
    bool | None,
    Option("Whether the values are categorical, and so never interpolated. Default: detected from a sample."),
]
Data = Annotated[
    Paths | None,
    Option("An image directory, a scene or a prepared set; with `dataset`, a local copy of it.", metavar="PATH"),
]
DatasetName = Annotated[
    str | None,
    Option("A public dataset: cowc, nwpu, ucmerced, aid, div2k, set5, set14, b100, urban100, manga109 or probav."),
]
LrImages = Annotated[
    Paths | None, Option("Real low-resolution images, matched to `data` by name or by extent.", metavar="PATH")
]
NoAlign = Annotated[bool, Option("With `coarse`: do not correct the shift, gain and offset of each pair.")]
Degradation = Annotated[
    str | None,
    Option(
        "How low-resolution images are synthesized: bicubic, box, blur, noise, jpeg, nearest or sensor. "
        "Parameters follow a colon, as in blur:mtf=0.2,noise=1."
    ),
]
Report = Annotated[PathLike | None, Option("Write a self-contained HTML report to this file.", metavar="FILE")]
Device = Annotated[str, Option("auto, cpu, cuda, cuda:N or mps.")]
Precision = Annotated[str, Option("auto (the fastest that preserves quality), fp32, fp16, bf16 or int8.")]
Threads = Annotated[
    int | None,
    Option("The number of CPU cores to use. Default: all.", minimum=1, maximum=1024),
]
Distributed = Annotated[
    bool, Option("Share the work among the ranks that torchrun started, as the command does.", is_python_only=True)
]
ProgressHandler = Annotated[
    ProgressCallback | None,
    Option("Called with each `Progress`, from any thread but never concurrently.", is_python_only=True),
]
