"""One optimiser step, in one process or under DDP."""

from __future__ import annotations

import contextlib
import functools
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from retlab.config.settings import OptimizerSettings
from retlab.distributed import mean_in_rank_order, mean_over_workers, world_size
from retlab.encoders.fast_cpu import fastest_attention
from retlab.encoders.layers import layers_from_output
from retlab.encoders.precision import autocast, choose_dtype
from retlab.pretraining.model import PretrainingModel
from retlab.pretraining.objectives.base import Batch
from retlab.pretraining.optimizer import AdamWithMuon
from retlab.pretraining.schedules import Phase, Schedule

STOP_VOTES = "stop_votes"  # rides with the metrics, so that all workers learn of a stop at the same step


class Metrics(Mapping[str, float]):
    """A step's metrics. The host waits for the device only when they are read."""

    def __init__(self, names: list[str], values: Tensor, known: dict[str, float]) -> None:
        self._names, self._values, self._known = names, values.to("cpu", non_blocking=True), known
        self._copied = torch.cuda.current_stream(values.device).record_event() if values.is_cuda else None

    @functools.cached_property
    def _read(self) -> dict[str, float]:
        if self._copied:
            self._copied.synchronize()
        return dict(zip(self._names, self._values.tolist(), strict=True)) | self._known

    def __getitem__(self, name: str) -> float:
        return self._read[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._read)

    def __len__(self) -> int:
        return len(self._read)


class Trainer:
    """Minimises the model's `loss/total`. It knows no term by name."""

    def __init__(self, model: PretrainingModel, schedule: Schedule, device: torch.device) -> None:
        settings = schedule.settings
        self.model = model.to(device).train()
        if settings.train.compile:
            model.compile_networks()
        self.schedule = schedule
        self.device = device
        self.dtype = choose_dtype(settings.train.precision, device)
        self.scaler = torch.amp.GradScaler(device.type, enabled=self.dtype == torch.float16)
        self.optimizer = AdamWithMuon(parameter_groups(model, settings.optimizer))
        self._wrapped: dict[Phase, nn.Module] = {}

    def step(self, step: int, passes: Sequence[Batch], stop_asked: bool = False) -> Metrics:
        """Take step number `step`, from 0, on this worker's part of each pass. Returns the global batch's metrics.

        If any of them isn't finite, all workers skip the update.
        """
        metrics = self.compute_gradients(step, passes)
        self.scaler.unscale_(self.optimizer)
        clip_norm = self.schedule.settings.optimizer.clip_norm
        metrics["optimizer/gradient_norm"] = nn.utils.clip_grad_norm_(self.model.parameters(), clip_norm)
        metrics[STOP_VOTES] = torch.full((), float(stop_asked), device=self.device)
        values = mean_over_workers(torch.stack(list(metrics.values())))
        finite = values.isfinite().all().float()

        encoder_lr, head_lr = self.schedule.encoder_lr(step), self.schedule.head_lr(step)
        for group in self.optimizer.param_groups:
            group["lr"] = head_lr if group["encoder_scale"] is None else encoder_lr * group["encoder_scale"]
            group["weight_decay"] = self.schedule.weight_decay(step) if group["decays"] else 0.0
        self.optimizer.found_inf = 1 - finite
        self.optimizer.step()
        self.scaler.update()
        for name in self.model.phase.terms:
            first = self.schedule.first_steps[name]
            self.model.objectives[name].after_step(step - first, self.schedule.steps - first, finite)
        return Metrics(list(metrics), values, {"optimizer/encoder_lr": encoder_lr, "optimizer/head_lr": head_lr})

    def compute_gradients(self, step: int, passes: Sequence[Batch]) -> dict[str, Tensor]:
        self.optimizer.zero_grad()
        model = self._model_for(self.schedule.phase(step))
        for name, first in self.schedule.first_steps.items():
            if step == first:
                self.model.objectives[name].before_first_step()
        metrics: dict[str, Tensor] = {}
        for number, batch in enumerate(passes, 1):
            defer_exchange = isinstance(model, DistributedDataParallel) and number < len(passes)
            with model.no_sync() if defer_exchange else contextlib.nullcontext():  # type: ignore[operator]
                with autocast(self.device, self.dtype), fastest_attention(self.model, self.device, self.dtype):
                    terms = model(batch)
                self.scaler.scale(terms["loss/total"] / len(passes)).backward()
            metrics = {name: metrics.get(name, 0) + value.detach() / len(passes) for name, value in terms.items()}
        return metrics

    def _model_for(self, phase: Phase) -> nn.Module:
        """DDP fixes its parameters when it is built. A new wrapper per phase spares a search for idle ones."""
        if phase not in self._wrapped:
            self._wrapped.clear()
            self.model.set_phase(phase)
            self._wrapped[phase] = self.model
            if world_size() > 1:
                self._wrapped[phase] = wrapper = DistributedDataParallel(self.model, forward_sync_buffers=False)
                if self.device.type == "cpu" and world_size() > 2:
                    wrapper.register_comm_hook(None, mean_in_rank_order)
        return self._wrapped[phase]


def parameter_groups(model: PretrainingModel, settings: OptimizerSettings) -> list[dict[str, Any]]:
    """Named parameters by rate, decay and rule. Biases, norms, tokens, positions and critics don't decay."""
    depth = layers_from_output(model.encoder)
    critics = [part for part in model.modules() if not getattr(part, "weight_decay", True)]
    exempt = {parameter for critic in critics for parameter in critic.parameters()}
    groups = defaultdict(list)
    for name, term in model.trained.items():
        parameter = model.get_parameter(name)
        scale = None if term else settings.layer_decay ** depth[name.removeprefix("encoder.")]
        decays = name.endswith(".weight") and parameter.ndim > 1 and parameter not in exempt
        muon = settings.muon_factor > 0 and name.startswith("encoder.blocks.") and parameter.ndim == 2
        if scale and muon:
            scale *= settings.muon_factor
        groups[scale, decays, muon].append((name, parameter))
    return [
        {"params": named, "encoder_scale": scale, "decays": decays, "muon": muon}
        for (scale, decays, muon), named in groups.items()
    ]
