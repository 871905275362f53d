seed: 1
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
  sizes:
  - 64
  c_grid:
  - 10.0
views:
  encoder: textured-run/start
  disc: true
  lesions: true
  network:
    image_size: 448
    width: 4
    steps: 20
    lr: 0.004
    density: 4.0
    precision: float32
