"""The requests behind tests/samples/format-1-views. Run as a script, it writes such a set into the given folder.

The set was made by commit ab6ba27, whose recipe `small` left the ViT alone. `answers/` holds what that commit computed.
"""

import os
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

from PIL import Image

import retlab
from retlab.data.synthetic import synthetic_eye, write_synthetic_photographs
from retlab.io.storage import Location

RUN = {
    "model": {
        "encoder": "timm:vit_tiny_patch16_224",
        "pretrained": False,
        "encoder_args": {"embed_dim": 8, "depth": 2, "num_heads": 1},
        "image_size": 64,
    },
    "views": {"train_vit": False, "lesion_steps": 20, "lesion_width": 4, "features": 16},
    "train": {"precision": "float32"},
}
FIT = {"choose": {"folds": 2, "sizes": [64], "c_grid": [10]}, "report": {"draws": 100, "errors": 0}}
JOINED = {
    "seed": 1,  # with which all three views are chosen
    "views": {"encoder": "textured-run/start", "network": {"steps": 20, "width": 4, "precision": "float32"}},
}
SEGMENT = {
    "segment": {"steps": 80, "tile": 32, "channels": 4, "lr": 0.02, "random_weights": False},
    "features.precision": "float32",
    "report.draws": 100,
}
ENCODERS = {"textured-run": "textured-run", "joined-fit": "joined-fit/model/encoder"}
MODELS = {"joined-fit": "joined-fit/model", "textured-fit": "textured-fit/model"}
SEGMENTER = "segmentation/models/masked.masks.start.segment.fold0"


def embed(encoder, out):
    return retlab.embed(encoder, "dataset", out, overrides={"features.precision": "float32"})


def prepare(scratch):
    write_synthetic_photographs(Location.of(scratch / "synthetic"), 48, size=64, held_out=True)
    retlab.prepare(scratch / "synthetic", "dataset")
    for seed in range(12):
        eye, split = synthetic_eye(seed, 64, lesions=8), "test" if seed < 4 else "train"
        for part, image in (("photos", eye.image), ("masks", Image.fromarray(eye.lesion_mask))):
            (scratch / part / split).mkdir(parents=True, exist_ok=True)
            image.save(scratch / part / split / f"synthetic_{seed}.png")
    retlab.prepare(scratch / "photos", "masked", masks=scratch / "masks")


def write_textured_samples():
    """With fewer directions than the tiny ViT is wide. Its last is only rounding error, which differs between CPUs."""
    from retlab.encoders.textured import POOLINGS

    POOLINGS.update({view: replace(pooling, directions=4) for view, pooling in POOLINGS.items()})
    retlab.pretrain("small", "dataset", "textured-run", overrides=RUN)
    retlab.fit("dataset", out="textured-fit", encoder="textured-run", overrides=FIT | {"choose.sizes": []})


def write_samples():
    """Into the working folder, so that what they record of each other is a relative path."""
    with tempfile.TemporaryDirectory() as scratch:
        prepare(Path(scratch))
    write_textured_samples()
    retlab.fit("dataset", out="joined-fit", overrides=FIT | JOINED)
    retlab.evaluate("textured-run/start", "masked", "segmentation", protocol="segment", overrides=SEGMENT)
    for file in list(Path().rglob("*")):
        if file.suffix in (".html", ".png", ".svg", ".pdf"):  # large, and retlab never reads them
            file.unlink()
    for name, encoder in ENCODERS.items():
        embed(encoder, f"answers/{name}.parquet")
    for name, model in MODELS.items():
        retlab.predict(model, "dataset", f"answers/{name}.csv")
    retlab.predict(SEGMENTER, "masked", "answers/segmenter.csv")


if __name__ == "__main__":
    os.makedirs(sys.argv[1], exist_ok=True)
    os.chdir(sys.argv[1])
    write_samples()
