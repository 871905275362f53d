"""From the stream's columns to a batch on the trainer's device."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from retlab.config.settings import PretrainSettings
from retlab.data.augment_on_device import apply_transforms
from retlab.pretraining.objectives.base import Batch
from retlab.pretraining.objectives.catalogue import chosen_objectives
from retlab.pretraining.stream import SECOND, Columns

Targets = Mapping[str, NDArray[np.float32]]  # each teacher's features [photographs, C]
NOT_SENT = ("photograph", "epoch", "key")


class Batches:
    """Joins the teachers' features to the stream's rows, and finishes on the device what the stream left to it."""

    def __init__(self, settings: PretrainSettings, patch_size: int, targets: Targets, device: torch.device) -> None:
        self.settings, self.targets, self.device = settings, targets, device
        chosen = chosen_objectives(settings, patch_size)
        self._stages = [(objective.stage_on_device, term) for objective, term in chosen if objective.stage_on_device]
        self._copier = torch.cuda.Stream(device) if device.type == "cuda" else None

    def make(self, rows: Columns) -> Batch:
        arrays = {name: column for name, column in rows.items() if name not in NOT_SENT}
        arrays |= {name: features[rows["photograph"]] for name, features in self.targets.items()}
        batch = self._send(arrays)
        photographs = batch["image"]
        prefixes = ("", SECOND) if f"{SECOND}shuffled" in batch else ("",)
        for prefix in prefixes:
            if (transforms := batch.pop(f"{prefix}transform", None)) is not None:
                batch[f"{prefix}image"] = apply_transforms(photographs, transforms, self.settings.train.oversampling)
            batch[f"{prefix}visible"], batch[f"{prefix}masked"] = self._divided(batch.pop(f"{prefix}shuffled"))
        if self.settings.train.views_on_device:
            for stage, term in self._stages:
                batch |= stage(batch, term)
        return batch

    def _divided(self, shuffled: Tensor) -> tuple[Tensor, ...]:
        """Into the visible patches and the masked ones. Each has at least one."""
        patches = shuffled.shape[1]
        visible = round(patches * (1 - self.settings.model.mask_ratio))
        return tuple(shuffled.tensor_split([min(max(1, visible), patches - 1)], dim=1))

    def _send(self, arrays: dict[str, NDArray[Any]]) -> dict[str, Tensor]:
        """To a GPU, from pinned memory and on a stream of its own, so that the copy overlaps the step before."""
        if self._copier is None:
            return {name: torch.tensor(values, device=self.device) for name, values in arrays.items()}
        pinned = {name: torch.tensor(values).pin_memory() for name, values in arrays.items()}
        with torch.cuda.stream(self._copier):
            sent = {name: tensor.to(self.device, non_blocking=True) for name, tensor in pinned.items()}
        computing = torch.cuda.current_stream(self.device)
        computing.wait_stream(self._copier)
        for tensor in sent.values():
            tensor.record_stream(computing)  # or its memory could be reused while the step still reads it
        return sent
