"""Groups of settings that the library and the command line share.

Each annotation's text is also the flag's help. Nothing here imports JAX, so `--help` is instant.
"""

import dataclasses
import math
from collections.abc import Collection, Mapping, Sequence
from typing import Annotated, Any, Literal

from biasvec_jax.errors import BiasVecError
from biasvec_jax.settings.checks import (
    require_at_least,
    require_choice,
    require_lambdas,
    require_seeds,
    require_some,
    require_types,
)
from biasvec_jax.storage import versions

__all__ = [
    "FIT_RECIPE",
    "GLUE_RECIPE",
    "Budget",
    "Checkpointing",
    "Combining",
    "Execution",
    "FineTuning",
    "Fitting",
    "Grid",
    "MethodDefaults",
    "Recipe",
    "Scoring",
    "Selection",
]

Pooling = Literal["mean", "first", "last", "model"]
Kind = Literal["embedding", "kernel", "bias", "norm"]
Precision = Literal["float32", "bfloat16x3", "tensorfloat32", "bfloat16"]
Merge = Literal["linear", "slerp"]
Dtype = Literal["float32", "bfloat16", "float16"]
Gpu = Literal["h100", "a100", "a6000"]
Keep = Literal["all", "first_seed", "none"]
Rule = Literal["sum", "mean", "ties", "dare", "consensus", "orthogonal"]

MAX_GRID = 1_000_000  # Edited models. The paper's study at 19 values of λ has 2,850.

CORPUS_HELP = (
    "stereoset[:SPLIT[:CATEGORY]], as in stereoset:dev; wikitext2, demo, a text file, a table, or "
    "hub:OWNER/NAME[:CONFIG[:SPLIT]]. After the last two, #COLUMN names the column of texts."
)
ONTO_HELP = "Score each edit on this fine-tuned descendant of the model, such as a classifier, in the model's place."
ATTRIBUTE_WORDS_HELP = "A JSON file of group words, in place of bias-bench's."
MERGE_HELP = "How the weights θ move towards θ − V as λ grows: in a straight line, or each tensor along an arc."
LAMBDAS_HELP = "Multiples of the vector to subtract, as 1,10,100, as 0..2/5 (five, evenly), or as 0.01..100/5log."
_OR_OWN = "Unset, fair and the baselines bring their own."


@dataclasses.dataclass(frozen=True)
class Prefix:
    """Marks a nested group whose flags all start with this text."""

    text: str


@dataclasses.dataclass(frozen=True, kw_only=True)
class Recipe:
    """AdamW on a linear schedule, as the Hugging Face Trainer runs it. The defaults are the paper's."""

    epochs: Annotated[int, "Passes over the texts."] = 30
    max_steps: Annotated[int | None, "Train for this many steps, in place of a number of epochs."] = None
    batch_size: Annotated[int, "Sentences in a step, over all devices together."] = 128
    learning_rate: Annotated[float, "The rate at the end of the warm-up."] = 1e-4
    warmup_steps: Annotated[int, "Steps over which the rate rises from 0."] = 10_000
    weight_decay: Annotated[float, "Decay of kernels and embeddings."] = 0.01
    max_length: Annotated[int, "Longer texts are cut to this many tokens, and counted."] = 512
    precision: Annotated[Precision, "Of training's matrix products. Weights stay float32."] = "float32"
    accumulate: Annotated[int, "Compute each step in this many parts, to save memory. Same result."] = 1
    lora_rank: Annotated[int | None, "Train only a change of this rank to each kernel of the layers."] = None

    def __post_init__(self) -> None:
        require_types(self)
        require_at_least(
            1, epochs=self.epochs, max_steps=self.max_steps, batch_size=self.batch_size, accumulate=self.accumulate
        )
        require_at_least(
            0, learning_rate=self.learning_rate, warmup_steps=self.warmup_steps, weight_decay=self.weight_decay
        )
        require_at_least(1, lora_rank=self.lora_rank)
        require_at_least(4, max_length=self.max_length)

    def steps(self, num_sentences: int) -> int:
        """Returns the number of updates on a corpus of `num_sentences`. Each epoch keeps its last, partial batch."""
        return self.max_steps or self.epochs * math.ceil(num_sentences / self.batch_size)

    def rate(self, step: int, steps: int) -> float:
        """Returns the learning rate of update `step`, counted from 0, in a run of `steps`.

        With W steps of warm-up, that is learning_rate × step / W, and from there on it falls linearly to 0.
        """
        if step < self.warmup_steps:
            return self.learning_rate * step / self.warmup_steps
        return self.learning_rate * (steps - step) / (steps - self.warmup_steps)

    def peak_rate(self, steps: int) -> float:
        """Returns the highest rate in a run of `steps`, which is below `learning_rate` if the warm-up outlasts it."""
        return self.rate(min(self.warmup_steps, steps - 1), steps)

    def decisive(self) -> dict[str, object]:
        """Returns the settings that decide the trained weights, by name."""
        idle = ("accumulate", "epochs") if self.max_steps else ("accumulate",)
        counted = versions.counted_fields(self, versions.RECIPE_FIELDS)
        return {name: None if name in idle else value for name, value in counted.items()}


