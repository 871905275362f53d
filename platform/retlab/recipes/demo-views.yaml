# `small` in small: the tiny ViT learns from all four terms, and is then joined to the views.
extends: demo
loss:
  lesions_weight: 1
  start_views_weight: 2
train:
  epochs: 10
views:
  join: true
  textures: true
  lesion_steps: 250
  lesion_width: 12
  features: 128
