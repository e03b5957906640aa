"""Trains `multi-date` on simulated dates, PROBA-V's training scenes, and real dates of which one is held out."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from pathlib import Path
from statistics import fmean

import torch
from joint_training import DEVICE, IS_GPU, PRECISION, JointTrainer, create_parser, find_chips
from torch import Tensor
from torch.nn import functional as F

from srcli.data.batch_random import BatchRandom
from srcli.evaluation import probav
from srcli.iterables import select_evenly
from srcli.matrix_filters import blur_masked
from srcli.models.architectures.drdan import DRDAN
from srcli.models.backends.reparameterization import compute_reparameterized_output
from srcli.models.backends.training import compute_features
from srcli.models.card import SCALES
from srcli.models.multi_date.detector_grids import DetectorGrids
from srcli.models.multi_date.registration import erode, estimate_flow
from srcli.models.registry import MULTI_DATE
from srcli.raster.readers.base import ReadOptions
from srcli.runtime.devices import use_mixed_precision
from srcli.training.augmentation import crop_border
from srcli.training.datamodule import Batch
from srcli.training.date_datamodule import build_date_batch, build_held_out_batch, simulate_date_batch
from srcli.training.date_losses import compute_date_loss, measure_date_errors
from srcli.training.date_simulation import MARGIN, DatePatches
from srcli.training.real_dates import RealDateSampler, load_date_windows
from srcli.training.recipes import RECIPES
from srcli.training.sampler import PatchSampler
from srcli.training.step import compute_power_penalty

PATCH_SIZE, BATCH_FACTOR = (48, 5) if IS_GPU else (32, 1)
PADDED_SIZE = PATCH_SIZE + 2 * MARGIN
SCALE = max(SCALES)
"""Dates are simulated at this scale. The targets of the others are area averages."""
PROBAV_FRAME_COUNT, PROBAV_VALIDATION_COUNT, VALIDATION_BATCH_COUNT = 12, 16, 4


class ProbavSampler:
    """Holds PROBA-V scenes on the device, with their clearest frames registered to the reference."""

    def __init__(self, directories: Sequence[Path]) -> None:
        self._fields = [torch.stack(field) for field in zip(*map(self._load_scene, directories), strict=True)]

    @staticmethod
    def _load_scene(directory: Path) -> list[Tensor]:
        scene = probav.ProbavScene.from_directory(directory)
        frames = scene.frames[:PROBAV_FRAME_COUNT]
        values, valid_mask, hr, hr_mask = (
            torch.stack([torch.from_numpy(getattr(raster, field).astype("float32")) for raster in rasters]).to(DEVICE)
            for rasters in (frames, [scene.reference])
            for field in ("data", "full_mask")
        )
        center = slice(probav.SCALE // 2, None, probav.SCALE)
        fixed, fixed_mask = blur_masked(hr, hr_mask, 1.3)[..., center, center], erode(hr_mask)[..., center, center]
        flow = estimate_flow(fixed, values, valid_mask * fixed_mask).nan_to_num()
        padding = (0,) * 7 + (PROBAV_FRAME_COUNT - len(frames),)
        return [*(F.pad(field, padding) for field in (values / 2**14, valid_mask, flow)), hr / 2**14, hr_mask]

    def sample(self, random: BatchRandom) -> Batch:
        """Return composites with the reference as their target. Without flips, the sensor's own blur is learned."""
        scenes = (random.uniform(shape=()) * len(self._fields[0])).long()
        corners = (random.uniform(shape=(2, 1)) * (self._fields[0].shape[-1] - PADDED_SIZE + 1)).long()

        def crop(field: Tensor, scale: int) -> Tensor:
            rows, columns = (corners * scale + torch.arange(PADDED_SIZE * scale, device=DEVICE)).unbind(1)
            return field[scenes[:, None, None], :, :, rows[:, :, None], columns[:, None]].permute(0, 3, 4, 1, 2)

        values, valid_mask, flow = (crop(field, 1).contiguous() for field in self._fields[:3])
        hr, hr_mask = (
            crop_border(crop(field, probav.SCALE)[:, 0], MARGIN * probav.SCALE) for field in self._fields[3:]
        )
        values = values.repeat(1, 1, 3, 1, 1)
        patches = DatePatches(values, valid_mask, DetectorGrids.from_pixel_grid(values), flow)
        batch = build_date_batch(patches, random.bernoulli(1), probav.SCALE)
        valid = hr_mask * F.interpolate(crop_border(valid_mask.amax(1), MARGIN), scale_factor=probav.SCALE)
        # The reference is from another day, and ESA's score ignores the difference in brightness.
        return batch._replace(target=hr + blur_masked(batch.target - hr, valid, 8 * probav.SCALE), valid=valid)


def load_real_dates(directories: Sequence[Path]) -> RealDateSampler:
    """Return a sampler of the time series in `directories`, each of which has one file for each date."""
    series = [[str(path) for path in sorted(directory.glob("*.tif"))] for directory in directories]
    return RealDateSampler(load_date_windows(series, ReadOptions()), DEVICE)


@cache
def build_averaging_matrix(size: int, output_size: int) -> Tensor:
    """Return the matrix that averages `size` pixels over the areas of `output_size`, through a finer grid."""
    fine = F.interpolate(torch.eye(size)[None, None], (size, 3 * size), mode="bicubic")[0]
    return F.adaptive_avg_pool1d(fine if size % output_size else torch.eye(size)[None], output_size)[0].to(DEVICE)


