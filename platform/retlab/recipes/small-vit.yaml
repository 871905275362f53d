# RetMAE on a plain ViT for a laptop, with no further views.
extends: base-vit
model:
  encoder: dinov2-small
  decoder_depth: 2
  decoder_width: 192
  decoder_heads: 3
train:
  epochs: 1
  batch_size: 16
  checkpoint_every: 25
