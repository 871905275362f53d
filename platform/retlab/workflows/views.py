"""The last stage of a run: its ViT is joined to further views and to a lesion network. No label is read."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from retlab.config.lesion_network import LesionNetworkSettings, NetworkSettings
from retlab.config.settings import MOST_MIXED, PretrainSettings
from retlab.data.corpus import Corpus
from retlab.data.lesions import SHEET, contact_sheet
from retlab.data.read_plan import Indices
from retlab.encoders.adapting import adapted
from retlab.encoders.encoder import Encoder
from retlab.encoders.joined import WIDEST_READOUT
from retlab.encoders.loading import load_encoder
from retlab.encoders.mixing import fit_mixing
from retlab.encoders.texture import fit_basis
from retlab.encoders.textured import POOLINGS
from retlab.encoders.timm_models import CONFIG, LESIONS, join_views
from retlab.pretraining.lesion_training import train_network, untrained_network
from retlab.reports.terminal import progress_bar
from retlab.runtime.actors import map_rows
from retlab.runtime.cluster import Cluster
from retlab.storage import Location
from retlab.workflows.features import features_of, remember_features

LESION_STEPS_PER_STEP = 15  # so that a trial run of a few steps stays short
MOST_FOR_BASES = 256  # photographs


def add_views(
    cluster: Cluster,
    run: Location,
    settings: PretrainSettings,
    corpus: Corpus,
    vit_steps: int,
    log: Callable[[dict[str, float], int], None] | None = None,
) -> None:
    """Writes `encoder/`. `vit_steps` is zero for a ViT that was left alone. `log` gets the lesion network's losses."""
    whole: Any = adapted(load_encoder(run / ("encoder" if vit_steps else "start")), readout=WIDEST_READOUT)
    lesions, train = _lesion_network(run / f"encoder/{LESIONS}", settings, corpus, vit_steps, log), settings.train
    (run / SHEET).write_bytes(contact_sheet(corpus, lesions.preprocessing.size, settings.lesions.planted()))
    rows = np.random.default_rng(settings.seed).permutation(len(corpus))[: vit_steps * train.batch_size or None]
    sample = corpus.take(rows[:MOST_MIXED])
    bases = _bases(cluster, whole, corpus.take(rows[:MOST_FOR_BASES]), settings) if settings.views.textures else None
    unmixed: Any = join_views(whole, True, lesions, bases=bases)
    features = features_of(cluster, unmixed, sample, train.device, train.precision)
    mixing = fit_mixing(features, unmixed.model.shares(), settings.views.features, settings.seed)
    join_views(whole, True, lesions, mixing, bases).save(run / "encoder")
    mixed = (features - mixing["centre"].numpy()) @ mixing["weight"].numpy()
    remember_features(load_encoder(run / "encoder").fingerprint, train.precision, sample, mixed)  # for an evaluation


def _lesion_network(
    folder: Location,
    settings: PretrainSettings,
    corpus: Corpus,
    vit_steps: int,
    log: Callable[[dict[str, float], int], None] | None,
) -> Encoder:
    """Saved as soon as it is trained, for a run that is interrupted afterwards."""
    if not (folder / CONFIG).is_file():
        steps = settings.views.lesion_steps
        steps = min(steps, LESION_STEPS_PER_STEP * vit_steps or steps)
        network = NetworkSettings(steps=steps, width=settings.views.lesion_width)
        wanted = LesionNetworkSettings(seed=settings.seed, lesions=settings.lesions, network=network)
        encoder = untrained_network(wanted)
        with progress_bar("Training the lesion network", steps) as advance:
            for step, loss in enumerate(train_network(encoder, corpus, wanted), 1):
                advance(step, "")
                if log:
                    log({"loss/lesions": loss}, step)
        encoder.save(folder)
    return load_encoder(folder)


def _bases(cluster: Cluster, whole: Any, sample: Corpus, settings: PretrainSettings) -> dict[str, Tensor]:
    work = functools.partial(_moments, join_views(whole, True, None, bases={}).image_side(), sample)
    blocks = map_rows(cluster, work, len(sample), settings.train.device, "Learning the textures' directions")
    found = [moments for _, moments in sorted(blocks, key=lambda block: block[0][0])]  # so that every run sums alike
    totals = {view: torch.stack([moments[view] for moments in found]).sum(0) for view in POOLINGS}
    return {view: fit_basis(totals[view], pooling.directions) for view, pooling in POOLINGS.items()}


@torch.no_grad()
def _moments(encoder: Encoder, corpus: Corpus, rows: Indices, device: torch.device) -> dict[str, Tensor]:
    network: Any = encoder.model.to(device)
    pixels = (torch.tensor(encoder.stored_pixels(corpus, batch), device=device) for batch in encoder.batches(rows))
    found = [network.moments(encoder.normalise(batch)) for batch in pixels]
    return {view: torch.stack([moments[view] for moments in found]).sum(0).cpu() for view in POOLINGS}
