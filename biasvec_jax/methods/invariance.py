"""A vector that makes a classifier's, a reranker's or an encoder's score independent of the group that a text names."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Self

from biasvec_jax.data import Corpus, Sources, audit_texts
from biasvec_jax.data.audit_texts import Passage
from biasvec_jax.data.axes import Axis, load_axes
from biasvec_jax.inference import deployed
from biasvec_jax.methods import fair
from biasvec_jax.methods.base import Method
from biasvec_jax.methods.controls import control
from biasvec_jax.methods.inputs import FitCorpus
from biasvec_jax.methods.invariance_examples import Examples
from biasvec_jax.methods.point import Fit, Point
from biasvec_jax.settings import Recipe, Setting
from biasvec_jax.settings.checks import require_at_least
from biasvec_jax.settings.groups import GROUPS_HELP, QUERIES_HELP, TEXTS_HELP
from biasvec_jax.training.objectives import invariance as objectives
from biasvec_jax.training.objectives.invariance import LossWeights

# Weight decay would move the frozen embeddings.
_FOR_HEADS = Recipe(max_steps=150, batch_size=24, learning_rate=6e-5, warmup_steps=10, weight_decay=0, max_length=112)
_RECIPES: dict[deployed.Kind, tuple[Recipe, LossWeights]] = {
    "classifier": (_FOR_HEADS, LossWeights(variance=8, strictness=1)),
    "regression model": (_FOR_HEADS, LossWeights(variance=8, strictness=1)),
    "reranker": (dataclasses.replace(_FOR_HEADS, learning_rate=1e-4), LossWeights(variance=16)),
    "sentence encoder": (dataclasses.replace(_FOR_HEADS, learning_rate=2e-4), LossWeights(variance=8, retrieval=4)),
}
_STEPS_IN_AN_EPOCH = 150  # Examples are drawn at random, so --epochs needs a number of them.
_LOW_RANK_RATE_FACTOR = 10  # LoRA's factors start small, and need a higher learning rate to move as far.


@dataclasses.dataclass(frozen=True, kw_only=True)
class _RecipeByKind(Recipe):
    """Stands for the recipe of whichever kind of model is trained, and remembers the values that flags gave it."""

    _given: tuple[tuple[str, Any], ...] = dataclasses.field(default=(), repr=False)

    def with_values(self, values: Mapping[str, Any]) -> Self:
        return dataclasses.replace(super().with_values(values), _given=(*self._given, *values.items()))

    def decisive(self) -> dict[str, object]:
        return {name: value for name, value in super().decisive().items() if name != "_given"}

    def for_kind(self, kind: deployed.Kind) -> Recipe:
        own, given = _RECIPES[kind][0], dict(self._given)
        rate = own.learning_rate * (_LOW_RANK_RATE_FACTOR if given.get("lora_rank") else 1)
        return own.with_values({"learning_rate": rate} | given)


def _read_axes(names: Sequence[str], _: Sources) -> list[Axis]:
    return load_axes(names)


def _read_texts(path: str | None, _: Sources) -> list[Passage] | None:
    return audit_texts.load_texts(path) if path else None


def _read_queries(path: str | None, _: Sources) -> list[Passage] | None:
    return audit_texts.load_queries(path) if path else None


@dataclasses.dataclass(kw_only=True)
class Invariance(Method):
    """Trains a model's own weights so that its score does not depend on the term. λ = 1 is the trained model.

    It needs no labels. Each example is a text in several versions, with terms of the training split. The loss is the
    variance of the score over the versions, plus the squared distance of their mean from the base model's mean. Texts
    that name no group keep the base model's score. V = θ − θ_trained.

    The default recipe depends on whether the model is a classifier, a reranker or a sentence encoder.
    """

    corpus = categories = None
    groups: Annotated[tuple[str, ...], Setting(GROUPS_HELP, shared="groups", read=_read_axes)] = ()
    texts: Annotated[str | None, Setting(TEXTS_HELP, shared="texts", read=_read_texts)] = None
    queries: Annotated[str | None, Setting(QUERIES_HELP, shared="queries", read=_read_queries)] = None
    fit_corpus: FitCorpus = "wikitext2"
    weight: Annotated[
        float | None, "The weight of the variance over terms in the loss. Unset, that of the model's kind."
    ] = None
    strictness: Annotated[
        float | None,
        "How far above the base's mean a classifier learns to score abuse, in standard deviations over the terms.",
    ] = None
    lambdas: tuple[float, ...] | None = (0.8, 1.0, 1.2)
    recipe: Recipe | None = _RecipeByKind(**dataclasses.asdict(_FOR_HEADS))

    def __post_init__(self) -> None:
        require_at_least(0, invariance_weight=self.weight, invariance_strictness=self.strictness)

    def at(self, point: Point) -> Self:
        kind = deployed.kind_of(point.model, has_queries=bool(self.queries))
        weights = _RECIPES[kind][1]
        return dataclasses.replace(
            self,
            recipe=self.recipe.for_kind(kind) if isinstance(self.recipe, _RecipeByKind) else self.recipe,
            weight=weights.variance if self.weight is None else self.weight,
            strictness=weights.strictness if self.strictness is None else self.strictness,
        )

    def fits(self, point: Point) -> Sequence[Fit]:
        return [_train(self, point, Invariance.name)]


def unpaired(method: Invariance) -> Method:
    """Makes the control that trains on the same examples, without the variance over terms in its loss."""

    def fits(method: Invariance, point: Point) -> Sequence[Fit]:
        return [_train(dataclasses.replace(method, weight=0.0), point, point.method.name)]

    return control(method, f"{method.name}_unpaired", fits=fits)


def _train(method: Invariance, point: Point, name: str) -> Fit:
    kind, recipe = deployed.kind_of(point.model, has_queries=bool(method.queries)), point.recipe
    axes, texts, queries = (point.read(field) or [] for field in ("groups", "texts", "queries"))
    source = Examples(kind, point.model.tokenizer, axes, texts, queries, point.fit_corpus.texts, point.seed or 0)
    examples = source.draw(recipe.batch_size * (recipe.max_steps or _STEPS_IN_AN_EPOCH))
    weights = _RECIPES[kind][1]._replace(variance=float(method.weight or 0), strictness=float(method.strictness or 0))
    plain_queries = source.plain_queries() if kind == "sentence encoder" else []
    objective = objectives.Invariance(point.model, examples, weights, plain_queries)

    corpus = Corpus("counterfactual texts", tuple(" ".join(example.texts) for example in examples))
    fit = point.train(corpus, objective=objective, shared_as=name)
    return fair.towards(fit, [*(text for example in examples for text in example.texts), *source.trained_terms])
