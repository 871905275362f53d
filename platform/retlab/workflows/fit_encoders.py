"""The encoders among which `fit` chooses: those that the user names, or else the joined views."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from retlab.clinical.candidates import Candidate, candidates_from
from retlab.cluster.connection import Cluster
from retlab.config.features import FeatureSettings
from retlab.config.fit import FitSettings
from retlab.config.lesion_network import LesionNetworkSettings
from retlab.data.selection import Selection
from retlab.encoders.adapting import adapted
from retlab.encoders.encoder import Encoder
from retlab.encoders.forward import is_timm_vit, is_vit
from retlab.encoders.joined import TEXTURED, WIDEST_READOUT
from retlab.encoders.loading import load_encoder
from retlab.encoders.names import split_options
from retlab.encoders.timm_models import TimmEncoder
from retlab.errors import UserError
from retlab.workflows.feature_precision import quickest_precision
from retlab.workflows.features import EncoderLike, as_encoder
from retlab.workflows.lesion_network import cached_lesion_network
from retlab.workflows.views import ViewLearner

USUAL_SIZE, MIXED_FEATURES = 224, 1024
VIEWS_SEED = 0  # and not fit's own seed: every fit of these photographs, and the default pretrain, then shares a cache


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
    views, how = settings.views, settings.features
    if isinstance(views.lesions, str):
        lesions = load_encoder(views.lesions)
    elif views.lesions:
        wanted = LesionNetworkSettings(seed=VIEWS_SEED, device=how.device, network=views.network)
        lesions, _ = cached_lesion_network(cluster, selection, wanted)
    else:
        lesions = None
    is_wanted = {"disc texture": views.disc, "lesions": lesions is not None}
    parts = {part: weight for part, weight in TEXTURED.items() if is_wanted.get(part, True)}
    precision = quickest_precision(cluster, vits[0], how.device, how.precision)
    learner = ViewLearner(cluster, selection, MIXED_FEATURES, VIEWS_SEED, how.device, precision)
    joined = [replace(learner.join(vit, parts, lesions), name=f"{vit.name} with views") for vit in vits]
    return [candidate for encoder in joined for candidate in candidates_from(encoder, offer_cls=False)]
