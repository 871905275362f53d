"""`--protocol prompt-tuning`."""

from __future__ import annotations

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize, pad

from retlab.data.labels.names import shared_length
from retlab.encoders.encoder import Encoder
from retlab.encoders.text_towers import TunableText, word_embedding
from retlab.evaluation.descent import FeatureNetwork, descend
from retlab.evaluation.photographs import Labelled, Photographs
from retlab.evaluation.protocols.adapter import Adapter, unit_features
from retlab.evaluation.protocols.base import Predictor


class PromptTuning(Adapter):
    """CoOp (Zhou et al. 2022): the words before the class's name become vectors, shared by all classes, and learnt."""

    name, title, action = "prompt-tuning", "prompt tuning", "Prompt tuning on"

    @property
    def template(self) -> str | None:
        """The first that has words before the class."""
        templates = [variant for variant in self.prompts.variants if "{}" in variant]
        return next((template for template in templates if template.partition("{}")[0].strip()), None)

    def unsuited_encoder(self, encoder: Encoder) -> str | None:
        is_closed = encoder.text and not isinstance(encoder.text, TunableText)
        return "no gradient passes through its text encoder" if is_closed else super().unsuited_encoder(encoder)

    def unsuited_task(self) -> str | None:
        return super().unsuited_task() or (None if self.template else "no template has words before the class")

    def prepare(self, encoder: Encoder) -> None:
        text, template = encoder.text, self.template
        assert isinstance(text, TunableText)
        assert template
        self.scale, self.tower = text.logit_scale, text.tower().requires_grad_(False)
        self.ids = [text.tokenize(sentence) for (sentence,) in self.prompts.variants[template]]
        empty, context = (text.tokenize(words)[0].tolist() for words in ("", template.partition("{}")[0].strip()))
        # After any start token, and as far as every class's sentence agrees with the context alone.
        shared = shared_length(context, *(ids[0].tolist() for ids in self.ids))
        self.context = slice(shared_length(empty, context), shared)

    def fit(self, train: Labelled, validation: Labelled) -> Predictor:  # type: ignore[override]
        options, kind, seed = self.settings.adapters, self.task.kind, self.settings.seed
        tuned = descend(lambda: _Context(self), kind, train, validation, options.prompt_steps, options.prompt_lr, seed)
        return tuned.predict


class _Context(FeatureNetwork):
    """It learns the change from the template's own words, in units of their deviation."""

    batch_size = 4096  # the work is in the sentences, not in the photographs

    def __init__(self, tuning: PromptTuning) -> None:
        super().__init__()
        words = word_embedding(tuning.tower)(tuning.ids[0][0, tuning.context])
        self.tuning, self.unit, self.change = tuning, words.std(), nn.Parameter(torch.zeros_like(words))

    def forward(self, photographs: Photographs) -> Tensor:
        tuning = self.tuning

        def changed(layer: nn.Module, ids: object, words: Tensor) -> Tensor:
            before, after = tuning.context.start, words.shape[1] - tuning.context.stop
            return words + pad(self.unit * self.change, (0, 0, before, after))

        with word_embedding(tuning.tower).register_forward_hook(changed):
            classes = normalize(torch.cat([tuning.tower(ids) for ids in tuning.ids]))
        return tuning.zero_shot(unit_features(photographs), classes)
