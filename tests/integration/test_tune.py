import csv
import dataclasses
import os
import re
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
from sklearn.metrics import roc_auc_score

import retlab
from retlab import tracking
from retlab.config.loading import load_recipe
from retlab.data.dataset import Dataset
from retlab.data.selection import select_for_pretraining
from retlab.io.storage import Location
from retlab.pipeline.trials import quick_trials
from retlab.pipeline.tune import run_trials
from retlab.search.journal import Trial
from retlab.search.space import load_space
from retlab.workflows.training_search import TrainingSearch

SPACE = """
search: {recipe: demo}
set: {train: {steps: 6, batch_size: 16, cpus_per_worker: 1}}
rows:
  - {optimizer.lr: 1.0e+20}
  - {loss.hmi_weight: 0.5, train.data_fraction: 0.375}
"""


@pytest.fixture(scope="module")
def search(dataset, tmp_path_factory):
    folder = tmp_path_factory.mktemp("search")
    (folder / "space.yaml").write_text(SPACE)
    return retlab.tune(folder / "space.yaml", dataset, folder / "out")


def test_a_diverged_trial_is_recorded_and_the_search_goes_on(search):
    failed, finished = csv.DictReader(Path(search.out, "trials.csv").read_text().splitlines())
    assert (failed["state"], failed["score"]) == ("failed", "")
    assert re.search(r"diverged at step \d+: (loss|optimizer)/", failed["note"])
    assert [path.parent.name for path in Path(search.out).glob("trials/*/encoder")] == ["trial-00001"]
    assert finished["note"] == "The batch is 12, since there are 12 photographs."
    assert float(finished["validation/macro_auroc"]) == search.best_score
    assert "λ sensitivity" in Path(search.out, "report.html").read_text()


def test_mlflow_has_each_trial_as_a_child_with_its_curves(search):
    tracker = tracking.Tracker("retlab")
    runs = tracker.children(search.mlflow_run_id)
    failed, finished = (tracker.client.get_run(runs[name]) for name in sorted(runs))
    assert (failed.info.status, finished.info.status) == ("FAILED", "FINISHED")
    assert finished.info.run_name == "1 · lr=0.002, hmi_weight=0.5, data_fraction=0.375, seed=0"
    assert {"recipe": "demo", "loss.hmi_weight": "0.5", "seed": "0"}.items() <= finished.data.params.items()
    assert len(tracker.client.get_metric_history(finished.info.run_id, "loss/total")) == 6


def test_no_trial_is_judged_on_a_patient_that_it_was_trained_on(search, dataset):
    manifest = Dataset.open(Location.of(dataset)).manifest.to_pylist()
    trained = pq.read_table(f"{search.out}/trials/trial-00001/photographs.parquet")["fingerprint"].to_pylist()
    rows = pq.read_table(f"{search.out}/predictions/trial-00001.parquet")["row"].to_pylist()
    judged_patients = {manifest[row]["patient"] for row in rows}
    trained_patients = {row["patient"] for row in manifest if row["fingerprint"] in trained}
    assert len(judged_patients) == 8
    assert trained_patients
    assert not trained_patients & judged_patients


def test_the_gain_can_be_rebuilt_from_the_predictions_and_an_unclear_one_is_not_recommended(search):
    def auroc(name):
        table = pq.read_table(f"{search.out}/predictions/{name}.parquet").to_pydict()
        return roc_auc_score(np.ravel(table["truth"]), np.ravel(table["logits"]))

    (best,) = csv.DictReader(Path(search.out, "candidates.csv").read_text().splitlines())
    assert (auroc("trial-00001"), auroc("start")) == pytest.approx((search.best_score, search.reference_score))
    assert float(best["gain"]) == pytest.approx(search.best_score - search.reference_score, abs=1e-5)
    assert Path(search.out, "figures/sensitivity.png").read_bytes().startswith(b"\x89PNG")
    assert "too few cases" in str(search)
    assert "Use it" not in str(search)
    assert "Use it" in str(dataclasses.replace(search, won=True))


