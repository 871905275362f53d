"""Learning the joined views from unlabelled photographs, for `pretrain` and `fit` alike.

Three things are learnt: the lesion network, each texture's directions, and the mixing of all the features.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from safetensors.torch import load, save

from retlab.cluster.connection import Cluster
from retlab.cluster.on_device import map_rows, on_one_device
from retlab.cluster.placement import Workload
from retlab.config.section import Device, FeaturePrecision
from retlab.data.alterations import OtherCamera
from retlab.data.corpus import Corpus
from retlab.data.read_plan import Indices
from retlab.data.selection import Selection
from retlab.encoders.adapting import adapted, vit_alone
from retlab.encoders.encoder import Encoder
from retlab.encoders.joined import VIEWS, WIDEST_READOUT, JoinedNetwork, Parts
from retlab.encoders.lesion_network import LesionNetwork
from retlab.encoders.mixing import fit_mixing
from retlab.encoders.precision import choose_dtype
from retlab.encoders.texture import fit_basis
from retlab.encoders.timm_models import TimmEncoder, with_views
from retlab.encoders.view_samples import ViewSamples, view_samples
from retlab.encoders.weights import Tensors
from retlab.errors import UserError
from retlab.io import workspace
from retlab.io.records import fingerprint
from retlab.workflows.features import Features, features_of, remember_features


@dataclass(frozen=True)
class ViewLearner:
    """Gives a ViT its views. The costly steps are cached, so a second job on the same photographs is quick."""

    cluster: Cluster
    selection: Selection
    width: int  # of the mixed features
    seed: int
    device: Device
    precision: FeaturePrecision  # as `quickest_precision` has settled it

    def join(self, vit: Encoder, parts: Parts, lesions: Encoder | None) -> TimmEncoder:
        """An encoder of these parts, which shares `vit`'s weights."""
        unmixed = self._unmixed(vit, parts, lesions)
        unmixed = unmixed.inheriting(lesions.provenance) if lesions else unmixed
        return self._mixed(unmixed)

    def _unmixed(self, vit: Encoder, parts: Parts, lesions: Encoder | None) -> TimmEncoder:
        finder: Any = lesions.model if lesions else None
        if lesions and not isinstance(finder, LesionNetwork):
            raise UserError(f"'{lesions.name}' isn't a lesion network. `retlab lesions` trains one.")
        reader: Any = adapted(vit_alone(vit), readout=WIDEST_READOUT)
        without_bases = JoinedNetwork(reader.model, reader.preprocessing, parts)
        bases = self._bases(with_views(reader, without_bases)) if without_bases.textured else None
        return with_views(reader, JoinedNetwork(reader.model, reader.preprocessing, parts, finder, bases))

    def _bases(self, reader: TimmEncoder) -> Tensors:
        """Each texture's directions."""
        sample = self._sample(self._sizes.bases)
        key = fingerprint([reader.fingerprint, self.precision, sample.fingerprint.astype(str).tolist()])
        file = workspace.cache_folder() / f"textures/{key}.safetensors"
        if not file.is_file():
            work = functools.partial(_token_moments, reader.image_side(), sample, self.precision)
            workload = Workload("embedding", len(sample), self.device)
            blocks = map_rows(self.cluster, work, workload, "Learning the textures' directions")
            totals = _summed([moments for _, moments in blocks])
            file.write_bytes(save({view: fit_basis(totals[view], VIEWS[view].directions) for view in totals}))
        return load(file.read_bytes())

    def _mixed(self, unmixed: TimmEncoder) -> TimmEncoder:
        network: Any = unmixed.model
        sample, count = self._sample(self._sizes.mixed), self._sizes.altered
        features = features_of(self.cluster, unmixed, sample, self.device, self.precision)
        altered = features_of(self.cluster, unmixed, self._sample(count), self.device, self.precision, OtherCamera())
        work = functools.partial(_mix, features, altered - features[:count], network.shares(), self.width, self.seed)
        device = "cpu" if self.device == "mps" else self.device  # which has no eigenvalue solver
        ((mixing, mixed_features),) = on_one_device(self.cluster, work, device, "Mixing the views")
        encoder = with_views(unmixed, network.changed(mixing=mixing)).inheriting(self.selection.provenance)
        remember_features(encoder.fingerprint, self.precision, sample, mixed_features)
        return encoder

    @property
    def _sizes(self) -> ViewSamples:
        return view_samples(len(self.selection.corpus))

    def _sample(self, count: int) -> Corpus:
        """A larger sample begins with every smaller one."""
        corpus = self.selection.corpus
        return corpus.take(np.random.default_rng(self.seed).permutation(len(corpus))[:count])


def _token_moments(
    encoder: Encoder, corpus: Corpus, precision: FeaturePrecision, rows: Indices, device: torch.device
) -> Tensors:
    network: Any = encoder.model.to(device)
    inference, found = encoder.inference(choose_dtype(precision, device)), []
    for batch in encoder.batches(rows):
        found += encoder.infer(inference, network.moments, encoder.stored_pixels(corpus, batch))
    return _summed(found)


def _summed(moments: list[Tensors]) -> Tensors:
    return {view: torch.stack([part[view] for part in moments]).sum(0).cpu() for view in moments[0]}


def _mix(
    features: Features,
    camera_changes: Features,
    shares: NDArray[np.float64],
    width: int,
    seed: int,
    device: torch.device,
) -> Iterator[tuple[Tensors, Features]]:
    unmixed = torch.tensor(features, device=device)
    mixing = fit_mixing(unmixed, torch.tensor(camera_changes, device=device), shares, width, seed)
    mixed = unmixed.sub_(mixing["centre"]) @ mixing["weight"]
    yield {name: tensor.cpu() for name, tensor in mixing.items()}, mixed.cpu().numpy()
