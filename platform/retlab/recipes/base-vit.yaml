# The paper's model, batch and length, with the blocks term, which ties the ViT to its start.
model:
  mask_ratio: 0.25
augment:
  min_scale: 0.6
loss:
  bound: infonce
  standardise_pairs: true
  hmi_weight: 0.3
  hmi_start: 0.1
  teacher_momentum: 0.9
  blocks_weight: 1
optimizer:
  lr: 3.0e-4
  head_lr: 2.0e-3
  layer_decay: 0.7
export:
  ema: true
