"""Which cells an evaluation has: each protocol at each budget, for the encoders and tasks that it suits."""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from retlab.config.evaluation import EvaluateSettings
from retlab.data.tasks import Task
from retlab.encoders.adapting import vit_alone
from retlab.encoders.catalogue import with_text
from retlab.encoders.encoder import Encoder
from retlab.errors import UserError
from retlab.evaluation.plan import Cell, Plan
from retlab.evaluation.protocols import BUILT_IN, Protocol, find_protocols
from retlab.evaluation.protocols.zero_shot import ZeroShot
from retlab.evaluation.splits import Budget
from retlab.io.records import fingerprint
from retlab.plugins import loaded

ANY_TASK = Task("any", "binary", (), classes=("healthy", "diseased"))


class Method(NamedTuple):
    """How a cell is fitted."""

    protocol: Protocol
    budget: Budget


def plan_cells(
    plan: Plan, encoders: Mapping[str, Encoder], protocols: Sequence[type[Protocol]]
) -> tuple[dict[Cell, Method], list[str]]:
    """The cells, and a sentence on each thing that is skipped."""
    cells, skipped = {}, []
    for cohort, kind in itertools.product(plan.cohorts, protocols):
        suited, skips = {}, f"{kind.name[0].upper()}{kind.name[1:]} is skipped for"
        for name, encoder in encoders.items():
            protocol = kind(cohort.task, plan.datasets[cohort.dataset].layout, plan.settings)
            if reason := _unsuited(protocol, encoder):
                skipped.append(f"{skips} {name}: {reason}.")
            elif reason := protocol.unsuited_task():
                skipped.append(f"{skips} {cohort.dataset}, {cohort.task.name}: {reason}.")
            else:
                suited[name] = protocol
        for budget, name in itertools.product(protocol.budgets(), suited):
            cell = Cell(cohort.dataset, cohort.task.name, name, kind.name, str(budget), cohort.dataset)
            cells[cell] = Method(suited[name], budget)
    skipped = list(dict.fromkeys(skipped))
    used, baselines = {cell.protocol for cell in cells}, {kind.baseline for kind in protocols}
    idle = [kind for kind in protocols if kind.name not in used and not (cells and kind.may_be_skipped)]
    if idle := [kind for kind in idle if kind not in baselines] or idle:
        pairs = [(cohort.task, plan.datasets[cohort.dataset].layout) for cohort in plan.cohorts]
        reasons = [one for one in skipped if one.lower().startswith(f"{idle[0].name} is".lower())]
        raise _refusal(idle[0], reasons, list(encoders.values()), pairs, plan.settings)
    return cells, skipped


def refuse_unsuited_encoders(
    encoders: Sequence[Encoder], protocols: Sequence[type[Protocol]], settings: EvaluateSettings
) -> None:
    """What is known before any photograph is prepared: a built-in protocol that suits none of the encoders."""
    for kind in (kind for kind in protocols if all(kind is not other.baseline for other in protocols)):
        if kind.name in BUILT_IN and not (kind.may_be_skipped and len(protocols) > 1):
            reasons = [_unsuited(kind(ANY_TASK, "", settings), encoder) for encoder in encoders]
            if all(reasons):
                said = [f"It doesn't suit {one.name}: {reason}." for one, reason in zip(encoders, reasons, strict=True)]
                raise _refusal(kind, said, encoders, [(ANY_TASK, "")], settings)


def _unsuited(protocol: Protocol, encoder: Encoder) -> str | None:
    """The protocol's own reason to skip the encoder, or that it would score only a part of it."""
    if protocol.reads_tokens and not protocol.predicts_masks and vit_alone(encoder) is not encoder:
        return (
            "it joins several views, and only its ViT has patch tokens. "
            "To score the ViT alone, write ,readout=cls after the encoder's name"
        )
    return protocol.unsuited_encoder(encoder)


def _refusal(
    refused: type[Protocol],
    reasons: list[str],
    encoders: Sequence[Encoder],
    tasks: list[tuple[Task, str]],
    settings: EvaluateSettings,
) -> UserError:
    def suits(protocol: Protocol) -> bool:
        try:
            return not protocol.unsuited_task() and not all(_unsuited(protocol, encoder) for encoder in encoders)
        except UserError:
            return False

    kinds = (kind for kind in find_protocols(list(BUILT_IN)) if not kind.predicts_masks)
    suited = [kind.name for kind in kinds if any(suits(kind(*task, settings)) for task in tasks)]
    lines = [
        f"There is nothing to evaluate with {refused.name}.",
        *reasons,
        f"These protocols suit: {', '.join(suited)}.",
    ]
    if issubclass(refused, ZeroShot) and not any(encoder.text for encoder in encoders):
        lines.append(f"These built-in encoders read text: {', '.join(with_text())}.")
    return UserError("\n".join(lines))


def protocol_inputs(cells: Mapping[Cell, Method], protocols: Sequence[type[Protocol]]) -> dict[str, Any]:
    """What the protocols add to an evaluation's record. With a user's own, a change to its file counts."""
    decisive = {(cell.protocol, cell.dataset, cell.task): one.protocol.decisive() for cell, one in cells.items()}
    own = [kind for kind in protocols if kind.__module__ in loaded]
    code = {kind.name: fingerprint(Path(inspect.getfile(kind)).read_bytes()) for kind in own}
    return {
        "protocols": [kind.name for kind in protocols],
        "prompts": fingerprint([value for value in decisive.values() if value is not None]),
    } | ({"code": code} if code else {})
