"""What all training shares: the supervised loop, and checkpoints."""
