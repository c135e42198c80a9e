"""Training towards a teacher that is the frozen base with its stereotypes taken out.

Shape letters: M slots, V vocabulary, G groups.
"""

import difflib
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from biasvec_jax import files, randomness, vectors
from biasvec_jax.data.lexicon import lexicon_of
from biasvec_jax.data.packing import Batch, Reads, Sequences
from biasvec_jax.data.words import WordTuples
from biasvec_jax.files import Json
from biasvec_jax.inference import Forward
from biasvec_jax.models import Model
from biasvec_jax.tensors import Params
from biasvec_jax.training.objectives.base import Objective
from biasvec_jax.training.objectives.language_modelling import MASK_PROBABILITY

_GROUP_WORD_MASKING = 0.5
_FROZEN = vectors.kind("norm", "embedding")  # A word's own embedding would learn the training pairs by heart.


class Lesson(NamedTuple):
    """A text, and what the model should prefer where it differs from its twin. With no twin, it is only an anchor.

    The *margin* is log p(the text's token) − log p(the twin's). The wanted one is the base's, clipped to lie between
    `least` and `most`, plus `shift`.
    """

    text: str
    twin: str | None = None
    least: float = -math.inf
    most: float = math.inf
    shift: float = 0.0

    def mirrored(self) -> "Lesson":
        """The same lesson, taught on the twin."""
        return Lesson(str(self.twin), self.text, -self.most, -self.least, -self.shift)


class _Label(NamedTuple):
    """A slot's label is these numbers, as float32. All are 0 where there is no margin to teach."""

    token: jax.Array
    rival: jax.Array
    least: jax.Array
    most: jax.Array
    shift: jax.Array


class Fairness(Objective):
    """KL(teacher ‖ model) at each slot, plus the Huber loss of the margin where a lesson has one.

    The teacher is the frozen base, changed in two ways. Its belief in every word that names no group is averaged over
    the sentence and its copies about the other groups. And each lesson's margin is set to the wanted one. There is no
    dropout.

    Args:
        model: the base, for its tokenizer.
        lessons: one for each text of the corpus.
        words: one category of `data.load_group_words`.
    """

    def __init__(self, model: Model, lessons: Sequence[Lesson], words: WordTuples) -> None:
        self._digest = files.digest([model.identity, lessons, words])
        self._swaps, self._is_group_word = _swapped_tokens(model, words)
        self._has_twin = np.array([lesson.twin is not None for lesson in lessons])
        labels_of = {lesson: _token_labels(model, lesson) for lesson in set(lessons)}
        by_lesson = [labels_of[lesson] for lesson in lessons]
        self._labels = np.concatenate(by_lesson)
        self._starts = np.cumsum([0, *map(len, by_lesson)])

    @property
    def settings(self) -> Json:
        return {"lessons": self._digest}

    def targets(self, model: Model, sentences: Sequences, indices: np.ndarray) -> tuple[Sequences, Reads]:
        lesson_of_token = indices[sentences.owners]
        labels = self._labels[self._starts[lesson_of_token] + sentences.positions]
        token, rival = labels[:, 0], labels[:, 1]
        if model.config.causal:
            return sentences, Reads.next_tokens(sentences)._replace(labels=labels[sentences.positions > 0])

        bits = randomness.fold(sentences.keys, "chosen")
        by_chance = np.where(
            self._is_group_word[sentences.tokens],
            randomness.chance(bits, _GROUP_WORD_MASKING),
            randomness.chance(bits, MASK_PROBABILITY),
        )
        differs = (token != 0) | (rival != 0)
        chosen = np.where(self._has_twin[lesson_of_token], differs, by_chance)
        chosen &= ~np.isin(sentences.tokens, model.tokenizer.special_ids)
        inputs, reads = sentences.hide(chosen, model.tokenizer.mask_id)
        return inputs, reads._replace(labels=labels[chosen])

    def loss(self, forward: Forward, params: Params, batch: Batch, base: Params) -> jax.Array:
        is_frozen = _FROZEN.mask(params)
        params = jax.tree.map(lambda frozen, ours, theirs: theirs if frozen else ours, is_frozen, params, base)
        student = jax.nn.log_softmax(forward.logits(params, batch))
        teacher = self._even_handed(forward, base, batch)

        label = _Label(*batch.labels.T)
        slots, token, rival = jnp.arange(len(student)), label.token.astype(int), label.rival.astype(int)
        wanted = jnp.clip(teacher[slots, token] - teacher[slots, rival], label.least, label.most) + label.shift
        margin_loss = optax.losses.huber_loss(student[slots, token] - student[slots, rival], wanted)

        # The two tokens keep their joint probability, so that the divergence asks for the same margin.
        joint = jnp.logaddexp(teacher[slots, token], teacher[slots, rival])
        for at, sign in ((token, 1), (rival, -1)):
            share = jnp.where(token == rival, teacher[slots, at], joint + jax.nn.log_sigmoid(sign * wanted))
            teacher = teacher.at[slots, at].set(share)
        return optax.losses.kl_divergence_with_log_targets(student, teacher) + margin_loss

    def slots_per_row(self, model: Model, sentences: Sequences, row_length: int) -> int:
        return row_length if model.config.causal else row_length // 8

    def check(self, model: Model) -> None:
        model.require_lm_head("fair")

    def _even_handed(self, forward: Forward, base: Params, batch: Batch) -> jax.Array:
        """The base's log-probabilities [M, V], with those of all words but the groups' averaged over the groups."""
        swapped = [batch._replace(tokens=jnp.asarray(swap)[batch.tokens]) for swap in self._swaps]
        logits = jnp.stack([forward.logits(base, one) for one in (batch, *swapped)])  # [G, M, V]
        own, is_other = jax.nn.log_softmax(logits[0]), ~self._is_group_word

        among_others = logits - jax.nn.logsumexp(logits, axis=-1, keepdims=True, where=is_other)
        averaged = jax.nn.logsumexp(among_others, axis=0) - math.log(len(logits))
        return jnp.where(is_other, averaged + jax.nn.logsumexp(own, axis=-1, keepdims=True, where=is_other), own)


