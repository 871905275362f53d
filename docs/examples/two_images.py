"""A contrastive objective: the student's [CLS] for two augmentations of one photograph must agree."""

import torch
from torch import nn
from torch.nn.functional import cross_entropy, normalize

from retlab.pretraining.objectives import Objective


class Agreement(Objective):
    defaults = {"temperature": 0.2}

    @staticmethod
    def wants_second_image(term):
        return True

    def build(self):
        self.head = nn.Linear(self.student.width, 64)

    def forward(self, output, batch):
        second = self.student.encode(batch["second_patches"], batch["second_visible"])
        ours = normalize(self.head(output.summary).float())  # [N, 64]
        theirs = normalize(self.head(second.summary).float())
        similarity = ours @ theirs.T / self.term.options["temperature"]  # [N, N], among this worker's photographs
        return {"loss": cross_entropy(similarity, torch.arange(len(ours), device=ours.device))}
