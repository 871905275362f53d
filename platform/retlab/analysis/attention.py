"""The principal components of [CLS]'s attention across heads, as colours (the RetMAE paper's figure 6)."""

from __future__ import annotations

import numpy as np
import torch
from numpy.typing import NDArray

from retlab.encoders.encoder import Encoder
from retlab.encoders.vit import Vit
from retlab.stats.bootstrap import Floats

CLIPPED_SHARE = 0.02  # at each end of a component


@torch.inference_mode()
def attention_colours(encoder: Encoder, pixels: NDArray[np.uint8]) -> Floats:
    """[N, S, S, 3] to RGB in [0, 1], [N, G, G, 3], from the last block. One PCA serves all N, so colours compare."""
    vit = Vit(encoder)
    images = encoder.normalise(torch.tensor(pixels, device=encoder.device))
    attention = vit.trace(images, watched=[len(vit.blocks) - 1]).attention[0].flatten(0, 1).cpu().double().numpy()
    centred = attention - attention.mean(0)
    components = centred @ np.linalg.svd(centred, full_matrices=False)[2][:3].T
    components *= np.where((components**3).sum(0) < 0, -1, 1)  # the rare, strongly attended side is the bright one
    low, high = np.quantile(components, [CLIPPED_SHARE, 1 - CLIPPED_SHARE], 0)
    colours = ((components - low) / np.maximum(high - low, 1e-12)).clip(0, 1)
    return np.pad(colours, ((0, 0), (0, 3 - colours.shape[1]))).reshape(len(pixels), vit.grid, vit.grid, 3)
