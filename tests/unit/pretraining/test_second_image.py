"""The second augmentation that an objective may ask for."""

import numpy as np
import pytest
import torch

from retlab.config.loading import load_recipe
from retlab.data.synthetic import synthetic_eye
from retlab.frequency.scores import token_scores, top_tokens
from retlab.pretraining.batches import Batches
from retlab.pretraining.reference import plain_loss
from retlab.pretraining.sample import check_objectives, sample_step
from support import PROJECT
from support.models import TINY, augmented_and_scored, build_trainer

CPU = torch.device("cpu")
PLAIN = TINY | {"loss.aux_weight": 0}
VIEWS = {"loss.start_views_weight": 2}
LESIONS = {"loss.lesions_weight": 1}
COUNTED_LESIONS = {"loss.lesions_weight": 4, "loss.lesions_amount_factor": 1}
SECOND = {"loss.hmi_second_image": True}
AGREEMENT = {"loss.custom.agreement.objective": f"{PROJECT}/docs/examples/two_images.py:Agreement"}
EYES = np.stack([np.asarray(synthetic_eye(seed, 32, lesions=seed).image) for seed in range(8)])


def batch_of(changes, epoch=0):
    settings, numbers = load_recipe("demo", PLAIN | changes), np.arange(len(EYES))
    rows = {"photograph": numbers, "epoch": 0 * numbers + epoch, "key": numbers, "image": EYES}
    rows = augmented_and_scored(rows, settings)
    return Batches(settings, 8, {}, CPU).make(rows)


def test_asking_for_it_leaves_the_first_image_and_its_mask_alone():
    alone, both = batch_of({}), batch_of(SECOND)
    assert "second_image" not in alone
    assert torch.equal(alone["image"], both["image"])
    assert torch.equal(alone["visible"], both["visible"])
    assert not any(map(torch.equal, both["image"], both["second_image"]))
    assert not torch.equal(both["visible"], both["second_visible"])


def test_it_is_the_photograph_itself_where_nothing_is_augmented():
    still = dict.fromkeys(("rotation", "flip", "brightness", "contrast", "saturation"), 0) | {"min_scale": 1}
    assert batch_of(SECOND | {"augment": still})["second_image"].numpy() == pytest.approx(EYES, abs=1)


def test_the_device_makes_the_same_one():
    on_cpu, on_device = batch_of(SECOND), batch_of(SECOND | {"train.views_on_device": True})
    assert (on_cpu["second_image"].float() - on_device["second_image"]).abs().mean() < 1


def test_highfreqmi_scores_the_image_that_its_teacher_sees():
    batch, frequency = batch_of(SECOND), load_recipe("demo").frequency
    expected = top_tokens(token_scores(batch["second_image"].numpy(), 8, frequency), frequency.ratio)
    assert (batch["high_frequency"].numpy() == expected).all()


@pytest.mark.parametrize("changes", [SECOND, VIEWS, VIEWS | LESIONS, VIEWS | COUNTED_LESIONS])
def test_the_loss_is_the_one_that_is_written_plainly(changes):
    model, batch = sample_step(load_recipe("demo", PLAIN | changes), CPU, 8)
    with torch.no_grad():
        for parameter in model.parameters():  # some heads begin at zero
            parameter += 0.05 * torch.randn_like(parameter)
        model(batch)
        for objective in model.objectives.values():
            objective.after_step(0, 1, torch.ones(()))
        assert model(batch)["loss/total"].item() == pytest.approx(plain_loss(model, batch).item(), rel=1e-4)


def test_planted_lesions_keep_the_augmentation_on_the_cpus_and_the_scores_go_to_the_device():
    lesions = {"loss.lesions_weight": 1}
    on_cpu, on_device = batch_of(lesions), batch_of(lesions | {"train.views_on_device": True})
    assert torch.equal(on_cpu["student_image"], on_device["student_image"])
    assert (on_cpu["high_frequency"] == on_device["high_frequency"]).float().mean() > 0.9


def test_the_example_learns_to_match_a_photographs_two_images():
    changes = PLAIN | AGREEMENT | {"model.mask_ratio": 0.1, "augment.min_scale": 0.9, "augment.flip": 0}
    check_objectives(load_recipe("demo", changes))
    trainer, batch = build_trainer(changes, steps=40), batch_of(changes)
    losses = [trainer.step(step, [batch])["loss/agreement"] for step in range(40)]
    assert losses[-1] < 0.6 * losses[0]
