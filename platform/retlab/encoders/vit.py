"""Looking inside timm's and open_clip's ViTs. N is the batch, L the patches, K the kept ones, H the heads."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from timm.models.vision_transformer import VisionTransformer
from torch import Tensor
from torch.nn.functional import linear

from retlab.encoders.encoder import Encoder
from retlab.errors import UserError


@dataclass
class Trace:
    features: list[Tensor] = field(default_factory=list)  # [N, D] after each block, pooled as the encoder pools
    patches: list[Tensor] = field(default_factory=list)  # [N, K, D] after each watched block
    attention: list[Tensor] = field(default_factory=list)  # [N, K, H] from [CLS] to the patches, in each of those


class Vit:
    def __init__(self, encoder: Encoder) -> None:
        model: Any = encoder.model
        self.model, self.is_timm = model, isinstance(model, VisionTransformer)
        if self.is_timm:
            self.blocks, self.prefix, patch = model.blocks, model.num_prefix_tokens, model.patch_embed.patch_size
        elif hasattr(getattr(model, "transformer", None), "resblocks"):
            self.blocks, self.prefix, patch = model.transformer.resblocks, 1, model.patch_size
        else:
            raise UserError(
                f"'{encoder.name}' is a {type(model).__name__}, which has no patch tokens to keep or drop. "
                "The analyses need a plain ViT of timm's or open_clip's. `retlab evaluate` takes CNNs too."
            )
        self.patch_size = int(patch[0])
        self.grid = encoder.preprocessing.size // self.patch_size

    def trace(self, images: Tensor, kept: Tensor | None = None, watched: Sequence[int] = ()) -> Trace:
        """One forward pass of normalised images, in which only the patches `kept` [N, K] reach the first block."""
        trace = Trace()

        def drop(_: Any, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
            tokens, prefix = inputs[0], self.prefix
            assert kept is not None
            chosen = torch.take_along_dim(tokens[:, prefix:], kept[..., None], 1)
            return torch.cat([tokens[:, :prefix], chosen], 1), *inputs[1:]

        def record(layer: int, block: Any, inputs: tuple[Any, ...], tokens: Tensor) -> None:
            trace.features.append(self._pooled(tokens).float().clone())  # a view would keep all the tokens alive
            for _ in range(watched.count(layer)):
                trace.patches.append(tokens[:, self.prefix :].float())
                trace.attention.append(self._attention(block, inputs[0]))

        with contextlib.ExitStack() as hooks:
            if kept is not None:
                hooks.enter_context(self.blocks[0].register_forward_pre_hook(drop))
            for layer, block in enumerate(self.blocks):
                hooks.enter_context(block.register_forward_hook(functools.partial(record, layer)))
            self.model(images)
        return trace

    def _pooled(self, tokens: Tensor) -> Tensor:
        model = self.model
        pooled: Tensor = model.forward_head(model.norm(tokens)) if self.is_timm else model._pool(tokens)[0]
        return pooled

    def _attention(self, block: Any, tokens: Tensor) -> Tensor:
        """Fused attention keeps no weights, so they are computed again. Without [CLS], the mean of all queries'."""
        layer = block.attn
        if self.is_timm:
            projected = layer.qkv(block.norm1(tokens))
        else:
            projected = linear(block.ln_1(tokens), layer.in_proj_weight, layer.in_proj_bias)
        queries, keys, _ = projected.unflatten(-1, (3, layer.num_heads, -1)).permute(2, 0, 3, 1, 4)  # [N, H, tokens, E]
        if self.is_timm:
            queries, keys = layer.q_norm(queries), layer.k_norm(keys)
        asking = queries[:, :, :1] if getattr(self.model, "has_class_token", True) else queries
        weights: Tensor = (asking.float() @ keys.float().mT / keys.shape[-1] ** 0.5).float().softmax(-1).mean(2)
        return weights[..., self.prefix :].mT
