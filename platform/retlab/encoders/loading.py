"""From any way of naming an encoder to the encoder."""

from __future__ import annotations

import inspect
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from retlab.config.features import EncoderOptions, Pooling, Readout
from retlab.config.loading import resolve
from retlab.data.provenance import provenance_of_encoder
from retlab.encoders.adapting import adapted
from retlab.encoders.behaviour import outline
from retlab.encoders.catalogue import CATALOGUE
from retlab.encoders.clip_models import from_open_clip
from retlab.encoders.encoder import Encoder
from retlab.encoders.names import is_name, is_own_code, no_such_encoder, split_options
from retlab.encoders.origin import Origin
from retlab.encoders.preprocessing import Preprocessing
from retlab.encoders.published import load_published
from retlab.encoders.timm_models import CONFIG, from_folder, from_timm
from retlab.errors import UserError, first_line
from retlab.io import workspace
from retlab.io.records import fingerprint, read_record
from retlab.io.storage import Location, PathLike
from retlab.plugins import load_plugin

RUN_DEPTH = 2  # a run is this far above its `encoder/lesions`


def load_encoder(
    name: PathLike,
    *,
    image_size: int | None = None,
    pooling: Pooling | None = None,
    readout: Readout | None = None,
    pretrained: bool = True,
    model_args: dict[str, Any] | None = None,
) -> Encoder:
    """Load a built-in name, `NAME@PATH`, `timm:NAME`, `open_clip:NAME`, a folder or `module:Class`. Doesn't start Ray.

    The first three options may also follow the name, as in `dinov2-small,readout=blocks`.
    """
    bare, own = split_options(name)
    asked = {"image_size": image_size, "pooling": pooling, "readout": readout}
    for key, value in own.items():
        if asked[key] not in (None, value):
            raise UserError(f"'{name}' has its own {key}, and is also asked for {asked[key]}. Give it once.")
    options = resolve(EncoderOptions, asked | own)
    encoder = _load(bare, options.image_size, pretrained, model_args or {})
    encoder = adapted(encoder, options.image_size, options.pooling, options.readout)
    encoder.name += "".join(f",{key}={value}" for key, value in own.items())
    if isinstance(bare, str) and (is_name(bare) or is_own_code(bare)) and pretrained and not model_args:
        kind, _, path = bare.partition("@")
        absolute = f"{kind}@{workspace.source(path)}" if path and not kind.startswith("timm:") else bare
        arguments = {"name": absolute, "image_size": options.image_size, "pooling": options.pooling}
        encoder.origin = replace(encoder.origin, loaded_as=arguments)
    encoder.origin = replace(encoder.origin, outline=outline(encoder.model))
    return encoder


def as_given(encoder: Encoder) -> Encoder:
    """A user's object, with a fresh fingerprint. Unless its modules are as they were loaded, that traces its code."""
    is_traced = encoder.origin.is_traced or encoder.origin.outline != outline(encoder.model)
    return replace(encoder, origin=replace(encoder.origin, is_traced=is_traced))


def encoders_in_files(names: Iterable[object]) -> list[Encoder]:
    """The encoders that these settings give by a path. A job's inputs need their weights, which may change."""
    return [load_encoder(name) for name in names if isinstance(name, str) and name and not _is_published(name)]


def _is_published(name: str) -> bool:
    return is_name(str(split_options(name)[0])) and "@" not in name and "local-dir:" not in name


def _from_own_code(name: str, model_args: dict[str, Any]) -> Encoder:
    """A class or function of the user's, which gives a torch module or an `Encoder`."""
    build = load_plugin(name)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)  # any weights that it leaves random are the same each time
        try:
            built = build(**model_args)
        except Exception as error:  # the user's code may raise anything
            raise UserError(f"{name}() failed with {type(error).__name__}: {first_line(error)}") from error
    if isinstance(built, torch.nn.Module):
        built = Encoder(name.rpartition(":")[2], built, getattr(built, "preprocessing", Preprocessing()))
    if not isinstance(built, Encoder):
        raise UserError(f"{name}() must give a torch module or a retlab.Encoder, not {type(built).__name__}.")
    file = getattr(inspect.getmodule(build), "__file__", None)
    code = fingerprint(Path(file).read_bytes()) if file else ""
    origin = replace(built.origin, loaded_as=None, code=code, is_traced=True)
    return Encoder(built.name, built.model, built.preprocessing, built.projection, built.text, origin)


def _load(name: PathLike, image_size: int | None, pretrained: bool, model_args: dict[str, Any]) -> Encoder:
    text = str(name)
    built_in, _, path = text.partition("@")
    if isinstance(name, str) and built_in in CATALOGUE:
        return load_published(built_in, workspace.source(path) if path else None, pretrained, image_size, model_args)
    if text.startswith("timm:"):
        return from_timm(text, text.removeprefix("timm:"), pretrained, image_size, model_args)
    if text.startswith("open_clip:"):
        weights = workspace.source(path) if path else None
        return from_open_clip(built_in, built_in.removeprefix("open_clip:"), weights, image_size)
    if isinstance(name, str) and is_own_code(name):
        return _from_own_code(name, model_args)

    folder = workspace.source(name)
    if folder.is_file():
        raise UserError(f"{folder} is a file. Say whose layout it has, as NAME@{folder}: {', '.join(CATALOGUE)}.")
    record = read_record(folder)
    if record is not None and record.kind == "run" and not record.complete:
        raise UserError(f"The run {folder} hasn't finished. Repeat its command to resume it.")
    for candidate in (folder / "encoder", folder):
        if (candidate / CONFIG).is_file():
            name = candidate.parent.name if candidate.name == "encoder" else candidate.name
            encoder = from_folder(name, candidate, image_size, model_args)
            encoder.origin = _origin_of(candidate)
            return encoder
    raise no_such_encoder(text)


def _origin_of(folder: Location) -> Origin:
    """All that lies in a run, apart from its start, was made by that run."""
    for run in () if folder.name == "start" else folder.ancestors(RUN_DEPTH):
        if (record := read_record(run)) and record.kind == "run":
            return Origin(provenance_of_encoder(folder, run), run, record.details.get("mlflow_run_id"))
    return Origin(provenance_of_encoder(folder, None))
