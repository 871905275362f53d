"""The fastest number format that a device has."""

from __future__ import annotations

import torch

from retlab.config.section import FeaturePrecision

DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32, "int8": torch.int8}
CPU_BFLOAT16_FLAGS = ("avx512_bf16", "amx_bf16", "bf16")


def choose_dtype(precision: FeaturePrecision, device: torch.device) -> torch.dtype:
    """`auto` avoids emulated bfloat16, which is slower than float32."""
    if precision != "auto":
        return DTYPES[precision]
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
    if device.type == "mps":
        return torch.float32
    return torch.bfloat16 if cpu_has_bfloat16() else torch.float32


def cpu_has_bfloat16() -> bool:
    capabilities = torch.cpu.get_capabilities()
    return torch.backends.mkldnn.is_available() and any(capabilities.get(flag) for flag in CPU_BFLOAT16_FLAGS)


def use_full_float32() -> None:
    """For this process. By default, a GPU rounds the inputs of float32 convolutions to TF32's ten bits."""
    torch.backends.cudnn.allow_tf32 = False


def autocast(device: torch.device, dtype: torch.dtype) -> torch.autocast:
    if device.type == "cuda":
        use_full_float32()  # for a model that the user has put on a GPU
    is_half = dtype in (torch.bfloat16, torch.float16)
    return torch.autocast(device.type, dtype if is_half else None, enabled=is_half)
