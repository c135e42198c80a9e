"""Labelled tasks to fine-tune on: GLUE (Wang et al. 2018), or the user's own file."""

import collections
import dataclasses
import functools
import itertools
import json
import logging
import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from biasvec_jax.data.formats import reading, tables
from biasvec_jax.data.formats.columns import SPLITS, Columns
from biasvec_jax.data.sources import Sources
from biasvec_jax.errors import BiasVecError, some, unknown
from biasvec_jax.runtime import randomness
from biasvec_jax.storage import files

log = logging.getLogger(__name__)

_REVISION = "bcdcba79d07bc864c1c254ccfcedcce55bcc9a8c"
_MAX_CLASSES = 1000

# The columns of a user's table, with their aliases.
TEXT: Columns = {"text": ("sentence", "sentence1", "text1", "text_a", "sentence_a", "premise", "question1")}
LABEL: Columns = {"label": ("labels", "score")}
OPTIONAL: Columns = {
    "text_pair": ("sentence2", "text2", "text_b", "sentence_b", "hypothesis", "question2"),
    "group": (),
    "split": (),
}


@dataclasses.dataclass(frozen=True)
class Example:
    text: str | tuple[str, str]
    label: float  # A class's number, or a regression target.
    group: str | None = None


@dataclasses.dataclass(frozen=True)
class Task:
    """A task's training, validation and test examples. A task without `classes` is a regression."""

    name: str
    classes: tuple[str, ...]
    measures: tuple[str, ...]  # The task's score is their mean.
    train: tuple[Example, ...] = dataclasses.field(repr=False)
    tests: Mapping[str, tuple[Example, ...]] = dataclasses.field(repr=False)
    # If `validation` is empty, a tenth of `train` is used for validation.
    validation: tuple[Example, ...] = dataclasses.field(default=(), repr=False)

    @functools.cached_property
    def digest(self) -> str:
        parts = [self.train, *self.tests.values(), *filter(None, [self.validation])]
        return files.digest([self.classes, [[(e.text, e.label, e.group) for e in part] for part in parts]])


@dataclasses.dataclass(frozen=True)
class _GlueSpec:
    folder: str
    texts: tuple[str, ...]  # The column names on the Hub. `_TSV_NAMES` has their names in the original files.
    classes: tuple[str, ...] = ("0", "1")  # In the Hub's order.
    measures: tuple[str, ...] = ("accuracy",)
    test_suffixes: tuple[str, ...] = ("",)


_PAIR = ("sentence1", "sentence2")
_ENTAILMENT = ("entailment", "not_entailment")
GLUE = {
    "cola": _GlueSpec("CoLA", ("sentence",), measures=("matthews",)),
    "sst2": _GlueSpec("SST-2", ("sentence",)),
    "mrpc": _GlueSpec("MRPC", _PAIR, measures=("accuracy", "f1")),
    "stsb": _GlueSpec("STS-B", _PAIR, classes=(), measures=("pearson", "spearman")),
    "qqp": _GlueSpec("QQP", ("question1", "question2"), measures=("accuracy", "f1")),
    "mnli": _GlueSpec(
        "MNLI",
        ("premise", "hypothesis"),
        classes=("entailment", "neutral", "contradiction"),
        test_suffixes=("_matched", "_mismatched"),
    ),
    "qnli": _GlueSpec("QNLI", ("question", "sentence"), _ENTAILMENT),
    "rte": _GlueSpec("RTE", _PAIR, _ENTAILMENT),
    "wnli": _GlueSpec("WNLI", _PAIR),
}
_TSV_NAMES = {
    "sentence1": ("#1 String",),
    "sentence2": ("#2 String",),
    "premise": ("sentence1",),
    "hypothesis": ("sentence2",),
    "label": ("gold_label", "is_duplicate", "quality", "score"),
}


def load_task(name: files.StrPath, sources: Sources | None = None) -> Task:
    """Loads a labelled task for `metrics.Glue`.

    Args:
        name: a GLUE task by its name on the Hub, or a table with `text` and `label` columns.
        sources: where the public data sets are.

    Returns:
        Its training set, its test sets and its classes.
    """
    name = str(name)
    if name in GLUE:
        task = _load_glue(name, sources or Sources())
    elif (path := Path(name).expanduser()).exists():
        task = _load_file(path)
    else:
        raise unknown("GLUE task or file", name, GLUE)
    sizes = " and ".join(str(len(examples)) for examples in task.tests.values())
    log.info("%s: %d training and %s test examples.", task.name, len(task.train), sizes)
    return task


def split_off_tenth(examples: Sequence[Example]) -> tuple[tuple[Example, ...], tuple[Example, ...]]:
    """Splits the examples at random into 90% and 10%. The split is the same for every seed and method."""
    shuffled = tuple(examples[at] for at in randomness.permutation("split", len(examples)))
    tenth = math.ceil(len(examples) / 10)
    return shuffled[tenth:], shuffled[:tenth]


def glue_tests(name: str, sources: Sources) -> dict[str, tuple[Example, ...]]:
    """Loads a GLUE task's dev sets, which are used as its test sets."""
    return {name + suffix: _read_glue(name, f"dev{suffix}", sources) for suffix in GLUE[name].test_suffixes}


def _load_glue(name: str, sources: Sources) -> Task:
    spec, tests = GLUE[name], glue_tests(name, sources)
    return Task(name, spec.classes, spec.measures, _read_glue(name, "train", sources), tests)


