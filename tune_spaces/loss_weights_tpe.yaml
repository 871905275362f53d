# Both loss weights and the encoder's rate.
search:
  trials: 40
  early_stopping: true
tpe:
  loss.hmi_weight: {low: 0.001, high: 3, log: true}
  loss.aux_weight: {low: 0.001, high: 3, log: true}
  optimizer.lr: {low: 1.0e-5, high: 6.0e-4, log: true}
