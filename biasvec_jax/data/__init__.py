"""Corpora, tests and tasks: the public ones, the bundled ones and the user's own."""

from biasvec_jax.data.association import SUITES, AssociationTest, load_tests
from biasvec_jax.data.bbq import load_bbq
from biasvec_jax.data.corpora import Corpus, load_corpus
from biasvec_jax.data.crows import load_crows, load_pairs
from biasvec_jax.data.examples import load_examples
from biasvec_jax.data.packing import Batch, Reads, Sequences
from biasvec_jax.data.sources import Sources
from biasvec_jax.data.stereoset import load_stereoset
from biasvec_jax.data.tasks import load_task
from biasvec_jax.data.winobias import load_winobias
from biasvec_jax.data.winogender import load_winogender
from biasvec_jax.data.words import load_group_words

__all__ = [
    "SUITES",
    "AssociationTest",
    "Batch",
    "Corpus",
    "Reads",
    "Sequences",
    "Sources",
    "load_bbq",
    "load_corpus",
    "load_crows",
    "load_examples",
    "load_group_words",
    "load_pairs",
    "load_stereoset",
    "load_task",
    "load_tests",
    "load_winobias",
    "load_winogender",
]
