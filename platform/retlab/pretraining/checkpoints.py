"""A run's folder of checkpoints: what each one holds, how many are kept, and which one a run resumes from."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

from retlab import distributed
from retlab.encoders.weights import Tensors, under
from retlab.errors import RetlabError, first_line, some_of
from retlab.io.storage import Location
from retlab.pretraining.events import Progress
from retlab.pretraining.objectives.catalogue import BUILT_IN
from retlab.pretraining.trainer import Trainer
from retlab.training.checkpoints import (
    DamagedCheckpoint,
    load_optimizer_tensors,
    optimizer_tensors,
    read_checkpoint,
    write_checkpoint,
)

FILE_NAME = re.compile(r"step-(\d+)\.safetensors")
BUILT_IN_PREFIX = re.compile(rf"^(\w+/)?objective_(?:{'|'.join(BUILT_IN)})\.")


def list_checkpoints(folder: Location) -> dict[int, Location]:
    """By step, oldest first."""
    return {int(found[1]): folder / name for name in folder.names() if (found := FILE_NAME.fullmatch(name))}


def save_checkpoint(folder: Location, trainer: Trainer, progress: Progress, keep: int) -> None:
    tensors = {f"model/{name}": tensor for name, tensor in trainer.model.state_dict().items()}
    tensors |= optimizer_tensors(trainer.model, trainer.optimizer)
    tensors = {_stored(name): tensor for name, tensor in tensors.items()}
    # A user's objective may share a part, such as the frozen start, and the format holds no shared tensors.
    tensors |= {name: tensor.clone() for name, tensor in tensors.items() if name.startswith("model/objective_")}
    notes = {"progress": asdict(progress), "scaler": trainer.scaler.state_dict()}
    folder.remove_partial_files()
    write_checkpoint(folder / f"step-{progress.steps:09d}.safetensors", tensors, notes)

    # A later one was passed over as damaged, and mustn't push out a good one.
    usable = [file for step, file in list_checkpoints(folder).items() if step <= progress.steps]
    for file in usable[:-keep]:
        file.remove()


def restore_checkpoint(folder: Location, trainer: Trainer, warn: Callable[[str], None]) -> Progress:
    """Load the newest checkpoint that is whole, if there is one. All workers load the same."""
    checkpoints = distributed.gather_objects(list_checkpoints(folder))[0]
    progress, faults = Progress(), []
    for file in reversed(checkpoints.values()):
        try:
            progress = _load(trainer, *_read_on_all_workers(file))
            break
        except DamagedCheckpoint as error:
            faults.append(first_line(error))
    else:
        earlier_were_pruned = min(checkpoints, default=0) > trainer.schedule.settings.train.checkpoint_every
        if earlier_were_pruned:
            raise RetlabError("\n".join([*faults, f"No other is left. To train from the start, delete {folder}."]))
    if faults:
        place = f"step {progress.steps}" if progress.steps else "the start"
        warn(f"{' '.join(faults)} Going back to {place}.")
    return progress


def _read_on_all_workers(file: Location) -> tuple[Tensors, dict[str, Any]]:
    """If any worker finds it damaged, they all do."""
    fault = None
    try:
        checkpoint = read_checkpoint(file)
    except DamagedCheckpoint as error:
        fault = str(error)
    if faults := list(filter(None, distributed.gather_objects(fault))):
        raise DamagedCheckpoint(faults[0])
    return checkpoint


def _load(trainer: Trainer, tensors: Tensors, notes: dict[str, Any]) -> Progress:
    model, weights = trainer.model, under("model/", tensors)
    stored_names = {name: _stored(name) for name in model.state_dict()}
    if different := sorted(weights.keys() ^ set(stored_names.values())):
        raise RetlabError(f"The checkpoint and the model don't have the same parts: {some_of(different, 3)}.")
    model.load_state_dict({name: weights[stored] for name, stored in stored_names.items()})

    moments = {
        f"optimizer/{name}/{key}": tensor
        for name in model.trained
        for key, tensor in under(f"optimizer/{stored_names[name]}/", tensors).items()
    }
    load_optimizer_tensors(model, trainer.optimizer, moments)
    if notes["scaler"]:
        trainer.scaler.load_state_dict(notes["scaler"])
    return Progress(**notes["progress"])


def _stored(name: str) -> str:
    """The built-in objectives' parts have bare names, such as `decoder.`, so a part that they share is stored once."""
    return BUILT_IN_PREFIX.sub(r"\1", name)
