"""An encoder of your own: retlab evaluate --encoder docs/examples/my_encoder.py:GreenDetail ..."""

import torch
from torch import nn

import retlab


class GreenDetail(nn.Module):
    """How strong the small red and bright spots are, at three scales. It needs no training."""

    preprocessing = retlab.Preprocessing(size=224, fit="pad", mean=(0, 0, 0), std=(1, 1, 1))

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        """Images [N, 3, 224, 224], normalised as `preprocessing` says, to features [N, 18]."""
        green, features = images[:, 1:2], []
        retina = nn.functional.avg_pool2d((green > 0.02).float(), 9, stride=1, padding=4) > 0.99  # inside the rim
        for width in (3, 5, 9):
            detail = retina * (green - nn.functional.avg_pool2d(green, width, stride=1, padding=width // 2))
            for sign in (-1, 1):
                strongest = (sign * detail).flatten(1).topk(256).values
                features += [strongest[:, :count].mean(1) for count in (4, 32, 256)]
        return torch.stack(features, dim=1)
