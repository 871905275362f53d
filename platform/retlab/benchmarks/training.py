"""Pre-training end to end, as a command, between two timings of its baseline. Weights are random."""

from __future__ import annotations

import itertools
import json
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch.utils.flop_counter import FlopCounterMode

from retlab.benchmarks.baselines import transformers_mae
from retlab.benchmarks.commands import Cost, run_command
from retlab.benchmarks.inputs import stored_files
from retlab.benchmarks.rows import Speedup, own_device, seconds_of, threads
from retlab.cluster.connection import Cluster
from retlab.cluster.resources import WorkerPlan, plan_training
from retlab.config.loading import Overrides, load_recipe, resolve, to_yaml
from retlab.config.settings import PretrainSettings
from retlab.data.dataset import Dataset
from retlab.encoders.precision import choose_dtype
from retlab.io.storage import PathLike
from retlab.pretraining.monitor import WARM_UP_STEPS
from retlab.pretraining.reference import plain_step
from retlab.pretraining.sample import sample_step
from retlab.pretraining.start import starting_encoder

PLAIN_MAE = {"loss.hmi_weight": 0, "loss.aux_weight": 0}
PEAK_SIDES = {"cpu": 1536, "cuda": 8192}


@dataclass(frozen=True)
class BenchmarkResult(Speedup):
    """The row for pre-training, with the precision in which it ran."""

    precision: str = ""

    @property
    def end_to_end_images_per_second(self) -> float:
        return self.ours_per_second

    @property
    def plain_images_per_second(self) -> float:
        return self.baseline_per_second


def timed_settings(recipe: PathLike, steps: int, batch_size: int, overrides: Overrides) -> PretrainSettings:
    """Every timed step is a full one, with the encoder thawed and the teacher on."""
    length = steps + WARM_UP_STEPS
    train = {"workers": 1, "batch_size": batch_size, "steps": length, "checkpoint_every": length}
    every_part_on = {"model.pretrained": False, "loss.hmi_start": 0, "optimizer.freeze_encoder": 0, "train": train}
    return resolve(PretrainSettings, overrides, load_recipe(recipe, every_part_on).model_dump())


def retmae_row(name: str, settings: PretrainSettings, datasets: list[Dataset], target: float) -> BenchmarkResult:
    device = _device(settings)
    model, batch = sample_step(settings, device, settings.train.batch_size)
    optimizer = torch.optim.AdamW([parameter for parameter in model.parameters() if parameter.requires_grad], 1e-5)
    plain, summary, cost = _around_the_command(
        lambda: plain_step(model, optimizer, batch, settings.optimizer.clip_norm), settings, datasets
    )
    speed, precision = summary["images_per_second"], summary["precision"]
    with FlopCounterMode(display=False) as counter:
        model(batch)["loss/total"].backward()
    work = counter.get_total_flops() / settings.train.batch_size
    with threads(_resources(settings).cpus_per_worker):
        peak = _matrix_peak(device, getattr(torch, precision))
    notes = [
        f"{summary['data_wait_share']:.1%} of the time waiting for data; peak memory {cost.peak_bytes / 1e9:.1f} GB",
        f"{work / 1e9:.1f} GFLOP an image: {work * speed / peak:.0%} of a matrix product's {peak / 1e9:.0f} GFLOP/s",
    ]
    if settings.train.precision == "auto" and precision == "float32":
        notes.append("This CPU lacks bfloat16, so both sides ran in float32.")
    title = f"RetMAE, {name}, batch {settings.train.batch_size}, {precision} on {summary['device']}, end to end"
    return BenchmarkResult(
        title, f"a plain eager float32 step on {device.type}", speed, plain, "images", target, notes, precision
    )


def mae_row(settings: PretrainSettings, datasets: list[Dataset], retmae: Speedup | None) -> Speedup:
    """Both sides use the same precision: an emulated bfloat16 would only slow the baseline."""
    settings, device = resolve(PretrainSettings, PLAIN_MAE, settings.model_dump()), _device(settings)
    dtype, needed = choose_dtype(settings.train.precision, device), 2 * _steps(settings) + WARM_UP_STEPS
    with tempfile.TemporaryDirectory() as scratch:
        files = stored_files(datasets[0], Path(scratch))
        files = list(itertools.islice(itertools.cycle(files), needed * settings.train.batch_size))
        vit, loaders = starting_encoder(settings).model, _resources(settings).data_tasks
        step = transformers_mae(vit, settings, files, device, dtype, loaders)
        theirs, summary, _ = _around_the_command(step, settings, datasets)
    speed = summary["images_per_second"]
    notes = [f"A RetMAE step takes {speed / retmae.ours_per_second:.2f} times as long"] if retmae else []
    title = f"Plain MAE, batch {settings.train.batch_size}, {summary['precision']} on {summary['device']}, end to end"
    baseline = f"transformers' ViTMAE with a DataLoader, on {device.type}"
    return Speedup(title, baseline, speed, theirs, "images", 1.3, notes)


def time_to_first_step(settings: PretrainSettings, datasets: list[Dataset]) -> str:
    one_step = resolve(PretrainSettings, {"train.steps": 1}, settings.model_dump())
    seconds = _command(one_step, datasets)[1].seconds_to("Pre-training 1/1")
    return f"From the command to the end of its first step, with a new MLflow store: {seconds:.0f} s"


def _around_the_command(
    step: Callable[[], None], settings: PretrainSettings, datasets: list[Dataset]
) -> tuple[float, dict[str, Any], Cost]:
    """The baseline's images a second, from before and after retlab's command and never beside it."""
    half = -(-_steps(settings) // 2)

    def time_half() -> float:
        with threads(_resources(settings).cpus_per_worker):
            seconds_of(step)
            seconds = seconds_of(lambda: [step() for _ in range(half)])  # type: ignore[func-returns-value]
        torch.cuda.empty_cache()
        return seconds

    seconds = time_half()
    summary, cost = _command(settings, datasets)
    return 2 * half * settings.train.batch_size / (seconds + time_half()), summary, cost


def _command(settings: PretrainSettings, datasets: list[Dataset]) -> tuple[dict[str, Any], Cost]:
    with tempfile.TemporaryDirectory() as scratch:
        home, data = Path(scratch), [f"--data={dataset.folder}" for dataset in datasets]
        (home / "recipe.yaml").write_text(to_yaml(settings))
        cost = run_command(home, "pretrain", "--recipe", home / "recipe.yaml", *data, "--out", home / "run")
        return json.loads((home / "run/summary.json").read_text()), cost


def _matrix_peak(device: torch.device, dtype: torch.dtype) -> float:
    """The best FLOP/s of several square products."""
    side = PEAK_SIDES[device.type]
    square = torch.randn(side, side, device=device, dtype=dtype)
    return 2 * side**3 / min(seconds_of(lambda: square @ square) for _ in range(40))


def _steps(settings: PretrainSettings) -> int:
    return max(1, (settings.train.steps or 0) - WARM_UP_STEPS)


def _device(settings: PretrainSettings) -> torch.device:
    return own_device() if _resources(settings).use_gpu else torch.device("cpu")


def _resources(settings: PretrainSettings) -> WorkerPlan:
    with Cluster() as cluster:
        return plan_training(settings.train, cluster.capacity())
