"""SigLIP, from transformers' file. The image side becomes timm's ViT, so that all of retlab can use it."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from retlab.encoders.conversion import from_transformers, renamed
from retlab.encoders.text_towers import TunableText
from retlab.encoders.weights import Tensors, load_strictly, required, under
from retlab.errors import UserError, import_extra
from retlab.io.storage import Location

TOKENIZER, HEAD_WIDTH, END = "tokenizer.json", 64, 1  # it was trained with the end token as its padding
IMAGE_NAMES = {
    r"^embeddings\.patch_embedding\.": "patch_embed.proj.",
    r"^embeddings\.position_embedding\.weight": "pos_embed",
    r"^encoder\.layers\.": "blocks.",
    r"\.layer_norm(\d)\.": r".norm\1.",
    r"\.self_attn\.q_proj\.": ".attention.attention.query.",
    r"\.self_attn\.k_proj\.": ".attention.attention.key.",
    r"\.self_attn\.v_proj\.": ".attention.attention.value.",
    r"\.self_attn\.out_proj\.": ".attn.proj.",
    r"^post_layernorm\.": "norm.",
    r"^head\.probe": "attn_pool.latent",
    r"^head\.attention\.out_proj\.": "attn_pool.proj.",
    r"^head\.layernorm\.": "attn_pool.norm.",
    r"^head\.mlp\.": "attn_pool.mlp.",
}


def image_side(tensors: Tensors, name: str) -> Tensors:
    """In timm's names. Tensors of neither side pass through, to be refused."""
    # The bias is the same for every class, so it cancels in a choice among them.
    own = {key: one for key, one in tensors.items() if not key.startswith(("text_model.", "logit_scale", "logit_bias"))}
    found = from_transformers(renamed(own, {r"^vision_model\.": "", **IMAGE_NAMES}))
    found["pos_embed"] = required(found, "pos_embed", name)[None]
    for kind in ("weight", "bias"):
        joined = required(found, key := f"head.attention.in_proj_{kind}", name)
        found[f"attn_pool.q.{kind}"], found[f"attn_pool.kv.{kind}"] = found.pop(key).tensor_split([len(joined) // 3])
    return found


def text_side(tensors: Tensors, name: str, tokenizer_file: Callable[[], Location]) -> TunableText:
    """It is built on first use, so the image side needs neither transformers nor the tokenizer."""
    own = under("text_model.", tensors)
    positions, width = required(tensors, "text_model.embeddings.position_embedding.weight", name).shape

    @functools.cache
    def tower() -> nn.Module:
        transformers: Any = import_extra("transformers", "clip")
        config = transformers.SiglipTextConfig(
            vocab_size=len(required(own, "embeddings.token_embedding.weight", name)),
            hidden_size=width,
            intermediate_size=len(required(own, "encoder.layers.0.mlp.fc1.weight", name)),
            num_hidden_layers=sum(key.endswith("mlp.fc1.weight") for key in own),
            num_attention_heads=max(1, width // HEAD_WIDTH),
            max_position_embeddings=positions,
            bos_token_id=None,
            eos_token_id=END,
        )
        model = transformers.SiglipTextModel(config)
        load_strictly(getattr(model, "text_model", model), own, f"{name} (text)")
        return _Pooled(model).eval()

    @functools.cache
    def tokenizer() -> Any:
        if not (file := tokenizer_file()).is_file():
            raise UserError(f"The text side of '{name}' needs its {TOKENIZER} beside the weights, as {file}.")
        tokenizers: Any = import_extra("tokenizers", "clip")
        found = tokenizers.Tokenizer.from_buffer(file.read_bytes())
        found.enable_truncation(positions)
        found.enable_padding(pad_id=END, length=positions)
        return found

    def tokenize(sentence: str) -> Tensor:
        return torch.tensor([tokenizer().encode(sentence).ids])

    return TunableText.of(tokenize, tower, required(tensors, "logit_scale", name).exp().item())


class _Pooled(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, ids: Tensor) -> Tensor:
        pooled: Tensor = self.model(input_ids=ids).pooler_output
        return pooled
