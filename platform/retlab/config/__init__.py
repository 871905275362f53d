"""Strict settings, and the recipes that fill them."""
