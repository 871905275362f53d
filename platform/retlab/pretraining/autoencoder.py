"""The masked autoencoder on a timm ViT. N is the batch, L all patches, K the chosen ones, R [CLS] and registers."""

from __future__ import annotations

import torch
from timm.layers import PatchEmbed
from timm.layers.pos_embed_sincos import build_sincos2d_pos_embed
from timm.models.vision_transformer import Block, VisionTransformer
from torch import Tensor, nn

from retlab.config.settings import ModelSettings


def can_see_patches_alone(model: nn.Module) -> bool:
    """True for a ViT whose patches meet only in attention. A convolutional stem would leak masked pixels."""
    return isinstance(model, VisionTransformer) and type(model.patch_embed) is PatchEmbed


def from_patches(patches: Tensor, patch_size: int) -> Tensor:
    """The inverse of `to_patches`, for square images."""
    grid = round(patches.shape[1] ** 0.5)
    blocks = patches.reshape(-1, grid, grid, 3, patch_size, patch_size)
    return blocks.permute(0, 1, 4, 2, 5, 3).reshape(-1, grid * patch_size, grid * patch_size, 3)


def patch_statistics(patches: Tensor) -> tuple[Tensor, Tensor]:
    """The mean and standard deviation [N, K, 1] that normalise each target patch."""
    mean = patches.mean(-1, keepdim=True)
    return mean, ((patches - mean).square().mean(-1, keepdim=True) + 1e-6).sqrt()


class PixelDecoder(nn.Module):
    """Predicts the pixels of the masked patches from the tokens of the visible ones."""

    positions: Tensor

    def __init__(self, vit: VisionTransformer, settings: ModelSettings) -> None:
        super().__init__()
        width = settings.decoder_width
        self.embed = nn.Linear(vit.embed_dim, width)
        self.mask_token = nn.Parameter(0.02 * torch.randn(width))
        self.register_buffer("positions", build_sincos2d_pos_embed(vit.patch_embed.grid_size, width), persistent=False)
        self.blocks = nn.Sequential(
            *(Block(width, settings.decoder_heads, qkv_bias=True) for _ in range(settings.decoder_depth))
        )
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, 3 * vit.patch_embed.patch_size[0] ** 2)
        for layer in self.modules():
            if isinstance(layer, nn.Linear):
                nn.init.xavier_uniform_(layer.weight)
                nn.init.zeros_(layer.bias)

    def forward(self, tokens: Tensor, visible: Tensor, masked: Tensor) -> Tensor:
        """Tokens [N, R + K, D] to the pixels of the masked patches [N, L - K, 3 * patch_size²].

        Attention doesn't depend on order, so mask tokens are appended, not put back in their places.
        """
        tokens = self.embed(tokens)
        prefix = tokens.shape[1] - visible.shape[1]
        known = tokens[:, prefix:] + self.positions[visible]
        tokens = self.blocks(torch.cat([tokens[:, :prefix], known, self.mask_token + self.positions[masked]], dim=1))
        pixels: Tensor = self.head(self.norm(tokens[:, -masked.shape[1] :]))
        return pixels
