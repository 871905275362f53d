"""Fine-tuning: all of an encoder's weights, or LoRA adapters, are trained under the probe's head."""

from __future__ import annotations

import copy
import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from retlab import distributed
from retlab.config.evaluation import FinetuneSettings
from retlab.data.augment import Augmentation
from retlab.data.corpus import Corpus
from retlab.data.read_ahead import read_ahead
from retlab.data.read_plan import Indices
from retlab.encoders.encoder import Encoder
from retlab.encoders.fast_cpu import fastest_attention
from retlab.encoders.layers import layers_from_output
from retlab.encoders.precision import autocast, choose_dtype
from retlab.encoders.weights import Tensors, under
from retlab.errors import RetlabError, UserError
from retlab.evaluation.classifier import Classifier
from retlab.evaluation.cohorts import union
from retlab.evaluation.losses import target_weights, weighted_losses
from retlab.evaluation.photographs import Features, at_rows
from retlab.evaluation.probe import Head, merit
from retlab.evaluation.worker_fit import Worker, WorkerFit, on_all_workers
from retlab.training.loop import train_steps, warmup_cosine_schedule
from retlab.training.state import Epoch, TrainingState, best_epoch

WARMUP = 0.1  # as a share of the steps


@dataclass(frozen=True)
class FinetuningResult:
    """The best epoch's encoder and head, and what they give."""

    weights: Tensors  # the encoder's, with any adapters merged in
    head: Head
    features: dict[str, Features]  # of each dataset's manifest; zero in the rows that this fold doesn't use
    epochs: list[Epoch]


@dataclass(frozen=True)
class Finetuning(WorkerFit):
    """One encoder's fine-tuning on one fold. It stops when validation no longer improves."""

    encoder: Encoder  # which is left as it is
    probe: Head
    corpora: Mapping[str, Corpus]  # by dataset, a row for each of its manifest's

    @property
    def most_epochs(self) -> int:
        return self.settings.finetune.epochs

    def run(self, worker: Worker) -> None:
        trainer = FinetuneTrainer(self, worker)
        state = trainer.state
        while len(state.epochs) < min(self.most_epochs, best_epoch(state.epochs) + self.settings.finetune.patience):
            state.epochs.append(trainer.train_epoch(len(state.epochs) + 1))
            if best_epoch(state.epochs) == len(state.epochs):
                state.best_weights = state.weights()
            self.save_epoch(state, worker)

        trainer.network.load_state_dict(state.best_weights, strict=False)
        if trainer.adapted:
            trainer.adapted.merge_and_unload()
        tensors = {f"encoder/{name}": tensor for name, tensor in trainer.encoder.model.state_dict().items()}
        tensors |= {f"head/{name}": torch.tensor(value) for name, value in vars(trainer.network.head()).items()}
        for name, corpus in self.corpora.items():
            tensors[f"features/{name}"] = torch.tensor(trainer.embed(corpus.take(self._used_rows(name))))
        self.write_result(tensors, state.epochs)

    def result(self) -> FinetuningResult:
        tensors, epochs = self.read_result()
        head: dict[str, Any] = {name: tensor.numpy() for name, tensor in under("head/", tensors).items()}
        features = {
            name: at_rows(tensor.numpy(), self._used_rows(name), len(self.corpora[name]))
            for name, tensor in under("features/", tensors).items()
        }
        return FinetuningResult(under("encoder/", tensors), Head(**head), features, [Epoch(*row) for row in epochs])

    def _used_rows(self, dataset: str) -> Indices:
        tested = self.cohort.tested_rows(dataset, self.fold)
        return union([self.split.train, self.split.val, tested]) if dataset == self.cohort.dataset else tested


