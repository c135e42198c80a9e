"""Converts a checkpoint's tensors to this package's pytree of weights and back, accounting for every tensor."""

import dataclasses
import fnmatch
import functools
from collections.abc import Mapping
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from biasvec_jax.batching.packing import Batch
from biasvec_jax.errors import BiasVecError, some
from biasvec_jax.models.config import Config
from biasvec_jax.models.families import Family
from biasvec_jax.models.networks import LanguageModel
from biasvec_jax.storage import tensors
from biasvec_jax.storage.deferred import Unread, on_host
from biasvec_jax.storage.files import Json
from biasvec_jax.storage.tensors import Params

WORD_EMBEDDINGS = "encoder/embeddings/word/embedding"
DECODER = "lm_head/decoder/embedding"  # The output embeddings, if they are not tied to the input embeddings.
BY_TOKEN = (WORD_EMBEDDINGS, DECODER, "lm_head/bias")  # The leaves with a row for each token.

_SUFFIXES = {"kernel": ["weight"], "embedding": ["weight"], "scale": ["weight", "gamma"], "bias": ["bias", "beta"]}
_Tensor = TypeVar("_Tensor", np.ndarray, Unread)
_PRETRAINING_CLASSES = ("ForMaskedLM", "ForPreTraining", "LMHeadModel", "ForCausalLM")


@dataclasses.dataclass(frozen=True)
class Layout:
    """How a checkpoint names and stores its tensors. An export needs only this and the weights."""

    family: Family
    names: Mapping[str, tuple[str, ...]]  # For each leaf path, the names of its tensor and of any tied copies.
    carried: Mapping[str, np.ndarray]  # Tensors copied to an export unchanged: the pooler, other heads and buffers.

    def to_tensors(self, params: Params, dtype: np.dtype) -> dict[str, np.ndarray | Unread]:
        """Returns the tensors to save, by checkpoint name. A weight is transposed and rounded only as it is written."""
        leaves = tensors.flatten(params)
        unexpected = leaves.keys() ^ self.names.keys()
        if unexpected:
            raise BiasVecError(
                f"These weights do not match the model: only one of the two has {some(sorted(unexpected))}."
            )
        converted = {
            name: _turn(self.family, path, Unread(leaf.shape, dtype, functools.partial(on_host, leaf, dtype)))
            for path, leaf in leaves.items()
            for name in self.names[path]
        }
        return {**self.carried, **converted}

    def pooler(self) -> Params | None:
        """The pretrained pooler, if the checkpoint has one that a classifier would use."""
        for module in (f"{self.family.prefix}{self.family.pooler}", f"{self.family.pooler}"):
            if f"{module}.weight" in self.carried:
                weight, bias = (self.carried[f"{module}.{leaf}"].astype(np.float32) for leaf in ("weight", "bias"))
                return {"kernel": weight.T, "bias": bias}
        return None


def from_tensors(
    stored: Mapping[str, Unread], family: Family, hf_config: Json, config: Config, source: str
) -> tuple[Params, Layout]:
    """Returns the weights, still unread, and their layout. A missing, unknown or wrongly shaped tensor is an error."""
    prefix, shapes = _prefix(stored, family), _shapes(config)
    candidates = {path: _candidates(family, hf_config, prefix, path) for path in shapes}
    if config.tied_decoder:
        candidates[WORD_EMBEDDINGS].append(family.decoder)
    found = {path: [name for name in names if name in stored] for path, names in candidates.items()}
    lm_head_is_task_pooler = config.pooler_is_transform and _is_for_a_task(hf_config)
    if lm_head_is_task_pooler or not any(names for path, names in found.items() if path.startswith("lm_head/")):
        found = {path: names for path, names in found.items() if not path.startswith("lm_head/")}

    leaves, names, problems = {}, {}, []
    for path, present in found.items():
        if not present:
            continue
        leaf = _turn(family, path, stored[present[0]])
        if leaf.shape != shapes[path] or not jnp.issubdtype(leaf.dtype, jnp.floating):
            expected = _turn(family, path, np.broadcast_to(0, shapes[path])).shape
            problems.append(f"{present[0]} is {leaf.dtype}{list(stored[present[0]].shape)}, not {list(expected)}")
        leaves[path] = leaf
        names[path] = (present[0], *(n for n in present[1:] if np.array_equal(stored[n], stored[present[0]])))
    problems = [f"misshapen: {some(problems, 3)}"] if problems else []
    missing = [candidates[path][0] for path, present in found.items() if not present]
    if missing:
        problems.append(f"missing: {some(missing)}")

    taken = {name for tied in names.values() for name in tied}
    carried = {name: np.asarray(tensor) for name, tensor in stored.items() if name not in taken}
    unexpected = [name for name in carried if not _is_unused(name, family, hf_config, prefix)]
    if unexpected:
        problems.append(f"unknown: {some(unexpected)}")
    if problems:
        raise BiasVecError(f"The tensors of {source} do not fit its config.json; {'; '.join(problems)}.")
    return tensors.unflatten(leaves), Layout(family, names, carried)


