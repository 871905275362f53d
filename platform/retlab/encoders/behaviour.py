"""What a network does, apart from its weights: for the identity of one whose code is the user's."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from retlab.io.records import fingerprint


def outline(network: nn.Module) -> str:
    """A digest of the modules' kinds, options and hooks. It changes when a loaded network is altered."""
    return fingerprint([_outline_of(module) for module in network.modules()])


def trace(forward: Callable[[Tensor], Any], images: Tensor) -> str:
    """A digest of the operations that `forward` runs and of their constants, wherever its code keeps them.

    Unlike a digest of the features, it doesn't depend on a machine's rounding.
    """
    with torch.inference_mode(), _Recorder(images) as recorder:
        recorder.record("return", forward(images))
    return fingerprint(recorder.operations)


def _outline_of(module: nn.Module) -> list[Any]:
    options = {name: value for name, value in vars(module).items() if isinstance(value, int | float | str)}
    hooks = len(module._forward_hooks) + len(module._forward_pre_hooks)
    return [type(module).__qualname__, options | {"training": False}, hooks, "forward" in vars(module)]


class _Recorder(TorchDispatchMode):
    def __init__(self, images: Tensor) -> None:
        super().__init__()
        self.operations: list[list[str]] = []
        self._results = torch.utils.weak.WeakTensorKeyDictionary({images: "images"})

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.record(str(function), [args, kwargs])
        result = function(*args, **kwargs or {})
        for place, leaf in enumerate(tree_leaves(result)):
            if isinstance(leaf, Tensor):
                self._results[leaf] = f"result {len(self.operations)}.{place}"
        return result

    def record(self, operation: str, arguments: Any) -> None:
        self.operations.append([operation, *map(self._name, tree_leaves(arguments))])

    def _name(self, value: Any) -> str:
        if not isinstance(value, Tensor):
            return "device" if isinstance(value, torch.device) else re.sub(r" at 0x\w+", "", repr(value))
        if value in self._results:
            return str(self._results[value])
        if value.is_sparse or value.is_quantized:
            return str(value)
        content = value.detach().cpu().flatten().clone(memory_format=torch.contiguous_format)
        return fingerprint(content.view(torch.uint8).numpy().tobytes())
