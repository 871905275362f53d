# `small` for a cluster: the paper's ViT-B and decoder, in batches that several GPUs can share.
extends: small
model:
  encoder: dinov2-base
  decoder_depth: 8
  decoder_width: 512
  decoder_heads: 16
train:
  batch_size: 256
  checkpoint_every: 500
