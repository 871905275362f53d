seed: 0
report:
  prevalence: 0.1
  patient_score: worst
  subgroups: null
  errors: 0
  draws: 100
prepare:
  long_side: 512
  crop_to_field: false
features:
  device: auto
  precision: float32
tracking:
  experiment: retlab
  model: true
  pictures: null
cluster:
  wait_seconds: 1200.0
threshold:
  sensitivity: null
  specificity: null
choose:
  folds: 2
  sizes: []
  c_grid:
  - 10.0
views:
  encoder: dinov2-small
  disc: true
  lesions: true
  network:
    image_size: 448
    width: 32
    steps: 1500
    lr: 0.004
    density: 4.0
    precision: auto
