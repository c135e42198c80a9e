"""`Vector`: a weight tree together with the identity of its base model, and how it is saved and loaded."""

import copy
import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, ClassVar, Self

import jax
import numpy as np

from biasvec_jax.data.corpora import UNKNOWN_TEXT
from biasvec_jax.errors import BiasVecError, Damaged, some
from biasvec_jax.models import Model, adapters
from biasvec_jax.models import model as model_lib
from biasvec_jax.runtime import devices
from biasvec_jax.storage import files, tensors
from biasvec_jax.storage.deferred import Deferred, widened
from biasvec_jax.storage.files import Json
from biasvec_jax.storage.tensors import Params
from biasvec_jax.vectors import algebra, file_format, fine_tuned, rounding
from biasvec_jax.vectors.filters import NOT_NORM, Filter


@dataclasses.dataclass(frozen=True)
class _Base:
    """The static pytree data of a `Stored`. It is equal for the same base weights, so compiled programs are shared."""

    fingerprint: str
    name: str = dataclasses.field(compare=False)


@dataclasses.dataclass(frozen=True, eq=False)
class Stored:
    """Arrays that belong to one base model, and that can be saved to a file.

    A `Stored` is a pytree with the leaves of `tree`. `jax.tree.map` and `jit` see a low-rank leaf multiplied out. Their
    result keeps the base model but drops the provenance, which would no longer describe the new values.

    Attributes:
        tree: the arrays, as nested dicts.
        base: the name of the base model.
        base_fingerprint: the base model's `Model.fingerprint`.
        provenance: a record of how the arrays were made.
    """

    KIND: ClassVar[str]

    tree: Params = dataclasses.field(repr=False)
    base: str
    base_fingerprint: str
    provenance: Json = dataclasses.field(default_factory=dict, repr=False)

    def __init_subclass__(cls) -> None:
        jax.tree_util.register_pytree_with_keys(
            cls, Stored._flatten, lambda base, children: cls(next(iter(children)), base.name, base.fingerprint)
        )

    def _flatten(self) -> tuple[list[tuple[Any, Params]], _Base]:
        arrays = jax.tree.map(lambda leaf: widened(leaf) if isinstance(leaf, Deferred) else leaf, self.tree)
        return [(jax.tree_util.GetAttrKey("tree"), arrays)], _Base(self.base_fingerprint, self.base)

    def __getitem__(self, name: str) -> Any:
        return self.tree[name]

    @functools.cached_property
    def fingerprint(self) -> str:
        """A hash of the arrays, in float32."""
        return tensors.fingerprint(jax.tree.map(file_format.as_float32, self.tree))

    def for_model(self, model: Model) -> Params:
        """Returns the tree, after checking that `model` has the weights of the base model."""
        if model.fingerprint != self.base_fingerprint:
            raise BiasVecError(
                f"The {self.KIND} was made from {self.base} (fingerprint {self.base_fingerprint}), and {model.name} "
                f"has other weights ({model.fingerprint}). To edit a model that was fine-tuned from the base, pass "
                "--model=BASE --onto=FINE_TUNED."
            )
        return self.tree

    @classmethod
    def check_destination(cls, path: files.StrPath, overwrite: bool) -> None:
        """Raises if `save` would refuse this path. A file of model weights is never replaced, even with `overwrite`."""
        files.check_output(path, overwrite)
        metadata = tensors.peek(path)
        if metadata is not None and file_format.METADATA not in metadata:
            raise BiasVecError(f"{path} holds weights, not a {cls.KIND}, so it is not replaced. Choose another path.")

    def save(self, path: files.StrPath, overwrite: bool = False) -> None:
        """Writes a safetensors file. Leaves that are all zero, such as those that a filter left out, take no space.

        Args:
            path: the file to write. The write is atomic, so a failure leaves no partial file.
            overwrite: whether to replace a file that `save` wrote earlier.
        """
        self.check_destination(path, overwrite)
        record = {
            "base": self.base,
            "base_fingerprint": self.base_fingerprint,
            "fingerprint": self.fingerprint,
            "provenance": self.provenance,
        }
        file_format.write(path, self.KIND, self.tree, record, overwrite)

    @classmethod
    def load(cls, path: files.StrPath) -> Self:
        """Reads a file that `save` wrote, and checks its arrays against the stored hash."""
        return cls._open(path)._held()

    def _held(self) -> Self:
        """Returns a copy whose arrays are loaded onto the devices."""
        held = copy.copy(self)  # A shallow copy keeps the cached fingerprint, if there is one.
        object.__setattr__(held, "tree", devices.hold(self.tree))
        return held

    @classmethod
    def _open(cls, path: files.StrPath) -> Self:
        """Opens a file with all its leaves and verifies their hash, but keeps the leaves lazy."""
        tree, record = file_format.read(path, cls.KIND)
        loaded = cls(tree, record["base"], record["base_fingerprint"], record["provenance"])
        if loaded.fingerprint != record["fingerprint"]:
            raise Damaged(
                f"{path} is damaged: its tensors do not match their hash. Delete it, and make or copy it again."
            )
        return loaded


