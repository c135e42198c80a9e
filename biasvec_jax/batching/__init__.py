"""Packed rows of tokens, which every model and metric computes on."""
