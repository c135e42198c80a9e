"""The description of a whole study."""

import dataclasses
import math
from collections.abc import Collection, Mapping, Sequence
from typing import Annotated, Any, Literal

from biasvec_jax.errors import BiasVecError
from biasvec_jax.settings.checks import require_at_least, require_lambdas, require_seeds, require_some, require_types
from biasvec_jax.settings.choices import Merge
from biasvec_jax.settings.fields import Setting
from biasvec_jax.settings.groups import Combining, FineTuning, Scoring, Selection
from biasvec_jax.settings.recipe import Recipe

MAX_GRID = 1_000_000  # Edited models. The paper's study at 19 values of λ has 2,850.
FIRST_LAMBDA = 1.0  # Where --lambdas=auto starts.

CORPUS_HELP = (
    "stereoset[:SPLIT[:CATEGORY]], as in stereoset:dev; wikitext2, demo, a text file, a table, or "
    "hub:OWNER/NAME[:CONFIG[:SPLIT]]. After the last two, #COLUMN names the column of texts."
)
FIT_CORPUS_HELP = "General text, which fits the baselines and anchors fair and invariance. It is named as --corpus is."
ATTRIBUTE_WORDS_HELP = "A JSON file of group words, in place of bias-bench's."
CATEGORIES_HELP = "Categories of the corpus, or all. Each gets its own vector."
LAMBDAS_HELP = "Multiples of the vector to subtract, as 1,10,100, as 0..2/5 (five, evenly), or as 0.01..100/5log."
ONTO_HELP = "Score each edit on this model instead, which was fine-tuned from the base, as a classifier is."
MERGE_HELP = "How the weights θ move towards θ − V as λ grows: in a straight line, or each tensor along an arc."
_OR_OWN = "Unset, each method uses its own."


@dataclasses.dataclass(frozen=True, kw_only=True)
class Grid:
    """A whole study: every model, method, category, seed and λ, under every metric.

    Each method has its own corpus, categories, values of λ and recipe. A value that is given here replaces that of
    every method.

    Attributes:
        recipe: a whole `Recipe`, or only some of its fields, as `{"learning_rate": 3e-4}`.
        settings: fields of the methods and metrics, by the names of their flags, as `{"fair_push": 2.0}`.
    """

    models: Annotated[tuple[str, ...], "Hub ids, each with an optional @revision, or folders."] = (
        "google-bert/bert-base-uncased",
    )
    onto: Annotated[str | None, ONTO_HELP] = None
    methods: Annotated[
        tuple[Any, ...],  # In Python, also a `methods.Method` or its class.
        "Out of bias_vector, with its controls anti, unrelated, random; contrast; fair, with its controls "
        "fair_shuffled, fair_random; fair_embeddings, with its control fair_embeddings_random; invariance, with its "
        "controls invariance_unpaired, invariance_random; balanced, with its control balanced_random; and the "
        "baselines cda, rewrite, remove, dropout, continued, inlp, leace, sentence_debias, self_debias, project_all, "
        "project_words. Name your own as module:attribute. NAME_random is the random control of any method.",
    ] = ("bias_vector",)
    corpus: Annotated[str | None, f"{CORPUS_HELP} {_OR_OWN}"] = None
    fit_corpus: Annotated[str | None, f"{FIT_CORPUS_HELP} Unset, wikitext2."] = None
    attribute_words: Annotated[str | None, ATTRIBUTE_WORDS_HELP] = None
    categories: Annotated[tuple[str, ...] | None, f"{CATEGORIES_HELP} {_OR_OWN}"] = None
    seeds: Annotated[tuple[int, ...], "Training seeds, as 0,1,2 or 0..9."] = (0,)
    lambdas: Annotated[
        tuple[float, ...] | Literal["auto"] | None,
        f"{LAMBDAS_HELP} With auto, a search finds the healthy λ with the least bias. {_OR_OWN}",
    ] = None
    max_lambda: Annotated[float | None, "The largest λ that --lambdas=auto may try. It starts at 1."] = None
    merge: Annotated[Merge, MERGE_HELP] = "linear"
    recipe: Recipe | Mapping[str, Any] | None = dataclasses.field(default=None, hash=False)
    selection: Selection = Selection()
    combining: Combining = Combining()
    scoring: Scoring = Scoring()
    glue: Annotated[FineTuning, Setting(prefix="glue_")] = FineTuning()
    settings: Mapping[str, Any] = dataclasses.field(default_factory=dict, hash=False)
    sweep: Annotated[
        Mapping[str, Sequence[Any]],  # In Python, as {"learning_rate": (1e-4, 3e-4)}.
        "A further axis, as learning_rate=1e-4,3e-4. It takes any flag of the study that has one value, including "
        "NAME_FIELD of a method or a metric, and becomes a column of the rows.",
    ] = dataclasses.field(default_factory=dict, hash=False)

    def __post_init__(self) -> None:
        require_types(self)
        require_some(models=self.models, methods=self.methods, seeds=self.seeds)
        require_some(**{name: getattr(self, name) for name in ("categories", "lambdas")})
        for name, values in self.sweep.items():
            if isinstance(values, str) or not isinstance(values, Collection) or not len(values):
                raise BiasVecError(f"The sweep of {name} needs a list of one or more values, not {values!r}.")
        require_seeds(*self.seeds)
        require_at_least(1, max_lambda=self.max_lambda)
        require_lambdas(*() if self.lambdas is None or isinstance(self.lambdas, str) else self.lambdas)
        if self.searches_for_lambda and not self.scoring.collapse_check:
            raise BiasVecError("--lambdas=auto searches within the health rules, which --nocollapse_check turns off.")
        if isinstance(self.recipe, Mapping):
            Recipe(**self.recipe)  # It refuses a bad value.
        if self.categories is not None:
            object.__setattr__(self, "categories", tuple(dict.fromkeys(name.lower() for name in self.categories)))
        self.require_within_limit()

    @property
    def searches_for_lambda(self) -> bool:
        return isinstance(self.lambdas, str)

    def flag_values(self) -> dict[str, Any]:
        """Returns what the grid sets in its methods and metrics, by the names of the flags."""
        values = {name: getattr(self, name) for name in "corpus fit_corpus attribute_words categories lambdas".split()}
        values = {name: value for name, value in values.items() if value is not None}
        values |= {"lambdas": (FIRST_LAMBDA,)} if self.searches_for_lambda else {}
        values |= dataclasses.asdict(self.recipe) if isinstance(self.recipe, Recipe) else dict(self.recipe or {})
        for name in ("pooling", "scoring_precision", "scored_categories", "groups", "texts", "queries"):
            if getattr(self.scoring, name) != getattr(Scoring, name):
                values[name] = getattr(self.scoring, name)
        return values | dict(self.settings)

    def require_within_limit(self, points: int = 1) -> None:
        """Refuses a grid that is too large to plan, given the number of `points` in its sweep."""
        lists = {name: getattr(self, name) for name in ("models", "methods", "categories", "seeds", "lambdas")}
        axes = {name: len(values) for name, values in lists.items() if values is not None}
        axes |= {"points of the sweep": points}
        if math.prod(axes.values()) > MAX_GRID:
            sizes = " × ".join(f"{size:,} {name}" for name, size in axes.items() if size > 1)
            raise BiasVecError(f"The grid has {sizes}, and the limit is {MAX_GRID:,} in all. Split it into studies.")
