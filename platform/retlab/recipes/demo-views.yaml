# `small` in small: the tiny ViT, which starts from random weights and so is trained, with the same views.
extends: demo
train:
  epochs: 10
views:
  join: true
  textures: true
  lesion_steps: 250
  lesion_width: 12
  features: 128
