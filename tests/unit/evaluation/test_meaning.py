"""What a label means: codes among grades, another cohort's coding, gaps in a scale, and labels that tasks share."""

from dataclasses import asdict

import numpy as np
import pytest
from sklearn.metrics import cohen_kappa_score

from retlab.clinical.cohorts import labels_in
from retlab.data.labels.codes import suspected_codes
from retlab.data.labels.positive import with_positive
from retlab.data.labels.values import Column, read_values
from retlab.data.tasks import Task
from retlab.errors import UserError
from retlab.evaluation.plan import make_plan
from retlab.evaluation.result_tables import result_tables
from retlab.evaluation.scoring import predictions_by_fit
from retlab.evaluation.task_rules import find_task
from support.evaluations import evaluated, plan_of, report_of, table

PRESSURES = [8.5, *range(10, 31), 44]


def coded(column, values, positive=None, name="clinic"):
    """A dataset with one label, as `prepare --positive` would store it."""
    dataset = table(name, {column: values})
    if positive is not None:
        dataset.record.details["tasks"] = [asdict(with_positive(dataset.tasks[column], positive))]
    return dataset


def with_all_labels(dataset, *columns):
    dataset.record.details["tasks"].append(asdict(Task("all_labels", "multilabel", columns, classes=columns)))
    return dataset


def noisy(labels, seed=0):
    return np.random.default_rng(seed).normal(np.array(labels, float)[:, None], size=(len(labels), 2))


@pytest.mark.parametrize(
    ("values", "codes"),
    [
        ([0, 1, 2, 3, 4], [9]),
        ([0, 1, 2, 3, 4], [-1, 8, 9, 99]),
        ([0, 1], [9]),
        ([0, 1], [-1]),
        ([1, 2, 3, 4, 5], [88]),
        ([10, 20, 35, 43, 47, 53, 61], [99]),
        (PRESSURES, [-1, 9999]),
        (PRESSURES, [1850]),
        ([0.2, 0.35, 0.5, 0.8], [9.9]),
        (["normal", "glaucoma"], ["NA", "ungradable"]),
        (range(10), []),
        ([0, 1, 4], []),
        ([-1, 1], []),
        ([-2, -1, 0, 1, 2], []),
        ([0, 1, 2, 3, 5, 9], []),
        ([41, 50, 63, 70, 77, 85, 88, 99], []),
        ([-9, -6.5, -2.25, -1, 0, 3], []),
        (["gradable", "ungradable"], []),
        (["-", "+", "++"], []),
    ],
)
def test_codes_are_told_from_the_values_of_a_scale(values, codes):
    assert suspected_codes([*values, *codes, None]) == codes


@pytest.mark.parametrize("task", ["grade", "grade>=2", "grade=0"])
def test_a_nine_among_grades_stops_any_task_until_it_is_settled(task):
    dataset = coded("grade", [0, 1, 2, 3, 4, 9, 9])
    with pytest.raises(UserError, match=f"is 9 for 2 of .* '{task} without 9'.*--missing 'grade=9'"):
        find_task(dataset, task)
    assert np.isnan(find_task(dataset, f"{task} without 9")[1][:, 0]).tolist() == [False] * 5 + [True] * 2
    assert not np.isnan(find_task(dataset, f"{task} with 9")[1]).any()


def test_a_task_is_read_again_without_its_codes():
    assert find_task(coded("dr", [0, 1, -1]), "dr without -1")[0].kind == "binary"
    pressures = coded("iop", [*map(float, PRESSURES), 9999.0])
    with pytest.raises(UserError, match=r"is 9999 for 1 of the photographs, and otherwise 8.5 to 44"):
        find_task(pressures, "iop")
    assert np.nanmax(find_task(pressures, "iop without 9999")[1]) == 44


def test_a_rule_that_names_or_avoids_the_code_needs_no_answer():
    grades, words = coded("grade", [0, 1, 2, 9]), coded("eye test", ["normal", "DR with edema", "ungradable"])
    assert find_task(grades, "grade=9")[1][:, 0].tolist() == [0, 0, 0, 1]
    np.testing.assert_equal(find_task(grades, "grade=2 vs 0")[1][:, 0], [0, np.nan, 1, np.nan])
    assert len(find_task(words, "eye test")[0].classes) == 3
    with pytest.raises(UserError, match="without ungradable"):
        find_task(words, "eye test=DR with edema")
    np.testing.assert_equal(find_task(words, "eye test=DR with edema without ungradable")[1][:, 0], [0, 1, np.nan])


def test_missing_may_name_its_column():
    grade, age = (Column(name, ["1", "9", "-1.0"], str, missing=["grade=9", "-1"]) for name in ("grade", "age"))
    assert (read_values(grade), read_values(age)) == ([1, None, None], [1, 9, None])


@pytest.mark.parametrize(
    ("mine", "theirs", "asked"),
    [  # each is a column, its healthy and its diseased value, and --positive
        (("dr", [0, 1]), ("healthy", [1, 0], "0"), "healthy"),
        (("dr", [0, 1]), ("dr", [1, 0], "0"), None),
        (("dr", [1, 2]), ("dr", [2, 1], "1"), None),
        (("healthy", [1, 0], "0"), ("dr", [0, 1]), "dr"),
        (("healthy", [1, 0], "0"), ("healthy", [1, 0], "0"), None),
        (("dr", [0, 1]), ("healthy", [1, 0]), "healthy=0"),
        (("dr", ["absent", "present"]), ("normal", ["present", "absent"], "absent"), "normal"),
        (("dx", ["No DR", "DR"]), ("dx", ["no_dr", "dr"], "no_dr"), None),
        (("dx", ["normal", "glaucoma"]), ("arm", ["control", "POAG"]), "arm"),
        (("dr", [0, 1]), ("grade", [0, 3]), "grade>0"),
    ],
)
def test_the_diseased_eye_is_positive_however_a_cohort_codes_it(mine, theirs, asked):
    task = coded(*mine).tasks[mine[0]]
    assert labels_in(coded(*theirs), task, [asked] if asked else [])[1][:, 0].tolist() == [0, 1]


