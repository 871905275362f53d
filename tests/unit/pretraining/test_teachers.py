"""Distillation from frozen teachers, and planted lesions as a term."""

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw
from scipy.stats import zscore

from retlab.config.loading import load_recipe
from retlab.data.synthetic import synthetic_eye
from retlab.errors import UserError
from retlab.io.storage import Location
from retlab.pretraining.checkpoints import restore_checkpoint, save_checkpoint
from retlab.pretraining.events import Progress
from retlab.pretraining.objectives.base import StudentOutput
from retlab.pretraining.objectives.catalogue import load_teachers, stream_stages
from retlab.pretraining.sample import sample_step
from retlab.pretraining.schedules import Schedule
from retlab.pretraining.start import starting_encoder
from retlab.pretraining.trainer import Trainer
from support.models import TINY, tiny_vit

CPU = torch.device("cpu")
ALONE = TINY | {"loss.reconstruction_weight": 0, "loss.aux_weight": 0, "loss.hmi_weight": 0, "loss.blocks_weight": 0}
LARGE = {"radius": [40, 40], "contrast": [0.8, 0.8], "colour": [1, -1, 1], "clusters": 3, "reach": 0.7}


@pytest.fixture(scope="module")
def taught(tmp_path_factory):
    folder = tmp_path_factory.mktemp("elder")
    tiny_vit(embed_dim=16).save(Location.of(folder))
    teachers = {
        "sharp": {"encoder": "start,image_size=64,readout=blocks", "weight": 2},
        "elder": {"encoder": str(folder)},
        "idle": {"encoder": "absent", "weight": 0},
    }
    return load_recipe("demo", ALONE | {"loss.teachers": teachers, "loss.lesions_weight": 0.5})


def test_each_teacher_has_its_own_size_and_read_out_and_an_idle_one_isnt_loaded(taught):
    teachers = load_teachers(taught, starting_encoder(taught))
    shapes = {name: (one.preprocessing.size, one.width) for name, one in teachers.items()}
    assert shapes == {"teacher_elder": (48, 16), "teacher_sharp": (64, 2 * 32)}


def test_a_teacher_of_the_disc_is_shown_the_disc_and_has_a_cache_of_its_own():
    teachers = {"all": {"encoder": "start"}, "disc": {"encoder": "start", "view": "disc"}}
    settings = load_recipe("demo", ALONE | {"loss.teachers": teachers})
    whole, disc = load_teachers(settings, starting_encoder(settings)).values()
    assert whole.fingerprint != disc.fingerprint
    photograph = Image.new("RGB", (400, 300))
    ImageDraw.Draw(photograph).circle((200, 150), 170, (150, 70, 30))
    ImageDraw.Draw(photograph).circle((300, 130), 22, (250, 220, 150))
    bright = disc.preprocessing.pixels(photograph)[..., 1] > 145
    assert np.argwhere(bright).mean(0) == pytest.approx([15.5, 15.5], abs=1.5)
    assert bright.mean() == pytest.approx(np.pi * (22 / 112) ** 2, rel=0.15)


def test_each_teacher_is_a_weighted_regression_on_z_scores(taught):
    model, batch = sample_step(taught, CPU, 8)
    found = {name: value.item() for name, value in model(batch).items()}
    assert found["loss/teacher_elder"] == pytest.approx(1, abs=1e-3)  # a head of zeros explains nothing
    parts = 2 * found["loss/teacher_sharp"] + found["loss/teacher_elder"] + found["loss/lesions"] / 2
    assert found["loss/total"] == pytest.approx(parts)
    summary = torch.randn(8, 32, generator=torch.Generator().manual_seed(0))
    expected = np.mean(
        (np.c_[zscore(summary.numpy()), np.zeros((8, 32))] - zscore(batch["teacher_sharp"].numpy())) ** 2
    )
    loss = model.objectives["teacher_sharp"](StudentOutput(summary, summary), batch)["loss"]
    assert loss.item() == pytest.approx(expected, rel=1e-3)


def test_both_terms_resume_bit_for_bit(taught, tmp_path):
    (first, batch), (second, _) = (sample_step(taught, CPU, 8) for _ in range(2))
    original, restored = (Trainer(model, Schedule(taught, 4), CPU) for model in (first, second))
    for step in range(4):
        original.step(step, [batch])
        if step == 1:
            save_checkpoint(Location.of(tmp_path), original, Progress(2), keep=1)
    for step in range(restore_checkpoint(Location.of(tmp_path), restored, pytest.fail).steps, 4):
        restored.step(step, [batch])
    assert first.objectives["lesions"].lesion_head.weight.any()
    torch.testing.assert_close(second.state_dict(), first.state_dict(), atol=0, rtol=0)


def test_a_rows_lesions_follow_from_its_epoch_and_key_and_lie_in_the_patches_that_are_marked():
    settings = load_recipe("demo", ALONE | {"loss.lesions_weight": 1, "lesions.kinds.zone": LARGE})
    stage, image = stream_stages(settings, 8).scorers["lesions"], np.asarray(synthetic_eye(0, 64).image)
    rows = {"image": np.stack([image] * 40), "epoch": np.arange(40) // 20, "key": np.arange(40) % 20}
    found, last = stage(rows), stage({name: column[-3:] for name, column in rows.items()})
    assert all(np.array_equal(found[name][-3:], last[name]) for name in found)
    assert not np.array_equal(found["lesions"][:20], found["lesions"][20:])
    assert found["lesions"].any((1, 2)).mean() == pytest.approx(settings.loss.lesions_share, abs=0.2)
    darkened = (image[..., 1] - found["student_image"][..., 1].astype(float)).reshape(40, 8, 8, 8, 8).mean((2, 4))
    assert (darkened > 20).sum() > 10
    assert found["lesions"][..., -1][darkened.reshape(40, 64) > 20].all()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"loss.teachers": "dinov2-base"}, "loss.teachers.NAME.encoder="),
        ({"loss.teachers.big.weight": 2}, "loss.teachers.big.encoder="),
        ({"loss.teachers.big.encoder": "dinov2-bse"}, "Did you mean 'dinov2-base'"),
        ({"loss.teachers.big.encoder": "start,image_size=50"}, r"image_size of 'start,image_size=50' .* whole patches"),
        (ALONE | {"loss.teachers.big.encoder": "start", "train.accumulation": 8}, "needs two photographs"),
        ({"loss.custom.teacher_big.objective": "mine:Mine"}, "can't name a term"),
        ({"loss.aux_encoder": "start,image_size=64", "loss.aux_image_size": 48}, "leave loss.aux_image_size unset"),
    ],
)
def test_a_mistake_is_explained(changes, message):
    with pytest.raises(UserError, match=message):
        sample_step(load_recipe("demo", TINY | changes), CPU, 2)
