"""Joined views with a fourth, the macula close up, and with the texture of each view that the ViT reads."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from retlab.encoders.forward import embed_images
from retlab.encoders.joined import INPUT, JoinedNetwork, Place, resizing
from retlab.encoders.lesion_network import LesionNetwork
from retlab.encoders.preprocessing import Preprocessing
from retlab.encoders.readout import ReadOut
from retlab.encoders.texture import texture, token_moments
from retlab.encoders.weights import Tensors

MACULA: Place = (112, 154, 224)  # where it lies in a photograph that is centred on it, with the disc to the left


@dataclass(frozen=True)
class Pooling:
    """How one view's texture is taken."""

    directions: int
    spread: float = math.inf  # see `patch_weights`. The whole view's keeps the rim and the surround from counting much


POOLINGS = {"whole": Pooling(96, 0.45), "disc": Pooling(48), "macula": Pooling(64)}


class TexturedNetwork(JoinedNetwork):
    """From RGB in [0, 1] to the whole view's read-out, the three textures, and the lesion network's features.

    Tokens know their place, so a mirror changes a texture. Every photograph is read with its disc on the left.
    """

    WEIGHTS: ClassVar = {"whole": 0.3, "whole texture": 1, "disc texture": 0.3, "macula texture": 0.5, "lesions": 0.45}
    to_macula: Tensor

    def __init__(
        self,
        whole: ReadOut,
        fit: Preprocessing,
        lesions: LesionNetwork | None,
        bases: Tensors,
        mixing: Tensors | None = None,
    ) -> None:
        """`bases` has what `fit_basis` gives for each view. Without them, only `moments` works."""
        super().__init__(whole, fit, True, lesions, mixing)
        self.register_buffer("to_macula", resizing(MACULA[2], fit.size), persistent=False)
        for view, basis in bases.items():
            self.register_buffer(f"{view}_basis", basis)

    def bases(self) -> dict[str, Tensor]:
        return {view: self.get_buffer(f"{view}_basis") for view in POOLINGS}

    def moments(self, images: Tensor) -> dict[str, Tensor]:
        """What `fit_basis` needs, for each view."""
        outputs = self._outputs(self.oriented(images, images))
        return {view: token_moments(self.whole.patches(outputs[view]), one.spread) for view, one in POOLINGS.items()}

    def oriented(self, images: Tensor, planes: Tensor) -> Tensor:
        is_right = 2 * self.disc_corner(images)[1] + self.disc_side > INPUT.size
        return torch.where(is_right[:, None, None, None], planes.flip(-1), planes)

    def places(self, image: Tensor) -> list[Place]:
        return [*super().places(image), MACULA]

    def widths(self) -> dict[str, int]:
        plain, shapes = super().widths(), {view: basis.shape for view, basis in self.bases().items()}
        found = plain | {f"{view} texture": blocks * math.comb(d + 1, 2) for view, (blocks, _, d) in shapes.items()}
        return {part: found[part] for part in self.WEIGHTS if part in found}

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, textures"

    def _vit_features(self, images: Tensor) -> list[Tensor]:
        outputs = self._outputs(images)
        parts = [self.whole.pool(outputs["whole"])]
        for view, basis in self.bases().items():
            patches = self.whole.patches(outputs[view]).float()
            with torch.autocast(images.device.type, enabled=False):  # the root's iteration needs float32
                parts.append(texture(patches, basis, POOLINGS[view].spread))
        return parts

    def _outputs(self, images: Tensor) -> dict[str, list[Tensor]]:
        top, left, side = MACULA
        macula = self._fitted(images[..., top : top + side, left : left + side], self.to_macula)
        embedded = {
            "whole": embed_images(self.whole.vit, self._fitted(images, self.to_whole)),
            "disc": self._disc_tokens(images),
            "macula": embed_images(self.whole.vit, macula),
        }
        return {view: self.whole.outputs(tokens) for view, tokens in embedded.items()}
