"""Fetching weight files, reading them without running any code, and loading them strictly."""

from __future__ import annotations

import argparse
import fnmatch
import json
import pickle
from collections.abc import Iterable, Mapping
from pathlib import PosixPath
from typing import Any

import numpy as np
import torch
from huggingface_hub import hf_hub_download
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save
from torch import Tensor, nn

from retlab.errors import RetlabError, UserError, first_line, some_of
from retlab.io.storage import Location

Tensors = dict[str, Tensor]
USUAL_FILES = ("model.safetensors", "pytorch_model.bin")
WEIGHTS_SUFFIXES = (".safetensors", ".pth", ".pt", ".bin", ".ckpt", ".tar")
WRAPPERS = (
    "teacher",
    "model",
    "state_dict",
    "model_state_dict",
    "module",
)  # keys that training code saves weights under
# What else training code puts in a checkpoint. Building these runs no code of the file's choosing.
NUMPY_SCALAR = np.float64().__reduce__()[0]
HARMLESS: list[Any] = [
    argparse.Namespace,
    PosixPath,
    np.dtype,
    NUMPY_SCALAR,
    (NUMPY_SCALAR, "numpy.core.multiarray.scalar"),
]
HARMLESS += [np.dtypes.Float64DType, np.dtypes.Float32DType, np.dtypes.Int64DType]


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
    """The tensors of a file, or of the one in a folder. `nested_in` is the key that most likely nests them."""
    if source.is_dir():
        names = [name for name in source.names() if name.endswith(WEIGHTS_SUFFIXES) and not name.startswith(".")]
        names = [name for name in USUAL_FILES if name in names][:1] or names or [USUAL_FILES[0]]
        if len(names) > 1:
            raise UserError(f"{source} holds several weights files. Give one of them: {some_of(names)}.")
        source = source / names[0]
    if not source.is_file():
        raise UserError(f"There is no weights file {source}.")
    with source.local_copy() as path:
        try:
            with path.open("rb") as file:
                is_safetensors = file.read(9)[8:] == b"{"
            with torch.serialization.safe_globals(HARMLESS):
                stored: Any = load_file(path) if is_safetensors else torch.load(path, "cpu", weights_only=True)
        except pickle.UnpicklingError as error:
            raise UserError(
                f"{source} isn't a file of plain tensors. Unpickling it could run code, so it is refused. "
                "If you trust it, save its state dict as safetensors."
            ) from error
        except (SafetensorError, RuntimeError, EOFError, OSError, KeyError, IndexError, ValueError) as error:
            raise UserError(f"{source} is damaged or isn't a weights file: {first_line(error)}") from error
    while isinstance(stored, Mapping) and (inner := _inner_keys(stored, nested_in)):
        if len(inner) > 1:
            raise UserError(f"{source} holds several sets of tensors. Save one of them alone: {some_of(inner)}.")
        stored = stored[inner[0]]
    tensors = {k: v for k, v in stored.items() if isinstance(v, Tensor)} if isinstance(stored, Mapping) else {}
    if not tensors:
        found = some_of(stored) if isinstance(stored, Mapping) else type(stored).__name__
        raise UserError(f"{source} doesn't hold a network's tensors. It holds: {found}.")
    return tensors


def _inner_keys(stored: Mapping[Any, Any], nested_in: str | None) -> list[Any]:
    """A usual wrapper's key, or else each key that holds tensors by name."""
    inner = {key: value for key, value in stored.items() if isinstance(value, Mapping)}
    usual = [key for key in (nested_in, *WRAPPERS) if key in inner]
    with_tensors = [key for key, held in inner.items() if any(isinstance(item, Tensor) for item in held.values())]
    return usual[:1] or with_tensors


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
