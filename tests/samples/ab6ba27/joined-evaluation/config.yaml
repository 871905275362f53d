prepare:
  long_side: 512
  crop_to_field: false
features:
  image_size: null
  pooling: null
  readout: null
  projected: false
  device: auto
  precision: float32
cluster:
  wait_seconds: 1200.0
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
segment:
  steps: null
  batch_size: 8
  tile: 96
  lr: 0.006
  channels: 16
  field_width: null
  random_weights: true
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
knn:
  neighbours: 20
  temperature: 0.07
attentive:
  queries: 4
  epochs: 10
  lr: 0.003
  weight_decay: 0.1
adapters:
  clip_weight: 0.2
  tip_alpha:
  - 1.0
  - 0.3
  - 3.0
  - 10.0
  - 30.0
  tip_beta:
  - 5.0
  - 1.0
  - 15.0
  - 40.0
  fundus_weight: 1.0
  steps: 100
  lr: 0.001
  prompt_steps: 30
  prompt_lr: 0.02
shift:
  kinds: []
  strengths:
  - 1
  - 2
  - 3
report:
  draws: 100
  subgroups: []
  vector_scaling: false
  abstention: false
tracking:
  experiment: retlab
  predictions: false
