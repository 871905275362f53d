import csv
import json
import shutil
from pathlib import Path
from xml.etree import ElementTree

import mlflow
import numpy as np
import onnxruntime
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

import retlab
from retlab.data.dataset import Dataset
from retlab.data.photographs import as_rgb_image
from retlab.io.storage import Location
from retlab.models.manifest import read_manifest
from retlab.models.photographs import InputPhotograph
from support import digest
from support.models import tiny_vit

QUICK = {"report.draws": 100, "choose.c_grid": [100, 3000], "choose.folds": 3, "choose.repeats": 2, "report.errors": 1}


def read(file):
    return list(csv.DictReader(Path(file).read_text().splitlines()))


def figure(folder, metric, level="photographs", role=None):
    rows = read(Path(folder) / "results.csv")
    return next(
        row for row in rows if (row["metric"], row["level"], role or row["role"]) == (metric, level, row["role"])
    )


@pytest.fixture(scope="module")
def fitted(clinic, elsewhere, tmp_path_factory):
    folder = tmp_path_factory.mktemp("fit")
    tiny_vit(patch_size=16).save(Location.of(folder / "tiny"))
    views = {"views.encoder": str(folder / "tiny"), "views.network": {"steps": 2, "width": 2}, "choose.sizes": [48]}
    options = {"external": elsewhere, "overrides": QUICK | views | {"threshold.sensitivity": 0.8}}
    return retlab.fit(clinic, "finding", folder / "study", **options), options


def test_the_report_gives_scikit_learns_figures_for_each_cohort_apart(fitted):
    out = Path(fitted[0].out)
    predictions = pd.read_csv(out / "predictions.csv")
    for role, count in (("test split", 40), ("external", 48)):
        own = predictions[predictions.role == role]
        patients = own.groupby("patient")[["truth", "risk", "called_positive"]].max()
        assert len(own) == count
        for level, table in (("photographs", own), ("patients", patients)):
            auroc, found = (figure(out, metric, level, role) for metric in ("auroc", "sensitivity"))
            assert float(auroc["value"]) == pytest.approx(roc_auc_score(table.truth, table.risk), abs=0.02)
            assert int(found["count"]) == table.called_positive[table.truth == 1].sum()
    page = (out / "report.html").read_text()
    assert f"It found {figure(out, 'sensitivity')['count']} of 20 positive photographs" in page
    assert "site: &lt;i&gt;" in page
    assert "<i>" not in page
    assert len([ElementTree.parse(file) for file in (out / "figures").iterdir()]) == 10
    assert [row["chosen"] for row in read(out / "tables/choices.csv")].count("True") == 1


def test_the_model_names_no_photograph_and_the_same_call_changes_nothing(fitted, clinic):
    result, options = fitted
    files = [file for file in Path(result.model).rglob("*") if file.is_file()]
    before = list(map(digest, files))
    assert not any(b"SECRET" in file.read_bytes() for file in files)
    assert retlab.fit(clinic, "finding", result.out, **options) == result
    assert list(map(digest, files)) == before
    with pytest.raises(retlab.UserError, match="made differently"):
        retlab.fit(clinic, "grade>0", result.out, **options)


def test_predict_export_and_mlflow_give_the_reports_probabilities(fitted, clinic, tmp_path):
    result = fitted[0]
    reported = pd.read_csv(Path(result.out) / "predictions.csv").query("role == 'test split'").head(3)
    files = [str(Path(clinic).parent / "photos" / name) for name in reported.path]
    predicted = read(retlab.predict(result.out, files, tmp_path / "p.csv", heatmaps=True).out)
    assert [float(row["spotted"]) for row in predicted] == pytest.approx(list(reported.risk), abs=1e-4)
    assert [row["prediction"] == "spotted" for row in predicted] == list(reported.called_positive)
    assert len(list((tmp_path / "p-heatmaps").iterdir())) == 3
    logged = mlflow.pyfunc.load_model(f"runs:/{result.mlflow_run_id}/model")
    for asked in (files, pd.DataFrame({"path": files, "other": 1})):
        assert list(logged.predict(asked).spotted) == pytest.approx(list(reported.risk), abs=1e-4)
    session = onnxruntime.InferenceSession(retlab.export(result.model, "onnx", tmp_path / "m.onnx").out)
    manifest = read_manifest(Location.of(result.model))
    images = [InputPhotograph(file, Location.of(file)).read(manifest)[0] for file in files]
    pixels = np.stack([manifest.encoder.preprocessing.pixels(image) for image in images])
    exported = session.run(None, {"images": (pixels / 255).astype(np.float32).transpose(0, 3, 1, 2)})[0]
    assert exported[:, 1] == pytest.approx(list(reported.risk), abs=1e-3)


