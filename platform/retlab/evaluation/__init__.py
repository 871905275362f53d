"""Splits, probes and zero-shot prompts, and the scoring of their predictions."""
