import csv
import json
import os
import shutil
from pathlib import Path

import numpy as np
import open_clip
import pyarrow.parquet as pq
import pytest
import torch
from safetensors.numpy import load_file
from sklearn.metrics import roc_auc_score
from torch import nn

import retlab
from retlab import tracking
from retlab.workflows import evaluation_grid, features
from support import PROJECT
from support.clinic import WORDS, eye
from support.clip import CNN, save_clip, small_clip

SETTINGS = {
    "report": {"draws": 200, "subgroups": "site"},
    "few_shot": {"fractions": 0.2, "seeds": 2},
    "splits.folds": 3,
}


@pytest.fixture(scope="module")
def encoders(tmp_path_factory):
    """A CLIP that is trained here on other eyes, and a user's own encoder that sees only a corner's black."""
    folder = tmp_path_factory.mktemp("clip")
    torch.manual_seed(0)
    model = small_clip(folder, CNN).train()
    transform = open_clip.image_transform(48, is_train=False)
    images, truth = torch.stack([transform(eye(seed, seed % 2)) for seed in range(128)]), torch.arange(128) % 2
    templates = ["a retinal fundus photograph of {}", "retinal fundus photograph showing {}", "fundus image of {}"]
    optimizer = torch.optim.Adam(model.parameters(), 2e-3)
    for step in range(60):
        rows, text = torch.randperm(128)[:32], open_clip.tokenize([templates[step % 3].format(w) for w in WORDS], 16)
        optimizer.zero_grad()
        nn.functional.cross_entropy(model.get_logits(images[rows], text)[0], truth[rows]).backward()
        optimizer.step()
    save_clip(model, folder)
    corner = retlab.Encoder("=corner", nn.Sequential(nn.AvgPool2d(1, 64), nn.Flatten()), retlab.Preprocessing(32))
    return [f"openclip@{folder}", corner]


def run(encoders, clinic, elsewhere, out, **changes):
    protocols = ["probe", "few-shot", "zero-shot"]
    return retlab.evaluate(encoders, clinic, out, external=elsewhere, protocol=protocols, overrides=SETTINGS | changes)


@pytest.fixture(scope="module")
def result(encoders, clinic, elsewhere, tmp_path_factory):
    return run(encoders, clinic, elsewhere, tmp_path_factory.mktemp("results") / "first")


def rows_of(result, file, **wanted):
    rows = csv.DictReader(Path(result.out, file).read_text().splitlines())
    return [row for row in rows if wanted.items() <= row.items()]


def test_the_trained_clip_classifies_held_out_images_zero_shot(result):
    (row,) = rows_of(
        result,
        "results.csv",
        dataset="clinic",
        task="finding",
        protocol="zero-shot",
        metric="auroc",
        calibrated="False",
    )
    print(f"zero-shot AUROC {row['value']}")
    assert float(row["ci_low"]) > 0.8
    prompts = [row["prompt"] for row in rows_of(result, "prompts.csv", dataset="clinic", task="finding")]
    assert prompts[3:] == ["ensemble", "mean", "sd", "worst"]
    assert "Zero-shot is skipped for =corner: it has no text encoder." in result.warnings


def test_the_informative_encoder_wins_and_every_kind_of_task_is_scored(result):
    assert result.winner == "openclip"
    assert {row["winner"] for row in rows_of(result, "comparisons.csv", task="finding", protocol="probe")} == {
        "openclip"
    }
    for task, metric in [("grade", "quadratic_kappa"), ("size", "r2"), ("tags", "auroc"), ("macro_average", "auroc")]:
        (row,) = rows_of(
            result,
            "results.csv",
            dataset="elsewhere",
            task=task,
            encoder="openclip",
            protocol="probe",
            metric=metric,
            calibrated="False",
        )
        assert 0.4 < float(row["value"]) <= 1
    undefined = [row for row in rows_of(result, "results.csv") if not row["value"]]
    assert undefined
    assert all(row["note"].startswith("undefined") for row in undefined)


def test_results_follow_from_the_saved_predictions_and_those_from_the_saved_head(result, encoders, elsewhere, tmp_path):
    key = {"dataset": "elsewhere", "task": "finding", "encoder": "openclip"}
    table = pq.read_table(
        Path(result.out, "predictions.parquet"), filters=[(k, "=", v) for k, v in key.items()]
    ).to_pandas()
    few_shot = table[table.protocol == "few-shot"].groupby("seed")
    expected = np.mean([roc_auc_score(np.stack(part.truth), np.stack(part.logits)) for _, part in few_shot])
    (row,) = rows_of(result, "results.csv", **key, protocol="few-shot", metric="auroc", calibrated="False")
    assert (float(row["value"]), row["train_labels"], row["validation_labels"]) == (
        pytest.approx(expected),
        "13.0",
        "16.0",
    )

    embedded = pq.read_table(retlab.embed(encoders[0], elsewhere, tmp_path / "features.parquet").out).to_pandas()
    head, probe = (
        load_file(Path(result.out, "models/clinic.finding.openclip.fold0/head.safetensors")),
        table[table.protocol == "probe"],
    )
    assert embedded.id.tolist() == probe.id.tolist()
    logits = (np.stack(embedded.features) - head["mean"]) / head["std"] @ head["weight"] + head["bias"]
    np.testing.assert_allclose(logits, np.stack(probe.logits), atol=1e-9)


