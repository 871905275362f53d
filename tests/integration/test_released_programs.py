"""Programs that follow the user docs of commit ab6ba27 still work. tests/samples holds its examples and its names."""

import csv
import json
import math
import shutil
from pathlib import Path

import numpy as np
import pytest
import timm
import torch

import retlab
from retlab.commands.preamble import SETTINGS
from retlab.config.loading import as_earlier_releases_read, load_recipe
from retlab.config.replication import ReplicateSettings
from retlab.config.search import SpaceFile
from retlab.config.settings import PretrainSettings
from retlab.io.records import Record
from retlab.search.space import as_earlier_releases_loaded, load_space
from support import PROJECT, release_samples
from support.figures import undrawn

SAMPLES = PROJECT / "tests/samples"
EXAMPLES = SAMPLES / "ab6ba27/examples"
RELEASES = {name: json.loads((SAMPLES / f"interface/{name}.json").read_text()) for name in ("f53be84", "ab6ba27")}
DOCUMENTED = RELEASES["ab6ba27"]


@pytest.fixture(autouse=True)
def _in_a_copy_of_the_samples(tmp_path, monkeypatch):
    for name in ("format-1-views", "ab6ba27"):
        shutil.copytree(SAMPLES / name, tmp_path / "stored", dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path / "stored")


def rows_of(file):
    return list(csv.DictReader(Path(file).read_text().splitlines()))


def test_every_flag_argument_and_encoder_is_still_there():
    today = release_samples.names()
    for command, flags in DOCUMENTED["flags"].items():
        assert set(flags) <= set(today["flags"][command]), command
    for function, arguments in DOCUMENTED["arguments"].items():
        positional = [argument for argument in arguments if "POSITIONAL" in argument]
        assert today["arguments"][function][: len(positional)] == positional, function
        assert set(arguments) <= set(today["arguments"][function]), function
    assert set(DOCUMENTED["encoders"]) <= set(today["encoders"])


def test_every_setting_is_still_there():
    schemas = SETTINGS | {"pretrain": PretrainSettings, "tune": SpaceFile}
    settings = {command: schema() for command, schema in schemas.items()} | {"replicate": ReplicateSettings.of(None)}
    for command, keys in DOCUMENTED["settings"].items():
        for key in keys:
            section = settings[command]
            for name in key.split("."):
                assert hasattr(section, name), (command, key)
                section = getattr(section, name)


@pytest.mark.parametrize("release", RELEASES)
def test_what_each_recipe_and_space_meant_is_recognised(release):
    for name, settings in RELEASES[release]["recipes"].items():
        record, meanings = Record("run", 1, {"settings": settings}, {}), as_earlier_releases_read(name, None)
        assert any(not record.changes({"settings": each.decisive()}) for each in [load_recipe(name), *meanings]), name
    for name, inputs in RELEASES[release]["spaces"].items():
        record, meanings = Record("search", 1, inputs, {}), as_earlier_releases_loaded(name)
        assert any(not record.changes(each.decisive()) for each in [load_space(name), *meanings]), name


def test_the_members_that_a_users_classes_may_define_or_call_are_still_there():
    from retlab.commands.pretrain import PretrainResult
    from retlab.commands.tune import TuneResult
    from retlab.distributed import gather
    from retlab.evaluation.protocols import Protocol
    from retlab.pretraining.objectives import Objective

    members = {
        Objective: "forward build defaults stage stage_on_device teachers run_networks before_first_step after_step",
        Protocol: "fit baseline budgets seeds unsuited_task unsuited_encoder prepare inputs reads_tokens",
        PretrainResult: "recommended",
        TuneResult: "result_grid",
    }
    for owner, names in members.items():
        assert [name for name in names.split() if not hasattr(owner, name)] == []
    assert gather(torch.ones(2)).tolist() == [1, 1]


@undrawn()
def test_the_two_example_objectives_train():
    terms = {
        "contrast": {"objective": f"{EXAMPLES}/my_objective.py:Contrast", "options": {"channel": 0}},
        "tokens": {"objective": f"{EXAMPLES}/lesion_tokens.py:LesionTokens", "options": {"network": "lesions"}},
    }
    settings = {key: release_samples.RUN[key] for key in ("model", "train")} | {"loss.custom": terms}
    metrics = retlab.pretrain("demo", "dataset", "run", overrides=settings).last_metrics
    assert metrics["loss/contrast"] > 0
    assert math.isfinite(metrics["loss/tokens"])


@undrawn()
def test_the_example_protocol_scores_the_example_encoder_whose_model_predicts(cluster):
    encoder, protocol = f"{EXAMPLES}/my_encoder.py:GreenDetail", f"{EXAMPLES}/my_protocol.py:Forest"
    settings = {"report.draws": 100, "features.precision": "float32"}
    result = retlab.evaluate(encoder, "dataset", "results", protocol=protocol, overrides=settings)
    assert [row["value"] > 0.8 for row in result.leaderboard] == [True, True]  # the forest, and the probe beside it

    retlab.predict("results/models/dataset.lesions.GreenDetail.fold0", "photos", "mine.csv", encoder=encoder)
    chances = {row["path"]: float(row["lesions"]) for row in rows_of("mine.csv")}
    assert chances["0_left.jpg"] < chances["3_right.jpg"]  # with no lesion, and with seven


def test_the_python_snippets_give_one_answer_through_retlab_timm_and_mlflow():
    import mlflow

    paths = ["photos/0_left.jpg", "photos/3_right.jpg"]
    encoder = retlab.load_encoder("textured-run,readout=cls")
    vit = timm.create_model("local-dir:textured-run/encoder", pretrained=True).eval()
    own = retlab.Encoder("mine", vit, encoder.preprocessing)
    np.testing.assert_allclose(own.embed(paths), encoder.embed(paths), atol=1e-5)
    assert retlab.token_scores(np.zeros((1, 224, 224, 3), np.uint8), patch_size=14).shape == (1, 256)

    retlab.predict("joined-fit/model", paths, "two.csv")
    served = mlflow.pyfunc.load_model("joined-fit/model").predict(paths)
    assert list(served["lesions"]) == pytest.approx([float(row["lesions"]) for row in rows_of("two.csv")], abs=1e-4)
