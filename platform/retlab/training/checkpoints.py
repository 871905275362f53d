"""The checkpoint format of every kind of training.

A checkpoint is one safetensors file: tensors by name, notes as JSON, and a checksum of both. It holds no pickle, and
is written whole or not at all.
"""

from __future__ import annotations

import json
import zlib
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)
from torch.optim import Optimizer

from retlab.encoders.weights import Tensors, under
from retlab.errors import RetlabError, first_line
from retlab.io import migrations
from retlab.io.storage import Location

OPTIMIZER = "optimizer/"
PICKLE_STARTS = (b"PK\x03\x04", *(bytes([0x80, protocol]) for protocol in range(2, 6)))  # torch.save's, and plain


class DamagedCheckpoint(RetlabError):
    """A checkpoint that can't be used. The message's first line says why."""


def write_checkpoint(file: Location, tensors: Tensors, notes: Mapping[str, Any]) -> None:
    """Each of the `notes` is anything that JSON can hold."""
    tensors = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    metadata = {key: json.dumps(note) for key, note in notes.items()}
    file.write_bytes(save(tensors, metadata | {"checksum": _checksum(tensors, metadata)}))


def read_checkpoint(file: Location) -> tuple[Tensors, dict[str, Any]]:
    """The tensors and the notes."""
    with file.local_copy() as path:
        try:
            with safe_open(path, "pt") as stored:
                tensors = {name: stored.get_tensor(name).clone() for name in stored.offset_keys()}
                metadata = stored.metadata() or {}
        except SafetensorError as error:
            with path.open("rb") as stream:
                is_pickle = stream.read(4).startswith(PICKLE_STARTS)
            if is_pickle:
                raise _damaged(file, "looks like a pickle, which could run code, and is refused") from None
            raise _damaged(file, f"is damaged ({first_line(error)})") from error
    predates_checksums = migrations.predates_checksums(metadata)
    checksum = metadata.pop("checksum", None)
    if not predates_checksums and checksum != _checksum(tensors, metadata):
        raise _damaged(file, "is damaged (its content doesn't match its checksum)")
    return tensors, {key: json.loads(note) for key, note in metadata.items()}


def optimizer_tensors(model: nn.Module, optimizer: Optimizer) -> Tensors:
    """The optimiser's state, as `optimizer/PARAMETER/KEY`. `model` holds its parameters, and names them."""
    if not optimizer.state:  # torch would take an empty step to make some, and Adam would count it
        return {}
    state: Any = get_optimizer_state_dict(model, optimizer)["state"]
    return {f"{OPTIMIZER}{name}/{key}": tensor for name in state for key, tensor in state[name].items()}


def load_optimizer_tensors(model: nn.Module, optimizer: Optimizer, tensors: Tensors) -> None:
    """Take the optimiser's state from among a checkpoint's tensors. A parameter that has yet to train has none."""
    state: Any = defaultdict(dict)
    for stored_name, tensor in under(OPTIMIZER, tensors).items():
        name, _, key = stored_name.rpartition("/")
        if tensor.ndim:  # a moment takes its parameter's memory format, which a fused step relies on
            tensor = torch.empty_like(model.get_parameter(name)).copy_(tensor)
        state[name][key] = tensor
    whole_state = get_optimizer_state_dict(model, optimizer) | {"state": dict(state)}
    set_optimizer_state_dict(model, optimizer, whole_state, options=StateDictOptions(strict=False))


def _damaged(file: Location, fault: str) -> DamagedCheckpoint:
    return DamagedCheckpoint(f"The checkpoint {file} {fault}.\nDelete it, and repeat the command.")


def _checksum(tensors: Tensors, metadata: dict[str, str]) -> str:
    shapes = {name: [str(tensor.dtype), *tensor.shape] for name, tensor in tensors.items()}
    crc = zlib.crc32(json.dumps([metadata, shapes], sort_keys=True).encode())
    for name in sorted(tensors):
        crc = zlib.crc32(tensors[name].flatten().view(torch.uint8).numpy().data, crc)
    return f"{crc:08x}"