class Vector(Stored):
    """A change to the weights of a base model, such as a bias vector. It has a leaf for every leaf of the model."""

    KIND = "vector"

    @property
    def trained_on(self) -> Sequence[str]:
        """Hashes of the sentences that the vector was trained on, for detecting overlap with evaluation data."""
        return self.provenance.get("trained_on", [UNKNOWN_TEXT])

    @classmethod
    def load(cls, path: files.StrPath) -> "Vector":
        """Reads a vector file, or the folder of a PEFT LoRA adapter. An adapter's base model must be available.

        A file that a grid saved holds every leaf. Its LayerNorm leaves are set to zero on loading, as `diff` does by
        default, unless the vector is the change made by a baseline method.
        """
        return open_vector(path)._held()

    @classmethod
    def between(cls, base: Model, tuned: Model, where: Filter = NOT_NORM) -> Self:
        """Makes a vector from the difference of two checkpoints, which may have been trained with any framework.

        V = θ_tuned − θ

        Args:
            base: the model before fine-tuning.
            tuned: the same model after fine-tuning.
            where: a filter for the leaves to keep. By default, all except the LayerNorm parameters.

        Returns:
            The vector, with the provenance of `tuned`.
        """
        if base.provenance.get("base_fingerprint") == tuned.fingerprint:
            raise BiasVecError(f"{base.name} was made from {tuned.name}, not the other way round. Swap the two.")
        if tuned.provenance.get("base_fingerprint", base.fingerprint) != base.fingerprint:
            raise BiasVecError(f"{tuned.name} was made from {tuned.provenance['base']}, not from {base.name}.")
        differing = fine_tuned.differing_paths(base.params, tuned.params)
        if differing:
            raise BiasVecError(f"{base.name} and {tuned.name} differ in the shape or presence of {some(differing)}.")
        fine_tuned.require_same_tokens(base, tuned)
        trained = fine_tuned.fitted_onto(tuned.params, base)
        tree = algebra.diff(trained, base.params, where)
        size = _require_a_change(tree, f"The difference of {tuned.name} and {base.name}")
        rounding.check_tuned(base, trained, tuned.name, where, size)
        return cls(tree, base.name, base.fingerprint, tuned.provenance | {"tuned_fingerprint": tuned.fingerprint})

    @classmethod
    def of_parts(cls, tree: Params, parts: Sequence["Vector"], recipe: Json) -> Self:
        """Wraps the result of merging vectors in a `Vector`, which counts as trained on the text of all its parts.

        Args:
            tree: the merged arrays, such as the result of `ties`.
            parts: the vectors that were merged.
            recipe: a description of how they were merged, which is stored in the provenance.

        Returns:
            A vector with the same base model as the parts.
        """
        provenances = [part.provenance for part in parts]
        categories, seeds = (list(dict.fromkeys(m.get(name) for m in provenances)) for name in ("category", "seed"))
        provenance = {
            "method": "combined",
            # If any part's category is unknown, so is the result's, because that part may be about gender.
            "category": None if None in categories else "+".join(map(str, categories)),
            "seed": seeds[0] if len(seeds) == 1 else None,
            "recipe": recipe,
        } | training_text(parts)
        return cls(tree, parts[0].base, parts[0].base_fingerprint, provenance)

    def onto(self, descendant: Model) -> tuple[Params, list[str]]:
        """Adapts the vector to a model that was fine-tuned from the vector's base model.

        Args:
            descendant: the fine-tuned model. Its encoder must have the base model's architecture, and it may have any
                head.

        Returns:
            A tree with the fine-tuned model's structure, and the paths of the vector's non-zero leaves that were
            dropped because the model lacks them.
        """
        fine_tuned.require_same_encoder(self, self.base, descendant)
        ours, theirs = tensors.flatten(self), tensors.flatten(descendant.params)
        unused = sorted(path for path in ours.keys() - theirs.keys() if np.any(ours[path]))
        return fine_tuned.fitted_onto(self, descendant), unused


def training_text(vectors: Sequence[Vector]) -> Json:
    """Returns what a provenance says of the text that these vectors were trained on, taken together."""
    is_english = all(vector.provenance.get("is_english", True) for vector in vectors)
    return {"trained_on": sorted({text for vector in vectors for text in vector.trained_on}), "is_english": is_english}


def open_vector(path: files.StrPath, base: Model | None = None, keep_norms: bool = False) -> Vector:
    """Like `Vector.load`, but the leaves stay lazy. An adapter is read for `base`, or else for the model it names."""
    if adapters.is_adapter(path):
        return of_adapter(base or model_lib.read(adapters.base_name(path)), path)
    vector = Vector._open(path)
    # A baseline's vector keeps its LayerNorm leaves, because they are part of the change that was scored.
    if not keep_norms and vector.provenance.pop("unfiltered", False) and not vector.provenance.get("is_added"):
        return dataclasses.replace(vector, tree=algebra.select(vector.tree, NOT_NORM))
    return vector


def of_adapter(base: Model, folder: files.StrPath, where: Filter = NOT_NORM) -> Vector:
    """Converts a PEFT LoRA adapter to the vector that it adds to the base model's weights."""
    provenance = model_lib.provenance_in(files.real(folder))
    if provenance.get("base_fingerprint", base.fingerprint) != base.fingerprint:
        raise BiasVecError(f"{folder} was made from {provenance['base']}, not from {base.name}.")
    tree = algebra.select(adapters.read(folder, base), where)
    _require_a_change(tree, f"What {folder} adds to the chosen leaves")
    if not provenance:
        adapters.warn_of_another_base(folder, base)
    return Vector(tree, base.name, base.fingerprint, provenance)


def _require_a_change(tree: Params, what: str) -> float:
    """Returns the tree's norm, and raises if the norm is zero or not finite."""
    size = float(algebra.norm(tree))
    if not 0 < size < np.inf:
        raise BiasVecError(f"{what} has norm {size}. Was it trained?")
    return size
