"""RetMAE's table 12: what HighFreqMI adds to a forward pass, in time and in arithmetic."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from retlab.config.settings import PretrainSettings
from retlab.encoders.forward import encode, summary
from retlab.pretraining.model import PretrainingModel
from retlab.pretraining.objectives.base import StudentOutput
from retlab.pretraining.objectives.high_frequency import HighFrequency
from retlab.pretraining.start import starting_encoder

MODEL = {"model.encoder": "timm:vit_base_patch16_224", "model.pretrained": False}  # the cost needs no weights
BATCH, REPEATS = 16, {"cuda": 100, "cpu": 3}


@torch.no_grad()
def measure_overhead(settings: PretrainSettings, device: torch.device) -> dict[str, dict[str, float]]:
    """For each part, `ms` and `gflops`. Only matrix products count, and a multiply-add is one, as in the paper."""
    encoder = starting_encoder(settings)
    vit: Any = encoder.model
    model = PretrainingModel(vit, encoder.preprocessing, settings, {}).to(device).eval()
    detail = next(term for term in model.objectives.values() if isinstance(term, HighFrequency))
    reconstruction = next(term for term in model.objectives.values() if term is not detail)
    size, patches = settings.model.image_size, vit.patch_embed.num_patches
    images = torch.randint(256, (BATCH, size, size, 3), dtype=torch.uint8, device=device)
    order, shown = torch.rand(BATCH, patches, device=device).argsort(1), 1 - settings.model.mask_ratio
    visible, masked = order.tensor_split([max(1, round(patches * shown))], 1)
    batch = model.with_patches({"image": images, "visible": visible, "masked": masked})

    def baseline() -> None:
        batch["tokens"] = encode(vit, model.pixels(batch["patches"], visible), visible)
        reconstruction.run_networks(batch["tokens"], batch)

    def high_frequency() -> None:
        batch.update(detail.run_networks(batch["tokens"], batch | HighFrequency.stage_on_device(batch, detail.term)))

    def loss() -> None:
        detail(StudentOutput(summary(vit, batch["tokens"]), batch["tokens"]), batch)

    parts = {"Baseline": baseline, "High-frequency component": high_frequency, "HighFreqMI loss": loss}
    found = {name: _cost(part, device) for name, part in parts.items()}
    added = list(found.values())[1:]
    return found | {"Total overhead": {unit: sum(cost[unit] for cost in added) for unit in ("ms", "gflops")}}


def _cost(part: Callable[[], None], device: torch.device) -> dict[str, float]:
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:  # it can't see into fused attention
        part()
    seconds = []
    for _ in range(REPEATS[device.type]):
        start = time.perf_counter()
        part()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        seconds.append(time.perf_counter() - start)
    return {"ms": 1000 * statistics.median(seconds), "gflops": counter.get_total_flops() / 2e9}
