import dataclasses

import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from biasvec_jax import data, models
from biasvec_jax.batching import packing
from biasvec_jax.models import tokenizer
from biasvec_jax.runtime import randomness
from biasvec_jax.training import token_keys


@given(st.lists(st.lists(st.integers(1, 999), min_size=1, max_size=64), min_size=1, max_size=40), st.integers(1, 5))
def test_every_token_is_packed_once_and_read_where_it_lies_on_its_own_device(sentences, count):
    sequences = packing.Sequences.of(sentences)
    reads = packing.Reads(sequences.owners, sequences.positions, sequences.tokens)
    rows = packing.fill_rows(sequences.lengths, np.arange(len(sentences)), 64)
    layout = packing.Layout(sequences, reads, packing.deal(rows, count))
    batch, slot_of = layout.pack(packing.Shape(layout.most_rows, 64, layout.most_reads))

    unpacked = [batch.tokens[batch.segments == at].tolist() for at in range(len(sentences))]
    assert sorted(unpacked) == sorted(sentences)
    in_rows = batch.segments.reshape(-1, 64)
    assert all(len(set(np.nonzero(in_rows == at)[0])) == 1 for at in range(len(sentences)))
    for packed, expected in ((batch.tokens, sequences.tokens), (batch.positions, sequences.positions)):
        read = np.take_along_axis(packed.reshape(count, -1), batch.slots, axis=1)
        np.testing.assert_array_equal(read.ravel()[slot_of], expected)
    np.testing.assert_array_equal(batch.labels.ravel()[slot_of], sequences.tokens)
    assert np.flatnonzero(batch.used).tolist() == sorted(slot_of)


def test_rows_of_short_sentences_are_nearly_full():
    lengths = np.random.default_rng(0).integers(5, 16, 2000)
    assert lengths.sum() / (64 * len(packing.fill_rows(lengths, np.arange(2000), 64))) > 0.97


@given(st.integers(1, 10**6), st.integers(1, 5))
def test_rounding_up_wastes_a_bounded_share(size, bits):
    assert size <= packing.round_up(size, bits) < size * (1 + 2 ** (1 - bits))


def test_hashed_bits_are_uniform_independent_and_the_same_in_jax():
    bits = randomness.fold("test", np.arange(300)[:, None], np.arange(300))
    draws = randomness.below(bits, 10)
    assert stats.chisquare(np.bincount(draws.ravel())).pvalue > 0.001
    for first, second in [(draws[:-1], draws[1:]), (draws[:, :-1], draws[:, 1:])]:
        assert stats.chisquare(np.bincount((10 * first + second).ravel())).pvalue > 0.001
    np.testing.assert_array_equal(randomness.fold("test", jnp.arange(300)[:, None], jnp.arange(300)), bits)


@pytest.mark.parametrize("paired", [False, True])
def test_a_corpus_in_pieces_gives_what_it_gives_whole(paired, folders, monkeypatch, caplog):
    corpus = data.load_corpus("demo")

    def sentences():
        bert = models.load(folders["bert"])  # A tokenizer gives each warning once.
        twins = bert.tokenizer.encode(corpus.anti) if paired else None
        return token_keys.identify(bert.tokenizer.encode(corpus.texts, truncate=8), twins)

    whole = sentences()
    for module in (packing, tokenizer):
        monkeypatch.setattr(module, "PIECE", 7)
    np.testing.assert_equal(dataclasses.astuple(sentences()), dataclasses.astuple(whole))
    first, second = caplog.messages
    assert first == second and "are cut there" in first
