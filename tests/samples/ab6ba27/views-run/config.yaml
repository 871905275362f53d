seed: 0
prepare:
  long_side: 512
  crop_to_field: false
model:
  encoder: timm:vit_tiny_patch16_224
  pretrained: false
  encoder_args:
    patch_size: 8
    embed_dim: 8
    depth: 2
    num_heads: 1
  image_size: 32
  mask_ratio: 0.8
  decoder_depth: 1
  decoder_width: 8
  decoder_heads: 2
  critic_width: 8
augment:
  rotation: 10.0
  min_scale: 0.2
  max_aspect: 1.3333333333333333
  flip: 0.5
  brightness: 0.3
  contrast: 0.3
  saturation: 0.3
frequency:
  cutoff: 14.047
  order: 2
  fov_threshold: 0.0869
  fov_sigma: 10.1332
  boundary: 0.6701
  blur_sigma: 0.5185
  blur_radius: 1
  ratio: 0.25
lesions:
  file: null
  kinds: {}
loss:
  reconstruction_weight: 1.0
  hmi_weight: 0.1
  hmi_start: 0.4
  teacher_momentum: 0.994
  aux_weight: 0.0
  aux_encoder: start
  aux_image_size: null
  aux_form: mine
  patch_weight: 0.0
  blocks_weight: 0.0
  blocks_share: 0.75
  lesions_weight: 0.0
  lesions_share: 0.5
  teachers: {}
  bound: infonce
  standardise_pairs: false
  normalise_targets: true
  custom: {}
optimizer:
  lr: 0.002
  head_lr: null
  layer_decay: 1.0
  freeze_encoder: 0.0
  warmup: 0.1
  first_lr_factor: 0.0033333333333333335
  last_lr_factor: 0.03333333333333333
  first_weight_decay: 1.0e-05
  last_weight_decay: 0.01
  clip_norm: 3.0
train:
  epochs: 10
  steps: 4
  use_held_out: false
  data_fraction: 1.0
  oversampling: 1
  batch_size: 8
  accumulation: 1
  gpu_memory: null
  workers: 1
  cpus_per_worker: null
  device: auto
  precision: float32
  views_on_device: false
  compile: false
  checkpoint_every: 2
  keep_checkpoints: 2
  probes: 4
  max_failures: 3
  max_bad_steps: 10
export:
  ema: false
  blend: 0.0
  other_blends: []
views:
  join: true
  textures: true
  train_vit: true
  lesion_steps: 10
  lesion_width: 4
  features: 16
tracking:
  experiment: retlab
  pictures: null
cluster:
  wait_seconds: 1200.0
