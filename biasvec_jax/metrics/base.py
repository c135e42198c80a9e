"""What every metric offers."""

import abc
import functools
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, ClassVar, TypeVar

from biasvec_jax import files, vectors
from biasvec_jax.errors import unknown
from biasvec_jax.files import Json
from biasvec_jax.inference.predictors import ProjectionMatrix
from biasvec_jax.models import Model
from biasvec_jax.results.scores import Score
from biasvec_jax.settings import Precision, require_choice
from biasvec_jax.tensors import Params

PROTOCOL_VERSION = 1  # Raise it when a change alters any score, so that stored cells are not reused.

Item = TypeVar("Item")


class Scorer(abc.ABC):
    """A metric made ready for one model: its texts are tokenized and packed.

    A scorer whose statistics are cheaper for many sets of weights together splits its work into `measure` and
    `conclude`, and says in `at_once` how many it would like.
    """

    at_once: int = 1

    @abc.abstractmethod
    def __call__(self, params: Params, projection: ProjectionMatrix = None) -> list[Score]:
        """Scores weights, with an optional [H, H] projection of the last hidden state."""

    def measure(self, params: Params, projection: ProjectionMatrix = None) -> Any:
        """The part of scoring that needs the weights. What it returns is small."""
        return self(params, projection)

    def conclude(self, measured: Sequence[Any]) -> list[list[Score]]:
        """The scores of up to `at_once` results of `measure`."""
        return list(measured)

    def sweep(self, params: Params, vector: Params, lambdas: Sequence[float]) -> Iterator[list[Score]]:
        """Scores θ − λV for each λ. Only one edited copy of the weights exists at a time."""
        for lam in lambdas:
            yield self(vectors.apply(params, vector, float(lam)))


class Metric(abc.ABC):
    """A measurement's data and options, apart from any model."""

    name: ClassVar[str]

    @abc.abstractmethod
    def scorer(self, model: Model) -> Scorer: ...

    @property
    @abc.abstractmethod
    def data(self) -> Mapping[str, str]:
        """The name of each test that is scored, and a hash of its data."""

    @property
    def settings(self) -> Json:
        """The options that change the scores. Results that differ in them are never pooled."""
        return {}

    @property
    def replicate(self) -> Json:
        """Columns that tell repeats of one measurement apart."""
        return {}

    @property
    def units(self) -> Mapping[str, Sequence[str]]:
        """For a test whose stimuli are not independent, what each was made from. Intervals resample those."""
        return {}

    @abc.abstractmethod
    def cost(self) -> int:
        """Roughly the words put through a forward pass, to balance shards with."""

    def check(self, model: Model, trained_on: Collection[str]) -> None:  # noqa: B027
        """Refuses a model, or a training corpus given by `sentence_ids`, that it cannot honestly score."""

    @functools.cached_property
    def record(self) -> Json:
        settings = self.settings | {"scoring_protocol": PROTOCOL_VERSION}
        record = {"name": self.name, "data": dict(self.data), "settings": settings, "replicate": self.replicate}
        return record | {"key": files.digest(record), "units": dict(self.units)}


def precision_setting(precision: Precision) -> Json:
    """For `Metric.settings`. Float32 is left out, as it was in the cells from before there was a choice."""
    require_choice("precision", precision, Precision)
    return {} if precision == "float32" else {"scoring_precision": precision}


def by_category(items: Sequence[Item], categories: Sequence[str]) -> dict[str, list[Item]]:
    groups: dict[str, list[Item]] = {category: [] for category in sorted(set(categories))}
    for item, category in zip(items, categories, strict=True):
        groups[category].append(item)
    return groups


def restrict(groups: dict[str, list[Item]], wanted: Sequence[str], what: str) -> dict[str, list[Item]]:
    """The `wanted` categories, or all if none is named."""
    for category in set(wanted) - groups.keys():
        raise unknown(f"category of {what}", category, groups)
    return {category: items for category, items in groups.items() if not wanted or category in wanted}


def words(*texts: str) -> int:
    return sum(text.count(" ") + 3 for text in texts)
