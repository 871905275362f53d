# `small` in small: the tiny ViT learns from all four terms, and is then joined to the views.
extends: demo
model:
  mask_ratio: 0.25
augment: {min_scale: 0.8, brightness: 0.15, contrast: 0.15, saturation: 0.15}
loss:
  standardise_pairs: true
  lesions_weight: 1
  start_views_weight: 2
optimizer:
  lr: 1.0e-4  # at the rate of `demo`, these terms make the features collapse
  head_lr: 2.0e-3
train:
  epochs: 10
views:
  join: true
  textures: true
  lesion_steps: 250
  lesion_width: 12
  features: 128
