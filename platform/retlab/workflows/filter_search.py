"""Trials that score the high-frequency filter against masks. Each takes a fraction of a second, on a reused actor."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from retlab.cluster.connection import Cluster
from retlab.cluster.reservations import ONE_CPU
from retlab.data.dataset import Dataset
from retlab.evaluation.cohorts import distinct_names
from retlab.pipeline.trials import Trainable, quick_trials
from retlab.pretraining.start import patch_size_of, starting_encoder
from retlab.reports.filter_report import filter_findings
from retlab.reports.search_findings import SearchFindings
from retlab.reports.terminal import say
from retlab.search.dice import filter_trial, read_masked
from retlab.search.ranking import RankedCandidate
from retlab.search.space import Space


class FilterSearch:
    """A search for the filter that best finds the masks."""

    metric = "dice"

    def __init__(self, cluster: Cluster, space: Space, datasets: Sequence[Dataset]) -> None:
        self.space = space
        patch_size = patch_size_of(starting_encoder(space.settings({"model.pretrained": False})))
        self.sets = {
            name: read_masked(dataset, space.base.model.image_size, patch_size, space.options, space.base.seed)
            for name, dataset in zip(distinct_names([dataset.name for dataset in datasets]), datasets, strict=True)
        }
        for name, found in self.sets.items():
            empty = f" Left out: {found.empty_masks} with an empty mask." if found.empty_masks else ""
            counts = len(found.searched.patients), len(found.held_out.patients)
            say(f"{name}: searching on {counts[0]} photographs, with {counts[1]} of other patients held out.{empty}")
        self.workers = ONE_CPU
        self.searched = [found.searched for found in self.sets.values()]
        self.at_once = min(cluster.capacity().for_gpus(0).cores, space.options.concurrency)

    def trainable(self) -> Trainable:
        return quick_trials(functools.partial(filter_trial, self.space, self.searched), self.at_once)

    def findings(self, candidates: Sequence[RankedCandidate]) -> SearchFindings:
        return filter_findings(self.space, self.sets, candidates[0])
