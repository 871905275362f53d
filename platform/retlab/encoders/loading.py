"""From any way of naming an encoder to the encoder."""

from __future__ import annotations

import difflib
from dataclasses import replace
from typing import Any, Literal

from retlab import workspace
from retlab.encoders.catalogue import CATALOGUE
from retlab.encoders.clip_models import from_open_clip
from retlab.encoders.encoder import Encoder
from retlab.encoders.origin import Origin
from retlab.encoders.published import load_published
from retlab.encoders.timm_models import CONFIG, TimmEncoder, from_folder, from_timm
from retlab.errors import UserError
from retlab.records import read_record
from retlab.storage import PathLike


def load_encoder(
    name: PathLike,
    *,
    image_size: int | None = None,
    pooling: Literal["cls", "mean"] | None = None,
    pretrained: bool = True,
    model_args: dict[str, Any] | None = None,
) -> Encoder:
    """Load a built-in name, `NAME@PATH`, `timm:NAME`, `open_clip:NAME`, a run or a timm folder. Doesn't start Ray."""
    encoder = _load(name, image_size, pretrained, model_args or {})
    if pooling and isinstance(encoder, TimmEncoder):
        encoder.pool_by(pooling)
    kind, _, path = str(name).partition("@")
    if isinstance(name, str) and is_name(name) and pretrained and not model_args:
        absolute = f"{kind}@{workspace.source(path)}" if path and not kind.startswith("timm:") else name
        arguments = {"name": absolute, "image_size": image_size, "pooling": pooling}
        encoder.origin = replace(encoder.origin, loaded_as=arguments)
    return encoder


def is_name(text: str) -> bool:
    """A built-in's, timm's or open_clip's name, and not a folder."""
    return text.partition("@")[0] in CATALOGUE or text.startswith(("timm:", "open_clip:"))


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

    folder = workspace.source(name)
    if folder.is_file():
        raise UserError(f"{folder} is a file. Say whose layout it has, as NAME@{folder}: {', '.join(CATALOGUE)}.")
    record = read_record(folder)
    if record is not None and record.kind == "run" and not record.complete:
        raise UserError(f"The run {folder} hasn't finished. Repeat its command to resume it.")
    for candidate in (folder / "encoder", folder):
        if (candidate / CONFIG).is_file():
            run = candidate.parent if candidate.name == "encoder" else candidate
            encoder = from_folder(run.name, candidate, image_size, model_args)
            if (record := read_record(run)) and record.kind == "run":
                seen = tuple(record.details.get("start_trained_on", ()))
                encoder.origin = Origin(seen, run / "photographs.parquet", record.details.get("mlflow_run_id"))
            return encoder
    close = difflib.get_close_matches(built_in, CATALOGUE, n=1)
    raise UserError(
        f"There is no encoder '{text}'. "
        + (
            f"Did you mean '{close[0]}'?"
            if close
            else f"Give a run folder, timm:NAME or one of: {', '.join(CATALOGUE)}."
        )
    )
