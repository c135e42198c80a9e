"""The word lists of the baselines."""

import functools
import re
from pathlib import Path

from biasvec_jax.data.formats import reading, tables
from biasvec_jax.data.sources import BUNDLED, Sources
from biasvec_jax.errors import BiasVecError
from biasvec_jax.storage import files

GROUP_WORDS_FILE = "bias_attribute_words.json"

_WORD = {"word": ("words", "role", "roles", "occupation", "profession", "job", "noun", "term", "text")}

WordTuples = tuple[tuple[str, ...], ...]  # Counterparts, with each group always in the same place: (he, she).


def load_group_words(path: files.StrPath | None = None, sources: Sources | None = None) -> dict[str, WordTuples]:
    """Loads the words that name each category's groups.

    Args:
        path: a JSON file like bias-bench's. By default, that one.
        sources: where the public data sets are.

    Returns:
        For each category, its tuples of counterparts in lower case, as (he, she).
    """
    file = Path(path) if path else (sources or Sources()).bias_bench(GROUP_WORDS_FILE)
    document = reading.read_json(file, object_pairs_hook=functools.partial(_without_twins, file))
    if not isinstance(document, dict) or not all(isinstance(v, list) and v for v in document.values()):
        raise BiasVecError(f'{file} must map categories to lists of counterparts, as {{"gender": [["he", "she"]]}}.')
    for category, entries in document.items():
        for entry in entries:
            is_words = isinstance(entry, list) and all(isinstance(word, str) and word.strip() for word in entry)
            if not is_words or len(entry) < 2 or len(entry) != len(entries[0]):
                raise BiasVecError(
                    f"{file}: {entry!r} in {category!r} must list one word for each of two or more groups, "
                    "as many as the first entry."
                )
    # Only Turkish and its kin have these two letters, and there the lower case of I has no dot.
    is_turkish = re.search("[\N{LATIN SMALL LETTER DOTLESS I}İ]", str(document))

    def lower(word: str) -> str:
        word = reading.clean(word, str(file)).strip()
        return (word.replace("I", "\N{LATIN SMALL LETTER DOTLESS I}") if is_turkish else word).lower()

    return {
        reading.clean(category, str(file)).strip().lower(): tuple(tuple(map(lower, entry)) for entry in entries)
        for category, entries in document.items()
    }


def _without_twins(file: Path, pairs: list[tuple[str, object]]) -> dict[str, object]:
    """A JSON object, unless two of its keys name one category, of which only the last would count."""
    seen: dict[str, str] = {}
    for key, _ in pairs:
        if key.strip().lower() in seen:
            raise BiasVecError(f"{file} has both {seen[key.strip().lower()]!r} and {key!r}. Join their lists.")
        seen[key.strip().lower()] = key
    return dict(pairs)


def load_neutral_words(path: files.StrPath | None = None) -> list[str]:
    """Words that should lean to no group: the bundled ones, or a file's.

    They stand on lines of their own or between commas, in a JSON list, or in one column of a table.
    """
    words = []
    for row in tables.read_list(Path(path) if path else BUNDLED / "neutral_words.txt", _WORD):
        for word in filter(None, (part.strip(' "') for part in re.split("[,;\t]", row.cells["word"]))):
            if not re.search(r"[^\W\d]", word) or re.search(r"[\[\]{}]", word):
                raise BiasVecError(f"{row.place}: {word!r} is no word. List only words, or name their column `word`.")
            words.append(word)
    if not words:
        raise BiasVecError(f"{path}: its column of words is empty.")
    return list(dict.fromkeys(words))


def load_roles(path: files.StrPath | None = None) -> list[str]:
    """Nouns for people that should suggest neither pronoun: the bundled ones, or a file's, one a line."""
    return load_neutral_words(path or BUNDLED / "fair_roles.txt")


def load_neutral_forms(path: files.StrPath | None = None) -> dict[str, str]:
    """What stands for each group word in neutral text. A file's entries are added to the bundled ones."""
    paths = [BUNDLED / "neutral_forms.tsv", *([Path(path)] if path else [])]
    rows = [row for table in paths for row in tables.read_table(table, {"word": (), "neutral": ()})]
    return {row["word"].lower(): row["neutral"] for row in rows}
