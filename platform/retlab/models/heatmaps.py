"""Heat maps: a photograph's log-odds, shared out among the places that it came from.

The head is linear, so the log-odds is that of the average training photograph plus one term for each feature. The terms
of a *part* (a plain encoder, one of the joined views, or one kind of lesion) are added up, and that sum is spread over
the places that gave rise to it. A map therefore has the model's own unit, and adds up to what the photograph changed.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.ndimage import gaussian_filter
from scipy.special import softmax
from torch import Tensor, nn
from torch.nn.functional import avg_pool2d, interpolate, max_pool2d

from retlab.encoders.joined import JoinedNetwork, Square
from retlab.encoders.lesion_network import STRIDE
from retlab.errors import UserError
from retlab.evaluation.classifier import Classifier
from retlab.models.model import Model
from retlab.stats.metrics import is_one_of_many

HeatMap = NDArray[np.float32]
ATTENTION_INPUTS = (".norm1", ".ln_1")  # timm's name, and open_clip's
LATE_SHARE = 1 / 3  # of a ViT's blocks
CELL = 16  # pixels to a cell of the joined views' map
BLUR = 0.6  # cells: a lesion often lies across a cell's edge


def heat_maps(model: Model, pixels: NDArray[np.uint8], classes: Sequence[int]) -> list[HeatMap]:
    """For one photograph [S, S, 3], a map [G, G] for each class: how far each cell raises or lowers its log-odds.

    A regression's map is in standard deviations of the model's predictions.
    """
    images = model.encoder.normalise(torch.tensor(pixels[None], device=model.encoder.device))
    network = model.encoder.model
    with torch.enable_grad():
        if isinstance(network, JoinedNetwork):
            return list(_joined_maps(model, network, images.requires_grad_(), classes))
        return list(_plain_maps(model, images.requires_grad_(), classes))


def _plain_maps(model: Model, images: Tensor, classes: Sequence[int]) -> Iterator[HeatMap]:
    """A CNN's places are those of its last feature map (HiResCAM, Draelos and Carin 2020).

    A ViT's last patch tokens may reach no logit, so its places are the tokens that its late blocks attend to.
    """
    classifier = Classifier(model.encoder, model.head, model.projected).to(images.device)
    modules = dict(model.encoder.model.named_modules())
    attention_inputs = [module for name, module in modules.items() if name.endswith(ATTENTION_INPUTS)]
    with _recorded(modules.values()) as outputs, _recorded(attention_inputs) as attended:
        features = classifier.features(images)[0]
    tokens = [output for output in attended if output.ndim == 3]
    feature_maps = [output for output in outputs if output.ndim == 4 and min(output.shape[1:]) > 1]
    layers = tokens[-math.ceil(LATE_SHARE * len(tokens)) :] or feature_maps[-1:]
    if not layers:
        raise UserError(f"'{model.encoder.name}' has no feature map or patch tokens, so it has no heat maps.")

    for index in classes:
        change = _feature_weights(model, features, index) @ (features - classifier.mean)
        yield _shared_out(change, _influence(change, layers)).cpu().numpy()


def _joined_maps(model: Model, network: JoinedNetwork, images: Tensor, classes: Sequence[int]) -> Iterator[HeatMap]:
    """A view's places are its patch tokens, and a kind of lesion's are where the lesion network finds it."""
    vit: Any = network.whole.vit
    final_norms = [norm for norm in (vit.norm, vit.fc_norm) if not isinstance(norm, nn.Identity)]
    with _recorded(final_norms) as outputs:
        unmixed = network.changed(mixing=None).to(images.device)(images)[0]
    tokens = [output for output in outputs if output.ndim == 3]
    mixing = network.mixing()
    deviations = unmixed - (mixing["centre"] if mixing else unmixed.new_tensor(model.head.mean))
    features = deviations @ mixing["weight"] if mixing else unmixed

    oriented, widths = network.oriented(images, images).detach(), network.widths()
    lesions = _lesion_chances(network, oriented)
    for index in classes:
        weights = _feature_weights(model, features, index)
        weights = mixing["weight"] @ weights if mixing else weights
        terms = dict(zip(widths, (weights * deviations).split(list(widths.values())), strict=True))
        parts = []
        for view, place in zip(network.views, network.places(oriented), strict=True):
            change = torch.cat([terms[part] for part in (view, f"{view} texture") if part in terms]).sum()
            parts.append(_shared_out(change, _in_cells(_influence(change, tokens), place, images.shape[-1])))
        if lesions:
            changes = terms["lesions"].detach().view(-1, len(lesions)).sum(0)  # [kinds]
            parts += [change * found / (found.sum() or 1) for change, found in zip(changes, lesions, strict=True)]
        heat = network.oriented(images, torch.stack(parts).sum(0)[None, None])[0, 0]
        yield gaussian_filter(heat.cpu().numpy(), BLUR)


def _feature_weights(model: Model, features: Tensor, index: int) -> Tensor:
    """[D]: how the calibrated log-odds of a class moves with each of this photograph's features."""
    head, kind = model.head, model.task.kind
    one_logit = np.array([[-1.0], [1.0]])  # a binary head's, which speaks against its first class
    by_logit = (one_logit if kind == "binary" else np.eye(len(head.bias)))[index]
    if is_one_of_many(kind):  # against the other classes, each as far as it is likely
        logits = head.logits(features.detach().cpu().numpy())
        by_logit -= softmax(np.nan_to_num(np.where(by_logit, -np.inf, logits), neginf=-1e30))
    weights = head.weight @ by_logit / head.std
    unit = model.familiarity.spread_along(weights, head.std) if kind == "regression" else model.manifest.temperature
    return features.new_tensor(weights / (unit or 1))


