"""A pre-training run's views: those of its start, which teach the ViT, and those of the encoder that it ends with."""

from __future__ import annotations

import functools
from typing import cast

from retlab.cluster.connection import Cluster
from retlab.config.lesion_network import LesionNetworkSettings
from retlab.config.settings import PretrainSettings
from retlab.data.selection import Selection
from retlab.encoders.encoder import Encoder
from retlab.encoders.joined import POOLED, TEXTURED, TRAINED, Parts
from retlab.encoders.loading import load_encoder
from retlab.encoders.timm_models import CONFIG, TimmEncoder
from retlab.io.storage import Location
from retlab.workflows.feature_precision import quickest_precision
from retlab.workflows.lesion_network import cached_lesion_network
from retlab.workflows.views import ViewLearner

START_VIEWS_FOLDER = "views"


class RunViews:
    """Learns them when they are first needed, from the photographs that the run trains on."""

    def __init__(
        self, cluster: Cluster, run: Location, settings: PretrainSettings, selection: Selection, start: Encoder
    ) -> None:
        self.cluster, self.run, self.settings, self.selection = cluster, run, settings, selection
        views, train = settings.views, settings.train
        self.lesion_settings = LesionNetworkSettings.of_run(settings)
        seed = self.lesion_settings.seed
        precision = quickest_precision(cluster, start, train.device, train.precision)
        self.learner = ViewLearner(cluster, selection, views.features, seed, train.device, precision)

    @functools.cached_property
    def lesions(self) -> tuple[TimmEncoder, list[float]]:
        """The lesion network, and the loss of each of its steps."""
        return cached_lesion_network(self.cluster, self.selection, self.lesion_settings)

    def of_start(self) -> TimmEncoder:
        """They are kept in the run, so that it resumes with the same teacher on any machine."""
        folder = self.run / START_VIEWS_FOLDER
        if not (folder / CONFIG).is_file():
            self._joined_to("start", TEXTURED).save(folder)
        return cast(TimmEncoder, load_encoder(folder))

    def write_encoder(self) -> None:
        """Join the views to `encoder/`, or write it from `start/` where the ViT was left alone."""
        if self.settings.views.train_vit:
            encoder = self._joined_to("encoder", TRAINED)
        else:
            encoder = self._joined_to("start", TEXTURED)
        encoder.save(self.run / "encoder")

    def _joined_to(self, vit_folder: str, textured_parts: Parts) -> TimmEncoder:
        parts = textured_parts if self.settings.views.textures else POOLED
        lesion_network, _ = self.lesions
        return self.learner.join(load_encoder(self.run / vit_folder), parts, lesion_network)
