"""A written model, its recalibrated copy, and the files that `predict` makes with them."""

import json
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import ImageFilter
from scipy.special import expit, logit

import retlab
from retlab.data.provenance import Provenance
from retlab.data.synthetic import synthetic_eye
from retlab.io.storage import Location
from retlab.models.loading import load_classifier
from retlab.models.writing import write_model
from retlab.reports.model_card import write_card
from support.fitted import model_on
from support.models import tiny_vit

OUTCOME = "referable disease"


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    folder = tmp_path_factory.mktemp("photos")
    for seed, name in enumerate(["7_left", "07_right", "8_left"]):
        synthetic_eye(seed, 224).image.save(folder / f"{name}.png")
    synthetic_eye(3, 224).image.filter(ImageFilter.GaussianBlur(8)).save(folder / "8_right.png")
    return folder


@pytest.fixture
def model(tmp_path):
    encoder = tiny_vit()
    features = encoder.embed(synthetic_eye(seed, 48).image for seed in range(16))
    fitted = model_on(encoder, features, outcome=OUTCOME, threshold=8, temperature=2, sensitivity=0.9)
    write_model(Location.of(tmp_path / "model"), fitted, Provenance())
    return tmp_path / "model"


def text_of(page):
    return " ".join(re.sub(r"<[^>]*>", " ", Path(page).read_text()).split())


def test_the_page_calls_the_patients_in_the_files_names(model, photos, tmp_path):
    found = retlab.predict(model, photos, tmp_path / "calls.csv", heatmaps=True)
    assert pd.read_csv(found.out).threshold.tolist() == pytest.approx([expit(4)] * 4)
    text = text_of(found.report)
    assert "Patients (2): Incomplete 1 · Negative 1" in text
    assert "positive for referable disease from a risk of 98.2%" in text
    assert "8_right.png patient 8, right eye blurred" in text
    assert "not for diagnosis" in text
    assert Path(found.report).read_text().count('src="data:image/jpeg') == 4


def test_the_page_has_a_datasets_patients_and_visits(model, photos, tmp_path):
    sheet = {"image": ["7_left", "07_right", "8_left"], "patient": "Ann", "eye": "left", "year": [2020, 2020, 2022]}
    pd.DataFrame(sheet | {"grade": [0, 1, 0]}).to_csv(labels := tmp_path / "labels.csv", index=False)
    retlab.prepare(photos, out=tmp_path / "dataset", labels=labels, label="grade", visit="year")
    text = text_of(retlab.predict(model, tmp_path / "dataset", tmp_path / "calls.csv").report)
    assert "visits (2): Negative 2" in text
    assert "Ann 2020 Negative" in text
    assert "Ann 2022 Negative" in text


def test_only_its_own_files_are_replaced(model, photos, tmp_path):
    out = tmp_path / "calls.csv"
    retlab.predict(model, photos, out)
    table = pd.read_csv(out)
    as_released = table.assign(model=table.model.str.partition("+")[0]).drop(columns="threshold")
    as_released.to_csv(out, index=False)
    page = Path(retlab.predict(model, photos, out).report)

    table.assign(remark="seen by me").to_csv(out, index=False)
    with pytest.raises(retlab.UserError, match="holds something else"):
        retlab.predict(model, photos, out)
    out.unlink()
    page.write_text("my own page")
    with pytest.raises(retlab.UserError, match="isn't a page of predictions"):
        retlab.predict(model, photos, out)
    assert page.read_text() == "my own page"


def test_a_recalibrated_copy_has_the_new_risks_and_threshold(model, photos, tmp_path):
    slope, intercept, threshold = np.array([0.5]), np.array([-1.0]), np.array([-1.2])
    copy = load_classifier(Location.of(model)).recalibrated(slope, intercept, threshold, ("specificity", 0.8), "site")
    write_model(folder := Location.of(tmp_path / "copy"), copy, Provenance())
    write_card(folder, ["A *note*"], [["Metric", "Value"], ["a|b", "1"]])
    before, after = (pd.read_csv(retlab.predict(each, photos, f"{each}.csv").out) for each in (model, str(folder)))
    np.testing.assert_allclose(after[OUTCOME], expit(0.5 * logit(before[OUTCOME]) - 1), atol=1e-4)
    assert after.threshold[0] == pytest.approx(expit(-1.2))
    assert list(after.prediction == OUTCOME) == list(after[OUTCOME] >= after.threshold)
    card = (tmp_path / "copy/README.md").read_text()
    assert all(words in card for words in ("80% specificity", "recalibrated on site", r"\*note\*", r"| a\|b | 1 |"))


@pytest.mark.parametrize("damage", [{"temperature": "warm"}, {"encoder": None}, {"task": {}}, {"kind": "oracle"}])
def test_a_damaged_manifest_is_named(model, photos, tmp_path, damage):
    file = model / "model.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | damage))
    with pytest.raises(retlab.UserError, match=r"model\.json is damaged"):
        retlab.predict(model, photos, tmp_path / "calls.csv")
