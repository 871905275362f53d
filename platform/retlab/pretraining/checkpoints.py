"""Checkpoints: one safetensors file each, written whole or not at all. They hold no pickle."""

from __future__ import annotations

import json
import re
import zlib
from collections.abc import Callable, Iterator
from dataclasses import asdict

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save

from retlab import distributed
from retlab.encoders.weights import Tensors, under
from retlab.errors import RetlabError, first_line, some_of
from retlab.io.storage import Location
from retlab.pretraining.events import Progress
from retlab.pretraining.objectives.catalogue import BUILT_IN
from retlab.pretraining.trainer import Trainer

FILE_NAME = re.compile(r"step-(\d+)\.safetensors")
# The built-in objectives' parts are stored under their bare names, such as `decoder.`, and users' under their term's.
BUILT_IN_PREFIX = re.compile(rf"^objective_({'|'.join(BUILT_IN)})\.")
PICKLE_STARTS = (b"PK\x03\x04", *(bytes([0x80, protocol]) for protocol in range(2, 6)))  # torch.save's, and plain


class _Unusable(Exception):
    """The message completes "The checkpoint ..."."""


def list_checkpoints(folder: Location) -> dict[int, Location]:
    """By step, oldest first."""
    return {int(found[1]): folder / name for name in folder.names() if (found := FILE_NAME.fullmatch(name))}


def save_checkpoint(folder: Location, trainer: Trainer, progress: Progress, keep: int) -> None:
    tensors = {f"model/{_stored(name)}": tensor for name, tensor in trainer.model.state_dict().items()}
    state = trainer.optimizer.state_dict()["state"]
    for index, name in _optimised_names(trainer):
        tensors |= {f"optimizer/{name}/{key}": tensor for key, tensor in state.get(index, {}).items()}
    tensors = {name: tensor.cpu().contiguous() for name, tensor in tensors.items()}
    # A user's objective may share a part, such as the frozen start, and the format holds no shared tensors.
    tensors |= {name: tensor.clone() for name, tensor in tensors.items() if name.startswith("model/objective_")}
    notes = {"progress": json.dumps(asdict(progress)), "scaler": json.dumps(trainer.scaler.state_dict())}
    folder.remove_partial_files()
    content = save(tensors, notes | {"checksum": _checksum(tensors, notes)})
    (folder / f"step-{progress.steps:09d}.safetensors").write_bytes(content)
    # A later one was passed over as damaged, and mustn't push out a good one.
    for old in [file for step, file in list_checkpoints(folder).items() if step <= progress.steps][:-keep]:
        old.remove()


def restore_checkpoint(folder: Location, trainer: Trainer, warn: Callable[[str], None]) -> Progress:
    """Load the newest checkpoint that is whole, if there is one. All workers load the same."""
    checkpoints = distributed.gather_objects(list_checkpoints(folder))[0]
    faults = []
    for file in reversed(checkpoints.values()):
        try:
            (tensors, notes), fault = _read(file), None
        except _Unusable as error:
            fault = f"The checkpoint {file} {error}."
        if fault := next(filter(None, distributed.gather_objects(fault)), None):
            faults.append(fault)
            continue
        progress = _load(trainer, tensors, notes)
        break
    else:
        progress = Progress()
        if min(checkpoints, default=0) > trainer.schedule.settings.train.checkpoint_every:
            raise RetlabError("\n".join([*faults, f"No other is left. To train from the start, delete {folder}."]))
    if faults:
        warn(f"{' '.join(faults)} Going back to {f'step {progress.steps}' if progress.steps else 'the start'}.")
    return progress


def _read(file: Location) -> tuple[Tensors, dict[str, str]]:
    with file.local_copy() as path:
        try:
            with safe_open(path, "pt") as stored:
                tensors = {name: stored.get_tensor(name).clone() for name in stored.offset_keys()}
                notes = stored.metadata() or {}
        except SafetensorError as error:
            with path.open("rb") as stream:
                if stream.read(4).startswith(PICKLE_STARTS):
                    raise _Unusable("looks like a pickle, which could run code, and is refused") from None
            raise _Unusable(f"is damaged ({first_line(error)})") from error
    checksum = notes.pop("checksum", None)  # the first checkpoints of format 1 have none
    if notes.keys() != {"progress", "scaler"} or checksum not in (None, _checksum(tensors, notes)):
        raise _Unusable("is damaged (its content doesn't match its checksum)")
    return tensors, notes


def _load(trainer: Trainer, tensors: Tensors, notes: dict[str, str]) -> Progress:
    stored, names = under("model/", tensors), {name: _stored(name) for name in trainer.model.state_dict()}
    if different := sorted(stored.keys() ^ set(names.values())):
        raise RetlabError(f"The checkpoint and the model don't have the same parts: {some_of(different, 3)}.")
    trainer.model.load_state_dict({name: stored[key] for name, key in names.items()})
    state = {
        index: found for index, name in _optimised_names(trainer) if (found := under(f"optimizer/{name}/", tensors))
    }
    trainer.optimizer.load_state_dict(trainer.optimizer.state_dict() | {"state": state})
    if scaler := json.loads(notes["scaler"]):
        trainer.scaler.load_state_dict(scaler)
    return Progress(**json.loads(notes["progress"]))


def _checksum(tensors: Tensors, notes: dict[str, str]) -> str:
    shapes = {name: [str(tensor.dtype), *tensor.shape] for name, tensor in tensors.items()}
    crc = zlib.crc32(json.dumps([notes, shapes], sort_keys=True).encode())
    for name in sorted(tensors):
        crc = zlib.crc32(tensors[name].flatten().view(torch.uint8).numpy().data, crc)
    return f"{crc:08x}"


def _optimised_names(trainer: Trainer) -> Iterator[tuple[int, str]]:
    return enumerate(_stored(name) for group in trainer.optimizer.param_groups for name in group["param_names"])


def _stored(name: str) -> str:
    return BUILT_IN_PREFIX.sub("", name)
