"""Subgroups and Table 1: nobody is dropped or singled out."""

from types import SimpleNamespace

import numpy as np
import pytest

from retlab.clinical.assessment import _breakdowns, subgroup_warnings
from retlab.clinical.cohorts import describing_columns
from retlab.clinical.outcomes import Outcome
from retlab.config.fit import FitSettings
from retlab.evaluation.subgroups import subgroups
from retlab.reports.cohort_table import FEW, cohort_table
from support.clinic import scored
from support.evaluations import table


def sizes(dataset, column):
    return {name: int(members.sum()) for (_, name), members in subgroups(dataset, [column]).items()}


def table_one(dataset):
    cohort = scored(dataset, "dr", np.zeros(len(dataset.manifest)))
    findings = SimpleNamespace(tests=[SimpleNamespace(cohort=cohort)], development=None, settings=FitSettings())
    return dict(cohort_table(findings))


@pytest.mark.parametrize("sites", [[f"site {number}" for number in range(13)], list(range(101, 114))])
def test_every_site_is_a_subgroup_and_so_are_those_without_one(sites):
    dataset = table("clinic", {"dr": [0, 1] * 20}, site=[*sites * 3, None])
    assert describing_columns(dataset, dataset.tasks["dr"]) == ["site"]
    assert sizes(dataset, "site") == dict.fromkeys(map(str, sites), 3) | {"unknown": 1}


def test_beyond_a_hundred_groups_the_smallest_are_joined():
    found = sizes(table("clinic", {"dr": [0, 1] * 60}, ward=[f"w{number}" for number in range(120)]), "ward")
    assert (len(found), found["21 smaller groups"], sum(found.values())) == (100, 21, 120)


@pytest.mark.parametrize(
    ("ages", "groups"),
    [
        ([41, 44, 47, 52, 58, 61, 66, 73, 80, 97], {"under 52": 3, "52 to under 66": 3, "66 or over": 4}),
        ([0] * 8 + [3, 9], {"under 3": 8, "3 or over": 2}),
    ],
)
def test_a_few_ages_are_cut_into_bands(ages, groups):
    assert sizes(table("clinic", {"dr": [0, 1] * 5}, age=ages), "age") == groups


def test_table_one_counts_patients_once_and_singles_nobody_out():
    person = np.r_[np.zeros(10, int), 1:10, 1:10]  # the first has ten photographs, and the others two
    columns = {
        "patient": [f"p{number}" for number in person],
        "eye": ["left", "right"] * 5 + ["left"] * 9 + ["right"] * 9,
        "age": np.array([97, 41, 44, 47, 52, 58, 61, 66, 73, 80])[person],
        "sex": np.array(list("FFFFFFFMMM"))[person],
        "surname": [f"Name{number}" for number in person],
    }
    assert table_one(table("clinic", {"dr": (person < 2).astype(int).tolist()}, **columns)) == {
        "": "clinic, external",
        "Photographs": "28",
        "Patients": "10",
        "dr: 0": "16 (57.1% of 28 photographs)",
        "dr: 1": "12 (42.9% of 28 photographs)",
        "dr, in any photograph": "2 (20.0% of 10 patients)",
        "Flagged as ungradable": "0 (0.0% of 28 photographs)",
        "eye: left": "14 (50.0% of 28 photographs)",
        "eye: right": "14 (50.0% of 28 photographs)",
        "age, median (quartiles)": "59.5 (48.25 to 71.25), of 10 patients",
        "sex: F": "7 (70.0% of 10 patients)",
        "sex: M": FEW,
    }


def test_the_default_draws_can_show_the_one_of_thirteen_sites_where_the_model_fails():
    rows = np.arange(13 * 40)
    truth, site = rows % 2.0, rows // 40
    log_odds = np.where(site == 12, -3, 3) * (2 * truth - 1) + np.random.default_rng(0).normal(size=len(rows))
    groups = {("site", str(number)): site == number for number in range(13)}
    cohort = SimpleNamespace(task=SimpleNamespace(kind="binary"), units=rows, subgroups=lambda _: groups)
    (found,) = _breakdowns(cohort, Outcome("dr", truth, log_odds, log_odds, rows, rows), FitSettings())
    assert found.p_values["auroc"] < 0.05
    assert not subgroup_warnings([SimpleNamespace(breakdowns=[found])], FitSettings().report.draws)
