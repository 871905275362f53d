"""`retlab benchmark`: choosing what to time, and printing each result as it comes."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from retlab.benchmarks import kernels, release, training, waiting
from retlab.benchmarks.data import StreamStages, embed_row, prepare_row
from retlab.benchmarks.gpu import benchmark_gpu
from retlab.benchmarks.inputs import prepared
from retlab.benchmarks.race import race_lightly_train
from retlab.benchmarks.rows import has_bfloat16, own_device
from retlab.benchmarks.scale import benchmark_scale
from retlab.cluster.local_ray import local_capacity
from retlab.config.loading import Overrides
from retlab.errors import UserError
from retlab.io import workspace
from retlab.io.storage import PathLike

# A GPU needs larger batches, and more images, to be busy.
BATCH_SIZES, VIT_B_BATCH_SIZES = {"cpu": 32, "cuda": 256}, {"cpu": 16, "cuda": 64}
SYNTHETIC_IMAGES = {"cpu": 256, "cuda": 2048}
NOT_IN_ALL = ("small-jobs", "evaluate", "copies", "scale", "filter-search", "lightly-train", "gpu")


def benchmark(
    recipe: PathLike = "careful",
    data: Sequence[PathLike] | PathLike = (),
    steps: int = 24,
    *,
    work: str = "pretrain",
    overrides: Overrides = None,
) -> Any:
    """Time one `work` beside its baseline, and return its result. `all` gives the speed table, as a dict by work."""
    sources, kind = workspace.sources(data), own_device().type
    results: dict[str, Any] = {}
    settings = training.timed_settings(recipe, steps, BATCH_SIZES[kind], overrides if work != "filter-search" else None)
    datasets = functools.cache(lambda: prepared(sources, max(SYNTHETIC_IMAGES[kind], settings.train.batch_size)))
    stream = functools.cache(lambda: StreamStages(settings, datasets()[0]))

    def vit_b() -> Any:
        paper = training.timed_settings("paper", -(-steps // 6), VIT_B_BATCH_SIZES[kind], overrides)
        return training.retmae_row("the paper's ViT-B", paper, datasets(), 3.5)

    def filter_search() -> Any:
        from retlab.benchmarks.search import benchmark_search  # imports Ray Tune

        return benchmark_search(sources, steps, overrides)

    works: dict[str, Callable[[], Any]] = {
        "pretrain": lambda: training.retmae_row(str(recipe), settings, datasets(), 2.5 if has_bfloat16() else 1.25),
        "vit-b": vit_b,
        "mae": lambda: training.mae_row(settings, datasets(), results.get("pretrain")),
        "scores": lambda: stream().scores_row(),
        "augment": lambda: stream().augmentation_row(),
        "prepare": lambda: prepare_row(sources if work == "prepare" else ()),
        "embed": lambda: embed_row("dinov2-small", datasets()[0]),
        "bootstrap": kernels.bootstrap_row,
        "critic": kernels.critic_row,
        "stream": lambda: stream().cores_needed(),
        "start": lambda: training.time_to_first_step(settings, datasets()),
        "one-step": lambda: waiting.one_step_row(datasets()[0]),
        "help": waiting.help_row,
        "small-jobs": release.small_job_rows,
        "evaluate": lambda: release.evaluate_row(datasets()[0]),
        "copies": release.copies_row,
        "lightly-train": lambda: race_lightly_train(datasets()[0], steps),
        "scale": benchmark_scale,
        "filter-search": filter_search,
        "gpu": lambda: benchmark_gpu(overrides),
    }
    if work not in (*works, "all"):
        raise UserError(f"There is no benchmark '{work}'. Give --work all, or one of: {', '.join(works)}.")
    cpu, gpu = torch.cpu.get_capabilities()["cpu_name"], f", {torch.cuda.get_device_name()}" if kind == "cuda" else ""
    print(f"{local_capacity().cores} cores of {cpu}{gpu}, torch {torch.__version__}", flush=True)
    for name in [name for name in works if name not in NOT_IN_ALL] if work == "all" else [work]:
        results[name] = works[name]()
        if name != "gpu":  # which prints its rows as they come
            print(results[name], flush=True)
    return results if work == "all" else results[work]