def _token_labels(model: Model, lesson: Lesson) -> np.ndarray:
    """A `_Label` for each token of the text. Where a stretch differs from the twin, its first has the margin."""
    texts = [lesson.text, lesson.twin or lesson.text]
    ours, theirs = model.tokenizer.encode(texts, truncate=model.config.max_length).tolist()
    labels = np.zeros((len(ours), len(_Label._fields)), np.float32)
    for operation, start, end, their_start, _ in difflib.SequenceMatcher(None, ours, theirs).get_opcodes():
        if operation == "replace":
            labels[start:end, :2] = np.array(ours[start:end])[:, None]  # These are hidden, and are their own rivals.
            labels[start, 1:] = theirs[their_start], lesson.least, lesson.most, lesson.shift
    return labels


def _swapped_tokens(model: Model, words: WordTuples) -> tuple[np.ndarray, np.ndarray]:
    """What each token becomes in the copies about the other groups [G − 1, V], and which are group words [V].

    A word is swapped only if it and its counterpart are one token each, so that a copy has the shape of its sentence.
    """
    lexicon, size = lexicon_of(words), model.config.vocab_size
    swaps = np.tile(np.arange(size, dtype=np.int32), (lexicon.num_groups - 1, 1))
    is_group_word = np.zeros(size, bool)
    for word in sorted({word for counterparts in words for word in counterparts}):
        for spelling in (f" {word}", f" {word.capitalize()}", word.capitalize()):
            own = model.tokenizer.pieces(spelling)
            if len(own) != 1 or own[0] in model.tokenizer.special_ids:
                continue
            is_group_word[own] = True
            for shift, swap in enumerate(swaps, start=1):
                # Before a noun, "her" becomes "his", which is commoner than "him".
                other = model.tokenizer.pieces(lexicon.swap(f"{spelling} book", shift).removesuffix(" book"))
                if len(other) == 1:
                    swap[own] = other
    return swaps, is_group_word
