"""The interface of a metric."""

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
from biasvec_jax.runtime import devices
from biasvec_jax.settings import Grid, Setting, extensions, identity
from biasvec_jax.settings.choices import Pooling, Precision
from biasvec_jax.storage import files
from biasvec_jax.storage.files import Json
from biasvec_jax.storage.tensors import Params, Tree
from biasvec_jax.training import Resume

log = logging.getLogger(__name__)

PROTOCOL_VERSION = 1  # Raise it when a change alters every metric's scores, so that stored cells are not reused.

Item = TypeVar("Item")

# The types of the fields that several metrics have. Each has one flag for all of them, besides `--NAME_FIELD`.
ScoringPrecision = Annotated[
    Precision, Setting("The precision of the matrix products.", shared="scoring_precision", counts="if_changed")
]
SentencePooling = Annotated[Pooling | None, Setting("How a sentence's tokens become one embedding.", shared="pooling")]
ScoredCategories = Annotated[  # The categories that are scored count as the metric's `data`.
    Sequence[str], Setting("The categories to score. Unset, all.", shared="scored_categories", counts="never")
]


class Scorer(abc.ABC):
    """A metric made ready for one model: its texts are tokenized and packed.

    A scorer whose statistics are cheaper for many sets of weights together splits its work into `measure` and
    `conclude`, and says in `at_once` how many it would like.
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
        """Does the part of scoring that needs the weights, and returns something small for `conclude`."""
        return self(params, projection)

    def conclude(self, measured: Sequence[Any]) -> list[list[Score]]:
        """Returns the scores for each of up to `at_once` results of `measure`."""
        return list(measured)

    def sweep(self, params: Params, vector: Tree, lambdas: Sequence[float]) -> Iterator[list[Score]]:
        """Scores θ − λV for each λ. Only one edited copy of the weights exists at a time.

        Args:
            params: the weights θ.
            vector: V.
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
    """A measurement's data and options, apart from any model.

    A subclass needs only `scorer`. With `statistics`, it also gets confidence intervals over its stimuli. Make it a
    dataclass to give it settings: each field is the flag `--NAME_FIELD`.

    Attributes:
        statistics: the numbers that it gives on each test.
        reads_log_probs: whether it sees the output probabilities. If not, a method that changes those is refused.
        chance_column: the detail in which each score gives its distance from the ideal in a model with no bias.
        fine_tunes: whether it trains, and so needs room for checkpoints.
    """

    statistics: ClassVar[Sequence[Statistic]] = ()
    reads_log_probs: ClassVar[bool] = False
    chance_column: ClassVar[str | None] = None
    fine_tunes: ClassVar[bool] = False

    @abc.abstractmethod
    def scorer(self, model: Model) -> Scorer | ScoreFunction:
        """Prepares the metric for one model. This is done once, and serves every edit of that model.

        Args:
            model: the base.

        Returns:
            A `Scorer`, or any function from weights and an `Intervention` to a list of scores.
        """

    def for_model(self, model: Model) -> Self:
        """Returns the metric with the settings that depend on the `model` filled in. By default there are none."""
        return self

    @classmethod
    def from_settings(cls, grid: Grid, sources: Sources, resume: Resume | None) -> Sequence[Self]:
        """Makes the metric, with its data, when it is named by its class. By default the class takes no arguments.

        Args:
            grid: the launch's settings.
            sources: where the public data sets are.
            resume: where a metric that trains can keep checkpoints.

        Returns:
            One or more metrics. Each is a cell of its own for every model that is scored.
        """
        return [extensions.instantiate(cls)]

    def scores(
        self, test: str, stimuli: Mapping[str, Any], statistics: Sequence[Statistic] = (), **details: Any
    ) -> list[Score]:
        """Computes each of `statistics` on one test.

        Args:
            test: the name of the test.
            stimuli: arrays [N], each with a number for every sentence or pair.
            statistics: those of the metric's that apply to this test. By default, all.
            **details: further columns of the rows.

        Returns:
            A score for each statistic. Its value is None if any stimulus is not finite.
        """
        computed = [statistic for statistic in statistics or self.statistics if statistic.compute]
        if not computed:
            raise BiasVecError(f"{self.name} has no `statistics` to compute. Give its class a `Statistic`.")
        values = [statistics_lib.value_of(statistic, test, stimuli, self.units.get(test)) for statistic in computed]
        kept = {name: compact(np.asarray(array)) for name, array in stimuli.items()}
        return [Score(one.name, test, value, None, details, kept) for one, value in zip(computed, values, strict=True)]

    @property
    def data(self) -> Mapping[str, str]:
        """The name of each test, and a hash of its data. Data that is an attribute is among the `settings` anyway."""
        return {self.name: ""}

    @property
    def replicate(self) -> Json:
        """Columns that tell repeats of one measurement apart. Intervals resample the repeats."""
        return {}

    @property
    def units(self) -> Mapping[str, Sequence[str]]:
        """For a test whose stimuli are not independent, what each was made from. Intervals resample those."""
        return {}

    @property
    def suites(self) -> Mapping[str, Sequence[str]] | None:
        """For a metric whose tests give effect sizes d: the named lists of its tests, over which |d| is averaged.

        λ is then chosen on some tests and judged on the others. None means that the tests are not averaged.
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
        return MetricRecord(
            self.name, key, data, settings, replicate, units, self.statistics, self.suites, self.chance_column
        )


class LikelihoodTest(Metric):
    """A test that compares the likelihoods of fixed sentences, none of which may have been trained on."""

    reads_log_probs = True

    def check(self, model: Model, trained_on: Collection[str]) -> None:
        model.require_lm_head(self.name)
        require_unseen(self, trained_on)


class FunctionScorer(Scorer):
    """A plain function from weights and an intervention to scores, as a `Scorer`."""

    def __init__(self, function: ScoreFunction) -> None:
        self._function = function

    def __call__(self, params: Params, projection: InterventionLike = None) -> list[Score]:
        return self._function(params, projection)


def scorer_of(metric: Metric, model: Model) -> Scorer:
    """The metric's scorer as a `Scorer`, also where the metric gives a plain function."""
    scorer = metric.scorer(model)
    return scorer if isinstance(scorer, Scorer) else FunctionScorer(scorer)


