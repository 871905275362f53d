"""The network, optimiser and checkpoint of one fine-tuning, and its epoch."""

from __future__ import annotations

import copy
import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from retlab import distributed
from retlab.config.evaluation import EvaluateSettings, FinetuneSettings
from retlab.data.augment import Augmentation
from retlab.data.corpus import Corpus
from retlab.data.read_ahead import read_ahead
from retlab.data.read_plan import Indices
from retlab.data.tasks import Kind
from retlab.encoders.encoder import Encoder
from retlab.encoders.fast_cpu import fastest_attention
from retlab.encoders.layers import layers_from_output
from retlab.encoders.precision import autocast, choose_dtype
from retlab.encoders.weights import Tensors, read_with_notes, under, write_with_notes
from retlab.errors import RetlabError, UserError
from retlab.evaluation.classifier import Classifier
from retlab.evaluation.finetune_loss import answer_weights, losses
from retlab.evaluation.photographs import Features, Labelled, Photographs
from retlab.evaluation.probe import Head, merit
from retlab.io.storage import Location
from retlab.stats.bootstrap import Floats

CHECKPOINT = "checkpoint.safetensors"
WARMUP, CLIP_NORM = 0.1, 1


class Epoch(NamedTuple):
    """How one epoch went."""

    number: int  # from 1
    train_loss: float
    validation: float  # AUROC, or minus the squared error
    tie_break: float

    @property
    def merit(self) -> tuple[float, float]:
        return self.validation, self.tie_break


def best_epoch(epochs: list[Epoch]) -> int:
    return max(epochs, key=lambda epoch: epoch.merit).number if epochs else 0


@dataclass(frozen=True)
class Worker:
    """What a training worker has for one fit."""

    title: str
    folder: Location  # for its checkpoint
    fold: int
    encoder: Encoder
    head: Head  # the baseline's
    device: torch.device
    report: Callable[[Epoch], None]
    before_step: Callable[[], object]


