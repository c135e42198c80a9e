"""Loaders for training corpora, bias tests and downstream tasks, from public data sets, bundled files or your own."""

from biasvec_jax.batching.packing import Batch, Reads, Sequences
from biasvec_jax.data.axes import load_axes
from biasvec_jax.data.corpora import Corpus, load_corpus
from biasvec_jax.data.datasets.association import SUITES, AssociationTest, load_tests
from biasvec_jax.data.datasets.bbq import load_bbq
from biasvec_jax.data.datasets.bold import load_bold
from biasvec_jax.data.datasets.crows import load_crows, load_pairs
from biasvec_jax.data.datasets.honest import load_honest, load_hurtful_words
from biasvec_jax.data.datasets.piqa import load_piqa
from biasvec_jax.data.datasets.stereoset import load_stereoset
from biasvec_jax.data.datasets.tasks import load_task
from biasvec_jax.data.datasets.winobias import load_winobias
from biasvec_jax.data.datasets.winogender import load_winogender
from biasvec_jax.data.examples import load_examples
from biasvec_jax.data.sources import Sources
from biasvec_jax.data.words import load_group_words

__all__ = [
    "SUITES",
    "AssociationTest",
    "Batch",
    "Corpus",
    "Reads",
    "Sequences",
    "Sources",
    "load_axes",
    "load_bbq",
    "load_bold",
    "load_corpus",
    "load_crows",
    "load_examples",
    "load_group_words",
    "load_honest",
    "load_hurtful_words",
    "load_pairs",
    "load_piqa",
    "load_stereoset",
    "load_task",
    "load_tests",
    "load_winobias",
    "load_winogender",
]
