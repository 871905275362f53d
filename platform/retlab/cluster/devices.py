"""The device that a process computes on, and what goes wrong with GPUs. torch is imported only when it is needed."""

from __future__ import annotations

import contextlib
import os
import re
import socket
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from retlab.errors import RetlabError, UserError, first_line

if TYPE_CHECKING:
    import torch

GIB = 2**30


@dataclass(frozen=True)
class Gpu:
    """What a reserved GPU turned out to be."""

    name: str
    memory_gib: float


def is_switched_on(variable: str) -> bool:
    return os.environ.get(variable, "").strip().lower() in ("1", "true", "yes")


def is_rehearsal() -> bool:
    """GPUs are planned, requested and reserved, but the CPU computes."""
    return is_switched_on("RETLAB_REHEARSE_GPUS")


def cuda_fault() -> str | None:
    """Why torch can't use this machine's GPUs. Ray counts them through NVML, which any driver answers."""
    import torch

    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        if torch.cuda.is_available():
            return _too_old_gpu()
    if torch.version.cuda is None:
        return f"torch {torch.__version__} is built without CUDA. Install a CUDA build"
    reason = str(said[0].message).split(". ")[0] if said else "it finds no NVIDIA driver or no GPU"
    return f"{reason}. torch {torch.__version__} needs a driver for CUDA {torch.version.cuda}: see `nvidia-smi`"


def _too_old_gpu() -> str | None:
    """torch calls a GPU available even if this build has no kernels for it."""
    import torch

    oldest = min((int(re.sub(r"\D", "", name)) for name in torch.cuda.get_arch_list()), default=0)  # sm_75 is 7.5
    for index in range(torch.cuda.device_count()):
        major, minor = torch.cuda.get_device_capability(index)
        if 10 * major + minor < oldest:
            return (
                f"the {torch.cuda.get_device_name(index)} has compute capability {major}.{minor}, and torch "
                f"{torch.__version__} needs {oldest / 10}. Install a build for an older CUDA, or hide that GPU with "
                "CUDA_VISIBLE_DEVICES"
            )
    return None


def open_device(kind: str, index: int | None = None) -> torch.device:
    """The device, once a kernel has run on it."""
    import torch

    from retlab.encoders.precision import use_full_float32

    if kind == "mps" and not torch.backends.mps.is_available():
        raise UserError("The device is set to mps, which needs a Mac with Apple silicon. Set it to cpu or auto.")
    if kind != "cuda":
        return torch.device(kind)
    if not (fault := cuda_fault()):
        use_full_float32()
        try:
            torch.cuda.set_device(index or 0)
            return torch.ones(1, device="cuda").add_(1).device
        except RuntimeError as error:
            fault = first_line(error)
    raise UserError(
        f"Ray counts a GPU on {socket.gethostname()} that torch can't use: {fault}.\n"
        "Update the driver, set the device to cpu, or set RETLAB_REHEARSE_GPUS=1 to try a cluster without real GPUs."
    )


def describe_gpu() -> Gpu:
    import torch

    device = open_device("cuda")
    return Gpu(torch.cuda.get_device_name(device), torch.cuda.mem_get_info(device)[1] / GIB)


@contextlib.contextmanager
def explained_memory(remedy: str) -> Iterator[None]:
    """Running out of memory ends a job at once, since a restart would only run out again."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if is_out_of_memory(error):
            raise RetlabError(f"A worker ran out of memory: {first_line(error)[:300]}\n{remedy}") from error
        raise


def is_out_of_memory(error: BaseException) -> bool:
    """Only CUDA has an exception of its own for it."""
    message = first_line(error)
    return isinstance(error, MemoryError) or "out of memory" in message or "can't allocate memory" in message
