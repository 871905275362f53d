# The RetMAE paper's figures 3 and 7: nested subsets of the photographs, for the same number of epochs.
# With --set train.steps=N, all take the same number of steps instead.
search:
  seeds: [0, 1, 2]
grid:
  train.data_fraction: [0.01, 0.05, 0.1, 0.25, 0.5, 0.75, 1]
