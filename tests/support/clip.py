"""A small open_clip model in a folder."""

import json

import open_clip
from safetensors.torch import save_file

VIT = {"image_size": 32, "layers": 2, "width": 64, "patch_size": 8}
CNN = {"image_size": 48, "timm_model_name": "test_resnet", "timm_pool": "max", "timm_proj": "linear"}


def small_clip(folder, vision=VIT):
    config = {
        "embed_dim": 24,
        "vision_cfg": vision,
        "text_cfg": {"context_length": 16, "width": 32, "heads": 2, "layers": 1},
    }
    folder.mkdir(exist_ok=True)
    (folder / "open_clip_config.json").write_text(json.dumps({"model_cfg": config}))
    model = open_clip.CLIP(**config).eval()
    save_clip(model, folder)
    return model


def save_clip(model, folder):
    save_file(model.state_dict(), folder / "open_clip_model.safetensors")
