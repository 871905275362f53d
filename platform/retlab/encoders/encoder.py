"""The one interface of all encoders."""

from __future__ import annotations

import functools
import hashlib
import itertools
import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor, nn

from retlab import distributed
from retlab.data.corpus import Corpus
from retlab.data.photographs import ImageLike, as_rgb_image, decode_stored
from retlab.data.provenance import Provenance
from retlab.data.read_ahead import read_ahead
from retlab.data.read_plan import Indices
from retlab.encoders.behaviour import trace
from retlab.encoders.forward import is_vit
from retlab.encoders.inference import Inference, Result
from retlab.encoders.joined import JOINED, JoinedNetwork
from retlab.encoders.origin import Origin
from retlab.encoders.preprocessing import Preprocessing
from retlab.encoders.readout import ReadOut
from retlab.errors import UserError
from retlab.io.records import refined
from retlab.io.storage import Location

if TYPE_CHECKING:
    from retlab.data.augment import Augmentation

BATCH_SIZES = {"cpu": 16, "cuda": 128, "mps": 32}
FULL_SIZE = 224


@dataclass(frozen=True)
class TextSide:
    """A CLIP model's text encoder, for zero-shot."""

    embed: Callable[[Sequence[str]], NDArray[np.float32]]  # sentences to [N, E], in the projected space
    logit_scale: float


