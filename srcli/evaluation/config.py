"""Validates the options of `srcli eval`, and builds the chips, predictors and evaluators that they describe."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from srcli.data.catalog import get_dataset_spec
from srcli.data.chips import Chip, LoadedChip, map_chips
from srcli.data.datasets import Dataset, PreparedDataset, open_dataset
from srcli.data.degradations import parse_degradation
from srcli.errors import Parameter, SrcliError, UsageError
from srcli.evaluation.evaluator import EVALUATION_CHIP_SIZE, Evaluation, Evaluator, get_save_directory, select_models
from srcli.evaluation.predictions import PredictionDirectory
from srcli.evaluation.protocol import is_8bit_rgb_or_gray
from srcli.inference.predictor import Predictor
from srcli.iterables import select_evenly
from srcli.models.card import SCALES
from srcli.models.registry import Model, is_weights_path
from srcli.progress import Reporter
from srcli.raster.readers.base import ReadOptions
from srcli.runtime.devices import select_device

ChipGroup = tuple[Dataset, list[Chip], list[int]]
"""A dataset, its chips, and the scales at which their low-resolution images have the same origin."""


@dataclass(frozen=True)
class EvaluationConfig:
    """The options of `srcli.evaluate`, which documents them."""

    data: list[Path]
    dataset: str | None
    coarse: list[Path]
    align: bool
    read_options: ReadOptions
    models: list[str]
    predictions: list[Path]
    scales: list[int]
    degradation: str | None
    network_alone: bool
    protocol: str | None
    data_range: float | None
    limit: int | None
    save: Path | None
    device: str
    precision: str
    stack: bool = False

    def evaluate(self, with_previews: bool, reporter: Reporter) -> Evaluation:
        """Score the models and predictions.

        Args:
            with_previews: Whether to render crops for a report.
            reporter: Receives progress and skipped images.

        Returns:
            The scores at every scale.

        Raises:
            UsageError: An option is invalid or would have no effect.
            SrcliError: No image can be scored.
        """
        # Validate these options before any download starts.
        models = select_models(self.models, self.scales)
        parse_degradation(self.degradation or "bicubic")
        select_device(self.device)
        for model in models if self.dataset == "aid" else ():
            if get_dataset_spec("aid").title in model.card.training_data:
                raise UsageError(
                    f"{model.label} was trained on AID, which has no test split; choose another ", Parameter("dataset")
                )
        has_explicit_scale = self.scales or any(map(is_weights_path, self.models))
        scales = sorted({model.scale for model in models}) if has_explicit_scale else []
        groups = list(self._group_chips(scales, reporter))
        scales = sorted(scale for *_, group_scales in groups for scale in group_scales)
        if self.predictions and len(scales) > 1:
            raise UsageError(Parameter("pred"), " needs exactly one ", Parameter("scale"), ", that of its images")
        models = select_models(self.models, scales)
        self._reject_unused_options(groups[0][1])
        self._validate_save_directories(models)
        evaluation = Evaluation()
        for dataset, chips, group_scales in groups:
            evaluator = Evaluator(
                dataset,
                [Predictor.load(model, self.device, self.precision) for model in models if model.scale in group_scales],
                None if dataset.pairing else self.degradation,
                self.protocol or "luma",
                [PredictionDirectory(directory, dataset, group_scales[0]) for directory in self.predictions],
                self.data_range,
                self.network_alone,
                # In other named datasets, a margin is part of the published benchmark.
                exclude_frames=self.dataset in (None, "cowc"),
                save_directory=self.save,
            )
            is_complete = self.dataset and len(chips) == get_dataset_spec(self.dataset).test_image_count
            evaluation += evaluator.score_chips(chips, self.dataset if is_complete else None, with_previews, reporter)
        return evaluation

    def _group_chips(self, scales: list[int], reporter: Reporter) -> Iterator[ChipGroup]:
        dataset = open_dataset(
            self.data, self.dataset, "test", reporter, self.read_options, self.coarse, stack=self.stack
        )
        if dataset.pairing:
            for scale in scales or [0]:
                pairing = replace(dataset.pairing, scale=scale or None, align=self.align)
                yield self._group_real_pairs(replace(dataset, pairing=pairing), reporter)
            return
        chips, synthetic_scales = self._select_chips(dataset, reporter), []
        for scale in scales or (dataset.manifest.scales if isinstance(dataset, PreparedDataset) else SCALES):
            uses_stored_degradation = self.degradation in (None, dataset.degradation)
            if replaced := uses_stored_degradation and dataset.find_replaced_lr_directory(scale, chips):
                reporter.log_message(
                    f"{replaced} differs from the {dataset.degradation} degradation; scoring its files as real pairs"
                )
                yield self._group_real_pairs(dataset.pair_with([replaced], scale, True, reporter), reporter)
            else:
                synthetic_scales.append(scale)
        if synthetic_scales:
            yield dataset, chips, synthetic_scales

    def _group_real_pairs(self, dataset: Dataset, reporter: Reporter) -> ChipGroup:
        chips = self._select_chips(dataset, reporter)
        assert chips[0].lr_source
        return dataset, chips, [chips[0].lr_source.scale]

    def _select_chips(self, dataset: Dataset, reporter: Reporter) -> list[Chip]:
        if not (chips := dataset.list_test_chips(EVALUATION_CHIP_SIZE, reporter.report_skipped)):
            raise SrcliError(f"{dataset.title} has no image that can be scored")
        return select_evenly(chips, self.limit)

    def _reject_unused_options(self, chips: list[Chip]) -> None:
        def is_8bit_image(loaded: LoadedChip) -> bool:
            return is_8bit_rgb_or_gray(loaded.select_highest_resolution().metadata)

        if not self.models and self.precision != "auto":
            raise UsageError(
                Parameter("precision"), " is for a model, and ", Parameter("pred"), " names existing images; omit it"
            )
        matches = (
            match for chip in chips for match in map_chips(is_8bit_image, [chip], lambda _: None, thread_count=1)
        )
        if self.protocol in ("luma", "rgb") and not any(matches):
            raise UsageError(
                Parameter("protocol", self.protocol),
                " is for 8-bit RGB or grayscale, and these images are neither; omit it, or select such bands with ",
                Parameter("bands"),
            )
        if self.data_range and not self.protocol and all(matches):
            raise UsageError(
                "8-bit RGB and grayscale have a peak of 255; ",
                Parameter("data_range"),
                " needs ",
                Parameter("protocol", "bands"),
            )

    def _validate_save_directories(self, models: list[Model]) -> None:
        directories = [get_save_directory(self.save, model).resolve() for model in models] if self.save else []
        if len(set(directories)) < len(directories):
            raise UsageError("two of the models would be saved under one name; rename a weights file")
        for directory in directories:
            for source in (path.resolve() for path in (*self.data, *self.coarse, *self.predictions)):
                if directory.is_relative_to(source) or source.is_relative_to(directory):
                    raise UsageError(
                        f"results in {directory} would mix with the inputs in {source}; choose another ",
                        Parameter("save"),
                    )
