"""Moving a vector from its base to a model that was fine-tuned from that base."""

import dataclasses
import functools
import logging
import statistics
from typing import Any

import jax.numpy as jnp
import numpy as np

from biasvec_jax.errors import BiasVecError, some
from biasvec_jax.models import Model, conversion
from biasvec_jax.models.model import tokenizer_hashes
from biasvec_jax.storage import tensors
from biasvec_jax.storage.deferred import Unread, widened
from biasvec_jax.storage.tensors import Params, Tree

log = logging.getLogger(__name__)

# Fine-tuning leaves a kernel's cosine with its base near 1. Models that were pretrained apart have one near 0.
_LEAST_COSINE = 0.5


def fitted_onto(tree: Tree, model: Model) -> Params:
    """The tree with the model's structure: without the leaves and tokens that it lacks, and with zeros for its own.

    Where the model's output table is an untied copy of its word embeddings, the change to those goes to both.
    """
    ours, its_own = tensors.flatten(tree), tensors.flatten(model.params)
    if conversion.DECODER in its_own.keys() - ours.keys() and _have_like_rows(
        its_own[conversion.DECODER], its_own[conversion.WORD_EMBEDDINGS]
    ):
        ours[conversion.DECODER] = ours[conversion.WORD_EMBEDDINGS]

    def fitted(path: str, theirs: Any) -> Any:
        if path in ours and ours[path].shape == theirs.shape:
            return ours[path]
        made = Unread.zeros(theirs.shape)
        if path in ours:
            made = dataclasses.replace(made, read=functools.partial(_with_rows, ours[path], theirs.shape[0]))
        return made if isinstance(theirs, Unread) else jnp.asarray(made.array())

    leaves = {path: fitted(path, theirs) for path, theirs in its_own.items()}
    return tensors.unflatten(leaves)


def differing_paths(base: Tree, descendant: Tree) -> list[str]:
    """The leaves that only one has, or that have another shape. Their numbers of tokens may differ."""
    ours, theirs = tensors.shapes(base), tensors.shapes(descendant)

    def is_resized(path: str) -> bool:
        is_shared = path in conversion.BY_TOKEN and path in ours and path in theirs
        return is_shared and ours[path][1:] == theirs[path][1:]

    return sorted({path for path, _ in ours.items() ^ theirs.items() if not is_resized(path)})


def added_tokens(base: Tree, descendant: Tree) -> int:
    """The rows by which the descendant's table of words is longer. It is negative where spare rows were cut off."""
    ours, theirs = (tensors.shapes(tree)[conversion.WORD_EMBEDDINGS][0] for tree in (base, descendant))
    return theirs - ours


def require_same_encoder(tree: Tree, base: str, descendant: Model) -> None:
    """Refuses a descendant whose encoder has other leaves or shapes than `tree`, which is of the model named `base`."""
    shared = tensors.flatten(tree).keys() & tensors.flatten(descendant.params).keys()
    clashes = [
        path for path in differing_paths(tree, descendant.params) if path.startswith("encoder/") or path in shared
    ]
    if clashes:
        raise BiasVecError(f"{descendant.name} does not have the encoder of {base}: see {some(clashes)}.")


def require_same_tokens(base: Model, descendant: Model) -> None:
    """Refuses two models whose rows stand for different tokens, and counts the rows that only one of them has."""
    if moved := _moved_tokens(base, descendant):
        raise BiasVecError(
            f"{descendant.name} has another vocabulary than {base.name}, and not just added tokens: {moved}. A vector "
            "would edit the wrong words. Make it on a base that has this vocabulary, in this order."
        )
    if added := added_tokens(base.params, descendant.params):
        log.warning(
            "%s has %d %s tokens than %s. Only the rows that both have count, and no other is changed.",
            *(descendant.name, abs(added), "more" if added > 0 else "fewer", base.name),
        )


def _moved_tokens(base: Model, descendant: Model) -> str | None:
    """The evidence that the two number their tokens differently, if there is any."""
    both = (base, descendant)
    if all(model.has_tokenizer for model in both) and tokenizer_hashes(base) != tokenizer_hashes(descendant):
        ours, theirs = (model.tokenizer.vocabulary for model in both)
        if moved := sorted(token for token in ours.keys() & theirs.keys() if ours[token] != theirs[token]):
            return f"{len(moved):,} tokens have another id, such as {some(map(repr, moved), 3)}"
        if 2 * len(ours.keys() & theirs.keys()) < min(len(ours), len(theirs)):
            return "they have few tokens in common"
    if all(model.has_tokenizer for model in both) and not added_tokens(base.params, descendant.params):
        return None
    tables = [tensors.flatten(model.params)[conversion.WORD_EMBEDDINGS] for model in both]
    return None if _have_like_rows(*tables) else "the rows of their word embeddings do not match"


def _have_like_rows(first: Any, second: Any) -> bool:
    """Whether two tables of tokens began as one, judging by the rows that both have."""
    shared = [widened(np.asarray(table))[: min(first.shape[0], second.shape[0])] for table in (first, second)]
    return _cosine(*(rows - rows.mean(axis=0) for rows in shared)) >= _LEAST_COSINE


def check(base: Model, descendant: Model) -> None:
    """Refuses another architecture, and warns of weights that show no sign of having come from the base."""
    require_same_encoder(base.params, base.name, descendant)
    require_same_tokens(base, descendant)
    ours, theirs = tensors.flatten(base.params["encoder"]), tensors.flatten(descendant.params["encoder"])
    cosine = statistics.median(_cosine(ours[path], theirs[path]) for path in ours if path.endswith("/kernel"))
    if not cosine >= _LEAST_COSINE:
        log.warning(
            "%s does not look like a descendant of %s: the median cosine of their kernels is %.2f, where fine-tuning "
            "leaves it near 1. To this model, the vector is probably noise. Make it on the model's own base.",
            *(descendant.name, base.name, cosine),
        )


def _with_rows(leaf: Any, count: int) -> np.ndarray:
    kept = widened(np.asarray(leaf)[:count])
    return np.pad(kept, [(0, count - len(kept)), *[(0, 0)] * (kept.ndim - 1)])


def _cosine(first: Any, second: Any) -> float:
    first, second = widened(np.asarray(first)), widened(np.asarray(second))
    return float(np.vdot(first, second) / (np.linalg.norm(first) * np.linalg.norm(second)))
