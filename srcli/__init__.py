"""Super-resolution for aerial and satellite imagery."""

from srcli.api.arrays import upscale_array
from srcli.api.check import check
from srcli.api.evaluate import evaluate
from srcli.api.models import export, list_models, load_network
from srcli.api.prepare import prepare
from srcli.api.train import curves, train
from srcli.api.upscale import upscale
from srcli.errors import BatchError, FatalError, SrcliError, UsageError
from srcli.progress import Progress
from srcli.version import __version__

__all__ = [
    "BatchError",
    "FatalError",
    "Progress",
    "SrcliError",
    "UsageError",
    "__version__",
    "check",
    "curves",
    "evaluate",
    "export",
    "list_models",
    "load_network",
    "prepare",
    "train",
    "upscale",
    "upscale_array",
]