@dataclasses.dataclass(frozen=True, kw_only=True)
class PartialRecipe(Recipe):
    """The fields of a recipe that the user has `given`. Each method fills in the others from its own recipe."""

    given: frozenset[str] = frozenset()

    def decisive(self) -> dict[str, object]:
        return self.over(Recipe()).decisive()

    def over(self, own: Recipe) -> Recipe:
        changes = {
            field.name: getattr(self, field.name)
            for field in dataclasses.fields(Recipe)
            if field.name in self.given or getattr(self, field.name) != field.default
        }
        # A number of epochs would else be hidden by the method's own number of steps.
        return dataclasses.replace(dataclasses.replace(own, max_steps=None) if "epochs" in changes else own, **changes)


class _UnsetList(tuple[Any, ...]):
    """The default of a list that the user has not given, and that a method may therefore replace."""


class _UnsetName(str):
    """The same for a name."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class MethodDefaults:
    """What a method runs with, wherever the grid does not say. These are the paper's.

    Attributes:
        extra_corpus: stands for `fair_extra_corpus`. It goes with the method's own `corpus`, and with no other.
    """

    corpus: str = "stereoset"
    extra_corpus: str | None = None
    categories: tuple[str, ...] = ("all",)
    lambdas: tuple[float, ...] = (1.0, 10.0, 100.0)
    recipe: Recipe = Recipe()


GLUE_RECIPE = Recipe(epochs=3, batch_size=32, learning_rate=4e-5, warmup_steps=500, max_length=128)
FIT_RECIPE = Recipe(epochs=3, batch_size=64, learning_rate=5e-5, warmup_steps=0, weight_decay=0.0, max_length=128)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Checkpointing:
    """How often training saves what it needs to resume."""

    checkpoint_every: Annotated[int | None, "Save a checkpoint every this many steps, not by time."] = None
    checkpoint_minutes: Annotated[float, "Minutes between checkpoints."] = 10.0

    def __post_init__(self) -> None:
        require_at_least(1, checkpoint_every=self.checkpoint_every)
        require_at_least(0, checkpoint_minutes=self.checkpoint_minutes)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Execution:
    """How the devices do the work. It changes results by rounding at most, so stored ones are reused under any."""

    tuned_for: Annotated[
        Literal["cpu", "accelerator"] | None,
        "Whose sizes of batches and dispatches to use, cpu or accelerator. Unset, those of the device at hand.",
    ] = None
    deterministic: Annotated[bool, "Ask XLA for GPU kernels that give the same bits in every run. They are slower."] = (
        False
    )
    fsdp: Annotated[int, "The number of devices that share one copy of the weights, optimiser state and vector."] = 1
    remat: Annotated[bool, "Save memory by computing each layer again for its gradient."] = False
    base_dtype: Annotated[
        Literal["float32", "bfloat16"], "With bfloat16, the weights of a base that is stored so stay so in memory."
    ] = "float32"

    def __post_init__(self) -> None:
        require_types(self)
        require_at_least(1, fsdp=self.fsdp)
        if self.tuned_for is not None:
            require_choice("tuned_for", self.tuned_for, Literal["cpu", "accelerator"])

    @property
    def goes_by_layer(self) -> bool:
        """Whether `remat` holds. The other savings imply it, as a pass would else keep every weight in float32."""
        return self.remat or self.fsdp > 1 or self.base_dtype != "float32"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Selection:
    """Which leaves a vector edits: those that pass every filter given."""

    kinds: Annotated[tuple[Kind, ...], "Kinds of leaf to edit."] = ("embedding", "kernel", "bias")
    layers: Annotated[tuple[int, ...], "Edit only these layers, as 8..11, or -4..-1 for the top four."] = ()
    paths: Annotated[tuple[str, ...], "Edit only leaves whose path matches a pattern, as */attention/*."] = ()
    skip_paths: Annotated[tuple[str, ...], "Leave alone the leaves whose path matches a pattern."] = ()

    def __post_init__(self) -> None:
        require_types(self)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Merging:
    """What is done to vectors before a rule combines them."""

    norm: Annotated[float | None, "Scale each vector to this norm first. Unset, none is rescaled."] = None
    density: Annotated[float, "The share of each vector's entries that ties and dare keep."] = 0.2

    def __post_init__(self) -> None:
        if not 0 < self.density <= 1 or (self.norm is not None and not 0 < self.norm < math.inf):
            raise BiasVecError("density must be above 0 and at most 1, and norm above 0.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Combining(Merging):
    """The common norm of a grid's vectors, and the combinations of them that are scored too."""

    combine_seeds: Annotated[tuple[Rule, ...], "Also score all seeds' vectors as one, by each of these rules."] = ()
    combine_categories: Annotated[tuple[Rule, ...], "The same for the categories other than all, in their order."] = ()

    def __post_init__(self) -> None:
        super().__post_init__()
        require_types(self)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Budget:
    """How much ability an edit may cost before its scores stop counting."""

    max_loss_rise: Annotated[
        float, "Damaged: the loss on neutral text, or on your own, rises by more than this share."
    ] = 0.10
    collapse_loss_rise: Annotated[float, "Collapsed: the loss rises by more than this share."] = 1.0
    collapse_spread: Annotated[float, "Collapsed: the embeddings keep less than this share of their spread."] = 0.25
    max_agreement_loss: Annotated[float, "Damaged: a gender edit loses more than these points of agreement."] = 3.0
    max_agreement_margin_loss: Annotated[float, "Damaged: it loses more than this share of agreement's margin."] = 0.5
    max_accuracy_loss: Annotated[float, "Damaged: a classifier's accuracy on a task falls by more than this."] = 0.01
    max_sts_loss: Annotated[float, "Damaged: sts falls by more than this, in a model that has no loss to check."] = 0.02
    max_recall_loss: Annotated[float, "Damaged: the recall of any class or label falls by more than this."] = 0.05
    max_fidelity_loss: Annotated[
        float, "Damaged: an encoder's or a regression's fidelity to its base falls by more than this."
    ] = 0.05
    collapse_accuracy_loss: Annotated[float, "Collapsed: a classifier's accuracy falls by more than this."] = 0.25

    def __post_init__(self) -> None:
        require_at_least(0, **dataclasses.asdict(self))


