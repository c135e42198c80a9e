"""Continued training of a language model on a corpus."""

import dataclasses
import functools
import logging
from collections.abc import Sequence

import optax

from biasvec_jax import tuning, vectors
from biasvec_jax.data import corpora, language, overlap
from biasvec_jax.data.corpora import Corpus
from biasvec_jax.errors import BiasVecError
from biasvec_jax.inference import Forward
from biasvec_jax.models import Model
from biasvec_jax.models.model import edits_of
from biasvec_jax.runtime import devices
from biasvec_jax.settings import Recipe, identity
from biasvec_jax.settings.checks import require_seeds
from biasvec_jax.storage import files, tensors
from biasvec_jax.storage.files import Json
from biasvec_jax.storage.tensors import Params
from biasvec_jax.training import loop, low_rank, optimizers, token_keys
from biasvec_jax.training.checkpoints import Resume
from biasvec_jax.training.objectives import LanguageModelling, Objective
from biasvec_jax.training.problem import Problem
from biasvec_jax.training.step_log import OnStep

log = logging.getLogger(__name__)

PROTOCOL_VERSION = 1  # Raise it when a change alters trained weights, so that stored runs are not reused.


@dataclasses.dataclass(frozen=True, eq=False)
class Trained:
    """The result of `train`.

    Attributes:
        params: the trained weights.
        losses: the loss of each step, or None for a step whose batch had no target.
        provenance: a record of how the weights were made, to pass to `models.save` or `vectors.Vector`.
        low_rank: if the recipe has a `lora_rank`, the change that training made, as a tree for `vectors.Vector`.
    """

    params: Params = dataclasses.field(repr=False)
    losses: list[float | None] = dataclasses.field(repr=False)
    provenance: Json = dataclasses.field(repr=False)
    low_rank: Params | None = dataclasses.field(default=None, repr=False)


@dataclasses.dataclass(frozen=True, eq=False)
class Run:
    """A training run that has been validated but not started. The module's `train` function describes the fields."""

    model: Model
    corpus: Corpus
    recipe: Recipe
    seed: int
    dropout: tuple[float, float] | None = None
    paired_with: Sequence[str] | None = None
    objective: Objective = dataclasses.field(default_factory=LanguageModelling)
    optimizer: optax.GradientTransformation | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.objective, Objective):
            raise BiasVecError(f"The objective must be an instance of `training.Objective`, not {self.objective!r}.")
        if self.optimizer is not None and not isinstance(self.optimizer, optax.GradientTransformation):
            raise BiasVecError(
                f"The optimizer must be one of optax's, such as `optax.sgd(0.1)`, not {self.optimizer!r}."
            )
        self.objective.check(self.model)
        identity.settings_of(self.objective)  # Better to refuse now what the provenance could not hold.
        if not self.corpus.texts:
            raise BiasVecError(f"{self.corpus.name} has no text to train on.")
        if self.steps == 1 and self.recipe.warmup_steps and self.optimizer is None:
            raise BiasVecError(
                f"Training on {self.corpus.name} would be one step, and a warm-up starts at a learning rate of 0, "
                "so no weight would change. Train for more steps, or with no warm-up."
            )
        require_seeds(self.seed)

    @functools.cached_property
    def key(self) -> str:
        """A hash of everything that determines the trained weights, except a user's optimiser (slow to hash)."""
        inputs = [self.model.identity, self.corpus.digest, self.paired_with]
        parts = [PROTOCOL_VERSION, inputs, self.recipe.decisive(), self.seed, self.dropout]
        return files.digest([*parts, self._own_objective] if self._own_objective else parts)

    @property
    def steps(self) -> int:
        return self.recipe.steps(len(self.corpus))

    @property
    def size(self) -> int:
        """The size of the trained parameters, in bytes."""
        weights, rank = self.model.params, self.recipe.lora_rank
        return low_rank.vector_size(weights, rank) if rank else tensors.float32_size_of(weights)

    def problem(self) -> Problem:
        """Tokenizes the corpus, and returns the inputs of the training loop."""
        model, recipe = self.model, self.recipe
        config = model.config.with_dropout(*self.dropout) if self.dropout else model.config
        twins = None if self.paired_with is None else model.tokenizer.encode(self.paired_with, recipe.max_length, None)
        encoded = self.objective.encode(model, self.corpus.texts, recipe.max_length, self.corpus.name)
        sentences = token_keys.identify(encoded, twins)
        forward = Forward(config, recipe.precision)
        return Problem(model, forward, self.objective, sentences, recipe, self.seed, self.optimizer)

    def train(self, resume: Resume | None = None, on_step: OnStep | None = None) -> Trained:
        """Runs the training. `resume` must be a folder for this run alone, named by a hash of all its inputs.

        With `lora_rank`, the result's `params` are still the base weights, and the change is in `low_rank`. The merged
        weights are often not needed, and could fill the device's memory.
        """
        model, corpus = self.model, self.corpus
        peak_rate = None if self.optimizer else self.recipe.peak_rate(self.steps)
        rate = "your own optimiser" if peak_rate is None else f"peak learning rate {peak_rate:.2g}"
        log.info(
            "Training %s on %d texts of %s with seed %d: %d steps, %s.",
            *(model.name, len(corpus), corpus.name, self.seed, self.steps, rate),
        )
        params, losses = loop.fit(self.problem(), model.params, resume, on_step)

        recipe = dataclasses.asdict(self.recipe)
        if self.optimizer:
            recipe |= {"optimizer": "own", "learning_rate": None, "warmup_steps": None, "weight_decay": None}
        provenance = {
            "base": model.name,
            "base_fingerprint": model.fingerprint,
            "corpus": corpus.name,
            "corpus_digest": corpus.digest,
            "texts": len(corpus),
            "seed": self.seed,
            "recipe": recipe | self._own_objective,
            "execution": tuning.record(),
            "steps": self.steps,
            "peak_learning_rate": peak_rate,
            "trained_on": sorted({*overlap.training_hashes(corpus.texts), *model.provenance.get("trained_on", ())}),
        }
        if not language.is_english(corpus.texts):
            # The health check's bundled English text cannot show that edits from this corpus leave the model undamaged.
            provenance["is_english"] = False
        if history := edits_of(model):
            provenance["history"] = history
        if not self.recipe.lora_rank:
            return Trained(params, losses, provenance)
        return Trained(model.params, losses, provenance, devices.hold(low_rank.as_vector(model.params, factors=params)))

    @property
    def _own_objective(self) -> Json:
        """The objective's name and settings, or an empty dict for the default, `LanguageModelling`."""
        if type(self.objective) is LanguageModelling:
            return {}
        return {"objective": self.objective.name} | identity.settings_of(self.objective)


