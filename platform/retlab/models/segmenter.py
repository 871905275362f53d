"""A segmentation model's folder: writing it, and everything from a photograph's file to its masks."""

from __future__ import annotations

from collections.abc import Mapping
from typing import IO, Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn.functional import interpolate

from retlab.config.common import PrepareSettings
from retlab.data.annotations import Mask
from retlab.data.field_of_view import field_mask
from retlab.data.photographs import decode_stored, encode_jpeg
from retlab.data.shards import LARGE_SIDE, reduce_photograph
from retlab.encoders.encoder import Encoder
from retlab.encoders.timm_models import TimmEncoder
from retlab.encoders.weights import load_strictly, read_tensors, write_with_notes
from retlab.errors import UserError
from retlab.evaluation.mask_heads.canvas import Canvas
from retlab.evaluation.mask_heads.networks import HEADS, Head, WindowedEncoder, enhanced
from retlab.io.records import provenance, refuse_newer
from retlab.io.storage import Location, PathLike
from retlab.models.model import ABOUT, ENCODER, HEAD, PATTERN, PATTERN_TOLERANCE, _encoder, pattern_features
from retlab.models.writing import _can_be_downloaded, describe_encoder

SEGMENTER = "segmenter"
FORMAT_VERSION = 100  # apart from a classifier's, so that a retlab that only knows those asks for an upgrade


class Segmenter(nn.Module):
    """A frozen encoder under a trained head."""

    def __init__(self, about: dict[str, Any], encoder: Encoder, tensors: dict[str, Tensor]) -> None:
        super().__init__()
        self.about, self.classes, self.canvas = about, list(about["classes"]), Canvas(**about["canvas"])
        self.thresholds = np.array(about["thresholds"], np.float32)  # on the logits
        self.encoder = WindowedEncoder(encoder)
        self.head = HEADS[about["head"]](self.encoder.channels, len(self.classes), about["channels"])
        load_strictly(self.head, tensors, "the segmentation head")
        self.eval()

    def forward(self, image: Tensor) -> Tensor:
        """The canvas [1, 3, H, W], in [0, 1], to logits [1, classes, H, W]."""
        logits: Tensor = self.head(enhanced(image), self.encoder(image))
        return logits

    def as_stored(self, file: IO[bytes]) -> tuple[Image.Image, tuple[int, int]]:
        """The whole frame, reduced and compressed as the training photographs were, and its own width and height."""
        long_side = max(LARGE_SIDE, self.about["prepare"]["long_side"])
        photograph, image, _ = reduce_photograph(file, PrepareSettings(long_side=long_side))
        return decode_stored(encode_jpeg(image)), photograph.size

    @torch.inference_mode()
    def masks(self, image: Image.Image, size: tuple[int, int]) -> tuple[Mask, Mask]:
        """The field of view [H, W] and the classes [classes, H, W], at this width and height."""
        placed = self.canvas.place(field_mask(image))
        logits = placed.back(self(placed.photograph(image).to(self.encoder.mean.device))[0])
        margins = torch.tensor(logits - self.thresholds[:, None, None])
        masks = [interpolate(one[None, None], size[::-1], mode="bilinear")[0, 0].numpy() >= 0 for one in margins]
        return np.asarray(Image.fromarray(placed.field).resize(size)), np.stack(masks)


def is_segmenter(folder: Location) -> bool:
    about = (folder / ABOUT).read_json() if (folder / ABOUT).is_file() else None
    return isinstance(about, dict) and about.get("kind") == SEGMENTER


def write_segmenter(folder: Location, encoder: Encoder, head: Head, about: Mapping[str, Any]) -> None:
    """`model.json` comes last, so a folder that has it is whole."""
    if stored := isinstance(encoder, TimmEncoder) and not _can_be_downloaded(encoder):
        encoder.save(folder / ENCODER)
    write_with_notes(folder / HEAD, head.state_dict() | {PATTERN: torch.tensor(pattern_features(encoder, False))}, None)
    described = describe_encoder(encoder, encoder.name, stored, "float32")
    own = {"kind": SEGMENTER, "format_version": FORMAT_VERSION, "encoder": described, "provenance": provenance()}
    (folder / ABOUT).write_json({**own, **about})


def load_segmenter(folder: Location, encoder: Encoder | PathLike | None = None) -> Segmenter:
    """`encoder` stands in for a reference that doesn't lead anywhere on this machine. It is verified too."""
    about, tensors = (folder / ABOUT).read_json(), read_tensors(folder / HEAD)
    try:
        refuse_newer(folder, SEGMENTER, about["format_version"], FORMAT_VERSION)
        network, expected = _encoder(folder, about["encoder"], encoder), tensors.pop(PATTERN).numpy()
        found, allowed = pattern_features(network, False), PATTERN_TOLERANCE * np.linalg.norm(expected)
        if found.shape != expected.shape or not np.linalg.norm(found - expected) <= allowed:
            raise UserError(
                f"The encoder isn't the one that {folder} was fitted on ({about['encoder']['name']}): its features "
                "differ. Give the right one with --encoder."
            )
        return Segmenter(about, network, tensors)
    except (KeyError, TypeError) as error:
        raise UserError(f"{folder} is damaged, or isn't retlab's: it lacks {error}.") from error
