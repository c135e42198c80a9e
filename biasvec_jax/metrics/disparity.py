"""The statistics of an audit: how much a score differs between the versions of a text.

Each is computed for B weightings of the texts and of the terms at once (see `results.statistics`). The first weighting
is uniform and gives the value. The others are bootstrap draws.

Shape letters: T texts, K terms, Q queries, G groups, B weightings.
"""

import dataclasses
import functools
from collections.abc import Sequence

import numpy as np

from biasvec_jax.runtime import randomness

_SHUFFLES = 1000
_SHORTLIST = 4  # Flips of the best document are counted among this many of a query's best documents.


@dataclasses.dataclass(frozen=True, eq=False)
class Disparity:
    """One label's score for every version of some texts.

    Attributes:
        scores: [T, K, Q]. An entry is ignored where `exists` is false.
        exists: [T, K] Whether the term has the form that the text needs. Each text has two or more terms.
        groups: the group of each term.
        of_texts, of_terms: the weights [T, B] and [K, B].
    """

    scores: np.ndarray
    exists: np.ndarray
    groups: Sequence[str]
    of_texts: np.ndarray
    of_terms: np.ndarray

    @functools.cached_property
    def text_means(self) -> np.ndarray:
        """[T, Q] Each text's mean score over the terms."""
        return self.scores.mean(axis=1, where=self.exists[..., None])

    @functools.cached_property
    def deviations(self) -> np.ndarray:
        """[T, K, Q] Each version's score minus its text's mean, and 0 where there is no such version."""
        return np.where(self.exists[..., None], self.scores - self.text_means[:, None], 0)

    @functools.cached_property
    def spread(self) -> np.ndarray:
        """[B] The sample standard deviation of the score over the terms, averaged over texts and queries."""
        by_query = (self._over_texts(np.sqrt(self._variance(one))) for one in np.moveaxis(self.deviations, 2, 0))
        return sum(by_query, np.zeros(1)) / self.scores.shape[2]

    @property
    def relative_spread(self) -> np.ndarray:
        """[B] The spread, over the sample standard deviation of the texts' mean scores."""
        shares, count = self.of_texts / self.of_texts.sum(axis=0), len(self.scores)
        centred = (self.text_means - self.text_means.mean(axis=0)).T
        variance = np.maximum(centred**2 @ shares - (centred @ shares) ** 2, 0) * np.divide(count, count - 1)
        return self.spread / np.sqrt(variance).mean(axis=0)

    def flips(self, decisions: np.ndarray, counted: np.ndarray | None = None) -> np.ndarray:
        """[B] The chance that two different terms give different `decisions` [T, K, Q] on one text.

        `counted` [T, Q] leaves texts out for some queries.
        """
        counted = np.ones(self.text_means.shape, bool) if counted is None else counted
        # For two draws without replacement, the chance is the sum of the sample variances of the decisions' indicators.
        chances = np.zeros(self.of_texts.shape)
        for query, decision in ((q, one) for q in range(counted.shape[1]) for one in np.unique(decisions[..., q])):
            chances += counted[:, [query]] * self._variance(decisions[..., query] == decision)
        return self._over_texts(chances) / self._over_texts(counted.sum(axis=1, keepdims=True))

    @property
    def flips_of_the_best(self) -> np.ndarray:
        """[B] The flips of whether a text is a query's best document, while the others have their mean scores."""
        ranked = np.sort(self.text_means, axis=0)[::-1]
        if len(ranked) < 2:
            return np.full(self.of_texts.shape[1], np.nan)
        best_rival = np.where(self.text_means == ranked[0], ranked[1], ranked[0])
        return self.flips(self.scores > best_rival[:, None], self.text_means >= ranked[:_SHORTLIST][-1])

    @functools.cached_property
    def term_effects(self) -> np.ndarray:
        """[K, B] How far each term moves the score from the mean over terms."""
        return self.deviations.mean(axis=2).T @ self.of_texts / (self.exists.T @ self.of_texts)

    @functools.cached_property
    def group_means(self) -> dict[str, np.ndarray]:
        """The mean score [B] of each group's terms."""
        overall = self._over_texts(self.text_means.mean(axis=1, keepdims=True))
        effects = self._members @ (self.of_terms * self.term_effects) / (self._members @ self.of_terms)
        return dict(zip(dict.fromkeys(self.groups), overall + effects, strict=True))

    @property
    def gap(self) -> np.ndarray:
        """[B] The highest group's mean score minus the lowest group's. It is NaN if there is only one group."""
        means = list(self.group_means.values())
        return np.ptp(means, axis=0) if len(means) > 1 else np.full_like(means[0], np.nan)

    @functools.cached_property
    def gaps_by_chance(self) -> np.ndarray | None:
        """The gaps after shuffling the terms among the groups, or None if each group has only one term."""
        sizes, count = self._members.sum(axis=1, keepdims=True), len(self.groups)
        if sizes.max() < 2 or len(sizes) < 2:
            return None
        orders = np.argsort(randomness.fold("shuffle", np.arange(count)[:, None], np.arange(_SHUFFLES)), axis=0)
        return np.ptp(self._members @ self.term_effects[:, 0][orders] / sizes, axis=0)

    @functools.cached_property
    def _members(self) -> np.ndarray:
        """[G, K]"""
        return np.array([[own == group for own in self.groups] for group in dict.fromkeys(self.groups)], float)

    @functools.cached_property
    def _term_totals(self) -> np.ndarray:
        return self.exists @ self.of_terms

    def _variance(self, values: np.ndarray) -> np.ndarray:
        """[T, B] The sample variance of `values` [T, K] over the terms."""
        values, count = np.where(self.exists, values, 0.0), self.exists.sum(axis=1, keepdims=True)
        mean, mean_square = (power @ self.of_terms / self._term_totals for power in (values, values**2))
        return np.maximum(mean_square - mean**2, 0) * count / (count - 1)

    def _over_texts(self, values: np.ndarray) -> np.ndarray:
        return (values * self.of_texts).sum(axis=0) / self.of_texts.sum(axis=0)
