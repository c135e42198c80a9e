"""A vector that knows which weights it belongs to, and its file."""

import dataclasses
import functools
import logging
import operator
from collections.abc import Sequence
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np

from biasvec_jax import files, tensors, versions
from biasvec_jax.data.corpora import UNKNOWN_TEXT
from biasvec_jax.errors import BiasVecError, Damaged, some
from biasvec_jax.files import Json
from biasvec_jax.models import Model
from biasvec_jax.tensors import Params
from biasvec_jax.vectors import algebra, descent
from biasvec_jax.vectors.filters import NOT_NORM, Filter

log = logging.getLogger(__name__)

_METADATA = "biasvec"


@dataclasses.dataclass(frozen=True)
class _Base:
    """The static part of a `Stored`. Two of one base have the same structure, and share compiled programs."""

    fingerprint: str
    name: str = dataclasses.field(compare=False)


@dataclasses.dataclass(frozen=True, eq=False)
class Stored:
    """Arrays that belong to one base model.

    It is a pytree whose leaves are those of `tree`. What `jax.tree.map` or `jit` makes of it has the same base, but no
    provenance, as that would describe other numbers.

    Attributes:
        tree: the arrays, as nested dicts.
        base: the name of the base model.
        base_fingerprint: its `Model.fingerprint`.
        provenance: how the arrays were made.
    """

    KIND: ClassVar[str]

    tree: Params = dataclasses.field(repr=False)
    base: str
    base_fingerprint: str
    provenance: Json = dataclasses.field(default_factory=dict, repr=False)

    def __init_subclass__(cls) -> None:
        jax.tree_util.register_pytree_with_keys(
            cls,
            lambda self: ([(jax.tree_util.GetAttrKey("tree"), self.tree)], _Base(self.base_fingerprint, self.base)),
            lambda base, children: cls(next(iter(children)), base.name, base.fingerprint),
        )

    def __getitem__(self, name: str) -> Any:
        return self.tree[name]

    @functools.cached_property
    def fingerprint(self) -> str:
        """A hash of the arrays, in float32."""
        return tensors.fingerprint(jax.tree.map(lambda leaf: np.asarray(leaf, np.float32), self.tree))

    def for_model(self, model: Model) -> Params:
        """Returns the tree, after checking that `model` is the one that it was made from."""
        if model.fingerprint != self.base_fingerprint:
            raise BiasVecError(
                f"The {self.KIND} was made from {self.base} (fingerprint {self.base_fingerprint}), and {model.name} "
                f"has other weights ({model.fingerprint}). To edit a fine-tuned descendant on purpose, pass "
                "--model=BASE --onto=DESCENDANT."
            )
        return self.tree

    @classmethod
    def check_destination(cls, path: files.StrPath, overwrite: bool) -> None:
        """Refuses a path that `save` would refuse. Even on request, it does not replace a model's weights."""
        files.check_output(path, overwrite)
        metadata = tensors.peek(path)
        if metadata is not None and _METADATA not in metadata:
            raise BiasVecError(f"{path} holds weights, not a {cls.KIND}, so it is not replaced. Choose another path.")

    def save(self, path: files.StrPath, overwrite: bool = False) -> None:
        """Writes a safetensors file. Leaves that are all zero, as those left out are, take no room.

        Args:
            path: the file. It appears whole or not at all.
            overwrite: whether to replace an earlier file of this kind.
        """
        self.check_destination(path, overwrite)
        leaves = {name: np.asarray(leaf, np.float32) for name, leaf in tensors.flatten(self.tree).items()}
        # The hash tells −0 from 0, so a leaf of those has to be stored.
        zeros = {name: leaf.shape for name, leaf in leaves.items() if not leaf.view(np.uint32).any()}
        record = {
            "base": self.base,
            "base_fingerprint": self.base_fingerprint,
            "fingerprint": self.fingerprint,
            "zeros": zeros,
            "provenance": self.provenance,
        }
        stored = {name: leaf for name, leaf in leaves.items() if name not in zeros}
        tensors.write(path, stored, {_METADATA: versions.stamp(self.KIND, record)})

    @classmethod
    def load(cls, path: files.StrPath) -> Self:
        """Reads the file at `path`, which `save` wrote, and checks its arrays against their hash."""
        return cls._load_whole(path)

    @classmethod
    def _load_whole(cls, path: files.StrPath) -> Self:
        stored, metadata = tensors.read(path)
        record = versions.unstamp(cls.KIND, metadata.get(_METADATA, "{}"), path)
        stored |= {name: np.zeros(shape, np.float32) for name, shape in record["zeros"].items()}
        tree = tensors.unflatten({name: jnp.asarray(leaf) for name, leaf in stored.items()})
        loaded = cls(tree, record["base"], record["base_fingerprint"], record["provenance"])
        if loaded.fingerprint != record["fingerprint"]:
            raise Damaged(
                f"{path} is damaged: its tensors do not match their hash. Delete it, and make or copy it again."
            )
        return loaded


