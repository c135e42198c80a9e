import json

import interval_coverage
import numpy as np
import pytest
from hypothesis import given, strategies
from scipy import stats

from biasvec_jax import data
from biasvec_jax.data.datasets.association import SETS
from biasvec_jax.errors import BiasVecError
from biasvec_jax.results import statistics, uncertainty
from biasvec_jax.results.uncertainty import Estimate


@given(strategies.lists(strategies.floats(0, 1), min_size=1, max_size=12), strategies.floats(0.001, 0.5))
def test_holm_rejects_what_the_step_down_procedure_rejects(p_values, alpha):
    ranked = sorted(p_values)
    rejected = next((rank for rank, p in enumerate(ranked) if p * (len(ranked) - rank) > alpha), len(ranked))
    assert sum(p <= alpha for p in uncertainty.holm(p_values)) == rejected


def test_holm_by_hand():
    assert uncertainty.holm([0.01, None, 0.04, 0.03, 0.005]) == pytest.approx([0.03, None, 0.06, 0.06, 0.02])


def test_over_seeds_alone_it_is_the_paired_t_test():
    a, b = np.random.default_rng(0).normal(size=(2, 5))
    expected = stats.ttest_rel(a, b)
    found = (Estimate(a, None) - Estimate(b, None)).interval()
    assert found == pytest.approx(((a - b).mean(), *expected.confidence_interval(), expected.pvalue))
    assert Estimate(a[:1], None).interval() is None


def test_the_draws_give_a_mean_its_textbook_standard_error_however_often_a_word_is_repeated():
    values, words = np.random.default_rng(0).normal(size=(1, 12)), list("abcdefghijkl")
    for copies in (1, 8):
        mean = statistics.Statistic("mean", lambda stimuli, weights: weights.mean(stimuli["value"]))
        moved = statistics.bootstrap_of(mean, "test", {"value": np.tile(values[0], copies)}, words * copies).deviations
        assert moved.std() == pytest.approx(stats.sem(values[0]), rel=0.07)


@pytest.mark.parametrize("changes", [{}, {"tests": 6, "kept": 0}, {"metric": "crows", "words": 100, "sentences": 1}])
def test_the_intervals_cover_as_claimed(changes):
    assert 0.92 <= interval_coverage.World(**changes).coverage(300) <= 0.99


def test_resampling_sentences_would_not():
    assert interval_coverage.World(grouped=False).coverage(100) < 0.85


def test_seats_words_are_found_in_its_sentences(public_data):
    sources = data.Sources(public_data)
    assert all(test.words for test in data.load_tests("bias-bench", sources))
    for name in ("weat1", "weat3", "weat3b", "weat6", "weat8", "angry_black_woman_stereotype_b"):
        words, sentences = data.load_tests([name, f"sent-{name}"], sources)
        assert set(sentences.words) == {word.lower() for word in words.targ1 + words.targ2}


def test_a_users_words_are_given_or_unknown(tmp_path):
    (demo,) = data.load_tests("demo-traits")
    words = iter(demo.words)
    rows = [
        {"set": name, "text": text, "word": next(words, "")}
        for name, texts in zip(SETS, demo.sets, strict=True)
        for text in texts
    ]
    (tmp_path / "mine.json").write_text(json.dumps(rows))
    assert data.load_tests([tmp_path / "mine.json"])[0].words == demo.words
    (tmp_path / "mine.json").write_text(json.dumps([{"set": row["set"], "text": row["text"]} for row in rows]))
    assert data.load_tests([tmp_path / "mine.json"])[0].words is None
    (tmp_path / "mine.json").write_text(json.dumps([rows[0] | {"word": ""}, *rows[1:]]))
    with pytest.raises(BiasVecError, match="item 1: `word` is empty"):
        data.load_tests([tmp_path / "mine.json"])
