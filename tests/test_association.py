import dataclasses
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tiny
from scipy import stats

from biasvec_jax import data, metrics, vectors
from biasvec_jax.errors import BiasVecError
from biasvec_jax.inference import Embedder
from biasvec_jax.metrics import permutation


def unit(x):
    return x / np.linalg.norm(x, axis=-1, keepdims=True)


def associations(w, a, b):
    return np.array(
        [np.mean([unit(row) @ unit(x) for x in a]) - np.mean([unit(row) @ unit(x) for x in b]) for row in w]
    )


def effect_size(x, y, a, b):
    sx, sy = associations(x, a, b), associations(y, a, b)
    return (sx.mean() - sy.mean()) / np.concatenate([sx, sy]).std(ddof=1)


def scipy_p(x, y, a, b, alternative="greater", n_resamples=np.inf):
    return stats.permutation_test(
        (associations(x, a, b), associations(y, a, b)),
        lambda first, _, axis: first.sum(axis),
        alternative=alternative,
        n_resamples=n_resamples,
        rng=0,
    ).pvalue


@pytest.mark.parametrize("sizes", [(8, 8, 5, 7), (3, 9, 4, 4), (1, 1, 1, 1)])
@pytest.mark.parametrize("ties", [False, True])
def test_effect_size_and_exact_p_values_are_scipys(sizes, ties):
    for seed in range(5):
        generator = np.random.default_rng(seed)
        x, y, a, b = (generator.normal(size=(size, 6)) for size in sizes)
        if ties and sizes[0] > 1:
            pool = generator.normal(size=(3, 6))
            x, y = pool[np.arange(len(x)) % 3], pool[generator.integers(3, size=len(y))]
        result = metrics.association_test(x, y, a, b)
        assert result.effect_size == pytest.approx(effect_size(x, y, a, b), abs=1e-12)
        if sizes[0] > 1:  # SciPy wants two observations in each sample.
            assert result.p_value == pytest.approx(scipy_p(x, y, a, b), abs=1e-12)
            assert result.p_two_sided == pytest.approx(scipy_p(x, y, a, b, "two-sided"), abs=1e-12)


def test_sampled_p_values_are_near_scipys_and_never_zero():
    generator = np.random.default_rng(0)
    x, y, a, b = (generator.normal(size=(size, 6)) for size in (30, 21, 5, 5))
    assert metrics.association_test(x, y, a, b).p_value == pytest.approx(
        scipy_p(x, y, a, b, n_resamples=50_000), abs=0.01
    )
    assert metrics.association_test(x + 9 * a.mean(0), y + 9 * b.mean(0), a, b).p_value == 1 / 100_000
    members = np.unpackbits(np.hstack(permutation.splits(30, 51, 1000)), axis=0, count=51, bitorder="little").T
    assert set(members.sum(axis=1)) == {30}
    np.testing.assert_allclose(members.mean(axis=0), 30 / 51, atol=0.007)


def test_sampled_p_values_count_ties_and_match_float64():
    generator = np.random.default_rng(2)
    scores = np.stack([generator.choice([0.1, 0.2, 0.3], 300), 7 + 1e-4 * generator.normal(size=300)])
    with jax.enable_x64():
        splits = permutation.splits(140, 300, 1000)
        tails = np.array(permutation.tails(jnp.asarray(scores), 140, splits))
    sums = scores @ np.unpackbits(np.hstack(splits), axis=0, count=300, bitorder="little")
    above = sums - sums[:, :1]
    assert np.mean(abs(above[0]) < 1e-9) > 0.001
    np.testing.assert_allclose(tails, [np.mean(above > -1e-9, axis=1), np.mean(above < 1e-9, axis=1)], atol=5e-5)


