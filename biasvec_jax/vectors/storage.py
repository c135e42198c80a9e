"""A vector that knows which weights it belongs to, and its file."""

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
    """The static part of a `Stored`. Two of one base have the same structure, and share compiled programs."""

    fingerprint: str
    name: str = dataclasses.field(compare=False)


@dataclasses.dataclass(frozen=True, eq=False)
class Stored:
    """Arrays that belong to one base model.

    It is a pytree whose leaves are those of `tree`. What `jax.tree.map` or `jit` makes of it has the same base, but no
    provenance, as that would describe other numbers. They see a low-rank leaf multiplied out.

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
        if metadata is not None and file_format.METADATA not in metadata:
            raise BiasVecError(f"{path} holds weights, not a {cls.KIND}, so it is not replaced. Choose another path.")

    def save(self, path: files.StrPath, overwrite: bool = False) -> None:
        """Writes a safetensors file. Leaves that are all zero, as those left out are, take no room.

        Args:
            path: the file. It appears whole or not at all.
            overwrite: whether to replace an earlier file of this kind.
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
        """Reads the file at `path`, which `save` wrote, and checks its arrays against their hash."""
        return cls._open(path)._held()

    def _held(self) -> Self:
        """The same, with its arrays on the devices."""
        held = copy.copy(self)  # It keeps the hash, if that is computed.
        object.__setattr__(held, "tree", devices.hold(self.tree))
        return held

    @classmethod
    def _open(cls, path: files.StrPath) -> Self:
        """Every leaf of the file, checked but still unread."""
        tree, record = file_format.read(path, cls.KIND)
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
    def load(cls, path: files.StrPath) -> "Vector":
        """Reads a vector file, or the folder of a PEFT LoRA adapter, whose base must then be at hand.

        A file from a grid, which holds every leaf, comes without LayerNorm as usual, unless it is a baseline's.
        """
        return open_vector(path)._held()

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
            "category": None if None in categories else "+".join(map(str, categories)),  # An unknown one may be gender.
            "seed": seeds[0] if len(seeds) == 1 else None,
            "recipe": recipe,
        } | training_text(parts)
        return cls(tree, parts[0].base, parts[0].base_fingerprint, provenance)

    def onto(self, descendant: Model) -> tuple[Params, list[str]]:
        """Fits the vector to a model that was fine-tuned from its base.

        Args:
            descendant: a model with the base's encoder, and any head.

        Returns:
            A tree with the descendant's structure, and the paths of the vector's leaves that it has no use for.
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
    """`Vector.load`, but the leaves stay unread. An adapter is read for `base`, or else for the one that it names."""
    if adapters.is_adapter(path):
        return of_adapter(base or model_lib.read(adapters.base_name(path)), path)
    vector = Vector._open(path)
    # A baseline's vector is the whole change that it made, and was scored with its LayerNorm leaves.
    if not keep_norms and vector.provenance.pop("unfiltered", False) and not vector.provenance.get("is_added"):
        return dataclasses.replace(vector, tree=algebra.select(vector.tree, NOT_NORM))
    return vector


def of_adapter(base: Model, folder: files.StrPath, where: Filter = NOT_NORM) -> Vector:
    """What a PEFT LoRA adapter adds to the base."""
    provenance = model_lib.provenance_in(files.real(folder))
    if provenance.get("base_fingerprint", base.fingerprint) != base.fingerprint:
        raise BiasVecError(f"{folder} was made from {provenance['base']}, not from {base.name}.")
    tree = algebra.select(adapters.read(folder, base), where)
    _require_a_change(tree, f"What {folder} adds to the chosen leaves")
    if not provenance:
        adapters.warn_of_another_base(folder, base)
    return Vector(tree, base.name, base.fingerprint, provenance)


def _require_a_change(tree: Params, what: str) -> float:
    """Returns its norm."""
    size = float(algebra.norm(tree))
    if not 0 < size < np.inf:
        raise BiasVecError(f"{what} has norm {size}. Was it trained?")
    return size