@dataclass(eq=False, repr=False)
class Encoder:
    """A network from normalised images [N, 3, S, S] to features [N, D], with the preprocessing that it expects."""

    name: str
    model: nn.Module
    preprocessing: Preprocessing = Preprocessing()
    projection: nn.Module | None = None  # a CLIP model's, from features to the space that it shares with text
    text: TextSide | None = None  # for zero-shot
    origin: Origin = Origin()

    def __post_init__(self) -> None:
        self.model.eval()

    def __repr__(self) -> str:
        return f"Encoder({self.name!r})"

    def embed(self, images: Iterable[ImageLike] | ImageLike, batch_size: int = 16) -> NDArray[np.float32]:
        """Features [N, D] of paths, Pillow images or uint8 arrays, computed in float32 where the model is."""
        single = isinstance(images, str | os.PathLike | Location | Image.Image) or getattr(images, "ndim", 0) == 3
        items: Any = [images] if single else images
        remaining = iter(items)
        parts = []
        while batch := list(itertools.islice(remaining, batch_size)):
            parts.append(self.embed_pixels(np.stack([self.preprocessing.pixels(as_rgb_image(item)) for item in batch])))
        return np.concatenate(parts) if parts else np.empty((0, self.width), np.float32)

    def embed_pixels(self, pixels: NDArray[np.uint8], dtype: torch.dtype = torch.float32) -> NDArray[np.float32]:
        """uint8 [N, S, S, 3], already fitted to the input size, to [N, D]."""
        return self.embed_batch(self.inference(dtype), pixels)

    def inference(self, dtype: torch.dtype) -> Inference:
        """For many calls of `embed_batch`, with the weights and the device as they are now."""
        return Inference(self.model, self.device, dtype)

    def embed_batch(self, inference: Inference, pixels: NDArray[np.uint8]) -> NDArray[np.float32]:
        parts = self.infer(inference, self._features, pixels)
        if not isinstance(parts[0], Tensor) or parts[0].ndim != 2:
            raise UserError(f"The model of '{self.name}' must return one tensor of features, [N, D].")
        return torch.cat(parts).float().cpu().numpy()

    def embed_stored(
        self, corpus: Corpus, rows: Indices, dtype: torch.dtype, augmentation: Augmentation | None = None
    ) -> NDArray[np.float32]:
        """Features of a prepared dataset's photographs, read a batch at a time."""
        read = functools.partial(self.stored_pixels, corpus, augmentation=augmentation)
        fitted = read_ahead(read, self.batches(rows), self.device.type)
        inference = self.inference(dtype)
        return np.concatenate([self.embed_batch(inference, pixels) for pixels in fitted] or [self.embed([])])

    def infer(
        self, inference: Inference, compute: Callable[[Tensor], Result], pixels: NDArray[np.uint8]
    ) -> list[Result]:
        """`compute` of the normalised photographs: of them all at once, or of one part of them after another."""
        images = self.normalise(torch.tensor(pixels, device=self.device))
        if self.device.type == "cpu" and is_vit(self.backbone) and self.preprocessing.size >= FULL_SIZE:
            return inference.side_by_side(compute, images)
        with inference.on_this_thread():
            return [compute(images)]

    def embed_on_all_workers(self, corpus: Corpus, rows: Indices, dtype: torch.dtype) -> NDArray[np.float32]:
        """Training workers hold the cluster's devices, so they share out the rows. Each gets all the features."""
        mine = np.array_split(rows, distributed.world_size())[distributed.rank()]
        return np.concatenate(distributed.gather_objects(self.embed_stored(corpus, mine, dtype)))

    def stored_pixels(
        self, corpus: Corpus, rows: Indices, augmentation: Augmentation | None = None
    ) -> NDArray[np.uint8]:
        pixels = np.stack([self.preprocessing.pixels(decode_stored(jpeg)) for jpeg in corpus.read(rows)])
        return augmentation(pixels, corpus.seeds(rows)) if augmentation else pixels

    def batches(self, rows: Indices) -> list[Indices]:
        size = BATCH_SIZES[self.device.type]
        return [rows[start : start + size] for start in range(0, len(rows), size)]

    def image_side(self) -> Encoder:
        """The same network without its text encoder, to send to another process."""
        return Encoder(self.name, self.model, self.preprocessing, self.projection)

    @property
    def provenance(self) -> Provenance:
        """All that it, or any part of it, was trained on."""
        return self.origin.provenance

    def inheriting(self, *others: Provenance) -> Self:
        """The same encoder, with these added to its provenance: of its training photographs, teachers and parts."""
        provenance = functools.reduce(Provenance.__or__, others, self.provenance)
        return replace(self, origin=replace(self.origin, provenance=provenance))

    @property
    def readout(self) -> str:
        if isinstance(self.model, JoinedNetwork):
            return JOINED
        return self.model.name if isinstance(self.model, ReadOut) else "cls"

    @property
    def backbone(self) -> nn.Module:
        """The network without its read-out or its other views."""
        model = self.model.whole if isinstance(self.model, JoinedNetwork) else self.model
        return model.vit if isinstance(model, ReadOut) else model

    @property
    def device(self) -> torch.device:
        return next((tensor.device for tensor in self.model.parameters()), torch.device("cpu"))

    def normalise(self, pixels: Tensor) -> Tensor:
        """uint8 [N, S, S, 3] to the model's input."""
        mean, std = (torch.tensor(v, device=pixels.device) for v in (self.preprocessing.mean, self.preprocessing.std))
        return ((pixels / 255 - mean) / std).permute(0, 3, 1, 2)

    @torch.inference_mode()
    def project(self, features: NDArray[np.float32]) -> NDArray[np.float32]:
        """A CLIP model's features in the space that it shares with text. Any other's are returned as they are."""
        if self.projection is None:
            return features
        device = next((tensor.device for tensor in self.projection.parameters()), None)
        given = torch.tensor(features, device=device)
        usual = self.model.usual(given) if isinstance(self.model, ReadOut) else given
        return np.asarray(self.projection.eval()(usual).cpu())

    @functools.cached_property
    def width(self) -> int:
        size = self.preprocessing.size
        return int(self.embed_pixels(np.zeros((1, size, size, 3), np.uint8)).shape[1])

    @functools.cached_property
    def fingerprint(self) -> str:
        """Equal for encoders that give equal features. It is computed once: `replace(encoder)` has a fresh one."""
        weights = _digest(self.model, f"{self.preprocessing} {self._identity()}{self.origin.code}")
        further = [] if self.projection is None else [_digest(self.projection)]
        if self.origin.is_traced:
            images = self.normalise(torch.tensor(self.test_pattern(), device=self.device))
            further.append(trace(self._features, images))
        return refined(weights, further) if further else weights

    def test_pattern(self) -> NDArray[np.uint8]:
        """A fixed picture [1, S, S, 3], by whose features an encoder is recognised."""
        y, x, channel = np.indices((self.preprocessing.size,) * 2 + (3,))
        return np.asarray((x * x // 7 + y * (3 + channel) + x * y // 5) % 256, np.uint8)[None]

    def _features(self, images: Tensor) -> Any:
        return self.model(images)

    def _identity(self) -> str:
        """What shapes the features apart from the weights."""
        return f"{self.name} {self.model}"


def _digest(network: nn.Module, description: str = "") -> str:
    digest = hashlib.sha256(description.encode())
    for name, tensor in sorted(network.state_dict().items()):
        digest.update(name.encode())
        digest.update(tensor.cpu().contiguous().flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()[:20]
