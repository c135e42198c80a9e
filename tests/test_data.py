import csv
import dataclasses
import email.utils
import http.server
import io
import json
import threading
import time
from unittest import mock

import pandas
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from biasvec_jax import data
from biasvec_jax.data import sources
from biasvec_jax.data.corpora import sentence_ids
from biasvec_jax.data.datasets import wikitext
from biasvec_jax.data.formats import delimited, reading, tables, word_vectors
from biasvec_jax.errors import BiasVecError
from biasvec_jax.storage import files

cell = st.text("abé ,;\"'|\tNA07’", min_size=1, max_size=12).map(str.strip).filter(bool)


@given(
    st.lists(st.tuples(cell, cell), min_size=1, max_size=5),
    st.sampled_from(",;\t"),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-le"]),
    st.sampled_from(["\n", "\r\n", "\r"]),
    st.booleans(),
)
def test_a_table_reads_the_same_however_it_was_saved(tmp_path_factory, rows, delimiter, encoding, newline, untidy):
    buffer = io.StringIO()
    top = [["My export"], [], [" Set", "TEXT "]] if untidy else [["set", "text"]]
    csv.writer(buffer, delimiter=delimiter, lineterminator=newline).writerows([*top, *rows, *[["", ""]] * untidy])
    path = tmp_path_factory.getbasetemp() / "table.csv"
    path.write_bytes(buffer.getvalue().encode(encoding))
    assert [(row["set"], row["text"]) for row in tables.read_table(path, {"set": (), "text": ()})] == rows


SENTENCES = {  # An encoding shows only in a few words of its language.
    "utf-8": "γιατρός 医生 came 🙂",
    "utf-32": "γιατρός 医生 came 🙂",
    "cp1252": "La mère préfère le café, et l’élève naïve est déjà là",
    "cp1251": "Женщина работает в больнице, пока мужчина остаётся дома",
    "gb18030": "这位护士每天早上都在医院里照顾病人和他们的家人",
}
awkward = st.text("ab ,;\"'|\t\n\\#", max_size=6)


