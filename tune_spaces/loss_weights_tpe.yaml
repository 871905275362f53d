# Both loss weights and the encoder's rate.
search:
  trials: 40
  early_stopping: true
tpe:
  loss.hmi_weight: {low: 0.001, high: 3, log: true}
  loss.aux_weight: {low: 0.001, high: 3, log: true}
  optimizer.lr: {low: 3.0e-6, high: 3.0e-4, log: true}
