"""The three calls to Ray: `data` (Ray Data), `train` (Ray Train) and `tune` (Ray Tune)."""
