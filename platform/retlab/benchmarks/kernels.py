"""The bootstrap and the critic."""

from __future__ import annotations

import weakref
from typing import Any

import numpy as np
import torch
from sklearn.metrics import roc_auc_score
from torch.utils._python_dispatch import TorchDispatchMode

from retlab.benchmarks.rows import Speedup, in_turns, own_device, seconds_of, threads
from retlab.cluster.local_ray import local_capacity
from retlab.pretraining.critic import Critic
from retlab.pretraining.reference import plain_scores
from retlab.stats.bootstrap import bootstrap
from retlab.stats.metrics import Weights, ranking

PHOTOGRAPHS, DRAWS, PLAIN_DRAWS = 1000, 10_000, 1000
CRITIC_BATCH, WIDTH, HIDDEN = 768, 768, 1024
PLAIN_ROWS = 48  # all pairs at once would take over 10 GB


def bootstrap_row() -> Speedup:
    """retlab's side also gives AUPRC, and the jackknife for a BCa interval."""
    random, patients = np.random.default_rng(0), np.arange(PHOTOGRAPHS)
    truth = (random.random((PHOTOGRAPHS, 1)) < 0.3).astype(float)
    logits = truth + random.normal(size=truth.shape)

    def with_retlab() -> None:
        bootstrap(lambda counts: ranking("binary", truth, logits, Weights(counts, patients)), PHOTOGRAPHS, DRAWS, 0)

    def plainly() -> None:
        for rows in random.integers(PHOTOGRAPHS, size=(PLAIN_DRAWS, PHOTOGRAPHS)):
            roc_auc_score(truth[rows, 0], logits[rows, 0])

    with threads(1):
        ours, theirs = in_turns(with_retlab, plainly)
    title = f"{DRAWS} bootstrap draws of AUROC, {PHOTOGRAPHS} photographs, on one core"
    return Speedup(title, "a loop over scikit-learn", DRAWS / ours, PLAIN_DRAWS / theirs, "draws", 100)


def critic_row(batch: int = CRITIC_BATCH) -> Speedup:
    """Forward and backward. The per-row bound lets the baseline take its rows in blocks."""
    device = own_device()
    critic = Critic(WIDTH, WIDTH, HIDDEN, "infonce").to(device)
    student = torch.randn(batch, WIDTH, device=device, requires_grad=True)
    context = torch.randn(batch, WIDTH, device=device)

    def with_retlab() -> None:
        critic(student, context).backward()

    def plainly(rows: int) -> None:
        for top in range(0, rows, PLAIN_ROWS):
            scores = plain_scores(critic, student[top : top + PLAIN_ROWS], context)
            ((scores.diagonal(top) - scores.logsumexp(1)).sum() / batch).backward()

    with threads(local_capacity().cores):
        with _PeakMemory() as memory:
            with_retlab()
        plainly(1)
        (before,), theirs, (after,) = in_turns(with_retlab), seconds_of(lambda: plainly(batch)), in_turns(with_retlab)
    notes = [f"Its tensors take at most {memory.peak / 1e6:.0f} MB"]
    title = f"Critic, batch {batch}, on {device.type}"
    return Speedup(title, "concatenating every pair", 2 / (before + after), 1 / theirs, "passes", 20, notes)


class _PeakMemory(TorchDispatchMode):
    """The most bytes that the results of torch's operations hold at once."""

    def __init__(self) -> None:
        super().__init__()
        self.peak = 0
        self._alive: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        results = result if isinstance(result, tuple | list) else [result]
        self._alive.update(one.untyped_storage() for one in results if isinstance(one, torch.Tensor))
        self.peak = max(self.peak, sum(storage.nbytes() for storage in self._alive))
        return result
