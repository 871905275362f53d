"""Connecting to Ray, reserving its nodes, deciding whether work needs it, and sharing that work out."""
