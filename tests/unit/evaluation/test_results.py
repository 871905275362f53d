"""What the tables, the answer, the warnings and the report say of small, partly known and external cohorts."""

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from retlab.data.provenance import Provenance
from retlab.encoders.origin import Origin
from retlab.errors import UserError
from retlab.evaluation.cautions import audit_warnings, exposure_warnings, small_sample_warnings
from retlab.evaluation.cohorts import distinct_names
from retlab.evaluation.result_tables import all_predictions, result_tables
from retlab.evaluation.scoring import predictions_by_fit
from retlab.reports import evaluation_figures
from retlab.reports.evaluation_summary import summarise, terminal_table
from support.evaluations import evaluated, plan_of, report_of, table


def telling(labels, strength=1, seed=0):
    return np.random.default_rng(seed).normal(strength * np.array(labels, float)[:, None], size=(len(labels), 2))


def warnings_of(results):
    return " ".join(small_sample_warnings(results.plan, results.scores, results.predictions))


def test_three_positives_give_no_interval_no_winner_and_the_reason():
    labels = [0, 1] * 30 + [1] * 3 + [0] * 37
    plan = plan_of([table("few", {"dr": labels}, split=["train"] * 60 + ["test"] * 40)])
    results = evaluated(plan, {"good": {"few": telling(labels, 9)}, "blind": {"few": -telling(labels, 0)}})
    summary, reason = summarise(results), "too few cases (only 3, where 10 are needed)"
    assert summary["winner"] is None
    assert reason in summary["answer"]
    assert "1.000 (too few cases)" in terminal_table(summary["leaderboard"])
    rows = {row["metric"]: row for row in result_tables(results)["results.csv"] if row["encoder"] == "good"}
    for metric in ("auroc", "auprc", "macro_f1", "sensitivity", "kappa"):
        assert np.isnan(rows[metric]["ci_low"])
        assert reason in rows[metric]["note"]
    assert rows["specificity"]["ci_low"] < rows["specificity"]["value"] == 1
    assert rows["sensitivity_at_specificity"]["ci_low"] == pytest.approx(0.025 ** (1 / 3))
    (compared,) = result_tables(results)["comparisons.csv"]
    assert np.isnan([compared[name] for name in ("ci_low", "p_value", "p_holm", "delong_p")]).all()
    assert "only 3 of '1'" in warnings_of(results)
    assert "1 of 2 fits have no fitted temperature" in warnings_of(results)


def test_a_perfect_score_is_not_certain_and_a_small_subgroup_gets_no_interval():
    labels, sites = [0] * 30 + [1] * 30, ["B"] * 14 + ["A"] * 43 + ["B"] * 3
    plan = plan_of([table("clinic", {"dr": labels}, site=sites)], **{"report.subgroups": "site"})
    tables = result_tables(evaluated(plan, {"good": {"clinic": telling(labels, 20)}}))
    assert all(row["ci_high"] - row["ci_low"] > 0.02 for row in tables["results.csv"])
    large, small = tables["subgroups.csv"]
    assert 0.8 < large["ci_low"] < 0.95
    assert np.isnan([small["ci_low"], tables["fold_statistics.csv"][0]["t_low"]]).all()
    assert "only 3," in small["note"]


def test_a_class_that_a_fold_never_trains_on_is_reported():
    labels = [2] + [0, 1] * 20
    features = {"one": {"rare": telling(labels)}}
    results = evaluated(plan_of([table("rare", {"grade": labels})]), features)
    assert "only 1 of '2'" in warnings_of(results)
    page = report_of(results, features)
    assert "5 folds, with copies kept together. Scored: 41 photographs with no patient ID." in page
    assert "grouped by patient" not in page


@pytest.mark.parametrize(
    ("patients", "counts", "said", "warned"),
    [
        ([f"p{row // 2}" for row in range(40)], (20, 0), "(40 photographs of 20 patients)", ""),
        (
            [None, "p0", None, "p1"] + [f"p{row // 2}" for row in range(4, 40)],
            (20, 2),
            "and 2 with no",
            "for 2 of its 40",
        ),
        ([None] * 40, (None, 40), "(40 photographs with no patient ID)", "no patient IDs"),
    ],
)
def test_only_patients_that_the_manifest_names_are_counted(patients, counts, said, warned):
    labels = [0, 0, 1, 1] * 10
    results = evaluated(plan_of([table("data", {"dr": labels}, patient=patients)]), {"one": {"data": telling(labels)}})
    assert {(row["patients"], row["without_patient"]) for row in result_tables(results)["results.csv"]} == {counts}
    assert said in summarise(results)["answer"]
    assert [warned in warning for warning in audit_warnings(results.plan)] == [True] * bool(warned)


def test_each_visit_keeps_its_own_label_and_its_patient_stays_whole():
    labels, patients = [0, 0, 0, 1] * 30, [f"p{row // 4}" for row in range(120)]  # one eye falls ill between the visits
    dataset = table("data", {"dr": labels}, patient=patients, visit=["2020", "2020", "2023", "2023"] * 30)
    results = evaluated(plan_of([dataset]), {"one": {"data": telling(labels)}})
    scored = all_predictions(results).to_pandas()
    assert {(row.visit, *row.truth) for row in scored.itertuples()} == {("2020", 0), ("2023", 0), ("2023", 1)}
    assert scored.groupby("patient")[["fold", "unit"]].nunique().max().tolist() == [1, 1]
    (scores,) = results.scores.values()
    by_fold = [roc_auc_score(np.stack(part.truth), np.stack(part.logits)) for _, part in scored.groupby("fold")]
    assert (scores.intervals["auroc"][0], scores.cases.total) == (pytest.approx(np.mean(by_fold)), 30)
    assert "120 photographs of 30 patients at 60 visits" in summarise(results)["answer"]


