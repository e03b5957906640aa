"""The user's choice of model, device and precision. Torch is imported only when a scene is planned."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache
from typing import TYPE_CHECKING, Self

from srcli.errors import FatalError, Parameter, SrcliError, UsageError
from srcli.inference.tiling import ScaleFactor, select_model_chain
from srcli.models.registry import (
    BICUBIC,
    DEFAULT_MODEL,
    DEFAULT_SCALE,
    GUIDED,
    MULTI_DATE,
    Model,
    find_model,
    find_models,
)
from srcli.raster.metadata import RasterMetadata
from srcli.raster.readers.base import ReadOptions
from srcli.raster.sampling import WindowReader

if TYPE_CHECKING:
    from srcli.inference.native import NativeReader
    from srcli.inference.plan import ScenePlan
    from srcli.raster.readers.time_series import TimeSeriesReader

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class InferenceConfig:
    """The inference options that all scenes of a run share."""

    models: tuple[Model, ...]
    """One single-image or multi-date model at each of its scales, ascending."""
    guided_model: Model | None
    """The model for low-resolution bands that have guides. If None, those bands are interpolated."""
    default_scale: int
    device: str = "auto"
    precision: str = "auto"
    requires_guides: bool = False

    @classmethod
    def from_name(cls, model: str, device: str = "auto", precision: str = "auto", multi_date: bool = False) -> Self:
        """Return the configuration for the values of the options.

        Args:
            model: A name or weights path. A single-image model is paired with the default guided model, and a
                guided model with the default single-image model.
            device: A value of `--device`.
            precision: A value of `--precision`.
            multi_date: Whether the model must fuse dates. The default model then stands for the multi-date one.

        Raises:
            UsageError: The model does not exist, or takes one date although `multi_date` is set.
            SrcliError: Its file is invalid.
        """
        first, *_ = models = tuple(find_models(MULTI_DATE if multi_date and model == DEFAULT_MODEL else model))
        if multi_date and not first.takes_dates:
            raise UsageError(f"{first.name} takes one date; omit ", Parameter("model"), " or ", Parameter("multi_date"))
        if first.takes_guides:
            return cls(tuple(find_models(DEFAULT_MODEL)), first, 1, device, precision, requires_guides=True)
        guided_model = None if first.is_bicubic else find_model(GUIDED)
        return cls(models, guided_model, DEFAULT_SCALE if len(models) > 1 else first.scale, device, precision)

    @property
    def weights_paths(self) -> list[str]:
        """The weights files that a run may read."""
        return [str(model.path) for model in (*self.models, self.guided_model) if model and model.path]

    def adapt_read_options(self, options: ReadOptions) -> ReadOptions:
        """Return `options`, set to read the unselected bands that the networks need for the selected ones."""
        model = self.models[0]
        return replace(options, reads_context_bands=model.band_count in (1, 3) and not model.is_bicubic)

    def get_model_name(self, metadata: RasterMetadata, scale_factor: ScaleFactor) -> str:
        """Return the names, joined by "+", of the models that upscale a raster with `metadata` by `scale_factor`."""
        name = self.models[0].name
        if not (self.guided_model and has_lr_bands(metadata)):
            return name
        return f"{self.guided_model.name}+{name}" if max(scale_factor) > 1 else self.guided_model.name

    def build_plan(
        self,
        metadata: RasterMetadata,
        read: WindowReader,
        scale_factor: ScaleFactor,
        output: RasterMetadata,
        read_native: "NativeReader | None" = None,
        series: "TimeSeriesReader | None" = None,
    ) -> "ScenePlan":
        """Load the models that a scene needs, calibrate them on samples of it, and return its plan.

        Args:
            metadata: The input's metadata.
            read: Reads a window of the input.
            scale_factor: The ratio of the output grid to the input grid.
            output: The metadata of the whole output.
            read_native: Reads a window with each band on its native grid. Without it, tiles use `read`.
            series: The dates for a multi-date model, of which the input is the first or the composite.

        Raises:
            UsageError: The device or precision is invalid.
            FatalError: A model or the device cannot be loaded.
            SrcliError: The model does not suit this scene's bands.
        """
        from srcli.inference.fusion import DateFusion
        from srcli.inference.orthorectified import find_orthorectified_bands
        from srcli.inference.plan import ScenePlan
        from srcli.inference.predictor import Predictor
        from srcli.inference.sharpening import Sharpener
        from srcli.runtime.devices import select_device, select_precision

        @cache
        def load_predictors(factor: ScaleFactor) -> list[Predictor]:
            return list(map(load_predictor, select_model_chain(self.models, factor)))

        def load_predictor(model: Model) -> Predictor:
            with _escalate_to_fatal():
                return Predictor.load(model, self.device, self.precision)

        if self.requires_guides and not has_lr_bands(metadata):
            remedy = "give a ", Parameter("guide"), ", or choose another ", Parameter("model")
            raise SrcliError("has no low-resolution bands to sharpen; ", *remedy)
        predictors, sharpener = load_predictors(scale_factor), None
        if any(band.native_grid for band in metadata.bands):
            backend = load_predictor(self.guided_model).backend if self.guided_model else None
            sharpener = Sharpener(metadata, read, backend, backend is not None, keeps_context_bands=bool(predictors))
        with _escalate_to_fatal():
            device = predictors[0].device if predictors else select_device(self.device)
        if self.precision != "int8":
            # Validates the name even if no network is loaded.
            select_precision(self.precision, device)
        for predictor in predictors:
            logger.info("Backend of %s x%d: %s", predictor.model.name, predictor.scale, predictor.backend)
        fusion, first = None, predictors[0] if predictors else None
        if first and first.model.takes_dates:
            fusion = DateFusion.from_metadata(first, metadata, series)
        elif first and first.model.label == DEFAULT_MODEL and (bands := find_orthorectified_bands(metadata, read)):
            fusion = DateFusion(load_predictor(find_model(MULTI_DATE, first.scale)), None, bands)
        return ScenePlan(
            metadata,
            read,
            scale_factor,
            predictors,
            device,
            output,
            sharpener,
            read_native=read_native,
            fusion=fusion,
            load_predictors=load_predictors,
        )

    def describe_plan(self, plan: "ScenePlan") -> str:
        """Return the models and device of `plan`, such as "drdan x2, x3 on cpu.", and any notice of a fallback."""
        if not plan.predictors:
            return f"{self.guided_model.name if self.guided_model and plan.sharpener else BICUBIC} on {plan.device}"
        scales = ", ".join(f"x{model.scale}" for model in plan.chain)
        description = f"{plan.chain[0].name} {scales} on {plan.device}"
        if plan.fusion and not plan.chain[0].takes_dates:
            description += f", with {MULTI_DATE} for the bands that show their detector grid"
        return f"{description}. {plan.predictors[-1].backend.notice}".strip()


def has_lr_bands(metadata: RasterMetadata) -> bool:
    """Return whether a continuous output band has larger pixels than the grid of `metadata`."""
    return any(band.pixel_area > 1 and band.is_continuous for band in metadata.output_metadata.bands)


@contextmanager
def _escalate_to_fatal() -> Iterator[None]:
    """Raise errors that do not depend on the input as FatalError, so that a batch stops."""
    try:
        yield
    except UsageError:
        raise
    except SrcliError as error:
        raise FatalError(error.message) from error
