"""The collectives that training needs. Each is the identity in a single process."""

import functools
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def gather(local: Tensor) -> Tensor:
    """[n, ...] on each worker to [workers * n, ...] on all, with gradients."""
    return local if world_size() == 1 else _Gather.apply(local)


def gather_objects(local: Any) -> list[Any]:
    everyones = [local] * world_size()
    if world_size() > 1:
        dist.all_gather_object(everyones, local)
    return everyones


def mean_over_workers(local: Tensor) -> Tensor:
    if world_size() > 1:
        dist.all_reduce(local)
    return local / world_size()


def mean_in_rank_order(_: object, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
    """A DDP hook whose rounding doesn't depend on a gradient's place in its bucket, as a ring's does.

    DDP regroups the buckets after its first step, so with three workers a resumed run would drift from the original.
    """
    local, workers = bucket.buffer(), world_size()
    padded = torch.nn.functional.pad(local, (0, -len(local) % workers))
    shares = torch.empty_like(padded)
    dist.all_to_all_single(shares, padded)  # this worker's slice, from each worker
    dist.all_gather(list(padded.chunk(workers)), functools.reduce(torch.add, shares.chunk(workers)) / workers)
    done: torch.futures.Future[Tensor] = torch.futures.Future()
    done.set_result(padded[: len(local)].clone())
    return done


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, local: Tensor) -> Tensor:
        parts = [torch.empty_like(local) for _ in range(world_size())]
        dist.all_gather(parts, local.contiguous())
        return torch.cat(parts)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Tensor:
        total = gradients[0].clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total)  # every worker's loss depends on these rows
        return total.chunk(world_size())[rank()]
