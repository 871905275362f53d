"""RetMAE: the model, its schedules and one training step."""
