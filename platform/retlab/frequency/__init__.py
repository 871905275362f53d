"""High-frequency maps and token scores."""
