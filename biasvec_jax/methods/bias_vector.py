"""The paper's method (Shirafuji, Takenaka and Taguchi 2025), and what is trained on its counterfactual sentences."""

import dataclasses
from collections.abc import Sequence

from biasvec_jax import vectors
from biasvec_jax.data import Corpus
from biasvec_jax.methods.base import Edit, Fitted, Method
from biasvec_jax.methods.controls import control
from biasvec_jax.methods.point import Fit, Point


@dataclasses.dataclass(kw_only=True)
class BiasVector(Method):
    """The paper's method: trains the model on stereotyped text, and subtracts λ times the change in its weights.

    Subclass it to do something else with the same training run.
    """

    def fits(self, point: Point) -> Sequence[Fit]:
        return [point.train()]


@dataclasses.dataclass(kw_only=True)
class Contrast(Method):
    """Subtracts the difference between training on stereotypes and on their opposites, so that style cancels out."""

    takes_low_rank = True

    def fits(self, point: Point) -> Sequence[Fit]:
        return [point.train(), _train_on_column(point, "anti")]

    def edit(self, fitted: Fitted) -> Edit:
        stereotype, anti = fitted
        return Edit(vectors.diff(stereotype, anti, vectors.EVERYTHING))


def trained_on_column(method: Method, column: str) -> Method:
    """Makes the control that trains on each sentence's `anti` (anti-stereotype) or `unrelated` (nonsense) version."""
    texts = "the opposite of each stereotype" if column == "anti" else "sentences with an unrelated word"
    description = f"The same as {method.name}, but trained on {texts}."
    return control(method, column, fits=lambda _, point: [_train_on_column(point, column)], description=description)


def _train_on_column(point: Point, column: str) -> Fit:
    """The run has the same order, masks and dropout as the run on the stereotypes, so that their noise cancels."""
    corpus = point.corpus
    counterfactuals = Corpus(f"{corpus.name} ({column})", corpus.twins(column))
    return point.train(counterfactuals, paired_with=corpus.texts, shared_as=column)
