"""`retlab benchmark`: pre-training end to end through Ray, beside a plain eager float32 step of the same model."""

from __future__ import annotations

import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from retlab import workspace
from retlab.config.loading import Overrides, load_recipe, resolve, to_yaml
from retlab.config.settings import PretrainSettings
from retlab.data.synthetic import cached_synthetic_photographs
from retlab.errors import UserError
from retlab.frequency.scores import top_tokens
from retlab.pretraining.ledger import WARM_UP_STEPS
from retlab.pretraining.model import RetMAE
from retlab.pretraining.reference import plain_step
from retlab.pretraining.run import starting_encoder, to_batch
from retlab.reports.terminal import say
from retlab.stages.cluster import Cluster
from retlab.stages.pretrain import pretrain
from retlab.stages.resources import plan_training
from retlab.stages.search_benchmark import SearchBenchmarkResult, benchmark_search
from retlab.storage import Location, PathLike


@dataclass(frozen=True)
class BenchmarkResult:
    end_to_end_images_per_second: float
    plain_images_per_second: float
    precision: str

    @property
    def ratio(self) -> float:
        return self.end_to_end_images_per_second / self.plain_images_per_second


def benchmark(
    recipe: PathLike = "small",
    data: Sequence[PathLike] | PathLike = (),
    steps: int = 24,
    *,
    work: str = "pretrain",
    overrides: Overrides = None,
) -> BenchmarkResult | SearchBenchmarkResult:
    """Time `pretrain` or a `filter-search` beside its baseline. For a search, `steps` counts the baseline's trials."""
    if work == "filter-search":
        return benchmark_search(workspace.sources(data), steps, overrides)
    if work != "pretrain":
        raise UserError(f"There is no benchmark '{work}'. Give --work pretrain or --work filter-search.")
    return _benchmark_pretraining(recipe, data, steps, overrides)


def _benchmark_pretraining(
    recipe: PathLike, data: Sequence[PathLike] | PathLike, steps: int, overrides: Overrides
) -> BenchmarkResult:
    """Every timed step is a full one, with the encoder thawed and the teacher on. Weights are random."""
    every_part_on = {
        "model.pretrained": False,
        "loss.hmi_start": 0,
        "optimizer.freeze_encoder": 0,
        "train.workers": 1,
        "train.batch_size": 32,
        "train.steps": steps + WARM_UP_STEPS,
        "train.checkpoint_every": steps + WARM_UP_STEPS,
        "tracking.experiment": "retlab-benchmark",
    }
    settings = resolve(PretrainSettings, overrides, load_recipe(recipe, every_part_on).model_dump())
    count = max(128, settings.train.batch_size)
    sources = workspace.sources(data) or [cached_synthetic_photographs(workspace.cache_folder(), count, 512)]
    with Cluster() as cluster:
        resources = plan_training(settings.train, cluster.capacity())
    torch.set_num_threads(resources.cpus_per_worker)
    device = torch.device("cuda" if resources.use_gpu and torch.cuda.is_available() else "cpu")

    # The baseline runs before and after Ray, never beside it, so that a drift in the machine's speed cancels.
    time_plain = _plain_timer(settings, device)
    say("Timing the plain step.")
    seconds = time_plain(steps // 2)
    with tempfile.TemporaryDirectory() as scratch:
        (Location(scratch) / "benchmark.yaml").write_text(to_yaml(settings))
        run = pretrain(f"{scratch}/benchmark.yaml", sources, f"{scratch}/benchmark")
    seconds += time_plain(steps - steps // 2)

    result = BenchmarkResult(run.images_per_second, steps * settings.train.batch_size / seconds, run.precision)
    print(
        f"Recipe {recipe}, batch {settings.train.batch_size}, {steps} steps, {resources.cpus_per_worker} threads, "
        f"{'synthetic images' if run.synthetic else 'photographs'}\n"
        f"  plain eager step, float32 on {device.type}: {result.plain_images_per_second:.2f} images/s\n"
        f"  end to end through Ray, {run.precision} on {run.device}: {run.images_per_second:.2f} images/s, "
        f"{run.data_wait_share:.1%} of the time waiting for data\n"
        f"  ratio: {result.ratio:.2f}"
    )
    if settings.train.precision == "auto" and run.precision == "float32":
        print("This CPU has no bfloat16 instructions, so both sides ran in float32.")
    return result


def _plain_timer(settings: PretrainSettings, device: torch.device) -> Callable[[int], float]:
    encoder: Any = starting_encoder(settings)
    model = RetMAE(encoder.model, encoder.preprocessing, settings, encoder.width).to(device).train()
    optimizer = torch.optim.AdamW([parameter for parameter in model.parameters() if parameter.requires_grad], 1e-5)
    random, count, size = np.random.default_rng(0), settings.train.batch_size, settings.model.image_size
    scores = random.random((count, (size // model.patch_size) ** 2), np.float32)
    rows: dict[str, Any] = {
        "photograph": np.arange(count),
        "image": random.integers(0, 256, (count, size, size, 3), np.uint8),
        "shuffled": scores.argsort(1),
    }
    if settings.loss.hmi_weight:
        rows["high_frequency"] = top_tokens(scores, settings.frequency.ratio)
    auxiliary = random.random((count, encoder.width), np.float32) if settings.loss.aux_weight else None
    batch = to_batch(rows, settings.model.mask_ratio, auxiliary, device)

    def run(steps: int) -> float:
        start = time.perf_counter()
        for _ in range(steps):
            plain_step(model, optimizer, batch, settings.optimizer.clip_norm)
        if device.type == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter() - start

    def warmed_up(steps: int) -> float:
        run(1)
        return run(steps)

    return warmed_up
