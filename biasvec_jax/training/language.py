"""Training a language model further on a corpus."""

import dataclasses
import functools
import logging
from collections.abc import Sequence

from biasvec_jax import files, tuning
from biasvec_jax.data import corpora
from biasvec_jax.data.corpora import Corpus
from biasvec_jax.errors import BiasVecError
from biasvec_jax.files import Json
from biasvec_jax.models import Model
from biasvec_jax.models.networks import LanguageModel
from biasvec_jax.settings import Recipe, require_seeds
from biasvec_jax.tensors import Params
from biasvec_jax.training import loop, objectives
from biasvec_jax.training.checkpoints import Resume

log = logging.getLogger(__name__)

PROTOCOL_VERSION = 1  # Raise it when a change alters trained weights, so that stored runs are not reused.


@dataclasses.dataclass(frozen=True, eq=False)
class Trained:
    params: Params = dataclasses.field(repr=False)
    losses: list[float | None] = dataclasses.field(repr=False)  # None for a batch with no masked token.
    provenance: Json = dataclasses.field(repr=False)  # For `models.save` and `vectors.Vector`.


@dataclasses.dataclass(frozen=True, eq=False)
class Run:
    """All that decides a run's weights."""

    model: Model
    corpus: Corpus
    recipe: Recipe
    seed: int
    dropout: tuple[float, float] | None = None
    paired_with: Sequence[str] | None = None

    def __post_init__(self) -> None:
        self.model.require_lm_head("training")
        if not self.corpus.texts:
            raise BiasVecError(f"{self.corpus.name} has no text to train on.")
        if self.steps == 1 and self.recipe.warmup_steps:
            raise BiasVecError(
                f"Training on {self.corpus.name} would be one step, and a warm-up starts at a learning rate of 0, "
                "so no weight would change. Train for more steps, or with no warm-up."
            )
        require_seeds(self.seed)

    @functools.cached_property
    def key(self) -> str:
        inputs = [self.model.identity, self.corpus.digest, self.paired_with]
        return files.digest([PROTOCOL_VERSION, inputs, self.recipe.decisive(), self.seed, self.dropout])

    @property
    def steps(self) -> int:
        return self.recipe.steps(len(self.corpus))

    def train(self, resume: Resume | None = None) -> Trained:
        """`resume` must be this run's own folder: one named by its `key`."""
        model, recipe, peak = self.model, self.recipe, self.recipe.peak_rate(self.steps)
        log.info(
            "Training %s on %d texts of %s with seed %d: %d steps, peak learning rate %.2g.",
            *(model.name, len(self.corpus), self.corpus.name, self.seed, self.steps, peak),
        )
        params, losses = loop.fit(self.objective(), model.params, recipe, self.seed, resume=resume)
        provenance = {
            "base": model.name,
            "base_fingerprint": model.fingerprint,
            "corpus": self.corpus.name,
            "corpus_digest": self.corpus.digest,
            "texts": len(self.corpus),
            "seed": self.seed,
            "recipe": dataclasses.asdict(recipe),
            "execution": tuning.record(),
            "steps": self.steps,
            "peak_learning_rate": peak,
            "trained_on": sorted({*corpora.sentence_ids(self.corpus.texts), *model.provenance.get("trained_on", ())}),
        }
        return Trained(params, losses, provenance)

    def objective(self) -> objectives.Objective:
        config, tokenizer = self.model.config, self.model.tokenizer
        network = LanguageModel(config.with_dropout(*self.dropout) if self.dropout else config, self.recipe.precision)
        encode = functools.partial(tokenizer.encode, truncate=self.recipe.max_length)
        twins = None if self.paired_with is None else encode(self.paired_with)
        sequences = objectives.identify(encode(self.corpus.texts), twins)
        if config.causal:
            return objectives.NextTokens(network, sequences)
        return objectives.MaskedTokens(network, sequences, tokenizer)


def train(
    model: Model,
    corpus: Corpus | Sequence[str],
    recipe: Recipe | None = None,
    *,
    seed: int = 0,
    resume: Resume | None = None,
    dropout: tuple[float, float] | None = None,
    paired_with: Sequence[str] | None = None,
) -> Trained:
    """Trains on masked tokens, or on next tokens if the model is causal. `model` is left as it was.

    Args:
        recipe: the paper's, by default.
        resume: where to keep checkpoints. The same call then carries on after a kill, to the same weights.
        dropout: hidden and attention rates, in place of the config's.
        paired_with: each text's twin in another run with this seed, whose masks and dropout this run shares.
    """
    if isinstance(corpus, str):  # It would pass for a sequence of one-letter texts.
        raise BiasVecError(f"The corpus must be a list of texts, or `data.load_corpus({corpus[:60]!r})`.")
    corpus = corpus if isinstance(corpus, Corpus) else Corpus("a list", tuple(corpus))
    run = Run(model, corpus, recipe or Recipe(), seed, dropout, paired_with)
    resume = resume and resume.within(run.key)
    trained = run.train(resume)
    if resume:
        resume.clear()
    return trained
