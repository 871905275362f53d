"""A fixed linear map that makes joined views' features fit for any probe.

A probe z-scores each feature, which would leave the lesion network's 35 no say beside the ViT's thousands. After a
rotation every feature has about the same variance, so z-scoring changes nothing and the parts keep their weights.
"""

from __future__ import annotations

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

CONSTANT = 1e-6  # a feature that deviates less says nothing
FAINTEST = 1e-3  # of a feature's mean. Scaling up a smaller deviation would scale up its rounding too


def fit_mixing(features: Tensor, shares: NDArray[np.float64], width: int, seed: int) -> dict[str, Tensor]:
    """`centre` [D] and `weight` [D, width]: weighted z-scores, on their principal components, rotated at random.

    `features` [N, D] has far more columns than rows, so the components come from its Gram matrix.
    """
    count, width = len(features), min(width, features.shape[1])
    deviation, centre = torch.std_mean(features, 0, correction=0)
    importance = features.new_tensor(np.sqrt(width * shares))
    scales = torch.where(deviation < CONSTANT, 0, importance / deviation.maximum(FAINTEST * centre.abs()))
    weighted = (features - centre).mul_(scales)

    spanned = min(width, count - 1)
    _, eigenvectors = torch.linalg.eigh(weighted @ weighted.T)  # the strongest last
    components = weighted.T @ eigenvectors.flip(1)[:, :spanned]
    # Few photographs span few directions. Random ones, drawn by the parts' weights, fill the rest.
    random = np.random.default_rng(seed)
    spare = importance[:, None] * features.new_tensor(random.normal(size=(len(shares), width - spanned)))
    basis = torch.linalg.qr(torch.cat([components, spare], 1)).Q
    rotation = torch.linalg.qr(features.new_tensor(random.normal(size=(width, width)))).Q
    return {"centre": centre, "weight": (scales[:, None] * basis @ rotation).contiguous()}
