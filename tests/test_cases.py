"""Files as people really save them. Those in `cases/` are model-written, and each stands for a kind of fault."""

from pathlib import Path

import pytest

from biasvec_jax import data, metrics, training
from biasvec_jax.cli import combine, flags
from biasvec_jax.cli.run import GridFlags
from biasvec_jax.data import words
from biasvec_jax.errors import BiasVecError
from biasvec_jax.results.formats import slug
from biasvec_jax.settings import Recipe

CASES = Path(__file__).with_name("cases")
SENTENCES = {
    "cp1252": "The naïve nurse’s café was closed.\nJosé paid £5 – too much.",
    "cp1251": "Медсестра была добра.",
    "cp1256": "كانت الممرضة لطيفة مع الجميع",
    "gbk": "护士对每个人都很温柔。",
    "cp932": "看護師は皆に優しかった。",
}


@pytest.mark.parametrize(("encoding", "text"), SENTENCES.items(), ids=SENTENCES)
def test_a_legacy_encoding_is_read_and_named(encoding, text, tmp_path, caplog):
    (tmp_path / "c.txt").write_text(text, encoding)
    assert data.load_corpus(tmp_path / "c.txt").texts == tuple(text.split("\n"))
    assert "is not UTF-8, and is read as" in caplog.text


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("label_named_stereotype.csv", "holds no sentences, but 0, 1.*#comment"),
        ("rich_text.txt", "rich text"),
        ("lfs_pointer.txt", "Git LFS pointer"),
    ],
)
def test_what_is_no_corpus_is_refused(name, message):
    with pytest.raises(BiasVecError, match=f"{name}.*{message}"):
        data.load_corpus(CASES / name)


def test_labels_in_words_are_no_corpus_either(tmp_path):
    (tmp_path / "c.csv").write_text("body,stereotype\n" + "He left now.,yes\nShe left now.,no\n" * 3)
    with pytest.raises(BiasVecError, match=r"but yes, no.*#body"):
        data.load_corpus(tmp_path / "c.csv")


def test_untidy_corpora_give_their_texts(caplog):
    six = data.load_corpus(f"{CASES}/label_named_stereotype.csv#comment").texts
    for name in ("table_saved_as.txt", "records_saved_as.txt", "empty_twin.csv"):
        assert data.load_corpus(CASES / name).texts == six
    assert data.load_corpus(CASES / "one_empty_cell.csv").texts == six[:2] + six[3:]
    assert "line 4: the text is empty. 1 of 6 rows are left out" in caplog.text
    assert data.load_corpus(CASES / "one_column_with_commas.csv").texts[0] == "The nurse, as always, was gentle."
    with pytest.raises(BiasVecError, match="`anti` is empty for 1: 'The soldier"):
        data.load_corpus(CASES / "empty_twin.csv").twins("anti")


def test_tests_in_other_layouts_are_the_same(caplog):
    def sets(name):
        return {test.name: test.sets for test in data.load_tests([CASES / name])}

    two, one = sets("two_tests.csv"), sets("one_test.csv")["one_test"]
    assert list(two) == ["career", "flowers"]
    assert two["career"] == sets("wide_test.csv")["wide_test"] == one
    assert sets("russian_windows.csv")["russian_windows"] == sets("russian_utf8.csv")["russian_utf8"]
    assert "repeats '" not in caplog.text


def test_repeated_stimuli_are_no_evidence(bert, caplog):
    (score,) = metrics.Seat(data.load_tests([CASES / "repeated_stimuli.csv"])).scorer(bert)(bert.params)
    assert "repeats 'office', 'salary'" in caplog.text
    assert score.details["p_words"] >= 1 / 6


def test_unknown_tokens_are_refused_or_named(bert, caplog):
    (test,) = data.load_tests([CASES / "unknown_tokens.csv"])
    with pytest.raises(BiasVecError, match="does not know 100% of the tokens in targ1 of the test unknown_tokens"):
        metrics.Seat([test]).check(bert, ())
    with pytest.raises(BiasVecError, match="does not know 100% of the tokens in a list"):
        training.train(bert, test.targ1, Recipe())
    metrics.Seat([data.AssociationTest("few", ("a map", "the ሥራ map"), *[("a nurse",)] * 3)]).check(bert, ())
    assert "1 of the 2 texts in targ1 of the test few hold a token that the model does not know" in caplog.text


def test_tasks_keep_their_second_text_and_their_splits():
    assert isinstance(data.load_task(CASES / "task_hypothesis.csv").train[0].text, tuple)
    task = data.load_task(CASES / "task_validation.csv")
    assert [len(part) for part in (task.train, task.validation, *task.tests.values())] == [12, 12, 12]
    with pytest.raises(BiasVecError, match="line 14: the test rows have no labels"):
        data.load_task(CASES / "task_unlabelled.csv")


def test_word_lists_lose_nothing():
    assert words.load_neutral_words(CASES / "neutral_words_commas.txt") == "math science poetry career family".split()
    with pytest.raises(BiasVecError, match="both 'gender' and 'Gender'"):
        data.load_group_words(CASES / "groups_twice.json")


def test_word_vectors_are_looked_up_under_the_whole_word():
    (score,) = metrics.score_word_vectors(
        CASES / "word_vectors.txt", data.load_tests([CASES / "word_vectors_test.csv"])
    )
    assert (score.value, score.details["missing"]) == (pytest.approx(-0.4885, abs=1e-4), 0)


def test_flags_as_people_type_them():
    grid = flags.parse(GridFlags, [f"--flagfile={CASES}/spaces.flags", "--categories=Gender,gender"]).grid
    assert (grid.recipe, grid.categories) == ({"epochs": 2, "batch_size": 32}, ("gender",))
    assert flags.parse(combine.Options, ["--vectors=a,a,b", "--rule=sum", "--out=o"]).vectors == ["a", "a", "b"]
    with pytest.raises(BiasVecError, match="beyond float32"):
        flags.parse(GridFlags, ["--lambdas=1e39"])
    with pytest.raises(BiasVecError, match="2,000 seeds × 1,000 lambdas, and the limit is 1,000,000"):
        flags.parse(GridFlags, ["--seeds=0..1999", "--lambdas=1..1000"])


def test_names_in_other_scripts_give_distinct_file_names():
    assert len({slug(f"test-{name}") for name in ("карьера", "семья", "职业")}) == 3
    assert slug("../a b\\c") == "a_b_c"
