"""A ViT's matrix products in 8-bit integers, which a CPU without bfloat16 computes nearly twice as fast as floats.

Each token is rounded on a scale of its own, so a photograph's features don't depend on the others in its batch.
M is the tokens of a batch, K a layer's inputs, and N its outputs.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear
from torch.overrides import TorchFunctionMode

HIGHEST_LEVEL = 255
HIGHEST_WEIGHT = 63  # 7 bits, since AVX2 adds pairs of products in 16 bits, which larger weights would overflow
NARROWEST = 256  # in a narrower layer, the rounding costs more than the products save


def has_fast_int8(device: torch.device) -> bool:
    has_avx2 = bool(torch.cpu.get_capabilities().get("avx2"))
    return device.type == "cpu" and has_avx2 and torch.backends.mkldnn.is_available()


class Int8Layers(TorchFunctionMode):
    """Within it, every wide linear layer computes in int8. No network is changed, and no gradient is given."""

    def __init__(self) -> None:
        super().__init__()
        self.layers: dict[Tensor, Int8Linear] = {}  # by the weights that they stand for

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is not linear or kwargs or min(args[1].shape) < NARROWEST:
            return function(*args, **kwargs or {})
        inputs, weight, *bias = args
        if weight not in self.layers:
            self.layers[weight] = Int8Linear(weight, *bias)
        return self.layers[weight](inputs)


class Int8Linear:
    """With inputs = lowest + step * levels, the output is step * (levels @ W) + lowest * sum(W) + bias."""

    def __init__(self, weight: Tensor, bias: Tensor | None = None) -> None:
        self.scales = _above_zero(weight.abs().amax(1) / HIGHEST_WEIGHT)  # [N]
        self.integers = (weight / self.scales[:, None]).round_()  # [N, K]
        sums = self.scales * self.integers.sum(1)
        self.sums_and_bias = torch.stack([sums, torch.zeros_like(sums) if bias is None else bias])  # [2, N]
        self.is_packed = has_fast_int8(weight.device)
        if self.is_packed:
            self.integers = torch.ops.onednn.qlinear_prepack(self.integers.to(torch.int8), None)

    def __call__(self, inputs: Tensor) -> Tensor:
        tokens = inputs.reshape(-1, inputs.shape[-1])  # [M, K]
        lowest = tokens.amin(1, keepdim=True)
        step = _above_zero((tokens.amax(1, keepdim=True) - lowest) / HIGHEST_LEVEL)
        # Truncation to int32 and then to uint8 is much quicker than rounding, or than one conversion.
        levels = (tokens - (lowest - step / 2)).mul_(1 / step).to(torch.int32).to(torch.uint8)
        outputs = self._times_weights(levels).mul_(step)
        outputs.addmm_(torch.cat([lowest, torch.ones_like(lowest)], 1), self.sums_and_bias)
        return outputs.reshape(*inputs.shape[:-1], -1)

    def _times_weights(self, levels: Tensor) -> Tensor:
        """[M, K] to [M, N]. Any other device multiplies the same integers as floats."""
        if not self.is_packed:
            return levels.float() @ self.integers.T * self.scales
        zero_points = torch.zeros(len(self.scales), dtype=torch.int64)
        products: Tensor = torch.ops.onednn.qlinear_pointwise(
            levels, 1.0, 0, self.integers, self.scales, zero_points, None, 1.0, 0, torch.float32, "none", [], ""
        )
        return products


def _above_zero(scales: Tensor) -> Tensor:
    return scales.clamp(min=1e-12)
