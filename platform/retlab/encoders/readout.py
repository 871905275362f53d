"""Read-outs: which of a ViT's blocks and tokens make its features. `cls`, the network's own output, needs none."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from retlab.encoders import forward


@dataclass(frozen=True)
class Reading:
    """Blocks are given as shares of the depth, so that one reading suits ViTs of any size."""

    first: float  # the first block that is read; the last always is
    step: float = 0  # between the blocks that are read; 0 for every block
    patches: bool = False  # whether the mean and the maximum of the patch tokens join the pooled feature

    def blocks(self, depth: int) -> range:
        """From 0, the last first."""
        return range(depth - 1, math.ceil(self.first * depth) - 2, -max(1, round(self.step * depth)))


READINGS = {
    "blocks": Reading(first=1 / 3),  # 4 to 12, of 12
    "blocks+patches": Reading(first=1 / 2, step=1 / 4, patches=True),  # 6, 9 and 12
}


class ReadOut(nn.Module):
    """A ViT whose features are joined from several blocks. Its usual ones come first.

    Being the encoder's network, it is fine-tuned, exported and sent to workers like any other.
    """

    def __init__(self, vit: nn.Module, name: str) -> None:
        super().__init__()
        self.vit, self.name, self.reading = vit, name, READINGS[name]
        self.read = self.reading.blocks(len(forward.blocks_of(vit)))

    def forward(self, images: Tensor) -> Tensor:
        """[N, 3, S, S] to [N, blocks * D], or three times as wide with the patches."""
        return self.from_tokens(forward.embed_images(self.vit, images))

    def from_tokens(self, embedded: Tensor) -> Tensor:
        """The same, from the first block's input."""
        return self.pool(self.outputs(embedded))

    def outputs(self, embedded: Tensor) -> list[Tensor]:
        """The tokens after each block that is read, the last first. Only [CLS], where nothing else is pooled."""
        cls_alone = forward.pools_cls(self.vit) and not self.reading.patches
        blocks = enumerate(forward.block_outputs(self.vit, embedded, cls_alone))
        return [tokens[:, :1] if cls_alone else tokens for index, tokens in blocks if index in self.read][::-1]

    def patches(self, outputs: list[Tensor]) -> Tensor:
        """[N, blocks, L, D], through the final norm."""
        prefix = forward.prefix_length(self.vit)
        return torch.stack([forward.normed(self.vit, tokens[:, prefix:]) for tokens in outputs], 1)

    def pool(self, outputs: list[Tensor]) -> Tensor:
        parts = [torch.stack([forward.pooled(self.vit, tokens) for tokens in outputs], 1)]
        if self.reading.patches:
            parts += [(patches := self.patches(outputs)).mean(2), patches.amax(2)]
        return torch.cat(parts, 2).flatten(1)

    def usual(self, features: Tensor) -> Tensor:
        """The part of its features that the ViT alone would give."""
        return features.chunk(len(self.read) * (3 if self.reading.patches else 1), 1)[0]

    def extra_repr(self) -> str:
        return self.name
