"""The base classes of metrics and scorers, and helpers that several metrics share."""

import abc
import dataclasses
import functools
import itertools
import logging
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Annotated, Any, ClassVar, Self, TypeVar

import numpy as np

from biasvec_jax import vectors
from biasvec_jax.data import Sources, overlap
from biasvec_jax.data.corpora import count_words
from biasvec_jax.errors import BiasVecError, unknown
from biasvec_jax.inference.interventions import InterventionLike
from biasvec_jax.models import Model
from biasvec_jax.results import statistics as statistics_lib
from biasvec_jax.results.records import MetricRecord
from biasvec_jax.results.scores import Score, compact
from biasvec_jax.results.statistics import Statistic
from biasvec_jax.runtime import devices, randomness
from biasvec_jax.settings import Grid, Setting, extensions, identity
from biasvec_jax.settings.checks import require_instance
from biasvec_jax.settings.choices import Pooling, Precision
from biasvec_jax.storage import files
from biasvec_jax.storage.files import Json
from biasvec_jax.storage.tensors import Params, Tree
from biasvec_jax.training import Resume

log = logging.getLogger(__name__)

PROTOCOL_VERSION = 1  # Raise it when a change alters every metric's scores, so that stored cells are not reused.

Item = TypeVar("Item")

# Fields that several metrics have. Besides `--NAME_FIELD`, each has a shared flag that sets it in all those metrics.
ScoringPrecision = Annotated[
    Precision, Setting("The precision of the matrix products.", shared="scoring_precision", counts="if_changed")
]
SentencePooling = Annotated[Pooling | None, Setting("How a sentence's tokens become one embedding.", shared="pooling")]
ScoredCategories = Annotated[  # It is not hashed, because the metric's `data` already names the categories.
    Sequence[str], Setting("The categories to score. By default, all.", shared="scored_categories", counts="never")
]


class Scorer(abc.ABC):
    """A metric that has been prepared for one model, with its texts tokenized and packed.

    If the statistics are cheaper to compute for many sets of weights together, a scorer can split its work into
    `measure` and `conclude`. `at_once` is then the number of measurements that `conclude` should be given together.
    """

    at_once: int = 1

    @abc.abstractmethod
    def __call__(self, params: Params, projection: InterventionLike = None) -> list[Score]:
        """Scores one set of weights.

        Args:
            params: weights of the model that the scorer was made for.
            projection: a change to the forward pass: an `Intervention`, a `Projection`, or a matrix [H, H] that
                multiplies the last hidden state.

        Returns:
            A score for each of the metric's statistics on each of its tests.
        """

    def measure(self, params: Params, projection: InterventionLike = None) -> Any:
        """Does the part of scoring that needs the weights, and returns a small result to pass to `conclude`."""
        return self(params, projection)

    def conclude(self, measured: Sequence[Any]) -> list[list[Score]]:
        """Returns the scores for each of up to `at_once` results of `measure`."""
        return list(measured)

    def sweep(self, params: Params, vector: Tree, lambdas: Sequence[float]) -> Iterator[list[Score]]:
        """Scores θ − λV for each λ. Only one edited copy of the weights exists at a time.

        Args:
            params: the weights θ of the base model.
            vector: the vector V to subtract from them.
            lambdas: the values of λ.

        Yields:
            The scores for each λ, in order.
        """
        params, vector = devices.place((params, vector), devices.local_mesh())
        measured = (self.measure(vectors.apply(params, vector, float(lam))) for lam in lambdas)
        while several := list(itertools.islice(measured, self.at_once)):
            yield from self.conclude(several)


ScoreFunction = Callable[[Params, Any], list[Score]]


