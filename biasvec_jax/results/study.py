"""`Study`, which gives a store's cells their names, variants and health, and turns them into result rows."""

import collections
import dataclasses
import functools
import os
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self

from biasvec_jax.errors import BiasVecError
from biasvec_jax.results import variants
from biasvec_jax.results.assessment import Assessor
from biasvec_jax.results.cells import AFTER_TRAINING, MADE_ON, Cell, Subject, describe
from biasvec_jax.results.health import Assessment
from biasvec_jax.results.manifest import Manifest, last_choosing
from biasvec_jax.results.records import FitRecord, MethodRecord, MetricRecord, VectorSummary
from biasvec_jax.results.scores import Score
from biasvec_jax.results.store import Store
from biasvec_jax.settings import Budget, Choosing
from biasvec_jax.settings.checks import require_instance
from biasvec_jax.storage import files
from biasvec_jax.storage.files import Json

if TYPE_CHECKING:
    import pandas

COLUMNS = (
    "model",
    "method",
    "category",
    "seed",
    "lambda",
    "variant",
    "metric",
    "test",
    "value",
    "p_value",
    "health",
    "health_reason",
)


@dataclasses.dataclass(frozen=True)
class Study:
    """All the results of a store.

    Attributes:
        names, sources, heads, methods, notices: as in `Manifest`, merged over all launches.
        choosing: how the latest launch that said so chooses λ.
        swept: the settings that any launch swept. Each becomes a column of the result rows.
        launched_together: the subjects of each launch, or of each point of a launch's sweep.
        fits: maps the key of each vector and projection to its record.
        vector_summaries: maps the key of each `Subject.without_lambda` to the summary of its vector.
    """

    cells: Sequence[Cell]
    names: Mapping[str, str]
    budget: Budget = dataclasses.field(default_factory=Budget)
    sources: Mapping[str, str] = dataclasses.field(default_factory=dict)
    heads: Mapping[str, str] = dataclasses.field(default_factory=dict)
    methods: Mapping[str, MethodRecord] = dataclasses.field(default_factory=dict)
    swept: Sequence[str] = ()
    notices: Sequence[str] = ()
    choosing: Choosing = Choosing()
    launched_together: Sequence[Sequence[Subject]] = ()
    fits: Mapping[str, FitRecord] = dataclasses.field(default_factory=dict)
    vector_summaries: Mapping[str, VectorSummary] = dataclasses.field(default_factory=dict)

    @classmethod
    def load(cls, workdir: files.StrPath, budget: Budget | None = None, stimuli: bool = True) -> Self:
        """Reads a workdir. `stimuli=False` saves memory, but confidence intervals then lack their bootstrap draws."""
        store = Store(workdir)
        return cls.of_launches(store, store.launches(), budget, stimuli)

    @classmethod
    def of_launches(
        cls, store: Store, launches: Sequence[Manifest], budget: Budget | None = None, stimuli: bool = True
    ) -> Self:
        """Reads only the cells of these launches."""
        subjects = [subject for launch in launches for subject in launch.subjects]
        fits = {key: store.fit(key) for key in dict.fromkeys(key for subject in subjects for key in subject.fits)}
        curves = {subject.without_lambda.key: subject for subject in subjects}
        summaries = {key: store.vector_summary(subject, store.hashes(subject.fits)) for key, subject in curves.items()}

        methods: dict[str, MethodRecord] = {}
        for name, method in (item for launch in launches for item in launch.methods.items()):
            methods[name] = method._replace(settings=sorted({*methods.get(name, method).settings, *method.settings}))
        return cls(
            cells=list(store.cells(launches, stimuli)),
            names={key: name for launch in launches for key, name in launch.names.items()},
            budget=budget or Budget(),
            sources={key: source for launch in launches for key, source in launch.sources.items()},
            heads={key: digest for launch in launches for key, digest in launch.heads.items()},
            methods=methods,
            swept=list(dict.fromkeys(name for launch in launches for name in launch.swept)),
            notices=list(dict.fromkeys(notice for launch in launches for notice in launch.notices)),
            choosing=last_choosing(launches),
            launched_together=[launch.subjects for launch in launches],
            fits={key: record for key, record in fits.items() if record},
            vector_summaries={key: summary for key, summary in summaries.items() if summary},
        )

    @classmethod
    def of(cls, source: Any, budget: Budget | None = None) -> "Study":
        """Returns the study in a workdir, or the study behind the DataFrame that `experiments.evaluate` returned."""
        require_instance("budget", budget, Budget)
        if isinstance(source, str | os.PathLike):
            return cls.load(source, budget)
        if not isinstance(study := getattr(source, "study", None), Study):
            raise BiasVecError(
                "Confidence intervals need more than the rows. Give a grid's workdir, or the DataFrame of "
                "`experiments.evaluate` as it was returned, before any filtering."
            )
        return dataclasses.replace(study, budget=budget or study.budget)

    @functools.cached_property
    def subjects(self) -> list[Subject]:
        return list({cell.subject.key: cell.subject for cell in self.cells}.values())

    @functools.cached_property
    def metrics(self) -> list[MetricRecord]:
        return list({cell.metric.key: cell.metric for cell in self.cells}.values())

    @functools.cached_property
    def own_settings(self) -> set[str]:
        """The names of the settings that belong to one method alone."""
        return {name for method in self.methods.values() for name in method.settings}

    def is_control(self, method: str) -> bool:
        return method in self.methods and self.methods[method].is_control

    def about(self, subject: Subject) -> Self:
        """Returns a study with only one subject and its base model."""
        keys = {subject.key, Subject(subject.model).key}
        cells = [cell for cell in self.cells if cell.subject.key in keys]
        return dataclasses.replace(self, cells=cells, notices=(), choosing=Choosing(), fits={}, vector_summaries={})

    def name(self, key: str) -> str:
        """Returns the name of a model or corpus. If several share the name, the start of the hash is appended."""
        name = self.names[key]
        return f"{name}#{key[:6]}" if list(self.names.values()).count(name) > 1 else name

    def spell(self, value: object) -> str:
        """Returns a setting's value as the user would write it, with a name in place of a hash."""
        text = variants.as_text(value)
        return self.name(text) if text in self.names else text

    def variant(self, subject: Subject, without: Collection[str] = ()) -> str:
        """Returns the subject's values of the settings that vary between launches, such as `epochs=2 layers=11`."""
        varied = self._variants.of_subject(subject)
        return self._assignments({name: value for name, value in varied.items() if name not in without})

    def score_variant(self, metric: MetricRecord, test: str) -> str:
        """Returns a metric's values of the settings that vary between launches, for one of its tests."""
        return self._assignments(self._variants.of_test(metric, test))

    def trainings(self) -> dict[tuple[str, str], list[FitRecord]]:
        """Groups the records of training runs by model and label. Runs in a group differ only in their seed."""
        groups: dict[tuple[str, str], dict[str, FitRecord]] = collections.defaultdict(dict)
        for subject in self.subjects:
            for key in subject.fits:
                record = self.fits.get(key)
                if not record or "losses" not in record.provenance:
                    continue
                # A method's own settings do not affect a training run that it shares with another method.
                is_shared = record.provenance["method"] not in (
                    subject.method,
                    *self.methods[subject.method].control_of,
                )
                variant = self.variant(
                    subject, without={*AFTER_TRAINING, MADE_ON, *(self.own_settings if is_shared else ())}
                )
                label = describe(record.provenance["method"], record.provenance["category"])
                if MADE_ON in subject.settings:
                    label += f" on {self.name(subject.settings[MADE_ON])}"
                groups[self.name(subject.model), f"{label} [{variant}]" if variant else label][key] = record
        return {label: list(records.values()) for label, records in groups.items()}

    def health_of(self, subject: Subject) -> str | None:
        """Returns an edit's health, or None for a base model."""
        found = self.assessment(subject)
        return found.health if found else None

    def assessment(self, subject: Subject) -> Assessment | None:
        return self._assessments(subject)

    def is_control_for(self, control: Subject, edit: Subject) -> bool:
        """Whether `control` is a control for the method of `edit`, and the two agree on their shared settings."""
        owners = self.methods[control.method].control_of
        ours, theirs = (self._variants.subject_settings(subject) for subject in (control, edit))
        return (
            (edit.method in owners if owners else (control.lam is None) == (edit.lam is None))
            and (control.model, control.combination) == (edit.model, edit.combination)
            and control.category in (None, edit.category)
            and all(
                variants.as_text(ours[name]) == variants.as_text(theirs[name])
                for name in ours.keys() & theirs.keys() - {variants.FITS}
            )
        )

    def scores(self) -> Iterator[tuple[Cell, Score, str]]:
        """Yields (cell, score, variant of the test). A test that several launches scored is yielded only once."""
        seen, variant_of = set(), functools.cache(self.score_variant)
        for cell in self.cells:
            metric = cell.metric
            for score in cell.scores or ():
                variant = variant_of(metric, score.test)
                place = (cell.subject.key, metric.name, score.metric, score.test, variant, *metric.replicate.values())
                if place not in seen:
                    seen.add(place)
                    yield cell, score, variant

    def rows(self) -> list[Json]:
        """Returns a row for each score. All rows have the same columns, with None where a column does not apply."""
        scores = list(self.scores())
        further_columns = [*self.swept, *(name for _, score, _ in scores for name in score.details)]
        blank = dict.fromkeys([*COLUMNS, *further_columns])
        columns_of = functools.cache(self.cell_columns)
        rows = []
        for cell, score, score_variant in scores:
            of_cell = columns_of(cell)
            variant = f"{of_cell['variant']} {score_variant}".strip() or None
            of_score = {"metric": score.metric, "test": score.test, "value": score.value, "p_value": score.p_value}
            rows.append(blank | dict(score.details) | of_cell | of_score | {"variant": variant})
        return rows

    def frame(self) -> "pandas.DataFrame":
        import pandas  # Slow to import, and the command line does not need it.

        rows = self.rows()
        frame = pandas.DataFrame(rows, columns=list(rows[0] if rows else COLUMNS))
        return frame.astype({"seed": "Int64", "lambda": float, "value": float, "p_value": float})

    def cell_columns(self, cell: Cell) -> Json:
        """Returns the columns that describe a cell's subject: its model, edit, health and swept settings."""
        subject, found = cell.subject, self.assessment(cell.subject)
        columns = {
            "model": self.name(subject.model),
            "method": subject.method_label,
            "category": subject.category,
            "seed": subject.seed,
            "lambda": subject.lam,
            "variant": self.variant(subject),
            "health": found and found.health,
            "health_reason": found and found.reason,
        }
        settings = self._variants.subject_settings(subject) | self._variants.metric_settings(cell.metric)
        recorded_as = self.methods.get(subject.method, MethodRecord()).recorded_as
        for name in self.swept:
            if (value := settings.get(recorded_as.get(name, name))) is not None:
                columns[name] = self.spell(value) if isinstance(value, str) else value
        return columns

    @functools.cached_property
    def _variants(self) -> variants.Variants:
        return variants.Variants(self.subjects, self.metrics, self.own_settings, self.swept, self.launched_together)

    @functools.cached_property
    def _assessments(self) -> Callable[[Subject], Assessment | None]:
        return functools.cache(Assessor(self.cells, self.budget, self.heads).of)

    def _assignments(self, settings: Json) -> str:
        return " ".join(f"{name}={self.spell(value)}" for name, value in settings.items())


def read_results(workdir: files.StrPath, budget: Budget | None = None) -> "pandas.DataFrame":
    """Reads a grid's results from its store. This also works while the grid is running.

    Args:
        workdir: the grid's folder.
        budget: the limits that decide the `health` column. The default is `Budget()`.

    Returns:
        The rows of `results.csv`: one for each model, method, category, seed, λ, variant, metric and test.
    """
    return Study.load(workdir, budget, stimuli=False).frame()
