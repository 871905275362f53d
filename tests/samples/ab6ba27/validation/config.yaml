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
