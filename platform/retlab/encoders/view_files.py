"""The files that joined views add to their ViT's folder."""

from __future__ import annotations

from typing import Any

from safetensors.torch import save

from retlab.encoders.joined import JoinedNetwork
from retlab.encoders.preprocessing import Preprocessing
from retlab.encoders.textured import TexturedNetwork
from retlab.encoders.weights import read_tensors
from retlab.storage import Location

MIXING, TEXTURES = "mixing/mixing.safetensors", "textures/bases.safetensors"


def save_views(network: JoinedNetwork, folder: Location) -> dict[str, Any]:
    """Writes all but the ViT and the lesion network. Returns the entry for `config.json`."""
    entry = {"disc": network.disc, "lesions": network.lesions is not None}
    if network.weight is not None and network.centre is not None:
        entry["mixed"] = True
        (folder / MIXING).write_bytes(save({"centre": network.centre.cpu(), "weight": network.weight.cpu()}))
    if isinstance(network, TexturedNetwork):
        entry["textures"] = True
        (folder / TEXTURES).write_bytes(save({view: basis.cpu() for view, basis in network.bases().items()}))
    return entry


def load_views(entry: dict[str, Any], folder: Location, whole: Any, fit: Preprocessing, lesions: Any) -> JoinedNetwork:
    """`whole` is the folder's ViT with its read-out, and `lesions` its lesion network, if it has one."""
    mixing = read_tensors(folder / MIXING) if entry.get("mixed") else None
    if entry.get("textures"):
        return TexturedNetwork(whole, fit, lesions, read_tensors(folder / TEXTURES), mixing)
    return JoinedNetwork(whole, fit, entry["disc"], lesions, mixing)
