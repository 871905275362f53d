"""Fitted models: their folders, predictions, heat maps and exports."""
