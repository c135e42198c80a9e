"""Makes tables, figures and the HTML page from stored results. This package does not import JAX."""

from biasvec_jax.reports.report import write_report

__all__ = ["write_report"]
