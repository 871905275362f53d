"""Connecting to Ray, reserving its nodes, and sharing out the plain functions of the layers below."""
