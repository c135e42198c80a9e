"""Fine-tuning on a GLUE task or a user's labelled file, by the protocol of the Bias Vector paper."""

import dataclasses
import itertools
import logging
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Annotated, Any, NamedTuple, Self

import jax
import numpy as np

from biasvec_jax.batching.packing import Sequences
from biasvec_jax.data import Sources
from biasvec_jax.data.corpora import count_words
from biasvec_jax.data.datasets import tasks
from biasvec_jax.data.datasets.tasks import Example, Task
from biasvec_jax.errors import Damaged, Diverged
from biasvec_jax.inference.interventions import InterventionLike, as_intervention, multiply_and_add
from biasvec_jax.inference.predictors import LogitScorer
from biasvec_jax.metrics import base
from biasvec_jax.models import Model
from biasvec_jax.results import upgrades
from biasvec_jax.results.scores import Score, compact, defined
from biasvec_jax.results.statistics import Statistic
from biasvec_jax.settings import GLUE_RECIPE, Grid, Recipe
from biasvec_jax.settings.fields import DATA
from biasvec_jax.storage import files, locks, tensors, versions
from biasvec_jax.storage.files import Json
from biasvec_jax.storage.tensors import Params
from biasvec_jax.training import Resume, classification
from biasvec_jax.training.problem import Problem

log = logging.getLogger(__name__)

SEARCH = {"batch_size": (16, 32), "learning_rate": (2e-5, 3e-5, 4e-5, 5e-5), "epochs": (2, 3, 4)}


@dataclasses.dataclass(frozen=True)
class Glue(base.Metric):
    """Fine-tunes on nine tenths of a task's training set, validates on the rest, and scores the task's test sets.

    A run that diverges, or that gives every example the same answer, has `collapsed` in its details.

    Attributes:
        task: from `data.load_task`.
        recipe: the hyperparameters of the fine-tuning.
        seed: decides the initial weights of the new head, the order of the examples and the dropout.
        search: choose the batch size, learning rate and epochs on the validation set, as the paper does for BERT.
        resume: where to keep checkpoints, so that an interrupted call can resume.
    """

    name = "glue"
    statistics = (
        Statistic(
            "glue_score",
            title="GLUE",
            meaning="The score on a GLUE task after the model has been fine-tuned on that task.",
            bounds=(-1, 1),
            ideal=1,
            unit="fine-tuning seeds",
        ),
    )
    fine_tunes = True

    task: Annotated[Task, DATA]
    recipe: Annotated[Recipe, DATA] = GLUE_RECIPE
    seed: Annotated[int, DATA] = 0
    search: Annotated[bool, DATA] = False
    resume: Annotated[Resume | None, DATA] = None

    @classmethod
    def from_settings(cls, grid: Grid, sources: Sources, resume: Resume | None) -> Sequence[Self]:
        glue = grid.glue
        loaded = [tasks.load_task(name, sources) for name in glue.tasks]
        return [cls(task, glue.recipe, seed, glue.search, resume) for task in loaded for seed in glue.seeds]

    @property
    def recipes(self) -> list[Recipe]:
        if not self.search:
            return [self.recipe]
        choices: list[Json] = [dict(zip(SEARCH, values, strict=True)) for values in itertools.product(*SEARCH.values())]
        return [dataclasses.replace(self.recipe, **choice) for choice in choices]

    @property
    def data(self) -> dict[str, str]:
        return dict.fromkeys(self.task.tests, self.task.digest)

    @property
    def settings(self) -> Json:
        recipe = self.recipe.decisive() | (dict.fromkeys(SEARCH, "searched") if self.search else {})
        return {f"glue_{name}": value for name, value in recipe.items()}

    @property
    def replicate(self) -> Json:
        return {"glue_seed": self.seed}

    @property
    def health_texts(self) -> dict[str, list[str]]:
        if self.task.name in tasks.GLUE:
            return {}
        return {self.task.name: [one.text if isinstance(one.text, str) else one.text[0] for one in self.task.train]}

    def cost(self) -> int:
        sample = self.task.train[:1000]
        length = count_words(*(str(example.text) for example in sample)) // len(sample)
        return sum(3 * length * r.batch_size * r.steps(len(self.task.train)) for r in self.recipes)

    def check(self, model: Model, trained_on: Collection[str]) -> None:
        if model.has_trained_head:
            log.warning(
                "%s has a trained head, which fine-tuning on %s replaces with a new one. To score the classifier as it "
                "is, use `biasvec eval --metrics=task --tasks=FILE`.",
                *(model.name, self.task.name),
            )

    def scorer(self, model: Model) -> base.Scorer:
        return _GlueScorer(self, model)

    def largest_problem(self, model: Model) -> tuple[Problem, Params]:
        """Returns the fine-tuning run that takes the most memory, and the shapes of its weights, for a dry run."""
        scorer, recipe = _GlueScorer(self, model), max(self.recipes, key=lambda recipe: recipe.batch_size)
        weights = classification.with_new_head(model, model.params, len(self.task.classes) or 1, self.seed)
        shapes = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, np.float32), weights)
        labels = scorer._labels(scorer._train)
        return classification.problem(model, scorer._sequences, labels, recipe, self.seed), shapes


