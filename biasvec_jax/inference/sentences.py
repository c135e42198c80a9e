"""How texts are run to get their sentence embeddings, under each value of `--pooling`."""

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
    """The inputs, where each one's embedding is read, and what computes it there."""

    sequences: Sequences
    reads: Reads
    predict: Predict
    pooler: Pooler = Pooler()


def default_pooling(model: Model, texts: Sequence[str]) -> Pooling:
    """`model` for a sentence-transformers model, unless the plain mean gives these texts the very same cosines."""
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
    """Tokenizes the texts. The model's own pooling also brings its prompt and its length limit."""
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
    """That of a sentence-transformers model."""
    modules, skip = model.sentence_modules, 0
    if modules.prompt and not modules.pools_prompt:
        (tokens,) = model.tokenizer.encode([modules.as_input("")], what=None).tolist()
        skip = len(tokens) - (tokens[-1] in model.tokenizer.special_ids)  # The closing token is the sentence's.
    return Pooler(modules.modes, skip, modules.layers)


def note_own_pooling(model: Model, pooling: Pooling, metric: str) -> None:
    """Warns if a metric does not see the embeddings that the model's users get."""
    if pooling == "model" or not model.has_sentence_modules:
        return
    try:
        is_alike = model.sentence_modules.has_the_cosines_of(pooling)
    except BiasVecError as error:
        log.warning("%s uses %s pooling, and not the modules of %s. %s", metric, pooling, model.name, error)
        return
    if not is_alike:
        log.warning(
            "%s uses %s pooling, and %s makes its own embeddings in another way. To score those, leave out --pooling.",
            *(metric, pooling, model.name),
        )


def require_texts(texts: Sequence[str]) -> None:
    """One string would otherwise pass for a list of letters."""
    if isinstance(texts, str) or not len(texts):
        raise BiasVecError(f"The texts must be a list of one or more sentences, not {texts!r:.60}.")
