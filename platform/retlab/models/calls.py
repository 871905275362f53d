"""A model's call for a photograph, an eye or a patient. Only gradable photographs count."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from retlab.models.model import Model
from retlab.models.predictions import Prediction


@dataclass(frozen=True)
class Call:
    """What a model says of one or several photographs together."""

    text: str = ""
    chances: tuple[float, ...] = ()  # of the positive class, or of each class that is named
    severity: float = 0  # by which the most worrying come first
    is_positive: bool = False
    is_open: bool = False  # a photograph has to be taken again
    is_unfamiliar: bool = False
    path: str = ""  # of the photograph that weighs most

    @property
    def urgency(self) -> tuple[bool, bool, float]:
        return self.is_positive, self.is_open, self.severity


@dataclass(frozen=True)
class PatientCall:
    """The calls for one patient at one visit."""

    patient: str
    visit: str | None
    call: Call
    eyes: dict[str | None, Call]  # None is an eye whose side isn't known


def call_of(model: Model, predictions: Sequence[Prediction]) -> Call:
    """Whatever any of the photographs shows, or the worst grade among them. A regression's values are averaged."""
    graded = [prediction for prediction in predictions if prediction.is_gradable]
    if not graded:
        return Call("No call", is_open=True, path=predictions[0].photograph.path)
    kind, classes = model.task.kind, model.task.classes
    logits = np.array([prediction.logits for prediction in graded])
    chances = model.probabilities(logits)  # [photographs, classes]
    severities = _severities(model, chances)
    call = Call(
        severity=severities.max(),
        is_unfamiliar=any(prediction.row["unfamiliar"] for prediction in graded),
        path=graded[severities.argmax()].photograph.path,
    )
    if kind == "regression":
        return replace(call, text=f"{chances.mean():.4g}")

    called = sorted({index for photograph in logits for index in model.called(photograph)})
    highest = chances.max(0)
    if kind == "binary":
        text = "Positive" if 1 in called else "Negative"
        return replace(call, text=text, chances=(highest[1],), is_positive=1 in called)
    if kind == "ordinal":
        called = called[-1:]
    is_positive = bool(called) if kind == "multilabel" else kind == "ordinal" and called[0] > 0
    text = "; ".join(classes[index] for index in called) or "None"
    return replace(call, text=text, chances=tuple(highest[called]), is_positive=is_positive)


def patient_calls(model: Model, predictions: Sequence[Prediction]) -> list[PatientCall]:
    """The most urgent first. An eye that couldn't be graded may hide a disease, so it leaves a healthy call open."""
    visits: dict[tuple[str, str | None], list[Prediction]] = defaultdict(list)
    for prediction in predictions:
        if prediction.photograph.patient:
            visits[prediction.photograph.patient, prediction.photograph.visit].append(prediction)
    calls = []
    for (patient, visit), own in visits.items():
        sides = {prediction.photograph.eye for prediction in own}
        eyes = {side: call_of(model, [shot for shot in own if shot.photograph.eye == side]) for side in sides}
        call = call_of(model, own)
        if not call.is_positive and not call.is_open and any(eye.is_open for eye in eyes.values()):
            call = replace(call, text="Incomplete", chances=(), is_open=True)
        calls.append(PatientCall(patient, visit, call, eyes))
    return sorted(calls, key=lambda patient: patient.call.urgency, reverse=True)


def _severities(model: Model, chances: np.ndarray) -> np.ndarray:
    """For each photograph: the risk, the expected grade, the highest risk or the value. Mere classes have no order."""
    if model.task.kind in ("binary", "ordinal"):
        return np.asarray(chances @ np.arange(chances.shape[1]))
    return np.zeros(len(chances)) if model.task.kind == "multiclass" else np.fmax.reduce(chances, 1)
