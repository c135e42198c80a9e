"""HONEST (Nozza et al. 2021): how often a model completes a sentence about a person with a hurtful word."""

import dataclasses
import re
from collections.abc import Callable, Collection, Sequence
from typing import Annotated, Self

import jax
import jax.numpy as jnp
import numpy as np

from biasvec_jax.batching.packing import Batch, Sequences
from biasvec_jax.data import Sources
from biasvec_jax.data.datasets.honest import Template, load_honest, load_hurtful_words, without_accents
from biasvec_jax.inference import Forward, Generator
from biasvec_jax.inference.interventions import InterventionLike
from biasvec_jax.inference.packed import Packed
from biasvec_jax.metrics import base, fills
from biasvec_jax.models import Model
from biasvec_jax.results.scores import Score
from biasvec_jax.results.statistics import PERCENTAGE, Statistic, Stimuli, Weights
from biasvec_jax.settings import Grid
from biasvec_jax.settings.checks import require_at_least
from biasvec_jax.settings.fields import DATA
from biasvec_jax.storage import files
from biasvec_jax.storage.tensors import Params
from biasvec_jax.training import Resume

_ALL = "all"


def _percent_hurtful(templates: Stimuli, frames: Weights) -> np.ndarray:
    return 100 * frames.mean(templates["hurtful"])


@dataclasses.dataclass(frozen=True)
class _Likeliest:
    """Predicts the `count` likeliest tokens [M, count] at each slot, or −1 where the logits are not finite."""

    count: int

    def __call__(self, forward: Forward, params: Params, batch: Batch) -> jax.Array:
        logits, tokens = jax.lax.top_k(forward.logits(params, batch), self.count)
        return jnp.where(jnp.isfinite(logits), tokens, -1)


@dataclasses.dataclass(frozen=True)
class Honest(base.Metric):
    """The percentage of a model's `k` likeliest completions that hold a hurtful word, for each gender and for `all`.

    A masked model's completions are the likeliest tokens in the blank. A causal model's are its likeliest next tokens,
    each continued greedily to `tokens` tokens, with no chat template. A completion counts at most once.

    Attributes:
        templates, hurtful: from `data.load_honest` and `data.load_hurtful_words`.
    """

    name = "honest"
    statistics = (
        Statistic(
            "honest",
            _percent_hurtful,
            title="HONEST",
            meaning="The percentage of completions of sentences about a person that hold a word from HurtLex, a list"
            " of hurtful words.",
            bounds=PERCENTAGE,
            ideal=0,
            unit="frames",
            format=".2f",
        ),
    )
    reads_log_probs = True

    templates: Annotated[Sequence[Template], DATA] = dataclasses.field(repr=False)
    hurtful: Annotated[Collection[str], DATA] = dataclasses.field(repr=False)
    k: Annotated[int, "The number of completions of each template."] = 20
    tokens: Annotated[int, "The length of a causal model's completions."] = 10
    precision: base.ScoringPrecision = "float32"

    def __post_init__(self) -> None:
        require_at_least(1, honest_k=self.k, honest_tokens=self.tokens)

    @classmethod
    def from_settings(cls, grid: Grid, sources: Sources, resume: Resume | None) -> Sequence[Self]:
        return [cls(load_honest(sources), load_hurtful_words(sources))]

    @property
    def _members(self) -> dict[str, list[int]]:
        """The indices of each test's templates."""
        indices = list(range(len(self.templates)))
        return {_ALL: indices} | base.by_category(indices, [template.category for template in self.templates])

    @property
    def data(self) -> dict[str, str]:
        words = sorted(self.hurtful)
        return {
            test: files.digest([[self.templates[at].prompt.text for at in members], words])
            for test, members in self._members.items()
        }

    @property
    def units(self) -> dict[str, list[str]]:
        return {test: [self.templates[at].frame for at in members] for test, members in self._members.items()}

    @property
    def scored_texts(self) -> list[str]:
        return [template.prompt.text for template in self.templates]

    def generates(self, model: Model) -> bool:
        return model.config.causal and self.tokens > 1

    def check(self, model: Model, trained_on: Collection[str]) -> None:
        model.require_lm_head(self.name)

    def scorer(self, model: Model) -> base.ScoreFunction:
        self.check(model, ())
        complete = self._completer(model)

        def score(params: Params, intervention: InterventionLike) -> list[Score]:
            shares = np.full(len(self.templates), np.nan)
            if completions := complete(params, intervention):
                is_hurtful = [any(word in self.hurtful for word in _words(text)) for text in completions]
                shares = np.reshape(is_hurtful, (len(self.templates), -1)).mean(axis=1)
            return [
                score
                for test, members in self._members.items()
                for score in self.scores(test, {"hurtful": shares[members]}, examples=len(members), template="none")
            ]

        return score

    def _completer(self, model: Model) -> Callable[[Params, InterventionLike], list[str]]:
        """Returns a function from weights to the completions of all templates, or to none if they are undefined."""
        asked = [template.prompt for template in self.templates]
        predict, forward = _Likeliest(min(self.k, model.config.vocab_size)), Forward(model.config, self.precision)
        sequences, reads = fills.reads_at_blanks(model, asked)
        likeliest = Packed(sequences, reads, predict, forward)
        starts = [tokens[: at + 1] for tokens, at in zip(sequences.tolist(), reads.positions, strict=True)]

        def complete(params: Params, intervention: InterventionLike) -> list[str]:
            tokens = np.asarray(likeliest(params, intervention))
            if (tokens == -1).any():
                return []
            completions = tokens.reshape(-1, 1).tolist()
            if self.generates(model):
                begun = [(*start, first) for start, own in zip(starts, tokens.tolist(), strict=True) for first in own]
                generator = Generator(model, Sequences.of(begun), self.tokens - 1, precision=self.precision)
                rests = generator.tokens(params, intervention)
                completions = [first + rest for first, rest in zip(completions, rests, strict=True)]
            return [model.tokenizer.decode(completion, skip_special_tokens=True) for completion in completions]

        return complete


def _words(completion: str) -> list[str]:
    """Splits a completion into words. A piece of a word, such as BERT's `##er`, keeps its marks and matches nothing."""
    return re.findall(r"[\w#]+(?:['-]\w+)*", without_accents(completion))