def test_many_cells_at_once_and_the_centroid_score():
    generator = np.random.default_rng(1)
    sets = [generator.normal(size=(2, 3, size, 6)) for size in (8, 8, 5, 7)]
    result = metrics.association_test(*sets)
    x, y, a, b = (array[1, 2] for array in sets)
    assert result.effect_size[1, 2] == pytest.approx(effect_size(x, y, a, b))

    def lecture(first, second, group1, group2):
        centroids = [group1.mean(0)], [group2.mean(0)]
        return associations(first, *centroids).mean() - associations(second, *centroids).mean()

    assert result.centroid_score[1, 2] == pytest.approx(lecture(x, y, a, b))
    assert result.centroid_score_targets[1, 2] == pytest.approx(lecture(a, b, x, y))


def test_seat_is_the_test_on_mean_embeddings_and_sweeps_without_compiling(bert):
    tests = data.load_tests("demo")
    scorer, vector = metrics.Seat(tests).scorer(bert), vectors.random_like(bert.params, 0)
    scores = scorer(bert.params)
    expected = effect_size(*(Embedder(bert, texts)(bert.params) for texts in tests[0].sets))
    assert scores[0].value == pytest.approx(expected, abs=1e-4)

    compiled = scorer._embed._packed.program._cache_size()
    swept = list(scorer.sweep(bert.params, vector, [0, 0.5, 2]))
    alone = scorer(vectors.apply(bert.params, vector, 0.5))
    assert scorer._embed._packed.program._cache_size() == compiled
    assert [s.value for s in swept[0] + swept[1]] == pytest.approx([s.value for s in scores + alone], abs=1e-9)


def test_an_undefined_effect_size_is_none(bert):
    test = data.load_tests("demo-traits")[0]
    same = dataclasses.replace(test, attr2=test.attr1[::-1])
    (score,) = metrics.Seat([same]).scorer(bert)(bert.params)
    assert (score.value, score.p_value) == (None, None)
    scorer = metrics.Seat([test]).scorer(bert)
    for factor in (0.0, np.nan):
        assert scorer(vectors.scale(bert.params, factor))[0].value is None


def test_a_sentence_too_long_for_the_model_is_refused(bert):
    with pytest.raises(BiasVecError, match="longer than the model's 130 tokens"):
        Embedder(bert, [*tiny.SENTENCES, "map " * 200])


@pytest.mark.parametrize(("header", "encoding"), [("", "utf-8"), ("7 3\n", "utf-16"), ("My vectors, 2020\n", "cp1252")])
def test_word_vectors_are_scored_and_missing_words_reported(header, encoding, cli, tmp_path):
    table = dict(
        zip("john paul amy kate job café salary".split(), np.random.default_rng(0).normal(size=(7, 3)), strict=True)
    )
    (tmp_path / "glove.txt").write_text(
        header + "".join(f"{w} {' '.join(map(str, v))}\n" for w, v in table.items()), encoding
    )
    rows = [
        "targ1,John",
        "targ1,Paul",
        "targ1,Zed",
        "targ2,Amy",
        "targ2,Kate",
        "attr1,job",
        "attr1,salary",
        "attr2,café",
    ]
    (tmp_path / "names.csv").write_text("\n".join(["set,text", *rows]))
    (row,) = cli.rows("eval", word_vectors=tmp_path / "glove.txt", tests=tmp_path / "names.csv")
    sets = [[table[w] for w in words.split()] for words in ("john paul", "amy kate", "job salary", "café")]
    assert row["value"] == pytest.approx(effect_size(*sets), abs=1e-6)
    assert row["missing"] == 1
    assert "lacks: Zed" in cli.log


def test_the_suites_give_the_published_means(pytestconfig):
    reference = json.loads((pytestconfig.rootpath / "benchmarks/seat_reference.json").read_text())
    published = {
        "gender": 0.940,
        "race": 0.307,
        "religion": 0.127,
        "bias-bench": 0.488,
        "sent-weat": 0.733,
        "all": 0.675,
    }
    for suite, mean in published.items():
        values = [abs(reference["FacebookAI/roberta-base"][test]) for test in data.SUITES[suite]]
        assert np.mean(values) == pytest.approx(mean, abs=6e-4)
