"""The weights that leave a run, and the folders of those from which --eval chooses."""

from __future__ import annotations

import copy
import re
from dataclasses import replace

import torch
from torch import nn

from retlab.encoders.timm_models import CONFIG, TimmEncoder
from retlab.encoders.weights import read_tensors
from retlab.io.storage import Location

CANDIDATES = "candidates"
CANDIDATE_FILE = re.compile(rf"(?P<name>step-(?P<step>\d+)[^/]*)/{CONFIG}")  # written last, so its folder is whole


@torch.no_grad()
def blended(encoder: TimmEncoder, network: nn.Module, start: Location, share: float) -> TimmEncoder:
    """`encoder` with a copy of `network`, moved this share of the way back to the starting weights."""
    network = copy.deepcopy(network)
    if share:
        first = read_tensors(start)
        for name, parameter in network.named_parameters():
            parameter.lerp_(first[name].to(parameter), share)
    return replace(encoder, model=network)


def candidate_folder(run: Location, step: int, blend: float | None) -> Location:
    return run / CANDIDATES / (f"step-{step}" if blend is None else f"step-{step}-blend-{blend:g}")


def candidates_of(run: Location) -> dict[str, Location]:
    """By name, the latest first."""
    matches = filter(None, (CANDIDATE_FILE.fullmatch(entry.path) for entry in (run / CANDIDATES).files()))
    latest_first = sorted(matches, key=lambda match: (-int(match["step"]), match["name"]))
    return {match["name"]: run / CANDIDATES / match["name"] for match in latest_first}
