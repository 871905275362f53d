"""The study of whether pre-training helps, and the two papers' tables."""