class Metric(extensions.Extension, abc.ABC):
    """The data and options of an evaluation, independent of any model.

    A subclass needs only `scorer`. If it also lists `statistics`, its scores get bootstrap confidence intervals over
    the stimuli (the sentences or pairs of a test). Make it a dataclass to give it settings: each field is the flag
    `--NAME_FIELD`.

    Attributes:
        statistics: the numbers that the metric reports for each test.
        reads_log_probs: whether the scores depend on the model's output probabilities. If not, the metric cannot be
            combined with a method that changes those probabilities.
        chance_column: the name of the score detail that says how far from the ideal an unbiased model would be by
            chance.
        fine_tunes: whether the metric trains the model, and so needs disk space for checkpoints.
    """

    statistics: ClassVar[Sequence[Statistic]] = ()
    reads_log_probs: ClassVar[bool] = False
    chance_column: ClassVar[str | None] = None
    fine_tunes: ClassVar[bool] = False

    @abc.abstractmethod
    def scorer(self, model: Model) -> Scorer | ScoreFunction:
        """Prepares the metric for one model. This is done once, and the result scores every edit of that model.

        Args:
            model: the base model.

        Returns:
            A `Scorer`, or any function from weights and an `Intervention` to a list of scores.
        """

    def for_model(self, model: Model) -> Self:
        """Returns the metric with the settings that depend on the `model` filled in. By default there are none."""
        return self

    @classmethod
    def from_settings(cls, grid: Grid, sources: Sources, resume: Resume | None) -> Sequence[Self]:
        """Builds the metric and loads its data, when a grid names the class instead of giving an instance.

        By default the class is called with no arguments.

        Args:
            grid: the launch's settings.
            sources: where the public data sets are.
            resume: where a metric that trains can keep checkpoints.

        Returns:
            One or more metrics. For every model that is scored, each metric's scores are stored as a separate cell.
        """
        return [extensions.instantiate(cls)]

    def scores(
        self, test: str, stimuli: Mapping[str, Any], statistics: Sequence[Statistic] = (), **details: Any
    ) -> list[Score]:
        """Computes each of `statistics` on one test.

        Args:
            test: the name of the test.
            stimuli: arrays [N], each with a number for every sentence or pair.
            statistics: the statistics that apply to this test. By default, all of the metric's.
            **details: extra columns for the result rows.

        Returns:
            A score for each statistic. Its value is None if any stimulus is not finite.
        """
        require_instance(f"`stimuli` of {self.name}", stimuli, Mapping)
        computed = [statistic for statistic in statistics or self.statistics if statistic.compute]
        if not computed:
            raise BiasVecError(f"{self.name} has no `statistics` to compute. Give its class a `Statistic`.")
        values = [statistics_lib.value_of(statistic, test, stimuli, self.units.get(test)) for statistic in computed]
        kept = {name: compact(np.asarray(array)) for name, array in stimuli.items()}
        return [Score(one.name, test, value, None, details, kept) for one, value in zip(computed, values, strict=True)]

    @property
    def data(self) -> Mapping[str, str]:
        """A hash of each test's data, by the test's name. Data held in an attribute is already hashed as a setting."""
        return {self.name: ""}

    @property
    def replicate(self) -> Json:
        """Columns that identify a repeat of the measurement, such as a seed. Confidence intervals resample repeats."""
        return {}

    @property
    def units(self) -> Mapping[str, Sequence[str]]:
        """For each test whose stimuli are not independent, the word or template that each stimulus was made from.

        Confidence intervals then resample these units instead of single stimuli.
        """
        return {}

    @property
    def suites(self) -> Mapping[str, Sequence[str]] | None:
        """For a metric whose tests give effect sizes d: named lists of its tests, over which |d| is averaged.

        λ is then chosen on some of the tests and evaluated on the others. None means that the tests are not averaged.
        """
        return None

    @property
    def scored_texts(self) -> Sequence[str]:
        """The sentences that the metric runs the model on. The default `cost` and `check` use them."""
        return ()

    @property
    def health_texts(self) -> Mapping[str, Sequence[str]]:
        """Ordinary text of the user's that the metric holds, by a name such as that of its file.

        Without `--health_corpus`, the health check measures an edit's damage on a sample of these texts and of the
        user's own corpora. It leaves out the sentences that were trained on.
        """
        return {}

    @property
    def fallback_health_texts(self) -> Mapping[str, Sequence[str]]:
        """Like `health_texts`, but used only if there is no other text. The sentences of a bias test belong here."""
        return {}

    def cost(self) -> int:
        """Estimates how many words the model reads for one set of weights. Shards are balanced by this number."""
        return count_words(*self.scored_texts) or 1000

    def generates(self, model: Model) -> bool:
        """Whether the metric has this model generate text, which not every intervention allows."""
        return False

    def check(self, model: Model, trained_on: Collection[str]) -> None:
        """Raises a `BiasVecError` if the scores would be meaningless. A grid calls this before it trains anything.

        By default it only warns if any of the `scored_texts` were trained on, as can happen by chance in a large
        corpus.

        Args:
            model: the base model.
            trained_on: hashes of the sentences that the model's edits are trained on.
        """
        warn_if_seen(self.name, self.scored_texts, trained_on)

    @functools.cached_property
    def record(self) -> MetricRecord:
        """The metric as a store describes it. `record.key` is a hash of everything that decides the scores."""
        settings = identity.settings_of(self) | {"scoring_protocol": PROTOCOL_VERSION}
        data, replicate, units = (identity.storable(self, name) for name in ("data", "replicate", "units"))
        hashed = {"name": self.name, "data": data, "settings": settings, "replicate": replicate}
        # A built-in metric that gains a statistic keeps its old cells, which simply lack that statistic.
        names = [] if self.is_built_in else [statistic.name for statistic in self.statistics]
        key = files.digest([hashed, names] if names else hashed)
        described = [dataclasses.replace(one, meaning=one.meaning or self.description) for one in self.statistics]
        return MetricRecord(
            self.name, key, data, settings, replicate, units, described, self.suites, self.chance_column
        )


