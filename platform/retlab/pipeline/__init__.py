"""The three calls to Ray: `data` (Ray Data), `train` (Ray Train) and `tune` (Ray Tune).

`workers` and `channel` are the driver's side of `train`. `trials` and `tune_hooks` are what `tune` is given.
"""
