"""From the stream's columns to a batch on the trainer's device."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from retlab.config.settings import PretrainSettings
from retlab.data.augment_on_device import apply_views
from retlab.frequency.on_device import token_scores, top_tokens
from retlab.pretraining.model import Batch
from retlab.pretraining.stream import Columns

SENT = ("image", "shuffled", "high_frequency", "view")


class Batches:
    def __init__(
        self, settings: PretrainSettings, patch_size: int, auxiliary: NDArray[np.float32] | None, device: torch.device
    ) -> None:
        self.settings, self.patch_size, self.auxiliary, self.device = settings, patch_size, auxiliary, device
        self._copier = torch.cuda.Stream(device) if device.type == "cuda" else None

    def make(self, rows: Columns) -> Batch:
        arrays = {name: rows[name] for name in SENT if name in rows}
        if self.auxiliary is not None:
            arrays["auxiliary"] = self.auxiliary[rows["photograph"]]
        sent = self._send(arrays)
        images, high_frequency, frequency = sent["image"], sent.get("high_frequency"), self.settings.frequency
        if "view" in sent:
            images = apply_views(images, sent["view"], self.settings.train.oversampling)
            if self.settings.loss.hmi_weight:
                high_frequency = top_tokens(token_scores(images, self.patch_size, frequency), frequency.ratio)
        patches = sent["shuffled"].shape[1]
        visible = min(max(1, round(patches * (1 - self.settings.model.mask_ratio))), patches - 1)
        seen, masked = sent["shuffled"].tensor_split([visible], dim=1)
        return Batch(images, seen, masked, high_frequency, sent.get("auxiliary"))

    def _send(self, arrays: dict[str, NDArray[Any]]) -> dict[str, Tensor]:
        """To a GPU, from pinned memory and on a stream of its own, so that the copy overlaps the step before."""
        if self._copier is None:
            return {name: torch.tensor(values) for name, values in arrays.items()}
        pinned = {name: torch.tensor(values).pin_memory() for name, values in arrays.items()}
        with torch.cuda.stream(self._copier):
            sent = {name: tensor.to(self.device, non_blocking=True) for name, tensor in pinned.items()}
        computing = torch.cuda.current_stream(self.device)
        computing.wait_stream(self._copier)
        for tensor in sent.values():
            tensor.record_stream(computing)  # or its memory could be reused while the step still reads it
        return sent