class FinetuneTrainer:
    """A copy of an encoder under a head, in training. Called with photographs, it gives their logits."""

    def __init__(
        self, worker: Worker, kind: Kind, train: Labelled, validation: Labelled, settings: EvaluateSettings
    ) -> None:
        self.worker, self.kind, self.train, self.validation, self.settings = worker, kind, train, validation, settings
        self.device = device = worker.device
        self.options = settings.finetune
        self.epochs: list[Epoch] = []
        self.encoder = replace(worker.encoder, model=copy.deepcopy(worker.encoder.model).requires_grad_())
        torch.manual_seed(settings.seed)
        self.adapted = _with_adapters(self.encoder, self.options.lora_rank) if self.options.lora_rank else None
        self.network = Classifier(self.encoder, worker.head, settings.features.projected)
        self.network.projection = copy.deepcopy(self.network.projection).requires_grad_(False)
        self.network.to(device)
        self.dtype = choose_dtype(settings.features.precision, device)
        self.scaler = torch.amp.GradScaler(device.type, enabled=self.dtype == torch.float16)
        self.optimizer = torch.optim.AdamW(parameter_groups(self.network, self.options), fused=True)
        alone = distributed.world_size() == 1
        self.wrapped = self.network if alone else DistributedDataParallel(self.network, find_unused_parameters=True)
        self.weights = answer_weights(kind, train.targets, self.options.balance)

    def __call__(self, photographs: Photographs) -> Floats:
        assert photographs.corpus
        return self.network.head().logits(self.embed(photographs.corpus))

    def epoch(self, number: int) -> Epoch:
        """Each training photograph once. The order and the views follow from the seed, not from the worker count."""
        workers = distributed.world_size()
        order = np.random.default_rng([self.settings.seed, self.worker.fold, number]).permutation(len(self.weights))
        batches = np.array_split(order, max(1, len(order) // self.options.batch_size))
        mine = [np.array_split(batch, workers)[distributed.rank()] for batch in batches]
        total = torch.zeros((), device=self.device)
        for step, (batch, rows, pixels) in enumerate(zip(batches, mine, self._views(mine, number), strict=True)):
            self.worker.before_step()
            done = (number - 1 + (step + 0.5) / len(batches)) / self.options.epochs
            for group in self.optimizer.param_groups:
                group["lr"] = group["peak"] * min(done / WARMUP, (1 + math.cos(math.pi * done)) / 2)
            with autocast(self.device, self.dtype), fastest_attention(self.network, self.device, self.dtype):
                logits = self.wrapped(self.encoder.normalise(torch.tensor(pixels, device=self.device)))
            targets, weights = (
                torch.tensor(v[rows]).float().to(self.device) for v in (self.train.targets, self.weights)
            )
            loss = losses(self.kind, logits, self.network.unlearnt, targets, weights).sum() * workers
            self.optimizer.zero_grad()
            self.scaler.scale(loss / len(batch)).backward()
            self.scaler.unscale_(self.optimizer)
            nn.utils.clip_grad_norm_(self.network.parameters(), CLIP_NORM)
            self.scaler.step(self.optimizer)
            self.scaler.update()
            total += loss.detach()
        train_loss = distributed.mean_over_workers(total).item() / len(order)
        held_out = self(self.validation)
        if not math.isfinite(train_loss) or not np.isfinite(held_out[:, np.isfinite(self.worker.head.bias)]).all():
            raise RetlabError(f"Fine-tuning {self.worker.title} diverged in epoch {number}. Try a lower finetune.lr.")
        return Epoch(number, train_loss, *merit(self.kind, self.validation.targets, held_out))

    def embed(self, corpus: Corpus) -> Features:
        features = self.encoder.embed_on_all_workers(corpus, np.arange(len(corpus)), self.dtype)
        return self.encoder.project(features) if self.settings.features.projected else features

    def trainable(self) -> Tensors:
        named = self.network.named_parameters()
        return {name: tensor.detach().to("cpu", copy=True) for name, tensor in named if tensor.requires_grad}

    def merge_adapters(self) -> None:
        if self.adapted:
            self.adapted.merge_and_unload()

    def save(self, best: Tensors) -> None:
        tensors = {f"best/{name}": tensor for name, tensor in best.items()}
        tensors |= {f"last/{name}": tensor for name, tensor in self.trainable().items()}
        for index, state in self.optimizer.state_dict()["state"].items():
            tensors |= {f"optimizer/{index}/{key}": tensor for key, tensor in state.items()}
        write_with_notes(self.worker.folder / CHECKPOINT, tensors, [self.epochs, self.scaler.state_dict()])

    def restore(self) -> Tensors:
        """Take up the checkpoint, if there is one. Returns its best weights."""
        if not (self.worker.folder / CHECKPOINT).is_file():
            return {}
        tensors, (epochs, scaler) = read_with_notes(self.worker.folder / CHECKPOINT)
        self.network.load_state_dict(under("last/", tensors), strict=False)
        state: dict[int, dict[str, Tensor]] = defaultdict(dict)
        for name, tensor in under("optimizer/", tensors).items():
            index, key = name.split("/")
            state[int(index)][key] = tensor
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": state})
        if scaler:
            self.scaler.load_state_dict(scaler)
        self.epochs += [Epoch(*epoch) for epoch in epochs]
        return under("best/", tensors)

    def _views(self, batches: list[Indices], epoch: int) -> Iterator[np.ndarray]:
        """Decoded and augmented on threads, ahead of the step."""
        settings, corpus = self.settings, self.train.corpus
        assert corpus
        augmentation = Augmentation(settings.augment, settings.seed, epoch)
        return read_ahead(
            lambda rows: self.encoder.stored_pixels(corpus, rows, augmentation), batches, self.device.type
        )


def parameter_groups(network: Classifier, options: FinetuneSettings) -> list[dict[str, Any]]:
    """Each with its `peak` rate. Biases, norms, tokens and positions don't decay."""
    depth, groups = layers_from_output(network.encoder), defaultdict(list)
    for name, parameter in network.encoder.named_parameters():
        if parameter.requires_grad:
            decays = name.endswith("weight") and parameter.ndim > 1
            groups[options.encoder_lr * options.layer_decay ** depth[name], decays].append(parameter)
    groups[options.head_lr, False] += [network.weight, network.bias]
    return [
        {"params": members, "peak": peak, "weight_decay": options.weight_decay * decays}
        for (peak, decays), members in groups.items()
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
