"""`Subject`, a model to be scored, and `Cell`, the scores of one subject under one metric."""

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
# If an edit is scored on a fine-tuned model, this setting names the base model on which the edit was made.
MADE_ON = "base_model"
# The settings that change a subject's vector, but not the training runs that the vector comes from.
AFTER_TRAINING = (*dataclasses.asdict(Selection()), *"norm density combined_seeds combined_categories merge".split())


class Combination(NamedTuple):
    """How a method's vectors for several seeds, or for several categories, are merged into one vector."""

    rule: Rule
    over: Over

    def __str__(self) -> str:
        return f"{self.rule}_over_{self.over}"


COMBINATIONS = [Combination(rule, over) for rule in get_args(Rule) for over in get_args(Over)]


def method_label(method: str, combination: Combination | None) -> str:
    """Returns the `method` column of a result row, such as `bias_vector` or `bias_vector:mean_over_seeds`."""
    return f"{method}:{combination}" if combination else method


@dataclasses.dataclass(frozen=True, eq=False)
class Subject:
    """One model to be scored: a base model, or an edit of one.

    Models and data are identified by hashes of their contents, so their files can be moved.

    Attributes:
        model: the base model's `identity` hash.
        method: the method's name.
        category, seed, lam: each is None if the method does not use it.
        settings: every other setting that affects the edit.
        fits: the keys of the vectors or projections that the edit is built from.
        combination: set if the vector merges several of the method's vectors.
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
        """Returns the subject with this `--merge` setting, if it has a λ. The default, `linear`, is not recorded."""
        if self.lam is None or merge == "linear":
            return self
        return dataclasses.replace(self, settings=self.settings | {"merge": merge})

    @property
    def without_lambda(self) -> "Subject":
        """The subject with λ removed, which identifies its sweep over λ."""
        return dataclasses.replace(self, lam=None)

    def to_json(self) -> Json:
        """Returns the stored form, in which the combination is a part of the method's name."""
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
    """The scores of one subject under one metric. A cell with neither scores nor a failure is pending."""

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
    """Returns a label such as `bias_vector(gender, seed 0, λ=10)`."""
    parts = [category, None if seed is None else f"seed {seed}", None if lam is None else f"λ={lam:g}"]
    return f"{method}({', '.join(filter(None, parts))})" if any(parts) else method