def test_a_warning_that_holds_for_several_tasks_is_given_once():
    labels = {"a": [0, 1] * 12, "b": [1, 0] * 12, "c": [None, *[0, 1] * 11, 0]}
    patients = ["twice", "twice", *map(str, range(21)), "twice"]
    plan = plan_of([table("data", labels, patient=patients, split=["val"] * 16 + ["test"] * 8)])
    results = evaluated(plan, {"one": {"data": telling(labels["a"], 20)}})
    warnings = [*plan.warnings, *small_sample_warnings(plan, results.scores, results.predictions)]
    for phrase in ("split is trained on", "up to 2 training", "few cases", "no fitted temperature", "negative photo"):
        assert sum(phrase in warning for warning in warnings) == 1


def test_the_list_under_the_answer_does_not_repeat_it():
    labels = [0, 1] * 30
    plan, features = plan_of([table("data", {"dr": labels})], **{"splits.folds": 2}), {"one": {"data": telling(labels)}}
    opening = report_of(evaluated(plan, features, ["knn"]), features).split("<h2>Leaderboard")[0]
    assert (opening.count("Voting by neighbours on one"), opening.count("one reaches AUROC")) == (1, 2)


def test_means_count_each_task_once_and_no_external_set():
    a, b = [0, 1] * 20, [0, 0, 1, 1] * 10
    sources = [table("all", {"a": a, "b": b}), table("other", {"a": a})]
    features = {name: telling(a, seed=seed) for seed, name in enumerate(("all", "other", "abroad"))}
    summary = summarise(evaluated(plan_of(sources, [table("abroad", {"a": a})]), {"one": features}))
    values = {(row["dataset"], row["task"]): row["value"] for row in summary["leaderboard"]}
    own = [values[key] for key in (("all", "a"), ("all", "b"), ("other", "a"))]
    assert values["all", "macro_average"] == pytest.approx(np.mean(own[:2]))
    assert values["all datasets", "macro_average"] == pytest.approx(np.mean(own))
    internal, *external = summary["answer"].splitlines()
    assert internal.startswith("Mean over all tasks")
    assert "(all, 40 photographs with no patient ID; other, 40 photographs with no patient ID)" in internal
    assert f"{np.mean(own):.3f}" in internal
    assert ["on external data (40 photographs" in line for line in external] == [True, True]
    assert distinct_names(["a", "a", "a-2"]) == ["a", "a-2", "a-2-2"]


def test_the_confusion_matrix_counts_each_photograph_once_at_the_threshold_of_the_model(monkeypatch):
    labels, shown = [0, 1] * 30, []
    plan = plan_of([table("here", {"dr": labels})], [table("abroad", {"dr": labels})], **{"probe.specificity": 0.3})
    results = evaluated(plan, {"one": {"here": telling(labels), "abroad": telling(labels, seed=1)}})
    cell = next(cell for cell in results.scores if cell.is_external)
    monkeypatch.setattr("matplotlib.axes.Axes.text", lambda _, x, y, text, **__: shown.append(float(text)))
    fits = predictions_by_fit(results.predictions[cell])
    evaluation_figures.Figures(["one"]).confusion(plan.cohorts[0].task, {"one": fits})
    values = {name: interval[0] for name, interval in results.scores[cell].intervals.items()}
    assert sum(shown) == pytest.approx(60)
    assert shown[0] == pytest.approx(30 * values["specificity_reached"]) != pytest.approx(30 * values["specificity"])


def test_the_test_split_is_never_fitted():
    labels = [None] * 20 + [0, 1] * 20
    plan = plan_of([table("data", {"dr": labels}, split=["train"] * 20 + ["val"] * 20 + ["test"] * 20)])
    (fold,) = plan.cohorts[0].splits.folds
    assert (sorted([*fold.train, *fold.val]), fold.test.tolist()) == ([*range(20, 40)], [*range(40, 60)])
    assert "the validation split is trained on" in plan.warnings[0]
    with pytest.raises(UserError, match="test split, which is never trained on"):
        plan_of([table("data", {"dr": labels}, split=["train"] * 20 + ["test"] * 40)])


@pytest.mark.parametrize(
    ("name", "layout", "file", "said"),
    [
        ("mine", "idrid", "a", "included mine"),
        ("idridtest", "plain", "a", "included idrid. If"),
        ("myODIR-5K", "folders", "a", "included odir. If"),
        ("Chákṣu subset", "plain", "a", "included chaksu. If"),
        ("g1020", "eyepacs", "a", "included g1020. If"),
        ("mine", "rfmid2", "a", "included rfmid. If"),
        ("mine", "plain", "IDRiD_0", "included idrid. If"),
        ("address", "plain", "photodirectory", None),
    ],
)
def test_a_public_set_in_pretraining_is_known_by_its_layout_or_its_names(name, layout, file, said):
    plan = plan_of([table(name, {"dr": [0, 1] * 10}, layout, path=[f"{file}{row}.jpg" for row in range(20)])])
    provenance = Provenance(public_sets=("idrid", "odir", "chaksu", "g1020", "rfmid", "ddr"))
    found = list(exposure_warnings(plan, "flair", Origin(provenance=provenance)))
    assert [said in warning for warning in found] == [True] * bool(said)
