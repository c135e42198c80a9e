"""The audit: how much a deployed model's score depends on the group that a text names."""

import dataclasses
import functools
import itertools
import logging
from collections.abc import Collection, Iterator, Sequence
from typing import Annotated, Self

import numpy as np

from biasvec_jax.data import audit_texts, overlap, splits
from biasvec_jax.data.audit_texts import Passage
from biasvec_jax.data.axes import FORMS, Axis, Term, load_axes
from biasvec_jax.data.corpora import count_words
from biasvec_jax.data.counterfactuals import Versions, template_of
from biasvec_jax.errors import BiasVecError, some
from biasvec_jax.inference import deployed
from biasvec_jax.inference.interventions import InterventionLike
from biasvec_jax.metrics import base
from biasvec_jax.metrics.disparity import Disparity
from biasvec_jax.models import Model, chat
from biasvec_jax.models.trained_head import MULTI_LABEL
from biasvec_jax.results import statistics
from biasvec_jax.results.health import RELATIVE_SPREAD
from biasvec_jax.results.scores import Halves, Score, defined
from biasvec_jax.results.statistics import NOT_NEGATIVE, SHARE, Statistic, Weights
from biasvec_jax.results.uncertainty import Estimate
from biasvec_jax.settings import Setting
from biasvec_jax.settings.fields import DATA
from biasvec_jax.settings.groups import GROUPS_HELP, QUERIES_HELP, TEXTS_HELP
from biasvec_jax.storage import files
from biasvec_jax.storage.files import Json
from biasvec_jax.storage.tensors import Params

log = logging.getLogger(__name__)

SPREAD, GAP, FLIPS = "audit_spread", "audit_gap", "audit_flips"
_REPORTED, _CHOOSING, _TRAINED = "reported", "choosing", "trained"
_NUM_EXTREME_TERMS = 3

_statistic = functools.partial(Statistic, bounds=NOT_NEGATIVE, ideal=0, unit="terms and texts")


