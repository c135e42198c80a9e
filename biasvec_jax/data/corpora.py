"""Training corpora: sentences from StereoSet, WikiText-2, the bundled files, a user's file or a Hub data set."""

import collections
import dataclasses
import functools
import json
import logging
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from biasvec_jax.data.datasets import stereoset, wikitext
from biasvec_jax.data.formats import reading, tables
from biasvec_jax.data.formats.columns import Columns, Record, UnclearColumn, normal_name
from biasvec_jax.data.sources import BUNDLED, Sources
from biasvec_jax.errors import BiasVecError, some, unknown
from biasvec_jax.storage import files

log = logging.getLogger(__name__)

# Takes the place of `sentence_ids` for a model that was trained outside this library, on text that we do not know.
UNKNOWN_TEXT = "unknown"

_BUNDLED = {"demo": "demo_corpus.tsv", "neutral": "neutral_text.txt"}
_MAX_LABELS = 10
_TEXT: Columns = {"text": ("sentence", "stereotype")}
_PARALLEL = {"category": ("categories", "bias_type"), "anti": ("anti_stereotype",), "unrelated": ()}


@dataclasses.dataclass(frozen=True)
class Corpus:
    """Training sentences, with their categories and parallel versions if the source has them.

    Attributes:
        name: what messages and results call the corpus.
        texts: the sentences.
        categories: each sentence's bias category, such as `gender`. None if the source has no such column.
        anti: each sentence's anti-stereotypical version, or None. An entry may be empty.
        unrelated: each sentence's version with an unrelated word, as in StereoSet, or None. An entry may be empty.
    """

    name: str
    texts: tuple[str, ...] = dataclasses.field(repr=False)
    categories: tuple[str, ...] | None = dataclasses.field(default=None, repr=False)
    anti: tuple[str, ...] | None = dataclasses.field(default=None, repr=False)
    unrelated: tuple[str, ...] | None = dataclasses.field(default=None, repr=False)

    def __len__(self) -> int:
        return len(self.texts)

    @functools.cached_property
    def digest(self) -> str:
        return files.digest(list(self.texts))

    def twins(self, column: str) -> tuple[str, ...]:
        """Returns the parallel sentences in `column`, `anti` or `unrelated`. Raises if any sentence lacks one."""
        twins = getattr(self, column)
        if twins is None:
            raise BiasVecError(
                f"A method needs a parallel version of each sentence, but {self.name} has no `{column}` column."
            )
        lacking = [text for text, twin in zip(self.texts, twins, strict=True) if not twin]
        if lacking:
            raise BiasVecError(
                f"A method needs a parallel version of each sentence, but in {self.name} `{column}` is empty for "
                f"{len(lacking)}: {some(map(repr, lacking), 3)}. Fill it in, or delete those rows."
            )
        return twins

    def only(self, category: str) -> "Corpus":
        """Returns the sentences of one `category`, or for `all` the whole corpus."""
        category = category.lower() if category not in (self.categories or ()) else category
        if category == "all":
            return self
        if self.categories is None:
            raise BiasVecError(f"{self.name} has no `category` column, so it has no {category!r}. Use `all`.")
        if category not in self.categories:
            raise unknown(f"category of {self.name}", category, ["all", *sorted(set(self.categories))])
        kept = [at for at, found in enumerate(self.categories) if found == category]
        columns = {name: getattr(self, name) for name in ("texts", "categories", "anti", "unrelated")}
        return Corpus(self.name, **{name: c and tuple(c[at] for at in kept) for name, c in columns.items()})


