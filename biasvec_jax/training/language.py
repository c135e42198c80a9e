"""Training a language model further on a corpus."""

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
    """What `train` returns.

    Attributes:
        params: the trained weights.
        losses: each step's, or None for a batch with no target.
        provenance: how the weights were made, for `models.save` and `vectors.Vector`.
        low_rank: under a recipe's `lora_rank`, the change that training made, as a tree for `vectors.Vector`.
    """

    params: Params = dataclasses.field(repr=False)
    losses: list[float | None] = dataclasses.field(repr=False)
    provenance: Json = dataclasses.field(repr=False)
    low_rank: Params | None = dataclasses.field(default=None, repr=False)


@dataclasses.dataclass(frozen=True, eq=False)
class Run:
    """One training run on texts, checked but not yet started. `train` describes the fields."""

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
            raise BiasVecError(f"The optimizer must be one of optax's, as `optax.sgd(0.1)`, not {self.optimizer!r}.")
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
        """A hash of all that decides the weights, but for an optimiser of the user's, which is costly to hash."""
        inputs = [self.model.identity, self.corpus.digest, self.paired_with]
        parts = [PROTOCOL_VERSION, inputs, self.recipe.decisive(), self.seed, self.dropout]
        return files.digest([*parts, self._own_objective] if self._own_objective else parts)

    @property
    def steps(self) -> int:
        return self.recipe.steps(len(self.corpus))

    @property
    def size(self) -> int:
        """The bytes of what it trains."""
        weights, rank = self.model.params, self.recipe.lora_rank
        return low_rank.vector_size(weights, rank) if rank else tensors.float32_size_of(weights)

    def problem(self) -> Problem:
        """Tokenizes the corpus."""
        model, recipe = self.model, self.recipe
        config = model.config.with_dropout(*self.dropout) if self.dropout else model.config
        encode = functools.partial(model.tokenizer.encode, truncate=recipe.max_length)
        twins = None if self.paired_with is None else encode(self.paired_with, what=None)
        sentences = token_keys.identify(encode(self.corpus.texts, what=self.corpus.name), twins)
        forward = Forward(config, recipe.precision)
        return Problem(model, forward, self.objective, sentences, recipe, self.seed, self.optimizer)

    def train(self, resume: Resume | None = None, on_step: OnStep | None = None) -> Trained:
        """`resume` must be this run's own folder: one named by all that decides it.

        Under `lora_rank` the result's `params` are still the base's, as a sum that nobody needs would fill the device.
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
            "trained_on": sorted({*overlap.traces(corpus.texts), *model.provenance.get("trained_on", ())}),
        }
        if not language.is_english(corpus.texts):
            provenance["is_english"] = False  # The bundled English text cannot show that its edits are healthy.
        if history := edits_of(model):
            provenance["history"] = history
        if not self.recipe.lora_rank:
            return Trained(params, losses, provenance)
        return Trained(model.params, losses, provenance, devices.hold(low_rank.as_vector(model.params, factors=params)))

    @property
    def _own_objective(self) -> Json:
        """The objective's name and settings, unless it is the usual one."""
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
    """Trains a model further on some texts, on every device of the job.

    Args:
        model: the weights to start from. They are left as they were.
        corpus: a `Corpus`, or a list of texts.
        recipe: the number of steps, the batch size and AdamW's settings. By default, the paper's.
        seed: decides the order of the texts, the masks and the dropout.
        resume: where to keep checkpoints. The same call then carries on after a kill, to the same weights.
        dropout: hidden and attention rates, in place of the config's.
        paired_with: each text's twin in another run with this seed, whose masks and dropout this run shares.
        objective: what is minimised. By default `LanguageModelling`.
        optimizer: any optax transformation. It replaces the recipe's clipping, AdamW, rate, warm-up and decay.
        on_step: is called with a `Step` for each update, in order. The calls come a few dispatches late, so that they
            never hold up the device.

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
