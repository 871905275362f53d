import csv
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import retlab
from retlab import tracking
from support import PROJECT
from support.clip import small_clip
from support.figures import undrawn
from support.models import tiny_vit

SETTINGS = {"analysis.draws": 200, "analysis.pictures": 1, "features.precision": "float32"}


@pytest.fixture(scope="module")
def arguments(clinic, tmp_path_factory):
    folder = tmp_path_factory.mktemp("analysis")
    small_clip(folder / "clip")
    (folder / "noise").mkdir()
    for seed in range(8):
        Image.fromarray(np.random.default_rng(seed).integers(0, 256, (224, 224, 3), np.uint8)).save(
            folder / f"noise/{seed}.png"
        )
    registers = tiny_vit(60, patch_size=14, reg_tokens=2, depth=1)
    registers.name = "<b>registers"
    encoders = [tiny_vit(), registers, f"openclip@{folder / 'clip'}"]
    return {"encoder": encoders, "data": clinic, "out": folder / "out", "reference": folder / "noise"}


@pytest.fixture(scope="module")
def analysis(arguments):
    return retlab.analyze(**arguments, task=["finding", "grade"], overrides=SETTINGS)


def test_unlike_vits_are_analysed_side_by_side(analysis):
    subsets = list(csv.DictReader(Path(analysis.out, "token_subsets.csv").read_text().splitlines()))
    assert len(subsets) == 3 * 5 * 4  # CKA, two tasks and their mean
    assert all(0 <= float(row["ci_low"]) <= float(row["value"]) <= float(row["ci_high"]) <= 1 for row in subsets)
    cka = {row["subset"]: float(row["value"]) for row in subsets if (row["encoder"], row["metric"]) == ("tiny", "cka")}
    assert cka["random, few"] < cka["random, many"] < 1
    last = [row for row in analysis.tables["layer_cka"] if (row["encoder"], row["block"]) == ("tiny", 3)]
    assert last[0]["cka"] == pytest.approx(cka["high-frequency"], abs=1e-4)
    assert analysis.tables["decodability"][0]["pooled_r2"] > 0.3
    eyes, noise = analysis.tables["high_frequency_share"]
    assert eyes["median_share"] < noise["median_share"] == pytest.approx(0.25, abs=0.01)
    assert eyes["mann_whitney_p"] < 1e-4


def test_draws_too_few_for_any_verdict_are_warned_of(analysis):
    assert min(row["p_holm"] for row in analysis.tables["subset_comparisons"]) >= 9 * 2 / 201 - 1e-9
    (warning,) = (one for one in analysis.warnings if one.startswith("Among 9 tests, 200 bootstrap draws"))
    assert "analysis.draws=720" in warning
    assert "analysis.draws=720" in Path(analysis.out, "report.html").read_text()


@undrawn()
def test_the_full_inputs_auroc_is_the_evaluations(analysis, arguments, tmp_path):
    settings = {"report.draws": 200, "features.precision": "float32"}
    probe = retlab.evaluate(tiny_vit(), arguments["data"], tmp_path, task="finding", overrides=settings).leaderboard[0]
    full = analysis.tables["token_subsets"][1]
    assert (full["task"], full["value"]) == ("finding", pytest.approx(probe["value"]))
    assert (full["ci_low"], full["ci_high"]) == pytest.approx((probe["ci_low"], probe["ci_high"]), abs=0.05)


def test_the_report_and_mlflow_hold_no_file_name_and_keep_text_as_text(analysis, scratch_workspace):
    page = Path(analysis.out, "report.html").read_text()
    assert (page.count("<img"), "<b>registers" in page) == (7, False)
    metrics = tracking.Tracker("retlab").client.get_run(analysis.mlflow_run_id).data.metrics
    assert "openclip/auroc/finding/high-frequency" in metrics
    artifacts = list((scratch_workspace / "mlartifacts" / analysis.mlflow_run_id).rglob("*.*"))
    assert len(artifacts) == 6
    assert not any(b"SECRET" in file.read_bytes() for file in artifacts)


def test_the_same_command_returns(analysis, arguments):
    assert retlab.analyze(**arguments, task=["finding", "grade"], overrides=SETTINGS) == analysis


@undrawn()
def test_unlabelled_photographs_get_all_but_auroc(arguments, tmp_path):
    found = retlab.analyze(tiny_vit(), arguments["reference"], tmp_path, overrides=SETTINGS | {"analysis.pictures": 0})
    assert {row["metric"] for row in found.tables["token_subsets"]} == {"cka"}
    assert "no AUROC" in found.warnings[0]
    for row in (found.tables["token_subsets"][-1], *found.tables["decodability"]):  # of eight images
        assert row["ci_low"] is row["ci_high"] is None


@undrawn()
def test_a_few_test_patients_give_no_interval_and_no_verdict(tmp_path):
    data = PROJECT / "tests/samples/format-1/dataset"  # which tests two patients
    found = retlab.analyze(tiny_vit(), data, tmp_path, overrides=SETTINGS)
    assert found.answers[0].endswith("(too few cases), which can't be tested.")
    assert {(row["ci_low"], row["p_holm"]) for row in found.tables["subset_comparisons"]} == {(None, None)}


def test_a_cnn_gets_a_clear_message(clinic, tmp_path):
    with pytest.raises(retlab.UserError, match="is a ResNet, which has no patch tokens"):
        retlab.analyze(retlab.load_encoder("timm:test_resnet", pretrained=False), clinic, tmp_path / "out")
    assert not (tmp_path / "out").exists()
