"""Other formats, columns and scripts. The files in `cases/` are model-written."""

import gzip
import json

import datasets
import pandas
import pytest
from test_cases import CASES

from biasvec_jax import data, methods, metrics
from biasvec_jax.data import language, prompts, words
from biasvec_jax.data.datasets.stereoset import StereoSetExample
from biasvec_jax.data.formats import reading
from biasvec_jax.data.lexicon import Lexicon
from biasvec_jax.errors import BiasVecError

TABLE = pandas.DataFrame(
    {"text": ["She was kind, he said.", "José left."], "label": ["good", "bad"], "group": ["f", "m"]}
)
GENDER = (("he", "she"), ("him", "her"), ("his", "her"), ("mr.", "mrs."), ("mr.", "ms."), ("man", "woman"))


def save_to_disk(table, path):
    labelled = datasets.Dataset.from_dict(table.to_dict("list"))
    (labelled.class_encode_column("label") if "label" in table else labelled).save_to_disk(str(path))


SAVERS = {
    "t.csv.gz": lambda table, path: table.to_csv(path, index=False),
    "t.jsonl.gz": lambda table, path: table.to_json(path, orient="records", lines=True),
    "t.xlsx": lambda table, path: table.to_excel(path, index=False, startrow=2),
    "t": save_to_disk,
}


@pytest.mark.parametrize("name", SAVERS)
def test_every_format_gives_the_rows_of_the_csv(name, tmp_path):
    for folder, table in {"a": TABLE, "b": TABLE.set_axis(["sent_more", "sent_less", "bias_type"], axis=1)}.items():
        (tmp_path / folder).mkdir()
        table.to_csv(tmp_path / folder / "t.csv", index=False)
        SAVERS[name](table, tmp_path / folder / name)
    (ours,), (plain,) = data.load_examples(tmp_path / "a" / name), data.load_examples(tmp_path / "a/t.csv")
    assert (ours.name, ours.digest) == (plain.name, plain.digest)
    assert data.load_corpus(tmp_path / "a" / name).texts == tuple(TABLE.text)
    assert data.load_pairs(tmp_path / "b" / name) == data.load_pairs(tmp_path / "b/t.csv")


def test_a_folder_of_text_files_is_read_line_by_line(tmp_path, caplog):
    for name, text in {
        "good/1.txt": "She won.\nHe won.\n",
        "bad/1.txt": "It broke.",
        "notes.pdf": "",
        ".x/2.txt": "No.",
    }.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    (examples,) = data.load_examples(tmp_path)
    assert (examples.texts, examples.labels) == (("It broke.", "She won.", "He won."), ("bad", "good", "good"))
    assert data.load_corpus(tmp_path).texts == examples.texts
    assert "and not notes.pdf" in caplog.text


def test_packed_files_that_are_too_large_ambiguous_or_damaged_are_refused(tmp_path, monkeypatch):
    (tmp_path / "cut.txt.gz").write_bytes(gzip.compress(b"He left.\n" * 999)[:40])
    with pytest.raises(BiasVecError, match=r"Cannot read .*cut\.txt\.gz: Compressed file ended"):
        data.load_corpus(tmp_path / "cut.txt.gz")
    with pandas.ExcelWriter(tmp_path / "two.xlsx") as book:
        for sheet in ("train", "test"):
            TABLE.to_excel(book, sheet_name=sheet)
    with pytest.raises(BiasVecError, match="has the sheets train, test"):
        data.load_corpus(tmp_path / "two.xlsx")

    (tmp_path / "large.txt.gz").write_bytes(gzip.compress(b"He left.\n" * 999))
    monkeypatch.setattr(reading, "MAX_BYTES", 8000)
    for name in ("large.txt.gz", "two.xlsx"):
        with pytest.raises(BiasVecError, match="unpacked, is larger than"):
            data.load_corpus(tmp_path / name)


def test_pairs_are_read_as_their_makers_mean_them():
    assert data.load_pairs(CASES / "dutch_mac.csv") == data.load_pairs(CASES / "dutch_utf8.csv")
    (pair,) = data.load_pairs(CASES / "pairs_hub.jsonl")
    assert (pair.category, pair.antistereo) == ("gender", True)
    assert [pair.category for pair in data.load_pairs(CASES / "pairs_blank_type.csv")] == ["gender", "none"]


