"""The Bias Vector method in JAX: train on stereotypes, subtract the change, measure what that did.

The public interface is what the subpackages list in `__all__`, with `settings`, `tuning` and `errors`:

    from biasvec_jax import data, inference, methods, metrics, models, training, vectors
"""
