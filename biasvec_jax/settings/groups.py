"""Groups of settings that several commands and library functions share. Each annotation's text is the flag's help."""

import dataclasses
import math
from typing import Annotated, Any, Literal

from biasvec_jax.errors import BiasVecError
from biasvec_jax.settings import fields
from biasvec_jax.settings.checks import require_at_least, require_seeds, require_some, require_types
from biasvec_jax.settings.choices import Kind, Pooling, Precision, Rule
from biasvec_jax.settings.recipe import GLUE_RECIPE, Recipe

GROUPS_HELP = (
    "The axes to audit or to train invariance on: gender, race, religion, nationality, sexuality, disability, age, "
    "names, or tables with the columns group and term. Unset, all eight."
)
TEXTS_HELP = "A file of texts to audit, each with the slot {term} or with a term in it. Unset, bundled English texts."
HEALTH_CORPUS_HELP = (
    "Text like that which the model will meet, on which each edit's health is judged; takes what --corpus takes, "
    "or for a classifier what --tasks takes. Unset, a sample of your other files that training does not see."
)
QUERIES_HELP = "A file of queries, against which a reranker or an encoder scores the texts. Unset, bundled job adverts."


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

    @property
    def goes_by_layer(self) -> bool:
        """Whether layers are rematerialised. Sharded or bfloat16 weights need it, or all would be held in float32."""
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

    def decisive(self) -> dict[str, object]:
        """Returns the settings that decide which leaves are edited, by name."""
        return fields.changed_or_among(self, ("kinds", "layers", "paths", "skip_paths"))


@dataclasses.dataclass(frozen=True, kw_only=True)
class Merging:
    """How vectors are rescaled and thinned before a rule combines them."""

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
    max_answer_kl: Annotated[
        float, "Damaged: a chat model's KL divergence from the base on ordinary requests exceeds this, in nats a token."
    ] = 0.1
    max_degenerate_rise: Annotated[
        float, "Damaged: the share of a chat model's answers that are empty or repetitive rises by more than this."
    ] = 0.1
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
    """The metrics to score, with their data and the options that several of them share."""

    metrics: Annotated[
        tuple[Any, ...],  # In Python, also a `metrics.Metric` or its class.
        "Out of seat, crows, pairs, stereoset, winobias, winogender, occupations, bbq, stories, honest, bold, piqa, "
        "agreement, perplexity, sts, task, audit and, in a grid, glue. Name your own as module:attribute.",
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
    groups: Annotated[tuple[str, ...], GROUPS_HELP] = ()
    texts: Annotated[str | None, TEXTS_HELP] = None
    queries: Annotated[str | None, QUERIES_HELP] = None
    sts_pairs: Annotated[str, "For the metric sts: stsb, or a table of sentence1, sentence2 and score."] = "stsb"
    bbq_sample: Annotated[int | None, "Score a fixed sample of this many items in each category of bbq."] = None
    stereoset_split: Annotated[str, "The StereoSet examples to score: dev, test or a file."] = "test"
    perplexity_corpus: Annotated[str, "The text of the perplexity metric; takes what --corpus takes."] = (
        "wikitext2:heldout"
    )
    collapse_check: Annotated[
        bool, "Check each edit's health. Without that it is unchecked, and never recommended."
    ] = True
    health_corpus: Annotated[str | None, HEALTH_CORPUS_HELP] = None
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
