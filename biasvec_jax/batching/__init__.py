"""Sequence packing: the fixed-length rows of tokens that every model and metric computes on."""
