"""`retlab lesions`, and its network as an encoder and as a teacher."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import retlab
from retlab.commands.lesions import lesions
from retlab.config.lesions import LesionKind, LesionSettings
from retlab.data.lesions import SHEET_CELL, plant
from retlab.data.synthetic import synthetic_eye
from retlab.errors import UserError

KINDS = {
    "dark": {"radius": [12, 20], "contrast": [0.5, 0.7], "colour": [-1, -1, -1], "reach": 0.8},
    "pale": {"radius": [12, 20], "contrast": [0.6, 0.9], "colour": [0.5, 1, 1], "reach": 0.8},
}
SETTINGS = {
    "network": {"image_size": 96, "width": 8, "steps": 30, "lr": 0.05},
    "lesions.kinds": KINDS | {name: {"clusters": 0} for name in LesionSettings().planted()},
}


@pytest.fixture(scope="module")
def network(dataset, tmp_path_factory):
    return lesions(dataset, tmp_path_factory.mktemp("lesions") / "network", overrides=SETTINGS)


def test_it_finds_each_kind_in_photographs_that_it_never_saw(network):
    encoder, random = retlab.load_encoder(network.out), np.random.default_rng(0)
    eyes = [np.asarray(synthetic_eye(seed, 96).image) for seed in range(500, 508)]
    clear = encoder.embed(eyes)
    assert (network.kinds, clear.shape) == (["dark", "pale"], (8, 10))
    for place, (name, kind) in enumerate(KINDS.items()):
        spotted = encoder.embed([plant(eye, {name: LesionKind(**kind)}, random, 6)[0] for eye in eyes])
        rise = (spotted - clear)[:, 2:4].mean(0)  # of each kind's three highest cells
        assert rise[place] > max(1, rise[1 - place])
    assert Image.open(Path(network.out, "lesions.png")).width == 4 * SHEET_CELL
    assert len(encoder.provenance.photographs) == network.photographs


def test_a_process_that_has_trained_nothing_can_load_it(network):
    code = f"import retlab; print(retlab.load_encoder({network.out!r}).width)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "10"


def test_exposure_hardly_changes_what_it_sees(network):
    model = retlab.load_encoder(network.out).model
    levels = torch.tensor(np.array(synthetic_eye(0, 96, lesions=8).image)).permute(2, 0, 1)[None].float()
    usual, dim = (model.high_pass(levels * exposure)[0][..., 24:72, 24:72] for exposure in (1, 0.7))
    assert (usual - dim).norm() < 0.15 * usual.norm()


def test_a_finished_folder_is_kept_and_other_kinds_are_refused(network, dataset):
    assert lesions(dataset, network.out, overrides=SETTINGS) == network
    with pytest.raises(UserError, match=r"lesions\.dark\.clusters: 2"):
        lesions(dataset, network.out, overrides=SETTINGS | {"lesions.kinds.dark.clusters": 3})


def test_a_run_learns_from_it_and_from_planted_lesions(network, dataset, tmp_path):
    loss = {"teachers.finder.encoder": network.out, "lesions_weight": 1, "hmi_weight": 0}
    run = retlab.pretrain("demo", dataset, tmp_path, overrides={"loss": loss, "train": {"steps": 60, "batch_size": 16}})
    assert run.last_metrics["loss/teacher_finder"] < 1  # where its head of zeros began
    assert run.last_metrics["loss/lesions"] > 0
    assert Image.open(tmp_path / "lesions.png").width == (2 + len(LesionSettings().planted())) * SHEET_CELL