def test_validate_repeats_the_external_test_and_leaves_out_what_the_model_saw(fitted, clinic, elsewhere, tmp_path):
    result, quick = fitted[0], {"report.draws": 100, "report.errors": 0}
    checked = retlab.validate(result.model, [elsewhere, clinic], tmp_path / "v", task="grade>0", overrides=quick)
    for theirs, ours in zip(result.cohorts[::-1], checked.cohorts, strict=True):
        assert [ours[key] for key in ("auroc", "sensitivity", "photographs")] == pytest.approx(
            [theirs[key] for key in ("auroc", "sensitivity", "photographs")]
        )
    assert any(warning.startswith("80 photographs of clinic are left out") for warning in checked.warnings)
    assert "SECRET" not in (tmp_path / "v/report.html").read_text()
    with pytest.raises(retlab.UserError, match="A rule such as 'grade>0'"):
        retlab.validate(result.model, elsewhere, tmp_path / "w", task="grade")


def test_an_external_cohort_is_read_in_the_precision_of_the_fit(clinic, elsewhere, tmp_path, monkeypatch):
    monkeypatch.setattr("retlab.encoders.precision.CPU_BFLOAT16_FLAGS", ())
    monkeypatch.setattr("retlab.workflows.feature_precision.has_fast_int8", lambda _: True)
    monkeypatch.setenv("RETLAB_HOME", str(tmp_path))
    options = {"encoder": tiny_vit(16, embed_dim=384, depth=1), "external": elsewhere}
    auto = {"features": {"precision": "auto", "device": "cpu"}}
    result = retlab.fit(clinic, "finding", tmp_path / "study", overrides=QUICK | auto, **options)
    assert read_manifest(Location.of(result.model)).encoder.precision == "int8"
    assert [cache.name.split("-")[-1] for cache in (tmp_path / "cache/features").iterdir()] == ["int8"]


def test_validate_says_how_darkened_photographs_differ(fitted, elsewhere, tmp_path):
    for index, file in enumerate(sorted((Path(elsewhere).parent / "photos").iterdir())[:8]):
        (folder := tmp_path / "night" / ["clear", "spotted"][index % 2]).mkdir(parents=True, exist_ok=True)
        as_rgb_image(file).point(lambda level: level // 6).save(folder / file.name)
    dataset = retlab.prepare(tmp_path / "night", tmp_path / "dataset").out
    assert {row["ungradable_reason"] for row in read(Path(dataset) / "quality.csv")} == {"dark"}
    task = next(iter(Dataset.open(Location.of(dataset)).tasks))
    answer = retlab.validate(fitted[0].out, dataset, tmp_path / "v", task=task, overrides={"report.draws": 100}).answer
    assert "Many are darker" in answer
    assert "8 flagged as ungradable, of 8 photographs" in answer
    assert "held:" not in answer


@pytest.mark.parametrize(("task", "metric"), [("grade", "quadratic_kappa"), ("tags", "auroc"), ("size", "r2")])
def test_every_kind_of_task_is_cross_validated_and_predicts(task, metric, elsewhere, tmp_path):
    overrides = QUICK | {"report.subgroups": [], "tracking.model": False}
    result = retlab.fit(elsewhere, task, tmp_path / "study", encoder=tiny_vit(), overrides=overrides)
    assert (result.cohorts[0]["role"], result.cohorts[0]["photographs"]) == ("cross-validation", 48)
    assert float(figure(result.out, metric)["value"]) == pytest.approx(result.cohorts[0][metric])
    shutil.move(result.model, tmp_path / "moved")
    assert retlab.predict(tmp_path / "moved", elsewhere, tmp_path / "p.csv").photographs == 48
    assert json.loads((tmp_path / "moved/model.json").read_text())["train_labels"] == 48


def test_no_test_label_reaches_the_model(clinic, tmp_path):
    shutil.copytree(clinic, changed := tmp_path / "clinic")
    manifest = pd.read_parquet(changed / "manifest.parquet")
    manifest.loc[manifest.split == "test", "finding"] = manifest.finding.map({"clear": "spotted", "spotted": "clear"})
    manifest.to_parquet(changed / "manifest.parquet")
    overrides = QUICK | {"report.subgroups": [], "tracking.model": False}
    one, other = (
        retlab.fit(data, "finding", tmp_path / name, encoder=tiny_vit(), overrides=overrides)
        for name, data in (("one", clinic), ("other", changed))
    )
    assert digest(Path(one.model) / "head.safetensors") == digest(Path(other.model) / "head.safetensors")
    assert one.cohorts[0]["auroc"] == pytest.approx(1 - other.cohorts[0]["auroc"])


@pytest.mark.parametrize(
    ("task", "overrides", "message"),
    [
        (None, {}, "several tasks"),
        ("Finding", {}, "Did you mean 'finding'"),
        ("grade", {"threshold.sensitivity": 0.9}, "has no threshold"),
        ("finding", {"threshold": {"sensitivity": 0.9, "specificity": 0.9}}, "not at both"),
        ("finding", {"report.subgroups": ["age"]}, "no column 'age'|column 'age'"),
    ],
)
def test_a_mistake_is_refused_before_any_work(task, overrides, message, clinic, tmp_path):
    with pytest.raises(retlab.UserError, match=message):
        retlab.fit(clinic, task, tmp_path / "study", overrides=overrides)
    assert not (tmp_path / "study").exists()
