"""The files that joined views add to their ViT's folder."""

from __future__ import annotations

from typing import Any

from safetensors.torch import save

from retlab.encoders.joined import JoinedNetwork
from retlab.encoders.preprocessing import Preprocessing
from retlab.encoders.weights import Tensors, read_tensors
from retlab.io.migrations import upgraded_joined_views
from retlab.io.storage import Location

MIXING, TEXTURES = "mixing/mixing.safetensors", "textures/bases.safetensors"


def save_views(network: JoinedNetwork, folder: Location) -> dict[str, Any]:
    """Writes all but the ViT and the lesion network. Returns the entry for `config.json`."""
    mixing = network.mixing()
    if mixing:
        _write(folder / MIXING, mixing)
    if network.textured:
        _write(folder / TEXTURES, network.bases())
    return {
        "parts": list(network.parts.items()),
        "lesions": network.lesions is not None,
        "textures": bool(network.textured),
        "mixed": mixing is not None,
        "recentres": network.recentres,
    }


def load_views(entry: dict[str, Any], folder: Location, whole: Any, fit: Preprocessing, lesions: Any) -> JoinedNetwork:
    """`whole` is the folder's ViT with its read-out, and `lesions` its lesion network, if it has one."""
    entry = upgraded_joined_views(entry)
    bases = read_tensors(folder / TEXTURES) if entry["textures"] else None
    mixing = read_tensors(folder / MIXING) if entry["mixed"] else None
    return JoinedNetwork(whole, fit, dict(entry["parts"]), lesions, bases, mixing, entry.get("recentres", False))


def _write(file: Location, tensors: Tensors) -> None:
    file.write_bytes(save({name: tensor.cpu().contiguous() for name, tensor in tensors.items()}))
