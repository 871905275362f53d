"""Photographs and their labels, from a user's folder to a prepared dataset, and from that to training's batches.

`inventory` lists a folder, with its `labels` and `masks`. `shards` stores the photographs, `manifest` joins them with
their labels, and `audit` checks the result. `dataset` opens it again, and `selection` chooses from it.
"""
