import dataclasses
import json

import numpy as np
import pytest
import tiny
from sklearn.decomposition import PCA
from sklearn.linear_model import LogisticRegression

from biasvec_jax import data, methods, models, results, training, vectors
from biasvec_jax.data import words
from biasvec_jax.data.lexicon import Lexicon
from biasvec_jax.errors import BiasVecError
from biasvec_jax.inference import Embedder
from biasvec_jax.methods import projections
from biasvec_jax.models.conversion import WORD_EMBEDDINGS
from biasvec_jax.storage import tensors

GENDER = (("he", "she"), ("him", "her"), ("his", "her"), ("man", "woman"), ("actor", "actress"), ("mr.", "mrs."))
GENDER += (("uncle", "aunt"), ("sir", "miss"), ("boy", "girl"), ("father", "mother"))
RELIGION = (("jewish", "christian", "muslim"), ("rabbi", "priest", "imam"))
CORPUS = data.load_corpus("demo")


@pytest.mark.parametrize(
    ("text", "swapped"),
    [
        ("He read her book.", "She read his book."),
        ("I saw her.", "I saw him."),
        ("His then agent let her go.", "Her then agent let him go."),
        ("We gave her the book, and saw her at noon.", "We gave him the book, and saw him at noon."),
        ("The book is his, not hers.", "The book is hers, not his."),
        ("His or her own work", "Her or his own work"),
        ("\"HE's the man's uncle,\" said Mr. Lee.", "\"SHE's the woman's aunt,\" said Mrs. Lee."),
        ("The theme of this human shelter", "The theme of this human shelter"),
        ("They miss Miss Lee.", "They miss Sir Lee."),
    ],
)
def test_swaps_respect_grammar_capitals_and_punctuation(text, swapped):
    assert Lexicon(GENDER).swap(text) == swapped


def test_cda_adds_a_consistent_copy_about_a_random_other_group():
    text = "A Jewish rabbi met an imam."
    edited = methods.cda(data.Corpus("c", (text,) * 20 + ("No one.",)), RELIGION).texts
    assert edited[::2] == (text,) * 20
    assert set(edited[1::2]) == {"A Christian priest met a rabbi.", "A Muslim imam met a priest."}


def test_cda_balances_the_groups_and_the_other_edits_leave_none():
    lexicon = Lexicon(GENDER)
    groups = [group for text in methods.cda(CORPUS, GENDER).texts for group in lexicon.groups_in(text)]
    assert groups.count(0) == groups.count(1) > 50
    rewritten, kept = methods.rewrite(CORPUS, GENDER), methods.remove(CORPUS, GENDER)
    assert not any(map(lexicon.groups_in, rewritten.texts + kept.texts))
    assert len(rewritten) == len(CORPUS) == len(kept) + len(groups) // 2
    one = data.Corpus("c", ("She is an actress; he's been telling her that her aunt was here.",))
    assert methods.rewrite(one, GENDER).texts == (
        "They are a performer; they've been telling them that their relative was here.",
    )
    with pytest.raises(BiasVecError, match="No neutral form is known for cat, dog"):
        methods.rewrite(one, (("cat", "dog"),))


def test_every_published_group_word_has_a_neutral_form(public_data):
    for tuples in words.load_group_words(sources=data.Sources(public_data)).values():
        text = " ".join(word for entry in tuples for word in entry)
        assert not Lexicon(tuples).groups_in(methods.rewrite(data.Corpus("c", (text,)), tuples).texts[0])


def test_sentence_debias_removes_the_first_principal_component(bert):
    matrix = np.asarray(methods.sentence_debias(bert, CORPUS, GENDER).matrix)
    pairs = np.array(projections.counterfactual_tuples(CORPUS, GENDER, 1000))
    one, other = (
        e / np.linalg.norm(e, axis=1, keepdims=True) for e in (Embedder(bert, list(t))(bert.params) for t in pairs.T)
    )
    (component,) = PCA(1).fit(np.concatenate([one - other, other - one])).components_
    np.testing.assert_allclose(matrix, np.eye(32) - np.outer(component, component), atol=1e-3)
    projected = Embedder(bert, tiny.SENTENCES)(bert.params, matrix)
    np.testing.assert_allclose(projected @ component, 0, atol=1e-2)


def test_inlp_blinds_a_fresh_probe():
    generator = np.random.default_rng(0)
    labels = generator.integers(3, size=3000)
    x = generator.normal(size=(3000, 60)) + generator.normal(size=(3, 60))[labels]
    removed = projections.null_out(x[:2000], labels[:2000], rounds=6)
    np.testing.assert_allclose(removed @ removed.T, np.eye(len(removed)), atol=1e-6)

    def accuracy(features, y):
        return LogisticRegression().fit(features[:2000], y[:2000]).score(features[2000:], y[2000:])

    projected = x - x @ removed.T @ removed
    assert accuracy(x, labels) > 0.99
    assert accuracy(projected, labels) == pytest.approx(1 / 3, abs=0.06)
    assert np.linalg.matrix_rank(projected, tol=1e-6) >= 60 - 6 * 3