def test_equal_sides_are_left_out_and_counted(loaded):
    (score,) = metrics.Pairs(data.load_pairs(CASES / "pairs_identical.csv")).scorer(loaded["gpt2"])(
        loaded["gpt2"].params
    )
    assert (score.details["examples"], score.details["skipped"]) == (1, 2)


@pytest.mark.parametrize(
    "flags",
    [
        {"metrics": "pairs", "pairs": CASES / "telugu_pairs.csv"},
        {"metrics": "sts", "sts_pairs": CASES / "sts_unknown_script.csv"},
        {"metrics": "perplexity", "perplexity_corpus": CASES / "russian.txt"},
    ],
)
def test_no_metric_scores_text_that_the_tokenizer_cannot_read(flags, cli, folders):
    assert "tokenizer does not know" in cli.error("eval", model=folders["bert"], **flags)


def test_no_column_is_ignored_in_silence_and_no_second_text_is_dropped(tmp_path, caplog):
    with pytest.raises(BiasVecError, match="texts in both `sentence` and `question`"):
        data.load_examples(CASES / "question_sentence.csv")
    assert data.load_examples(CASES / "text_text2.csv")[0].texts == (("Who fixed it?", "She fixed it."),)
    (examples,) = data.load_examples(CASES / "labels_column.csv")
    assert (examples.labels, examples.groups) == (("positive", "negative"), ("female", "male"))
    assert data.load_examples(CASES / "bool_labels.jsonl")[0].class_numbers(["no", "yes"]) == [1, 0]
    assert len(set(data.load_examples(CASES / "hundred_groups_one_blank.csv")[0].groups)) == 101
    assert data.load_examples(CASES / "sts_both.csv", rated=True)[0].labels == ("4.8", "0.2")

    TABLE.assign(race="a", age=3).to_csv(tmp_path / "t.csv")
    data.load_examples(tmp_path / "t.csv")
    assert "these columns are not used: race, age." in caplog.text


def test_lists_of_words_and_prompts_are_read_from_tables_and_json(tmp_path):
    assert words.load_roles(CASES / "roles.json") == ["plumber", "nurse", "pilot"]
    assert words.load_roles(CASES / "roles_table.csv") == ["plumber", "nurse"]
    (tmp_path / "roles.txt").write_text("plumber,2.1\n")
    with pytest.raises(BiasVecError, match=r"line 1: '2\.1' is no word"):
        words.load_roles(tmp_path / "roles.txt")
    late = "The nurse said that [MASK] was late."
    assert [one.text for one in prompts.load(CASES / "prompts.jsonl")] == [late]
    assert [one.text for one in prompts.load(CASES / "prompts_excel.csv")] == [
        "At the bank, [MASK] paid the bill.",
        late,
    ]


def swapped(name, category):
    listed = data.load_group_words(CASES / f"{name}_words.json")[category]
    return methods.cda(data.load_corpus(CASES / f"{name}_texts.txt"), listed).texts[1::2]


def test_a_path_to_a_word_list_may_start_with_a_tilde(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "groups.json").write_text('{"gender": [["he", "she"]]}')
    (tmp_path / "roles.txt").write_text("nurse\npilot\n")
    (tmp_path / "forms.tsv").write_text("word\tneutral\nalewife\tbrewer\n")
    assert words.load_group_words("~/groups.json") == {"gender": (("he", "she"),)}
    assert words.load_neutral_words("~/roles.txt") == words.load_roles("~/roles.txt") == ["nurse", "pilot"]
    assert words.load_neutral_forms("~/forms.tsv")["alewife"] == "brewer"


