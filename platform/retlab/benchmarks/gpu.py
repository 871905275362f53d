"""A GPU's steps and embedding beside plain float32 ones, in this process, with random weights and no download."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from retlab.benchmarks.rows import Speedup, in_turns
from retlab.cluster.devices import cuda_fault, is_rehearsal, open_device
from retlab.config.loading import Overrides, load_recipe, resolve
from retlab.config.settings import PretrainSettings
from retlab.encoders.precision import choose_dtype
from retlab.pretraining.memory import GIB, weigh
from retlab.pretraining.reference import plain_step
from retlab.pretraining.sample import sample_step
from retlab.pretraining.start import starting_encoder
from retlab.pretraining.timing import seconds_per_step

BATCH = 64  # `base` then fits in 16 GiB in float32


def benchmark_gpu(overrides: Overrides) -> list[Any]:
    """Prints each row as it comes. The targets are those of the same rows on a CPU."""
    if not is_rehearsal() and (fault := cuda_fault()):
        print(f"Skipped, since there is no GPU: {fault}.")
        return []
    device, rows = open_device("cpu" if is_rehearsal() else "cuda"), []
    for recipe, target in (("small", 3), ("base", 3.5)):
        common = load_recipe(recipe, {"model.pretrained": False, "train.batch_size": BATCH})
        settings = resolve(PretrainSettings, overrides, common.model_dump())
        for measure in (_step_row, _embed_row):
            rows.append(measure(recipe, settings, device, target))
            print(rows[-1], flush=True)
    return rows


def _step_row(recipe: str, settings: PretrainSettings, device: torch.device, target: float) -> Speedup:
    count, dtype, notes = settings.train.batch_size, choose_dtype(settings.train.precision, device), []
    model, batch = sample_step(settings, device, count)
    optimizer = torch.optim.AdamW([one for one in model.parameters() if one.requires_grad], 1e-5)
    (plain,) = in_turns(lambda: plain_step(model, optimizer, batch, settings.optimizer.clip_norm))
    model.cpu().zero_grad()
    optimizer.state.clear()
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
    eager = seconds_per_step(settings, device, count)
    if device.type == "cuda":
        estimate = weigh(settings, dtype, starting_encoder(settings), {}).of_pass(count)
        notes.append(f"peak memory {torch.cuda.max_memory_allocated() / GIB:.1f} GiB, estimated as {estimate:.1f}")
        compiled = resolve(PretrainSettings, {"train.compile": True}, settings.model_dump())
        notes.append(f"with train.compile: {count / seconds_per_step(compiled, device, count):.4g} images/s")
    title = f"A step of `{recipe}`, batch {count}, {dtype} on {device.type}"
    return Speedup(title, "a plain eager float32 step", count / eager, count / plain, "images", target, notes)


def _embed_row(recipe: str, settings: PretrainSettings, device: torch.device, _: float) -> Speedup:
    encoder, size, count = starting_encoder(settings), settings.model.image_size, settings.train.batch_size
    encoder.model.to(device)
    pixels, dtype = np.zeros((count, size, size, 3), np.uint8), choose_dtype(settings.train.precision, device)
    plain = torch.inference_mode()(lambda: encoder.model(encoder.normalise(torch.tensor(pixels)).to(device)).cpu())
    ours, theirs = in_turns(lambda: encoder.embed_pixels(pixels, dtype), plain)
    return Speedup(
        f"Embedding with `{recipe}`'s encoder", "timm in float32", count / ours, count / theirs, "images", 2.5
    )