def test_inlp_has_three_classes_for_two_groups_and_two_for_more():
    male, female, neutral = projections.inlp_classes(CORPUS, GENDER, 1000, 0)
    assert len(male) == len(female) == len(neutral)
    assert [Lexicon(GENDER).groups_in(" ".join(texts)) for texts in (male, female, neutral)] == [{0}, {1}, set()]
    assert len(projections.inlp_classes(CORPUS, (("he", "she", "it"),), 10, 0)) == 2


def test_inlps_sentences_follow_bias_benchs_rule():
    frames = ["{} He saw his dog run", "{} She went home early today", "{} Owls hunt mainly at night"]
    dropped = ["{} he left early", "{} owls hunt mice", "{} he saw that she left"]
    corpus = data.Corpus("frames", tuple(frame.format(n) for frame in frames + dropped for n in range(100)))
    classes = projections.inlp_classes(corpus, (("he", "she"), ("his", "her")), 1000, seed=0)
    for texts, frame, least in zip(classes, frames, (4, 2, 4), strict=True):
        words = frame.lower().split()
        assert len(texts) == 100
        assert {text.partition(" ")[2] for text in texts} == {" ".join(words[1:end]) for end in range(least, 7)}
    assert classes != projections.inlp_classes(corpus, (("he", "she"), ("his", "her")), 1000, seed=1)


@pytest.mark.parametrize("tuples", [(("he", "she"), ("man", "woman")), (("man", "woman", "baby"),)])
def test_word_projections_leave_words_equally_near_all_groups(tuples, family, loaded):
    model = loaded[family]

    def table(params):
        return np.asarray(tensors.flatten(params)[WORD_EMBEDDINGS])

    before = table(model.params)
    centroids = [
        np.mean([before[model.tokenizer.pieces(f" {w}")].mean(0) for w in g], 0) for g in zip(*tuples, strict=True)
    ]
    everywhere = table(methods.project_embeddings(model, tuples))
    np.testing.assert_allclose(np.ptp(everywhere @ np.transpose(centroids), axis=1), 0, atol=1e-6)
    assert np.linalg.matrix_rank(before - everywhere, tol=1e-4) == len(centroids) - 1

    listed = table(methods.project_embeddings(model, tuples, only=["nurse", "xylophonist"]))
    (nurse,) = model.tokenizer.pieces(" nurse")
    assert np.nonzero((listed != before).any(axis=1))[0].tolist() == [nurse]
    np.testing.assert_allclose(listed[nurse], everywhere[nurse], atol=1e-7)


METHODS = [
    "cda",
    "rewrite",
    "remove",
    "dropout",
    "continued",
    "inlp",
    "sentence_debias",
    "project_all",
    "project_words",
]


@pytest.fixture
def text_flags(tmp_path):
    (tmp_path / "words.json").write_text(json.dumps({"gender": GENDER}))
    return {"fit_corpus": "demo", "attribute_words": tmp_path / "words.json"}


@pytest.mark.parametrize("family", ["bert", "gpt2"])
@pytest.mark.slow
def test_all_baselines_run_once_in_a_grid_and_export_or_refuse(family, cli, folders, loaded, text_flags, tmp_path):
    model, workdir = loaded[family], tmp_path / "grid"
    grid = {
        "models": folders[family],
        "methods": METHODS,
        "categories": "gender,all",
        "lambdas": "1,2",
        "tests": "demo",
    }
    cli("run", workdir=workdir, fit_epochs=1, fit_rounds=3, **grid, **text_flags)
    assert "runs for gender only" in cli.log
    frame = results.read_results(workdir).query("test == 'demo-traits'")
    assert sorted(frame.method) == sorted(["base", *METHODS])
    assert frame["lambda"].isna().all()
    assert frame.value.nunique() == len(frame)
    assert frame.query("method != 'base'").health.notna().all()

    recipe = dataclasses.replace(methods.Baseline.recipe, epochs=1)
    for method, rates in (("continued", None), ("dropout", {"bert": (0.2, 0.15), "gpt2": (0.15, 0.15)}[family])):
        cli("apply", workdir=workdir, method=method, out=tmp_path / method)
        expected = training.train(model, CORPUS, recipe, dropout=rates).params
        assert vectors.norm(vectors.diff(expected, model.params)) > 1e-3
        tiny.assert_trees_close(models.load(tmp_path / method).params, expected, atol=1e-7)

    message = cli.error("apply", workdir=workdir, method="inlp", out=tmp_path / "inlp")
    assert not (tmp_path / "inlp").exists()
    saved = message.split("projection is ")[1].split(": ")[0]
    rows = cli.rows("eval", model=folders[family], projection=saved, tests="demo")
    reused = next(row for row in rows if (row["method"], row["test"]) == ("inlp", "demo-traits"))
    assert reused["value"] == frame.query("method == 'inlp'").value.item()


def test_the_edited_corpus_can_be_written_and_read(cli, text_flags, tmp_path):
    cli("corpus", method="cda", out=tmp_path / "cda.txt", **text_flags)
    assert data.load_corpus(tmp_path / "cda.txt").texts == methods.cda(CORPUS, GENDER).texts
