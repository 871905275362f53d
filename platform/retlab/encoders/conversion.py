"""Other libraries' names for a ViT's tensors, turned into timm's. Unknown names pass through, to be refused later."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Mapping

import torch
from timm.models.vision_transformer import VisionTransformer, checkpoint_filter_fn
from torch import Tensor

from retlab.encoders.weights import Tensors, required
from retlab.errors import UserError, some_of

# A tensor that each layout has once, and that shows which prefix a training script has put before the network's names.
LANDMARKS = (
    r"patch_embed\.proj\.weight|embeddings\.cls_token|class_embedding|"
    r"(?:vision_model\.model\.)?layer1\.0\.conv1\.weight"
)
SEPARATE_PROJECTION = r"blocks\.(\d+)\.attention\.attention\.(?:query|key|value)\.(\w+)"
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


def unprefixed(tensors: Tensors, landmark: str = LANDMARKS) -> Tensors:
    """The network's own names: `module.backbone.norm.bias` becomes `norm.bias`, and `module.head.bias` `head.bias`."""
    tensors = renamed(tensors, TRAINING_NAMES)
    prefixes = [match[1] for name in tensors if (match := re.fullmatch(rf"(.*?)(?<![^.])(?:{landmark})", name))]
    if len(prefixes) > 1:
        teachers = [prefix for prefix in prefixes if "teacher" in prefix]
        if len(teachers) != 1:
            raise UserError(f"The file holds several networks. Save one of them alone: {some_of(prefixes)}")
        tensors = {name: tensor for name, tensor in tensors.items() if "student" not in name}
        prefixes = teachers
    parts = "".join(prefixes).split(".")[:-1]
    any_start_of_prefix = "".join(rf"(?:{re.escape(part)}\." for part in parts) + ")?" * len(parts)
    return renamed(tensors, {f"^{any_start_of_prefix}": ""})


def from_dinov2_registers(tensors: Tensors, name: str) -> Tensors:
    """DINOv2 gives [CLS] a position and the registers none. timm gives neither one."""
    required(tensors, "pos_embed", name)
    # timm knows DINOv2's files by their mask token, which it then drops.
    marked = tensors | {"mask_token": required(tensors, "cls_token", name)}
    return _renamed_by_timm(marked, required(tensors, "patch_embed.proj.weight", name))


def from_openai_clip(tensors: Tensors, name: str) -> Tensors:
    required(tensors, "class_embedding", name)
    marked = {f"visual.{key}": tensor for key, tensor in tensors.items()}
    return _renamed_by_timm(marked, required(tensors, "conv1.weight", name))


def _renamed_by_timm(tensors: Tensors, patch_embedding: Tensor) -> Tensors:
    """timm also resizes tensors to fit a model. This one has the same patches and no positions, so nothing is."""
    with torch.device("meta"):
        model = VisionTransformer(patch_size=patch_embedding.shape[-1], depth=1, pos_embed="none")
    return checkpoint_filter_fn(tensors, model)


def from_transformers(tensors: Tensors) -> Tensors:
    """transformers keeps query, key and value apart; timm has them in one layer."""
    result = renamed(tensors, TRANSFORMERS_NAMES)
    matches = (re.fullmatch(SEPARATE_PROJECTION, name) for name in result)
    for block, kind in {match.groups() for match in matches if match}:
        parts = []
        for projection in ("query", "key", "value"):
            name = f"{block}.attention.attention.{projection}.{kind}"
            part = result.pop(f"blocks.{name}", None)
            is_square = part is not None and len(set(part.shape)) == 1 and part.ndim == (2 if kind == "weight" else 1)
            if part is None or not is_square:
                raise UserError(f"The tensor encoder.layer.{name} is missing or misshapen.")
            parts.append(part)
        result[f"blocks.{block}.attn.qkv.{kind}"] = torch.cat(parts)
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
