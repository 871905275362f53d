"""Two of torch's and glibc's defaults that slow a ViT on a CPU, set aside for a while."""

from __future__ import annotations

import contextlib
import ctypes
import platform
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

TRIM_THRESHOLD, TOP_PAD, MMAP_THRESHOLD = -1, -2, -3  # mallopt's parameters
KEEPING = {TRIM_THRESHOLD: 2**31 - 1, TOP_PAD: 2**26, MMAP_THRESHOLD: 2**30}
USUAL = {TRIM_THRESHOLD: 2**26, TOP_PAD: 2**17, MMAP_THRESHOLD: 2**25}  # where glibc's own adjustment ends


@contextlib.contextmanager
def fastest_attention(model: nn.Module, device: torch.device, dtype: torch.dtype) -> Iterator[None]:
    """In bfloat16 on a CPU, timm's two plain products take about half the time of torch's fused kernel."""
    fused_is_slow = device.type == "cpu" and dtype == torch.bfloat16
    layers: list[Any] = [layer for layer in model.modules() if fused_is_slow and getattr(layer, "fused_attn", False)]
    for layer in layers:
        layer.fused_attn = False
    try:
        yield
    finally:
        for layer in layers:
            layer.fused_attn = True


@contextlib.contextmanager
def keeping_freed_memory(device: torch.device) -> Iterator[None]:
    """glibc gives each batch's activations back to the kernel, which must then clear their pages for the next."""
    if device.type != "cpu" or platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    for parameter, value in KEEPING.items():
        libc.mallopt(parameter, value)
    try:
        yield
    finally:
        for parameter, value in USUAL.items():
            libc.mallopt(parameter, value)
        libc.malloc_trim(0)