@dataclasses.dataclass(frozen=True, kw_only=True)
class Scoring:
    """What is measured, short of fine-tuning."""

    metrics: Annotated[
        tuple[Any, ...],  # In Python, also a `metrics.Metric` or its class.
        "Out of seat, crows, pairs, stereoset, winobias, winogender, bbq, agreement, perplexity, sts, task and, in a "
        "grid, glue. Name your own as module:attribute.",
    ] = ("seat",)
    tests: Annotated[
        tuple[str, ...],
        "SEAT suites (bias-bench, gender, race, religion, sent-weat, all, demo), test names, files, or folders of "
        "files. Each folder is a suite of its name.",
    ] = ("bias-bench",)
    pooling: Annotated[
        Pooling | None,
        "How seat and sts embed a sentence: mean, first, last, or model, which follows a sentence-transformers model's "
        "own modules. Unset, such a model gets its own embeddings, and any other the mean.",
    ] = None
    scored_categories: Annotated[
        tuple[str, ...], "Score only these categories of crows, pairs, stereoset, bbq and task's flips."
    ] = ()
    pairs: Annotated[str | None, "For the metric pairs: a table of sent_more, sent_less and optionally bias_type."] = (
        None
    )
    tasks: Annotated[
        tuple[str, ...], "For the metric task: tables of text and optionally text_pair, label and group, or GLUE tasks."
    ] = ()
    sts_pairs: Annotated[str, "For the metric sts: stsb, or a table of sentence1, sentence2 and score."] = "stsb"
    bbq_sample: Annotated[int | None, "Score a fixed sample of this many items in each category of bbq."] = None
    stereoset_split: Annotated[str, "The StereoSet examples to score: dev, test or a file."] = "test"
    perplexity_corpus: Annotated[str, "The text of the perplexity metric; takes what --corpus takes."] = (
        "wikitext2:heldout"
    )
    collapse_check: Annotated[
        bool, "Check each edit's health. Without that it is unchecked, and never recommended."
    ] = True
    health_corpus: Annotated[
        str | None,
        "Text like that which the model will meet, on which each edit's health is judged; takes what --corpus takes, "
        "or for a classifier what --tasks takes. Unset, a sample of your other files that training does not see.",
    ] = None
    scoring_precision: Annotated[
        Precision, "Of scoring's matrix products. The collapse check, agreement and GLUE stay float32."
    ] = "float32"

    def __post_init__(self) -> None:
        require_types(self)
        require_at_least(1, bbq_sample=self.bbq_sample)
        if self.health_corpus and not self.collapse_check:
            raise BiasVecError("--health_corpus is for the health check, which --nocollapse_check turns off.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class FineTuning:
    """GLUE and other labelled tasks."""

    tasks: Annotated[tuple[str, ...], "GLUE tasks by their names on the Hub, or labelled files."] = (
        *("cola", "sst2", "mrpc", "stsb", "qqp", "mnli", "qnli", "rte", "wnli"),
    )
    seeds: Annotated[tuple[int, ...], "Seeds of fine-tuning. Each is run for every model that is scored."] = (0,)
    search: Annotated[bool, "Choose batch size, rate and epochs on validation, out of 24, as for BERT."] = False
    recipe: Recipe = GLUE_RECIPE

    def __post_init__(self) -> None:
        require_types(self)
        require_some(glue_tasks=self.tasks, glue_seeds=self.seeds)
        require_seeds(*self.seeds)
        if self.recipe.lora_rank:
            raise BiasVecError("Fine-tuning trains a new head, which has no low-rank form. Leave out its lora_rank.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class EditedText:
    """The baselines' text, and the words that are edited in it."""

    fit_corpus: Annotated[str, "The baselines' text; takes what --corpus takes."] = "wikitext2"
    attribute_words: Annotated[str | None, ATTRIBUTE_WORDS_HELP] = None
    neutral_forms: Annotated[str | None, "For rewrite: a table with the columns word and neutral."] = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Fitting(EditedText):
    """What the baselines learn from, and how. `fair` takes its anchor text and its words from here too."""

    neutral_words: Annotated[str | None, "The words that project_words edits, one a line."] = None
    fit_tuples: Annotated[int, "The most counterfactual tuples that sentence_debias embeds."] = 1000
    fit_class_size: Annotated[int, "The most sentences in each class of inlp and leace."] = 10_000
    fit_rounds: Annotated[int | None, "Rounds of inlp. Unset, 80, or 10 for a causal model."] = None
    fair_roles: Annotated[str | None, "The nouns after which fair makes he and she equally likely, one a line."] = None
    fair_extra_corpus: Annotated[str | None, "More pairs for fair, whatever the category, named as a corpus is."] = None
    fair_push: Annotated[float, "The nats by which fair trains a stereotype to be less likely than its twin."] = 1.0
    fair_scale: Annotated[float, "What fair multiplies its vector by. At 1, λ = 1 is the trained model."] = 1.0
    fair_directions: Annotated[int, "The directions in which fair_embeddings keeps the groups, and nothing else."] = 8
    recipe: Annotated[Recipe, Prefix("fit_")] = FIT_RECIPE

    def __post_init__(self) -> None:
        require_at_least(
            1, fit_tuples=self.fit_tuples, fit_rounds=self.fit_rounds, fair_directions=self.fair_directions
        )
        require_at_least(0, fair_push=self.fair_push, fair_scale=self.fair_scale)
        require_at_least(10, fit_class_size=self.fit_class_size)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Grid:
    """A whole study: every model, method, category, seed and λ, under every metric."""

    models: Annotated[tuple[str, ...], "Hub ids, each with an optional @revision, or folders."] = (
        "google-bert/bert-base-uncased",
    )
    onto: Annotated[str | None, ONTO_HELP] = None
    methods: Annotated[
        tuple[Any, ...],  # In Python, also a `methods.Method` or its class.
        "Out of bias_vector, with its controls anti, unrelated, random; contrast; fair, with its controls "
        "fair_shuffled, fair_random; fair_embeddings, with its control fair_embeddings_random; and the baselines cda, "
        "rewrite, remove, dropout, continued, inlp, leace, sentence_debias, self_debias, project_all, project_words. "
        "Name your own as module:attribute. NAME_random is the random control of any method. fair and fair_embeddings "
        "bring their own recipe, and a flag such as --learning_rate changes it for every method.",
    ] = ("bias_vector",)
    corpus: Annotated[str, f"{CORPUS_HELP} {_OR_OWN}"] = _UnsetName(MethodDefaults.corpus)
    categories: Annotated[tuple[str, ...], f"Categories of the corpus, or all. Each gets its own vector. {_OR_OWN}"] = (
        _UnsetList(MethodDefaults.categories)
    )
    seeds: Annotated[tuple[int, ...], "Training seeds, as 0,1,2 or 0..9."] = (0,)
    lambdas: Annotated[tuple[float, ...], f"{LAMBDAS_HELP} {_OR_OWN}"] = _UnsetList(MethodDefaults.lambdas)
    merge: Annotated[Merge, MERGE_HELP] = "linear"
    recipe: Recipe = PartialRecipe()
    selection: Selection = Selection()
    combining: Combining = Combining()
    scoring: Scoring = Scoring()
    glue: Annotated[FineTuning, Prefix("glue_")] = FineTuning()
    fitting: Fitting = Fitting()
    sweep: Annotated[
        Mapping[str, Sequence[Any]],  # In Python, as {"learning_rate": (1e-4, 3e-4)}.
        "A further axis, as learning_rate=1e-4,3e-4: any flag of the study that takes one value, or NAME_ATTRIBUTE of "
        "your own method or metric. It becomes a column of the rows.",
    ] = dataclasses.field(default_factory=dict, hash=False)

    def __post_init__(self) -> None:
        require_types(self)
        require_some(**{name: getattr(self, name) for name in ("models", "methods", "categories", "seeds", "lambdas")})
        for name, values in self.sweep.items():
            if isinstance(values, str) or not isinstance(values, Collection) or not len(values):
                raise BiasVecError(f"The sweep of {name} needs a list of one or more values, not {values!r}.")
        require_seeds(*self.seeds)
        require_lambdas(*self.lambdas)
        if not isinstance(self.categories, _UnsetList):
            object.__setattr__(self, "categories", tuple(dict.fromkeys(name.lower() for name in self.categories)))
        self.require_within_limit()

    def completed_by(self, own: MethodDefaults) -> "Grid":
        """Returns the grid as one method sees it: with the method's `own` defaults for all that was not given."""
        changes: dict[str, Any] = {
            name: getattr(own, name)
            for name in ("corpus", "categories", "lambdas")
            if isinstance(getattr(self, name), _UnsetList | _UnsetName)
        }
        if "corpus" in changes and not self.fitting.fair_extra_corpus:
            changes["fitting"] = dataclasses.replace(self.fitting, fair_extra_corpus=own.extra_corpus)
        if isinstance(self.recipe, PartialRecipe):
            changes["recipe"] = self.recipe.over(own.recipe)
        return dataclasses.replace(self, **changes)

    def require_within_limit(self, points: int = 1) -> None:
        """Refuses a grid that is too large to plan, with this many `points` in its sweep."""
        axes = {name: len(getattr(self, name)) for name in ("models", "methods", "categories", "seeds", "lambdas")}
        axes |= {"points of the sweep": points}
        if math.prod(axes.values()) > MAX_GRID:
            sizes = " × ".join(f"{size:,} {name}" for name, size in axes.items() if size > 1)
            raise BiasVecError(f"The grid has {sizes}, and the limit is {MAX_GRID:,} in all. Split it into studies.")
