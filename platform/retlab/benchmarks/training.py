"""The rows for pre-training: a step alone, and the whole command. The weights are random."""

from __future__ import annotations

import itertools
import json
import math
import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from retlab.benchmarks.baselines import transformers_mae
from retlab.benchmarks.commands import run_retlab
from retlab.benchmarks.inputs import Setup, stored_files
from retlab.benchmarks.timing import Speedup, in_turns, relative_difference, seconds_of, threads
from retlab.cluster.connection import Cluster
from retlab.cluster.devices import cuda_fault, is_rehearsal, open_device
from retlab.cluster.resources import WorkerPlan, plan_training
from retlab.config.loading import default_recipe, resolve, to_yaml
from retlab.config.settings import PretrainSettings
from retlab.encoders.fast_cpu import keeping_freed_memory
from retlab.encoders.precision import choose_dtype
from retlab.pretraining.memory import GIB, weigh
from retlab.pretraining.optimizer import AdamWithMuon
from retlab.pretraining.reference import plain_loss, plain_step
from retlab.pretraining.sample import sample_step
from retlab.pretraining.start import starting_encoder
from retlab.pretraining.timing import seconds_per_step
from retlab.pretraining.trainer import parameter_groups

PLAIN_STEP = "the same loss, written plainly in float32"
Step = Callable[[], None]


def step_row(setup: Setup, recipe: str = default_recipe(has_data=True)) -> Speedup:
    """One optimiser step on a batch that is ready."""
    settings, device = setup.settings(recipe, setup.sizes.large_batch), open_device(setup.device.type)
    count, dtype = settings.train.batch_size, choose_dtype(settings.train.precision, device)
    with keeping_freed_memory(device):
        step, difference = _plain_step(settings, device)
        (plain_seconds,) = in_turns(step)
        del step  # and its model with it, which would count in a GPU's peak
        if device.type == "cuda":
            torch.cuda.reset_peak_memory_stats()
        seconds = seconds_per_step(settings, device, count)
    notes = _gpu_notes(settings, device) if device.type == "cuda" else []
    title = f"A step of `{recipe}`, batch {count}, {dtype} on {device.type}"
    return Speedup(title, PLAIN_STEP, count / seconds, count / plain_seconds, "images", difference, notes)


def pretrain_row(setup: Setup) -> Speedup:
    return _retmae_row(setup, str(setup.recipe), setup.settings())


def vit_b_row(setup: Setup) -> Speedup:
    shorter = replace(setup, steps=math.ceil(setup.steps / 6))
    return _retmae_row(shorter, "the paper's ViT-B", shorter.settings("paper", setup.sizes.large_batch))


def mae_row(setup: Setup) -> Speedup:
    """Both sides load their data, and use the same precision: an emulated bfloat16 would only slow the baseline."""
    settings = resolve(PretrainSettings, {"loss.hmi_weight": 0, "loss.aux_weight": 0}, setup.settings().model_dump())
    plan = _worker_plan(settings)
    device = torch.device("cuda" if plan.use_gpu else "cpu")
    dtype = choose_dtype(settings.train.precision, device)
    with tempfile.TemporaryDirectory() as scratch:
        needed = (setup.steps + 3) * settings.train.batch_size  # with two steps of warm-up, and one from rounding
        files = list(itertools.islice(itertools.cycle(stored_files(setup.datasets[0], Path(scratch))), needed))
        step = transformers_mae(starting_encoder(settings).model, settings, files, device, dtype, plan.data_tasks)
        return _beside_the_command(setup, settings, "Plain MAE", "transformers' ViTMAE with a DataLoader", step)


def gpu_rows(setup: Setup) -> str:
    """A step and a forward pass of both default sizes. They need no download and no Ray."""
    if not is_rehearsal() and (fault := cuda_fault()):
        return f"Skipped, since there is no GPU: {fault}."
    return "\n".join(str(row(setup, recipe)) for recipe in ("small", "base") for row in (step_row, _forward_row))


