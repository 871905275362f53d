import csv
from dataclasses import replace

import numpy as np
import pytest
import torch
from sklearn.metrics import log_loss
from sklearn.utils.class_weight import compute_sample_weight

import retlab
from retlab.encoders.weights import under, write_with_notes
from retlab.errors import RetlabError
from retlab.evaluation.classifier import Classifier
from retlab.evaluation.finetuning import FinetuneTrainer, parameter_groups
from retlab.evaluation.losses import target_weights, weighted_losses
from retlab.evaluation.probe import merit
from retlab.training.state import Epoch
from support.finetuning import finetuning, worker
from support.models import tiny_vit


def test_the_balanced_loss_matches_scikit_learn():
    truth, logits = np.array([0, 0, 0, 0, 1, 3.0]), torch.randn(6, 4, generator=torch.manual_seed(0))
    weights = torch.tensor(target_weights("multiclass", truth[:, None]))
    unlearnt = torch.tensor([0, 0, -np.inf, 0])
    found = weighted_losses("multiclass", logits, torch.tensor(truth[:, None]), weights, unlearnt)
    chances = logits[:, [0, 1, 3]].double().softmax(1)
    assert found.mean() == pytest.approx(
        log_loss(truth, chances, sample_weight=compute_sample_weight("balanced", truth))
    )
    labels = np.array([[0, 1], [1, 1], [np.nan, 1]])
    assert target_weights("multilabel", labels).tolist() == [[1, 0], [1, 0], [0, 0]]


@pytest.mark.parametrize(("task", "rank"), [("finding", 0), ("grade", 0), ("size", 0), ("tags", 0), ("finding", 4)])
def test_every_kind_of_task_learns_and_the_result_is_its_best_epoch(clinic, tmp_path, task, rank):
    start = tiny_vit()
    job = finetuning(clinic, tmp_path, start, task, {"epochs": 6, "lr": 1e-4 if rank else 1e-5, "lora_rank": rank})
    job.run(worker())
    tuned, val = job.result(), job.cohort.splits.folds[0].val
    assert tuned.epochs[-1].train_loss < 0.8 * tuned.epochs[0].train_loss
    changed = [name for name, before in tiny_vit().model.state_dict().items() if not tuned.weights[name].equal(before)]
    assert len(changed) == (4 * 3 if rank else len(tuned.weights))
    assert start.fingerprint == tiny_vit().fingerprint

    start.model.load_state_dict(tuned.weights)
    logits = tuned.head.logits(start.embed_stored(job.corpora["clinic"], val, torch.float32))
    best = max(epoch.merit for epoch in tuned.epochs)
    assert merit(job.cohort.task.kind, job.cohort.targets[val], logits) == pytest.approx(best, abs=1e-4)


def as_the_releases_wrote_it(job):
    """Their checkpoints numbered the optimiser's parameters, and had one note."""
    state = FinetuneTrainer(job, worker()).state
    trained = {name for name, parameter in state.network.named_parameters() if parameter.requires_grad}
    parts = {"best": state.best_weights, "last": state.weights()}
    tensors = {f"{part}/{name}": weights[name] for part, weights in parts.items() for name in trained}
    for index, moments in state.optimizer.state_dict()["state"].items():
        tensors |= {f"optimizer/{index}/{key}": tensor for key, tensor in moments.items()}
    assert under("optimizer/0/", tensors)
    write_with_notes(job.checkpoint, tensors, [state.epochs, {}])


@pytest.mark.parametrize("rank", [0, 2])
def test_an_interrupted_finetuning_ends_with_the_same_weights_even_from_a_release(clinic, tmp_path, rank):
    def interrupt(epoch):
        if epoch.number == 2:
            raise KeyboardInterrupt

    whole = finetuning(clinic, tmp_path / "whole", tiny_vit(), "grade", {"epochs": 3, "lr": 1e-3, "lora_rank": rank})
    broken, released = (replace(whole, folder=whole.folder.parent / name) for name in ("broken", "released"))
    whole.run(worker())
    with pytest.raises(KeyboardInterrupt):
        broken.run(worker(interrupt))
    released.checkpoint.write_bytes(broken.checkpoint.read_bytes())
    as_the_releases_wrote_it(released)
    for job in (broken, released):
        reported = []
        job.run(worker(reported.append))
        assert reported == whole.result().epochs[2:]
        torch.testing.assert_close(job.result().weights, whole.result().weights, atol=0, rtol=0)


def test_two_workers_train_as_one_process_does(clinic, tmp_path):
    options = {"epochs": 2, "lr": 1e-5}
    settings = {"report.draws": 100, "features.precision": "float32", "finetune": options | {"workers": 2}}
    retlab.evaluate(tiny_vit(), clinic, tmp_path / "out", task="grade", protocol="finetune", overrides=settings)
    alone = finetuning(clinic, tmp_path, tiny_vit(), "grade", options)
    alone.run(worker())
    rows = csv.DictReader((tmp_path / "out/epochs.csv").read_text().splitlines())
    expected = [epoch.train_loss for epoch in alone.result().epochs]
    assert [float(row["train_loss"]) for row in rows] == pytest.approx(expected, 1e-3)


def test_it_stops_when_patience_runs_out(clinic, tmp_path, monkeypatch):
    scores = [0.6, 0.8, 0.7, 0.8, 0.9]
    monkeypatch.setattr(FinetuneTrainer, "train_epoch", lambda _, number: Epoch(number, 1, scores[number - 1], 0))
    job = finetuning(clinic, tmp_path, tiny_vit(), "finding", {"patience": 2})
    job.run(worker())
    assert len(job.result().epochs) == 4


def test_rates_fall_by_layer_and_divergence_is_named(clinic, tmp_path):
    job = finetuning(clinic, tmp_path, tiny_vit(), "finding", {"lr": 1e30, "layer_decay": 0.5})
    with pytest.raises(RetlabError, match="diverged in epoch 1"):
        job.run(worker())
    network = Classifier(tiny_vit(), job.probe, projected=False).requires_grad_()
    groups = parameter_groups(network, job.settings.finetune)
    rates = {id(parameter): group["lr"] / 1e30 for group in groups for parameter in group["params"]}
    vit = network.encoder
    assert [rates[id(tensor)] for tensor in (vit.norm.bias, vit.blocks[1].norm1.bias, vit.pos_embed)] == [1, 0.5, 0.125]
