# For a cluster: the larger ViT is trained at the paper's length, and then gets the views of `small`.
extends: base-vit
views:
  join: true
  textures: true
  features: 1024