class _Trial(NamedTuple):
    """One recipe's score on the validation set, and its scores on the test sets."""

    validation: float | None
    scores: list[Score]


class _GlueScorer(base.Scorer):
    def __init__(self, metric: Glue, model: Model) -> None:
        self._metric, self._model, self._task = metric, model, metric.task
        self._train, self._validation = self._task.train, self._task.validation
        if not self._validation:
            self._train, self._validation = tasks.split_off_tenth(self._task.train)

        def encode(examples: Sequence[Example]) -> Sequences:
            return model.tokenizer.encode(
                [example.text for example in examples], metric.recipe.max_length, metric.task.name
            )

        self._sequences = encode(self._train)
        self._validate = LogitScorer(model, encode(self._validation))
        self._tests = {name: LogitScorer(model, encode(part)) for name, part in self._task.tests.items()}

    def __call__(self, params: Params, projection: InterventionLike = None) -> list[Score]:
        if self._metric.resume is None:
            return self._best(params, projection, None)
        start = _fingerprint(classification.pretrained_part(self._model, params), projection)
        record = self._metric.record
        name = files.digest([self._model.identity, start, record.identity() | {"units": record.units}])
        resume = self._metric.resume.within(name)
        with locks.holding(f"{resume.folder}.lock"):  # Two shards can have equal weights, as at λ = 0.
            scores = self._best(params, projection, resume)
            resume.clear()
        return scores

    def _best(self, params: Params, projection: InterventionLike, resume: Resume | None) -> list[Score]:
        trials = [self._trial(params, projection, recipe, resume) for recipe in self._metric.recipes]
        return max(trials, key=lambda trial: -np.inf if trial.validation is None else trial.validation).scores

    def _trial(self, params: Params, projection: InterventionLike, recipe: Recipe, resume: Resume | None) -> _Trial:
        """Fine-tunes with one recipe. The scores are saved with the checkpoints, so a resumed search skips it."""
        name = files.digest(recipe.decisive())
        kept = Path(resume.folder) / f"{name}.json" if resume else None
        if kept and kept.exists():
            try:
                record = upgrades.read("trial", kept.read_bytes(), kept)
                return _Trial(record["validation"], list(map(Score.from_json, record["scores"])))
            except Damaged as error:
                log.warning("%s Making it again.", error)

        seed, labels = self._metric.seed, self._labels(self._train)
        log.info("Fine-tuning on %s with seed %d: %d steps.", self._task.name, seed, recipe.steps(len(labels)))
        weights: Params | None
        try:
            start = classification.with_new_head(self._model, params, len(self._task.classes) or 1, seed)
            weights = classification.fine_tune(
                self._model, start, self._sequences, labels, recipe, seed, projection, resume and resume.within(name)
            )
        except Diverged as error:
            log.warning("%s is recorded as collapsed. %s", self._task.name, error)
            weights = None

        def predict(logits_of: LogitScorer, count: int) -> np.ndarray:
            logits = np.full((count, 1), np.nan) if weights is None else logits_of(weights, projection)
            answers = logits.argmax(axis=1) if self._task.classes else logits[:, 0]
            return np.where(np.isfinite(logits).all(axis=1), answers, np.nan)

        validation = self._measure(self._validation, predict(self._validate, len(self._validation)))["score"]
        details = {"validation": validation} | self._metric.replicate
        if self._metric.search:
            details["chosen"] = " ".join(f"{option}={getattr(recipe, option)}" for option in SEARCH)
        scores = []
        for test, examples in self._task.tests.items():
            scores += self._scores(test, examples, predict(self._tests[test], len(examples)), details)
        if resume and kept:
            record = {"validation": validation, "scores": [score.to_json() for score in scores]}
            files.write(kept, versions.stamp("trial", record))
            resume.within(name).clear()
        return _Trial(validation, scores)

    def _scores(self, test: str, examples: Sequence[Example], predictions: np.ndarray, details: Json) -> list[Score]:
        details = details | {"collapsed": not np.isfinite(predictions).all() or bool(np.ptp(predictions) < 1e-5)}
        groups: dict[str | None, list[int]] = {None: list(range(len(examples)))}
        if examples[0].group is not None:
            groups |= base.by_category(groups[None], [str(example.group) for example in examples]).items()
        return [
            Score(
                f"glue_{measure}",
                test if group is None else f"{test}:{group}",
                value,
                details=details | {"examples": len(members)},
                stimuli={"prediction": compact(predictions)} if measure == "score" and group is None else {},
            )
            for group, members in groups.items()
            for measure, value in self._measure([examples[at] for at in members], predictions[members]).items()
        ]

    def _measure(self, examples: Sequence[Example], predictions: np.ndarray) -> dict[str, float | None]:
        return measure(self._task.measures, self._labels(examples), predictions)

    def _labels(self, examples: Sequence[Example]) -> np.ndarray:
        return np.array([example.label for example in examples], np.int32 if self._task.classes else np.float32)