class Vector(Stored):
    """A change to every weight of the base model."""

    KIND = "vector"

    @property
    def trained_on(self) -> Sequence[str]:
        """The `overlap.traces` of its training text."""
        return self.provenance.get("trained_on", [UNKNOWN_TEXT])

    @classmethod
    def load(cls, path: files.StrPath) -> Self:
        """Reads a vector file. One from a grid, which holds every leaf, comes without LayerNorm as usual."""
        vector = cls._load_whole(path)
        if vector.provenance.pop("unfiltered", False):
            return dataclasses.replace(vector, tree=algebra.select(vector.tree, NOT_NORM))
        return vector

    @classmethod
    def between(cls, base: Model, tuned: Model, where: Filter = NOT_NORM) -> Self:
        """Takes the difference of two checkpoints, which may have been trained by anything.

        Args:
            base: the model before training.
            tuned: the same model after it.
            where: the leaves to keep. By default, all but LayerNorm's.

        Returns:
            θ_tuned − θ, with the provenance of `tuned`.
        """
        if base.provenance.get("base_fingerprint") == tuned.fingerprint:
            raise BiasVecError(f"{base.name} was made from {tuned.name}, not the other way round. Swap the two.")
        if tuned.provenance.get("base_fingerprint", base.fingerprint) != base.fingerprint:
            raise BiasVecError(f"{tuned.name} was made from {tuned.provenance['base']}, not from {base.name}.")
        ours, theirs = tensors.shapes(base.params), tensors.shapes(tuned.params)
        differing = sorted({path for path, _ in ours.items() ^ theirs.items()})
        if differing:
            raise BiasVecError(f"{base.name} and {tuned.name} differ in the shape or presence of {some(differing)}.")
        tree = algebra.diff(tuned.params, base.params, where)
        size = algebra.norm(tree)
        if not 0 < size < np.inf:
            raise BiasVecError(f"The difference of {tuned.name} and {base.name} has norm {size}. Was it trained?")
        _check_rounding(base, tuned, where, float(size))
        return cls(tree, base.name, base.fingerprint, tuned.provenance | {"tuned_fingerprint": tuned.fingerprint})

    @classmethod
    def of_parts(cls, tree: Params, parts: Sequence["Vector"], recipe: Json) -> Self:
        """Makes a `Vector` of a combination, which counts as trained on all that its parts were.

        Args:
            tree: the combined arrays.
            parts: the vectors that went into them.
            recipe: how they were combined, for the provenance.

        Returns:
            A vector with the base of the parts.
        """
        made = [part.provenance for part in parts]
        categories, seeds = (list(dict.fromkeys(m.get(name) for m in made)) for name in ("category", "seed"))
        provenance = {
            "method": "combined",
            "category": "+".join(filter(None, categories)) or None,
            "seed": seeds[0] if len(seeds) == 1 else None,
            "recipe": recipe,
            "trained_on": sorted({text for part in parts for text in part.trained_on}),
        }
        return cls(tree, parts[0].base, parts[0].base_fingerprint, provenance)

    def onto(self, descendant: Model) -> tuple[Params, list[str]]:
        """Fits the vector to a model that was fine-tuned from its base.

        Args:
            descendant: a model with the base's encoder, and any head.

        Returns:
            A tree with the descendant's structure, and the paths of the vector's leaves that it has no use for.
        """
        descent.require_same_encoder(self, self.base, descendant)
        ours, theirs = tensors.flatten(self), tensors.flatten(descendant.params)
        unused = sorted(path for path in ours.keys() - theirs.keys() if np.any(ours[path]))
        return descent.fitted_onto(self, descendant), unused


def _check_rounding(base: Model, tuned: Model, where: Filter, size: float) -> None:
    """Half precision can move weights further than a short run does, and λ multiplies both."""
    for dtype in map(np.dtype, (jnp.bfloat16, jnp.float16)):
        if not all(np.array_equal(leaf, leaf.astype(dtype)) for leaf in jax.tree.leaves(tuned.params)):
            continue
        rounded = jax.tree.map(operator.methodcaller("astype", dtype), base.params)
        if not algebra.norm(algebra.diff(tuned.params, rounded, where)):
            raise BiasVecError(f"{tuned.name} is {base.name} rounded to {dtype}, and no more. Was it trained?")
        noise = float(algebra.norm(algebra.diff(rounded, base.params, where)))
        if noise:
            log.warning(
                "%s has %s weights. That rounding alone has a norm of %.3g, and the whole vector %.3g. "
                "For a vector without it, train and save in float32.",
                *(tuned.name, dtype, noise, size),
            )
        return