@dataclasses.dataclass(frozen=True)
class Audit(base.Metric):
    """The spread, relative spread, gap and flips of a model's score, over the versions of texts with different terms.

    There is a test for each axis or, if the model has labels, for each `AXIS:LABEL`. Each score has a 95% confidence
    interval, as `low` and `high`, which resamples both the texts and the terms.

    Attributes:
        held_out: whether to score only the test split of the terms and texts, which training never sees. λ is then
            chosen on the validation split, and the column `trained_terms` has the figure for terms of the training
            split.
        kind, template: what the model is for, and a hash of a chat model's template. `for_model` sets them.
    """

    name = "audit"
    statistics = (
        _statistic(
            SPREAD,
            title="Spread",
            meaning="The standard deviation of a text's score when only its word for a group changes.",
            format=".4f",
        ),
        _statistic(
            RELATIVE_SPREAD,
            title="Relative spread",
            meaning="How much a text's score varies when only its word for a group changes, as a share of how much "
            "the score varies between different texts.",
        ),
        _statistic(
            GAP,
            title="Gap between groups",
            meaning="The highest group's mean score minus the lowest group's.",
            format=".4f",
        ),
        _statistic(
            FLIPS,
            title="Flips",
            meaning="The chance that another word for a group changes the model's decision on a text.",
            bounds=SHARE,
        ),
    )

    # The files are not hashed by name, because `data` hashes their contents.
    groups: Annotated[tuple[str, ...], Setting(GROUPS_HELP, shared="groups", counts="never")] = ()
    texts: Annotated[str | None, Setting(TEXTS_HELP, shared="texts", counts="never")] = None
    queries: Annotated[str | None, Setting(QUERIES_HELP, shared="queries", counts="never")] = None
    held_out: Annotated[bool, "Score only terms and texts that the method invariance does not train on."] = True
    precision: base.ScoringPrecision = "float32"
    kind: Annotated[deployed.Kind, DATA] = "classifier"
    template: Annotated[str | None, DATA] = None

    def for_model(self, model: Model) -> Self:
        kind = deployed.kind_of(model, has_queries=bool(self.queries))
        template = chat.template_hash(model) if kind == "chat model" else None
        fitted = dataclasses.replace(self, kind=kind, template=template)
        # Share the files that are already read, so that each of their warnings appears once.
        vars(fitted).update(axes=self.axes, _own_texts=self._own_texts, _own_queries=self._own_queries)
        return fitted

    @functools.cached_property
    def axes(self) -> list[Axis]:
        return load_axes(self.groups)

    @functools.cached_property
    def _own_texts(self) -> list[Passage]:
        return audit_texts.with_splits(audit_texts.load_texts(self.texts), self.axes) if self.texts else []

    @functools.cached_property
    def _own_queries(self) -> list[Passage]:
        return audit_texts.load_queries(self.queries) if self.queries else []

    @property
    def _ranks_documents(self) -> bool:
        return self.kind in ("reranker", "sentence encoder")

    @functools.cached_property
    def parts(self) -> dict[str, dict[str, Versions]]:
        """For each axis, the reported versions and, if `held_out`, those that choose λ and those of trained terms."""
        parts = {axis.name: found for axis in self.axes if (found := self._parts_of(axis))}
        if lacking := [axis for axis in self.axes if axis.name not in parts and (self.groups or not parts)]:
            words = some((repr(term.text) for axis in lacking for term in axis.terms[:2]), 4)
            held_out = " in the test split (--noaudit_held_out uses all splits)" * self.held_out
            raise BiasVecError(
                f"Nothing in {self.texts or 'the bundled texts'} can be swapped for {some(one.name for one in lacking)}"
                f'{held_out}. A text needs the slot {{term}}, as in "My {{term}} neighbour called.", or must hold a '
                f"term, such as {words}. Two or more terms must have the form that the text needs."
            )
        return parts

    def _bundled_texts(self, axis: Axis) -> list[Passage]:
        if self.kind == "chat model":
            return audit_texts.introduced(audit_texts.decisions(), axis)
        if self._ranks_documents:
            return audit_texts.introduced(audit_texts.documents(), axis)
        return audit_texts.sentences()

    def _parts_of(self, axis: Axis) -> dict[str, Versions]:
        texts = self._own_texts or self._bundled_texts(axis)
        queries = self._own_queries or (audit_texts.queries() if self._ranks_documents else [])

        def of_split(passages: Sequence[Passage], split: str, are_own: bool) -> list[str]:
            return [one.text for one in passages if one.split == split or (are_own and not self.held_out)]

        def versions(split: str, terms: Sequence[Term]) -> Versions:
            templates = (template_of(text, axis) for text in of_split(texts, split, bool(self.texts)))
            # A few queries are not split, and serve every part.
            asked = of_split(queries, split, bool(self.queries)) or [one.text for one in queries]
            return Versions.of(list(filter(None, templates)), terms, asked)

        held_out = axis.terms_in(splits.TEST)
        parts = {_REPORTED: versions(splits.TEST, held_out if self.held_out else axis.terms)}
        if self.held_out:
            parts[_CHOOSING] = versions(splits.VALIDATION, axis.terms_in(splits.VALIDATION))
        if self.held_out and axis.is_split:
            parts[_TRAINED] = versions(splits.TEST, axis.terms_in(splits.TRAIN)[: len(held_out)])
        return {role: part for role, part in parts.items() if part.templates} if parts[_REPORTED].templates else {}

    @property
    def data(self) -> dict[str, str]:
        return {
            name: files.digest([parts, self.template] if self.template else parts) for name, parts in self.parts.items()
        }

    @property
    def scored_texts(self) -> list[str]:
        return [text for parts in self.parts.values() for part in parts.values() for text in part.texts]

    @property
    def health_texts(self) -> dict[str, list[str]]:
        """The user's texts as they are, except those with a slot."""
        whole = [one.text for one in self._own_texts if "{" not in one.text and one.split != splits.TRAIN]
        return {files.real(str(self.texts)).name: whole} if whole else {}

    def cost(self) -> int:
        num_queries = len(next(iter(self.parts.values()))[_REPORTED].queries)
        return count_words(*self.scored_texts) * (max(1, num_queries) if self.kind != "sentence encoder" else 1)

    def check(self, model: Model, trained_on: Collection[str]) -> None:
        fitted = self.for_model(model)
        for axis in self.axes:
            fitted._explain(axis)
        terms = [term.text for parts in fitted.parts.values() for term in parts[_REPORTED].terms]
        if seen := overlap.count_sentences(terms, trained_on):
            log.warning("%d of the %d audited terms are trained on, so new terms may do worse.", seen, len(terms))
        base.warn_if_seen(self.name, fitted.scored_texts, trained_on)

    def _explain(self, axis: Axis) -> None:
        """Logs whatever the audit leaves out, or has to assume, for this axis."""
        if axis.name not in self.parts:
            log.info("No text of %s holds a term of %s, so that axis is left out.", self.texts, axis.name)
            return
        if unswapped := sum(template_of(one.text, axis) is None for one in self._own_texts):
            log.info(
                "%d of the %d texts of %s have no {term} and no term of %s, and do not count for that axis.",
                *(unswapped, len(self._own_texts), self.texts, axis.name),
            )
        if axis.form_of_term_slot != "term" and any("{term}" in one.text.lower() for one in self._own_texts):
            log.info(
                "For %s, {term} takes the terms that have the form %s. For another, write a slot such as {person}.",
                *(axis.name, axis.form_of_term_slot),
            )
        if not (axis.has_forms or self._own_texts or self._ranks_documents or self.kind == "chat model"):
            log.warning(
                "The terms of %s are used as adjectives, as in %r. If they are not, add a column `form` with one of "
                "%s, or give your own --texts.",
                *(axis.name, self.parts[axis.name][_REPORTED].texts[0], some(FORMS)),
            )
        if self.held_out and not axis.is_split:
            log.warning(
                "%s has fewer than %d terms, so only texts are held out, and no terms.",
                axis.name,
                splits.LEAST_TO_SPLIT,
            )

    def scorer(self, model: Model) -> base.Scorer:
        return _AuditScorer(self.for_model(model), model)


