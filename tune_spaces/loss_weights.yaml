# The RetMAE paper's table 13: one weight at a time, and then its default pair.
search:
  seeds: [0, 1, 2]
rows:
  - {loss.hmi_weight: 0, loss.aux_weight: 0}
  - {loss.hmi_weight: 1.0, loss.aux_weight: 0}
  - {loss.hmi_weight: 0.1, loss.aux_weight: 0}
  - {loss.hmi_weight: 0.01, loss.aux_weight: 0}
  - {loss.hmi_weight: 0, loss.aux_weight: 1.0}
  - {loss.hmi_weight: 0, loss.aux_weight: 0.1}
  - {loss.hmi_weight: 0, loss.aux_weight: 0.01}
  - {loss.hmi_weight: 0.1, loss.aux_weight: 0.01}
