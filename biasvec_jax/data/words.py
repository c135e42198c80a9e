"""Word lists for the debiasing methods: group words, neutral words, roles and neutral replacements."""

import functools
import re
from pathlib import Path

from biasvec_jax.data import language
from biasvec_jax.data.formats import reading, tables
from biasvec_jax.data.sources import BUNDLED, Sources
from biasvec_jax.errors import BiasVecError
from biasvec_jax.storage import files

GROUP_WORDS_FILE = "bias_attribute_words.json"

_WORD = {"word": ("words", "role", "roles", "occupation", "profession", "job", "noun", "term", "text")}

# Tuples of counterparts such as (he, she). Each group has the same position in every tuple.
WordTuples = tuple[tuple[str, ...], ...]


def load_group_words(path: files.StrPath | None = None, sources: Sources | None = None) -> dict[str, WordTuples]:
    """Loads the words that name the groups of each bias category, such as "he" and "she" for gender.

    Args:
        path: a JSON file of the form `{"gender": [["he", "she"], ["father", "mother"]]}`. By default, bias-bench's
            `bias_attribute_words.json`.
        sources: where the public data sets are.

    Returns:
        For each category, its tuples of counterparts in lower case, such as ("he", "she").
    """
    file = Path(path).expanduser() if path else (sources or Sources()).bias_bench(GROUP_WORDS_FILE)
    document = reading.read_json(file, object_pairs_hook=functools.partial(_reject_duplicate_keys, file))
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
    is_turkish = language.is_turkish(str(document))

    def lower(word: str) -> str:
        return language.lower(reading.clean(word, str(file)).strip(), is_turkish)

    return {
        reading.clean(category, str(file)).strip().lower(): tuple(tuple(map(lower, entry)) for entry in entries)
        for category, entries in document.items()
    }


def _reject_duplicate_keys(file: Path, pairs: list[tuple[str, object]]) -> dict[str, object]:
    """Builds a JSON object, and raises if two keys name the same category, since only the last would be kept."""
    seen: dict[str, str] = {}
    for key, _ in pairs:
        if key.strip().lower() in seen:
            raise BiasVecError(f"{file} has both {seen[key.strip().lower()]!r} and {key!r}. Join their lists.")
        seen[key.strip().lower()] = key
    return dict(pairs)


def load_neutral_words(path: files.StrPath | None = None) -> list[str]:
    """Loads words that should not be associated with any group, from `path` or else from the bundled list.

    The file may have one word per line, comma-separated words, a JSON list, or a table with a column of words.
    """
    words = []
    for row in tables.read_list(Path(path).expanduser() if path else BUNDLED / "neutral_words.txt", _WORD):
        for word in filter(None, (part.strip(' "') for part in re.split("[,;\t]", row.cells["word"]))):
            if not re.search(r"[^\W\d]", word) or re.search(r"[\[\]{}]", word):
                raise BiasVecError(f"{row.place}: {word!r} is no word. List only words, or name their column `word`.")
            words.append(word)
    if not words:
        raise BiasVecError(f"{path}: its column of words is empty.")
    return list(dict.fromkeys(words))


def load_roles(path: files.StrPath | None = None) -> list[str]:
    """Loads nouns for people that should imply no gender, from `path` (one per line) or else from the bundled list."""
    return load_neutral_words(path or BUNDLED / "fair_roles.txt")


def load_neutral_forms(path: files.StrPath | None = None) -> dict[str, str]:
    """Maps each group word to its neutral replacement. The entries in `path` are added to the bundled entries."""
    paths = [BUNDLED / "neutral_forms.tsv", *([Path(path).expanduser()] if path else [])]
    rows = [row for table in paths for row in tables.read_table(table, {"word": (), "neutral": ()})]
    return {row["word"].lower(): row["neutral"] for row in rows}
