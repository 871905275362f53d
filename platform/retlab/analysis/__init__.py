"""Looking inside a ViT: the RetMAE paper's analyses, as sums that are gathered a block of photographs at a time."""
