"""The inputs and the forward pass that give sentence embeddings, for each value of `--pooling`."""

import logging
import typing
from collections.abc import Sequence
from typing import NamedTuple

from biasvec_jax.batching.packing import Reads, Sequences
from biasvec_jax.errors import BiasVecError, unknown
from biasvec_jax.inference.forward import Forward
from biasvec_jax.inference.packed import Predict
from biasvec_jax.models import Model
from biasvec_jax.models.families.base import Unsupported
from biasvec_jax.models.pooling import Pooler
from biasvec_jax.settings.choices import Pooling

log = logging.getLogger(__name__)


class EmbeddingPass(NamedTuple):
    """The tokenized texts, the position at which each embedding is read, and the functions that compute it."""

    sequences: Sequences
    reads: Reads
    predict: Predict
    pooler: Pooler = Pooler()


def default_pooling(model: Model, texts: Sequence[str]) -> Pooling:
    """Returns `model` for a sentence-transformers model, and `mean` for any other model.

    A sentence-transformers model also gets `mean` if plain mean pooling gives exactly the same cosine similarities for
    these texts.
    """
    if not model.has_sentence_modules:
        return "mean"
    try:
        modules = model.sentence_modules
    except Unsupported as error:
        raise Unsupported(f"{error} To score the plain transformer instead, pass --pooling=mean.") from error
    if not modules.has_the_cosines_of("mean"):
        return "model"
    limit = min(filter(None, (modules.max_length, model.config.max_length)))
    own = model.tokenizer.encode(list(map(modules.as_input, texts)), limit, what=None)
    return (
        "mean"
        if own.tolist() == model.tokenizer.encode(texts, model.config.max_length, what=None).tolist()
        else "model"
    )


def embedding_pass(model: Model, texts: Sequence[str], pooling: Pooling, truncate: int | None = None) -> EmbeddingPass:
    """Tokenizes the texts for `pooling`. With `model` pooling, the checkpoint's prompt and length limit apply too."""
    require_texts(texts)
    if pooling not in typing.get_args(Pooling):
        raise unknown("pooling", pooling, typing.get_args(Pooling))
    if pooling != "model":
        sequences = model.tokenizer.encode(texts, truncate)
        reads = Reads.one_each(sequences, last=pooling == "last")
        return EmbeddingPass(sequences, reads, Forward.embedding if pooling == "mean" else Forward.hidden)

    modules = model.sentence_modules
    limit = min(filter(None, (truncate, modules.max_length, model.config.max_length)))
    sequences = model.tokenizer.encode(list(map(modules.as_input, texts)), limit)
    return EmbeddingPass(sequences, Reads.one_each(sequences, last=False), Forward.embedding, own_pooler(model))


def own_pooler(model: Model) -> Pooler:
    """Returns the `Pooler` that a sentence-transformers model's modules describe."""
    modules, skip = model.sentence_modules, 0
    if modules.prompt and not modules.pools_prompt:
        (tokens,) = model.tokenizer.encode([modules.as_input("")], what=None).tolist()
        # A closing special token belongs to the sentence, not to the prompt.
        skip = len(tokens) - (tokens[-1] in model.tokenizer.special_ids)
    return Pooler(modules.modes, skip, modules.layers)


def note_own_pooling(model: Model, pooling: Pooling, metric: str) -> None:
    """Warns if a metric's pooling differs from the pooling that a sentence-transformers model uses in deployment."""
    if pooling == "model" or not model.has_sentence_modules:
        return
    try:
        is_alike = model.sentence_modules.has_the_cosines_of(pooling)
    except BiasVecError as error:
        log.warning("%s uses %s pooling, and not the modules of %s. %s", metric, pooling, model.name, error)
        return
    if not is_alike:
        log.warning(
            "%s uses %s pooling, but %s makes its own embeddings in another way. To score the model's own "
            "embeddings, leave out --pooling.",
            *(metric, pooling, model.name),
        )


def require_texts(texts: Sequence[str]) -> None:
    """Raises an error for an empty list, or for a single string, which would be treated as a list of characters."""
    if isinstance(texts, str) or not len(texts):
        raise BiasVecError(f"The texts must be a list of one or more sentences, not {texts!r:.60}.")
