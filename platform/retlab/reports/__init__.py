"""Figures, pages and terminal output."""
