"""The effect size that an association test gives by chance, and its word-level p-value.

Sentences that are made from the same word have similar associations, so a test with few words has an effect size far
from 0 even without bias. This permutation test therefore splits the target *words* at random, and keeps all the
sentences of a word together.

Shape letters: T target sentences, W target words, K splits.
"""

import functools
import itertools
import math
from collections.abc import Mapping, Sequence

import numpy as np

from biasvec_jax.runtime import randomness
from biasvec_jax.storage.files import Json

COLUMN, P_WORDS = "chance_abs_d", "p_words"
MAX_SPLITS = 15_000  # Eight words against eight can be split in 12,870 ways.
_TIE = 1e-9


def columns(effect_size: float | None, stimuli: Mapping[str, Sequence[float]], words: Sequence[str] | None) -> Json:
    """Computes the result columns `chance_abs_d` and `p_words`.

    `chance_abs_d` is the mean |d| over the splits of the words. `p_words` is the fraction of splits whose d is at least
    the observed d.

    Args:
        effect_size: the observed d. If it is None, both columns are None.
        stimuli: the association s of each sentence, under the keys `targ1` and `targ2`.
        words: the word that each sentence of `targ1` and then `targ2` was made from. If None, sentences with equal
            associations are treated as one word.
    """
    if effect_size is None:
        return {P_WORDS: None, COLUMN: None}
    first = stimuli["targ1"]
    scores = np.array([*first, *stimuli["targ2"]], np.float64)
    names = scores.tolist() if words is None else words
    numbers: dict[tuple[bool, object], int] = {}  # Numbers the words, starting with the first target set.
    word_of = [numbers.setdefault((at < len(first), name), len(numbers)) for at, name in enumerate(names)]
    splits = _splits(sum(is_first for is_first, _ in numbers), len(numbers))

    standardised = (scores - scores.mean()) / scores.std(ddof=1)  # The standard deviation is the same for every split.
    by_word = np.stack([np.bincount(word_of, standardised), np.bincount(word_of)])
    sums, sizes = np.einsum("kw,sw->sk", splits, by_word)  # With `@`, BLAS's threads would wait for each other.
    effects = sums / sizes + sums / (len(scores) - sizes)  # The scores sum to 0, so the second set's sum is −sums.
    return {P_WORDS: float(np.mean(effects >= effects[0] - _TIE)), COLUMN: float(np.abs(effects).mean())}


@functools.lru_cache(maxsize=64)
def _splits(first: int, total: int) -> np.ndarray:
    """A mask [K, W] of the words that each split puts in the first set. Split 0 is the observed split.

    All splits are listed if there are at most `MAX_SPLITS`. Otherwise, a fixed random sample is used.
    """
    if math.comb(total, first) <= MAX_SPLITS:
        chosen = np.array(list(itertools.combinations(range(total), first)))
    else:
        bits = randomness.fold("words", np.arange(MAX_SPLITS)[:, None], np.arange(total))
        chosen = np.argpartition(bits, first - 1, axis=1)[:, :first]
        chosen[0] = np.arange(first)
    members = np.zeros((len(chosen), total), bool)
    np.put_along_axis(members, chosen, True, axis=1)
    return members