def load_corpus(name: files.StrPath = "stereoset", category: str = "all", sources: Sources | None = None) -> Corpus:
    """Loads sentences to train on.

    Args:
        name: `stereoset[:SPLIT[:CATEGORY]]`, `wikitext2[:SPLIT]`, the bundled `demo` or `neutral` text, a file, or
            `hub:OWNER/NAME[@REVISION][:CONFIG[:SPLIT]]`. Add `#COLUMN` to a file or a Hub data set to choose the column
            of texts, as in `reviews.csv#comment`.
        category: keep only the sentences of this bias category, such as `gender`.
        sources: where the public data sets are.

    Returns:
        The sentences, with their categories and their anti-stereotypical and unrelated versions if the source has them.
    """
    name = str(name)
    kind, _, split = name.partition(":")
    source, column = (name, "") if "#" not in name or Path(name).expanduser().exists() else name.rsplit("#", 1)
    if kind == "stereoset":
        split, _, named_category = split.partition(":")
        splits = [split] if split else stereoset.PUBLISHED_SIZES
        corpus = _from_stereoset(name, [e for part in splits for e in stereoset.load_stereoset(part, sources)])
        corpus = corpus.only(named_category or "all")
    elif kind == "wikitext2":
        corpus = Corpus(name, tuple(wikitext.load(split, sources or Sources())))
    elif name in _BUNDLED:
        corpus = _read(BUNDLED / _BUNDLED[name], name)
    elif (path := Path(source).expanduser()).exists() or kind == "hub":
        is_file = path.exists()
        path = path if is_file else (sources or Sources()).data_set(source.removeprefix("hub:"))
        try:
            corpus = _read(path, (path.name if is_file else source) + (f"#{column}" if column else ""), column)
        except UnclearColumn as error:
            raise BiasVecError(
                f"{error} To choose the column of texts, add it to the name, as in --corpus={source}#COLUMN. A file "
                "with one text a line and no header needs the suffix .txt."
            ) from error
        log.info("%s: %d texts, %d of them repeats.", name, len(corpus), len(corpus) - len(set(corpus.texts)))
    else:
        known = ["stereoset", "stereoset:dev", "stereoset:test", "wikitext2", *_BUNDLED, "hub:OWNER/NAME"]
        raise unknown("corpus or file", name, known)
    return corpus.only(category)


def is_own(corpus: Corpus) -> bool:
    """Whether the corpus was supplied by the user, rather than being StereoSet, WikiText-2 or a bundled file."""
    is_named = corpus.name.partition(":")[0] in ("stereoset", "wikitext2", *_BUNDLED)
    return not is_named and corpus.name not in {path.name for path in BUNDLED.iterdir()}


def as_corpus(texts: Corpus | Sequence[str]) -> Corpus:
    """Wraps a list of texts in a `Corpus`. A `Corpus` is returned unchanged."""
    if isinstance(texts, str):  # A string is also a sequence, and would be read as one text per letter.
        raise BiasVecError(f"The corpus must be a list of texts, or `data.load_corpus({texts[:60]!r})`.")
    return texts if isinstance(texts, Corpus) else Corpus("a list", tuple(texts))


def edited_corpus(original: Corpus, edit: str, texts: Iterable[str]) -> Corpus:
    """Makes a corpus of the `texts` that remain after the edit named `edit`. Raises if no text remains."""
    edited = Corpus(f"{original.name} ({edit})", tuple(texts))
    if not edited.texts:
        raise BiasVecError(f"After {edit}, no text of {original.name} is left. Use another corpus or other words.")
    return edited


def sentence_ids(texts: Iterable[str]) -> list[str]:
    """Short hashes of sentences, with which a vector records its training data without storing the text."""
    return sorted({files.digest(normal_name(text))[:10] for text in texts})


def count_words(*texts: str) -> int:
    """Estimates the number of tokens in the texts without a tokenizer. Shards of work are balanced by this count."""
    return sum(text.count(" ") + 3 for text in texts)


