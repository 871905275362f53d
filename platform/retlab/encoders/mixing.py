"""A fixed linear map that makes joined views' features fit for any probe, and for any camera.

A probe z-scores each feature, which would leave the lesion network's 35 no say beside the ViT's thousands. After a
rotation every feature has about the same variance, so z-scoring changes nothing and the parts keep their weights.
The directions along which another camera moves the features are damped, so that a probe doesn't rely on them.

N is the photographs, M their altered copies, D the unmixed features, and W the mixed ones.
"""

from __future__ import annotations

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

CONSTANT = 1e-6  # a feature that deviates less says nothing
FAINTEST = 1e-3  # of a feature's mean. Scaling up a smaller deviation would scale up its rounding too
DAMPING = 3000  # a direction in which cameras move 1/3000 of the features' variance keeps half of its own


def fit_mixing(
    features: Tensor, camera_changes: Tensor, shares: NDArray[np.float64], width: int, seed: int
) -> dict[str, Tensor]:
    """`centre` [D] and `weight` [D, W]: weighted z-scores, on their principal components, rotated and damped.

    `camera_changes` [M, D] is how the features of some photographs change when another camera takes them.
    """
    width = min(width, features.shape[1])
    random = np.random.default_rng(seed)
    deviation, centre = torch.std_mean(features, 0, correction=0)
    importance = features.new_tensor(np.sqrt(width * shares))
    scales = torch.where(deviation < CONSTANT, 0, importance / deviation.maximum(FAINTEST * centre.abs()))
    weighted = (features - centre).mul_(scales)

    components = _principal_components(weighted, min(width, len(features) - 1))
    # Few photographs span few directions. Random ones, drawn by the parts' weights, fill the rest.
    spare = importance[:, None] * features.new_tensor(random.normal(size=(len(shares), width - components.shape[1])))
    basis = torch.linalg.qr(torch.cat([components, spare], 1)).Q
    rotation = torch.linalg.qr(features.new_tensor(random.normal(size=(width, width)))).Q
    projection = basis @ rotation

    total_variance = (weighted @ projection).square().mean(0).sum()
    damping = _damping(camera_changes * scales @ projection, total_variance)
    return {"centre": centre, "weight": (scales[:, None] * projection @ damping).contiguous()}


def _principal_components(centred: Tensor, count: int) -> Tensor:
    """[D, count], unscaled. There are far more features than photographs, so they come from the Gram matrix."""
    _, eigenvectors = torch.linalg.eigh(centred @ centred.T)  # the strongest last
    components: Tensor = centred.T @ eigenvectors.flip(1)[:, :count]
    return components


def _damping(changes: Tensor, total_variance: Tensor) -> Tensor:
    """[W, W]. With it, a probe's usual penalty also charges for how much the `changes` [M, W] move its answer."""
    second_moments = changes.T @ changes / len(changes)
    variances, directions = torch.linalg.eigh(second_moments / (total_variance + CONSTANT))
    kept = (1 + DAMPING * variances.clamp(min=0)).rsqrt()
    damping: Tensor = (directions * kept) @ directions.T
    return damping