def _influence(change: Tensor, layers: Sequence[Tensor]) -> Tensor:
    """[G, G]: gradient times activation, over the layers that the change depends on. Each counts from its mean."""
    gradients = torch.autograd.grad(change, layers, retain_graph=True, allow_unused=True)
    grids = []
    for layer, gradient in zip(layers, gradients, strict=True):
        if gradient is not None and gradient.any():  # another view's is zero
            activations, slopes = _as_grid(layer[0].detach()), _as_grid(gradient[0])
            grids.append(((activations - activations.mean((0, 1))) * slopes).sum(2))
    if not grids:  # a label that training couldn't learn
        return change.new_zeros(1, 1)
    return torch.stack([grid for grid in grids if grid.shape == grids[-1].shape]).sum(0)


def _as_grid(output: Tensor) -> Tensor:
    """Tokens [L, D] or a feature map, as [G, G, D]."""
    if output.ndim == 3:
        has_channels_first = output.shape[1] == output.shape[2]
        return output.permute(1, 2, 0) if has_channels_first else output
    side = math.isqrt(len(output))  # [CLS] and the registers come first, and are fewer than a row
    return output[-side * side :].reshape(side, side, -1)


def _shared_out(change: Tensor, influence: Tensor) -> Tensor:
    """A map that adds up to the change, over the places that push its way. Ordinary anatomy pushes both ways."""
    shares = (change.detach().sign() * influence).relu()
    if not shares.any():  # no place stands out
        shares = torch.ones_like(shares)
    return change.detach() * shares / shares.sum()


def _in_cells(grid: Tensor, place: Square, size: int) -> Tensor:
    """A view's own grid, laid where the view lies in the photograph."""
    canvas = grid.new_zeros(3 * size, 3 * size)  # a view may reach beyond the photograph
    top, left = size + place.top, size + place.left
    enlarged = interpolate(grid[None, None], (place.side, place.side), mode="bilinear")[0, 0]
    canvas[top : top + place.side, left : left + place.side] = enlarged
    return avg_pool2d(canvas[None, size:-size, size:-size], CELL)[0]


@torch.no_grad()
def _lesion_chances(network: JoinedNetwork, oriented: Tensor) -> list[Tensor]:
    """For each kind of lesion, its highest probability in each cell."""
    if network.lesions is None:
        return []
    logits, field = network.lesions.maps(oriented)
    return list(max_pool2d(logits.sigmoid() * field, CELL // STRIDE)[0])


@contextlib.contextmanager
def _recorded(modules: Iterable[nn.Module]) -> Iterator[list[Tensor]]:
    """The tensors that these modules give while the block runs, in order."""
    outputs: list[Tensor] = []

    def record(module: nn.Module, inputs: Any, output: Any) -> None:
        if isinstance(output, Tensor):
            outputs.append(output)

    with contextlib.ExitStack() as hooks:
        for module in modules:
            hooks.enter_context(module.register_forward_hook(record))
        yield outputs
