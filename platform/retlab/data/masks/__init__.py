"""Masks of vessels and lesions, from a source folder's files to a dataset's annotations.

`pairing` finds each mask's photograph, and `classes` what it marks, both by name. `colours` surveys one file, and
`legends` decides over all files which colours are marks. `reading` stores the masks, for `data.annotations` to read.
"""
