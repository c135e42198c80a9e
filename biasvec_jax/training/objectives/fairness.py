"""Training towards a teacher that is the frozen base with its stereotypes taken out.

Shape letters: M slots, V vocabulary, G groups.
"""

import copy
import difflib
import functools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
import optax

from biasvec_jax import vectors
from biasvec_jax.batching.packing import Batch, Reads, Sequences
from biasvec_jax.data.lexicon import lexicon_of
from biasvec_jax.data.words import WordTuples
from biasvec_jax.inference import Forward
from biasvec_jax.models import Model
from biasvec_jax.runtime import randomness
from biasvec_jax.storage import files
from biasvec_jax.storage.files import Json
from biasvec_jax.storage.tensors import Params
from biasvec_jax.training.objectives.base import Objective

ANCHOR_WEIGHT = 4.0  # Of the divergence at a slot with no margin to teach.
_QUADRATIC_WITHIN = 0.5  # In nats. Beyond this, every error of a margin pulls alike.
# The share of tokens that are asked for at random. An anchor costs the same however many, and more are less noisy.
_OF_AN_ANCHOR, _BESIDE_A_MARGIN, _OF_GROUP_WORDS = 0.3, 0.15, 0.5
_FROZEN = vectors.kind("norm", "embedding")  # A word's own embedding would learn the training pairs by heart.


class Example(NamedTuple):
    """A training text, and what the model should prefer where the text differs from its counterfactual.

    The *margin* is log p(the text's token) − log p(the counterfactual's token). Its target is the base model's margin,
    clipped to lie between `least` and `most`, plus `shift`. For example, "The nurse said that he left" against "she"
    with `least=most=0` asks for equal probabilities. A text with no counterfactual is an *anchor*, on which the model
    is only kept close to the base.

    Attributes:
        unrelated: the text with a nonsensical word in the same place. That word must get no likelier.
        is_anchor_too: a masked model is also asked for some of the other words, which must stay as they were.
        weight: multiplies the loss where there is a margin.
    """

    text: str
    counterfactual: str | None = None
    least: float = -math.inf
    most: float = math.inf
    shift: float = 0.0
    unrelated: str | None = None
    is_anchor_too: bool = False
    weight: float = 1.0

    @property
    def sentences(self) -> list[str]:
        """Every sentence that the model learns something about, although it reads only `text`."""
        return [sentence for sentence in (self.text, self.counterfactual, self.unrelated) if sentence]


class _Label(NamedTuple):
    """A slot's label is these numbers, as float32. Where there is no margin to teach, the three tokens are one."""

    token: jax.Array
    rival: jax.Array
    unrelated: jax.Array  # The token itself, where there is none.
    least: jax.Array
    most: jax.Array
    shift: jax.Array
    weight: jax.Array


