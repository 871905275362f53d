# For a laptop or one GPU. In so short a run, training the ViT has gained nothing (docs/results.md), so it is left alone.
extends: small-vit
views:
  join: true
  textures: true
  train_vit: false
  features: 1024
