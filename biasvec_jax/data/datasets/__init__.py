"""The public data sets and benchmarks, one module each."""
