"""Calls for eyes and patients, and their page, from logits that the tests choose."""

import numpy as np
import pytest
from scipy.special import expit

from retlab.data.synthetic import synthetic_eye
from retlab.io.storage import Location
from retlab.models.calls import call_of, patient_calls
from retlab.models.photographs import InputPhotograph
from retlab.models.predictions import Prediction
from retlab.reports.prediction_page import MOST_PICTURES, prediction_page
from support.fitted import TASKS, model_on
from support.models import tiny_vit


def model(kind, **entries):
    return model_on(tiny_vit(), np.random.default_rng(0).normal(size=(20, 32)), kind, **entries)


def shot(logits, patient=None, eye=None, visit=None, fault="", path="a.jpg", file=None):
    photograph = InputPhotograph(path, file, patient=patient, eye=eye, visit=visit)
    return Prediction(photograph, {"unfamiliar": False}, logits=np.atleast_1d(logits) * 1.0, fault=fault)


def test_a_patient_is_called_at_each_visit_from_the_gradable_photographs():
    shots = [
        *(shot(-3, "healthy", "left"), shot(-2, "healthy", "right"), shot(5, "healthy", "right", fault="dark")),
        *(shot(-3, "half seen", "left"), shot(-3, "half seen", "right", fault="blurred")),
        *(shot(-3, "worsening", "left", "2020"), shot(-3, "worsening", "left", "2022")),
        *(shot(-0.5, "worsening", "left", "2022"), shot(-3, "worsening", "right", "2022", fault="dark")),
        shot(4, "unseen", fault="dark"),
        shot(4),
    ]
    calls = patient_calls(model("binary", threshold=-1, temperature=2), shots)
    assert [(found.patient, found.visit, found.call.text) for found in calls] == [
        ("worsening", "2022", "Positive"),
        ("half seen", None, "Incomplete"),
        ("unseen", None, "No call"),
        ("healthy", None, "Negative"),
        ("worsening", "2020", "Negative"),
    ]
    assert calls[0].call.chances == pytest.approx([expit(-0.5 / 2)])
    assert {side: call.text for side, call in calls[0].eyes.items()} == {"left": "Positive", "right": "No call"}


@pytest.mark.parametrize(
    ("kind", "logits", "text"),
    [
        ("ordinal", [[0, 3, 0], [0, 0, 1], [9, 0, 0]], "severe"),
        ("multiclass", [[0, 0, 3], [3, 0, 0]], "amd; myopia"),
        ("multilabel", [[1, -1], [-1, 1]], "drusen; scar"),
        ("multilabel", [[-1, np.nan]], "None"),
        ("regression", [50, 61], "55.5"),
    ],
)
def test_each_kind_of_task_has_its_call(kind, logits, text):
    assert call_of(model(kind), [shot(row) for row in logits]).text == text


@pytest.mark.parametrize("kind", TASKS)
def test_the_page_of_many_photographs_lists_all_and_pictures_few(kind, tmp_path):
    synthetic_eye(0, 32).image.save(file := tmp_path / "eye.png")
    fitted, count = model(kind, outcome="<b>sight</b> at risk"), MOST_PICTURES + 30
    logits = np.random.default_rng(0).normal(size=(count, len(fitted.head.bias)))
    shots = [
        shot(row, f"<i>{place // 2}", "left", path=f"<u>{place}.png", file=Location.of(file))
        for place, row in enumerate(logits)
    ]
    page = prediction_page(fitted, "model", shots, None)
    assert page.count("<img") == MOST_PICTURES
    assert all(f"&lt;u&gt;{place}.png" in page for place in range(count))
    assert "Predictions of &lt;b&gt;sight&lt;/b&gt; at risk" in page
    assert not any(tag in page for tag in ("<i>", "<u>", "://"))
