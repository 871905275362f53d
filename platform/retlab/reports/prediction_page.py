"""`predict`'s page, for a reader who has no Python: the calls, the photographs behind them, and those set apart."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from retlab.clinical.outcomes import as_reported, outcome_names
from retlab.data.photographs import encode_jpeg
from retlab.io.records import fingerprint
from retlab.io.storage import Location
from retlab.models.calls import call_of, patient_calls
from retlab.models.model import Model
from retlab.models.predictions import Prediction
from retlab.reports.pages import render, thumbnail

MARK = "<!-- retlab predict -->"  # by which a later run knows that it may replace the page
# With these, a page of any number of photographs opens at once, and can be mailed.
MOST_PICTURES, MOST_PICTURES_SET_APART = 150, 50
PHOTOGRAPH_SIDE, HEAT_MAP_WIDTH = 260, 720


def prediction_page(model: Model, label: str, predictions: Sequence[Prediction], heat_maps: Location | None) -> str:
    """`label` names the model, and `heat_maps` is their folder."""
    graded = [(prediction, call_of(model, [prediction])) for prediction in predictions if prediction.is_gradable]
    graded.sort(key=lambda pair: pair[1].urgency, reverse=True)
    set_apart = [prediction for prediction in predictions if not prediction.is_gradable]
    patients = patient_calls(model, predictions)

    pictures: dict[str, list[str]] = {}  # data URIs, by the photograph's path
    for prediction, _ in graded:
        if sum(map(len, pictures.values())) >= MOST_PICTURES:
            break
        pictures[prediction.photograph.path] = _pictures(model, prediction, heat_maps)
    for prediction in [prediction for prediction in set_apart if prediction.fault][:MOST_PICTURES_SET_APART]:
        pictures[prediction.photograph.path] = _pictures(model, prediction, None)

    task = as_reported(model.task, model.manifest.outcome)
    outcome = outcome_names(task)[0] if task.kind == "binary" else task.name
    return render(
        "predictions.html",
        title=f"Predictions of {outcome}",
        outcome=outcome,
        manifest=model.manifest,
        label=label,
        thresholds=model.risk_thresholds,
        graded=graded,
        set_apart=set_apart,
        patients=patients,
        patient_counts=Counter(patient.call.text for patient in patients),
        photograph_counts=Counter(call.text for _, call in graded),
        sides=[side for side in ("right", "left", None) if any(side in patient.eyes for patient in patients)],
        pictures=pictures,
        anchor=fingerprint,
        heat_maps=heat_maps and heat_maps.name,
    )


def _pictures(model: Model, prediction: Prediction, heat_maps: Location | None) -> list[str]:
    if heat_maps:
        names = prediction.row["heatmaps"].split("; ")
        return [thumbnail((heat_maps / name).read_bytes(), HEAT_MAP_WIDTH) for name in names]
    image, _ = prediction.photograph.read(model.manifest)
    return [thumbnail(encode_jpeg(image), PHOTOGRAPH_SIDE)]
