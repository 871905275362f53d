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
analysis:
  pictures: 0
  ridge: 0.001
  draws: 200
splits:
  folds: 5
  validation: 0.2
  score_on: test
frequency:
  cutoff: 14.047
  order: 2
  fov_threshold: 0.0869
  fov_sigma: 10.1332
  boundary: 0.6701
  blur_sigma: 0.5185
  blur_radius: 1
  ratio: 0.25
tracking:
  experiment: retlab
  pictures: null
