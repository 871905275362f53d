"""Other libraries' names for a ViT's tensors, turned into timm's. Unknown names pass through, to be refused later."""

from __future__ import annotations

import re
from collections.abc import Mapping

import torch

from retlab.encoders.weights import Tensors
from retlab.errors import UserError

TRANSFORMERS_NAMES = {
    r"^(vit|dinov2)\.": "",
    r"^embeddings\.cls_token": "cls_token",
    r"^embeddings\.position_embeddings": "pos_embed",
    r"^embeddings\.patch_embeddings\.projection": "patch_embed.proj",
    r"^layernorm\.": "norm.",
    r"^encoder\.layer\.": "blocks.",
    r"\.layernorm_before\.": ".norm1.",
    r"\.layernorm_after\.": ".norm2.",
    r"\.attention\.output\.dense\.": ".attn.proj.",
    r"\.intermediate\.dense\.": ".mlp.fc1.",
    r"\.output\.dense\.": ".mlp.fc2.",
    r"\.layer_scale(\d)\.lambda1": r".ls\1.gamma",
}
OPENAI_CLIP_NAMES = {
    r"^conv1\.": "patch_embed.proj.",
    r"^class_embedding$": "cls_token",
    r"^positional_embedding$": "pos_embed",
    r"^ln_pre\.": "norm_pre.",
    r"^ln_post\.": "norm.",
    r"^transformer\.resblocks\.": "blocks.",
    r"\.ln_(\d)\.": r".norm\1.",
    r"\.in_proj_": ".qkv.",
    r"\.out_proj\.": ".proj.",
    r"\.c_fc\.": ".fc1.",
    r"\.c_proj\.": ".fc2.",
}


def from_transformers(tensors: Tensors) -> Tensors:
    """transformers keeps query, key and value apart; timm has them in one layer."""
    result = renamed(tensors, TRANSFORMERS_NAMES)
    separate = (re.fullmatch(r"blocks\.(\d+)\.attention\.attention\.(?:query|key|value)\.(\w+)", n) for n in result)
    for block, kind in {match.groups() for match in separate if match}:
        names = [f"{block}.attention.attention.{part}.{kind}" for part in ("query", "key", "value")]
        parts = [result.pop(f"blocks.{name}", None) for name in names]
        for name, part in zip(names, parts, strict=True):
            if part is None or len(set(part.shape)) != 1 or any(p is not None and p.ndim != part.ndim for p in parts):
                raise UserError(f"The tensor encoder.layer.{name} is missing or misshapen.")
        result[f"blocks.{block}.attn.qkv.{kind}"] = torch.cat([part for part in parts if part is not None])
    return result


def from_openai_clip(tensors: Tensors) -> Tensors:
    result = renamed(tensors, OPENAI_CLIP_NAMES)
    for name in {"cls_token", "pos_embed"} & result.keys():
        result[name] = result[name].reshape(1, -1, result[name].shape[-1])
    return result


def renamed(tensors: Tensors, rules: Mapping[str, str]) -> Tensors:
    def rename(name: str) -> str:
        for pattern, replacement in rules.items():
            name = re.sub(pattern, replacement, name)
        return name

    return {rename(name): tensor for name, tensor in tensors.items()}