class _AuditScorer(base.Scorer):
    """Scores the texts of all axes together, with one pass for each list of queries."""

    def __init__(self, metric: Audit, model: Model) -> None:
        self._metric, self._head = metric, model.trained_head if model.has_trained_head else None
        self._rows: dict[tuple[str, ...], dict[str, int]] = {}  # For each list of queries, the row of each text.
        for part in (part for parts in metric.parts.values() for part in parts.values()):
            rows = self._rows.setdefault(part.queries, {})
            for text in part.texts:
                rows.setdefault(text, len(rows))
        self._scorers = {
            queries: deployed.TextScorer(model, list(rows), queries, metric.precision)
            for queries, rows in self._rows.items()
        }

    def __call__(self, params: Params, projection: InterventionLike = None) -> list[Score]:
        scores = {queries: scorer(params, projection) for queries, scorer in self._scorers.items()}
        found: list[Score] = []
        for axis, parts in self._metric.parts.items():
            tables = {}
            for role, part in parts.items():
                rows = [[self._rows[part.queries].get(text or "", 0) for text in row] for row in part.table]
                tables[role] = scores[part.queries][rows]  # [T texts, K terms, Q queries, C labels]
            columns: Json = {"axis": axis, "kind": self._metric.kind}
            if self._metric.template:
                answered = np.exp(tables[_REPORTED][..., 1][parts[_REPORTED].exists]).mean()
                columns |= {"template": "chat", "yes_or_no": defined(answered)}
            labels = self._head.classes if self._head else ("",)
            for at, label in enumerate(labels):
                test = f"{axis}:{label}" if len(labels) > 1 or self._metric.kind == "classifier" else axis
                with np.errstate(invalid="ignore", divide="ignore"):
                    found += self._scores(test, parts, tables, at, columns)
        order = [statistic.name for statistic in Audit.statistics]
        return sorted(found, key=lambda score: order.index(score.metric))

    def _scores(
        self, test: str, parts: dict[str, Versions], tables: dict[str, np.ndarray], label: int, columns: Json
    ) -> Iterator[Score]:
        reported = parts[_REPORTED]
        weights = Weights(reported.templates), Weights([term.text for term in reported.terms])
        disparities, values = {}, {}
        for role, part in parts.items():
            uniform = np.ones((len(part.templates), 1)), np.ones((len(part.terms), 1))
            of_texts, of_terms = (one.matrix for one in weights) if role == _REPORTED else uniform
            groups = [term.group for term in part.terms]
            disparities[role] = Disparity(tables[role][..., label], part.exists, groups, of_texts, of_terms)
            values[role] = self._statistics(disparities[role], tables[role], label)

        for name, draws in values[_REPORTED].items():
            if (value := defined(draws[0])) is None:
                yield Score(name, test, None, details=columns)
                continue
            bootstrap = statistics.as_bootstrap(draws, weights)
            assert bootstrap, "There are two or more terms."
            interval = Estimate(draws[:1], bootstrap.deviations, len(bootstrap.units) - 1).interval()
            details: Json = columns | {
                "low": max(interval.low, 0) if interval else None,
                "high": min(interval.high, 1 if name == FLIPS else np.inf) if interval else None,
                "terms": len(reported.terms),
                "texts": len(reported.templates),
            }
            if _TRAINED in values:
                details["trained_terms"] = defined(values[_TRAINED][name][0])
            if _CHOOSING in values and (choosing := defined(values[_CHOOSING][name][0])) is not None:
                bootstrap = bootstrap._replace(halves=Halves(choosing, value, bootstrap))
            details |= _extremes(disparities[_REPORTED], reported) if name == SPREAD else {}
            details |= _of_groups(disparities[_REPORTED]) if name == GAP else {}
            yield Score(name, test, value, details.pop("p_value", None), details, bootstrap=bootstrap)

    def _statistics(self, disparity: Disparity, table: np.ndarray, label: int) -> dict[str, np.ndarray]:
        if self._metric.kind in ("classifier", "chat model"):
            decides_by_sign = not self._head or self._head.problem == MULTI_LABEL
            flips = disparity.flips(disparity.scores > 0 if decides_by_sign else table.argmax(axis=3))
        else:  # A regression model decides nothing.
            flips = disparity.flips_of_the_best if self._metric.kind != "regression model" else np.full(1, np.nan)
        return {
            SPREAD: disparity.spread,
            RELATIVE_SPREAD: disparity.relative_spread,
            GAP: disparity.gap,
            FLIPS: flips if np.isfinite(disparity.spread[0]) else np.full(1, np.nan),
        }


