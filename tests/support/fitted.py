"""Models whose heads a test chooses, or fits in a moment, without running `fit` or `evaluate`."""

import math

import numpy as np

from retlab.data.tasks import Task
from retlab.evaluation.probe import Head
from retlab.models.familiarity import Familiarity
from retlab.models.manifest import ClassifierManifest, EncoderEntry
from retlab.models.model import Model

TASKS = {
    "binary": Task("lesions", "binary", ("lesions",), (0, 1), ("healthy", "spotted")),
    "ordinal": Task("grade", "ordinal", ("grade",), (0, 1, 2), ("none", "mild", "severe")),
    "multiclass": Task("disease", "multiclass", ("disease",), ("a", "b", "c"), ("amd", "normal", "myopia")),
    "multilabel": Task("tags", "multilabel", ("drusen", "scar"), (), ("drusen", "scar")),
    "regression": Task("age", "regression", ("age",)),
}


def model_on(encoder, features, kind="binary", head=None, **entries):
    """Its training photographs have these features. Without a head, it gets a random one."""
    task = TASKS[kind]
    outputs = 1 if kind in ("binary", "regression") else len(task.classes)
    weight = np.random.default_rng(0).normal(size=(features.shape[1], outputs)) / math.sqrt(features.shape[1])
    head = head or Head(features.mean(0, float), features.std(0, float) + 1e-3, weight, np.zeros(outputs), 1)
    manifest = ClassifierManifest(
        protocol="fit",
        dataset="clinic",
        synthetic=True,
        train_labels=len(features),
        prepare={},
        encoder=EncoderEntry.of(encoder, "float32", keep_weights=True),
        task=task,
        **entries,
    )
    return Model(manifest, encoder, head, Familiarity.fit(features, features))
