"""Metrics, intervals, tests and calibration. Nothing here imports torch."""
