"""Stores results, and reads them back as rows of a table. This package does not import JAX."""

from biasvec_jax.results.study import read_results

__all__ = ["read_results"]