def rescale_batch(batch: Batch, scale: int) -> Batch:
    """Return `batch` with its high-resolution fields averaged to `scale`."""
    size, output_size = batch.target.shape[-1], scale * batch.inputs.shape[-1]
    if size == output_size:
        return batch
    matrix = build_averaging_matrix(size, output_size)
    fields = {name: matrix.T @ getattr(batch, name) @ matrix for name in ("target", "contrast", "offset")}
    return batch._replace(**fields, valid=F.interpolate(batch.valid.float(), output_size))


def predict(networks: dict[int, DRDAN], batch: Batch) -> tuple[dict[int, tuple[Tensor, Batch]], Tensor]:
    """Return the result and the batch at each scale that `batch` has a target for, and the trunk's features."""
    own_scale = batch.target.shape[-1] // batch.inputs.shape[-1]
    scales = SCALES if own_scale == SCALE else [own_scale]
    with use_mixed_precision(DEVICE, PRECISION):
        features = compute_features(networks[SCALE], batch.inputs, batch.dates)
        outputs = {scale: compute_reparameterized_output(networks[scale], batch.inputs, features) for scale in scales}
    batches = {scale: rescale_batch(batch, scale) for scale in scales}
    return {scale: (batches[scale].denormalize(outputs[scale].float()), batches[scale]) for scale in scales}, features


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("--probav", type=Path, required=True, help="the directory of PROBA-V's training scenes")
    parser.add_argument("--dates", type=Path, action="append", required=True, help="a directory of time series")
    parser.add_argument("--val-dates", type=Path, required=True, help="a directory of time series for validation")
    arguments = parser.parse_args()
    trainer = JointTrainer(arguments, RECIPES[MULTI_DATE])
    images, validation_images = (
        PatchSampler(find_chips(directory), DEVICE, 0, True, print) for directory in (arguments.data, arguments.val)
    )
    scenes = sorted(path.parent for path in arguments.probav.rglob("HR.png"))
    validation_scenes = select_evenly(scenes, PROBAV_VALIDATION_COUNT)

    def simulate(sampler: PatchSampler, date_count: int, reduction: float, random: BatchRandom) -> Batch:
        # Reduced, a photograph has fewer compression artifacts, and more edges for each pixel, as a satellite sees.
        patches = sampler.sample(round(PADDED_SIZE * SCALE * reduction), random)
        size = PADDED_SIZE * SCALE
        hr = F.interpolate(patches.hr, size, mode="bicubic", antialias=True)
        patches = patches._replace(hr=hr, valid=F.interpolate(patches.valid.float(), size))
        return simulate_date_batch(patches, SCALE, date_count, random)

    def hold_out(sampler: RealDateSampler, date_count: int, random: BatchRandom) -> Batch:
        return build_held_out_batch(sampler.sample(PADDED_SIZE, random, date_count), SCALE)

    def bind_loss(draw_batch: Callable[[BatchRandom], Batch], batch_size: int) -> Callable[[], Tensor]:
        def compute_loss() -> Tensor:
            with torch.no_grad():
                batch = draw_batch(BatchRandom(batch_size * BATCH_FACTOR, DEVICE))
            results, features = predict(trainer.networks, batch)
            losses = torch.stack([compute_date_loss(*pair) for pair in results.values()])
            return losses.mean() + compute_power_penalty(features)

        return compute_loss

    validation_images.load_pool(0)
    validation_dates = load_real_dates(sorted(arguments.val_dates.iterdir()))
    validation_sources = {
        "1 simulated": partial(simulate, validation_images, 1, 1.5),
        "6 simulated": partial(simulate, validation_images, 6, 1.5),
        "1 real": partial(hold_out, validation_dates, 2),
        "5 real": partial(hold_out, validation_dates, 6),
        "PROBA-V": ProbavSampler(validation_scenes).sample,
    }
    torch.manual_seed(0)
    validation = {
        name: [draw(BatchRandom(8, DEVICE)) for _ in range(VALIDATION_BATCH_COUNT)]
        for name, draw in validation_sources.items()
    }

    def validate(networks: dict[int, DRDAN]) -> dict[str, float]:
        gains: dict[str, list[float]] = {}
        for name, batches in validation.items():
            for batch in batches:
                for scale, (result, scaled) in predict(networks, batch)[0].items():
                    baseline, error = (measure_date_errors(x, scaled) for x in (scaled.upsample_bicubic(), result))
                    gains.setdefault(f"{name} x{scale}", []).append(20 * float((baseline / error).log10().mean()))
        return {name: fmean(values) for name, values in gains.items()}

    # Simulated patches have one, six or twelve dates, and real ones show one date or five.
    six, six_reduced = (bind_loss(partial(simulate, images, 6, reduction), 6) for reduction in (1, 1.6))
    one, twelve = bind_loss(partial(simulate, images, 1, 1.4), 10), bind_loss(partial(simulate, images, 12, 1.6), 3)
    frames = bind_loss(ProbavSampler([scene for scene in scenes if scene not in validation_scenes]).sample, 4)
    schedule = []
    for directory in arguments.dates:
        dates = load_real_dates(sorted(directory.iterdir()))
        real_five, real_one = bind_loss(partial(hold_out, dates, 6), 6), bind_loss(partial(hold_out, dates, 2), 8)
        schedule += [six_reduced, frames, real_five, one, six, frames, six_reduced, real_five, one, twelve, frames]
        schedule += [six_reduced, real_one]
    pixels_per_step = 3 * BATCH_FACTOR * (SCALE * PADDED_SIZE) ** 2
    trainer.run(schedule, lambda step: images.load_pool(step * pixels_per_step), validate)
    images.close()


if __name__ == "__main__":
    main()
