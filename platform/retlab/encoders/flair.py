"""FLAIR and KeepFIT: a ResNet-50 and a clinical BERT, each with a projection."""

from __future__ import annotations

import functools
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn.functional import normalize
from torchvision.models.resnet import Bottleneck, ResNet

from retlab.encoders.encoder import Encoder, TextSide
from retlab.encoders.preprocessing import Preprocessing
from retlab.encoders.weights import Tensors, load_strictly, required
from retlab.errors import UserError, import_extra
from retlab.io.storage import Location

TOKENIZER = "emilyalsentzer/Bio_ClinicalBERT"
MAX_TOKENS = 77
HEAD_WIDTH = 64


class Projection(nn.Module):
    """From one side's features to the space that images and text share."""

    def __init__(self, width: int, shared_width: int) -> None:
        super().__init__()
        self.projection = nn.Linear(width, shared_width, bias=False)

    def forward(self, features: Tensor) -> Tensor:
        return normalize(self.projection(normalize(features, dim=-1)), dim=-1)


def from_flair(name: str, tensors: Tensors, preprocessing: Preprocessing, folder: Location | None) -> Encoder:
    """A `vocab.txt` in `folder` spares the download of the tokenizer."""
    transformers: Any = import_extra("transformers", "clip")

    def count(pattern: str) -> int:
        return 1 + max((int(match[1]) for key in tensors if (match := re.match(pattern, key))), default=0)

    def shape(key: str) -> torch.Size:
        return required(tensors, key, name).shape

    resnet = ResNet(Bottleneck, [count(rf"vision_model\.model\.layer{stage}\.(\d+)\.") for stage in range(1, 5)])
    image_width, resnet.fc = resnet.fc.in_features, nn.Identity()
    vocabulary, text_width = shape("text_model.model.embeddings.word_embeddings.weight")
    config = transformers.BertConfig(
        vocab_size=vocabulary,
        hidden_size=text_width,
        num_attention_heads=max(1, text_width // HEAD_WIDTH),
        num_hidden_layers=count(r"text_model\.model\.encoder\.layer\.(\d+)\."),
        intermediate_size=shape("text_model.model.encoder.layer.0.intermediate.dense.weight")[0],
    )
    bert = transformers.BertModel(config)
    shared = shape("vision_model.projection_head_vision.projection.weight")[0]
    image_projection, text_projection = Projection(image_width, shared), Projection(text_width, shared)
    whole = nn.ModuleDict(
        {
            "vision_model": nn.ModuleDict({"model": resnet, "projection_head_vision": image_projection}),
            "text_model": nn.ModuleDict({"model": bert, "projection_head_text": text_projection}),
        }
    ).eval()
    whole.logit_scale = nn.Parameter(torch.zeros(()))
    load_strictly(whole, tensors, name)

    @functools.cache
    def tokenizer() -> Any:
        local = folder is not None and folder.is_local and (folder / "vocab.txt").is_file()
        try:
            return transformers.BertTokenizer.from_pretrained(str(folder) if local else TOKENIZER)
        except Exception as error:  # the hub client raises many kinds
            raise UserError(
                f"Can't download the tokenizer of '{name}'. "
                f"Put vocab.txt from https://huggingface.co/{TOKENIZER} beside its weights, and give it as {name}@PATH."
            ) from error

    @torch.inference_mode()
    def embed_text(sentences: Sequence[str]) -> NDArray[np.float32]:
        pooled = []
        for sentence in sentences:  # one at a time: the mean is over all tokens, so padding would change it
            tokens = tokenizer()(sentence, truncation=True, max_length=MAX_TOKENS, return_tensors="pt")
            states = bert(**tokens, output_hidden_states=True).hidden_states
            pooled.append(torch.cat([states[1], states[2], states[-1]]).mean((0, 1)))
        return np.asarray(text_projection(torch.stack(pooled)))

    return Encoder(
        name, resnet, preprocessing, image_projection, TextSide(embed_text, tensors["logit_scale"].exp().item())
    )
