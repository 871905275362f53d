"""The ways from an encoder and labels to predictions, one to a file. `base.Protocol` is what they share."""

from __future__ import annotations

import pkgutil
from collections.abc import Sequence
from typing import cast

from retlab.errors import UserError
from retlab.evaluation.photographs import Labelled, Photographs
from retlab.evaluation.protocols.base import Predictor, Protocol
from retlab.plugins import is_plugin, load_plugin

PROBE = "probe"
BUILT_IN = {  # in the order of a report, and imported on demand: a probe's workers need no torch
    PROBE: "probe:Probe",
    "few-shot": "few_shot:FewShot",
    "knn": "knn:Knn",
    "attentive": "attentive:Attentive",
    "zero-shot": "zero_shot:ZeroShot",
    "clip-adapter": "clip_adapter:ClipAdapter",
    "tip-adapter": "tip_adapter:TipAdapter",
    "tip-adapter-f": "tip_adapter:TrainedTipAdapter",
    "fundus-adapter": "fundus_adapter:FundusAdapter",
    "prompt-tuning": "prompt_tuning:PromptTuning",
    "finetune": "finetune:Finetune",
    "segment": "segment:Segment",
    "segment-linear": "segment:LinearSegment",
}


def find_protocols(names: Sequence[str]) -> list[type[Protocol]]:
    """With their baselines. The built-in ones come first."""
    asked = [_find(name) for name in names]
    baselines = [protocol.baseline for protocol in asked if protocol.baseline]
    protocols = dict.fromkeys([*baselines, *asked])
    if len({protocol.name for protocol in protocols}) < len(protocols):
        raise UserError("Two of the protocols have the same name. Rename the class of one.")
    places = {name: place for place, name in enumerate(BUILT_IN)}
    return sorted(protocols, key=lambda protocol: places.get(protocol.name, len(places)))


def _find(name: str) -> type[Protocol]:
    if name in BUILT_IN:
        return cast("type[Protocol]", pkgutil.resolve_name(f"{__name__}.{BUILT_IN[name]}"))
    if not is_plugin(name):
        raise UserError(f"There is no protocol '{name}'. Give {', '.join(BUILT_IN)}, or your own as module:Class.")
    plugin = load_plugin(name)
    if not isinstance(plugin, type) or not issubclass(plugin, Protocol) or plugin.fit is Protocol.fit:
        raise UserError(f"{name} must be a subclass of retlab.evaluation.protocols.Protocol that defines `fit`.")
    if plugin.saves_model or plugin.trains_encoder or plugin.predicts_masks:
        raise UserError(f"{name} can't save a model, segment or train the encoder: only the built-in protocols do.")
    return plugin


__all__ = ["PROBE", "Labelled", "Photographs", "Predictor", "Protocol", "find_protocols"]
