import numpy as np
import pytest
import torch

from retlab.benchmarks.timing import threads
from retlab.encoders.fast_cpu import fastest_attention, keeping_freed_memory
from support.models import build_trainer, tiny_vit

CPU = torch.device("cpu")


def test_plain_attention_gives_the_fused_features_and_is_undone():
    vit, images = build_trainer().model.encoder, torch.randn(4, 3, 32, 32)
    fused = vit(images)
    with fastest_attention(vit, CPU, torch.bfloat16):
        assert not any(block.attn.fused_attn for block in vit.blocks)
        torch.testing.assert_close(vit(images), fused)
    with fastest_attention(vit, CPU, torch.float32):
        assert all(block.attn.fused_attn for block in vit.blocks)


def test_memory_that_was_taken_meanwhile_stays_whole():
    with keeping_freed_memory(CPU):
        kept = [np.full(2**23, number) for number in range(4)][::2]
    assert [(array.min(), array.max()) for array in kept] == [(0, 0), (2, 2)]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int8])
def test_cores_that_work_side_by_side_give_one_cores_features(dtype):
    encoder = tiny_vit(224, patch_size=56, embed_dim=256, depth=1)
    pixels = np.random.default_rng(0).integers(0, 256, (7, 224, 224, 3), np.uint8)
    with threads(1):
        alone = encoder.embed_pixels(pixels, dtype)
    with threads(2):
        np.testing.assert_array_equal(encoder.embed_pixels(pixels, dtype), alone)
        assert torch.get_num_threads() == 2
    assert encoder.model.blocks[0].attn.fused_attn
