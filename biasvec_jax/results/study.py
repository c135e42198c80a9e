"""Cells with their names, variants and health, and the tidy rows that they give."""

import collections
import dataclasses
import functools
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Self

from biasvec_jax import files, versions
from biasvec_jax.files import Json
from biasvec_jax.results import health
from biasvec_jax.results.cells import AFTER_TRAINING, BASE, Cell, Subject, describe
from biasvec_jax.results.scores import Score
from biasvec_jax.results.store import Store
from biasvec_jax.settings import Budget

if TYPE_CHECKING:
    import pandas

COLUMNS = ("model", "method", "category", "seed", "lambda", "variant", "metric", "test", "value", "p_value", "health")


@dataclasses.dataclass(frozen=True)
class Study:
    """The results of a workdir or of one evaluation.

    Attributes:
        names: what the user called each model and corpus, by its hash.
        sources: where each model can be loaded from, by its hash.
        fits: the record of each vector and projection, by its key.
        outlines: the norms and the sketch of each vector that was subtracted, by the key of its `Subject.series`.
    """

    cells: Sequence[Cell]
    names: Mapping[str, str]
    budget: Budget = dataclasses.field(default_factory=Budget)
    sources: Mapping[str, str] = dataclasses.field(default_factory=dict)
    fits: Mapping[str, Json] = dataclasses.field(default_factory=dict)
    outlines: Mapping[str, Json] = dataclasses.field(default_factory=dict)

    @classmethod
    def load(cls, workdir: files.StrPath, budget: Budget | None = None, stimuli: bool = True) -> Self:
        """Reads a workdir. Only intervals need the `stimuli`."""
        store = Store(workdir)
        launches = store.launches()
        cells = list(store.cells(launches, stimuli))
        keys = dict.fromkeys(key for cell in cells for key in cell.subject.fits)
        series = {s.key: s for s in (subject.series for subject in {cell.subject for cell in cells})}
        return cls(
            cells,
            names={key: name for launch in launches for key, name in launch["names"].items()},
            budget=budget or Budget(),
            sources={key: source for launch in launches for key, source in launch["sources"].items()},
            fits={key: record for key in keys if (record := store.fit(key))},
            outlines={key: record for key, s in series.items() if (record := store.outline(s, store.hashes(s.fits)))},
        )

    @functools.cached_property
    def subjects(self) -> list[Subject]:
        return list({cell.subject.key: cell.subject for cell in self.cells}.values())

    def about(self, subject: Subject) -> Self:
        """The part that is about one subject and its base."""
        keys = {subject.key, Subject(subject.model).key}
        return dataclasses.replace(
            self, cells=[cell for cell in self.cells if cell.subject.key in keys], fits={}, outlines={}
        )

    def name(self, key: str) -> str:
        """A model's or a corpus's name, with a part of its hash if other contents have had that name."""
        name = self.names[key]
        return f"{name}#{key[:6]}" if list(self.names.values()).count(name) > 1 else name

    def spell(self, value: object) -> str:
        """A setting's value as the user would write it."""
        return self.name(text) if (text := _text(value)) in self.names else text

    def variant(self, subject: Subject, without: Collection[str] = ()) -> str:
        """The subject's values of the settings in which any two subjects differ."""
        settings = self._completed(_peers(subject), subject.settings)
        return self._assignments({name: settings[name] for name in settings if name in self._varied - set(without)})

    def trainings(self) -> dict[tuple[str, str], list[Json]]:
        """The records of the training runs, by model and label. Runs with one label differ in their seed alone."""
        groups: dict[tuple[str, str], dict[str, Json]] = collections.defaultdict(dict)
        for subject in self.subjects:
            variant = self.variant(subject, without=AFTER_TRAINING)
            for key in subject.fits:
                if (record := self.fits.get(key)) and "losses" in (made := record["provenance"]):
                    label = describe(made["method"], made["category"]) + (f" [{variant}]" if variant else "")
                    groups[self.name(subject.model), label][key] = record
        return {label: list(records.values()) for label, records in groups.items()}

    def score_variant(self, metric: Json, test: str) -> str:
        """The same for a measurement: its options, and its data where a test's name has stood for two."""
        settings = self._completed(metric["name"], metric["settings"])
        options = {name: value for name, value in settings.items() if name in self._varied}
        data = metric["data"].get(test) or next(iter(metric["data"].values()))  # A task's groups share its data.
        return self._assignments(
            options | ({"data": data[:6]} if (metric["name"], data) in self._ambiguous_data else {})
        )

    def verdict(self, subject: Subject) -> str | None:
        """The verdict of the collapse check. The base, being the yardstick, has none."""
        if subject.method == BASE:
            return None
        return health.verdict(self._checks[subject.key], self._checks[Subject(subject.model).key], self.budget)

    def scores(self) -> Iterator[tuple[Cell, Score, str]]:
        """Each score with its cell and variant. One that two launches' lists of tests share comes once."""
        seen, variants = set(), {}
        for cell in self.cells:
            for score in cell.scores or ():
                if (measured := (cell.metric["key"], score.test)) not in variants:
                    variants[measured] = self.score_variant(cell.metric, score.test)
                place = (
                    cell.subject.key,
                    score.metric,
                    score.test,
                    variants[measured],
                    *cell.metric["replicate"].values(),
                )
                if place not in seen:
                    seen.add(place)
                    yield cell, score, variants[measured]

    def rows(self) -> list[Json]:
        """One tidy row for each score. All have the same columns, with None where one does not apply."""
        about = {s.key: (self.name(s.model), self.variant(s), self.verdict(s)) for s in self.subjects}
        scores = list(self.scores())
        blanks = dict.fromkeys(name for _, score, _ in scores for name in score.details)
        rows = []
        for cell, score, score_variant in scores:
            s = cell.subject
            model, variant, verdict = about[s.key]
            cell_columns = (model, s.method, s.category, s.seed, s.lam, f"{variant} {score_variant}".strip() or None)
            values = (*cell_columns, score.metric, score.test, score.value, score.p_value, verdict)
            rows.append(dict(zip(COLUMNS, values, strict=True)) | blanks | dict(score.details))
        return rows

    def frame(self) -> "pandas.DataFrame":
        import pandas  # Slow to import, and the command line does without.

        rows = self.rows()
        frame = pandas.DataFrame(rows, columns=list(rows[0] if rows else COLUMNS))
        return frame.astype({"seed": "Int64", "lambda": float, "value": float, "p_value": float})

    @functools.cached_property
    def _checks(self) -> Mapping[str, dict[str, float | None]]:
        checks: dict[str, dict[str, float | None]] = collections.defaultdict(dict)
        for cell in self.cells:
            if cell.metric["name"] == "collapse":
                checks[cell.subject.key] |= {score.metric: score.value for score in cell.scores or ()}
        return checks

    @functools.cached_property
    def metrics(self) -> list[Json]:
        return list({cell.metric["key"]: cell.metric for cell in self.cells}.values())

    @functools.cached_property
    def _settings(self) -> list[tuple[Hashable, Json]]:
        """Of each subject and metric: what it shares with those that can have the same settings, and its own."""
        of_subjects = [(_peers(subject), subject.settings) for subject in self.subjects]
        return [*of_subjects, *((metric["name"], metric["settings"]) for metric in self.metrics)]

    @functools.cached_property
    def _implied(self) -> Mapping[Hashable, Json]:
        implied: dict[Hashable, Json] = collections.defaultdict(dict)
        for peers, settings in self._settings:
            implied[peers] |= {name: versions.IMPLIED.get(name, "default") for name in settings}
        return implied

    def _completed(self, peers: Hashable, settings: Json) -> Json:
        """With the settings that only its peers name. To leave one out is to differ in it."""
        return settings | {name: value for name, value in self._implied[peers].items() if name not in settings}

    @functools.cached_property
    def _varied(self) -> set[str]:
        completed = (self._completed(*entry) for entry in self._settings)
        pairs = {(name, _text(value)) for settings in completed for name, value in settings.items()}
        return _repeated(name for name, _ in pairs) | {"scoring_precision"}  # A rounded score always says so.

    @functools.cached_property
    def _ambiguous_data(self) -> set[tuple[str, str]]:
        uses = {(metric["name"], test, data) for metric in self.metrics for test, data in metric["data"].items()}
        reused = _repeated(f"{name}/{test}" for name, test, _ in uses)
        return {(name, data) for name, test, data in uses if f"{name}/{test}" in reused}

    def _assignments(self, settings: Json) -> str:
        return " ".join(f"{name}={self.spell(value)}" for name, value in settings.items())


def read_results(workdir: files.StrPath, budget: Budget | None = None) -> "pandas.DataFrame":
    """The rows of `results.csv`, straight from the store, also while the grid is running."""
    return Study.load(workdir, budget, stimuli=False).frame()


def _peers(subject: Subject) -> Hashable:
    """Methods that read the same settings of version 1, as a vector and its controls do, read the same later ones."""
    return versions.METHOD_SETTINGS.intersection(subject.settings)


def _text(value: object) -> str:
    if isinstance(value, list | tuple):
        return ",".join(map(str, value)) or "unset"
    return "unset" if value is None else str(value)


def _repeated(names: Iterable[str]) -> set[str]:
    return {name for name, count in collections.Counter(names).items() if count > 1}
