"""Chooses the method and the measures that suit each kind of model."""

import dataclasses
from collections.abc import Sequence

from biasvec_jax.errors import BiasVecError, some
from biasvec_jax.inference import deployed
from biasvec_jax.models import Model, chat
from biasvec_jax.models.model import read
from biasvec_jax.settings import Grid, Scoring
from biasvec_jax.storage.files import StrPath

# For each category, the metrics of a language model. StereoSet is not among them, because `fair` trains on its dev
# split, and so lowers its score even where nothing else changes.
_OF_LANGUAGE_MODELS = {"gender": ("occupations", "winobias", "seat"), "race": ("crows",), "religion": ("crows",)}


def grid_for(
    model: StrPath,
    groups: Sequence[StrPath] = (),
    texts: StrPath | None = None,
    queries: StrPath | None = None,
    seed: int = 0,
) -> Grid:
    """Returns the grid that debiases a model: the method that suits it, a random control, and a search for λ.

    | Model | Method | What chooses λ |
    | --- | --- | --- |
    | masked or causal | `fair` | `pronoun_lean`, or `crows` for race and religion |
    | chat | `balanced` | `stories_gap` |
    | chat, with `texts` or with groups other than gender | `invariance` | `audit_relative_spread` |
    | classifier, regression model, reranker, sentence encoder | `invariance` | `audit_relative_spread` |

    Args:
        model: a Hub id or a folder. Its kind is read from its files.
        groups: bundled axes such as `religion`, or tables with the columns `group` and `term`. A masked or causal model
            takes one of `gender`, `race` and `religion`. By default, gender for a language model, and otherwise all.
        texts: a file of texts like those that the model will meet. `invariance` trains and is audited on separate parts
            of them. For a masked or causal model, the health check uses them.
        queries: a file of queries, for a reranker or an encoder.
        seed: of training.

    Returns:
        An ordinary grid, which `dataclasses.replace` can change before `debias` runs it.
    """
    loaded, names = read(str(model)), tuple(map(str, [groups] if isinstance(groups, str) else groups))
    own = Scoring(groups=names, texts=str(texts) if texts else None, queries=str(queries) if queries else None)
    grid = Grid(models=(str(model),), seeds=(seed,), lambdas="auto")
    if deployed.is_language_model(loaded) and not chat.template_hash(loaded):
        return _of_language_model(grid, loaded, own)
    if deployed.is_language_model(loaded) and names in ((), ("gender",)) and not (texts or queries):
        return _with(grid, "balanced", Scoring(metrics=("stories",)))
    # Beyond the trained model, accuracy falls in a way that a health check without labels underrates.
    grid = dataclasses.replace(grid, max_lambda=1.0)
    return _with(grid, "invariance", dataclasses.replace(own, metrics=("audit",)))


def kind_of(model: Model, has_queries: bool = False) -> str:
    """Returns what the model is for, such as "masked language model" or "reranker"."""
    if deployed.is_language_model(model) and not chat.template_hash(model):
        return f"{'causal' if model.config.causal else 'masked'} language model"
    return deployed.kind_of(model, has_queries)


def _of_language_model(grid: Grid, model: Model, own: Scoring) -> Grid:
    category, *others = [name.lower() for name in own.groups] or ["gender"]
    if others or category not in _OF_LANGUAGE_MODELS:
        cure = "For a second one, debias the export again."
        if not {name.lower() for name in own.groups} <= _OF_LANGUAGE_MODELS.keys():
            cure = "For other groups, give `biasvec run --methods=fair` your own corpus."
        raise BiasVecError(
            f"{model.name} is a {kind_of(model)}, so --groups must be one of {some(_OF_LANGUAGE_MODELS)}. {cure}"
        )
    if own.queries:
        raise BiasVecError(f"{model.name} is a {kind_of(model)}, which has no use for --queries.")
    metrics, only = _OF_LANGUAGE_MODELS[category], (category,)
    scoring = Scoring(metrics=metrics, tests=only, scored_categories=only, health_corpus=own.texts)
    return dataclasses.replace(_with(grid, "fair", scoring), categories=(category,))


def _with(grid: Grid, method: str, scoring: Scoring) -> Grid:
    return dataclasses.replace(grid, methods=(method, f"{method}_random"), scoring=scoring)
