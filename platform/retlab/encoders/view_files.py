"""The files that joined views add to their ViT's folder."""

from __future__ import annotations

import copy
from typing import Any

from safetensors.torch import save

from retlab.encoders.joined import POOLED, TEXTURED, JoinedNetwork, Parts
from retlab.encoders.preprocessing import Preprocessing
from retlab.encoders.weights import Tensors, read_tensors
from retlab.io.storage import Location

MIXING, TEXTURES, START = "mixing/mixing.safetensors", "textures/bases.safetensors", "start/vit.safetensors"


def save_views(network: JoinedNetwork, folder: Location) -> dict[str, Any]:
    """Writes all but the ViT and the lesion network. Returns the entry for `config.json`."""
    mixing = network.mixing()
    if mixing:
        _write(folder / MIXING, mixing)
    if network.textured:
        _write(folder / TEXTURES, network.bases())
    if network.start:
        _write(folder / START, network.start.vit.state_dict())
    return {
        "parts": list(network.parts.items()),
        "lesions": network.lesions is not None,
        "textures": bool(network.textured),
        "mixed": mixing is not None,
        "start": network.start is not None,
    }


def load_views(entry: dict[str, Any], folder: Location, whole: Any, fit: Preprocessing, lesions: Any) -> JoinedNetwork:
    """`whole` is the folder's ViT with its read-out, and `lesions` its lesion network, if it has one."""
    parts = dict(entry["parts"]) if "parts" in entry else _unlisted_parts(entry)
    bases = read_tensors(folder / TEXTURES) if entry.get("textures") else None
    mixing = read_tensors(folder / MIXING) if entry.get("mixed") else None
    start = None
    if entry.get("start"):
        start = copy.deepcopy(whole)
        start.vit.load_state_dict(read_tensors(folder / START))
    return JoinedNetwork(whole, fit, parts, lesions, bases, mixing, start)


def _unlisted_parts(entry: dict[str, Any]) -> Parts:
    """Older folders don't list their parts, and have no `side`."""
    is_present = {"disc": entry["disc"], "lesions": entry["lesions"], "side": False}
    usual = TEXTURED if entry.get("textures") else POOLED
    return {part: weight for part, weight in usual.items() if is_present.get(part, True)}


def _write(file: Location, tensors: Tensors) -> None:
    file.write_bytes(save({name: tensor.cpu().contiguous() for name, tensor in tensors.items()}))