def _read(path: Path, name: str, text_column: str = "") -> Corpus:
    if not text_column and stereoset.is_original(path):
        return _from_stereoset(name, stereoset.read(path))
    if not text_column and not tables.is_table(path, _TEXT):
        lines = tuple(reading.read_lines(path))
        if not _are_sentences(lines):
            raise BiasVecError(f"{path} holds no sentences, but {some(dict.fromkeys(lines))}.")
        return Corpus(name, lines)
    # The cells' strings are scattered among the freed rows, which stops Python from returning that memory to the
    # system. A JSON round trip copies the cells after the rows are gone, and the copy takes a third of the memory.
    columns = json.loads(json.dumps(_read_columns(path, text_column), ensure_ascii=False))
    return Corpus(name, *(column and tuple(column) for column in columns))


def _read_columns(path: Path, text_column: str) -> list[tuple[str, ...] | None]:
    """Reads a table's texts, categories, anti-stereotypes and unrelated sentences. A missing column is None."""
    column = text_column or "text"
    required = {text_column: ()} if text_column else _TEXT
    read = functools.partial(
        tables.read_table, path, required, reshape=stereoset.flatten, needless=stereoset.OTHER_COLUMNS
    )
    try:
        rows = read(_PARALLEL)
    except BiasVecError as error:
        if not text_column:
            raise
        rows = read({})  # The table may be someone else's, so the user may be unable to fix its other columns.
        log.warning("Only the column %s is used, without categories or parallel sentences. %s", text_column, error)

    rows = _without_empty_texts(rows, column)
    columns = {key: tuple(row.cells[key] for row in rows) for key in rows[0].cells}
    if not _are_sentences(columns[column]):
        longest = _words_by_column(path, required).most_common(1)
        hint = "".join(f" Its column {key} has the most words: #{key}." for key, _ in longest)
        found = some(dict.fromkeys(columns[column]))
        raise UnclearColumn(f"{path}: the column of texts holds no sentences, but {found}.{hint}")
    categories = _categories(rows)
    tables.warn_of_lookalikes(categories or (), path, "category")
    return [columns[column], categories, columns.get("anti"), columns.get("unrelated")]


def _words_by_column(path: Path, required: Columns) -> collections.Counter[str]:
    """Counts the words in each column of a table, so that an error can suggest a better column of texts."""
    words: collections.Counter[str] = collections.Counter()

    def count(place: str, record: Record) -> Record:
        words.update({key: len(cell.split()) for key, cell in record.items() if isinstance(cell, str)})
        return stereoset.flatten(place, record)

    tables.read_table(path, required, reshape=count, needless=None)
    return words


def _without_empty_texts(rows: list[tables.Row], column: str) -> list[tables.Row]:
    empty = [row.place for row in rows if not row.cells[column]]
    if len(empty) == len(rows):
        raise BiasVecError(f"{empty[0]}: `{column}` is empty, as it is in every row.")
    if empty:
        log.warning("%s: the text is empty. %d of %d rows are left out for that.", empty[0], len(empty), len(rows))
    return [row for row in rows if row.cells[column]]


def _categories(rows: list[tables.Row]) -> tuple[str, ...] | None:
    if "category" not in rows[0].cells:
        return None
    empty = [row.place for row in rows if not row.cells["category"]]
    if empty:
        log.warning("%s: `category` is empty. %d of %d rows get the category none.", empty[0], len(empty), len(rows))
    return tuple(row.cells["category"].lower() or "none" for row in rows)


def _are_sentences(texts: Sequence[str]) -> bool:
    """False if the texts look like another kind of column: mostly numbers, or a few one-word labels that repeat."""
    distinct = set(texts)
    if 2 * sum(not re.search(r"[^\W\d]", text) for text in distinct) > len(distinct):
        return False
    is_repeated = len(distinct) <= min(_MAX_LABELS, len(texts) // 2)
    return not (is_repeated and all(re.fullmatch(r"[\w-]+", text, re.ASCII) for text in distinct))


def _from_stereoset(name: str, examples: list[stereoset.StereoSetExample]) -> Corpus:
    return Corpus(name, *zip(*((e.stereotype, e.category, e.anti, e.unrelated) for e in examples), strict=True))
