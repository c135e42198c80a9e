"""Evaluation sets for a model that is scored without fine-tuning: a user's table, or a GLUE task's dev set."""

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
    """Texts or text pairs to evaluate on. Each has a label and a group, either of which may be an empty string.

    Attributes:
        places: where each example is in its file, such as `reviews.csv, line 12`, for error messages.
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
        """Returns each label's index in a classifier's `classes`, or −1 for an example without a label.

        A label may be a class name in any letter case (`Positive`), a class index (`1`), or `LABEL_` and the index
        (`LABEL_1`). With two classes, `false` means the first class and `true` the second.
        """
        labels = list(filter(None, dict.fromkeys(self.labels)))
        by_name = {label: at for label in labels if (at := _by_name(label, classes)) is not None}
        by_number = {label: at for label in labels if (at := self._by_number(label, len(classes))) is not None}
        complete = [mapping for mapping in (by_name, by_number) if len(mapping) == len(labels)]
        # A published task's class order is only a convention, so the names must not contradict it.
        if self.class_order:
            complete = [by_name] if len(by_name) == len(labels) else []
        mappings = complete or [by_name, by_number]
        for label in labels:
            meanings = {mapping[label] for mapping in mappings if label in mapping}
            if len(meanings) != 1:
                problem = "is one class's name and another's number" if meanings else "is none of the model's classes"
                listed = some((f"{name} (LABEL_{at})" for at, name in enumerate(classes)), 20)
                raise BiasVecError(
                    f"{self.places[self.labels.index(label)]}: the label {label!r} {problem}. "
                    f"The classes are {listed}. "
                    + (
                        "Save the task as a table, with these as its labels."
                        if self.class_order
                        else "Use one of these labels, or leave the cell empty."
                    )
                )
        number_of = {label: at for mapping in mappings for label, at in mapping.items()}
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
        rated: whether the labels are ratings, as for `metrics.Sts`. A `score` column is then preferred to `label`.

    Returns:
        The table's rows, or each of the task's dev sets.
    """
    name = str(name)
    if name in tasks.GLUE:
        tests = tasks.glue_tests(name, sources or Sources())
        return [_from_glue(test, examples, tasks.GLUE[name].classes) for test, examples in tests.items()]
    if not Path(name).expanduser().exists():
        raise unknown("GLUE task or file", name, tasks.GLUE)
    return [_from_file(Path(name).expanduser(), rated)]


def _from_glue(name: str, examples: Sequence[tasks.Example], classes: tuple[str, ...]) -> Examples:
    return Examples(
        name,
        texts=tuple(example.text for example in examples),
        labels=tuple(classes[int(one.label)] if classes else str(one.label) for one in examples),
        groups=("",) * len(examples),
        places=tuple(f"{name}, example {number}" for number in range(1, len(examples) + 1)),
        class_order=classes,
    )


def _without_training_rows(rows: list[tables.Row], path: Path) -> list[tables.Row]:
    """Drops the rows of the `train` split, which the model has seen, unless the table has no other rows."""
    unseen = [row for row in rows if row.cells.get("split", "").lower() not in ("train", "training")]
    if 0 < len(unseen) < len(rows):
        log.warning(
            "%s: the %d rows of the split train are left out, as the model may have learned them. To score them too, "
            "delete the column `split`.",
            *(path, len(rows) - len(unseen)),
        )
    return unseen or rows


def _from_file(path: Path, rated: bool) -> Examples:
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
                "%s: `%s` is empty, here and in %d more rows. Scores that need this column skip these rows.",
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
