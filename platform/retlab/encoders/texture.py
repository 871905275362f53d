"""A view's texture: the covariance of its patch tokens, which keeps what a mean of them averages away.

The matrix's square root weighs a rare kind of patch, such as a lesion, nearer to a common one (Li et al., CVPR 2018).
N is the batch, B the blocks that are read, L the patches, D the ViT's width, and d the directions that are kept of it.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor

ROOT_STEPS = 8  # of Newton and Schulz's iteration. More would only raise the faintest directions


def patch_weights(patches: Tensor, spread: float) -> Tensor:
    """[L, 1], summing to 1: a bell about the view's centre, whose deviation is `spread` times half its side."""
    grid = math.isqrt(int(patches.shape[-2]))
    along = (-((torch.linspace(-1, 1, 2 * grid + 1, device=patches.device)[1::2] / spread) ** 2) / 2).exp()
    return (along[:, None] * along / along.sum() ** 2).reshape(-1, 1)


def texture(patches: Tensor, basis: Tensor, spread: float) -> Tensor:
    """[N, B, L, D] and [B, D, d] to [N, B * d * (d + 1) / 2]: the upper triangle of each covariance's root."""
    weights, projected, kept = patch_weights(patches, spread), patches @ basis, basis.shape[-1]
    centred = projected - (weights * projected).sum(-2, keepdim=True)
    upper = [row * kept + column for row in range(kept) for column in range(row, kept)]
    return square_root(centred.mT @ (weights * centred)).flatten(2)[..., upper].flatten(1)


def square_root(covariances: Tensor, steps: int = ROOT_STEPS) -> Tensor:
    """Of each [..., d, d], by products alone, so that it has a gradient and exports to ONNX."""
    identity = torch.eye(covariances.shape[-1], device=covariances.device)
    trace = (covariances * identity).sum((-2, -1), keepdim=True) + 1e-12
    root, inverse = covariances / trace, identity
    for _ in range(steps):
        step = 1.5 * identity - 0.5 * inverse @ root
        root, inverse = root @ step, step @ inverse
    return root * trace.sqrt()


def token_moments(patches: Tensor, spread: float) -> Tensor:
    """[N, B, L, D] to [B, 1 + D, 1 + D]: weighted sums of the products of (1, token). Those of batches add up."""
    padded = torch.nn.functional.pad(patches, (1, 0), value=1)
    return (padded.mT @ (patch_weights(patches, spread) * padded)).sum(0)


def fit_basis(moments: Tensor, kept: int) -> Tensor:
    """[B, D, d]: the tokens' principal directions, half whitened, so that the strongest don't drown the rest."""
    moments = moments.double() / moments[:, :1, :1]
    variances, directions = torch.linalg.eigh(moments[:, 1:, 1:] - moments[:, 1:, :1] * moments[:, :1, 1:])
    variances = variances.maximum(1e-6 * variances[:, -1:] + 1e-12)
    kept = min(kept, variances.shape[1] - 1)  # a final norm leaves one direction with nothing but rounding error
    basis: Tensor = (directions / variances[:, None] ** 0.25)[..., -kept:].float().contiguous()
    return basis