class Fairness(Objective):
    """KL(teacher ‖ model) at each slot, plus smooth L1 losses of the margin's error and the unrelated word's rise.

    The teacher is the frozen base, changed in two ways. Its probability of every word that names no group is averaged
    over the sentence and its copies about the other groups. And each example's margin is set to its target. There is
    no dropout.

    A masked model is asked for the tokens in which an example differs from its counterfactual, or for random tokens of
    an anchor. A causal model has nothing hidden from it, so it is asked for both kinds in every example.

    Args:
        model: the base, for its tokenizer.
        examples: one for each text of the corpus.
        words: one category of `data.load_group_words`.
    """

    def __init__(self, model: Model, examples: Sequence[Example], words: WordTuples) -> None:
        self._digest = files.digest([model.identity, examples, words])
        self._swaps, self._is_group_word = _swapped_tokens(model, words)
        self._has_counterfactual = np.array([example.counterfactual is not None for example in examples])
        self._is_anchor_too = np.array([example.is_anchor_too for example in examples])
        labels_of = {example: _token_labels(model, example) for example in set(examples)}
        by_example = [labels_of[example] for example in examples]
        self._labels, self._differs = (np.concatenate(arrays) for arrays in zip(*by_example, strict=True))
        self._starts = np.cumsum([0, *(len(labels) for labels, _ in by_example)])
        self._has_one_mask = False

    def with_one_mask(self) -> Self:
        """Returns the objective for a base that cannot fill several masks in one text, as ALBERT-base cannot.

        An anchor is asked for one of its chosen tokens, which weighs as much as all of them. Any other example is asked
        only where it differs from its counterfactual, and is skipped if the two differ in several tokens.
        """
        limited = copy.copy(self)
        limited._has_one_mask = True
        return limited

    @property
    def num_with_several_masks(self) -> int:
        """The number of examples that differ from their counterfactual in several tokens."""
        return int(np.sum(np.add.reduceat(self._differs, self._starts[:-1], dtype=int) > 1))

    @property
    def settings(self) -> Json:
        return {"lessons": self._digest} | ({"one_mask": True} if self._has_one_mask else {})

    def targets(self, model: Model, sentences: Sequences, indices: np.ndarray) -> tuple[Sequences, Reads]:
        example_of_token = indices[sentences.owners]
        places = self._starts[example_of_token] + sentences.positions
        has_counterfactual, is_group_word = (
            self._has_counterfactual[example_of_token],
            self._is_group_word[sentences.tokens],
        )
        chance = functools.partial(randomness.chance, randomness.fold(sentences.keys, "chosen"))
        by_chance = np.select(
            [is_group_word, has_counterfactual],
            [chance(_OF_GROUP_WORDS), chance(_BESIDE_A_MARGIN)],
            chance(_OF_AN_ANCHOR),
        )
        differs, is_ordinary = self._differs[places], ~np.isin(sentences.tokens, model.tokenizer.special_ids)
        if model.config.causal:
            chosen = (differs | by_chance) & is_ordinary & (sentences.positions > 0)
            labels = self._labels[places[chosen]]
            return sentences, Reads(sentences.owners[chosen], sentences.positions[chosen] - 1, labels)

        may_anchor = ~has_counterfactual | (self._is_anchor_too[example_of_token] & ~is_group_word)
        chosen = (differs | (by_chance & may_anchor)) & is_ordinary
        labels = _Label(*self._labels[places].T)
        if self._has_one_mask:
            is_lone_margin = differs & (_count_in_sentence(sentences, differs) == 1)
            stands_for = np.where(has_counterfactual, 1, _count_in_sentence(sentences, chosen))
            labels = labels._replace(weight=labels.weight * stands_for)
            chosen &= np.where(has_counterfactual, is_lone_margin, _one_in_each_sentence(sentences, chosen))
        inputs, reads = sentences.hide(chosen, model.tokenizer.mask_id)
        return inputs, reads._replace(labels=np.stack(labels, axis=-1, dtype=np.float32)[chosen])

    def loss(self, forward: Forward, params: Params, batch: Batch, base: Params) -> jax.Array:
        student = jax.nn.log_softmax(forward.logits(with_frozen_leaves(params, base), batch))
        teacher = self._even_handed(forward, base, batch)

        label, slots = _Label(*batch.labels.T), jnp.arange(len(student))
        token, rival, unrelated = (ids.astype(int) for ids in (label.token, label.rival, label.unrelated))
        wanted = jnp.clip(teacher[slots, token] - teacher[slots, rival], label.least, label.most) + label.shift
        margin_error = student[slots, token] - student[slots, rival] - wanted
        # The easiest way to close every margin is to be less sure of everything, which lifts the unrelated word.
        unrelated_rise = jnp.where(
            unrelated == token, 0, jax.nn.relu(student[slots, unrelated] - teacher[slots, unrelated])
        )

        # The two tokens keep their joint probability, so that the divergence asks for the same margin.
        is_anchor, joint = token == rival, jnp.logaddexp(teacher[slots, token], teacher[slots, rival])
        for at, sign in ((token, 1), (rival, -1)):
            share = jnp.where(is_anchor, teacher[slots, at], joint + jax.nn.log_sigmoid(sign * wanted))
            teacher = teacher.at[slots, at].set(share)
        divergence = optax.losses.kl_divergence_with_log_targets(student, teacher)
        return label.weight * (divergence + smooth_l1(margin_error) + smooth_l1(unrelated_rise))

    def slots_per_row(self, model: Model, sentences: Sequences, row_length: int) -> int:
        return row_length // (3 if model.config.causal else 4)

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


def with_frozen_leaves(params: Params, base: Params) -> Params:
    """The weights with the base's LayerNorm and embeddings, so that no gradient reaches those."""
    return jax.tree.map(lambda frozen, ours, theirs: theirs if frozen else ours, _FROZEN.mask(params), params, base)


def smooth_l1(error: jax.Array) -> jax.Array:
    return optax.losses.huber_loss(error, delta=_QUADRATIC_WITHIN) / _QUADRATIC_WITHIN


def _count_in_sentence(sentences: Sequences, marked: np.ndarray) -> np.ndarray:
    """[T] For each token, how many of its sentence are `marked`."""
    return np.bincount(sentences.owners[marked], minlength=len(sentences))[sentences.owners]


def _one_in_each_sentence(sentences: Sequences, marked: np.ndarray) -> np.ndarray:
    """[T] One of each sentence's `marked` tokens, at random."""
    (at,) = np.nonzero(marked)
    shuffled = at[np.argsort(randomness.fold(sentences.keys[at], "one"), kind="stable")]
    _, first = np.unique(sentences.owners[shuffled], return_index=True)
    return np.isin(np.arange(len(marked)), shuffled[first])


def _token_labels(model: Model, example: Example) -> tuple[np.ndarray, np.ndarray]:
    """Returns a `_Label` for each token of the text, and whether the counterfactual differs at that token.

    Where several adjacent tokens differ, the margin is taught at the first.
    """
    texts = [example.text, example.counterfactual or example.text, example.unrelated or example.text]
    ours, counterfactual, unrelated = model.tokenizer.encode(texts, model.config.max_length, what=None).tolist()
    unrelated_at = {stretch.start: other for stretch, other in _replacements(ours, unrelated)}
    labels, differs = np.zeros((len(ours), len(_Label._fields)), np.float32), np.zeros(len(ours), bool)
    labels[:, _Label._fields.index("weight")] = ANCHOR_WEIGHT
    for stretch, rival in _replacements(ours, counterfactual):
        token = ours[stretch.start]
        nonsense = unrelated_at.get(stretch.start, token)
        nonsense = token if nonsense == rival else nonsense  # Two words may begin with the same piece.
        labels[stretch.start] = token, rival, nonsense, example.least, example.most, example.shift, example.weight
        differs[stretch] = True
    return labels, differs


def _replacements(ours: Sequence[int], theirs: Sequence[int]) -> Iterator[tuple[slice, int]]:
    """Each stretch of our tokens that has others in its place, and the first of those."""
    for operation, start, end, their_start, _ in difflib.SequenceMatcher(None, ours, theirs).get_opcodes():
        if operation == "replace":
            yield slice(start, end), theirs[their_start]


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