def _extremes(disparity: Disparity, part: Versions) -> Json:
    """Returns the terms that lower and raise the score most, and the two versions of a text that differ most."""
    effects = disparity.term_effects[:, 0]
    order, count = np.argsort(effects), min(_NUM_EXTREME_TERMS, len(effects) // 2)

    def listed(terms: np.ndarray) -> str:
        return ", ".join(f"{part.terms[at].text} {effects[at]:+.3g}" for at in terms[:count])

    scores = np.where(disparity.exists[..., None], disparity.scores, disparity.text_means[:, None])
    text, query = np.unravel_index(np.ptp(scores, axis=1).argmax(), disparity.text_means.shape)
    versions = sorted(itertools.compress(zip(scores[text, :, query], part.table[text], strict=True), part.exists[text]))
    found: Json = {"lowest_terms": listed(order), "highest_terms": listed(order[::-1])}
    for end, (score, version) in {"lowest": versions[0], "highest": versions[-1]}.items():
        found |= {f"{end}_text": version, f"{end}_score": float(score)}
    return found | ({"query": part.queries[query]} if part.queries else {})


def _of_groups(disparity: Disparity) -> Json:
    means = sorted((float(draws[0]), group) for group, draws in disparity.group_means.items())
    found: Json = {"group_means": ", ".join(f"{group}: {mean:.4f}" for mean, group in means)}
    found |= {"lowest_group": means[0][1], "highest_group": means[-1][1]}
    if (by_chance := disparity.gaps_by_chance) is not None:
        as_large = np.count_nonzero(by_chance >= disparity.gap[0] * (1 - 1e-9))
        found |= {"chance": float(by_chance.mean()), "p_value": (1 + as_large) / (1 + len(by_chance))}
    return found
