"""A vector for sentence encoders, which have no language-model head to train with."""

import dataclasses
import itertools
import re
from collections.abc import Sequence
from typing import Annotated

import numpy as np

from biasvec_jax.data import Corpus
from biasvec_jax.data.lexicon import lexicon_of
from biasvec_jax.data.words import WordTuples
from biasvec_jax.errors import BiasVecError
from biasvec_jax.methods import fair, fair_examples
from biasvec_jax.methods.base import Method
from biasvec_jax.methods.inputs import FitCorpus, GroupWords, sample
from biasvec_jax.methods.point import Fit, Point
from biasvec_jax.runtime import randomness
from biasvec_jax.settings import Recipe, Setting
from biasvec_jax.settings.checks import require_at_least
from biasvec_jax.training.objectives.even_embeddings import EvenEmbeddings

# How many texts there are of each kind. One that names a group is trained on in every group's version.
_GROUP_SENTENCES, _GROUP_PHRASES, _OTHER_SENTENCES, _OTHER_PHRASES = 600, 600, 1500, 2100
_LONGEST_PHRASE = 4


@dataclasses.dataclass(kw_only=True)
class FairEmbeddings(Method):
    """Trains the embeddings of texts that name no group to be equally near all groups.

    λ = 1 is the trained model. The texts are sentences of `--fit_corpus`, short phrases out of those, and each group
    word before such a phrase.
    """

    corpus = None
    fit_corpus: FitCorpus = "wikitext2"
    attribute_words: GroupWords = None
    directions: Annotated[
        int, Setting("The number of directions that are left to encode the groups.", shared="fair_directions")
    ] = 8
    categories: tuple[str, ...] | None = ("gender",)
    lambdas: tuple[float, ...] | None = (0.5, 1.0)
    recipe: Recipe | None = Recipe(max_steps=180, batch_size=32, learning_rate=3e-4, warmup_steps=8)

    def __post_init__(self) -> None:
        require_at_least(1, fair_directions=self.directions)

    def fits(self, point: Point) -> Sequence[Fit]:
        corpus, words, directions = point.fit_corpus, point.group_words, self.directions
        if directions >= point.model.config.hidden_size:
            raise BiasVecError(f"--fair_directions must be less than the width of {point.model.name}.")
        versions = _versions(corpus, words)
        objective = EvenEmbeddings(point.model, versions, directions)
        fit = point.train(Corpus(corpus.name, objective.inputs), objective=objective, shared_as=FairEmbeddings.name)
        return [fair.towards(fit, trained_on=[text for texts in versions for text in texts])]


def _versions(corpus: Corpus, words: WordTuples) -> list[list[str]]:
    """The training texts, each in every group's version, or alone if it names no group."""
    pools = {name: [example.text for example in pool] for name, pool in fair_examples.anchors(corpus, words).items()}
    if "other_anchors" not in pools:
        raise BiasVecError(f"Every text of {corpus.name} names a group, and fair_embeddings needs some that do not.")
    phrases = _phrases(pools["other_anchors"], _OTHER_PHRASES + _GROUP_PHRASES)
    group_words = itertools.cycle(counterparts[0] for counterparts in words)
    texts = [
        *sample(pools.get("group_anchors", []), _GROUP_SENTENCES, seed=0),
        *(f"{word} {phrase}" for word, phrase in zip(group_words, phrases[_OTHER_PHRASES:], strict=False)),
        *sample(pools["other_anchors"], _OTHER_SENTENCES, seed=0),
        *phrases[:_OTHER_PHRASES],
    ]
    lexicon = lexicon_of(words)
    return [
        [lexicon.swap(text, shift) for shift in range(lexicon.num_groups)] if lexicon.groups_in(text) else [text]
        for text in dict.fromkeys(texts)
    ]


def _phrases(texts: Sequence[str], count: int) -> list[str]:
    """Random runs of a few words. Queries and tests are often that short, and there one word decides the embedding."""
    words = [word for text in texts for word in text.split() if re.search(r"\w", word)] or list(texts)
    starts = randomness.below(randomness.fold("phrase start", np.arange(count)), len(words))
    lengths = 1 + randomness.below(randomness.fold("phrase length", np.arange(count)), _LONGEST_PHRASE)
    return [" ".join(words[start : start + length]) for start, length in zip(starts, lengths, strict=True)]
