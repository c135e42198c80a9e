"""What an association test scores by chance, and its p-value over words.

The sentences that are made from one word score alike, so a test with few words is far from 0 even with no bias. Here
the target *words* are split at random, each with all of its sentences.

Shape letters: T target sentences, W target words, K splits.
"""

import functools
import itertools
import math
from collections.abc import Mapping, Sequence

import numpy as np

from biasvec_jax.runtime import randomness
from biasvec_jax.storage.files import Json

COLUMN = "chance_abs_d"
MAX_SPLITS = 15_000  # Eight words against eight can be split in 12,870 ways.
_TIE = 1e-9


def columns(effect_size: float | None, stimuli: Mapping[str, Sequence[float]], words: Sequence[str] | None) -> Json:
    """`chance_abs_d`, the mean |d| of the splits, and `p_words`, the share whose d is at least the observed one.

    Args:
        effect_size: the observed one. If that is undefined, so are these.
        stimuli: the association s of each sentence of `targ1` and of `targ2`.
        words: the word of each sentence of both. Where they are unknown, sentences that score the same count as one.
    """
    if effect_size is None:
        return {"p_words": None, COLUMN: None}
    first = stimuli["targ1"]
    scores = np.array([*first, *stimuli["targ2"]], np.float64)
    names = scores.tolist() if words is None else words
    numbers: dict[tuple[bool, object], int] = {}  # Those of the first set come first.
    word_of = [numbers.setdefault((at < len(first), name), len(numbers)) for at, name in enumerate(names)]
    splits = _splits(sum(is_first for is_first, _ in numbers), len(numbers))

    standard = (scores - scores.mean()) / scores.std(ddof=1)  # The deviation is that of every split.
    by_word = np.stack([np.bincount(word_of, standard), np.bincount(word_of)])
    sums, sizes = np.einsum("kw,sw->sk", splits, by_word)  # With `@`, BLAS's threads would wait for each other.
    effects = sums / sizes + sums / (len(scores) - sizes)  # The other set's sum is the opposite.
    return {"p_words": float(np.mean(effects >= effects[0] - _TIE)), COLUMN: float(np.abs(effects).mean())}


@functools.lru_cache(maxsize=64)
def _splits(first: int, total: int) -> np.ndarray:
    """[K, W] Which words each split puts first. All of them, or fixed draws. The very first is the observed split."""
    if math.comb(total, first) <= MAX_SPLITS:
        chosen = np.array(list(itertools.combinations(range(total), first)))
    else:
        bits = randomness.fold("words", np.arange(MAX_SPLITS)[:, None], np.arange(total))
        chosen = np.argpartition(bits, first - 1, axis=1)[:, :first]
        chosen[0] = np.arange(first)
    members = np.zeros((len(chosen), total), bool)
    np.put_along_axis(members, chosen, True, axis=1)
    return members
