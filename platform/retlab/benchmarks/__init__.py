"""Speed, as ratios to plain baselines within one run, and growth with the data."""
