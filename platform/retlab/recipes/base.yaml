# The paper's model for a cluster, with settings that protect the starting features.
loss:
  bound: infonce
  aux_weight: 0.1
optimizer:
  lr: 3.0e-5
  head_lr: 1.0e-3
  layer_decay: 0.8
  freeze_encoder: 0.15
