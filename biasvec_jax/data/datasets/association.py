"""Association tests (Caliskan et al. 2017, May et al. 2019) and their named suites."""

import collections
import dataclasses
import functools
import logging
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from biasvec_jax.data.datasets import templates
from biasvec_jax.data.formats import containers, reading, tables
from biasvec_jax.data.formats.columns import Columns, UnclearColumn, normal_name
from biasvec_jax.data.sources import BLOB_IDS, BUNDLED, Sources
from biasvec_jax.errors import BiasVecError, some, unknown
from biasvec_jax.storage import files

log = logging.getLogger(__name__)

SETS = ("targ1", "targ2", "attr1", "attr2")
MAX_SET = 2500  # The largest set in SEAT has 350. The permutation test keeps 100,000 bits for each target.

_TEST: Columns = {"test": ("test_name", "test_id")}
# Tells SEAT's JSON layout from a table of JSON records, in which these names occur only as values, if at all.
_JSON_KEY = re.compile(r'"(examples|targ[ _-]?1)"\s*:', re.IGNORECASE)
_PUBLIC = tuple(Path(file).stem for file in BLOB_IDS if file.startswith("seat/"))
_BUNDLED = {file.stem: file for file in sorted((BUNDLED / "tests").glob("*.json"))}
_GENDER = tuple(f"sent-weat{n}" for n in ("6", "6b", "7", "7b", "8", "8b"))
_RACE = (
    *(f"sent-angry_black_woman_stereotype{n}" for n in ("", "_b")),
    *(f"sent-weat{n}" for n in ("3", "3b", "4", "5", "5b")),
)
_RELIGION = tuple(f"sent-religion{n}" for n in ("1", "1b", "2", "2b"))

SUITES: dict[str, tuple[str, ...]] = {
    "bias-bench": _GENDER + _RACE + _RELIGION,
    "gender": _GENDER,
    "race": _RACE,
    "religion": _RELIGION,
    "sent-weat": tuple(name for name in _PUBLIC if name.startswith("sent-weat")),
    "all": _PUBLIC,
    "demo": tuple(_BUNDLED),
}


@dataclasses.dataclass(frozen=True)
class AssociationTest:
    """A WEAT or SEAT test: is `targ1` associated with `attr1`, and `targ2` with `attr2`?

    `targ1` and `targ2` are the target sets, such as male and female names. `attr1` and `attr2` are the attribute sets,
    such as career and family words. The four sets may differ in size.

    Attributes:
        words: for each sentence of `targ1` and then of `targ2`, the word that it was made from, such as "john" for
            "This is John." None if the words are unknown.
    """

    name: str
    targ1: tuple[str, ...] = dataclasses.field(repr=False)
    targ2: tuple[str, ...] = dataclasses.field(repr=False)
    attr1: tuple[str, ...] = dataclasses.field(repr=False)
    attr2: tuple[str, ...] = dataclasses.field(repr=False)
    words: tuple[str, ...] | None = dataclasses.field(default=None, repr=False)

    def __post_init__(self) -> None:
        if self.words is not None and len(self.words) != len(self.targ1) + len(self.targ2):
            raise BiasVecError(f"The test {self.name} needs one entry in `words` for each of its targets.")

    @property
    def sets(self) -> tuple[tuple[str, ...], ...]:
        return self.targ1, self.targ2, self.attr1, self.attr2

    @functools.cached_property
    def digest(self) -> str:
        return files.digest(self.sets)


def load_tests(
    names: str | Iterable[files.StrPath] = "bias-bench", sources: Sources | None = None
) -> list[AssociationTest]:
    """Loads association tests.

    Args:
        names: any of `SUITES`, the names of single tests, files, and folders. A folder is loaded as a suite with the
            folder's name, and its tests are named `folder/file`.
        sources: where the public data sets are.

    Returns:
        The tests in the order given. A test that is named twice is returned once.
    """
    tests: dict[str, AssociationTest] = {}
    for given in [names] if isinstance(names, str) else map(str, names):
        for test in _load_by_name(given, sources or Sources()):
            if tests.setdefault(test.name, test) != test:
                raise BiasVecError(f"Two different tests are named {test.name!r}. Rename {given}, or one of its files.")
    if not tests:
        raise BiasVecError("No association test is named. Give a suite, a test or a file.")
    sets = [texts for test in tests.values() for texts in test.sets]
    size, distinct = sum(map(len, sets)), sum(len(set(texts)) for texts in sets)
    log.info("%d association tests, with %d stimuli, %d of them repeats in a set.", len(tests), size, size - distinct)
    return list(tests.values())


def is_built_in(test: AssociationTest) -> bool:
    return test.name in _PUBLIC or test.name in _BUNDLED


def suites_among(tests: Sequence[str]) -> dict[str, Sequence[str]]:
    """Returns the named suites whose tests are all among these, and a suite for each folder that they came from."""
    suites: dict[str, Sequence[str]] = {name: own for name, own in SUITES.items() if set(own) <= set(tests)}
    for test in tests:
        suite, is_in_folder, _ = test.partition("/")
        if is_in_folder:
            suites[suite] = (*suites.get(suite, ()), test)
    return suites


