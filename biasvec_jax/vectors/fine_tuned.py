"""Transfers a vector from its base model to a model that was fine-tuned from that base."""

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

# After fine-tuning, a kernel's cosine similarity with the base model's kernel is still near 1. Between models that were
# pretrained separately, it is near 0.
_MIN_COSINE = 0.5


def fitted_onto(tree: Tree, model: Model) -> Params:
    """Adapts a tree to the structure of `model`.

    Leaves and vocabulary rows that the model lacks are dropped. Leaves and rows that only the model has are zero. If
    the model's output embeddings are an untied copy of its word embeddings, the change to the word embeddings is
    applied to both.
    """
    leaves_of_tree, leaves_of_model = tensors.flatten(tree), tensors.flatten(model.params)
    if conversion.DECODER in leaves_of_model.keys() - leaves_of_tree.keys() and _have_similar_rows(
        leaves_of_model[conversion.DECODER], leaves_of_model[conversion.WORD_EMBEDDINGS]
    ):
        leaves_of_tree[conversion.DECODER] = leaves_of_tree[conversion.WORD_EMBEDDINGS]

    def fitted(path: str, target: Any) -> Any:
        if path in leaves_of_tree and leaves_of_tree[path].shape == target.shape:
            return leaves_of_tree[path]
        lazy = Unread.zeros(target.shape)
        if path in leaves_of_tree:
            lazy = dataclasses.replace(
                lazy, read=functools.partial(_resize_rows, leaves_of_tree[path], target.shape[0])
            )
        return lazy if isinstance(target, Unread) else jnp.asarray(lazy.array())

    leaves = {path: fitted(path, target) for path, target in leaves_of_model.items()}
    return tensors.unflatten(leaves)


def differing_paths(base: Tree, tuned: Tree) -> list[str]:
    """The paths that only one tree has, or whose shapes differ. A difference in vocabulary size alone is ignored."""
    ours, theirs = tensors.shapes(base), tensors.shapes(tuned)

    def is_resized(path: str) -> bool:
        is_shared = path in conversion.BY_TOKEN and path in ours and path in theirs
        return is_shared and ours[path][1:] == theirs[path][1:]

    return sorted({path for path, _ in ours.items() ^ theirs.items() if not is_resized(path)})


def added_tokens(base: Tree, tuned: Tree) -> int:
    """How many more word embedding rows the fine-tuned model has than the base. Negative if spare rows were removed."""
    ours, theirs = (tensors.shapes(tree)[conversion.WORD_EMBEDDINGS][0] for tree in (base, tuned))
    return theirs - ours


def require_same_encoder(tree: Tree, base: str, tuned: Model) -> None:
    """Raises if the fine-tuned model's encoder has other leaves or shapes than `tree`, from the model named `base`."""
    shared = tensors.flatten(tree).keys() & tensors.flatten(tuned.params).keys()
    clashes = [path for path in differing_paths(tree, tuned.params) if path.startswith("encoder/") or path in shared]
    if clashes:
        raise BiasVecError(f"{tuned.name} does not have the encoder of {base}: see {some(clashes)}.")


def require_same_tokens(base: Model, tuned: Model) -> None:
    """Raises if two models give their tokens different ids, and warns if only their vocabulary sizes differ."""
    if moved := _vocabulary_mismatch(base, tuned):
        raise BiasVecError(
            f"{tuned.name} has another vocabulary than {base.name}, and not just added tokens: {moved}. A vector "
            "would edit the wrong words. Make the vector from a base model that has the same tokens with the same ids."
        )
    if added := added_tokens(base.params, tuned.params):
        log.warning(
            "%s has %d %s tokens than %s. Only the embedding rows that both models have are used or changed.",
            *(tuned.name, abs(added), "more" if added > 0 else "fewer", base.name),
        )


def _vocabulary_mismatch(base: Model, tuned: Model) -> str | None:
    """Describes the evidence that two models give their tokens different ids, or returns None if there is none."""
    both = (base, tuned)
    if all(model.has_tokenizer for model in both) and tokenizer_hashes(base) != tokenizer_hashes(tuned):
        ours, theirs = (model.tokenizer.vocabulary for model in both)
        if moved := sorted(token for token in ours.keys() & theirs.keys() if ours[token] != theirs[token]):
            return f"{len(moved):,} tokens have another id, such as {some(map(repr, moved), 3)}"
        if 2 * len(ours.keys() & theirs.keys()) < min(len(ours), len(theirs)):
            return "they have few tokens in common"
    if all(model.has_tokenizer for model in both) and not added_tokens(base.params, tuned.params):
        return None
    tables = [tensors.flatten(model.params)[conversion.WORD_EMBEDDINGS] for model in both]
    return None if _have_similar_rows(*tables) else "the rows of their word embeddings do not match"


def _have_similar_rows(first: Any, second: Any) -> bool:
    """Whether two embedding tables have a common origin, judging by the cosine of the rows that both have."""
    shared = [widened(np.asarray(table))[: min(first.shape[0], second.shape[0])] for table in (first, second)]
    return _cosine(*(rows - rows.mean(axis=0) for rows in shared)) >= _MIN_COSINE


def check(base: Model, tuned: Model) -> None:
    """Raises if the architecture or vocabulary differs, and warns if the weights do not seem to come from the base."""
    require_same_encoder(base.params, base.name, tuned)
    require_same_tokens(base, tuned)
    ours, theirs = tensors.flatten(base.params["encoder"]), tensors.flatten(tuned.params["encoder"])
    cosine = statistics.median(_cosine(ours[path], theirs[path]) for path in ours if path.endswith("/kernel"))
    if not cosine >= _MIN_COSINE:
        log.warning(
            "%s does not look like a descendant of %s: the median cosine of their kernels is %.2f, but would be "
            "near 1 after fine-tuning. For this model, the vector is probably noise. Make the vector from the "
            "model that it was fine-tuned from.",
            *(tuned.name, base.name, cosine),
        )


def _resize_rows(leaf: Any, count: int) -> np.ndarray:
    """Truncates a leaf to `count` rows, or pads it with rows of zeros."""
    kept = widened(np.asarray(leaf)[:count])
    return np.pad(kept, [(0, count - len(kept)), *[(0, 0)] * (kept.ndim - 1)])


def _cosine(first: Any, second: Any) -> float:
    first, second = widened(np.asarray(first)), widened(np.asarray(second))
    return float(np.vdot(first, second) / (np.linalg.norm(first) * np.linalg.norm(second)))
