extends: small-vit
augment: {min_scale: 0.8, brightness: 0.15, contrast: 0.15, saturation: 0.15}
loss:
  hmi_weight: 0.01
  blocks_weight: 0
  lesions_weight: 1
  start_views_weight: 2
train:
  epochs: auto
export: {ema: false}
views:
  join: true
  textures: true
  keep_start: true
  features: 1024
