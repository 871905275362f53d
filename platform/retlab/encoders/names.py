"""The ways of naming an encoder. Nothing here imports torch, so a mistyped name is refused at once."""

from __future__ import annotations

import difflib
import re
from pathlib import Path
from typing import Any

from retlab.config.features import EncoderOptions
from retlab.config.loading import resolve
from retlab.encoders.catalogue import CATALOGUE
from retlab.errors import UserError
from retlab.io.storage import PathLike
from retlab.plugins import is_plugin

OWN_OPTIONS = re.compile(r"(.+?)((?:, ?\w+=[^,/]+)+)")


def split_options(name: PathLike) -> tuple[PathLike, dict[str, Any]]:
    """`dinov2-small,readout=blocks` to the name and its options."""
    parts = OWN_OPTIONS.fullmatch(name) if isinstance(name, str) else None
    if not parts or Path(parts[0].rpartition("@")[2]).exists():
        return name, {}
    options = dict(re.findall(r"(\w+)=([^,]+)", parts[2]))
    if unknown := options.keys() - EncoderOptions.model_fields:
        raise UserError(
            f"An encoder has no option '{unknown.pop()}'. It has: {', '.join(EncoderOptions.model_fields)}."
        )
    return parts[1], resolve(EncoderOptions, options).model_dump(exclude_none=True)


def is_name(text: str) -> bool:
    """A built-in's, timm's or open_clip's name, and not a folder."""
    return text.partition("@")[0] in CATALOGUE or text.startswith(("timm:", "open_clip:"))


def is_own_code(text: str) -> bool:
    return is_plugin(text) and not is_name(text) and not Path(text).exists()


def no_such_encoder(text: str) -> UserError:
    close = difflib.get_close_matches(text.partition("@")[0], CATALOGUE, n=1)
    others = f"Give a run folder, timm:NAME, module:Class or one of: {', '.join(CATALOGUE)}."
    advice = f"Did you mean '{close[0]}'?" if close else others
    return UserError(f"There is no encoder '{text}'. {advice}")