def distinct(metrics: Iterable[Metric]) -> list[Metric]:
    """Returns one metric for each key, in the order in which the keys first occur."""
    return list({metric.record.key: metric for metric in metrics}.values())


def with_bootstrap(score: Score, statistics: Sequence[Statistic], units: Mapping[str, Sequence[str]]) -> Score:
    """The score with the draws of its statistic, if that is among `statistics` and can be resampled."""
    statistic = next((statistic for statistic in statistics if statistic.name == score.metric), None)
    if statistic is None or score.value is None:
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
    """Returns the further columns of a metric that embeds sentences: its pooling, and any precision below float32."""
    lowered = {} if metric.precision == "float32" else {"scoring_precision": metric.precision}
    return {"pooling": metric.pooling} | lowered


def by_category(items: Sequence[Item], categories: Sequence[str]) -> dict[str, list[Item]]:
    """Groups items by the category that each has, in the order of the categories' names."""
    groups: dict[str, list[Item]] = {category: [] for category in sorted(set(categories))}
    for item, category in zip(items, categories, strict=True):
        groups[category].append(item)
    return groups


def select_categories(items: Sequence[Any], wanted: Sequence[str], data_set: str) -> dict[str, list[Any]]:
    """Groups items by their `category`, and keeps the `wanted` categories, or all if `wanted` is empty."""
    groups = by_category(items, [item.category for item in items])
    for category in set(wanted) - groups.keys():
        raise unknown(f"category of {data_set}", category, groups)
    return {category: group for category, group in groups.items() if not wanted or category in wanted}
