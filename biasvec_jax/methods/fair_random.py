"""A control for `fair`: noise of its vector's size."""

from biasvec_jax.methods.fair import Fair
from biasvec_jax.methods.random import Random


class FairRandom(Fair):
    """`Random`, with the fair vector's norm in each leaf. It shares the run of `fair`."""

    is_control = True
    takes_low_rank = True
    edit = Random.edit
