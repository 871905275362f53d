seed: 0
lesions:
  file: null
  kinds: {}
network:
  image_size: 96
  width: 4
  steps: 3
  lr: 0.004
  density: 4.0
  precision: float32
prepare:
  long_side: 512
  crop_to_field: false
cluster:
  wait_seconds: 1200.0
