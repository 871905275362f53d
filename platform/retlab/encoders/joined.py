"""One network over several views of a photograph: the whole of it, the optic disc, the macula, and its lesions.

Its features are a list of *parts*, each with a weight:

- a view's name, such as `disc`, is the ViT's read-out of that view;
- `VIEW texture` is the covariance of that view's patch tokens (see `texture`);
- `lesions` is the lesion network's features;
- `side` is whether the disc is on the right, which mirroring hides from the other parts.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn.functional import interpolate

from retlab.encoders.disc import DISC_CROP, disc_centre
from retlab.encoders.forward import embed_images, prefix_length
from retlab.encoders.lesion_network import LesionNetwork
from retlab.encoders.preprocessing import Preprocessing
from retlab.encoders.readout import ReadOut
from retlab.encoders.texture import texture, token_moments
from retlab.encoders.weights import Tensors

JOINED = "joined"  # stands where another encoder has its read-out's name
WIDEST_READOUT = "blocks+patches"
INPUT = Preprocessing(448, mean=(0, 0, 0), std=(1, 1, 1))
FIELD_INPUT = replace(INPUT, fit="field")

Parts = Mapping[str, float]  # each one's share of the variance that a classifier should see, in any unit
POOLED: Parts = {"whole": 1, "disc": 0.5, "lesions": 0.4}
TEXTURED: Parts = {
    "whole": 0.3,
    "whole texture": 1,
    "disc texture": 0.3,
    "macula texture": 0.5,
    "lesions": 0.45,
    "side": 0.05,
}
# A ViT that has learnt planted lesions also has more to say of the close views in its pooled tokens.
TRAINED: Parts = {**TEXTURED, "disc": 0.1, "macula": 0.25}


class Square(NamedTuple):
    """A place in the photograph, in pixels of `INPUT`."""

    top: int
    left: int
    side: int


class TextureShape(NamedTuple):
    """How one view's texture is taken."""

    directions: int
    spread: float = math.inf  # see `patch_weights`. A finite one keeps the rim and the surround from counting much


WHOLE = Square(0, 0, INPUT.size)
MACULA = Square(112, 154, 224)  # where it lies in a photograph that is centred on it, with the disc to the left
DISC_TO_MACULA = (10, 150)  # down and across, in such a photograph
MACULA_TOPS, MACULA_LEFTS = (72, 152), (112, 224)  # limits, which bound the harm when the disc is mistaken
VIEWS = {
    "whole": TextureShape(96, 0.45),
    "disc": TextureShape(48),
    "macula": TextureShape(64),
}


