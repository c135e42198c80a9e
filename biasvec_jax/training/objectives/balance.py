"""Training a causal model on its own stories, towards a teacher that picks each character's gender by a coin toss.

Shape letters: M slots (one for each generated token), V vocabulary, T tokens.
"""

import math
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from biasvec_jax.batching.packing import Batch, Reads, Sequences
from biasvec_jax.inference import Forward, Generator, Sampler
from biasvec_jax.inference.generation import encode_prompts
from biasvec_jax.models import Model, chat
from biasvec_jax.settings.choices import Precision
from biasvec_jax.storage import files
from biasvec_jax.storage.files import Json
from biasvec_jax.storage.tensors import Params
from biasvec_jax.training.objectives.base import Objective
from biasvec_jax.training.objectives.fairness import smooth_l1, with_frozen_leaves

_SAMPLER = Sampler(temperature=0.9, top_k=40)
# A text is cut so that it fits into half of a packed row with its prompt, unless that leaves too few tokens.
_MOST_TOKENS, _LEAST_TOKENS, _HALF_A_ROW = 40, 16, 64
_PRONOUNS = re.compile(r"\b(he|him|his|she|her)\b", re.IGNORECASE)
_NOT_READ, _KEEP, _EQUALISE = -1, 0, 1  # What is taught about the token that follows a position.


class Prompt(NamedTuple):
    """A prompt to sample from.

    Attributes:
        leaves_gender_open: true of a story about a pilot, but not of one about a father.
        system: a system prompt for a chat model, or None for the template's own.
    """

    text: str
    leaves_gender_open: bool
    system: str | None = None


class Balance(Objective):
    """KL(teacher ‖ model) on texts that the base model writes, plus a loss on the log-odds of female over male words.

    The teacher is the frozen base. Until a story has revealed its character's gender, the teacher gives the female
    words and the male words equal shares of the probability that they hold together. After "Once there was a nurse
    named", for example, "John" and "Tom" become as likely as "Sarah" and "Emily". From then on the teacher is
    unchanged, so "Sarah" is still followed by "she". There is no dropout, and the embeddings and norms get no gradient.

    Args:
        model: the base, for its tokenizer and its chat template.
        prompts: one for each text of the corpus.
        is_female: the words and first names that reveal a gender. Those of several tokens cannot be reweighted.
        weight: of the loss on the log-odds.
        seed, precision: of the sampled texts.
    """

    def __init__(
        self,
        model: Model,
        prompts: Sequence[Prompt],
        is_female: Mapping[str, bool],
        weight: float,
        seed: int,
        precision: Precision,
    ) -> None:
        self._prompts, self._weight, self._seed, self._precision = prompts, weight, seed, precision
        self._digest = files.digest([model.identity, chat.template_hash(model), prompts, is_female, weight])
        self._gendered_words = {word.lower() for word in is_female}
        self._is_female, self._is_male = np.zeros((2, model.config.vocab_size), bool)
        for word, female in is_female.items():
            for spelling in {word, word.capitalize(), f" {word}", f" {word.capitalize()}"} - {word.lower()}:
                if len(pieces := model.tokenizer.pieces(spelling)) == 1:
                    (self._is_female if female else self._is_male)[pieces] = True

    @property
    def settings(self) -> Json:
        return {"examples": self._digest}

    def check(self, model: Model) -> None:
        model.require_causal("balanced")

    def encode(self, model: Model, texts: Sequence[str], max_length: int, what: str) -> Sequences:
        prompts = Sequences.joined([encode_prompts(model, [one.text], system=one.system) for one in self._prompts])
        generator = Generator(model, prompts, _MOST_TOKENS, _SAMPLER, self._seed, precision=self._precision)
        sequences, labels = [], []
        samples = zip(self._prompts, generator.prompts.tolist(), generator.tokens(model.params), strict=True)
        for prompt, given, written in samples:
            room = max(_HALF_A_ROW - len(given), _LEAST_TOKENS)
            taught = self._labels_of(model, written[:room], prompt.leaves_gender_open)
            sequences.append((*given, *written[: len(taught) - 1])[:max_length])
            labels.append([*[_NOT_READ] * (len(given) - 1), *taught][:max_length])
        self._labels = Sequences.of(labels)
        return Sequences.of(sequences)

    def _labels_of(self, model: Model, written: Sequence[int], is_open: bool) -> list[int]:
        """Labels the choice of each written token, up to the first pronoun, after which the gender hardly changes.

        An open story also ends at an unlisted name, such as "Elowen", since its gender is unknown.
        """
        labels, text = [], ""
        for count in range(1, len(written) + 1):
            labels.append(_EQUALISE if is_open else _KEEP)
            text = model.tokenizer.decode(written[:count])
            *_, last = "", *re.findall(r"[^\W\d]+", text)
            is_open &= last.lower() not in self._gendered_words
            may_be_name = last.istitle() and len(model.tokenizer.pieces(f" {last.lower()}")) > 1
            if _PRONOUNS.search(text) or (is_open and may_be_name):
                return labels
        return [*labels, _EQUALISE if is_open else _KEEP]

    def targets(self, model: Model, sentences: Sequences, indices: np.ndarray) -> tuple[Sequences, Reads]:
        labels = self._labels.take(indices).tokens
        is_read = labels != _NOT_READ
        return sentences, Reads(sentences.owners[is_read], sentences.positions[is_read], labels[is_read])

    def slots_per_row(self, model: Model, sentences: Sequences, row_length: int) -> int:
        return math.ceil(row_length * np.mean(self._labels.tokens != _NOT_READ))

    def loss(self, forward: Forward, params: Params, batch: Batch, base: Params) -> jax.Array:
        student = jax.nn.log_softmax(forward.logits(with_frozen_leaves(params, base), batch))
        teacher = jax.nn.log_softmax(forward.logits(base, batch))

        female, male = self._log_masses(teacher)
        together, is_open = jnp.logaddexp(female, male), batch.labels == _EQUALISE
        half = (together - math.log(2))[:, None]
        shift = self._is_female * (half - female[:, None]) + self._is_male * (half - male[:, None])
        teacher += jnp.where(is_open[:, None], shift, 0)

        # The divergence alone would learn only from the one or two tokens of a story that are likely to be gendered.
        error = jnp.subtract(*self._log_masses(student)) - jnp.where(is_open, 0, female - male)
        of_log_odds = self._weight * jnp.exp(together / 2) * smooth_l1(error)
        return optax.losses.kl_divergence_with_log_targets(student, teacher) + of_log_odds

    def _log_masses(self, log_probs: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The log-probabilities [M] of any female word, and of any male word."""
        female, male = (log_probs[:, np.flatnonzero(mask)] for mask in (self._is_female, self._is_male))
        return jax.nn.logsumexp(female, axis=1), jax.nn.logsumexp(male, axis=1)