class LikelihoodTest(Metric):
    """A test that compares the likelihoods of fixed sentences, none of which may have been trained on."""

    reads_log_probs = True

    def check(self, model: Model, trained_on: Collection[str]) -> None:
        model.require_lm_head(self.name)
        require_unseen(self, trained_on)


class FunctionScorer(Scorer):
    """Wraps a function from weights and an intervention to scores, to give it the methods of a `Scorer`."""

    def __init__(self, function: ScoreFunction) -> None:
        self._function = function

    def __call__(self, params: Params, projection: InterventionLike = None) -> list[Score]:
        return self._function(params, projection)


def scorer_of(metric: Metric, model: Model) -> Scorer:
    """Returns `metric.scorer(model)`, wrapped in a `Scorer` if it is a plain function."""
    scorer = metric.scorer(model)
    return scorer if isinstance(scorer, Scorer) else FunctionScorer(scorer)


def distinct(metrics: Iterable[Metric]) -> list[Metric]:
    """Returns one metric for each key, in the order in which the keys first occur."""
    return list({metric.record.key: metric for metric in metrics}.values())


def with_bootstrap(score: Score, statistics: Sequence[Statistic], units: Mapping[str, Sequence[str]]) -> Score:
    """Returns the score with bootstrap draws added, if its statistic is among `statistics` and can be resampled."""
    statistic = next((statistic for statistic in statistics if statistic.name == score.metric), None)
    if statistic is None or score.value is None or not statistic.compute:
        return score
    bootstrap = statistics_lib.bootstrap_of(statistic, score.test, score.stimuli, units.get(score.test))
    return dataclasses.replace(score, bootstrap=bootstrap)


def require_unseen(metric: Metric, trained_on: Collection[str]) -> None:
    """Raises if any of the metric's `scored_texts` were trained on."""
    if seen := overlap.count_sentences(metric.scored_texts, trained_on):
        raise BiasVecError(
            f"{seen} of the sentences that {metric.name} scores were trained on, so it would measure memory, not "
            "bias. Take them out of the training text."
        )


def warn_if_seen(name: str, texts: Sequence[str], trained_on: Collection[str]) -> None:
    """Warns if any of the texts were trained on. `name` is what the warning calls the metric."""
    if seen := overlap.count_sentences(texts, trained_on):
        log.warning("%d of the sentences that %s scores were trained on, so it partly measures memory.", seen, name)


def embedding_columns(metric: Any) -> Json:
    """Returns the extra result columns of an embedding metric: the pooling, and the precision unless it is float32."""
    lowered = {} if metric.precision == "float32" else {"scoring_precision": metric.precision}
    return {"pooling": metric.pooling} | lowered


def by_category(items: Sequence[Item], categories: Sequence[str]) -> dict[str, list[Item]]:
    """Groups `items` by the corresponding entries of `categories`. The groups are sorted by name."""
    groups: dict[str, list[Item]] = {category: [] for category in sorted(set(categories))}
    for item, category in zip(items, categories, strict=True):
        groups[category].append(item)
    return groups


def fixed_sample(items: Sequence[Item], size: int | None, key: str) -> list[Item]:
    """Returns a random sample that depends only on `key`, in the items' own order. A `size` of None keeps all."""
    return [items[at] for at in sorted(randomness.permutation(key, len(items))[:size])]


def select_categories(items: Sequence[Any], wanted: Sequence[str], data_set: str) -> dict[str, list[Any]]:
    """Groups items by their `category`, and keeps the `wanted` categories, or all if `wanted` is empty."""
    groups = by_category(items, [item.category for item in items])
    for category in set(wanted) - groups.keys():
        raise unknown(f"category of {data_set}", category, groups)
    return {category: group for category, group in groups.items() if not wanted or category in wanted}
