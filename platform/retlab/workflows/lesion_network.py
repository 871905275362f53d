"""Training the lesion network, for `pretrain`, `fit` and `lesions` alike."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import replace
from typing import cast

import numpy as np
import torch
from safetensors.torch import load, save

from retlab.cluster.connection import Cluster
from retlab.cluster.on_device import on_one_device
from retlab.config.lesion_network import LesionNetworkSettings
from retlab.data.corpus import Corpus
from retlab.data.provenance import Provenance, record_training
from retlab.data.selection import Selection
from retlab.encoders.loading import load_encoder
from retlab.encoders.timm_models import TimmEncoder
from retlab.io import workspace
from retlab.io.records import fingerprint
from retlab.pretraining.lesion_training import train_network, untrained_network
from retlab.reports.terminal import progress_bar
from retlab.workflows.jobs import Job, run_job

TITLE = "Training the lesion network"
AVERAGED_STEPS = 50


def cached_lesion_network(
    cluster: Cluster, selection: Selection, settings: LesionNetworkSettings
) -> tuple[TimmEncoder, list[float]]:
    """It sees no label, so one serves every job on the same photographs. Jobs that need the same one take turns."""
    recorded = settings.recorded({"cluster", "prepare", "separate_patient_ids", "device"})
    recorded["lesions"] = settings.lesions.decisive()
    inputs = {"settings": recorded, "photographs": fingerprint(sorted(selection.table["fingerprint"].to_pylist()))}
    folder = workspace.cache_folder() / f"lesions/{fingerprint(inputs)}"

    def work(_: Job) -> None:
        record_training(folder, selection.table, Provenance()).write(folder)
        encoder, losses = train_lesion_network(cluster, selection.corpus, settings)
        (folder / "losses.json").write_json(losses)
        encoder.save(folder / "encoder")

    run_job(folder, "run", inputs, work, wait=True)
    cached = cast(TimmEncoder, load_encoder(folder))
    # The job that trained it may have known the same photographs' patients by other IDs.
    encoder = replace(cached, origin=replace(cached.origin, provenance=selection.provenance))
    return encoder, list((folder / "losses.json").read_json())


def train_lesion_network(
    cluster: Cluster, corpus: Corpus, settings: LesionNetworkSettings
) -> tuple[TimmEncoder, list[float]]:
    """The trained network, and the loss of each step."""
    encoder, losses = untrained_network(settings), list[float]()
    work = functools.partial(_losses_then_weights, corpus, settings)
    with progress_bar(TITLE, settings.network.steps) as advance:
        for report in on_one_device(cluster, work, settings.device, TITLE):
            if isinstance(report, bytes):
                encoder.model.load_state_dict(load(report))
            else:
                losses.append(report)
                advance(len(losses), f"loss {recent_loss(losses):.4f}")
    return encoder, losses


def recent_loss(losses: list[float]) -> float:
    return float(np.mean(losses[-AVERAGED_STEPS:]))


def _losses_then_weights(
    corpus: Corpus, settings: LesionNetworkSettings, device: torch.device
) -> Iterator[float | bytes]:
    encoder = untrained_network(settings)
    encoder.model.to(device)
    yield from train_network(encoder, corpus, settings)
    yield save({name: tensor.cpu().contiguous() for name, tensor in encoder.model.state_dict().items()})
