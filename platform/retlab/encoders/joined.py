"""One network over three views of a photograph: the whole of it, the optic disc close up, and its lesions."""

from __future__ import annotations

from typing import Any, ClassVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn.functional import avg_pool2d, interpolate, max_pool2d

from retlab.data.lesions import FIELD_LEVEL
from retlab.encoders.forward import prefix_length
from retlab.encoders.lesion_network import LesionNetwork
from retlab.encoders.preprocessing import Preprocessing
from retlab.encoders.readout import ReadOut
from retlab.encoders.weights import Tensors

JOINED = "joined"  # stands where another encoder has its read-out's name
WIDEST_READOUT = "blocks+patches"
INPUT = Preprocessing(448, mean=(0, 0, 0), std=(1, 1, 1))
COARSE = 56  # the side at which the disc is looked for, and the blurs' deviations are given
DISC_CROP = 9 / 32  # of the photograph's side, or about two discs
DISC_BLUR, SURROUND_BLUR, MARGIN = 1.8, 7, 15  # the disc is not within the margin of the top or the bottom
Place = tuple[int, int, int]  # a square's top, left and side


class JoinedNetwork(nn.Module):
    """From RGB in [0, 1] to the features of the whole view, then the disc's, then the lesion network's.

    One ViT reads both the whole view and the disc. Resizing and blurring are products with fixed matrices, which
    every ONNX runtime computes alike.
    """

    WEIGHTS: ClassVar[dict[str, float]] = {"whole": 1, "disc": 0.5, "lesions": 0.4}  # each part's total variance
    to_whole: Tensor
    to_disc_grid: Tensor
    blurs: Tensor
    mean: Tensor
    std: Tensor
    centre: Tensor | None
    weight: Tensor | None

    def __init__(
        self,
        whole: ReadOut,
        fit: Preprocessing,
        disc: bool,
        lesions: LesionNetwork | None,
        mixing: Tensors | None = None,
    ) -> None:
        """`fit` is the ViT's own size and normalisation. `mixing` is what `fit_mixing` gives."""
        super().__init__()
        self.lesions = lesions  # first, so that layer decay takes it for the deepest part and leaves it nearly alone
        self.whole, self.fit, self.disc = whole, fit, disc
        for name in ("centre", "weight"):
            self.register_buffer(name, mixing[name] if mixing else None)
        vit: Any = whole.vit
        patch = vit.patch_embed.patch_size[0]
        disc_grid = round(DISC_CROP * INPUT.size / patch)
        self.disc_side = disc_grid * patch
        apart = torch.arange(COARSE)[:, None] - torch.arange(COARSE)
        fixed = {
            "to_whole": resizing(INPUT.size, fit.size),
            "to_disc_grid": torch.kron(*[resizing(fit.size // patch, disc_grid)] * 2),
            "blurs": torch.stack([(-((apart / deviation) ** 2) / 2).exp() for deviation in (DISC_BLUR, SURROUND_BLUR)]),
            "mean": torch.tensor(fit.mean)[:, None, None],
            "std": torch.tensor(fit.std)[:, None, None],
        }
        for name, tensor in fixed.items():
            self.register_buffer(name, tensor, persistent=False)

    def forward(self, images: Tensor) -> Tensor:
        """[N, 3, 448, 448] to [N, D]."""
        images = self.oriented(images, images)
        parts = self._vit_features(images)
        if self.lesions:
            parts.append(self.lesions(images))
        features = torch.cat([part.float() for part in parts], 1)
        with torch.autocast(images.device.type, enabled=False):
            return features if self.weight is None or self.centre is None else (features - self.centre) @ self.weight

    def widths(self) -> dict[str, int]:
        """Of each view's features, before any mixing."""
        vit: Any = self.whole.vit
        width = vit.num_features * len(self.whole.read) * (3 if self.whole.reading.patches else 1)
        found = {"whole": width, "disc": width * self.disc, "lesions": self.lesions.num_features if self.lesions else 0}
        return {view: count for view, count in found.items() if count}

    def shares(self) -> NDArray[np.float64]:
        """Of the variance that a classifier should see, for each of those features. They sum to 1."""
        shares = np.concatenate([np.full(width, self.WEIGHTS[view] / width) for view, width in self.widths().items()])
        return np.asarray(shares / shares.sum())

    def oriented(self, images: Tensor, planes: Tensor) -> Tensor:
        """`planes` [N, C, H, W], mirrored where the network mirrors `images`. Twice gives them back."""
        return planes

    def places(self, image: Tensor) -> list[Place]:
        """What each of the ViT's passes sees of one oriented photograph [1, 3, 448, 448], in their order."""
        top, left = map(int, self.disc_corner(image))
        return [(0, 0, INPUT.size), (top, left, self.disc_side)][: 1 + self.disc]

    def disc_corner(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """The top and left [N] of the crop around the brightest spot of the disc's size. A reflection can mislead."""
        with torch.autocast(images.device.type, enabled=False):
            coarse = avg_pool2d(255 * images.detach(), step := INPUT.size // COARSE)
            lit = (coarse.amax(1, keepdim=True) > FIELD_LEVEL).float()
            # Of the lit pixels alone, so that the surround doesn't darken the rim. Each is [N, 2 blurs, 56, 56].
            total, weight = (self.blurs @ one @ self.blurs for one in (coarse[:, :2].mean(1, keepdim=True) * lit, lit))
            near, surround = (total / (weight + 1e-3)).unbind(1)
            excess = (near - surround) * -max_pool2d(-lit, 3, 1, 1)[:, 0]
        place = excess[:, MARGIN:-MARGIN].flatten(1).argmax(1)
        offset = (step - self.disc_side) // 2
        return (place // COARSE + MARGIN) * step + offset, place % COARSE * step + offset

    def extra_repr(self) -> str:
        return f"{self.fit}, disc={self.disc}"

    def _vit_features(self, images: Tensor) -> list[Tensor]:
        whole = self.whole(self._fitted(images, self.to_whole))
        return [whole, self.whole.from_tokens(self._disc_tokens(images))] if self.disc else [whole]

    def _fitted(self, images: Tensor, resize: Tensor) -> Tensor:
        """At the ViT's size, and normalised for it."""
        with torch.autocast(images.device.type, enabled=False):
            return ((resize @ images @ resize.T).clamp(0, 1) - self.mean) / self.std

    def _disc_crop(self, images: Tensor) -> Tensor:
        span = torch.arange(self.disc_side, device=images.device)
        rows, columns = ((first[:, None] + span).clamp(0, INPUT.size - 1) for first in self.disc_corner(images))
        band = images.gather(2, rows[:, None, :, None].expand(-1, 3, -1, INPUT.size))
        return band.gather(3, columns[:, None, None].expand(-1, 3, self.disc_side, -1))

    def _disc_tokens(self, images: Tensor) -> Tensor:
        """The first block's input, with the position table resized to the crop's grid."""
        crops = (self._disc_crop(images) - self.mean) / self.std
        vit: Any = self.whole.vit
        embed, prefix = vit.patch_embed, prefix_length(vit)
        shape = embed.grid_size if vit.dynamic_img_size else (embed.num_patches,)
        table = vit._pos_embed(crops.new_zeros(1, *shape, vit.embed_dim))
        patches = embed.norm(embed.proj(crops).flatten(2).mT) + self.to_disc_grid @ table[:, prefix:]
        tokens: Tensor = vit.norm_pre(torch.cat([table[:, :prefix].expand(patches.shape[0], -1, -1), patches], 1))
        return tokens


def resizing(before: int, after: int) -> Tensor:
    """[after, before]: bicubic resampling along one axis, as Pillow does it."""
    return interpolate(torch.eye(before)[None, None], (after, before), mode="bicubic", antialias=True)[0, 0]
