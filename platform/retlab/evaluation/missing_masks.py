"""Whether a photograph with no mask of a class has none of it, or was never outlined for it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from retlab.config.evaluation import SegmentSettings
from retlab.data.masks.annotations import ALWAYS_IN_VIEW, Annotations
from retlab.data.masks.classes import ANATOMY_WORDS, LESION_WORDS
from retlab.errors import UserError
from retlab.io.records import fingerprint

SETTING = "--set segment.missing_masks"


def settle_missing_masks(
    annotations: Annotations, classes: Sequence[str], dataset: str, layout: str, settings: SegmentSettings
) -> tuple[Annotations, list[str]]:
    """The annotations with a 0 where a missing mask means "none", and a sentence for each class that lacks some."""
    present, identity, notes = dict(annotations.present), annotations.fingerprint, []
    for name in classes:
        missing = annotations.without_mask(name)
        if not missing.any():
            continue
        fact = f"{dataset}: {missing.sum()} of {annotations.has_mask.sum()} outlined photographs have no mask of {name}"
        meaning = _meaning(name, (present[name] == 0).any(), layout, settings.missing_masks)
        if meaning == "empty":
            present[name] = np.where(missing, 0, present[name])
            notes.append(f"{fact}, and count as having none. If nobody looked, add {SETTING}=unknown.")
        elif meaning == "unknown":
            notes.append(f"{fact}. They are neither trained on nor scored for it.")
            identity = identity if name in ALWAYS_IN_VIEW else fingerprint([identity, name])
        else:
            raise UserError(
                f"{fact}. If they show none, add {SETTING}=empty. If they weren't outlined, add {SETTING}=unknown."
            )
    return replace(annotations, present=present, fingerprint=identity), notes


def _meaning(name: str, has_empty_masks: bool, layout: str, asked: str) -> str | None:
    """Every eye has its anatomy. A lesion that is absent has no file, unless the set saves empty masks for that."""
    is_lesion = bool(LESION_WORDS.search(name))
    if ANATOMY_WORDS.search(name) and not is_lesion:
        return "unknown"
    if asked != "auto":
        return asked
    if has_empty_masks and layout != "idrid-lesions":
        return "unknown"
    return "empty" if is_lesion else None
