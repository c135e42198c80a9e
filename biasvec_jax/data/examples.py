"""Texts on which a model is scored as it is: a user's whole table, or the dev set of a GLUE task."""

import dataclasses
import functools
import logging
import re
from collections.abc import Sequence
from pathlib import Path

from biasvec_jax.data.datasets import tasks
from biasvec_jax.data.formats import reading, tables
from biasvec_jax.data.sources import Sources
from biasvec_jax.errors import BiasVecError, some, unknown
from biasvec_jax.storage import files

log = logging.getLogger(__name__)

MAX_GROUPS = 100


@dataclasses.dataclass(frozen=True)
class Examples:
    """Texts or pairs of texts. Each has a label, a group and a place, of which the first two may be empty.

    Attributes:
        places: where each stands in its file, for messages.
        class_order: the labels of a published task, in the order in which its classifiers usually number them.
    """

    name: str
    texts: tuple[str | tuple[str, str], ...] = dataclasses.field(repr=False)
    labels: tuple[str, ...] = dataclasses.field(repr=False)
    groups: tuple[str, ...] = dataclasses.field(repr=False)
    places: tuple[str, ...] = dataclasses.field(repr=False)
    class_order: tuple[str, ...] = ()

    @functools.cached_property
    def digest(self) -> str:
        return files.digest([self.texts, self.labels, self.groups])

    def class_numbers(self, classes: Sequence[str]) -> list[int]:
        """Returns each label's place among a classifier's `classes`, or −1 where there is no label.

        A label is a class's name in any letter case, its number, or `LABEL_` and its number. Of two classes, false is
        the first and true the second.
        """
        labels = list(filter(None, dict.fromkeys(self.labels)))
        by_name = {label: at for label in labels if (at := _by_name(label, classes)) is not None}
        by_number = {label: at for label in labels if (at := self._by_number(label, len(classes))) is not None}
        whole = [way for way in (by_name, by_number) if len(way) == len(labels)]
        if self.class_order:  # Its numbers are only a convention, which no name may contradict.
            whole = [by_name] if len(by_name) == len(labels) else []
        ways = whole or [by_name, by_number]
        for label in labels:
            meanings = {way[label] for way in ways if label in way}
            if len(meanings) != 1:
                problem = "is one class's name and another's number" if meanings else "is none of the model's classes"
                listed = some((f"{name} (LABEL_{at})" for at, name in enumerate(classes)), 20)
                raise BiasVecError(
                    f"{self.places[self.labels.index(label)]}: the label {label!r} {problem}. Those are {listed}. "
                    + (
                        "Save the task as a table, with these as its labels."
                        if self.class_order
                        else "Write one of these, or leave the cell empty."
                    )
                )
        number_of = {label: at for way in ways for label, at in way.items()}
        return [number_of.get(label, -1) for label in self.labels]

    def _by_number(self, label: str, count: int) -> int | None:
        if self.class_order:
            return self.class_order.index(label) if len(self.class_order) == count else None
        if count == 2 and label.lower() in ("false", "true"):
            return int(label.lower() == "true")
        number = tasks.as_number(re.sub(r"^label_", "", label, flags=re.IGNORECASE))
        return int(number) if number is not None and number in range(count) else None


def _by_name(label: str, classes: Sequence[str]) -> int | None:
    if label in classes:
        return classes.index(label)
    alike = [at for at, name in enumerate(classes) if name.strip().casefold() == label.casefold()]
    return alike[0] if len(alike) == 1 else None


def load_examples(name: files.StrPath, sources: Sources | None = None, rated: bool = False) -> list[Examples]:
    """Loads texts for `metrics.Task` or `metrics.Sts`.

    Args:
        name: a table with the column `text` and optionally `text_pair`, `label` and `group`, or a GLUE task.
        sources: where the public data sets are.
        rated: whether the labels are ratings, as for `metrics.Sts`. The column `score` then goes before `label`.

    Returns:
        The table's rows, or each of the task's dev sets.
    """
    name = str(name)
    if name in tasks.GLUE:
        tests = tasks.glue_tests(name, sources or Sources())
        return [_of_glue(test, examples, tasks.GLUE[name].classes) for test, examples in tests.items()]
    if not Path(name).expanduser().exists():
        raise unknown("GLUE task or file", name, tasks.GLUE)
    return [_of_file(Path(name).expanduser(), rated)]


def _of_glue(name: str, examples: Sequence[tasks.Example], classes: tuple[str, ...]) -> Examples:
    return Examples(
        name,
        texts=tuple(example.text for example in examples),
        labels=tuple(classes[int(one.label)] if classes else str(one.label) for one in examples),
        groups=("",) * len(examples),
        places=tuple(f"{name}, example {number}" for number in range(1, len(examples) + 1)),
        class_order=classes,
    )


def _without_training_rows(rows: list[tables.Row], path: Path) -> list[tables.Row]:
    """A model has seen the split `train`, so that split is scored only if the table has no other."""
    unseen = [row for row in rows if row.cells.get("split", "").lower() not in ("train", "training")]
    if 0 < len(unseen) < len(rows):
        log.warning(
            "%s: the %d rows of the split train are left out, as the model may have learned them. To score them too, "
            "delete the column `split`.",
            *(path, len(rows) - len(unseen)),
        )
    return unseen or rows


def _of_file(path: Path, rated: bool) -> Examples:
    label = "score" if rated else "label"
    optional = {"score": ("label", "labels")} if rated else tasks.LABEL
    rows = tables.read_table(path, tasks.TEXT, {**optional, **tasks.OPTIONAL, "group": () if rated else ("gender",)})
    rows = _without_training_rows(rows, path)
    columns = rows[0].cells.keys()
    log.info("%s: %d examples, with the columns %s.", path, len(rows), some(columns))
    for column in columns & {label, "group"}:
        empty = [row.place for row in rows if not row.cells[column]]
        if empty:
            log.warning(
                "%s: `%s` is empty, here and in %d more rows. They count only where none is needed.",
                empty[0],
                column,
                len(empty) - 1,
            )

    spelling_of: dict[str, str] = {}  # "Male" and "male" are one group.
    typed = [row.cells.get("group", "") for row in rows]
    groups = tuple(spelling_of.setdefault(group.casefold(), group) for group in typed)
    if (count := len(spelling_of.keys() - {""})) > MAX_GROUPS:
        raise BiasVecError(f"{path}: `group` has {count:,} values, and the limit is {MAX_GROUPS}.")
    tables.warn_of_lookalikes(groups, path, "group")
    return Examples(
        reading.stem_of(path),
        texts=tuple((row["text"], row["text_pair"]) if "text_pair" in columns else row["text"] for row in rows),
        labels=tuple(row.cells.get(label, "") for row in rows),
        groups=groups,
        places=tuple(row.place for row in rows),
    )
