"""An objective of your own: each token that the student sees predicts the contrast inside its patch."""

import numpy as np
from torch import nn
from torch.nn.functional import mse_loss

from retlab.pretraining.objectives import Objective


class Contrast(Objective):
    defaults = {"channel": 1}  # green, where vessels and haemorrhages are darkest

    @staticmethod
    def stage(rows, term):
        """Runs in the stream, in NumPy, on the augmented views: uint8 [N, S, S, 3]."""
        pixels, side = rows["image"][..., term.options["channel"]], term.patch_size
        grid = pixels.shape[1] // side
        spread = pixels.reshape(-1, grid, side, grid, side).std(axis=(2, 4), dtype=np.float32)
        return {"contrast": np.log1p(spread).reshape(-1, grid * grid)}  # [N, patches]

    def build(self):
        self.head = nn.Linear(self.student.width, 1)

    def forward(self, output, batch):
        predicted = self.head(output.patch_tokens)[..., 0].float()  # [N, visible patches]
        target = batch["contrast"].gather(1, batch["visible"])
        return {"loss": mse_loss(predicted, target), "error": (predicted - target).abs().mean()}
