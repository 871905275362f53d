"""Rules that name several classes, and the same rules on each grader's labels."""

import numpy as np
import pyarrow as pa
import pytest

from retlab.errors import UserError
from retlab.evaluation.task_rules import find_task, graders_targets
from support.evaluations import table

NAN = np.nan
CLINIC = {
    "diagnosis": ["No DR", "mild", "moderate", "severe, treated", None],
    "change in grade": [0, 1, 2, 3, 3],
    "a": [0, 1, 0, None, None],
    "b": [0, 0, 1, 1, 0],
}


@pytest.mark.parametrize(
    ("rule", "expected", "positive"),
    [
        ("diagnosis in mild,moderate", [0, 1, 1, 0, NAN], "mild or moderate"),
        ("diagnosis IN Moderate , no_dr", [1, 0, 1, 0, NAN], "No DR or moderate"),
        ('diagnosis in moderate, "severe, treated"', [0, 0, 1, 1, NAN], "moderate or severe, treated"),
        ("diagnosis in severe, treated", [0, 0, 0, 1, NAN], "severe, treated"),
        ("diagnosis in mild,moderate vs No DR", [0, 1, 1, NAN, NAN], "mild or moderate"),
        ("change in grade in 1,3", [0, 1, 0, 1, 1], "1 or 3"),
        ("change in grade in 1,2 without 3", [0, 1, 1, NAN, NAN], "1 or 2"),
    ],
)
def test_any_of_the_named_classes_is_positive(rule, expected, positive):
    task, targets = find_task(table("clinic", CLINIC), rule)
    assert (task.name, task.kind, task.classes[1]) == (rule, "binary", positive)
    np.testing.assert_array_equal(targets[:, 0], expected)


def test_a_misspelt_class_is_refused_and_another_column_is_not_found():
    with pytest.raises(UserError, match=r"names 'modrate'.*moderate"):
        find_task(table("clinic", CLINIC), "diagnosis in mild,modrate")
    assert find_task(table("clinic", CLINIC), "stage in mild,moderate") is None


def test_any_of_several_labels_is_unknown_only_where_a_missing_one_could_decide():
    dataset = table("clinic", CLINIC)
    dataset.record.details["tasks"].append(
        {"name": "all", "kind": "multilabel", "columns": ["a", "b"], "classes": ["a", "b"]}
    )
    np.testing.assert_array_equal(find_task(dataset, "all in a,b")[1][:, 0], [0, 1, 1, 1, NAN])


def test_each_grader_answers_by_the_same_rule_and_a_code_of_theirs_is_noticed():
    dataset = table("clinic", {"grade": [0, 1, 2, 2]}, age=[50, 60, 70, 80])
    vars(dataset)["graders"] = {"Ann": pa.table({"grade": [0, 3, 1, None]}), "Bo": pa.table({"grade": [9, 1, 2, 2]})}
    with pytest.raises(UserError, match="is 9 for 1 of the photographs"):
        find_task(dataset, "grade>=2")
    answers = graders_targets(dataset, "grade>=2 without 9")
    np.testing.assert_array_equal(np.hstack([answers["Ann"], answers["Bo"]]).T, [[0, 1, 0, NAN], [NAN, 0, 1, 1]])
    assert graders_targets(dataset, "age") == {}
