import json
from collections import Counter
from statistics import fmean

import numpy as np
import pytest

import retlab
from retlab.config.loading import load_recipe
from retlab.replication.arms import ARMS
from retlab.replication.claims import mark, probe_claims
from retlab.replication.gains import ALL_LABELS_MACRO, Gains, goal_reached
from retlab.replication.published import CELLS, measurements_of, side_by_side
from retlab.replication.study_data import STUDY_SETS
from retlab.reports.replication_report import replication_report
from retlab.stats.bootstrap import Estimate
from support import PROJECT
from support.datasets import labelling_of


def test_the_published_averages_are_the_means_of_their_columns():
    """It catches a figure that was copied wrongly. Table 4 repeats the averages of tables 2 and 9."""
    for encoder in ("mae", "retmae", "retmae-aux", "urfound", "retfound", "ret-clip"):
        own = (cell for cell in CELLS if cell.encoder == encoder)
        single = {cell.measurements[0]: cell.value for cell in own if len(cell.measurements) == 1 and not cell.minus}
        for row in (row for row in side_by_side({encoder: single}) if row["encoder"] == encoder):
            assert row["retlab"] == pytest.approx(row["published"], abs=0.0011), row


def test_the_derived_tables_agree_with_those_that_they_come_from():
    """Table 1 averages table 11, and table D.1 subtracts within the thesis's table 5."""
    known = {}
    for cell in (cell for cell in CELLS if len(cell.measurements) == 1 and not cell.minus):
        known.setdefault(cell.encoder, {})[cell.measurements[0]] = cell.value
    rows = [row for row in side_by_side(known) if "table 1:" in row["table"] or "D.1" in row["table"]]
    rows = [row for row in rows if row["column"] != "CKA"]
    assert [row["retlab"] for row in rows] == pytest.approx([row["published"] for row in rows], abs=0.0011)
    assert len(rows) == 5 + 9


def test_an_average_needs_all_its_parts():
    known = {one: 0.5 for one in measurements_of("retmae") if one.dataset != "chaksu"}
    rows = [row for row in side_by_side({"retmae": known}) if row["retlab"] is not None]
    assert {row["column"] for row in rows} == {"IDRiD", "RFMiD, DR", "RFMiD, AMD", "APTOS"}


def test_the_study_sets_hold_out_what_they_say(real_data):
    idrid, odir, rfmid2 = (relabel(labelling_of(real_data / name)) for name, relabel in STUDY_SETS.items())
    assert Counter(idrid.columns["split"]) == {"train": 330, "val": 83, "test": 103}
    parts = set(zip(odir.columns["patient"], odir.columns["split"], strict=True))
    assert len(parts) == 1009
    assert all((int(patient) % 3 == 0) == (part == "test") for patient, part in parts)
    labels = np.array([rfmid2.columns[label] for label in rfmid2.tasks[0].columns], float).T
    assert (~np.isnan(labels).all(1)).tolist() == [flag == 1 for flag in rfmid2.columns["abnormal"]]
    trained = labels[(np.array(rfmid2.columns["split"]) == "train") & ~np.isnan(labels).all(1)]
    assert min(map(fmean, trained.T)) >= 0.05


def test_the_paper_arm_has_the_papers_optimiser_and_loss():
    arm, paper = ARMS["paper"].settings({}, 2), load_recipe("paper")
    assert (arm.optimizer, arm.loss, arm.seed, arm.model.encoder) == (paper.optimizer, paper.loss, 2, "dinov2-small")


@pytest.mark.parametrize(
    ("macro", "task", "reached"),
    [
        ((0.02, 0.001, 0.04), 0.0, True),
        ((0.02, 0.001, 0.06), 0.0, False),
        ((0.019, 0.01, 0.01), 0.1, False),
        ((0.05, -0.001, 0.01), 0.1, False),
        ((0.05, 0.01, 0.01), -0.001, False),
        ((0.05, 0.01, 0.01), np.nan, None),
    ],
)
def test_the_goal_needs_the_size_the_interval_the_test_and_no_loss(macro, task, reached):
    shared = {"arm": "default", "budget": "1", "dataset": "idrid"}
    figures = dict(zip(("gain", "gain_low", "p_value"), macro, strict=True))
    rows = [shared | {"task": "dr", "gain_high": task}, shared | {"task": "macro_average", "gain_high": 0.1} | figures]
    assert goal_reached(rows)[0] is reached


def test_a_wide_or_withheld_interval_decides_no_claim():
    assert [mark(0.001, 0.01), mark(-0.01, 0.01), mark(-0.01, 0.03)] == ["seen", "not seen", "undecided"]
    assert mark(0.001, 0.05, p_value=0.2) == mark(np.nan, np.nan, np.nan) == "undecided"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "needs a folder for one data set"),
        ({"part": "all"}, "no part 'all'"),
        ({"encoder": "resnet50"}, "No table has a row"),
        ({"overrides": "study.arms=simclr"}, "no arm 'simclr'"),
        ({"overrides": "evaluate.seeds=1"}, "Did you mean 'few_shot.seeds'"),
        ({"overrides": "train.step=1"}, "Did you mean 'train.steps'"),
    ],
)
def test_a_mistake_is_named_before_anything_is_written(options, message, tmp_path):
    (tmp_path / "data").mkdir()
    with pytest.raises(retlab.UserError, match=message):
        retlab.replicate(tmp_path / "data", tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


def test_a_stored_study_is_drawn_and_tabled():
    summary = json.loads((PROJECT / "tests/samples/format-1/replication/summary.json").read_text())
    page = replication_report({"answer": ""} | summary)
    assert "data:image/png;base64,iVBOR" in page
    assert all(f"{row['gain']:+.3f}" in page for row in summary["study"] if row["arm"] != "start")


def test_a_gain_with_no_interval_is_shown_with_the_reason():
    summary = json.loads((PROJECT / "tests/samples/format-1/replication/summary.json").read_text())
    for row in summary["study"]:
        row |= {"gain": 0.25, "gain_low": None, "gain_high": None}
    assert "+0.250\n(too few cases)" in replication_report({"answer": ""} | summary)


def test_the_best_weights_claim_counts_the_allowance_for_missed_cases_once_for_each_side():
    def arm(auroc):
        return {ALL_LABELS_MACRO: Estimate(auroc, np.full(200, auroc), {0: np.zeros(5)}, 50, (0.03, 0.03))}

    arms = {"retmae": [arm(0.9)], "retmae-weak": [arm(0.8)] * 3, "retmae-strong": [arm(0.84)]}
    (claim,) = probe_claims(Gains(arms))
    assert (claim["ci_low"], claim["ci_high"]) == pytest.approx((0.08 - 0.03 * 2**0.5, 0.08 + 0.03 * 2**0.5))