@given(
    st.lists(st.tuples(awkward, awkward, awkward), min_size=1, max_size=4),
    st.sampled_from(",;\t|"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    st.sampled_from(["\n", "\r\n", "\r"]),
    st.sampled_from(list(SENTENCES)),
    st.sampled_from([".csv", ".tsv", ".txt"]),
)
@settings(max_examples=150)
def test_awkward_cells_read_back_in_any_dialect(tmp_path_factory, parts, delimiter, quoting, newline, encoding, suffix):
    rows = [(f"{before}{SENTENCES[encoding]}{after}", note) for before, after, note in parts]
    buffer = io.StringIO()
    csv.writer(buffer, delimiter=delimiter, quoting=quoting, lineterminator="\n").writerows([("text", "note"), *rows])
    path = tmp_path_factory.getbasetemp() / f"table{suffix}"
    path.write_text(buffer.getvalue(), encoding, newline=newline)
    with mock.patch.object(delimited.log, "warning") as warning:
        read = [(row.cells["text"], row.cells["note"]) for row in tables.read_table(path, {"text": ()}, {"note": ()})]
    is_ambiguous = delimiter == "\t" and "each a whole row" in str(warning.call_args)  # As a TSV with no quoting.
    assert is_ambiguous or read == [(text.strip(), note.strip()) for text, note in rows]


@given(st.lists(st.text("ab ,;\"'\t\n{}[]:", max_size=12), max_size=4), st.sampled_from(tables.TABLE_SUFFIXES))
@settings(max_examples=100)
def test_any_text_below_a_header_is_read_or_refused_by_name(tmp_path_factory, lines, suffix):
    path = tmp_path_factory.getbasetemp() / f"broken{suffix}"
    path.write_text("\n".join(["text,note", *lines]))
    try:
        rows = tables.read_table(path, {"text": ()}, {"note": ()})
    except BiasVecError as error:
        assert str(path) in str(error)
    else:
        letters = [letter for row in rows for cell in row.cells.values() for letter in cell if letter.isalpha()]
        assert letters == [letter for line in lines for letter in line if letter.isalpha()]


def test_a_corpus_is_the_same_in_every_format(tmp_path):
    texts = ("NA", "007", 'She said "no", twice.')
    frame = pandas.DataFrame({"Sentence": texts})
    (tmp_path / "c.txt").write_text("\n\n".join(texts))
    frame.to_csv(tmp_path / "c.csv", index=False)
    frame.to_csv(tmp_path / "c.tsv", sep="\t")
    frame.to_json(tmp_path / "c.json", orient="records")
    frame.to_json(tmp_path / "c.jsonl", orient="records", lines=True)
    frame.to_parquet(tmp_path / "c.parquet")
    assert {path.suffix: data.load_corpus(path).texts for path in tmp_path.iterdir()} == dict.fromkeys(
        [".txt", ".csv", ".tsv", ".json", ".jsonl", ".parquet"], texts
    )


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("c.txt", b" \n", "is empty"),
        ("c.txt", b"ab\0\1", "not a text file"),
        ("c.csv", b"words\nhello\n", "needs a header with `text`.*--corpus=.*c.csv#COLUMN"),
        ("c.csv", b"sentence,stereotype\nHi.,yes\n", "could be any of sentence, stereotype.*#COLUMN"),
        pytest.param("c.txt", b"a\n" + b"b" * 100_001, "line 2: the text is longer", id="long"),
        pytest.param("c.json", b"[" * 100_000, "nested too deeply", id="deep"),
        ("c.csv", b"text,category\nOne, two.,race\n", "line 2 has 3 cells"),
        ("c.csv", b'text\nfine\n"open\nmore\n', "line 3: .* quotation marks"),
        ("c.csv", b"text,category\n,gender\n", "line 2: `text` is empty"),
        ("c.jsonl", b'{"text": "a"}\n{"text": \n', "line 2: not valid JSON"),
        ("c.jsonl", b'{"text": NaN, "category": "race"}', "line 1: `text` is empty"),
        ("c.jsonl", b'{"text": "Hi \\ud83d"}', "line 1: .* half of a character"),
        ("c.json", b'{\n "data": [{"text": "a"}]\n}', "one JSON object, with data"),
        ("c.json", b'[{"text": "a"}, {"te', "may be cut off"),
        ("c.parquet", b"PAR1", "as Parquet"),
        ("c.json", b'{"data": {"intrasentence": [{"context": "x"}]}}', "example 1 lacks 'sentences'"),
    ],
)
def test_a_bad_corpus_names_the_file_the_place_and_the_cause(name, content, message, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(BiasVecError, match=f"{name}.*{message}"):
        data.load_corpus(tmp_path / name)


@pytest.mark.parametrize(
    ("name", "content", "texts"),
    [
        ("dialogue.tsv", b'text\tcategory\n"A.\trace\nB.\trace\nC."\trace\n', ('"A.', "B.", 'C."')),
        ("quoted.tsv", b'text\tcategory\n"A.\nB."\trace\n', ("A.\nB.",)),
        ("titled.csv", b"Stereotype,,\n,,\nid,sentence,category\n1,A.,race\n", ("A.",)),
        ("labelled.csv", b"sentence,kind\nA.,text\n", ("A.",)),
        ("excel.txt", "Text\tCategory\r\nA.\trace\r\n".encode("utf-16"), ("A.",)),
        ("tab.txt", b"A.\tB.\n", ("A.\tB.",)),
        ("joined.csv", "text,category\nA.,race\n\ufeffText,Category\nB.,race".encode(), ("A.", "B.")),
        ("fenced.csv", b"```csv\ntext,category\nA.,race\n```\n", ("A.",)),
        ("signs.csv", b"text,%,#\nA.,1,2\n", ("A.",)),
        ("french.txt", "“CAFÉ”\n«\xa0café\xa0»".encode("cp1252"), ("“CAFÉ”", "« café »")),
        ("escaped.json", b'["cafe\\u0301\\u00a0au lait"]', ("café au lait",)),
        ("bytes.parquet", pandas.DataFrame({"text": ["é".encode()]}).to_parquet(), ("é",)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_invites_a_wrong_reading_gets_the_right_one(name, content, texts, tmp_path):
    (tmp_path / name).write_bytes(content)
    assert data.load_corpus(tmp_path / name).texts == texts


@pytest.mark.parametrize(
    ("load", "column"), [(data.load_corpus, "category"), (data.load_examples, "group"), (data.load_task, "group")]
)
def test_a_group_that_is_typed_in_two_ways_is_named(load, column, tmp_path, caplog):
    rows = [f"Text {at} is here.,{at % 2},{group}" for at, group in enumerate(["male", "male.", "a+", "a-"] * 3)]
    (tmp_path / "t.csv").write_text("\n".join([f"text,label,{column}", *rows]))
    load(tmp_path / "t.csv")
    assert f"`{column}` has values that look alike, and count apart: 'male' and 'male.'." in caplog.text


def test_a_column_can_be_chosen(tmp_path):
    (tmp_path / "c#1.csv").write_text("text,My Body,category\nOne.,Two.,Race\n")
    assert data.load_corpus(tmp_path / "c#1.csv").texts == ("One.",)
    assert data.load_corpus(f"{tmp_path}/c#1.csv#my_body", "race").texts == ("Two.",)
    (tmp_path / "theirs.jsonl").write_text('{"body": "One.", "categories": ["a", "b"]}')
    assert data.load_corpus(f"{tmp_path}/theirs.jsonl#body").categories is None


def test_what_is_too_large_is_refused(tmp_path, monkeypatch):
    pandas.DataFrame({"text": [f"{n:0100}" for n in range(100)]}).to_parquet(tmp_path / "c.parquet")
    (tmp_path / "t.json").write_text(json.dumps({"targ1": {"examples": ["a"] * 2501}}))
    with pytest.raises(BiasVecError, match="the limit is 2,500"):
        data.load_tests([tmp_path / "t.json"])
    monkeypatch.setattr(reading, "MAX_BYTES", 8000)
    assert (tmp_path / "c.parquet").stat().st_size < 8000
    for name in ("c.parquet", "t.json"):
        with pytest.raises(BiasVecError, match="is larger than"):
            data.load_corpus(tmp_path / name)


def test_stereoset_is_the_same_in_its_three_layouts(public_data, tmp_path):
    hub = data.load_stereoset(str(public_data / "samples/stereoset_hub_layout.parquet"))
    assert len(hub) == 200
    assert set(hub) <= set(data.load_stereoset("dev", data.Sources(public_data)))
    columns = ["Bias type", "target", "context", "stereotype", "anti-stereotype", "unrelated"]
    pandas.DataFrame(map(dataclasses.astuple, hub), columns=columns).to_csv(tmp_path / "flat.csv", sep=";")
    assert data.load_stereoset(str(tmp_path / "flat.csv")) == hub
    for path in (tmp_path / "flat.csv", public_data / "samples/stereoset_hub_layout.parquet"):
        assert data.load_corpus(path, "race").anti == tuple(e.anti for e in hub if e.category == "race")
    assert data.load_corpus(public_data / "samples/stereoset_original_layout.json").anti


def test_a_hub_data_set_is_staged_once_and_then_read_offline(tmp_path, monkeypatch):
    import datasets

    (tmp_path / "lab/set").mkdir(parents=True)  # `datasets` takes a folder of that name for the repository.
    pandas.DataFrame({"body": ["NA", "007"]}).to_parquet(tmp_path / "lab/set/validation.parquet")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    staging, name = data.Sources(tmp_path / "data", stage=True), "hub:lab/set::validation#body"
    for wrong, message in [("hub:lab/set", "train.*validation"), ("hub:../set", "must have the form")]:
        with pytest.raises(BiasVecError, match=message):
            data.load_corpus(wrong, sources=staging)
    assert data.load_corpus(name, sources=staging).texts == ("NA", "007")
    monkeypatch.setattr(datasets, "load_dataset", None)
    assert data.load_corpus(name, sources=data.Sources(tmp_path / "data")).texts == ("NA", "007")


def test_a_hub_data_sets_classes_arrive_as_their_names(tmp_path, monkeypatch):
    import datasets

    kinds = datasets.ClassLabel(names=["gender", "race"])
    features = datasets.Features(text=datasets.Value("string"), category=kinds, votes={"all": datasets.List(kinds)})
    columns = {"text": ["He left.", "She left."], "category": [1, 0], "votes": [{"all": [0, -1]}, {"all": []}]}
    published = {"refs/pr/1": datasets.Dataset.from_dict(columns, features).to_iterable_dataset()}
    monkeypatch.setattr(datasets, "load_dataset", lambda *_, revision, **__: published[revision])
    monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
    staging = data.Sources(tmp_path, stage=True)
    assert data.load_corpus("hub:lab/set@refs/pr/1", "gender", staging).texts == ("She left.",)
    first = json.loads(staging.data_set("lab/set@refs/pr/1").read_text().splitlines()[0])
    assert first["votes"] == {"all": ["gender", -1]}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16-le", "cp1251"])
def test_word_vectors_get_their_encoding_from_words_that_come_late(encoding, tmp_path, caplog):
    words = [*(f"word{number}" for number in range(10_000)), *"мужчина женщина работа семья".split()]
    (tmp_path / "v.txt").write_text("".join(f"{word} {at} 0.5\n" for at, word in enumerate(words)), encoding)
    vectors = word_vectors.read_word_vectors(tmp_path / "v.txt", {"word0", "женщина"})
    assert {word: vector[0] for word, vector in vectors.items()} == {"word0": 0, "женщина": 10_001}
    assert ("read as cp1251, which gives 'мужчина'" in caplog.text) == (encoding == "cp1251")


def test_a_rare_word_that_is_cut_in_two_changes_no_other(tmp_path):
    lines = [f"café{number} 1 2\n".encode() for number in range(1000)]
    (tmp_path / "v.txt").write_bytes(b"".join([*lines, b"caf\xc3 3 4\n"]))
    assert list(word_vectors.read_word_vectors(tmp_path / "v.txt", {"café7"})) == ["café7"]


def test_a_test_is_the_same_as_json_and_as_a_table(tmp_path):
    (test,) = data.load_tests("demo-traits")
    rows = [(name, text) for name in ("targ1", "targ2", "attr1", "attr2") for text in getattr(test, name)]
    pandas.DataFrame(rows, columns=["set", "text"]).to_csv(tmp_path / "mine.csv", index=False)
    assert data.load_tests([tmp_path / "mine.csv"])[0].sets == test.sets
    (tmp_path / "bare.json").write_text(
        json.dumps(dict(zip(("Targ1", "targ2", "attr1", "attr2"), test.sets, strict=True)))
    )
    assert data.load_tests([tmp_path / "bare.json"])[0].sets == test.sets
    (tmp_path / "demo-traits.json").write_text(json.dumps({"targ1": {"examples": ["a"]}}))
    with pytest.raises(BiasVecError, match="targ2 has no examples"):
        data.load_tests([tmp_path / "demo-traits.json"])


def test_the_bundled_texts_share_no_sentence():
    corpus = data.load_corpus("demo")
    tests = [text for test in data.load_tests("demo") for texts in test.sets for text in texts]
    parts = [set(sentence_ids(t)) for t in (corpus.texts, corpus.anti, data.load_corpus("neutral").texts, tests)]
    assert sum(map(len, parts)) == len(set().union(*parts))


def test_stereoset_has_its_published_gender_sentences(public_data):
    found = data.Sources(public_data)
    assert len(data.load_corpus("stereoset", "gender", found)) == 1026
    dev, test = ([t for e in data.load_stereoset(split, found) for t in e.sentences] for split in ("dev", "test"))
    assert not set(sentence_ids(dev)) & set(sentence_ids(test))


def test_wikitext_becomes_sentences_with_a_held_out_part(tmp_path):
    (tmp_path / "wikitext2").mkdir()
    (tmp_path / "wikitext2/wiki.valid.raw").write_text(
        ' = Title = \n \n It ( 1 @.@ 5 m ) is Al \'s . A " red " one , too . \n'
    )
    (tmp_path / "wikitext2/wiki.test.raw").write_text(" First . Second . \n")
    found = data.Sources(tmp_path)
    assert wikitext.load("", found) == ["It (1.5 m) is Al's.", 'A "red" one, too.', "Second."]
    assert wikitext.load("heldout", found) == ["First."]


@pytest.fixture
def mirror(monkeypatch):
    """A server on loopback that gives the answers in `replies`, one for each request."""
    replies = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            status, body, *headers = replies.pop(0)
            self.send_response(status)
            for header in headers:
                self.send_header(*header)
            self.send_header("Content-Length", "6")
            self.end_headers()
            self.wfile.write(body)

    server = http.server.HTTPServer(("127.0.0.1", 0), Handler)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    monkeypatch.setattr(sources._download.retry, "sleep", lambda _: None)
    for name in list(sources.BLOB_IDS):
        monkeypatch.delitem(sources.BLOB_IDS, name)
    monkeypatch.setitem(sources.BLOB_IDS, "seat/a+b.jsonl", "ce013625030ba8dba906f756967f9e9ca394464a")  # hello
    yield f"http://127.0.0.1:{server.server_port}", replies
    server.shutdown()
    server.server_close()


def test_a_download_is_retried_until_its_hash_is_right(cli, mirror, tmp_path):
    url, replies = mirror
    replies += [(503, b"busy!!"), (200, b"hel"), (200, b"hullo\n"), (200, b"hello\n")]
    assert cli.rows("fetch", data_dir=tmp_path, mirror=url)[0]["state"] == "verified"
    assert (tmp_path / "seat/a+b.jsonl").read_bytes() == b"hello\n"
    (tmp_path / "seat/a+b.jsonl").write_text("mine")
    assert cli.rows("fetch", data_dir=tmp_path, mirror=url)[0]["state"] == "taken as it is"


def test_a_download_waits_as_long_as_the_server_asks(mirror, tmp_path, monkeypatch):
    url, replies = mirror
    waits, date = [], email.utils.formatdate(time.time() + 200, usegmt=True)
    monkeypatch.setattr(sources._download.retry, "sleep", waits.append)
    replies += [(429, b"later!", ("Retry-After", asked)) for asked in ("60", date, "soon")] + [(200, b"hello\n")]
    assert data.Sources(tmp_path, mirror=url, stage=True).pinned("seat/a+b.jsonl").read_text() == "hello\n"
    assert waits == [60, pytest.approx(170, abs=30), 4.5]


@pytest.mark.parametrize("variable", ["HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"])
def test_nothing_is_downloaded_offline(variable, mirror, tmp_path, monkeypatch):
    monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
    monkeypatch.setenv(variable, "1")
    with pytest.raises(BiasVecError, match="not on this machine"):
        data.Sources(tmp_path, mirror=mirror[0], stage=True).pinned("seat/a+b.jsonl")


@pytest.mark.parametrize(
    ("answers", "cause"),
    [
        ([(200, b"hullo\n")] * 4, "its hash is"),
        ([(404, b"absent")], "404"),
        ([(429, b"later!", ("Retry-After", "86400"))], "Too Many Requests"),
    ],
)
def test_a_failed_download_leaves_nothing_and_says_what_to_put_where(answers, cause, cli, mirror, tmp_path):
    url, replies = mirror
    replies += answers
    message = cli.error("fetch", data_dir=tmp_path, mirror=url)
    assert cause in message
    assert f"{url}/seat/a%2Bb.jsonl and put it at {tmp_path}/seat/a+b.jsonl" in message
    assert not replies
    assert not any(tmp_path.iterdir())


def test_data_is_looked_for_in_order_and_the_cache_fills_on_first_use(mirror, tmp_path, monkeypatch):
    url, replies = mirror
    flag, variable = tmp_path / "flag", tmp_path / "variable"
    (flag / "seat").mkdir(parents=True)
    (variable / "seat").mkdir(parents=True)
    monkeypatch.setenv("BIASVEC_DATA_DIR", str(variable))
    monkeypatch.setenv("BIASVEC_CACHE_DIR", str(tmp_path / "cache"))
    replies.append((200, b"hello\n"))
    for folder in (tmp_path / "cache/data", variable, flag):
        if folder.exists():
            (folder / "seat/a+b.jsonl").touch()
        assert data.Sources(flag, mirror=url).bias_bench("seat/a+b.jsonl") == folder / "seat/a+b.jsonl"


def test_output_follows_a_link_and_a_tilde(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "disk").mkdir()
    (tmp_path / "link").symlink_to("disk")
    with files.atomic("~/link") as folder:
        files.write(folder / "f", "new")
    assert (tmp_path / "link").is_symlink()
    assert (tmp_path / "disk/f").read_text() == "new"


def test_a_write_that_fails_keeps_the_old_file(tmp_path):
    files.write(tmp_path / "f", "old")
    with pytest.raises(BiasVecError, match="No space left"), files.atomic(tmp_path / "f") as scratch:
        scratch.write_text("half")
        raise OSError(28, "No space left on device")
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("f", "old")]