def test_the_report_opens_with_the_answer_and_keeps_text_as_text(result):
    page = Path(result.out, "report.html").read_text()
    assert page.index("openclip is best") < page.index("Leaderboard")
    assert "site: &lt;i&gt;" in page
    assert "in the scored photographs: rare" in page
    assert not any(text in page for text in ("<i>", "SECRET", "://"))
    assert {row["encoder"] for row in rows_of(result, "results.csv")} == {"openclip", "'=corner"}


def test_mlflow_has_a_child_for_each_cell_and_no_patient(result, scratch_workspace):
    tracker = tracking.Tracker("retlab")
    children = [tracker.client.get_run(child).data for child in tracker.children(result.mlflow_run_id).values()]
    assert len(children) == sum(row["task"] != "macro_average" for row in result.leaderboard)
    assert len({frozenset(child.params) for child in children}) == 1
    assert all({"primary", "patients", "train_labels"} < set(child.metrics) for child in children)
    assert {("primary_ci_low" in one.metrics) + ("retlab.no_interval" in one.tags) for one in children} == {1}
    artifacts = list((scratch_workspace / "mlartifacts" / result.mlflow_run_id).rglob("*.*"))
    assert "report.html" in [file.name for file in artifacts]
    assert not any(b"SECRET" in file.read_bytes() for file in (*artifacts, scratch_workspace / "mlflow.db"))


def test_the_same_command_returns_and_another_is_refused(result, encoders, clinic, elsewhere):
    assert run(encoders, clinic, elsewhere, result.out) == result
    with pytest.raises(retlab.UserError, match="seed: 0 there, 1 now"):
        run(encoders, clinic, elsewhere, result.out, seed=1)


def test_folds_rules_and_a_users_protocol_embed_nothing_again_and_resume(
    result, encoders, elsewhere, tmp_path, monkeypatch
):
    def evaluate():
        tasks, own = ["grade>=2", "grade=1 vs 0"], f"{PROJECT}/docs/examples/my_protocol.py:Forest"
        return retlab.evaluate(encoders[0], elsewhere, tmp_path, task=tasks, protocol=own, overrides=SETTINGS)

    def killed(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(features, "map_rows", killed)
    with monkeypatch.context() as patch:
        patch.setattr(evaluation_grid.CellRunner, "_score", killed)
        with pytest.raises(KeyboardInterrupt):
            evaluate()
    monkeypatch.setattr(evaluation_grid, "prediction_table", killed)
    resumed = evaluate()
    assert {row["task"]: row["photographs"] for row in rows_of(resumed, "results.csv")} == {
        "grade>=2": "48",
        "grade=1 vs 0": "36",
        "macro_average": "",
    }
    assert {row["count"] for row in rows_of(resumed, "fold_statistics.csv")} == {"3"}
    assert {row["protocol"] for row in resumed.leaderboard} == {"probe", "Forest"}
    assert "p can't go below 0.25" in (tmp_path / "report.html").read_text()


def test_embed_gives_each_photograph_once_even_copies_and_replaces_no_other_file(encoders, photographs, tmp_path):
    source = shutil.copytree(photographs, tmp_path / "photos")
    shutil.copy(source / "synthetic_000000.jpg", source / "twin.jpg")
    table = pq.read_table(retlab.embed(encoders[0], source, tmp_path / "out.parquet").out).to_pandas()
    assert sorted(table.path) == sorted(path.name for path in source.glob("*.jpg"))
    direct = retlab.load_encoder(encoders[0]).embed([source / path for path in table.path[:48]])  # all but the twin
    assert np.linalg.norm(np.stack(table.features)[:, None] - direct, axis=2).argmin(1).tolist() == [*range(48), 0]
    with pytest.raises(retlab.UserError, match="exists"):
        retlab.embed(encoders[1], source, tmp_path / "out.parquet")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"task": "findings"}, "The tasks are: finding, grade"),
        ({"task": "finding>=2"}, "compares numbers"),
        ({"task": "finding=cloudy"}, "holds clear, spotted"),
        ({"protocol": "zero-shot"}, "no text encoder"),
        ({"overrides": {"report.subgroups": "patient"}}, "No dataset has a column"),
    ],
)
def test_mistakes_are_explained_before_anything_is_written(encoders, clinic, tmp_path, options, message):
    with pytest.raises(retlab.UserError, match=message):
        retlab.evaluate(encoders[1], clinic, tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


@pytest.mark.exhaustive
@pytest.mark.skipif("RETLAB_TEST_DATA" not in os.environ, reason="two minutes: set RETLAB_TEST_DATA to run it")
def test_dinov2_small_on_idrid_is_near_the_first_measurement(cluster, real_data, tmp_path):
    found = retlab.evaluate("dinov2-small", real_data / "idrid", tmp_path, task="referable_dr")
    assert found.leaderboard[0]["value"] == pytest.approx(0.903, abs=0.03)
    assert any("were dropped" in warning for warning in json.loads((tmp_path / "summary.json").read_text())["warnings"])