def _retmae_row(setup: Setup, name: str, settings: PretrainSettings) -> Speedup:
    device = torch.device("cuda" if _worker_plan(settings).use_gpu else "cpu")
    step, difference = _plain_step(settings, device)
    row = _beside_the_command(setup, settings, f"RetMAE, {name}", f"{PLAIN_STEP}, with no data to load", step)
    return replace(row, difference=difference)


def _plain_step(settings: PretrainSettings, device: torch.device) -> tuple[Step, float]:
    """The baseline, and how far retlab's own loss is from its loss."""
    model, batch = sample_step(settings, device, settings.train.batch_size)
    with torch.no_grad():
        difference = relative_difference(model(batch)["loss/total"].item(), plain_loss(model, batch).item())
    groups = [group | {"lr": 1e-5} for group in parameter_groups(model, settings.optimizer)]
    optimizer = AdamWithMuon(groups)  # as on retlab's side, since torch's own Muon is slow without bfloat16
    return lambda: plain_step(model, optimizer, batch, settings.optimizer.clip_norm), difference


def _beside_the_command(setup: Setup, settings: PretrainSettings, work: str, baseline: str, step: Step) -> Speedup:
    """The baseline takes half of its steps before `retlab pretrain` and half after, so that a drift cancels."""
    half = math.ceil(setup.steps / 2)

    def time_half() -> float:
        with threads(_worker_plan(settings).cpus_per_worker):
            seconds = [seconds_of(step) for _ in range(1 + half)]
        torch.cuda.empty_cache()
        return sum(seconds[1:])  # the first is a warm-up

    plain_seconds = time_half()
    with tempfile.TemporaryDirectory() as scratch:
        home, data = Path(scratch), [f"--data={dataset.folder}" for dataset in setup.datasets]
        (home / "recipe.yaml").write_text(to_yaml(settings))
        cost = run_retlab(home, "pretrain", "--recipe", home / "recipe.yaml", *data, "--out", home / "run")
        summary = json.loads((home / "run/summary.json").read_text())
    plain_seconds += time_half()

    batch_size = settings.train.batch_size
    title = f"{work}, batch {batch_size}, {summary['precision']} on {summary['device']}, end to end"
    note = f"{summary['data_wait_share']:.1%} of the time waiting for data; peak memory {cost.peak_bytes / 1e9:.1f} GB"
    plain_speed = 2 * half * batch_size / plain_seconds
    return Speedup(title, baseline, summary["images_per_second"], plain_speed, "images", notes=[note])


def _forward_row(setup: Setup, recipe: str) -> Speedup:
    settings, device = setup.settings(recipe, setup.sizes.large_batch), setup.device
    encoder, size, count = starting_encoder(settings), settings.model.image_size, settings.train.batch_size
    encoder.model.to(device)
    pixels, dtype = np.zeros((count, size, size, 3), np.uint8), choose_dtype(settings.train.precision, device)

    @torch.inference_mode()
    def plainly() -> Any:
        return encoder.model(encoder.normalise(torch.tensor(pixels)).to(device)).cpu()

    seconds, plain_seconds = in_turns(lambda: encoder.embed_pixels(pixels, dtype), plainly)
    difference = relative_difference(encoder.embed_pixels(pixels, dtype), plainly())
    title = f"Embedding with `{recipe}`'s encoder"
    return Speedup(title, "timm in float32", count / seconds, count / plain_seconds, "images", difference)


def _gpu_notes(settings: PretrainSettings, device: torch.device) -> list[str]:
    count, dtype = settings.train.batch_size, choose_dtype(settings.train.precision, device)
    peak = torch.cuda.max_memory_allocated() / GIB
    estimate = weigh(settings, dtype, starting_encoder(settings), {}).of_pass(count)
    compiled = resolve(PretrainSettings, {"train.compile": True}, settings.model_dump())
    return [
        f"peak memory {peak:.1f} GiB, estimated as {estimate:.1f}",
        f"with train.compile: {count / seconds_per_step(compiled, device, count):.4g} images/s",
    ]


def _worker_plan(settings: PretrainSettings) -> WorkerPlan:
    with Cluster() as cluster:
        return plan_training(settings.train, cluster.capacity())
