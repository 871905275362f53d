"""A cross-validated `fit` with an external cohort: its files give its figures, and MLflow gets nobody's name."""

import re
from pathlib import Path

import mlflow
import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

import retlab
from support.models import tiny_vit

NAME = "Spots <b>"
QUICK = {"report.draws": 100, "choose.c_grid": [100], "choose.folds": 3, "choose.repeats": 2}


@pytest.fixture(scope="module")
def study(clinic, elsewhere, tmp_path_factory):
    out = tmp_path_factory.mktemp("report") / "study"
    overrides = QUICK | {"separate_patient_ids": True}
    options = {"external": clinic, "covariate": ["site", "size"], "name": NAME}
    return retlab.fit(elsewhere, "finding", out, encoder=tiny_vit(), overrides=overrides, **options)


def logged_files(result, folder):
    downloaded = mlflow.artifacts.download_artifacts(run_id=result.mlflow_run_id, dst_path=str(folder))
    return {file.name: file.read_bytes() for file in Path(downloaded).rglob("*") if file.is_file()}


def test_the_predictions_give_the_calls_the_counts_and_the_subgroups(study):
    predictions, thresholds, groups = (
        pd.read_csv(Path(study.out) / f"{name}.csv")
        for name in ("predictions", "tables/thresholds", "tables/subgroups")
    )
    assert list(predictions.risk >= predictions.threshold) == list(predictions.called_positive)
    found = (
        predictions.assign(found=predictions.truth & predictions.called_positive).groupby(["role", "threshold"]).found
    )
    assert list(found.sum()) == list(thresholds.true_positives)
    assert "at the folds' thresholds" in study.answer

    external = predictions[predictions.role == "external"]
    stated = float(re.search(r"above a risk of ([\d.]+)%", study.answer)[1]) / 100
    assert list(external.risk > stated) == list(external.called_positive)
    aurocs = [roc_auc_score(site.truth, site.risk) for _, site in external.groupby("subgroup site")]
    assert list(groups.query("role == 'external' and metric == 'auroc'").value) == pytest.approx(aurocs)


def test_the_predictions_give_the_cross_validated_aurocs_with_and_without_the_covariates(study):
    rows = pd.read_csv(Path(study.out) / "predictions.csv").query("role == 'cross-validation'")
    aurocs = [roc_auc_score(rows.truth, rows[risk]) for risk in ("risk", "covariates_risk", "combined_risk")]
    compared = pd.read_csv(Path(study.out) / "tables/covariates.csv")
    assert list(compared.value) == pytest.approx([*aurocs, aurocs[2] - aurocs[1]])
    assert study.cohorts[0]["auroc"] == pytest.approx(aurocs[0])
    assert study.cohorts[0]["covariates_auroc"] > 0.95  # the size gives the finding away
    assert "isn't shown to add to site and size" in study.answer


def test_a_recalibrated_model_predicts_for_its_site_and_is_never_tested_there(study, clinic, tmp_path):
    quick = {"report.draws": 100, "separate_patient_ids": True, "report.subgroups": [], "tracking.pictures": True}
    site = retlab.validate(study.model, clinic, tmp_path / "site", recalibrate=True, overrides=quick)
    assert [cohort["role"] for cohort in site.cohorts] == ["external", "recalibrated"]
    assert site.cohorts[0]["auroc"] == pytest.approx(study.cohorts[1]["auroc"])
    assert b"SECRET" in logged_files(site, tmp_path / "logged")["report.html"]  # as `tracking.pictures` asks

    truth = pd.read_csv(Path(site.out) / "predictions.csv").query("role == 'external'").set_index("path").truth
    rows = pd.read_csv(retlab.predict(site.model, clinic, tmp_path / "risks.csv").out).set_index("path")
    assert rows[NAME].mean() == pytest.approx(truth.mean(), abs=0.01)
    assert (rows[NAME] >= rows.threshold)[truth == 1].mean() == pytest.approx(0.9, abs=0.02)
    with pytest.raises(retlab.UserError, match="all 120 photographs"):
        retlab.validate(site.model, clinic, tmp_path / "again", overrides=quick)


