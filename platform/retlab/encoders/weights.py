"""Fetching weight files, reading them without running any code, and loading them strictly."""

from __future__ import annotations

import argparse
import fnmatch
import json
import pickle
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from huggingface_hub import hf_hub_download
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save
from torch import Tensor, nn

from retlab.errors import RetlabError, UserError, first_line, some_of
from retlab.storage import Location

Tensors = dict[str, Tensor]
USUAL_FILES = ("model.safetensors", "pytorch_model.bin")


def download(name: str, repository: str, file: str) -> Location:
    """A file from the Hugging Face hub. One that is in the cache causes no request."""
    try:
        try:
            return Location(hf_hub_download(repository, file, local_files_only=True))
        except FileNotFoundError:
            return Location(hf_hub_download(repository, file))
    except Exception as error:  # the hub client raises its own, httpx's and the system's
        raise UserError(
            f"Can't download the weights of '{name}' ({type(error).__name__}). They may be gated, or you offline.\n"
            f"Get {file} from https://huggingface.co/{repository} and give the encoder as {name}@PATH."
        ) from error


def read_tensors(source: Location, nested_in: str | None = None) -> Tensors:
    """The tensors of a file, or of the usual file in a folder. `nested_in` is the key that may nest them."""
    if source.is_dir():
        source = next((source / name for name in USUAL_FILES if (source / name).is_file()), source / USUAL_FILES[0])
    if not source.is_file():
        raise UserError(f"There is no weights file {source}.")
    with source.local_copy() as path:
        try:
            with path.open("rb") as file:
                is_safetensors = file.read(9)[8:] == b"{"
            with torch.serialization.safe_globals([argparse.Namespace]):
                stored: Any = load_file(path) if is_safetensors else torch.load(path, "cpu", weights_only=True)
        except pickle.UnpicklingError as error:
            raise UserError(
                f"{source} isn't a file of plain tensors. Unpickling it could run code, so it is refused. "
                "If you trust it, save its state dict as safetensors."
            ) from error
        except (SafetensorError, RuntimeError, EOFError, OSError, KeyError, IndexError, ValueError) as error:
            raise UserError(f"{source} is damaged or isn't a weights file: {first_line(error)}") from error
    for key in (nested_in, "state_dict"):
        if isinstance(stored, Mapping) and isinstance(stored.get(key), Mapping):
            stored = stored[key]
    if not isinstance(stored, Mapping) or not all(isinstance(value, Tensor) for value in stored.values()):
        found = some_of(stored) if isinstance(stored, Mapping) else type(stored).__name__
        where = f" under {nested_in!r}" if nested_in else ""
        raise UserError(f"{source} doesn't hold tensors{where}. It holds: {found}.")
    return dict(stored)


def write_with_notes(file: Location, tensors: Tensors, notes: Any) -> None:
    """One safetensors file, with anything that JSON can hold beside the tensors."""
    on_cpu = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    file.write_bytes(save(on_cpu, {"notes": json.dumps(notes)}))


def read_with_notes(file: Location) -> tuple[Tensors, Any]:
    try:
        with file.local_copy() as path, safe_open(path, "pt") as stored:
            tensors = {name: stored.get_tensor(name).clone() for name in stored.offset_keys()}
            return tensors, json.loads(stored.metadata()["notes"])
    except SafetensorError as error:
        raise RetlabError(f"{file} is damaged ({first_line(error)}). Delete it, and repeat the command.") from error


def under(prefix: str, tensors: Tensors) -> Tensors:
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}


def without(tensors: Tensors, patterns: Iterable[str]) -> Tensors:
    dropped = {name for pattern in patterns for name in fnmatch.filter(tensors, pattern)}
    return {name: tensor for name, tensor in tensors.items() if name not in dropped}


def required(tensors: Tensors, key: str, name: str) -> Tensor:
    if key not in tensors:
        raise UserError(f"The weights don't fit '{name}'.\n  missing: {key}\n  found: {some_of(tensors)}")
    return tensors[key]


def load_strictly(model: nn.Module, tensors: Tensors, name: str) -> None:
    expected = model.state_dict()
    faults = {
        "missing": [key for key in expected if key not in tensors],
        "unexpected": [key for key in tensors if key not in expected],
        "misshapen": [
            f"{key} is {list(tensors[key].shape)}, not {list(tensor.shape)}"
            for key, tensor in expected.items()
            if key in tensors and tensors[key].shape != tensor.shape
        ],
    }
    if lines := [f"  {fault}: {some_of(keys)}" for fault, keys in faults.items() if keys]:
        raise UserError("\n".join([f"The weights don't fit '{name}'.", *lines]))
    model.load_state_dict(tensors)
