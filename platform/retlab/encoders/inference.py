"""Running a network without gradients, in one arithmetic, as fast as its device goes."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import torch
from torch import Tensor, nn

from retlab.encoders.fast_cpu import fastest_attention
from retlab.encoders.int8 import Int8Layers
from retlab.encoders.precision import autocast

Result = TypeVar("Result")
PHOTOGRAPHS_PER_CORE = 2  # the tokens of more would overflow a core's cache


class Inference:
    """One serves many batches, since int8 first has to round the weights."""

    def __init__(self, network: nn.Module, device: torch.device, dtype: torch.dtype) -> None:
        self.network, self.device, self.dtype = network, device, dtype
        self._layers = Int8Layers() if dtype == torch.int8 else contextlib.nullcontext()

    @contextlib.contextmanager
    def on_this_thread(self) -> Iterator[None]:
        attention = fastest_attention(self.network, self.device, self.dtype)
        with torch.inference_mode(), autocast(self.device, self.dtype), attention, self._layers:
            yield

    def side_by_side(self, compute: Callable[[Tensor], Result], photographs: Tensor) -> list[Result]:
        """`compute` of each part of a batch. Cores that have a part each wait less than cores that share every step."""
        parts, cores = photographs.split(PHOTOGRAPHS_PER_CORE), torch.get_num_threads()

        def compute_part(part: Tensor) -> Result:
            with self.on_this_thread():
                return compute(part)

        if cores == 1 or len(parts) < cores:
            return list(map(compute_part, parts))
        try:
            # Entered here too, so that no thread undoes its changes to the network while another is at work.
            with self.on_this_thread(), ThreadPoolExecutor(cores, initializer=_use_one_core) as threads:
                return list(threads.map(compute_part, parts))
        finally:
            torch.set_num_threads(cores)


def _use_one_core() -> None:
    torch.get_num_threads()  # a thread's first call sets it up, which would otherwise undo the next line later
    torch.set_num_threads(1)