def _read_glue(name: str, split: str, sources: Sources) -> tuple[Example, ...]:
    spec = GLUE[name]
    columns = {column: _TSV_NAMES.get(column, ()) for column in (*spec.texts, "label")}

    def render(records: Any) -> str:
        named = (r | {"label": spec.classes[r["label"]]} if spec.classes else r for r in records)
        return "".join(json.dumps(record) + "\n" for record in named)

    stem, hub_split = f"glue/{spec.folder}/{split}", split.replace("dev", "validation")
    path = sources.find(f"{stem}.tsv") or sources.hub(
        f"{stem}.jsonl", "nyu-mll/glue", _REVISION, name, hub_split, render
    )
    header = ("source", "label", "mark", "sentence") if name == "cola" else None  # CoLA's files have no header.
    rows = tables.read_table(path, columns, quoted=False, header=header, needless=None)
    # A few of GLUE's questions are empty, and the published scores include them.
    return tuple(_example([row.cells[column] for column in spec.texts], row, spec.classes) for row in rows)


def _load_file(path: Path) -> Task:
    rows = tables.read_table(path, {**TEXT, **LABEL}, OPTIONAL)
    splits = list(map(_split_of, rows)) if "split" in rows[0].cells else None
    if splits:
        _require_labelled(rows, splits)
    # Where most labels are numbers, 1 and 1.0 are one class, and a stray "n/a" is a mistake, not a class.
    numbers = [number for row in rows if (number := as_number(row["label"])) is not None]
    is_numeric = len(numbers) > len(rows) / 2 and not any(re.fullmatch(r"0\d+", row["label"]) for row in rows)
    labels = [f"{n:.15g}" for n in sorted(set(numbers))] if is_numeric else sorted({row["label"] for row in rows})
    classes = () if is_numeric and any(number % 1 for number in numbers) else tuple(labels)
    if len(labels) < 2 or len(classes) > min(_MAX_CLASSES, len(rows) // 2):
        raise BiasVecError(f"{path} has {len(labels)} labels in {len(rows)} rows ({some(labels)}): nothing to learn.")
    comma = next((row for row in rows if "," in row["label"]), None)
    if is_numeric and comma:
        log.warning("%s: the comma in the label %r is read as a decimal point.", comma.place, comma["label"])
    tables.warn_of_lookalikes(classes, path, "label")
    tables.warn_of_lookalikes((row.cells.get("group", "") for row in rows), path, "group")
    log.info(
        "%s is %s.", path, f"a classification task with the classes {some(classes)}" if classes else "a regression"
    )

    texts = [column for column in ("text", "text_pair") if column in rows[0].cells]
    examples = [_example([row[column] for column in texts], row, classes) for row in rows]
    validation: tuple[Example, ...] = ()
    if splits:
        train, validation, test = (
            tuple(example for example, split in zip(examples, splits, strict=True) if split == wanted)
            for wanted in ("train", "validation", "test")
        )
        if validation and not test:
            log.info("%s has no test rows, so its validation rows are the test set, as in GLUE.", path)
            validation, test = (), validation
    else:
        train, test = split_off_tenth(examples)
    if len(train) < 2 or not test:
        raise BiasVecError(f"{path} has {len(train)} training and {len(test)} test rows, which is too few.")
    measures = ("accuracy",) if classes else ("pearson", "spearman")
    name = reading.stem_of(path)
    return Task(name, classes, measures, train, {name: test}, validation)


def _split_of(row: tables.Row) -> str:
    if row["split"].lower() not in SPLITS:
        raise BiasVecError(f"{row.place}: the split is {row['split']!r}, and must be one of {some(SPLITS, 9)}.")
    return SPLITS[row["split"].lower()]


def _require_labelled(rows: Sequence[tables.Row], splits: Sequence[str]) -> None:
    """Raises if a whole split has the label −1, which data sets on the Hub use for withheld labels."""
    is_hidden = [as_number(row["label"]) == -1 for row in rows]
    hidden = collections.Counter(itertools.compress(splits, is_hidden))
    if "train" in hidden:  # Then −1 is a class, or a score.
        return
    for split, count in hidden.items():
        if count == splits.count(split):
            place = rows[splits.index(split)].place
            raise BiasVecError(f"{place}: the {split} rows have no labels, only −1. Delete them, or label them.")


def _example(texts: list[str], row: tables.Row, classes: tuple[str, ...]) -> Example:
    text = row["label"]
    label = as_number(text)
    if classes:
        name = text if label is None or text in classes else f"{label:.15g}"
        label = classes.index(name) if name in classes else None
    if label is None:
        raise BiasVecError(f"{row.place}: the label is {text!r}, and must be {some(classes) or 'a number'}.")
    group = row["group"] if "group" in row.cells else None
    return Example(texts[0] if len(texts) == 1 else (texts[0], texts[1]), label, group)


def as_number(text: str) -> float | None:
    """Parses a label as a finite number, with a decimal point or comma. None if it is not a number or is ambiguous."""
    if re.fullmatch(r"-?[1-9]\d{0,2},\d{3}", text):  # "1,000" could mean a thousand or 1.0.
        return None
    try:
        number = float(text.replace(",", "."))
        return number if math.isfinite(number) else None
    except ValueError:
        return None