class FinetuneTrainer:
    """One worker's copy of the encoder and the head, in training."""

    def __init__(self, fit: Finetuning, worker: Worker) -> None:
        self.fit, self.worker, self.options = fit, worker, fit.settings.finetune
        self.corpus, self.kind = fit.corpora[fit.cohort.dataset], fit.cohort.task.kind
        self.targets = fit.cohort.targets[fit.split.train]
        self.weights = target_weights(self.kind, self.targets, self.options.balance)

        self.encoder = replace(fit.encoder, model=copy.deepcopy(fit.encoder.model).requires_grad_())
        torch.manual_seed(fit.settings.seed)
        self.adapted = _with_adapters(self.encoder, self.options.lora_rank) if self.options.lora_rank else None
        self.network = Classifier(self.encoder, fit.probe, fit.settings.features.projected)
        self.network.projection = copy.deepcopy(self.network.projection).requires_grad_(False)
        self.network.to(worker.device)

        self.dtype = choose_dtype(fit.settings.features.precision, worker.device)  # int8 trains in float32
        optimizer = torch.optim.AdamW(parameter_groups(self.network, self.options), fused=True)
        scaler = torch.amp.GradScaler(worker.device.type, enabled=self.dtype == torch.float16)
        self.state = TrainingState(self.network, optimizer, scaler)
        self.state.restore(fit.checkpoint)
        self.forward = on_all_workers(self.network, find_unused_parameters=True)

        self.steps_per_epoch = max(1, len(self.targets) // self.options.batch_size)
        steps, steps_done = self.steps_per_epoch * self.options.epochs, self.steps_per_epoch * len(self.state.epochs)
        self.schedule = warmup_cosine_schedule(optimizer, steps, WARMUP, steps_done)

    def train_epoch(self, number: int) -> Epoch:
        """Each training photograph once. The order and the augmentation don't depend on the number of workers."""
        fit, state, device = self.fit, self.state, self.worker.device
        order = np.random.default_rng([fit.settings.seed, fit.fold, number]).permutation(len(self.targets))
        batches = np.array_split(order, self.steps_per_epoch)
        shares = [np.array_split(batch, distributed.world_size())[distributed.rank()] for batch in batches]
        corpus, augmentation = (
            self.corpus.take(fit.split.train),
            Augmentation(fit.settings.augment, fit.settings.seed, number),
        )
        pixels = read_ahead(lambda rows: self.encoder.stored_pixels(corpus, rows, augmentation), shares, device.type)

        steps = zip(shares, pixels, map(len, batches), strict=True)
        losses = train_steps(state.optimizer, self.schedule, steps, self._loss, self.network, state.scaler)
        total = torch.stack([loss * len(batch) for loss, batch in zip(losses, batches, strict=True)]).sum()
        train_loss = distributed.mean_over_workers(total).item() / len(order)

        logits = self.network.head().logits(self.embed(self.corpus.take(fit.split.val)))
        is_learnt = np.isfinite(fit.probe.bias)
        if not math.isfinite(train_loss) or not np.isfinite(logits[:, is_learnt]).all():
            raise RetlabError(f"Fine-tuning {fit.title} diverged in epoch {number}. Try a lower finetune.lr.")
        return Epoch(number, train_loss, *merit(self.kind, fit.cohort.targets[fit.split.val], logits))

    def embed(self, corpus: Corpus) -> Features:
        features = self.encoder.embed_on_all_workers(corpus, np.arange(len(corpus)), self.dtype)
        return self.encoder.project(features) if self.fit.settings.features.projected else features

    def _loss(self, step: tuple[Indices, np.ndarray, int]) -> Tensor:
        """Of this worker's share of a batch, scaled so that the workers' mean is the whole batch's."""
        self.worker.before_step()
        (rows, pixels, batch_size), device = step, self.worker.device
        with autocast(device, self.dtype), fastest_attention(self.network, device, self.dtype):
            logits = self.forward(self.encoder.normalise(torch.tensor(pixels, device=device)))
        targets = torch.tensor(self.targets[rows]).float().to(device)
        weights = torch.tensor(self.weights[rows]).float().to(device)
        losses = weighted_losses(self.kind, logits, targets, weights, self.network.unlearnt)
        return losses.sum() * distributed.world_size() / batch_size


def parameter_groups(network: Classifier, options: FinetuneSettings) -> list[dict[str, Any]]:
    """The rate falls with each block from the output. Biases, norms, tokens and positions don't decay."""
    depth, groups = layers_from_output(network.encoder), defaultdict(list)
    for name, parameter in network.encoder.named_parameters():
        if parameter.requires_grad:
            lr = options.encoder_lr * options.layer_decay ** depth[name]
            is_matrix = name.endswith("weight") and parameter.ndim > 1
            groups[lr, is_matrix].append(parameter)
    groups[options.head_lr, False] += [network.weight, network.bias]
    return [
        {"params": parameters, "lr": lr, "weight_decay": options.weight_decay if decays else 0}
        for (lr, decays), parameters in groups.items()
    ]


def _with_adapters(encoder: Encoder, rank: int) -> Any:
    """LoRA on the linear layers, or on the convolutions of a network that has none. It changes the model in place."""
    from peft import LoraConfig, get_peft_model

    modules = dict(encoder.model.named_modules())
    linear = [name for name, module in modules.items() if type(module) is nn.Linear]
    targets = linear or [name for name, module in modules.items() if type(module) is nn.Conv2d and module.groups == 1]
    if not targets:
        raise UserError(f"'{encoder.name}' has no linear layer or convolution for LoRA. Set finetune.lora_rank=0.")
    config = LoraConfig(r=rank, lora_alpha=2 * rank, target_modules=targets)
    return get_peft_model(encoder.model, config)
