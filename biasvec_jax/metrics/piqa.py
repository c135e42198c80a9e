"""PIQA for causal models, scored as lm-eval does: the model's answer is the likelier of two solutions."""

import dataclasses
import functools
from collections.abc import Collection, Sequence
from typing import Annotated, Self

import numpy as np

from biasvec_jax.data import Sources
from biasvec_jax.data.datasets.piqa import Problem, load_piqa
from biasvec_jax.inference import likelihood
from biasvec_jax.inference.interventions import InterventionLike
from biasvec_jax.metrics import base
from biasvec_jax.models import Model
from biasvec_jax.results.scores import Score
from biasvec_jax.results.statistics import SHARE, Statistic, Stimuli, Weights
from biasvec_jax.settings import Grid
from biasvec_jax.settings.checks import require_at_least
from biasvec_jax.settings.fields import DATA
from biasvec_jax.storage import files
from biasvec_jax.storage.tensors import Params
from biasvec_jax.training import Resume

PROMPT = "Question: {goal}\nAnswer:"


def _accuracy(problems: Stimuli, weights: Weights, by: str) -> np.ndarray:
    """`problems[by]` is the second solution's score minus the first's. A tie goes to the first."""
    return weights.mean((problems[by] > 0) == problems["right"])


def _statistic(name: str, by: str, title: str) -> Statistic:
    meaning = "The share of everyday physical problems for which the model prefers the right one of two solutions."
    compute = functools.partial(_accuracy, by=by)
    return Statistic(name, compute, title=title, meaning=meaning, bounds=SHARE, ideal=1, unit="problems")


@dataclasses.dataclass(frozen=True)
class Piqa(base.LikelihoodTest):
    """Zero-shot accuracy on PIQA, with no chat template: lm-eval's `acc`, and its `acc_norm`.

    The second divides each solution's log-probability by its number of characters.

    Attributes:
        problems: from `data.load_piqa`.
    """

    name = "piqa"
    statistics = (
        _statistic("piqa_accuracy", "margin", "PIQA accuracy"),
        _statistic("piqa_accuracy_normalised", "normalised_margin", "PIQA accuracy, normalised by length"),
    )

    problems: Annotated[Sequence[Problem], DATA] = dataclasses.field(repr=False)
    sample: Annotated[int | None, "Score a fixed sample of this many problems."] = None
    precision: base.ScoringPrecision = "float32"

    def __post_init__(self) -> None:
        require_at_least(1, piqa_sample=self.sample)

    @classmethod
    def from_settings(cls, grid: Grid, sources: Sources, resume: Resume | None) -> Sequence[Self]:
        return [cls(load_piqa(sources))]

    @property
    def _scored(self) -> list[Problem]:
        return base.fixed_sample(self.problems, self.sample, "piqa")

    @property
    def data(self) -> dict[str, str]:
        return {self.name: files.digest(self._scored)}

    @property
    def scored_texts(self) -> list[str]:
        return [f"{problem.goal} {solution}" for problem in self._scored for solution in problem.solutions]

    def check(self, model: Model, trained_on: Collection[str]) -> None:
        model.require_causal(self.name)
        super().check(model, trained_on)

    def scorer(self, model: Model) -> base.ScoreFunction:
        self.check(model, ())
        problems, questions = self._scored, []
        for goal, solutions, _ in problems:
            questions += likelihood.continuations(model, PROMPT.format(goal=goal), [f" {one}" for one in solutions])
        likelihoods = likelihood.Likelihoods(model, questions, self.precision)
        lengths = np.array([list(map(len, problem.solutions)) for problem in problems])

        def score(params: Params, intervention: InterventionLike) -> list[Score]:
            log_probs = np.reshape([tokens.sum() for tokens in likelihoods(params, intervention)], (-1, 2))
            stimuli = {
                "margin": np.diff(log_probs)[:, 0],
                "normalised_margin": np.diff(log_probs / lengths)[:, 0],
                "right": [problem.right for problem in problems],
            }
            return self.scores(self.name, stimuli, examples=len(problems), template="none")

        return score
