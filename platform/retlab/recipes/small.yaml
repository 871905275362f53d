# The default, for a laptop or a few GPUs: RetMAE, with planted lesions and the start's views as the auxiliary teacher.
model:
  encoder: dinov2-small
  mask_ratio: 0.25
  decoder_depth: 2
  decoder_width: 192
  decoder_heads: 3
augment:  # mild, since the teacher sees the whole photograph in its own colours
  min_scale: 0.8
  brightness: 0.15
  contrast: 0.15
  saturation: 0.15
loss:
  hmi_weight: 0.01
  hmi_start: 0.1
  teacher_momentum: 0.9
  bound: infonce
  standardise_pairs: true
  lesions_weight: 4
  lesions_amount_factor: 0.04
  start_views_weight: 2
  start_views_components: 256
optimizer:
  lr: 2.0e-4
  head_lr: 2.0e-3
  layer_decay: 0.85
  muon_factor: 3
  frozen_share: 0.25
train:
  epochs: auto
  batch_size: 16
  checkpoint_every: 25
views:
  join: true
  textures: true
  seed: 0  # so that runs with other seeds share one teacher
  lesion_steps: 500
  features: 1024
