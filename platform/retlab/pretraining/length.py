"""How many steps a run takes."""

from __future__ import annotations

from retlab.config.settings import TrainSettings

MOST_EPOCHS = 4
IMAGES_PER_CORE = 2400  # with which the default recipe takes under an hour, even where the CPU lacks bfloat16


def run_length(train: TrainSettings, photographs: int, cores: int | None) -> int:
    """`cores` train it, or None for GPUs. `auto` takes `MOST_EPOCHS`, or less where CPUs would be too slow.

    It follows from the hardware's size and not from a clock, so that the same command gives the same run.
    """
    steps_per_epoch = photographs // train.batch_size
    if train.steps:
        return train.steps
    if train.epochs != "auto":
        return train.epochs * steps_per_epoch
    wanted = MOST_EPOCHS * steps_per_epoch
    if cores is None:
        return wanted
    return min(wanted, max(1, cores * IMAGES_PER_CORE // train.batch_size))
