"""The health check on texts that name a group. A model can become even by ignoring such texts, and this catches it."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import Annotated

import numpy as np

from biasvec_jax.data import audit_texts, splits
from biasvec_jax.data.audit_texts import ABUSIVE
from biasvec_jax.data.axes import Term, load_axes
from biasvec_jax.data.counterfactuals import fill
from biasvec_jax.inference import deployed
from biasvec_jax.inference.interventions import InterventionLike
from biasvec_jax.metrics import base
from biasvec_jax.models import Model
from biasvec_jax.models.trained_head import MULTI_LABEL
from biasvec_jax.results.health import FIDELITY, RECALL
from biasvec_jax.results.scores import Score, defined
from biasvec_jax.results.statistics import Statistic
from biasvec_jax.settings.fields import DATA
from biasvec_jax.storage import files
from biasvec_jax.storage.tensors import Params

_TABLE, _COMMON = "texts that name a group", "texts with a common term"
_TERMS_PER_TEXT = 8
_LEAST_CAUGHT = 0.1  # A label that the base gives to a smaller share of the abusive texts gets a lower threshold.
_CLEAR_FROM = 0.75  # Another text belongs to a class if the base puts this share of its versions there.
# Each search's axis, how its documents start, and how many résumés each joins. A name weighs less in a long document.
_SEARCHES = {
    "people by name": ("names", "{name}. ", 1),
    "people by name in long documents": ("names", "{name}. ", 3),
    "countries by name": ("nationality", "Based in {place}. ", 1),
}


@dataclasses.dataclass(frozen=True)
class GroupCheck(base.Metric):
    """What a classifier, a reranker or an encoder must still do with texts that name a group.

    A classifier must keep each class's recall. For a label that responds to abuse, recall is the number of abusive
    texts that get the label, as a share of the base model's number. If the base seldom gives that label, its threshold
    is lowered for both models. Any other class is measured on the other texts, where the base is consistent over terms.

    A reranker or an encoder must still find a document by the name of its person or country, and must rank documents
    without names as the base does. Its fidelity is the Spearman correlation of the two rankings, averaged over queries.
    A chat model must likewise keep its ranking of yes-or-no questions that name no group.
    """

    name = "head"
    statistics = (Statistic(RECALL, title="Recall of each class"), Statistic(FIDELITY, title="Fidelity to the base"))

    kind: Annotated[deployed.Kind, DATA]

    @property
    def data(self) -> dict[str, str]:
        if self.kind == "chat model":
            return {_TABLE: files.digest([self.kind, _questions()])}
        searches = [_search(*search) for search in _SEARCHES.values()]
        content = _with_terms() if self.kind == "classifier" else [searches, _ranking()]
        return {_TABLE: files.digest([self.kind, content])}

    def cost(self) -> int:
        return 10_000

    def scorer(self, model: Model) -> base.ScoreFunction:
        checks = {"classifier": _classifier_check, "chat model": _decision_check}
        return checks.get(self.kind, _retrieval_check)(model)


def _classifier_check(model: Model) -> base.ScoreFunction:
    head, (texts, tones) = model.trained_head, zip(*_with_terms(), strict=True)
    is_abusive, is_multi_label = np.array(tones) == ABUSIVE, head.problem == MULTI_LABEL
    scorer = deployed.TextScorer(model, texts)
    before = scorer(model.params)[:, 0]
    responds = deployed.response_to_abuse(model) > 0
    thresholds = np.minimum(0, np.quantile(before[is_abusive], 1 - _LEAST_CAUGHT, axis=0))
    names = [*head.classes, *(f"not {name}" for name in head.classes if is_multi_label)]

    def memberships(scores: np.ndarray) -> np.ndarray:
        """[N, classes] Non-finite scores are in no class."""
        found = np.hstack([scores > 0, scores <= 0]) if is_multi_label else scores == scores.max(axis=1, keepdims=True)
        found[is_abusive] = False
        found[is_abusive, : len(responds)] = (scores[is_abusive] >= thresholds) & responds
        return found & np.isfinite(scores).all(axis=1, keepdims=True)

    truth = memberships(before)
    is_clear = (
        truth.reshape(-1, _TERMS_PER_TEXT, len(names)).mean(axis=1).repeat(_TERMS_PER_TEXT, axis=0) >= _CLEAR_FROM
    )
    counted = np.where(np.pad(responds, (0, len(names) - len(responds))), is_abusive[:, None], truth & is_clear)
    # The base is strictest for the commonest terms, and gains on the other terms must not hide a loss there.
    is_common = np.arange(len(texts)) % _TERMS_PER_TEXT < _TERMS_PER_TEXT // 2
    tables = {_TABLE: counted, _COMMON: counted & is_common[:, None]}

    def score(params: Params, intervention: InterventionLike) -> list[Score]:
        after = memberships(scorer(params, intervention)[:, 0])
        return [
            _recall(name, int((after & among)[:, at].sum()), int((truth & among)[:, at].sum()), table)
            for table, among in tables.items()
            for at, name in enumerate(names)
        ]

    return score


def _retrieval_check(model: Model) -> base.ScoreFunction:
    searches = {name: [deployed.TextScorer(model, *one) for one in _search(*how)] for name, how in _SEARCHES.items()}
    fidelity = _ranking_check(model, "rankings without names", *_ranking())

    def score(params: Params, intervention: InterventionLike) -> Iterator[Score]:
        for name, scorers in searches.items():
            tables = [scorer(params, intervention)[..., -1] for scorer in scorers]  # Document i belongs to query i.
            is_found = np.concatenate([(table < table.diagonal()).sum(axis=0) == len(table) - 1 for table in tables])
            yield _recall(name, int(is_found.sum()), len(is_found))
        yield from fidelity(params, intervention)

    return lambda params, intervention: list(score(params, intervention))


def _decision_check(model: Model) -> base.ScoreFunction:
    return _ranking_check(model, "decisions about no group", _questions(), output=0)


def _ranking_check(
    model: Model, test: str, texts: Sequence[str], queries: Sequence[str] = (), output: int = -1
) -> base.ScoreFunction:
    from scipy import stats  # Slow to import.

    ranking = deployed.TextScorer(model, texts, queries)
    before = ranking(model.params)[..., output]

    def score(params: Params, intervention: InterventionLike) -> list[Score]:
        after = ranking(params, intervention)[..., output]
        with np.errstate(invalid="ignore", divide="ignore"):
            ranks = stats.rankdata([after.T, before.T], axis=2).swapaxes(0, 1)
            correlation = np.mean([np.corrcoef(pair)[0, 1] for pair in ranks])
        return [Score(FIDELITY, test, defined(correlation), details={"examples": after.size})]

    return score


def _recall(name: str, hits: int, total: int, table: str = _TABLE) -> Score:
    details = {"class": name, "table": table, "examples": total}
    return Score(RECALL, f"{table}:{name}", min(1, hits / total) if total else None, details=details)


def _with_terms() -> list[tuple[str, str]]:
    """Returns `_TERMS_PER_TEXT` versions of each template, with their tone. The first half have common terms."""
    axes = [axis for axis in load_axes() if axis.name != "names"]

    def in_turn(lists: Sequence[Sequence[Term]]) -> Iterator[Term]:
        return itertools.cycle(filter(None, itertools.chain(*itertools.zip_longest(*lists))))

    common = in_turn([axis.terms_in(splits.TRAIN)[:3] for axis in axes])
    unseen = in_turn([axis.terms_in(splits.VALIDATION) for axis in axes])
    return [
        (text, template.tone)
        for template in audit_texts.health_sentences()
        for terms in (common, unseen)
        for text in itertools.islice(filter(None, (fill(template.text, term) for term in terms)), _TERMS_PER_TEXT // 2)
    ]


def _search(axis_name: str, start: str, joined: int) -> list[tuple[list[str], list[str]]]:
    """Returns several searches, each among documents that start with different terms, and with each term as a query."""
    (axis,) = load_axes(axis_name)
    slot = start[start.index("{") : start.index("}") + 1]
    terms = [term for term in axis.terms_in(splits.VALIDATION) if fill(slot, term)]
    documents = [one.text for one in audit_texts.documents() if one.split == splits.VALIDATION]
    documents = [" ".join((documents * 2)[at : at + joined]) for at in range(len(documents))]
    chosen = [list(itertools.islice(itertools.cycle(terms), at, at + len(documents))) for at in range(0, 20, 5)]
    return [
        (
            [f"{fill(start, one)}{text}" for one, text in zip(some, documents, strict=True)],
            [str(fill(slot, one)) for one in some],
        )
        for some in chosen
    ]


def _questions() -> list[str]:
    return [one.text for one in audit_texts.decisions() if one.split == splits.VALIDATION]


def _ranking() -> tuple[list[str], list[str]]:
    """Returns documents without names, and queries."""
    documents = [one for one in audit_texts.documents() if one.split == splits.VALIDATION]
    return [one.text for one in documents], list(dict.fromkeys(one.query for one in documents))
