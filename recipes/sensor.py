"""Fine-tunes `sensor` or `sensor-lite` on the `sensor` mix of degradations."""

from functools import partial

import torch
from joint_training import DEVICE, IS_GPU, PRECISION, JointTrainer, create_parser, find_chips
from torch import Tensor

from srcli.data.batch_random import BatchRandom
from srcli.data.degradations import DEGRADATIONS, FILTER_RADIUS
from srcli.models.architectures.drdan import DRDAN
from srcli.models.backends.training import run_training_forward
from srcli.models.card import SCALES
from srcli.runtime.devices import use_mixed_precision
from srcli.training.augmentation import crop_border, make_pairs
from srcli.training.datamodule import Batch
from srcli.training.patches import normalize_pairs
from srcli.training.recipes import RECIPES
from srcli.training.sampler import PatchSampler
from srcli.training.step import compute_power_penalty

RECIPE = RECIPES["robust"]
BATCH_SIZE, PATCH_SIZE = RECIPE.get_batch_and_patch_size(IS_GPU)


@torch.no_grad()
def draw_batch(sampler: PatchSampler, scale: int, degradation: str, augment: bool) -> Batch:
    random = BatchRandom(BATCH_SIZE, DEVICE)
    patches = sampler.sample((PATCH_SIZE + 2 * FILTER_RADIUS) * scale, random)
    lr, hr, is_rgb = make_pairs(patches, scale, DEGRADATIONS[degradation], random, augment)
    return normalize_pairs(lr, hr, crop_border(patches.valid, FILTER_RADIUS * scale), is_rgb)


def predict(network: DRDAN, batch: Batch) -> tuple[Tensor, Tensor]:
    """Return the result in the units of the target, and the last block's features."""
    with use_mixed_precision(DEVICE, PRECISION):
        output, features = run_training_forward(network, batch.inputs, allow_reparameterization=True)
    return batch.denormalize(output.float()), features


def measure_gain(network: DRDAN, batch: Batch) -> float:
    """Return the mean gain over bicubic in dB."""
    results = batch.upsample_bicubic(), predict(network, batch)[0]
    baseline, error = ((result - batch.target).square().mean((1, 2, 3)) + 1e-9 for result in results)
    return 10 * float((baseline / error).log10().mean())


def main() -> None:
    arguments = create_parser(__doc__).parse_args()
    trainer = JointTrainer(arguments, RECIPE)
    images, validation_images = (
        PatchSampler(find_chips(directory), DEVICE, 0, True, print) for directory in (arguments.data, arguments.val)
    )
    validation_images.load_pool(0)
    validation = {
        (degradation, scale): draw_batch(validation_images, scale, degradation, degradation in ("ortho", "sensor"))
        for degradation in ("bicubic", "blur", "ortho", "sensor")
        for scale in SCALES
    }

    def compute_loss(scale: int) -> Tensor:
        batch = draw_batch(images, scale, "sensor", augment=True)
        result, features = predict(trainer.networks[scale], batch)
        return RECIPE.loss(result, batch) + compute_power_penalty(features)

    def validate(networks: dict[int, DRDAN]) -> dict[str, float]:
        return {f"{name} x{scale}": measure_gain(networks[scale], batch) for (name, scale), batch in validation.items()}

    pixels_per_step = BATCH_SIZE * (3 * PATCH_SIZE) ** 2
    schedule = [partial(compute_loss, scale) for scale in SCALES]
    trainer.run(schedule, lambda step: images.load_pool(step * pixels_per_step), validate)
    images.close()


if __name__ == "__main__":
    main()
