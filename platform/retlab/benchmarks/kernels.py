"""The rows for the bootstrap and the critic."""

from __future__ import annotations

import numpy as np
import torch
from sklearn.metrics import roc_auc_score

from retlab.benchmarks.inputs import Setup
from retlab.benchmarks.timing import Speedup, in_turns, relative_difference, seconds_of, threads
from retlab.cluster.local_ray import local_capacity
from retlab.pretraining.critic import Critic
from retlab.pretraining.reference import plain_scores
from retlab.stats.bootstrap import Estimate, bootstrap
from retlab.stats.metrics import Weights, ranking

PHOTOGRAPHS = 1000
WIDTH, HIDDEN = 768, 1024
PLAIN_ROWS = 48  # all pairs at once would take over 10 GB


def bootstrap_row(setup: Setup) -> Speedup:
    """retlab's side also gives AUPRC, and the jackknife for a BCa interval."""
    draws, plain_draws = setup.sizes.draws, setup.sizes.draws // 10
    random, patients = np.random.default_rng(0), np.arange(PHOTOGRAPHS)
    truth = (random.random((PHOTOGRAPHS, 1)) < 0.3).astype(float)
    logits = truth + random.normal(size=truth.shape)

    def with_retlab() -> Estimate:
        estimates = bootstrap(
            lambda counts: ranking("binary", truth, logits, Weights(counts, patients)), PHOTOGRAPHS, draws, 0
        )
        return estimates["auroc"]

    def plainly() -> None:
        for rows in random.integers(PHOTOGRAPHS, size=(plain_draws, PHOTOGRAPHS)):
            roc_auc_score(truth[rows, 0], logits[rows, 0])

    with threads(1):
        seconds, plain_seconds = in_turns(with_retlab, plainly)
    difference = relative_difference(with_retlab().value, roc_auc_score(truth[:, 0], logits[:, 0]))
    title = f"{draws} bootstrap draws of AUROC, {PHOTOGRAPHS} photographs, on one core"
    return Speedup(title, "a loop over scikit-learn", draws / seconds, plain_draws / plain_seconds, "draws", difference)


def critic_row(setup: Setup) -> Speedup:
    """Forward and backward. The per-row bound lets the baseline take its rows in blocks."""
    batch, device = setup.sizes.critic_batch, setup.device
    critic = Critic(WIDTH, WIDTH, HIDDEN, "infonce").to(device)
    student = torch.randn(batch, WIDTH, device=device, requires_grad=True)
    context = torch.randn(batch, WIDTH, device=device)

    def with_retlab() -> None:
        student.grad = None
        critic(student, context).backward()

    def plainly() -> None:
        student.grad = None
        for top in range(0, batch, PLAIN_ROWS):
            scores = plain_scores(critic, student[top : top + PLAIN_ROWS], context)
            ((scores.diagonal(top) - scores.logsumexp(1)).sum() / batch).backward()

    with threads(local_capacity().cores):
        (seconds,) = in_turns(with_retlab)
        gradient = student.grad
        plain_seconds = seconds_of(plainly)
    difference = relative_difference(gradient, student.grad)
    title = f"Critic, batch {batch}, on {device.type}"
    return Speedup(title, "concatenating every pair", 1 / seconds, 1 / plain_seconds, "passes", difference)
