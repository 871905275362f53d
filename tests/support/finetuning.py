"""A fine-tuning as `evaluate` sets it up, to run without Ray."""

import numpy as np
import torch

from retlab.config.evaluation import EvaluateSettings
from retlab.config.loading import resolve
from retlab.data.corpus import Corpus
from retlab.data.dataset import Dataset
from retlab.evaluation.finetuning import Finetuning
from retlab.evaluation.fitting import probe_fit
from retlab.evaluation.plan import make_plan
from retlab.evaluation.splits import Budget
from retlab.evaluation.worker_fit import Worker
from retlab.io.storage import Location


def worker(report=print):
    return Worker(torch.device("cpu"), report)


def finetuning(data, folder, encoder, task, options):
    dataset = Dataset.open(Location.of(data))
    settings = resolve(EvaluateSettings, {"finetune": options, "features.precision": "float32"})
    corpus = Corpus.of([dataset])
    (cohort,) = make_plan([dataset], (), [task], settings).cohorts
    features = {dataset.name: encoder.embed_stored(corpus, np.arange(len(corpus)), torch.float32)}
    probe = probe_fit(cohort, features, Budget(), 0, 0, settings).head
    return Finetuning(task, Location.of(folder), settings, cohort, 0, encoder, probe, {dataset.name: corpus})
