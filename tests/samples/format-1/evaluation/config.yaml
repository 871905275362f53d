prepare:
  long_side: 512
  crop_to_field: false
features:
  pooling: null
  projected: false
  image_size: null
  device: auto
  precision: float32
seed: 0
splits:
  folds: 5
  validation: 0.2
  score_on: test
probe:
  c_grid:
  - 0.0001
  - 0.001
  - 0.01
  - 0.1
  - 1.0
  - 10.0
  - 100.0
  specificity: null
  views: 0
finetune:
  epochs: 20
  patience: 5
  batch_size: 16
  lora_rank: 0
  lr: null
  head_lr: 0.0001
  layer_decay: 0.8
  weight_decay: 0.05
  balance: true
  workers: 1
augment:
  rotation: 10.0
  min_scale: 0.8
  max_aspect: 1.3333333333333333
  flip: 0.5
  brightness: 0.3
  contrast: 0.3
  saturation: 0.3
few_shot:
  fractions:
  - 0.05
  - 0.1
  - 0.2
  per_class: []
  seeds: 5
zero_shot:
  prompts: null
report:
  draws: 200
  subgroups: []
tracking:
  experiment: retlab
  predictions: false
