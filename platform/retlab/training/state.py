"""What a supervised training needs to go on after an interruption, kept in one checkpoint."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from torch import nn
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer

from retlab.encoders.weights import Tensors, under
from retlab.io.migrations import upgrade_supervised_checkpoint
from retlab.io.storage import Location
from retlab.training.checkpoints import load_optimizer_tensors, optimizer_tensors, read_checkpoint, write_checkpoint


class Epoch(NamedTuple):
    """How the steps between two checkpoints went."""

    number: int  # from 1
    train_loss: float
    validation: float = 0  # AUROC, or minus the squared error, where each epoch is validated
    tie_break: float = 0

    @property
    def merit(self) -> tuple[float, float]:
        return self.validation, self.tie_break


def best_epoch(epochs: list[Epoch]) -> int:
    """The number of the first that did best on validation, or 0 if there is none."""
    return max(epochs, key=lambda epoch: epoch.merit).number if epochs else 0


@dataclass
class TrainingState:
    """A network in training, with its optimiser and its finished epochs."""

    network: nn.Module
    optimizer: Optimizer
    scaler: GradScaler | None = None
    epochs: list[Epoch] = field(default_factory=list)
    best_weights: Tensors = field(default_factory=dict)  # where the best epoch is kept, and not the last

    def weights(self) -> Tensors:
        """A copy of all that training can change. Frozen parameters are left out."""
        trained = [(name, tensor) for name, tensor in self.network.named_parameters() if tensor.requires_grad]
        changing = [*trained, *self.network.named_buffers()]
        return {name: tensor.detach().to("cpu", copy=True) for name, tensor in changing}

    def save(self, file: Location) -> None:
        tensors = optimizer_tensors(self.network, self.optimizer)
        tensors |= {f"model/{name}": tensor for name, tensor in self.weights().items()}
        tensors |= {f"best/{name}": tensor for name, tensor in self.best_weights.items()}
        scaler = self.scaler.state_dict() if self.scaler else {}
        write_checkpoint(file, tensors, {"epochs": self.epochs, "scaler": scaler})

    def restore(self, file: Location) -> None:
        """Takes up the checkpoint, if there is one."""
        if not file.is_file():
            return
        names = {parameter: name for name, parameter in self.network.named_parameters()}
        optimised = [names[parameter] for group in self.optimizer.param_groups for parameter in group["params"]]
        tensors, notes = upgrade_supervised_checkpoint(*read_checkpoint(file), optimised)

        load_optimizer_tensors(self.network, self.optimizer, tensors)
        self.network.load_state_dict(under("model/", tensors), strict=False)
        if self.scaler and notes["scaler"]:
            self.scaler.load_state_dict(notes["scaler"])
        self.epochs = [Epoch(*epoch) for epoch in notes["epochs"]]
        self.best_weights = under("best/", tensors)
