"""What a search has found, in words."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from retlab.config.loss_weights import terms_in_use, weighted_term
from retlab.reports.formats import with_interval
from retlab.search.ranking import PairedScores, RankedCandidate
from retlab.search.space import Space


@dataclass(frozen=True)
class SearchFindings:
    """What a search's objective has to say of the best candidate."""

    answer: str
    method: str
    label: str  # of the score
    reference: float
    reference_name: str
    won: bool  # the best candidate's gain over the reference has an interval above zero
    start: Mapping[str, float] = field(default_factory=dict)  # the starting encoder's metrics
    paired: PairedScores | None = None
    held_out: list[dict[str, Any]] = field(default_factory=list)
    tables: Mapping[str, list[list[str]]] = field(default_factory=dict)
    overlays: Mapping[str, str] = field(default_factory=dict)


def training_findings(
    space: Space,
    candidates: Sequence[RankedCandidate],
    start: Mapping[str, float],
    metric: str,
    paired: PairedScores,
    method: str,
) -> SearchFindings:
    """`candidates` come best first."""
    best = candidates[0]
    gain = paired.gain(best)
    won = gain is not None and gain.interval()[0] > 0
    spread = "on one seed" if best.sd is None else f"± {best.sd:.3f} (SD of {len(best.scores)} seeds)"
    sentences = [
        f"The best candidate is {space.describe(best.values)}, with validation AUROC {best.mean:.3f} {spread}.",
        f"The starting encoder has {start[metric]:.3f}.",
    ]
    if gain:
        sentences.append(f"The difference is {with_interval(gain.value, *gain.interval(), '+.3f')}.")
    if won:
        sentences.append("The best of several is partly luck: confirm it with `retlab evaluate` before you rely on it.")
    elif best.mean > start[metric]:
        sentences.append("No candidate clearly beat the start.")
    else:
        sentences.append("No candidate beat the start.")
    if not space.is_ablation:  # whose figure says it of each term
        sentences += zero_weight_notes(space, candidates).values()
    answer = " ".join(sentences)
    return SearchFindings(
        answer, method, "Validation macro AUROC", start[metric], "starting encoder", won, start, paired
    )


def zero_weight_notes(space: Space, candidates: Sequence[RankedCandidate]) -> dict[str, str]:
    """For each searched loss weight that was tried at zero, a sentence on the terms that all such trials kept."""
    notes = {}
    for key in filter(weighted_term, space.keys):
        arms = [terms_in_use(space.settings(arm.values)) for arm in candidates if arm.values[key] == 0]
        if arms and (kept := [term for term in arms[0] if all(term in arm for arm in arms)]):
            varies = ", and other searched terms" if any(arm != kept for arm in arms) else ""
            notes[key] = f"At {key}=0, the loss still contains {', '.join(kept)}{varies}."
    return notes
