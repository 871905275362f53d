"""Photographs, prepared datasets and the views that training sees."""