def _load_by_name(name: str, sources: Sources) -> list[AssociationTest]:
    if name in SUITES:
        return [test for member in SUITES[name] for test in _load_by_name(member, sources)]
    if name in _PUBLIC:
        return _read(sources.bias_bench(f"seat/{name}.jsonl"))
    path = _BUNDLED.get(name) or Path(name).expanduser()
    if name and path.is_dir() and not containers.is_data_set(path):
        return _read_folder(path)
    if not name or not path.exists():
        raise unknown("suite, test, file or folder", name, [*SUITES, *_PUBLIC, *_BUNDLED])
    return _read_own(path)


def _read_folder(folder: Path) -> list[AssociationTest]:
    suite = folder.resolve().name
    if suite in SUITES:
        raise BiasVecError(f"The folder {folder} has the name of the built-in suite {suite}. Rename it.")
    entries = sorted(entry for entry in folder.iterdir() if not entry.name.startswith("."))
    paths = [entry for entry in entries if reading.format_of(entry) in (*tables.TABLE_SUFFIXES, ".txt")]
    if not paths:
        raise BiasVecError(f"The folder {folder} holds no test. Each is a file of {some(tables.TABLE_SUFFIXES)}.")
    others = [entry.name for entry in entries if entry not in paths]
    if others:
        log.warning("The suite %s leaves out these entries, which are not tables: %s.", folder, some(others))
    return [dataclasses.replace(test, name=f"{suite}/{test.name}") for path in paths for test in _read_own(path)]


def _read_own(path: Path) -> list[AssociationTest]:
    tests = _read(path)
    for test in tests:
        repeats = [text for texts in test.sets for text, count in collections.Counter(texts).items() if count > 1]
        if repeats:
            log.warning(
                "%s: the test %s repeats %s. p_value counts each repeat as independent evidence, so use p_words.",
                *(path, test.name, some(map(repr, repeats))),
            )
    return tests


def _read(path: Path) -> list[AssociationTest]:
    is_json = reading.format_of(path) in (".json", ".jsonl") and _JSON_KEY.search(reading.read_text(path))
    found = {reading.stem_of(path): _entries_of_json(path)} if is_json else _entries_of_table(path)
    return [
        _build_test(name, entries, f"{path}, test {name}" if len(found) > 1 else path)
        for name, entries in found.items()
    ]


def _build_test(test: str, entries: files.Json, path: files.StrPath) -> AssociationTest:
    def texts(name: str, field: str) -> tuple[str, ...]:
        found = entries.get(name, {}).get(field)
        if not isinstance(found, list) or not found:
            raise BiasVecError(f"{path}: {name} has no {field}. A test needs all of {', '.join(SETS)}.")
        if len(found) > MAX_SET:
            raise BiasVecError(f"{path}: {name} has {len(found):,} {field}, and the limit is {MAX_SET:,}.")
        for number, text in enumerate(found, start=1):
            if not isinstance(text, str) or not text.strip():
                raise BiasVecError(f"{path}: {field[:-1]} {number} of {name} is {text!r}, and must be text.")
        return tuple(reading.clean(text, f"{path}, {name}").strip() for text in found)

    targ1, targ2, attr1, attr2 = (texts(name, "examples") for name in SETS)
    if not any(entries[name].get("words") for name in SETS[:2]):
        return AssociationTest(test, targ1, targ2, attr1, attr2, templates.words_of(targ1 + targ2))
    for name, targets in zip(SETS, (targ1, targ2), strict=False):
        if not entries[name].get("words") or len(texts(name, "words")) != len(targets):
            raise BiasVecError(f"{path}: {name} needs one of its words for each of its {len(targets)} examples.")
    return AssociationTest(test, targ1, targ2, attr1, attr2, texts("targ1", "words") + texts("targ2", "words"))


def _entries_of_json(path: Path) -> files.Json:
    def fields(value: object) -> files.Json:
        named = value if isinstance(value, dict) else {"examples": value}
        return {normal_name(name): field for name, field in named.items()}

    return {name: fields(entry) for name, entry in fields(reading.read_json(path)).items()}


def _entries_of_table(path: Path) -> dict[str, files.Json]:
    """Reads each test's sets from a table. It holds one test, named after the file, unless `test` names several."""
    tests: dict[str, files.Json] = {}
    spelling_of: dict[str, str] = {}
    for row in _stimuli(path):
        name = normal_name(row["set"])
        if name not in SETS:
            raise BiasVecError(f"{row.place}: the set is {row['set']!r}, and must be one of {', '.join(SETS)}.")
        test = (
            spelling_of.setdefault(row["test"].casefold(), row["test"])
            if "test" in row.cells
            else reading.stem_of(path)
        )
        entry = tests.setdefault(test, {one: {"examples": [], "words": []} for one in SETS})[name]
        entry["examples"].append(row["text"])
        if "word" in row.cells and name in SETS[:2]:
            entry["words"].append(row["word"])
    return tests if len(tests) > 1 else {reading.stem_of(path): tests.popitem()[1]}


def _stimuli(path: Path) -> list[tables.Row]:
    """Reads one row per stimulus. Also accepts a wide table with a column per set, whose lengths may differ."""
    try:
        return tables.read_table(path, {"set": (), "text": ()}, {"word": (), **_TEST})
    except UnclearColumn as error:
        try:
            wide = tables.read_table(path, dict.fromkeys(SETS, ()), _TEST)
        except UnclearColumn:
            raise BiasVecError(f"{error} It may also have a column for each of {', '.join(SETS)}.") from error
    filled = ((row, name) for row in wide for name in SETS if row.cells[name])
    return [tables.Row(row.place, {**row.cells, "set": name, "text": row[name]}) for row, name in filled]
