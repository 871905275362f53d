"""How much memory a pass takes, and so into how many passes a batch must be split."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from retlab.config.settings import PretrainSettings, TrainSettings
from retlab.encoders.encoder import Encoder
from retlab.encoders.precision import autocast
from retlab.errors import UserError
from retlab.pretraining.sample import sample_step

GIB = 2**30
BYTES_PER_TRAINED_WEIGHT = 20  # its gradient, Adam's two moments, DDP's bucket, and the copy that is exported
RESERVED_GIB = 1.5  # CUDA's and NCCL's own
MARGIN = 1.15  # for a backward pass's temporaries, and for gaps between blocks


@dataclass(frozen=True)
class MemoryUse:
    """The GiB that a worker needs whatever its pass holds, and those for each photograph in it."""

    fixed: float
    per_photograph: float

    def of_pass(self, photographs: int) -> float:
        return self.fixed + photographs * self.per_photograph


def weigh(settings: PretrainSettings, dtype: torch.dtype, start: Encoder, teachers: Mapping[str, Encoder]) -> MemoryUse:
    """From the tensors that autograd keeps of two small passes on the CPU, so that it holds for any objective."""
    cpu, kept = torch.device("cpu"), []
    storages: dict[int, torch.UntypedStorage] = {}

    def keep(tensor: Tensor) -> Tensor:
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor.detach()

    with torch.random.fork_rng(devices=[]):
        model, batch = sample_step(settings, cpu, 3, start, teachers)
        for count in (2, 3):
            storages.clear()
            with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor), autocast(cpu, dtype):
                model({name: column[:count].clone() for name, column in batch.items()})
            kept.append(sum(storage.nbytes() for storage in storages.values()))
    per_photograph = kept[1] - kept[0]
    per_pass = kept[0] - 2 * per_photograph
    weights = sum(parameter.nbytes for parameter in model.parameters())
    trained = sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)
    fixed = weights + trained * BYTES_PER_TRAINED_WEIGHT + per_pass
    return MemoryUse(RESERVED_GIB + fixed / GIB, MARGIN * per_photograph / GIB)


def fitting_accumulation(train: TrainSettings, workers: int, use: MemoryUse, available: float, least: int = 1) -> int:
    """The fewest passes that fit in `available` GiB, of at least two photographs, shared evenly by the workers."""
    for passes in range(max(least, train.accumulation), max(train.batch_size // 2, 1) + 1):
        each, left_over = divmod(train.batch_size, passes * workers)
        if not left_over and use.of_pass(each) <= available:
            return passes
    raise UserError(
        f"No even split of a batch of {train.batch_size} fits in {available:.1f} GiB on each of {workers} GPUs. "
        f"The model takes {use.fixed:.1f} GiB, and each photograph {use.per_photograph:.2f}. Choose a smaller model "
        "or image size, a batch with more divisors, or larger GPUs."
    )
