"""What `pretrain`, `tune` and `doctor` all read: the datasets, the photographs to train on, and encoders' files."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from retlab.cluster.connection import Cluster
from retlab.config.settings import PretrainSettings
from retlab.data.dataset import Dataset
from retlab.data.selection import HeldOut, Selection, select_for_pretraining
from retlab.encoders.names import is_name, split_options
from retlab.errors import UserError
from retlab.io.records import Record
from retlab.io.storage import Location
from retlab.reports.terminal import say
from retlab.workflows.datasets import open_data


def open_sources(
    cluster: Cluster, data: list[Location], labelled: list[Location], settings: PretrainSettings, earlier: Record | None
) -> tuple[list[Dataset], list[Dataset]]:
    """The datasets of --data, and those of --eval."""
    opened = {path: open_data(cluster, path, settings.prepare, earlier) for path in dict.fromkeys(data + labelled)}
    return [opened[path] for path in data], [opened[path] for path in labelled]


def select_photographs(
    datasets: list[Dataset], settings: PretrainSettings, probed: Sequence[Dataset] = (), scored: Sequence[HeldOut] = ()
) -> Selection:
    """Those that a new run trains on. They must fill a batch."""
    train = settings.train
    allowed = select_for_pretraining(datasets, train.use_held_out, probed, settings.separate_patient_ids, scored)
    selection = allowed.share(train.data_fraction, settings.seed)
    count = len(selection.corpus)
    if left_out := ", ".join(f"{number} {reason}" for reason, number in selection.left_out.items() if number):
        say(f"Training on {count} photographs. Left out: {left_out}.")
    if count < train.batch_size:
        smaller = f", or --set train.batch_size={count} or less" if count > 1 else ""
        raise UserError(
            f"There are {count} photographs to train on, fewer than one batch of {train.batch_size}. Add data{smaller}."
        )
    return selection


def encoder_names(runs: Iterable[PretrainSettings]) -> list[str]:
    """Every start and teacher that these runs learn from, apart from the teachers that are a run's own start."""
    names = set()
    for settings in runs:
        names.add(settings.model.encoder)
        names.update(teacher.encoder for teacher in settings.loss.teachers.values() if teacher.weight)
        if settings.loss.aux_weight:
            names.add(settings.loss.aux_encoder)
    return [name for name in sorted(names) if split_options(name)[0] != "start"]


def weights_in_files(runs: Iterable[PretrainSettings]) -> dict[str, list[str]]:
    """A further input of a job, since an encoder that is given by its path may come to hold other weights."""
    paths = [name for name in encoder_names(runs) if _is_in_a_file(name)]
    if not paths:
        return {}
    from retlab.encoders.loading import encoders_in_files  # imports torch

    try:
        return {"weights": [encoder.fingerprint for encoder in encoders_in_files(paths)]}
    except UserError:  # a finished run doesn't need them any more
        return {}


def _is_in_a_file(name: str) -> bool:
    return "@" in name or "local-dir:" in name or not is_name(str(split_options(name)[0]))
