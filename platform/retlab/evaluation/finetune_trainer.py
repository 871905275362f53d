"""The network, optimiser and checkpoint of one fine-tuning, and its epoch."""

from __future__ import annotations

import copy
import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from retlab import distributed
from retlab.config.evaluation import FinetuneSettings
from retlab.data.augment import Augmentation
from retlab.data.read_ahead import read_ahead
from retlab.data.read_plan import Indices
from retlab.encoders.encoder import Encoder
from retlab.encoders.fast_cpu import fastest_attention
from retlab.encoders.layers import layers_from_output
from retlab.encoders.precision import autocast, choose_dtype
from retlab.encoders.weights import Tensors, read_with_notes, under, write_with_notes
from retlab.errors import RetlabError, UserError
from retlab.evaluation.classifier import Classifier
from retlab.evaluation.finetune_loss import answer_weights, losses
from retlab.evaluation.probe import Features, merit

if TYPE_CHECKING:
    from retlab.evaluation.finetuning import Finetuning

CHECKPOINT = "checkpoint.safetensors"
WARMUP, CLIP_NORM = 0.1, 1


class Epoch(NamedTuple):
    number: int  # from 1
    train_loss: float
    validation: float  # AUROC, or minus the squared error
    tie_break: float

    @property
    def merit(self) -> tuple[float, float]:
        return self.validation, self.tie_break


class Trainer:
    def __init__(self, job: Finetuning, start: Encoder, device: torch.device) -> None:
        self.job, self.device, self.options = job, device, job.settings.finetune
        self.split = job.question.splits.folds[job.fold]
        self.encoder = replace(start, model=copy.deepcopy(start.model).requires_grad_())
        torch.manual_seed(job.settings.seed)
        self.adapted = _with_adapters(self.encoder, self.options.lora_rank) if self.options.lora_rank else None
        self.network = Classifier(self.encoder, job.probe, job.settings.features.projected)
        self.network.projection = copy.deepcopy(self.network.projection).requires_grad_(False)
        self.network.to(device)
        self.dtype = choose_dtype(job.settings.features.precision, device)
        self.scaler = torch.amp.GradScaler(device.type, enabled=self.dtype == torch.float16)
        self.optimizer = torch.optim.AdamW(parameter_groups(self.network, self.options), fused=True)
        alone = distributed.world_size() == 1
        self.wrapped = self.network if alone else DistributedDataParallel(self.network, find_unused_parameters=True)
        kind, targets = job.question.task.kind, job.question.targets
        self.weights = np.zeros(targets.shape)
        self.weights[self.split.train] = answer_weights(kind, targets[self.split.train], self.options.balance)

    def epoch(self, number: int, before_step: Callable[[], object] = lambda: None) -> Epoch:
        """Each training photograph once. The order and the views follow from the seed, not from the worker count."""
        job, kind, workers = self.job, self.job.question.task.kind, distributed.world_size()
        order = np.random.default_rng([job.settings.seed, job.fold, number]).permutation(self.split.train)
        batches = np.array_split(order, max(1, len(order) // self.options.batch_size))
        mine = [np.array_split(batch, workers)[distributed.rank()] for batch in batches]
        total = torch.zeros((), device=self.device)
        for step, (batch, rows, pixels) in enumerate(zip(batches, mine, self._views(mine, number), strict=True)):
            before_step()
            done = (number - 1 + (step + 0.5) / len(batches)) / self.options.epochs
            for group in self.optimizer.param_groups:
                group["lr"] = group["peak"] * min(done / WARMUP, (1 + math.cos(math.pi * done)) / 2)
            with autocast(self.device, self.dtype), fastest_attention(self.network, self.device, self.dtype):
                logits = self.wrapped(self.encoder.normalise(torch.tensor(pixels, device=self.device)))
            targets, weights = (
                torch.tensor(v[rows]).float().to(self.device) for v in (job.question.targets, self.weights)
            )
            loss = losses(kind, logits, self.network.unlearnt, targets, weights).sum() * workers
            self.optimizer.zero_grad()
            self.scaler.scale(loss / len(batch)).backward()
            self.scaler.unscale_(self.optimizer)
            nn.utils.clip_grad_norm_(self.network.parameters(), CLIP_NORM)
            self.scaler.step(self.optimizer)
            self.scaler.update()
            total += loss.detach()
        train_loss = distributed.mean_over_workers(total).item() / len(order)
        features = self.embed(job.question.dataset, self.split.val)
        if not math.isfinite(train_loss) or not np.isfinite(features).all():
            raise RetlabError(f"Fine-tuning {job.title} diverged in epoch {number}. Try a lower finetune.lr.")
        truth = job.question.targets[self.split.val]
        return Epoch(number, train_loss, *merit(kind, truth, self.network.head().logits(features)))

    def embed(self, dataset: str, rows: Indices) -> Features:
        features = self.encoder.embed_on_all_workers(self.job.corpora[dataset], rows, self.dtype)
        return self.encoder.project(features) if self.job.settings.features.projected else features

    def trainable(self) -> Tensors:
        named = self.network.named_parameters()
        return {name: tensor.detach().to("cpu", copy=True) for name, tensor in named if tensor.requires_grad}

    def merge_adapters(self) -> None:
        if self.adapted:
            self.adapted.merge_and_unload()

    def save(self, epochs: list[Epoch], best: Tensors) -> None:
        tensors = {f"best/{name}": tensor for name, tensor in best.items()}
        tensors |= {f"last/{name}": tensor for name, tensor in self.trainable().items()}
        for index, state in self.optimizer.state_dict()["state"].items():
            tensors |= {f"optimizer/{index}/{key}": tensor for key, tensor in state.items()}
        write_with_notes(self.job.folder / CHECKPOINT, tensors, [epochs, self.scaler.state_dict()])

    def restore(self) -> tuple[list[Epoch], Tensors]:
        if not (self.job.folder / CHECKPOINT).is_file():
            return [], {}
        tensors, (epochs, scaler) = read_with_notes(self.job.folder / CHECKPOINT)
        self.network.load_state_dict(under("last/", tensors), strict=False)
        state: dict[int, dict[str, Tensor]] = defaultdict(dict)
        for name, tensor in under("optimizer/", tensors).items():
            index, key = name.split("/")
            state[int(index)][key] = tensor
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": state})
        if scaler:
            self.scaler.load_state_dict(scaler)
        return [Epoch(*epoch) for epoch in epochs], under("best/", tensors)

    def _views(self, batches: list[Indices], epoch: int) -> Iterator[np.ndarray]:
        """Decoded and augmented on threads, ahead of the step."""
        settings, corpus = self.job.settings, self.job.corpora[self.job.question.dataset]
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
