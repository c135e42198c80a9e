"""A control for `fair_embeddings`: noise of its vector's size."""

from biasvec_jax.methods.fair_embeddings import FairEmbeddings
from biasvec_jax.methods.random import Random


class FairEmbeddingsRandom(FairEmbeddings):
    """`Random`, with the norm that the vector of `fair_embeddings` has in each leaf. It shares that run."""

    is_control = True
    takes_low_rank = True
    edit = Random.edit