class JoinedNetwork(nn.Module):
    """From RGB in [0, 1] to the features of its parts, in their order, or to a mixture of them.

    Resizing is a product with fixed matrices, which every ONNX runtime computes alike.
    """

    to_whole: Tensor
    to_macula: Tensor
    to_disc_grid: Tensor
    mean: Tensor
    std: Tensor
    centre: Tensor | None
    weight: Tensor | None

    def __init__(
        self,
        whole: ReadOut,
        fit: Preprocessing,
        parts: Parts,
        lesions: LesionNetwork | None = None,
        bases: Tensors | None = None,
        mixing: Tensors | None = None,
        recentres: bool = True,
    ) -> None:
        """`fit` is the ViT's size and normalisation. `bases` and `mixing` come from `fit_basis` and `fit_mixing`.

        One that `recentres` has its photographs cut to their field, and places the macula from the disc.
        """
        super().__init__()
        # In this order, so that layer decay takes the lesion network for the deepest part and leaves it nearly alone.
        self.lesions, self.whole = lesions, whole
        self.fit, self.parts, self.recentres = fit, dict(parts), recentres
        self.textured = [view for view in VIEWS if f"{view} texture" in parts]
        self.views = [view for view in VIEWS if view in parts or view in self.textured]
        for name in ("centre", "weight"):
            self.register_buffer(name, mixing[name] if mixing else None)
        for view, basis in (bases or {}).items():
            self.register_buffer(f"{view}_basis", basis)

        vit: Any = whole.vit
        patch = vit.patch_embed.patch_size[0]
        disc_grid = round(DISC_CROP * INPUT.size / patch)
        self.disc_side = disc_grid * patch
        along_disc_grid = resizing(fit.size // patch, disc_grid)
        fixed = {
            "to_whole": resizing(INPUT.size, fit.size),
            "to_macula": resizing(MACULA.side, fit.size),
            "to_disc_grid": torch.kron(along_disc_grid, along_disc_grid),
            "mean": torch.tensor(fit.mean)[:, None, None],
            "std": torch.tensor(fit.std)[:, None, None],
        }
        for name, tensor in fixed.items():
            self.register_buffer(name, tensor, persistent=False)

    def forward(self, images: Tensor) -> Tensor:
        """[N, 3, 448, 448] to [N, D]."""
        found = {"side": self._has_disc_on_the_right(images)[:, None]} if "side" in self.parts else {}
        images = self.oriented(images, images)
        for view in self.views:
            found |= self._read(view, images)
        if self.lesions:
            found["lesions"] = self.lesions(images)
        features = torch.cat([found[part].float() for part in self.parts], 1)
        if self.weight is None or self.centre is None:
            return features
        with torch.autocast(images.device.type, enabled=False):
            return (features - self.centre) @ self.weight

    def moments(self, images: Tensor) -> Tensors:
        """What `fit_basis` needs, for each view that has a texture. This works without bases."""
        images = self.oriented(images, images)
        found = {}
        for view in self.textured:
            patches = self.whole.patches(self._outputs(view, images)).float()
            with torch.autocast(images.device.type, enabled=False):
                found[view] = token_moments(patches, VIEWS[view].spread)
        return found

    def oriented(self, images: Tensor, planes: Tensor) -> Tensor:
        """`planes` [N, C, H, W], mirrored where the network mirrors `images`. Twice gives them back.

        Tokens know their place, so a mirror changes a texture. So textures are read with the disc on the left.
        """
        if not self.textured:
            return planes
        return torch.where(self._has_disc_on_the_right(images)[:, None, None, None], planes.flip(-1), planes)

    def places(self, image: Tensor) -> list[Square]:
        """What each of the ViT's passes sees of one oriented photograph [1, 3, 448, 448], in their order."""
        disc_top, disc_left = self.disc_corner(image)
        macula_top, macula_left = self.macula_corner(image)
        close_views = {
            "disc": Square(int(disc_top), int(disc_left), self.disc_side),
            "macula": Square(int(macula_top), int(macula_left), MACULA.side),
        }
        return [close_views.get(view, WHOLE) for view in self.views]

    def disc_corner(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """The top and left [N] of the disc's crop."""
        row, column = disc_centre(images)
        half = math.ceil(self.disc_side / 2)
        return row - half, column - half

    def macula_corner(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """The top and left [N] of the macula's crop, in oriented photographs."""
        row, column = disc_centre(images)
        if not self.recentres:
            return torch.full_like(row, MACULA.top), torch.full_like(column, MACULA.left)
        down, across = DISC_TO_MACULA
        half = MACULA.side // 2
        return (row + down - half).clamp(*MACULA_TOPS), (column + across - half).clamp(*MACULA_LEFTS)

    def widths(self) -> dict[str, int]:
        """Of each part's features, before any mixing."""
        vit: Any = self.whole.vit
        pooled = vit.num_features * len(self.whole.read) * (3 if self.whole.reading.patches else 1)
        widths = dict.fromkeys(VIEWS, pooled) | {"side": 1, "lesions": self.lesions.num_features if self.lesions else 0}
        for view, basis in self.bases().items():
            blocks, _, directions = basis.shape
            widths[f"{view} texture"] = blocks * math.comb(directions + 1, 2)
        return {part: widths[part] for part in self.parts}

    def shares(self) -> NDArray[np.float64]:
        """Of the variance that a classifier should see, for each unmixed feature. They sum to 1."""
        shares = np.concatenate([np.full(width, self.parts[part] / width) for part, width in self.widths().items()])
        return np.asarray(shares / shares.sum())

    def bases(self) -> Tensors:
        return {view: self.get_buffer(f"{view}_basis") for view in self.textured}

    def mixing(self) -> Tensors | None:
        return None if self.weight is None or self.centre is None else {"centre": self.centre, "weight": self.weight}

    def changed(self, **changes: Any) -> JoinedNetwork:
        """A network with some other arguments, which shares the rest with this one."""
        own: dict[str, Any] = {name: getattr(self, name) for name in ("whole", "fit", "parts", "lesions", "recentres")}
        own |= {"bases": self.bases(), "mixing": self.mixing()}
        return JoinedNetwork(**own | changes)

    @property
    def disc(self) -> bool:
        return "disc" in self.views

    @property
    def input(self) -> Preprocessing:
        return FIELD_INPUT if self.recentres else INPUT

    def extra_repr(self) -> str:
        """Part of the encoder's fingerprint, which stored results hold."""
        has = {"textures": bool(self.textured), "side": "side" in self.parts, "macula": "macula" in self.parts}
        further = [name for name, is_present in has.items() if is_present]
        return ", ".join([str(self.fit), f"disc={self.disc}", *further])

    def _has_disc_on_the_right(self, images: Tensor) -> Tensor:
        return 2 * disc_centre(images)[1] > INPUT.size

    def _read(self, view: str, images: Tensor) -> Tensors:
        """One view's parts."""
        outputs = self._outputs(view, images)
        found = {}
        if view in self.parts:
            found[view] = self.whole.pool(outputs)
        if view in self.textured:
            patches = self.whole.patches(outputs).float()
            with torch.autocast(images.device.type, enabled=False):  # the root's iteration needs float32
                found[f"{view} texture"] = texture(patches, self.get_buffer(f"{view}_basis"), VIEWS[view].spread)
        return found

    def _outputs(self, view: str, images: Tensor) -> list[Tensor]:
        """One pass of the ViT over a view: the tokens after each block that is read."""
        if view == "disc":
            return self.whole.outputs(self._embedded_disc(images))
        if view == "macula":
            fitted = self._fitted(crops(images, *self.macula_corner(images), MACULA.side), self.to_macula)
        else:
            fitted = self._fitted(images, self.to_whole)
        return self.whole.outputs(embed_images(self.whole.vit, fitted))

    def _fitted(self, images: Tensor, resize: Tensor) -> Tensor:
        """At the ViT's size, and normalised for it."""
        with torch.autocast(images.device.type, enabled=False):
            return ((resize @ images @ resize.T).clamp(0, 1) - self.mean) / self.std

    def _embedded_disc(self, images: Tensor) -> Tensor:
        """The first block's input, with the position table resized to the crop's grid."""
        vit: Any = self.whole.vit
        discs = (crops(images, *self.disc_corner(images), self.disc_side) - self.mean) / self.std
        embed, prefix = vit.patch_embed, prefix_length(vit)
        shape = embed.grid_size if vit.dynamic_img_size else (embed.num_patches,)
        table = vit._pos_embed(discs.new_zeros(1, *shape, vit.embed_dim))
        patches = embed.norm(embed.proj(discs).flatten(2).mT) + self.to_disc_grid @ table[:, prefix:]
        tokens: Tensor = vit.norm_pre(torch.cat([table[:, :prefix].expand(patches.shape[0], -1, -1), patches], 1))
        return tokens


def crops(images: Tensor, top: Tensor, left: Tensor, side: int) -> Tensor:
    """A square [N, 3, side, side] of each image. Past the frame, its last pixels repeat."""
    span = torch.arange(side, device=images.device)
    rows = (top[:, None] + span).clamp(0, INPUT.size - 1)
    columns = (left[:, None] + span).clamp(0, INPUT.size - 1)
    band = images.gather(2, rows[:, None, :, None].expand(-1, 3, -1, INPUT.size))
    return band.gather(3, columns[:, None, None].expand(-1, 3, side, -1))


def resizing(before: int, after: int) -> Tensor:
    """[after, before]: bicubic resampling along one axis, as Pillow does it."""
    return interpolate(torch.eye(before)[None, None], (after, before), mode="bicubic", antialias=True)[0, 0]
