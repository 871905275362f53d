"""A built-in objective, changed: HighFreqMI whose teacher sees the patches that look most like lesions."""

import torch
from torch.nn.functional import adaptive_max_pool2d, interpolate

import retlab
from retlab.frequency.on_device import top_tokens
from retlab.pretraining.objectives.high_frequency import HighFrequency


class LesionTokens(HighFrequency):
    defaults = {"network": "runs/lesions"}  # from `retlab lesions`
    stage = stage_on_device = None  # no Fourier score

    def build(self):
        super().build()
        network = retlab.load_encoder(self.term.options["network"])
        self.finder, self.size = network.model.requires_grad_(False), network.preprocessing.size

    @torch.no_grad()
    def choose(self, views):
        """uint8 [N, S, S, 3] to the patches [N, H] that have the highest logit of any kind."""
        logits, field = self.finder.maps(interpolate(views.permute(0, 3, 1, 2) / 255, self.size, mode="bilinear"))
        strongest = torch.where(field, logits.amax(1, keepdim=True), -torch.inf)
        scores = adaptive_max_pool2d(strongest, views.shape[1] // self.term.patch_size).flatten(1)
        return top_tokens(scores, self.term.settings.frequency.ratio)

    def run_networks(self, tokens, batch):
        return super().run_networks(tokens, batch | {"high_frequency": self.choose(batch["image"])})
