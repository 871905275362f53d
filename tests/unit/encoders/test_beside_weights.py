"""What the tensors don't show comes from the files beside them, and is checked against the library that wrote them."""

import json

import numpy as np
import pytest
import timm
import torch
import transformers

import retlab

SHAPE = {"hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 4, "image_size": 32, "patch_size": 16}
PICTURE = np.random.default_rng(0).integers(0, 256, (32, 32, 3), np.uint8)


@torch.no_grad()
def randomised(model):
    torch.manual_seed(0)
    for parameter in model.parameters():
        parameter += 0.1 * torch.randn_like(parameter)
    return model.eval()


def transformers_model(family, **changes):
    config = getattr(transformers, f"{family}Config")(**SHAPE | changes)
    return randomised(getattr(transformers, f"{family}ForImageClassification")(config))


@torch.no_grad()
def assert_gives(encoder, upstream):
    size = encoder.preprocessing.size
    images = torch.randn(1, 3, size, size)
    torch.testing.assert_close(encoder.model(images), upstream(images), atol=5e-4, rtol=0)


@pytest.mark.parametrize("normalise", [True, False])
def test_heads_activation_size_and_statistics_are_the_folders_own(tmp_path, normalise):
    model = transformers_model("ViT", intermediate_size=96, hidden_act="quick_gelu")
    processor = transformers.ViTImageProcessor(
        size={"height": 32, "width": 32}, image_mean=[0.4, 0.3, 0.2], image_std=[0.2, 0.3, 0.1], do_normalize=normalise
    )
    model.save_pretrained(tmp_path)
    processor.save_pretrained(tmp_path)
    expected = model.vit(**processor(PICTURE, return_tensors="pt")).last_hidden_state[:, 0].detach()
    for path in (tmp_path, tmp_path / "model.safetensors"):
        np.testing.assert_allclose(retlab.load_encoder(f"vit-imagenet@{path}").embed(PICTURE), expected, atol=5e-4)


@pytest.mark.parametrize(("name", "family"), [("dinov2-small", "Dinov2"), ("vit-imagenet", "ViT")])
def test_a_state_dict_has_other_names_than_a_saved_model(tmp_path, name, family):
    model = transformers_model(family)
    torch.save(model.state_dict(), tmp_path / "best.pth")
    model.config.save_pretrained(tmp_path)
    encoder = retlab.load_encoder(f"{name}@{tmp_path}/best.pth", image_size=32)
    assert_gives(encoder, lambda images: model.base_model(images).last_hidden_state[:, 0])


def test_a_norm_that_timm_cant_build_is_refused(tmp_path):
    transformers_model("Dinov2", layer_norm_eps=1e-5).save_pretrained(tmp_path)
    with pytest.raises(retlab.UserError, match="layer_norm_eps"):
        retlab.load_encoder(f"dinov2-small@{tmp_path}")


def narrow_vit(width, heads):
    shape = {"embed_dim": width, "num_heads": heads, "depth": 1, "mlp_ratio": 0.25, "num_classes": 0}
    return randomised(timm.create_model("vit_base_patch16_224", **shape)), shape


def test_a_vit_h_has_its_published_heads_whatever_another_networks_file_says(tmp_path):
    model, _ = narrow_vit(1280, 16)
    torch.save({"model": model.state_dict()}, tmp_path / "huge.pth")
    (tmp_path / "config.json").write_text(json.dumps({"hidden_size": 768, "num_attention_heads": 12}))
    assert retlab.load_encoder(f"retfound@{tmp_path}/huge.pth").model.blocks[0].attn.num_heads == 16


def test_heads_that_nothing_states_are_asked_for(tmp_path):
    model, shape = narrow_vit(96, 3)
    torch.save(model.state_dict(), tmp_path / "best.pth")
    with pytest.raises(retlab.UserError, match=r"heads.*config\.json"):
        retlab.load_encoder(f"retfound@{tmp_path}/best.pth")
    for config in ({"num_attention_heads": 3}, {"architecture": "vit_base_patch16_224", "model_args": shape}):
        (tmp_path / "config.json").write_text(json.dumps(config))
        assert_gives(retlab.load_encoder(f"retfound@{tmp_path}/best.pth"), model)


@pytest.mark.parametrize(
    ("name", "arguments"), [("test_resnet", {}), ("test_convnext", {}), ("test_vit", {"global_pool": "avg"})]
)
def test_a_timm_network_takes_its_weights_from_a_file(tmp_path, name, arguments):
    model = randomised(timm.create_model(name, num_classes=5, **arguments))
    torch.save({"state_dict": torch.nn.DataParallel(model).state_dict()}, tmp_path / "best.pth")
    encoder = retlab.load_encoder(f"timm:{name}@{tmp_path}/best.pth")
    model.reset_classifier(0)
    assert_gives(encoder, model)
    assert encoder.preprocessing.mean == model.pretrained_cfg["mean"]


def test_a_timm_name_with_several_means_needs_its_tag(tmp_path):
    model, shape = narrow_vit(32, 2)
    torch.save(model.state_dict(), file := tmp_path / "best.pth")
    with pytest.raises(retlab.UserError, match=r"several means.*TAG@FILE"):
        retlab.load_encoder(f"timm:vit_base_patch16_224@{file}", model_args=shape)
    tagged = retlab.load_encoder(f"timm:vit_base_patch16_224.mae@{file}", model_args=shape)
    assert tagged.preprocessing.mean == timm.data.IMAGENET_DEFAULT_MEAN
    for name in ("vit_base_patch16_224.absent", "absent"):
        with pytest.raises(retlab.UserError, match="timm has no model"):
            retlab.load_encoder(f"timm:{name}@{file}")
