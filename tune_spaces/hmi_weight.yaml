# HighFreqMI's weight, λ, in the default recipe. At 0 the other three terms remain.
set:
  train.epochs: 1
grid:
  loss.hmi_weight: [0, 0.01, 0.1, 1]
