"""How deep each parameter lies, for layer-wise rate decay."""

from __future__ import annotations

import re

from torch import nn

NUMBERED_BLOCK = re.compile(r"(?:[^.]+\.)*?\d+\.(?:blocks\.\d+\.)?")  # blocks.3., layer2.0. or stages.1.blocks.2.


def layers_from_output(model: nn.Module) -> dict[str, int]:
    """By parameter name: 0 for the last numbered block and what follows it, and the most for the embeddings.

    It relies on modules being registered in the order in which they run, as timm, torchvision and open_clip do.
    `timm.optim.param_groups_layer_decay` would give other rates. It needs a timm model's `group_matcher`, which other
    networks and LoRA's wrappers lack, and it makes a layer of its own of a final `fc_norm`.
    """
    blocks: dict[str, None] = {}
    from_input = {}
    for name, _ in model.named_parameters():
        if block := NUMBERED_BLOCK.match(name):
            blocks[block[0]] = None
        from_input[name] = len(blocks)
    return {name: len(blocks) - layer for name, layer in from_input.items()}
