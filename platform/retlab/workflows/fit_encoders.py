"""The encoders among which `fit` chooses: those that the user names, or else the joined views."""

from __future__ import annotations

from collections.abc import Iterator

from retlab.config.features import FeatureSettings
from retlab.config.fit import FitSettings
from retlab.config.lesion_network import LesionNetworkSettings
from retlab.data.selection import Selection
from retlab.encoders.adapting import adapted
from retlab.encoders.encoder import Encoder
from retlab.encoders.forward import is_timm_vit, is_vit
from retlab.encoders.joined import WIDEST_READOUT
from retlab.encoders.loading import load_encoder
from retlab.encoders.names import split_options
from retlab.encoders.timm_models import TimmEncoder, join_views
from retlab.errors import UserError
from retlab.runtime.cluster import Cluster
from retlab.study.candidates import Candidate, candidates_from
from retlab.workflows.features import EncoderLike, as_encoder
from retlab.workflows.lesion_network import train_lesion_network

USUAL_SIZE = 224


def named_candidates(given: EncoderLike, settings: FitSettings) -> Iterator[Candidate]:
    """At each size and with each read-out, unless the user has fixed it."""
    fixed = {} if isinstance(given, Encoder) else split_options(given)[1]
    for size in (None,) if "image_size" in fixed else dict.fromkeys(settings.choose.sizes or (None,)):
        source = as_encoder(given, FeatureSettings(image_size=size))
        is_open = source.readout == "cls" and "readout" not in fixed and is_vit(source.model)
        yield from candidates_from(adapted(source, readout=WIDEST_READOUT) if is_open else source, is_open)


def default_vits(settings: FitSettings) -> list[TimmEncoder]:
    """The ViT that reads the views, at each size."""
    vits = []
    for size in settings.choose.sizes or (USUAL_SIZE,):
        vit = load_encoder(settings.views.encoder, image_size=size, readout="cls")
        if not isinstance(vit, TimmEncoder) or not is_timm_vit(vit.backbone) or vit.projection:
            raise UserError(f"views.encoder must be a plain ViT, and '{vit.name}' isn't. Give it as --encoder.")
        vits.append(vit)
    return vits


def view_candidates(
    cluster: Cluster, vits: list[TimmEncoder], selection: Selection, settings: FitSettings
) -> list[Candidate]:
    """Each ViT with its views, which are learnt from the selected photographs, without their labels."""
    views = settings.views
    network = load_encoder(views.lesions) if isinstance(views.lesions, str) else None
    if views.lesions is True:
        wanted = LesionNetworkSettings(seed=settings.seed, network=views.network)
        network, _ = train_lesion_network(cluster, selection.corpus, wanted, settings.features.device)
    joined = [join_views(adapted(vit, readout=WIDEST_READOUT), views.disc, network) for vit in vits]
    return [candidate for encoder in joined for candidate in candidates_from(encoder, offer_cls=True)]
