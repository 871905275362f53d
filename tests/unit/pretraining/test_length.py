import pytest
import torch

from retlab.config.loading import load_recipe
from retlab.pretraining.length import MOST_EPOCHS, run_length
from retlab.pretraining.start import starting_encoder
from retlab.pretraining.timing import Speed, measure_speed
from retlab.workflows.hardware import roughly
from support.models import build_trainer, random_batch


def length(photographs, cores, *changes):
    return run_length(load_recipe("small", changes).train, photographs, cores)


def test_a_length_that_is_given_holds_on_any_hardware():
    assert [length(160, cores, "train.epochs=7") for cores in (1, None)] == [70, 70]
    assert [length(160, cores, "train.steps=9") for cores in (1, None)] == [9, 9]


def test_gpus_and_small_cohorts_get_every_epoch():
    assert length(160, 1) == length(160, None) == MOST_EPOCHS * 10
    assert length(160_000, None) == MOST_EPOCHS * 10_000


@pytest.mark.parametrize(("has_bfloat16", "images_per_core"), [(False, 2400), (True, 4800)])
def test_cpus_get_what_they_can_afford(monkeypatch, has_bfloat16, images_per_core):
    monkeypatch.setattr("retlab.pretraining.length.cpu_has_bfloat16", lambda: has_bfloat16)
    assert length(160_000, 8) == 8 * images_per_core // 16


def test_the_expected_time_adds_up_the_parts():
    speed = Speed(training_image=1, photograph_views=10, lesion_step=100)
    readings = 256 + 1000 + 192  # for the textures' directions, the mixing, and the other camera
    assert speed.seconds(load_recipe("views"), 0, 1000, 2) == readings * 10 / 2 + 500 * 100
    assert speed.seconds(load_recipe("small"), 200, 1000, 2) == (200 * 16 + 2 * readings * 10) / 2 + 500 * 100
    assert [roughly(seconds) for seconds in (5, 150, 9000)] == ["1 minute", "2 minutes", "2.5 hours"]


def test_frozen_blocks_and_all_before_them_get_no_gradient():
    trainer = build_trainer({"optimizer.frozen_share": 0.5})
    trainer.compute_gradients(0, [random_batch()])
    trained = [name for name, parameter in trainer.model.encoder.named_parameters() if parameter.grad is not None]
    assert {name[:8] for name in trained} == {"blocks.1", "norm.wei", "norm.bia"}


def test_the_views_are_timed_only_for_a_recipe_that_has_them():
    def speed(recipe):
        settings = load_recipe(recipe, {"model.encoder_args": {"embed_dim": 32, "depth": 2}, "model.image_size": 32})
        return measure_speed(settings, torch.device("cpu"), 2, starting_encoder(settings), {}, None, "float32")

    assert speed("demo").photograph_views == 0 < speed("demo-views").photograph_views
