"""The requests behind tests/samples/ab6ba27, which that commit made by running this script in a copy of format-1-views.

With the argument `interface`, it prints what tests/samples/interface holds for the retlab that runs it.
"""

import inspect
import json
import re
import sys
from pathlib import Path

import retlab

FLOAT32 = {"features.precision": "float32"}
STUDY = {"report": {"draws": 100, "errors": 0}}
RUN = {
    "model": {
        "encoder_args": {"embed_dim": 8, "depth": 2, "num_heads": 1},
        "image_size": 32,
        "decoder_width": 8,
        "critic_width": 8,
    },
    "views": {"lesion_steps": 10, "lesion_width": 4, "features": 16},
    "train": {"steps": 4, "batch_size": 8, "checkpoint_every": 2, "precision": "float32"},
}
NETWORK = {"network": {"steps": 3, "width": 4, "image_size": 96, "precision": "float32"}}
JOBS = {  # by their folders
    "own-dataset": lambda: retlab.prepare("photos", "own-dataset", labels="labels.csv", label="grade", keep="age"),
    "views-run": lambda: retlab.pretrain("demo-views", "dataset", "views-run", overrides=RUN),
    "lesions": lambda: retlab.lesions("dataset", "lesions", overrides=NETWORK),
    "unmixed-fit": lambda: retlab.fit(
        "dataset",
        out="unmixed-fit",
        encoder="joined-fit/model/encoder",
        overrides=STUDY | {"choose": {"folds": 2, "c_grid": [10]}},
    ),
    "validation": lambda: retlab.validate("textured-fit/model", "dataset", "validation", overrides=STUDY),
    "joined-evaluation": lambda: retlab.evaluate(
        ["textured-run", "joined-fit/model/encoder"],
        "dataset",
        "joined-evaluation",
        protocol="knn",
        overrides=FLOAT32 | {"report.draws": 100},
    ),
}


def write_samples():
    from retlab.data.synthetic import synthetic_eye

    Path("photos").mkdir()
    for seed in range(8):
        synthetic_eye(seed, 48, lesions=seed).image.save(f"photos/{seed // 2}_{('left', 'right')[seed % 2]}.jpg")
    lines = [f"{seed // 2}_{('left', 'right')[seed % 2]},P{seed // 2},{seed % 3},{50 + seed // 2}" for seed in range(8)]
    Path("labels.csv").write_text("\n".join(["image,patient,grade,age", *lines, ""]))
    for job in JOBS.values():
        job()
    for name in ("views-run", "lesions"):
        retlab.embed(name, "own-dataset", f"answers/{name}.parquet", overrides=FLOAT32)


def names():
    """The flags and arguments of each command, and the built-in encoders."""
    from typer.main import get_command

    from retlab.cli import app

    commands = get_command(app).commands
    return {
        "flags": {name: [flag.opts[0] for flag in command.params] for name, command in commands.items()},
        "arguments": {
            name: [f"{each.name}:{each.kind.name}" for each in inspect.signature(function).parameters.values()]
            for name in retlab.__all__
            if inspect.isfunction(function := getattr(retlab, name))
        },
        "encoders": list(retlab.list_encoders()),
    }


def documented_settings(page):
    sections = re.findall(r"^## ([a-z]+).*?$(.*?)(?=^## |\Z)", page.read_text(), re.MULTILINE | re.DOTALL)
    return {command: re.findall(r"^(?:\| )?`([a-z_.]+)` \|", table, re.MULTILINE) for command, table in sections}


def interface():
    """Also the settings of each command, and those that each recipe and search space stands for."""
    from retlab.config.loading import load_recipe, recipe_names
    from retlab.search.space import SHIPPED, load_space

    return names() | {
        "settings": documented_settings(Path(retlab.__file__).parents[2] / "docs/settings.md"),
        "recipes": {name: load_recipe(name).decisive() for name in recipe_names()},
        "spaces": {path.stem: load_space(path.stem).decisive() for path in sorted(SHIPPED.glob("*.yaml"))},
    }


if __name__ == "__main__":
    print(json.dumps(interface())) if sys.argv[1:] == ["interface"] else write_samples()
