from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pytest

from retlab.config.evaluation import EvaluateSettings
from retlab.data.tasks import Task
from retlab.evaluation.cohorts import Cohort
from retlab.evaluation.held_out import on_held_out_patients
from retlab.evaluation.plan import Plan

PATIENTS = np.arange(240) // 2


def plan_of(split):
    """Three diseases, of which one is rare and one has gaps in its labels."""
    random = np.random.default_rng(0)
    common, gappy = (random.random((2, 120)) < 0.4)[:, PATIENTS].astype(float)
    labels = {"common": common, "rare": PATIENTS % 20 == 0, "gappy": np.where(PATIENTS % 7, gappy, np.nan)}
    dataset = SimpleNamespace(manifest=pa.table({"split": pa.array(split, pa.string())}), units=PATIENTS)
    cohorts = [
        Cohort("clinic", Task(name, "binary", (name,)), values.astype(float)[:, None], None, 0.9, {})
        for name, values in labels.items()
    ]
    return on_held_out_patients(Plan({"clinic": dataset}, EvaluateSettings(), cohorts), 1 / 3)


@pytest.mark.parametrize(
    ("parts", "judged"),
    [
        ([None], 40),
        (["train", "train", "train", "test"], 30),
        (["train", "train", "train", "val"], 30),
        (["train", "train", "val", "test"], 30),
        (["val", "val", "val", "test"], 30),
    ],
)
def test_all_tasks_are_judged_on_the_same_patients_and_no_test_patient_is_read(parts, judged):
    split = np.array(parts, object)[PATIENTS * len(parts) // 120]
    plan = plan_of(split.tolist())
    scored = plan.rows("clinic", tested_only=True)
    assert len(set(PATIENTS[scored])) == judged
    assert "test" not in split[plan.rows("clinic")]
    if {"train", "val"} <= set(parts):
        assert set(split[scored]) == {"val"}
    for cohort in plan.cohorts:
        (fold,) = cohort.splits.folds
        assert not set(PATIENTS[scored]) & set(PATIENTS[np.r_[fold.train, fold.val]])


def test_a_rare_disease_gives_its_share_of_patients():
    rare = plan_of([None] * 240).cohorts[1]
    assert rare.targets[rare.splits.folds[0].test].sum() == 4  # two of six patients, with both eyes