def test_a_sheet_with_visits_and_graders_is_scored_by_visit_and_beside_each_grader(clinic, tmp_path):
    random, photographs = np.random.default_rng(0), np.arange(120)
    severity = 1.2 * (photographs // 2 % 2) + random.normal(0.8, 0.6, 120)
    sheet = pd.DataFrame({"image": [f"SECRET{number}" for number in photographs], "patient": photographs // 4})
    sheet = sheet.assign(visit=photographs // 2 % 2, eye=["left", "right"] * 60, age=40 + photographs // 4)
    grades = {name: (severity + random.normal(0, 0.4, 120)).round().clip(0, 4) for name in ("Ann", "Bo", "Cy")}
    pd.concat(sheet.assign(grader=name, ICDR=grades[name].astype(int)) for name in grades).to_csv(
        tmp_path / "sheet.csv", index=False
    )
    columns = {"label": "ICDR", "visit": "visit", "grader": "grader", "keep": "age"}
    data = retlab.prepare(Path(clinic).parent / "photos", tmp_path / "data", labels=tmp_path / "sheet.csv", **columns)
    result = retlab.fit(data.out, "ICDR>=2", tmp_path / "study", encoder=tiny_vit(), covariate="age", overrides=QUICK)

    predictions, results, graders = (
        pd.read_csv(tmp_path / f"study/{name}.csv") for name in ("predictions", "results", "tables/graders")
    )
    visits = predictions.groupby(["patient", "visit"])[["truth", "risk"]].max()
    by_visit = results.query("level == 'patients' and metric == 'auroc'").iloc[0]
    assert (by_visit.n, predictions.case.nunique()) == (60, 30)
    assert by_visit.value == pytest.approx(roc_auc_score(visits.truth, visits.risk))
    ann, bo, cy = (given >= 2 for given in grades.values())
    sensitivity = graders.query("grader == 'Ann' and called_by == 'grader' and metric == 'sensitivity'").value.item()
    assert sensitivity == pytest.approx(np.r_[ann[bo], ann[cy]].mean())
    assert "not ICDR" not in (tmp_path / "study/report.html").read_text() + result.answer


def test_predict_gives_the_threshold_of_its_calls(study, elsewhere, tmp_path):
    rows = pd.read_csv(retlab.predict(study.model, elsewhere, tmp_path / "risks.csv").out)
    assert list(rows[NAME] >= rows.threshold) == list(rows.prediction == NAME)
    assert rows.threshold[0] == pytest.approx(pd.read_csv(Path(study.out) / "tables/thresholds.csv").threshold.iloc[-1])


def test_each_item_of_tripod_on_analysis_and_results_is_answered(study):
    page = (Path(study.out) / "report.html").read_text()
    cells = re.findall(r'<tr><td class="text">(\d[\da-g, ]*)</td>', page.partition("<h2>TRIPOD+AI")[2])
    wanted = {"11", *(f"12{letter}" for letter in "abcdefg"), "13", "14", "15", "16", "21", "22", "23a", "23b", "24"}
    assert wanted <= set(", ".join(cells).split(", "))
    assert "AUROC for Spots &lt;b&gt; by site runs from" in page


def test_mlflow_gets_photographs_and_their_names_only_on_request(study, tmp_path):
    assert "SECRET" in (Path(study.out) / "report.html").read_text()
    logged = logged_files(study, tmp_path / "unasked")
    assert {"report.html", "results.csv", "head.safetensors"} <= logged.keys()
    assert not {"predictions.csv", "photographs.parquet"} & logged.keys()
    assert not [name for name, content in logged.items() if b"SECRET" in content or b"image/jpeg" in content]


def test_attentive_refuses_to_score_a_part_of_joined_views(clinic, tmp_path):
    run = Path(__file__).parents[1] / "samples/format-1-views/textured-run"
    with pytest.raises(retlab.UserError, match=r"joins several views.*readout=cls"):
        retlab.evaluate(run, clinic, tmp_path / "results", protocol="attentive")
