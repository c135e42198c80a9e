"""What is scored, and one measurement of it."""

import dataclasses
import functools
from typing import Literal, NamedTuple, Self, get_args

from biasvec_jax.results.records import MetricRecord
from biasvec_jax.results.scores import Score
from biasvec_jax.settings import Selection
from biasvec_jax.settings.choices import Merge, Rule
from biasvec_jax.storage import files
from biasvec_jax.storage.files import Json

Over = Literal["seeds", "categories"]

BASE = "base"
MADE_ON = "base_model"  # The setting that names the model an edit was made on, where it is scored on a descendant.
# The settings that change a subject's vector, but not the training runs that it is made of.
AFTER_TRAINING = (*dataclasses.asdict(Selection()), *"norm density combined_seeds combined_categories merge".split())


class Combination(NamedTuple):
    """How one vector is made of a method's vectors for several seeds, or for several categories."""

    rule: Rule
    over: Over

    def __str__(self) -> str:
        return f"{self.rule}_over_{self.over}"


COMBINATIONS = [Combination(rule, over) for rule in get_args(Rule) for over in get_args(Over)]


def method_label(method: str, combination: Combination | None) -> str:
    """The `method` column, as `bias_vector` or `bias_vector:mean_over_seeds`."""
    return f"{method}:{combination}" if combination else method


@dataclasses.dataclass(frozen=True, eq=False)
class Subject:
    """One model that is scored: a base, or an edit of it. Models and data appear as hashes, so files can move.

    Attributes:
        model: the base model's identity.
        method: the method's name.
        category, seed, lam: each is None for a method that has none.
        settings: all else that decides the edit.
        fits: the keys of the vectors or projections that it is built from.
        combination: set if the vector is made of several of the method's.
    """

    model: str
    method: str = BASE
    category: str | None = None
    seed: int | None = None
    lam: float | None = None
    settings: Json = dataclasses.field(default_factory=dict)
    fits: tuple[str, ...] = ()
    combination: Combination | None = None

    @functools.cached_property
    def key(self) -> str:
        return files.digest(self.to_json())

    @property
    def method_label(self) -> str:
        return method_label(self.method, self.combination)

    @property
    def label(self) -> str:
        return describe(self.method_label, self.category, self.seed, self.lam)

    @property
    def merge(self) -> Merge:
        return self.settings.get("merge", "linear")

    def merged_by(self, merge: Merge) -> "Subject":
        """The same with another `--merge`, if it has a λ. The default, `linear`, is not recorded."""
        if self.lam is None or merge == "linear":
            return self
        return dataclasses.replace(self, settings=self.settings | {"merge": merge})

    @property
    def without_lambda(self) -> "Subject":
        """What the subjects of one curve have in common."""
        return dataclasses.replace(self, lam=None)

    def to_json(self) -> Json:
        """The stored form, which holds the combination within the method's name."""
        record = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        del record["combination"]
        return record | {"method": self.method_label}

    @classmethod
    def from_json(cls, record: Json) -> Self:
        method, _, combined = record["method"].partition(":")
        combination = Combination(*combined.split("_over_")) if combined else None
        fields: Json = record | {"method": method, "fits": tuple(record["fits"]), "combination": combination}
        return cls(**fields)


@dataclasses.dataclass(frozen=True, eq=False)
class Cell:
    """A subject under one metric: done if it has scores, failed if it has a cause, and else pending."""

    subject: Subject
    metric: MetricRecord
    scores: list[Score] | None = None
    failure: str | None = None

    @property
    def state(self) -> str:
        if self.scores is not None:
            return "done"
        return "failed" if self.failure else "pending"


def describe(method: str, category: str | None, seed: int | None = None, lam: float | None = None) -> str:
    """As `bias_vector(gender, seed 0, λ=10)`."""
    parts = [category, None if seed is None else f"seed {seed}", None if lam is None else f"λ={lam:g}"]
    return f"{method}({', '.join(filter(None, parts))})" if any(parts) else method