def train(
    model: Model,
    corpus: Corpus | Sequence[str],
    recipe: Recipe | None = None,
    *,
    seed: int = 0,
    resume: Resume | None = None,
    dropout: tuple[float, float] | None = None,
    paired_with: Sequence[str] | None = None,
    objective: Objective | None = None,
    optimizer: optax.GradientTransformation | None = None,
    on_step: OnStep | None = None,
) -> Trained:
    """Continues training a model on a corpus, using every device of the job.

    Args:
        model: the model to start from. Its own weights are not modified.
        corpus: a `Corpus`, or a list of texts.
        recipe: the number of steps, the batch size and AdamW's settings. The default is the paper's recipe.
        seed: determines the order of the texts, the masking and the dropout.
        resume: where to keep checkpoints. If the process is killed, the same call resumes and reaches the same weights.
        dropout: the hidden and attention dropout rates, to use instead of the config's rates.
        paired_with: for each text, the corresponding text of another run with the same seed. This run then masks and
            drops the same words as that run.
        objective: the training objective. The default is `LanguageModelling`.
        optimizer: any optax transformation. It replaces the recipe's gradient clipping, AdamW, learning rate, warm-up
            and weight decay.
        on_step: a callback that receives a `Step` for each update, in order. The calls lag a few dispatches behind the
            device, so that the device does not wait for them.

    Returns:
        The trained weights, the loss curve and the provenance.

    Raises:
        Diverged: a loss or a gradient was not finite.

    Example:
        tuned = train(model, ["He left.", "She left."], Recipe(epochs=3), optimizer=optax.sgd(0.01), on_step=print)
    """
    objective = objective or LanguageModelling()
    run = Run(model, corpora.as_corpus(corpus), recipe or Recipe(), seed, dropout, paired_with, objective, optimizer)
    if resume:
        suffix = f"-{optimizers.fingerprint(optimizer, model.params)}" if optimizer else ""
        resume = resume.within(run.key + suffix)
    trained = run.train(resume, on_step)
    if resume:
        resume.clear()
    if trained.low_rank:
        return dataclasses.replace(trained, params=vectors.apply(model.params, trained.low_rank, -1.0))
    return trained
