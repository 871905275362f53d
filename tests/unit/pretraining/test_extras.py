"""The settings that go beyond the paper: regression targets, oversampling and blended exports."""

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn.metrics import mean_squared_error
from sklearn.preprocessing import scale

from retlab.config.loading import load_recipe
from retlab.data import augment_on_device
from retlab.data.augment import Transform, apply_transforms
from retlab.encoders.forward import block_summaries, to_patches
from retlab.errors import UserError
from retlab.io.storage import Location
from retlab.pretraining.exports import blended, candidate_folder, candidates_of
from retlab.pretraining.objectives.catalogue import load_teachers
from retlab.pretraining.reference import plain_loss
from retlab.pretraining.regression import Regression
from retlab.pretraining.start import starting_encoder
from support.models import AUX_WIDTH, REGRESSIONS, build_trainer, random_batch, tiny_vit


def test_regression_starts_as_the_error_between_z_scores():
    student, target = 50 + torch.randn(6, 5, 4), 3 * torch.randn(6, 5, 4)
    expected = mean_squared_error(scale(student.flatten(0, 1).double()), scale(target.flatten(0, 1).double()))
    assert Regression(4, 4)(student, target).item() == pytest.approx(expected, rel=1e-4)
    assert Regression(4, 4)(student, 2 * student + 1).item() < 1e-6


@pytest.mark.parametrize("architecture", ["vit_tiny_patch16_224", "vit_small_patch14_reg4_dinov2"])
def test_all_regressions_have_the_plain_gradients_and_leave_the_start_alone(architecture):
    trainer, batch = build_trainer(REGRESSIONS | {"model.encoder": f"timm:{architecture}"}), random_batch()
    model = trainer.model
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    fast, plain = model(batch)["loss/total"], plain_loss(model, batch)
    torch.testing.assert_close(fast, plain, atol=1e-4, rtol=1e-4)
    for ours, theirs in zip(torch.autograd.grad(fast, trained), torch.autograd.grad(plain, trained), strict=True):
        assert (ours - theirs).norm() <= 0.01 * theirs.norm() + 1e-3
    before = {name: tensor.clone() for name, tensor in model.objectives["patch"].start.state_dict().items()}
    assert {"loss/aux", "loss/patch", "loss/blocks"} < trainer.step(5, [batch]).keys()
    torch.testing.assert_close(model.objectives["patch"].start.state_dict(), before, atol=0, rtol=0)


def test_block_summaries_of_all_patches_are_timms_intermediate_class_tokens():
    vit, images = tiny_vit().model, torch.randn(2, 48, 48, 3)
    found = block_summaries(vit, to_patches(images, 8), torch.arange(36).expand(2, -1), 2)
    second, third = vit.get_intermediate_layers(images.permute(0, 3, 1, 2), 2, return_prefix_tokens=True, norm=True)
    torch.testing.assert_close(found, torch.cat([third[1][:, 0], second[1][:, 0]], 1), atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("standardised", [False, True])
def test_only_standardised_pairs_let_a_critic_see_past_a_large_common_part(standardised):
    model, batch = build_trainer({"loss.standardise_pairs": standardised}).model, random_batch()
    shifted = batch | {"auxiliary": batch["auxiliary"] + 100 * torch.randn(AUX_WIDTH)}
    before, after = (model(one)["mi/aux"].item() for one in (batch, shifted))
    assert (after == pytest.approx(before, abs=1e-5)) == standardised


def test_the_blocks_term_refuses_a_pass_of_one_photograph():
    with pytest.raises(UserError, match=r"raise train\.batch_size"):
        load_recipe("mae", {"loss.blocks_weight": 1, "train.batch_size": 1})


def test_an_oversampled_crop_keeps_detail_that_a_reduced_photograph_loses():
    stripes = np.zeros((1, 64, 64, 3), np.uint8)
    stripes[:, :, ::2] = 200
    crop = Transform(width=0.5, height=0.5)
    sharp, reduced = apply_transforms(stripes, [crop], 2), np.asarray(Image.fromarray(stripes[0]).reduce(2))[None]
    assert sharp.shape == reduced.shape
    assert sharp[0, 4:, 4:].std() > 45 > 1 > apply_transforms(reduced, [crop])[0, 4:, 4:].std()
    on_device = augment_on_device.apply_transforms(torch.tensor(stripes), torch.tensor(crop.as_numbers(64)[None]), 2)
    np.testing.assert_allclose(on_device.int(), sharp, atol=2)


def test_the_auxiliary_encoder_may_see_a_larger_photograph():
    def size(**loss):
        settings = load_recipe("demo", {"loss": {"aux_weight": 1} | loss})
        found = load_teachers(settings, start := starting_encoder(settings))["auxiliary"]
        return "start" if found is start else found.preprocessing.size

    assert [size(), size(aux_image_size=64), size(aux_image_size=96)] == ["start", "start", 96]


def test_a_blend_lies_between_the_start_and_the_trained_weights(tmp_path):
    encoder, run = tiny_vit(), Location.of(tmp_path)
    encoder.save(run / "start")
    first = encoder.model.cls_token.clone()
    encoder.model.cls_token.data += 4
    torch.testing.assert_close(blended(encoder, encoder.model, run / "start", 0.25).model.cls_token, first + 3)
    torch.testing.assert_close(encoder.model.cls_token, first + 4)

    for step, blend in ((9, None), (10, 0.5), (10, None)):
        encoder.save(candidate_folder(run, step, blend))
    (candidate_folder(run, 11, None) / "model.safetensors").write_bytes(b"cut off")
    assert list(candidates_of(run)) == ["step-10", "step-10-blend-0.5", "step-9"]
