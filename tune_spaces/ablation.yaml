# The RetMAE paper's table 4: each term off, and on at the paper's weight.
search:
  seeds: [0, 1, 2]
grid:
  loss.aux_weight: [0, 0.01]
  loss.hmi_weight: [0, 0.1]