@pytest.mark.parametrize(
    ("mine", "theirs"),
    [
        (("dr", [0, 1]), ("healthy", [1, 0])),
        (("dr", [0, 1]), ("no_dr", [1, 0])),
        (("status", [1, 0], "0"), ("status", [1, 0])),
        (("dx", ["DR", "normal"], "normal"), ("dr", [0, 1])),
        (("dx", ["cataract", "glaucoma"]), ("dx", ["normal", "cataract"])),
    ],
)
def test_positive_classes_that_may_differ_are_asked_about(mine, theirs):
    with pytest.raises(UserError, match="positive classes may not mean the same"):
        labels_in(coded(*theirs), coded(*mine).tasks[mine[0]], [theirs[0]])


def test_a_rule_is_not_carried_to_grades_that_start_elsewhere():
    task = find_task(coded("grade", [0, 1, 2, 3, 4]), "grade>=2")[0]
    assert labels_in(coded("grade", [0, 1, 2]), task, [])[1][:, 0].tolist() == [0, 0, 1]
    from_one = coded("grade", [1, 2, 3, 4, 5])
    with pytest.raises(UserError, match="from 0 to 4, and those of clinic run from 1 to 5"):
        labels_in(from_one, Task.from_json(asdict(task)), [])
    assert labels_in(from_one, task, ["grade>=3"])[1][:, 0].tolist() == [0, 0, 1, 1, 1]


def test_an_external_set_is_scored_by_its_own_positive_class_and_told_of_what_is_skipped():
    dr, other, grade = [0, 1] * 20, [0, 0, 1, 1] * 10, [0, 1, 2, 3] * 10
    here = with_all_labels(table("here", {"dr": dr, "other": other, "grade": grade}), "dr", "other")
    abroad = table("abroad", {"dr": [1 - label for label in dr], "other": other, "grade": dr})
    abroad.record.details["tasks"][0] = asdict(with_positive(abroad.tasks["dr"], "0"))
    plan = plan_of([here], [with_all_labels(abroad, "dr", "other")])
    external = {cohort.task.name: cohort.external.get("abroad") for cohort in plan.cohorts}
    assert external["dr"][:, 0].tolist() == external["all_labels"][:, 0].tolist() == dr
    assert external["grade"] is None
    assert plan.warnings[0].startswith("abroad, grade is skipped")


def test_quadratic_kappa_keeps_the_distance_between_grades():
    grades = [0, 1, 4] * 30
    plan = plan_of([table("clinic", {"grade": grades}, split=["train"] * 45 + ["test"] * 45)])
    results = evaluated(plan, {"encoder": {"clinic": noisy([0, 1, 2] * 30)}})
    ((cell, scores),) = results.scores.items()
    (fit,) = predictions_by_fit(results.predictions[cell])
    truth, called = (np.array([0, 1, 4])[classes] for classes in (fit.truth[:, 0].astype(int), fit.called()))
    wanted = cohen_kappa_score(truth, called, weights="quadratic", labels=range(5))
    assert scores.intervals["quadratic_kappa"][0] == pytest.approx(wanted)
    assert wanted != pytest.approx(cohen_kappa_score(truth, called, weights="quadratic"))


@pytest.mark.parametrize(
    "weights",
    [
        {"dr": 1, "cataract": 1, "all_labels": 0, "grade": 1},
        {"dr": 0, "all_labels": 1, "grade": 1},
        {"grade>=1": 0.5, "grade>=2": 0.5, "dr": 1},
    ],
)
def test_a_mean_over_tasks_counts_each_label_once(weights):
    labels = {"dr": [0, 1] * 24, "cataract": [0, 0, 1, 1] * 12, "grade": [0, 1, 2] * 16}
    dataset = with_all_labels(table("clinic", labels, split=["train"] * 24 + ["test"] * 24), "dr", "cataract")
    features = {"encoder": {"clinic": noisy(labels["dr"])}}
    results = evaluated(make_plan([dataset], (), list(weights), plan_of([dataset]).settings), features)
    rows = {
        row["task"]: row
        for row in result_tables(results)["results.csv"]
        if row["metric"] == "auroc" and not row["calibrated"]
    }
    assert {task: rows[task]["weight"] for task in weights} == weights
    wanted = np.average([rows[task]["value"] for task in weights], weights=list(weights.values()))
    assert rows["macro_average"]["value"] == pytest.approx(wanted)
    if "cataract" in weights:
        assert "counts each label once" in report_of(results, features)


def test_a_layouts_tasks_on_one_grade_share_its_weight():
    labels = {"referable_dr": [0, 0, 1] * 10, "dr_grade": [0, 1, 2] * 10, "macular_edema": [0, 1] * 15}
    plan = plan_of([table("idrid", labels, layout="idrid")])
    assert plan.weights(plan.cohorts) == [0.5, 0.5, 1]
