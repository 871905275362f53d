# The eight values of the RetMAE paper's table 5, by Dice against vessel or lesion masks.
search:
  objective: dice
  trials: 10000
tpe:
  frequency.cutoff: {low: 2, high: 56, log: true}
  frequency.order: {low: 1, high: 6}
  frequency.fov_threshold: {low: 0.01, high: 0.3}
  frequency.fov_sigma: {low: 1, high: 20}
  frequency.boundary: {low: 0.1, high: 0.99}
  frequency.blur_sigma: {low: 0.2, high: 3}
  frequency.blur_radius: {low: 0, high: 5}
  frequency.ratio: {low: 0.05, high: 0.5}
