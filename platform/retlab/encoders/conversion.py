"""Other libraries' names for a ViT's tensors, turned into timm's. Unknown names pass through, to be refused later."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Mapping

import torch

from retlab.encoders.weights import Tensors
from retlab.errors import UserError, some_of

# A tensor that each layout has once, and that shows which prefix a training script has put before the network's names.
LANDMARKS = (
    r"patch_embed\.proj\.weight|embeddings\.cls_token|class_embedding|"
    r"(?:vision_model\.model\.)?layer1\.0\.conv1\.weight"
)
TRAINING_NAMES = {
    r"\b_(orig_mod|fsdp_wrapped_module|checkpoint_wrapped_module)\.": "",
    r"\bblocks\.\d+\.(\d+)\.": r"blocks.\1.",  # DINOv2 trains with its blocks in chunks
}
TRANSFORMERS_NAMES = {
    r"^embeddings\.cls_token": "cls_token",
    r"^embeddings\.register_tokens": "register_tokens",
    r"^embeddings\.position_embeddings": "pos_embed",
    r"^embeddings\.patch_embeddings\.projection": "patch_embed.proj",
    r"^layernorm\.": "norm.",
    r"^(encoder\.layer|layers)\.": "blocks.",
    # transformers 5 saves the older names, but its state dicts have these.
    r"\.attention\.q_proj\.": ".attention.attention.query.",
    r"\.attention\.k_proj\.": ".attention.attention.key.",
    r"\.attention\.v_proj\.": ".attention.attention.value.",
    r"\.attention\.o_proj\.": ".attn.proj.",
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


def unprefixed(tensors: Tensors, landmark: str = LANDMARKS) -> Tensors:
    """The network's own names: `module.backbone.norm.bias` becomes `norm.bias`, and `module.head.bias` `head.bias`."""
    tensors = renamed(tensors, TRAINING_NAMES)
    prefixes = [match[1] for name in tensors if (match := re.fullmatch(rf"(.*?)(?<![^.])(?:{landmark})", name))]
    if len(prefixes) > 1:
        teachers = [prefix for prefix in prefixes if "teacher" in prefix]
        if len(teachers) != 1:
            raise UserError(f"The file holds several networks. Save one of them alone: {some_of(prefixes)}")
        tensors, prefixes = {name: one for name, one in tensors.items() if "student" not in name}, teachers
    parts = "".join(prefixes).split(".")[:-1]
    return renamed(tensors, {"^" + "".join(rf"(?:{re.escape(part)}\." for part in parts) + ")?" * len(parts): ""})


def from_dinov2_registers(tensors: Tensors) -> Tensors:
    """DINOv2 gives [CLS] a position and the registers none. timm gives neither one."""
    result = renamed(tensors, {"^register_tokens$": "reg_token"})
    if {"cls_token", "pos_embed"} <= result.keys():
        positions = result["pos_embed"]
        result |= {"cls_token": result["cls_token"] + positions[:, :1], "pos_embed": positions[:, 1:]}
    return result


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

    names = Counter(map(rename, tensors))
    if clashing := [name for name in tensors if names[rename(name)] > 1]:
        raise UserError(f"Several tensors would take one place: {some_of(clashing)}.")
    return {rename(name): tensor for name, tensor in tensors.items()}
