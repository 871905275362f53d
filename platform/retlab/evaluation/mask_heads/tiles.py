"""Training tiles, each a pure function of its seed, so that neither a resume nor the worker count changes them."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from retlab.data.annotations import read_annotated
from retlab.data.corpus import Corpus
from retlab.evaluation.mask_heads.canvas import CELL, Canvas
from retlab.evaluation.mask_heads.networks import enhanced
from retlab.evaluation.tokens import StoredTokens
from retlab.stats.bootstrap import Floats

IN_MEMORY = 48  # photographs, of up to 60 MB each
ON_A_FINDING = 0.5  # the share of tiles that are placed on a marked pixel, since lesions are rare
WITHOUT_TOKENS = 0.25  # or the decoder would learn the few training photographs by their tokens


class Tile(NamedTuple):
    """One tile, or a batch of them."""

    pixels: Tensor  # [6, S, S]
    tokens: Tensor  # [D, S / CELL, S / CELL]
    truth: Tensor  # [classes, S, S], the share of each pixel
    counted: Tensor  # [classes, S, S]: inside the field, and of a class that is known


class Tiles:
    """The training tiles of some photographs. `targets` [photographs, classes] says which classes each has."""

    def __init__(
        self,
        corpus: Corpus,
        tokens: StoredTokens,
        targets: Floats,
        classes: Sequence[str],
        canvas: Canvas,
        side: int,
        augment: bool,
    ) -> None:
        self.corpus, self.tokens, self.targets, self.classes = corpus, tokens, targets, classes
        self.canvas, self.augment = canvas, augment
        self.side = min(side, *canvas.padded)
        self._whole = functools.lru_cache(IN_MEMORY)(self._load)

    def batch(self, pool_seed: Sequence[int], seeds: Sequence[Sequence[int]]) -> Tile:
        """`pool_seed` chooses the photographs that are held in memory."""
        pool = np.random.default_rng(pool_seed).permutation(len(self.targets))[:IN_MEMORY]
        tiles = [self._tile(pool, np.random.default_rng(seed)) for seed in seeds]
        return Tile(*map(torch.stack, zip(*tiles, strict=True)))

    def _tile(self, pool: np.ndarray, random: np.random.Generator) -> Tile:
        sought = random.integers(len(self.classes))
        having = pool[self.targets[pool, sought] == 1]
        is_on_a_finding = random.random() < ON_A_FINDING and len(having) > 0
        index = random.choice(having if is_on_a_finding else pool)
        whole, cells = self._whole(index)
        places = cells[sought] if is_on_a_finding and len(cells[sought]) else cells[-1]

        span = self.side // CELL
        corner = random.choice(places) - random.integers(span, size=2)
        top, left = corner.clip(0, np.array(whole.tokens.shape[1:]) - span)
        tokens = whole.tokens[:, top : top + span, left : left + span].float()
        box = np.s_[:, top * CELL : top * CELL + self.side, left * CELL : left * CELL + self.side]
        known = torch.tensor(~np.isnan(self.targets[index]))[:, None, None]
        tile = Tile(whole.pixels[box].float(), tokens, whole.truth[box] / 255, (whole.counted[box] & known).float())
        return _augmented(tile, random) if self.augment else tile

    def _load(self, index: int) -> tuple[Tile, list[np.ndarray]]:
        """The whole canvas, and the cells in which each class lies, and lastly the field."""
        image, field, masks = read_annotated(self.corpus, index, self.classes)
        placed = self.canvas.place(field)
        shares = placed.onto(np.concatenate([masks, field[None]]))
        cells = [plane.nonzero().numpy() for plane in torch.nn.functional.max_pool2d(shares, CELL)]
        tokens = torch.from_numpy(self.tokens.read(index)).permute(2, 0, 1)
        pixels = enhanced(placed.photograph(image))[0].half()
        return Tile(pixels, tokens, (255 * shares[:-1]).round().byte(), shares[-1:] > 0.5), cells


def _augmented(tile: Tile, random: np.random.Generator) -> Tile:
    """Turned, mirrored, and with another contrast and tint. A token keeps its content, and moves with its patch."""
    turns, mirrored = int(random.integers(4)), random.random() < 0.5
    pixels, tokens, truth, counted = ((part.mT if mirrored else part).rot90(turns, (1, 2)) for part in tile)
    gain = np.exp(random.normal(0, 0.15) + random.normal(0, 0.1, (6, 1, 1)))
    tint = random.normal(0, 0.1, (6, 1, 1)) * (np.arange(6) >= 3)[:, None, None]
    if random.random() < WITHOUT_TOKENS:
        tokens = tokens.mean((1, 2), keepdim=True).expand_as(tokens)
    return Tile(pixels * torch.tensor(gain).float() + torch.tensor(tint).float(), tokens, truth, counted)