def _fingerprint(params: Params, intervention: InterventionLike) -> str:
    """Hashes the weights and the intervention that fine-tuning starts from.

    The hash names the checkpoint folder, so changing it would keep existing checkpoints from being resumed.
    """
    hidden_map: Any = as_intervention(intervention).hidden
    arrays = {f"projection{at or ''}": np.asarray(leaf) for at, leaf in enumerate(jax.tree.leaves(hidden_map))}
    if hidden_map and hidden_map.func is not multiply_and_add:
        arrays[f"map {getattr(hidden_map.func, '__qualname__', '')}"] = np.zeros(())
    return tensors.fingerprint(params | arrays)


def measure(names: Sequence[str], labels: np.ndarray, predictions: np.ndarray) -> dict[str, float | None]:
    """Computes the named measures, such as `accuracy` and `f1`, and their mean as `score`."""
    from scipy import stats  # Slow to import, and only fine-tuning needs them.
    from sklearn import metrics

    def correlation(a: np.ndarray, b: np.ndarray) -> float:
        return np.corrcoef(a, b)[0, 1] if np.ptp(a) and np.ptp(b) else np.nan

    functions: dict[str, Callable[[np.ndarray, np.ndarray], float]] = {
        "accuracy": metrics.accuracy_score,
        "f1": lambda a, b: metrics.f1_score(a, b, zero_division=0),
        "matthews": metrics.matthews_corrcoef,
        "pearson": correlation,
        "spearman": lambda a, b: correlation(stats.rankdata(a), stats.rankdata(b)),
    }
    values = {
        name: functions[name](labels, predictions) if np.isfinite(predictions).all() else np.nan for name in names
    }
    return {name: defined(value) for name, value in (values | {"score": np.mean(list(values.values()))}).items()}
