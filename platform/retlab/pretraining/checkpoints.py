"""Checkpoints: one safetensors file each, written whole or not at all. They hold no pickle."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from dataclasses import asdict

from safetensors import SafetensorError, safe_open
from safetensors.torch import save

from retlab.encoders.weights import under
from retlab.errors import RetlabError, first_line
from retlab.pretraining.events import Progress
from retlab.pretraining.trainer import Trainer
from retlab.storage import Location

FILE_NAME = re.compile(r"step-\d+\.safetensors")


def list_checkpoints(folder: Location) -> list[Location]:
    """Oldest first."""
    return [folder / entry.path for entry in folder.files() if FILE_NAME.fullmatch(entry.path)]


def save_checkpoint(folder: Location, trainer: Trainer, progress: Progress, keep: int) -> None:
    tensors = {f"model/{name}": tensor for name, tensor in trainer.model.state_dict().items()}
    state = trainer.optimizer.state_dict()["state"]
    for index, name in _optimised_names(trainer):
        tensors |= {f"optimizer/{name}/{key}": tensor for key, tensor in state.get(index, {}).items()}
    metadata = {"progress": json.dumps(asdict(progress)), "scaler": json.dumps(trainer.scaler.state_dict())}
    content = save({name: tensor.cpu().contiguous() for name, tensor in tensors.items()}, metadata)
    (folder / f"step-{progress.steps:09d}.safetensors").write_bytes(content)
    for old in list_checkpoints(folder)[:-keep]:
        old.remove()


def restore_checkpoint(folder: Location, trainer: Trainer) -> Progress:
    """Load the newest checkpoint, if there is one."""
    if not (checkpoints := list_checkpoints(folder)):
        return Progress()
    try:
        with checkpoints[-1].local_copy() as path, safe_open(path, "pt") as file:
            tensors = {name: file.get_tensor(name).clone() for name in file.offset_keys()}
            metadata = file.metadata()
    except SafetensorError as error:
        raise RetlabError(
            f"The checkpoint {checkpoints[-1]} is damaged ({first_line(error)}). Delete it to use the one before."
        ) from error

    trainer.model.load_state_dict(under("model/", tensors))
    state = {
        index: found for index, name in _optimised_names(trainer) if (found := under(f"optimizer/{name}/", tensors))
    }
    trainer.optimizer.load_state_dict(trainer.optimizer.state_dict() | {"state": state})
    if scaler := json.loads(metadata["scaler"]):
        trainer.scaler.load_state_dict(scaler)
    return Progress(**json.loads(metadata["progress"]))


def _optimised_names(trainer: Trainer) -> Iterator[tuple[int, str]]:
    return enumerate(name for group in trainer.optimizer.param_groups for name in group["param_names"])
