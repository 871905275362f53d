"""From any way of naming an encoder to the encoder."""

from __future__ import annotations

import difflib
from typing import Any

from retlab import workspace
from retlab.encoders.catalogue import CATALOGUE
from retlab.encoders.encoder import Encoder
from retlab.encoders.published import load_published
from retlab.encoders.timm_models import CONFIG, from_folder, from_timm
from retlab.errors import UserError
from retlab.records import read_record
from retlab.storage import PathLike


def load_encoder(
    name: PathLike, *, image_size: int | None = None, pretrained: bool = True, model_args: dict[str, Any] | None = None
) -> Encoder:
    """Load a built-in name, `NAME@PATH`, `timm:NAME`, a run folder or a folder in timm's layout. Doesn't start Ray."""
    text, model_args = str(name), model_args or {}
    built_in, _, path = text.partition("@")
    if isinstance(name, str) and built_in in CATALOGUE:
        return load_published(built_in, workspace.source(path) if path else None, pretrained, image_size, model_args)
    if text.startswith("timm:"):
        return from_timm(text, text.removeprefix("timm:"), pretrained, image_size, model_args)

    folder = workspace.source(name)
    if folder.is_file():
        raise UserError(f"{folder} is a file. Say whose layout it has, as NAME@{folder}: {', '.join(CATALOGUE)}.")
    record = read_record(folder)
    if record is not None and record.kind == "run" and not record.complete:
        raise UserError(f"The run {folder} hasn't finished. Repeat its command to resume it.")
    for candidate in (folder / "encoder", folder):
        if (candidate / CONFIG).is_file():
            label = folder.parent.name if folder.name == "encoder" else folder.name
            return from_folder(label, candidate, image_size, model_args)
    close = difflib.get_close_matches(built_in, CATALOGUE, n=1)
    raise UserError(
        f"There is no encoder '{text}'. "
        + (
            f"Did you mean '{close[0]}'?"
            if close
            else f"Give a run folder, timm:NAME or one of: {', '.join(CATALOGUE)}."
        )
    )