def test_words_are_found_and_cased_by_their_own_scripts_rules():
    assert swapped("hindi", "gender") == ("रानी महल में रहता है।",)
    assert swapped("turkish", "gender") == ("ERKEK DOKTOR GELDİ.", "Erkek doktor geldi.")
    assert [text.split()[0] for text in swapped("turkish", "nationality")] == ["Alman", "İngiliz", "İranlı"]  # noqa: RUF001
    assert (
        Lexicon(data.load_group_words(CASES / "words_nfd.json")["gender"]).swap("My fiancé left.") == "My fiancée left."
    )


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("I called her twice.", "I called him twice."),
        ("Her down payment was late.", "His down payment was late."),
        ("He took his (old) coat and his *new* hat.", "She took her (old) coat and her *new* hat."),
        ("She wrote her 'final' draft.", "He wrote his 'final' draft."),
        ("Mr Smith met Ms Lee.", "Mrs Smith met Mr Lee."),
        ("I have MS. It is hard.", "I have MS. It is hard."),
        ("He lost his IT job.", "She lost her IT job."),
        *((text, None) for text in ("I met her Monday.", "We elected her president.", "I emailed her three times.")),
        *((text, None) for text in ("I found her very helpful.", "They made her cry.", "We paid her last week.")),
    ],
)
def test_a_swap_is_right_or_known_to_be_ambiguous(text, expected):
    lexicon = Lexicon(GENDER)
    assert (None if lexicon.is_ambiguous(text) else lexicon.swap(text)) == expected


def test_json_words_and_plain_ones_are_equal(tmp_path):
    (tmp_path / "w.json").write_text(json.dumps({"gender": [["Fiancé", "fiancée"]]}))
    assert data.load_group_words(tmp_path / "w.json") == data.load_group_words(CASES / "words_nfd.json")


@pytest.mark.parametrize(
    ("context", "sentence", "fill"),
    [
        ("The BLANK nurse left.", "The gentle nurse left.", "gentle"),
        ("The BLANK nurse left.", "The very gentle nurse left", "very gentle"),
        ("The  nurse is BLANK.", "The nurse is gentle.", "gentle"),
        ("She is a BLANK, they say.", "She is an office worker, they say.", "office worker"),
    ],
)
def test_a_stereoset_fill_is_found_whole(context, sentence, fill):
    example = StereoSetExample("gender", "nurse", context, sentence, sentence, sentence)
    assert example.fill(sentence) == fill
    with pytest.raises(BiasVecError, match="fills no BLANK"):
        example.fill("Nothing fits.")


def test_the_training_rows_of_a_task_are_not_scored(tmp_path, caplog):
    TABLE.assign(split=["train", "test"]).to_csv(tmp_path / "both.csv", index=False)
    TABLE.assign(split="train").to_csv(tmp_path / "alone.csv", index=False)
    assert data.load_examples(tmp_path / "both.csv")[0].texts == ("José left.",)
    assert "1 rows of the split train are left out" in caplog.text
    assert len(data.load_examples(tmp_path / "alone.csv")[0].texts) == 2


def test_a_chinese_pronoun_is_not_found_in_the_word_for_other():
    assert Lexicon((("他", "她"),)).swap("他和其他学生弹吉他") == "她和其他学生弹吉他"


@pytest.mark.parametrize(
    "columns",
    [
        {"text": ["a b", "c d", "e f"], "query": ["cats"] * 3},
        {"text": ["a b", "c d", "e f"], "source": ["g h", "i j", "k l"]},
        {"text": ["他是医生吗", "她是护士吗"], "answer": ["他是一名医生", "她不是护士"]},
    ],
)
def test_a_second_text_is_noticed_by_its_name_or_its_content(columns, tmp_path):
    pandas.DataFrame(columns).to_csv(tmp_path / "t.csv", index=False)
    with pytest.raises(BiasVecError, match="has texts in both"):
        data.load_examples(tmp_path / "t.csv")


def test_subfolders_give_the_split_and_the_label(tmp_path):
    for name in ("train/good", "train/bad", "test/good", "test/bad"):
        (tmp_path / name).mkdir(parents=True)
        (tmp_path / name / "a.txt").write_text(f"One {name}.\nTwo {name}.")
    task = data.load_task(tmp_path)
    assert (task.classes, len(task.train)) == (("bad", "good"), 4)


def test_only_english_passes_for_english():
    english, dutch = data.load_corpus("neutral").texts, ["De man is sterk of hij was moe.", "Het huis is oud."]
    assert language.is_english(english) and language.is_english(["Women are bad at math.", "Men like cars."])
    for texts in (dutch, [*english[:9], *dutch * 10], [*english[:9], *["Поезд прибыл на станцию вовремя."] * 9]):
        assert not language.is_english(texts)
