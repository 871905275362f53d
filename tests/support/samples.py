"""The requests behind tests/samples. Run as a script, it writes a new set of samples into the given folder."""

import shutil
import sys
from pathlib import Path

import retlab
from retlab.data.synthetic import write_synthetic_photographs
from retlab.io.storage import Location

MODEL = {
    "model.encoder_args": {"embed_dim": 8, "depth": 1, "num_heads": 1},
    "model.image_size": 32,
    "model.decoder_width": 8,
    "model.critic_width": 8,
    "loss.aux_weight": 0.1,
    "train": {"steps": 4, "batch_size": 8, "checkpoint_every": 2, "precision": "float32"},
}
FEATURES = {"features.precision": "float32"}


def pretrain(folder):
    return retlab.pretrain("demo", folder / "dataset", folder / "run", overrides=MODEL)


def embed(folder):
    return retlab.embed(folder / "run", folder / "dataset", folder / "features.parquet", overrides=FEATURES)


def evaluate(folder):
    settings = FEATURES | {"report.draws": 200}
    return retlab.evaluate(folder / "run", folder / "dataset", folder / "evaluation", overrides=settings)


def analyze(folder):
    settings = FEATURES | {"analysis.draws": 200, "analysis.pictures": 0}
    return retlab.analyze(folder / "run", folder / "dataset", folder / "analysis", overrides=settings)


def tune(folder, trials=3):
    return retlab.tune("filter", folder / "masked", folder / "search", trials=trials, recipe="demo")


def write_samples(folder):
    from PIL import Image

    from retlab.cluster.connection import Cluster
    from retlab.data.synthetic import synthetic_eye

    scratch = folder / "scratch"
    write_synthetic_photographs(Location.of(scratch / "synthetic"), 48, size=48, held_out=True)
    for part in ("photos", "masks"):
        (scratch / part).mkdir()
    for seed in range(8):
        eye = synthetic_eye(seed, 48, lesions=8)
        eye.image.save(scratch / f"photos/synthetic_{seed}.png")
        Image.fromarray(eye.lesion_mask).save(scratch / f"masks/synthetic_{seed}.png")
    with Cluster() as cluster:
        cluster.connect()
        retlab.prepare(scratch / "synthetic", folder / "dataset")
        retlab.prepare(scratch / "photos", folder / "masked", masks=scratch / "masks")
        for job in (pretrain, embed, evaluate, analyze, tune):
            job(folder)
    shutil.rmtree(scratch)
    shutil.rmtree(folder / "search/tensorboard")
    for picture in [*folder.rglob("*.html"), *folder.rglob("*.png")]:  # large, and retlab never reads them
        picture.unlink()


if __name__ == "__main__":
    write_samples(Path(sys.argv[1]).absolute())
