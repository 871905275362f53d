# The joined views on a ViT that is left as it is. It is the quickest gain, and the default recipe's teacher.
extends: small-vit
views:
  join: true
  textures: true
  train_vit: false
  lesion_steps: 500
  features: 1024
