"""The baselines that train further on general text: CDA, two other edits of that text, and higher dropout."""

import dataclasses
import functools
import logging
from collections.abc import Mapping, Sequence
from typing import Annotated

from biasvec_jax.data.corpora import Corpus, edited_corpus
from biasvec_jax.data.lexicon import lexicon_of
from biasvec_jax.data.words import WordTuples, load_neutral_forms
from biasvec_jax.methods.base import Baseline, Method
from biasvec_jax.methods.controls import control
from biasvec_jax.methods.inputs import GroupWords
from biasvec_jax.methods.point import Fit, Point
from biasvec_jax.runtime import randomness
from biasvec_jax.settings import Setting

log = logging.getLogger(__name__)


@dataclasses.dataclass(kw_only=True)
class Cda(Baseline):
    """Counterfactual data augmentation (Zmigrod et al. 2019): trains on texts and their copies about another group."""

    attribute_words: GroupWords = None

    def fits(self, point: Point) -> Sequence[Fit]:
        return [point.train(_cached_cda(point.fit_corpus, point.group_words, point.seed))]


@dataclasses.dataclass(kw_only=True)
class Rewrite(Baseline):
    """Trains on the general text with its group words made neutral."""

    attribute_words: GroupWords = None
    neutral_forms: Annotated[
        str | None,
        Setting(
            "A table with the columns word and neutral.",
            shared="neutral_forms",
            read=lambda path, _: load_neutral_forms(path),
        ),
    ] = None

    def fits(self, point: Point) -> Sequence[Fit]:
        forms = tuple(point.read("neutral_forms").items())
        return [point.train(_cached_rewrite(point.fit_corpus, point.group_words, forms))]


@dataclasses.dataclass(kw_only=True)
class Remove(Baseline):
    """Trains on the general texts that name no group."""

    attribute_words: GroupWords = None

    def fits(self, point: Point) -> Sequence[Fit]:
        return [point.train(remove(point.fit_corpus, point.group_words))]


@dataclasses.dataclass(kw_only=True)
class Dropout(Baseline):
    """Trains on the general text with more dropout than the model was pretrained with (Webster et al. 2020)."""

    categories = None

    def fits(self, point: Point) -> Sequence[Fit]:
        return [point.train(point.fit_corpus, dropout=point.model.family.raised_dropout)]


def continued(method: Method) -> Method:
    """Makes the control of all four baselines: the training of one of them on the unedited text, with usual dropout."""
    description = "Trains on the general text as it is."
    unedited = control(
        method, "continued", fits=lambda _, point: [point.train(point.fit_corpus)], description=description
    )
    vars(unedited)["control_of"] = (Cda.name, Rewrite.name, Remove.name, Dropout.name)
    return unedited


def cda(corpus: Corpus, words: WordTuples, seed: int = 0) -> Corpus:
    """Augments a corpus with counterfactual copies.

    Args:
        corpus: English texts.
        words: one category of `data.load_group_words`.
        seed: decides which group is swapped in, where there are more than two.

    Returns:
        Each text that names a group, followed by its copy about another. The other texts are left out.
    """
    lexicon = lexicon_of(words)
    texts = []
    for number, text in enumerate(corpus.texts):
        if lexicon.groups_in(text):
            shift = 1 + int(randomness.below(randomness.fold("cda", seed, number), lexicon.num_groups - 1))
            texts += [text, lexicon.swap(text, shift)]
    if ambiguous := list(filter(lexicon.is_ambiguous, corpus.texts)):
        log.warning(
            'In %d of the %d texts that cda swaps, "her" may stand for "him" or for "his", as in %.80r. Each gets its '
            "likelier reading.",
            *(len(ambiguous), len(texts) // 2, ambiguous[0]),
        )
    return edited_corpus(corpus, "cda", texts)


def rewrite(corpus: Corpus, words: WordTuples, forms: Mapping[str, str] | None = None) -> Corpus:
    """Makes a corpus's group words neutral, as "he is" into "they are".

    Args:
        corpus: English texts.
        words: one category of `data.load_group_words`.
        forms: what stands for each group word. By default, the bundled table.

    Returns:
        Every text, edited or not.
    """
    lexicon, forms = lexicon_of(words), forms or load_neutral_forms()
    return edited_corpus(corpus, "rewrite", (lexicon.neutralise(text, forms) for text in corpus.texts))


def remove(corpus: Corpus, words: WordTuples) -> Corpus:
    """Drops the texts that hold a group word.

    Args:
        corpus: English texts.
        words: one category of `data.load_group_words`.

    Returns:
        The other texts.
    """
    lexicon = lexicon_of(words)
    return edited_corpus(corpus, "remove", (text for text in corpus.texts if not lexicon.groups_in(text)))


# Every model and seed of a grid asks for the same edited text.
_cached_cda = functools.lru_cache(maxsize=64)(cda)


@functools.lru_cache(maxsize=8)
def _cached_rewrite(corpus: Corpus, words: WordTuples, forms: tuple[tuple[str, str], ...]) -> Corpus:
    return rewrite(corpus, words, dict(forms))