def has_own_decoder(stored: Mapping[str, Unread], family: Family, hf_config: Json) -> bool:
    """Whether the checkpoint stores output embeddings that differ from its input embeddings."""
    (words,) = _candidates(family, hf_config, _prefix(stored, family), WORD_EMBEDDINGS)
    return {words, family.decoder} <= stored.keys() and not np.array_equal(stored[words], stored[family.decoder])


def has_head_for_a_task(layout: Layout, hf_config: Json) -> bool:
    """Whether the config names a task architecture, such as question answering, and the checkpoint has its head."""
    prefix = layout.family.prefix
    is_wrapped = layout.names[WORD_EMBEDDINGS][0].startswith(prefix)
    return is_wrapped and _is_for_a_task(hf_config) and any(not name.startswith(prefix) for name in layout.carried)


def _prefix(stored: Mapping[str, Unread], family: Family) -> str:
    return family.prefix if any(name.startswith(family.prefix) for name in stored) else ""


@functools.cache
def _shapes(config: Config) -> dict[str, tuple[int, ...]]:
    batch = Batch.of_rows(np.zeros((1, 1), np.int32))
    variables = jax.eval_shape(lambda: LanguageModel(config).init(jax.random.key(0), batch))
    return {path: leaf.shape for path, leaf in tensors.flatten(variables["params"]).items()}


def _candidates(family: Family, hf_config: Json, prefix: str, path: str) -> list[str]:
    """Returns the names under which a checkpoint may store this leaf, in order of priority."""
    if path == "lm_head/bias":
        return list(family.head_bias)
    if path == DECODER:
        return [family.decoder]
    part, *modules, leaf = path.split("/")
    if part == "lm_head":
        module = family.head["/".join(modules)]
    elif modules[0].startswith("layer_"):
        block = family.block_path(hf_config, int(modules[0].removeprefix("layer_")))
        module = f"{prefix}{block}.{family.block['/'.join(modules[1:])]}"
    else:
        module = prefix + family.encoder["/".join(modules)]
    return [f"{module}.{suffix}" for suffix in _SUFFIXES[leaf]]


def _turn(family: Family, path: str, tensor: _Tensor) -> _Tensor:
    """Converts a kernel between the checkpoint's axis order and [inputs, outputs]. Other leaves are unchanged."""
    return tensor.T if family.transposed and path.endswith("/kernel") else tensor


def _is_unused(name: str, family: Family, hf_config: Json, prefix: str) -> bool:
    if name in family.head_bias or any(fnmatch.fnmatchcase(name.removeprefix(prefix), p) for p in family.unused):
        return True
    # If the config names a task architecture, any tensor outside the encoder belongs to the task's head.
    return _is_for_a_task(hf_config) and not name.startswith(prefix)


def _is_for_a_task(hf_config: Json) -> bool:
    return any(not kind.endswith(_PRETRAINING_CLASSES) for kind in hf_config.get("architectures") or [])
