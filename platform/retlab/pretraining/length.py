"""How many steps a run takes."""

from __future__ import annotations

from retlab.config.settings import TrainSettings
from retlab.encoders.precision import cpu_has_bfloat16

MOST_EPOCHS = 4
# With these, the default recipe takes under an hour.
IMAGES_PER_CORE, IMAGES_PER_BFLOAT16_CORE = 2400, 4800


def run_length(train: TrainSettings, photographs: int, cores: int | None) -> int:
    """`cores` train it, or None for GPUs. `auto` takes `MOST_EPOCHS`, or less where CPUs would be too slow.

    It follows from the hardware and not from a clock, so that the same command gives the same run.
    """
    steps_per_epoch = photographs // train.batch_size
    if train.steps:
        return train.steps
    if train.epochs != "auto":
        return train.epochs * steps_per_epoch
    wanted = MOST_EPOCHS * steps_per_epoch
    if cores is None:
        return wanted
    images = cores * (IMAGES_PER_BFLOAT16_CORE if cpu_has_bfloat16() else IMAGES_PER_CORE)
    return min(wanted, max(1, images // train.batch_size))
