"""`retlab benchmark`: times parts of retlab beside the same work as it is usually written.

To add a row, write a function from a `Setup` to a `Speedup`, and list it in `TABLE`.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from retlab.benchmarks import data as data_rows
from retlab.benchmarks import kernels, models, race, scale, search, training
from retlab.benchmarks.inputs import Setup
from retlab.cluster.local_ray import local_capacity
from retlab.config.loading import Overrides
from retlab.errors import UserError
from retlab.io import workspace
from retlab.io.storage import PathLike

Row = Callable[[Setup], object]
TABLE: dict[str, Row] = {  # by their names for --work
    "step": training.step_row,
    "pretrain": training.pretrain_row,
    "vit-b": training.vit_b_row,
    "mae": training.mae_row,
    "scores": data_rows.scores_row,
    "augment": data_rows.augment_row,
    "stream": data_rows.stream_row,
    "prepare": data_rows.prepare_row,
    "embed": models.embed_row,
    "fit": models.fit_rows,
    "bootstrap": kernels.bootstrap_row,
    "critic": kernels.critic_row,
}
ON_REQUEST: dict[str, Row] = {  # these take long, or need something of the user's
    "scale": scale.scale_table,
    "filter-search": search.filter_search_row,
    "lightly-train": race.race_lightly_train,
    "gpu": training.gpu_rows,
}


def benchmark(
    recipe: PathLike = "careful",
    data: Sequence[PathLike] | PathLike = (),
    steps: int = 24,
    *,
    work: str = "pretrain",
    overrides: Overrides = None,
) -> Any:
    """Print and return the result of one `work`. `all` gives the whole table, as a dict by work."""
    rows = TABLE | ON_REQUEST
    if work not in (*rows, "all"):
        raise UserError(f"There is no benchmark '{work}'. Give --work all, or one of: {', '.join(rows)}.")
    setup = Setup(recipe, workspace.sources(data), steps, overrides)
    cpu = torch.cpu.get_capabilities()["cpu_name"]
    gpu = f", {torch.cuda.get_device_name()}" if setup.device.type == "cuda" else ""
    print(f"{local_capacity().cores} cores of {cpu}{gpu}, torch {torch.__version__}", flush=True)
    results = {}
    for name in TABLE if work == "all" else [work]:
        results[name] = rows[name](setup)
        print(results[name], flush=True)
    return results if work == "all" else results[work]
