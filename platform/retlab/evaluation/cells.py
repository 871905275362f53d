"""Which cells an evaluation has: each protocol at each budget, for the encoders and tasks that it suits."""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from retlab.config.evaluation import EvaluateSettings
from retlab.data.tasks import Task
from retlab.encoders.adapting import vit_alone
from retlab.encoders.catalogue import with_text
from retlab.encoders.encoder import Encoder
from retlab.errors import UserError
from retlab.evaluation.plan import Cell, Plan, tasks_by_reason
from retlab.evaluation.protocols import BUILT_IN, Protocol, find_protocols
from retlab.evaluation.protocols.zero_shot import ZeroShot
from retlab.evaluation.splits import Budget
from retlab.io.records import fingerprint
from retlab.plugins import loaded

ANY_TASK = Task("any", "binary", (), classes=("healthy", "diseased"))


@dataclass(frozen=True)
class Method:
    """How a cell is fitted."""

    protocol: Protocol
    budget: Budget
    is_control: bool = False  # on an encoder with random weights, which is only there to be compared with

    @property
    def saves_model(self) -> bool:
        return self.protocol.saves_model and not self.is_control


def plan_cells(
    plan: Plan, encoders: Mapping[str, Encoder], protocols: Sequence[type[Protocol]]
) -> tuple[dict[Cell, Method], list[str]]:
    """The cells, and a sentence on each thing that is skipped."""
    cells: dict[Cell, Method] = {}
    skipped: dict[type[Protocol], list[str]] = {protocol_class: [] for protocol_class in protocols}
    unsuited_tasks: dict[tuple[type[Protocol], str], list[tuple[str, str]]] = {}
    for cohort, protocol_class in itertools.product(plan.cohorts, protocols):
        suited = {}
        for name, encoder in encoders.items():
            protocol = protocol_class(cohort.task, plan.datasets[cohort.dataset].layout, plan.settings)
            if reason := _unsuited(protocol, encoder):
                skipped[protocol_class].append(_skip_sentence(protocol_class, name, reason))
            elif reason := protocol.unsuited_task():
                unsuited_tasks.setdefault((protocol_class, cohort.dataset), []).append((cohort.task.name, reason))
            else:
                suited[name] = protocol
        for budget, name in itertools.product(protocol.budgets(), suited):
            cell = Cell(cohort.dataset, cohort.task.name, name, protocol.name, str(budget), cohort.dataset)
            cells[cell] = Method(suited[name], budget)
    for (protocol_class, dataset), reasons in unsuited_tasks.items():
        for reason, names in tasks_by_reason(reasons).items():
            skipped[protocol_class].append(_skip_sentence(protocol_class, f"{dataset}, {names}", reason))

    if idle := _first_idle(protocols, {cell.protocol for cell in cells}):
        tasks = [(cohort.task, plan.datasets[cohort.dataset].layout) for cohort in plan.cohorts]
        raise _refusal(idle, list(dict.fromkeys(skipped[idle])), list(encoders.values()), tasks, plan.settings)
    return cells, list(dict.fromkeys(itertools.chain(*skipped.values())))


def refuse_unsuited_encoders(
    encoders: Sequence[Encoder], protocols: Sequence[type[Protocol]], settings: EvaluateSettings
) -> None:
    """What is known before any photograph is prepared: a built-in protocol that suits none of the encoders."""
    baselines = {protocol.baseline for protocol in protocols}
    for protocol in protocols:
        is_optional = protocol.may_be_skipped and len(protocols) > 1
        if protocol in baselines or protocol.name not in BUILT_IN or is_optional:
            continue
        reasons = [(encoder.name, _unsuited(protocol(ANY_TASK, "", settings), encoder)) for encoder in encoders]
        if all(reason for _, reason in reasons):
            sentences = [f"It doesn't suit {name}: {reason}." for name, reason in reasons]
            raise _refusal(protocol, sentences, encoders, [(ANY_TASK, "")], settings)


def _skip_sentence(protocol: type[Protocol], what: str, reason: str) -> str:
    return f"{protocol.name[0].upper()}{protocol.name[1:]} is skipped for {what}: {reason}."


def _first_idle(protocols: Sequence[type[Protocol]], used: set[str]) -> type[Protocol] | None:
    """A protocol that has no cell, and must have one. One that was asked for comes before a mere baseline."""
    baselines = {protocol.baseline for protocol in protocols}
    idle = [protocol for protocol in protocols if protocol.name not in used and not (used and protocol.may_be_skipped)]
    return min(idle, key=lambda protocol: protocol in baselines, default=None)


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

    for_labels = [protocol for protocol in find_protocols(list(BUILT_IN)) if not protocol.predicts_masks]
    suited = [protocol.name for protocol in for_labels if any(suits(protocol(*task, settings)) for task in tasks)]
    lines = [f"There is nothing to evaluate with {refused.name}.", *reasons]
    lines.append(f"These protocols suit: {', '.join(suited)}.")
    if issubclass(refused, ZeroShot) and not any(encoder.text for encoder in encoders):
        lines.append(f"These built-in encoders read text: {', '.join(with_text())}.")
    return UserError("\n".join(lines))


def protocol_inputs(cells: Mapping[Cell, Method], protocols: Sequence[type[Protocol]]) -> dict[str, Any]:
    """What the protocols add to an evaluation's record. With a user's own, a change to its file counts."""
    inputs: dict[str, Any] = {"protocols": [protocol.name for protocol in protocols]}
    if not protocols[0].predicts_masks:
        by_task = {(cell.protocol, cell.dataset, cell.task): method.protocol for cell, method in cells.items()}
        prompts = [protocol.decisive() for protocol in by_task.values()]
        inputs["prompts"] = fingerprint([value for value in prompts if value is not None])
    if plugins := [protocol for protocol in protocols if protocol.__module__ in loaded]:
        inputs["code"] = {plugin.name: fingerprint(Path(inspect.getfile(plugin)).read_bytes()) for plugin in plugins}
    return inputs
