"""`--protocol zero-shot`."""

from __future__ import annotations

import functools
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import numpy as np

from retlab.evaluation.photographs import Features, Labelled, Photographs
from retlab.evaluation.protocols.base import Predictor, Protocol
from retlab.evaluation.splits import Budget
from retlab.evaluation.zero_shot import NoPrompts, Prompts, prompts_for, zero_shot_logits
from retlab.stats.bootstrap import Floats

if TYPE_CHECKING:
    from retlab.encoders.encoder import Encoder


class ZeroShot(Protocol):
    """Each photograph's similarity to sentences that describe the classes. It uses no training label."""

    name, may_be_skipped = "zero-shot", True

    @functools.cached_property
    def prompts(self) -> Prompts:
        return prompts_for(self.task, self.layout, self.settings.zero_shot)

    def budgets(self) -> list[Budget]:
        return [Budget(0)]

    def unsuited_encoder(self, encoder: Encoder) -> str | None:
        return None if encoder.text else "it has no text encoder"

    def unsuited_task(self) -> str | None:
        try:
            return None if self.prompts.words else "it has no classes"
        except NoPrompts as reason:
            return str(reason)

    def prepare(self, encoder: Encoder) -> None:
        assert encoder.text
        embed = functools.cache(lambda sentence, text=encoder.text: text.embed([sentence])[0])
        self.scale = encoder.text.logit_scale
        self.embedded = {
            prompt: [np.stack([embed(sentence) for sentence in described]) for described in classes]
            for prompt, classes in self.prompts.variants.items()
        }

    def inputs(self, encoder: Encoder, photographs: Photographs) -> Photographs:
        features: Any = photographs.features
        if self.settings.features.projected:
            return photographs
        projected = encoder.project(features.reshape(-1, features.shape[-1]))
        return Photographs(projected.reshape(*features.shape[:-1], -1))

    def fit(self, train: Labelled, validation: Labelled) -> dict[str, Predictor]:
        return {prompt: functools.partial(self._logits, classes) for prompt, classes in self.embedded.items()}

    def decisive(self) -> Any:
        return asdict(self.prompts)

    def note(self) -> str:
        named = zip(self.task.classes, self.prompts.words[-len(self.task.classes) :], strict=True)
        return "Prompts: " + "; ".join(f'{name} is "{words}"' for name, words in named) + "."

    def describe(self, budget: Budget) -> str:
        return self.name

    def _logits(self, classes: list[Features], photographs: Photographs) -> Floats:
        return zero_shot_logits(self.task, photographs.features, classes, self.scale)
