# The settings that only protect the starting features, on the small model. The study's arms start from them.
model:
  encoder: dinov2-small
  decoder_depth: 2
  decoder_width: 192
  decoder_heads: 3
loss:
  bound: infonce
  aux_weight: 0.1
optimizer:
  lr: 3.0e-5
  head_lr: 1.0e-3
  layer_decay: 0.8
  freeze_encoder: 0.15
train:
  epochs: 4
  batch_size: 64
  checkpoint_every: 25