@pytest.mark.parametrize(("part", "prefix"), [("test", ""), ("validation", "validation/")])
def test_a_probe_in_mlflow_has_its_encoders_recipe_and_a_column_for_its_split(search, dataset, tmp_path, part, prefix):
    overrides = {"splits": {"score_on": part, "folds": 2}, "report.draws": 100, "allow_pretraining_overlap": True}
    evaluation = retlab.evaluate(f"{search.out}/trials/trial-00001", dataset, tmp_path / "out", overrides=overrides)
    tracker = tracking.Tracker("retlab")
    (probe,) = (tracker.client.get_run(run).data for run in tracker.children(evaluation.mlflow_run_id).values())
    assert {"recipe": "demo", "loss.hmi_weight": "0.5", "pretraining_seed": "0"}.items() <= probe.params.items()
    assert {name for name in probe.metrics if name.endswith(("auroc", "primary"))} == {
        f"{prefix}auroc",
        f"{prefix}primary",
    }


def test_a_ray_user_finds_a_result_grid(search):
    best = search.result_grid().get_best_result()
    assert (best.config["loss.hmi_weight"], best.metrics[search.metric]) == (0.5, search.best_score)
    assert len(best.metrics_dataframe["loss/total"].dropna()) == 6


class Crashing:
    remaining, notes = 2, {}

    def begin(self):
        self.remaining -= 1
        return Trial(self.remaining, {}, 0)

    def observe(self, number, report):
        self.notes[number] = report.note


def test_a_crashed_trial_says_how(cluster, tmp_path):
    source = Crashing()
    run_trials(quick_trials(lambda trial: os.abort() if trial.number else 1 / 0, 2), source, Location.of(tmp_path))
    assert source.notes[0] == "ZeroDivisionError: division by zero"
    assert re.fullmatch(r"Its process crashed \(.*(Aborted|SIGABRT).*\)\. Its log is \S+", source.notes[1])


def test_best_yaml_is_a_recipe_alone_and_over_another(search):
    alone, layered = load_recipe(search.recipe), load_recipe(["small", search.recipe])
    assert (alone.loss.hmi_weight, alone.train.steps, alone.model.pretrained) == (0.5, 6, False)
    assert (layered.loss.hmi_weight, layered.train.steps, layered.model.encoder) == (0.5, None, "dinov2-small")


def test_the_same_command_returns_and_another_is_refused(search, dataset):
    space = Path(search.out).with_name("space.yaml")
    assert retlab.tune(space, dataset, search.out) == search
    with pytest.raises(retlab.UserError, match=r"train\.steps: 6 there, 7 now"):
        retlab.tune(space, dataset, search.out, overrides="train.steps=7")


def test_a_larger_share_of_the_data_only_adds_photographs(dataset):
    everything = select_for_pretraining([Dataset.open(Location.of(dataset))], False)
    small, large, other = (set(everything.share(*how).corpus.fingerprint) for how in ((0.25, 0), (0.5, 0), (0.5, 1)))
    assert small < large != other
    assert (len(small), len(large)) == (12, 24)


def test_the_teacher_is_learnt_once_before_the_trials(cluster, dataset, tmp_path, capsys):
    views = {"views.lesion_steps": 3, "views.lesion_width": 2, "views.features": 8}
    space = load_space("hmi_weight", {"search.recipe": "demo-views", "train.batch_size": 8} | views)
    search = TrainingSearch(cluster, space, [Dataset.open(Location.of(dataset))], [], Location.of(tmp_path), True)
    search.trainable()
    assert "Training the lesion network 3/3" in capsys.readouterr().err
    search.trainable()
    assert not re.search("Training|Embedding", capsys.readouterr().err)
    assert not list(tmp_path.iterdir())


def test_a_filter_search_without_masks_says_how_to_add_them(dataset, tmp_path):
    with pytest.raises(retlab.UserError, match="--masks FOLDER"):
        retlab.tune("filter", dataset, tmp_path / "out")
    assert not (tmp_path / "out").exists()
