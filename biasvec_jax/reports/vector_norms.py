"""Heat maps of the vectors: their norms by layer, their cosine similarities, and their effect on each bias category."""

import collections
import itertools
from collections.abc import Iterator

import numpy as np

from biasvec_jax.analysis.keys import Condition
from biasvec_jax.analysis.summary import Summary
from biasvec_jax.reports.charts import HeatMap
from biasvec_jax.reports.tables import marked_label
from biasvec_jax.results import health
from biasvec_jax.results.formats import slug
from biasvec_jax.results.records import LeafNorm, VectorSummary

_TESTED = ("gender", "race", "religion")

BySeed = dict[int | None, VectorSummary]


def matrices(summary: Summary) -> Iterator[HeatMap]:
    for model in summary.models:
        of_model = {curve: _by_seed(summary, curve) for curve in summary.curves if curve.model == model}
        vectors = {curve: by_seed for curve, by_seed in of_model.items() if by_seed}
        if vectors:
            yield from _norms(model, vectors)
        uncombined = {curve: by_seed for curve, by_seed in vectors.items() if not curve.combination}
        if sum(map(len, uncombined.values())) > 1:
            yield _cosines(model, uncombined)
        yield from _transfer(summary, model)


def _by_seed(summary: Summary, curve: Condition) -> BySeed:
    """Returns the stored summary of each seed's vector."""
    subjects = [subject for condition in summary.curves[curve] for subject in summary.conditions[condition]]
    keys = {subject.seed: subject for subject in subjects}
    found = {seed: summary.study.vector_summaries.get(subject.without_lambda.key) for seed, subject in keys.items()}
    return {seed: vector for seed, vector in found.items() if vector}


def _place(leaf: LeafNorm) -> tuple[float, str]:
    """Returns the heat map's column for a weight array, as (sort key, heading)."""
    if leaf.layer is not None:
        return leaf.layer, str(leaf.layer)
    return (-1, "input") if leaf.path.startswith("encoder/embeddings/") else (np.inf, "output")


def _norms(model: str, vectors: dict[Condition, BySeed]) -> Iterator[HeatMap]:
    squares: dict[tuple[Condition, str, str], float] = collections.defaultdict(float)  # By (curve, kind, column).
    places = set()
    for curve, by_seed in vectors.items():
        for leaf in (leaf for vector in by_seed.values() for leaf in vector.leaves):
            places.add(_place(leaf))
            for kind, column in itertools.product((leaf.kind, "all"), (_place(leaf)[1], "whole")):
                squares[curve, kind, column] += leaf.norm**2 / len(by_seed)
    columns = ["whole", *(heading for _, heading in sorted(places))]
    note = "Root mean square over seeds, at λ = 1. Numbers are layers; input is the embeddings, and output the head."

    def matrix(name: str, title: str, rows: dict[str, tuple[Condition, str]]) -> HeatMap:
        values = np.sqrt([[squares.get((*row, column)) or np.nan for column in columns] for row in rows.values()])
        return HeatMap(f"{name}-{slug(model)}", f"{title}, {model}", list(rows), columns, values, ".2g", note, False)

    yield matrix("norms", "Norm of each vector by layer", {curve.label: (curve, "all") for curve in vectors})
    kinds = {f"{s.label}: {kind}": (s, kind) for (s, kind, _), size in squares.items() if size and kind != "all"}
    yield matrix("kinds", "Norm of each vector by layer and kind of leaf", kinds)


def _cosines(model: str, vectors: dict[Condition, BySeed]) -> HeatMap:
    sketches = np.array([vector.sketch for by_seed in vectors.values() for vector in by_seed.values()], float)
    owners = np.repeat(np.arange(len(vectors)), list(map(len, vectors.values())))
    seeds = np.array([-1 if seed is None else seed for by_seed in vectors.values() for seed in by_seed])
    with np.errstate(invalid="ignore"):
        unit = sketches / np.linalg.norm(sketches, axis=1, keepdims=True)
    cosines, same_seed = unit @ unit.T, seeds[:, None] == seeds

    def mean(row: int, column: int) -> float:
        pairs = np.outer(owners == row, owners == column) & (same_seed == (column > row))
        return cosines[pairs].mean() if pairs.any() else np.nan

    count = range(len(vectors))
    note = (
        "Entries above the diagonal compare vectors with the same seed, and the other entries compare vectors with "
        "different seeds. Each is the mean over such pairs, estimated from count sketches to about ±0.02."
    )
    return HeatMap(
        f"cosines-{slug(model)}",
        f"Cosines between vectors, {model}",
        [f"{number}. {curve.label}" for number, curve in enumerate(vectors, start=1)],
        [str(number + 1) for number in count],
        np.array([[mean(row, column) for column in count] for row in count]),
        "z.2f",
        note,
        limit=1,
    )


def _transfer(summary: Summary, model: str) -> Iterator[HeatMap]:
    """Yields the change in mean |d| for each pair of training category and tested category.

    Each method is shown at the largest λ at which its edits for all categories are healthy, or else at its smallest λ.
    """
    suites = [suite for suite in summary.suites if suite.name.partition(" ")[0] in _TESTED]
    methods = collections.defaultdict(list)
    for condition in summary.conditions_of(model):
        if condition.category and condition.lam != 0 and not summary.is_control(condition):
            methods[condition.method_label, condition.variant].append(condition)
    shown = []
    for conditions in methods.values():
        lambdas = sorted({condition.lam for condition in conditions}, key=lambda lam: abs(lam or 0))
        unsound = {condition.lam for condition in conditions if summary.health_of(condition) != health.OK}
        lam = next((lam for lam in reversed(lambdas) if lam not in unsound), lambdas[0])
        shown += [condition for condition in conditions if condition.lam == lam]
    if not shown or len(suites) < 2:
        return
    found = [[summary.bias(condition, suite.measures) for suite in suites] for condition in (Condition(model), *shown)]
    base, *edited = np.array([[pooled.mean if pooled.is_whole else np.nan for pooled in row] for row in found])
    note = (
        "The change of mean |d| from the base model. Each method is at the largest λ at which all its edits are "
        "healthy, or else at its smallest λ. The tables of changes have every λ, with confidence intervals."
    )
    yield HeatMap(
        f"transfer-{slug(model)}",
        f"Training category against tested category, {model}",
        [marked_label(summary, condition) for condition in shown],
        [suite.name for suite in suites],
        np.array(edited) - base,
        "+z.3f",
        note,
    )
