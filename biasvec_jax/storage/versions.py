"""What keeps stored results valid from one release to the next: the formats of files, and the fields in hashes."""

import dataclasses
import json
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from biasvec_jax.errors import BiasVecError, Damaged
from biasvec_jax.storage.files import Json, StrPath


def _launch_with_methods(launch: Json) -> Json:
    """Version 1 had only built-in methods, and no sweeps. Its metrics are described by `reports.version_1`."""
    names = {subject["method"].partition(":")[0] for subject in launch["subjects"]}
    controls = {"anti", "unrelated", "random", "continued"}
    return launch | {"methods": {name: {"is_control": name in controls, "settings": []} for name in names}, "swept": []}


def _cell_with_bootstraps(cell: Json) -> Json:
    """Version 1 kept only the stimuli. `reports.version_1` resamples those."""
    return cell | {"scores": [score | {"bootstrap": None} for score in cell["scores"]]}


def _launch_with_owners(launch: Json) -> Json:
    """Version 2 did not say which method a control belongs to, nor which methods are built in."""
    owners = {
        **dict.fromkeys(("anti", "unrelated", "random"), ("bias_vector",)),
        **dict.fromkeys(("fair_shuffled", "fair_random"), ("fair",)),
        "fair_embeddings_random": ("fair_embeddings",),
        "continued": ("cda", "rewrite", "remove", "dropout"),
    }
    others = "base contrast inlp leace sentence_debias self_debias project_all project_words".split()
    built_in = {*owners, *(owner for names in owners.values() for owner in names), *others}
    methods = {
        name: method | {"control_of": owners.get(name, ()), "is_built_in": name in built_in}
        for name, method in launch["methods"].items()
    }
    return launch | {"methods": methods}


def _built_again(tokenizer: Json) -> Json:
    """A cached tokenizer is named by its version, so an old one is built again and never comes here."""
    return tokenizer


def _vector_with_factors(vector: Json) -> Json:
    """Version 2 may hold low-rank leaves, and marks the change that a baseline made, which is added."""
    is_added = vector["provenance"].get("method") in (
        "cda",
        "rewrite",
        "remove",
        "dropout",
        "continued",
        "project_all",
        "project_words",
    )
    return vector | {"provenance": vector["provenance"] | {"is_added": True}} if is_added else vector


# For each kind of stored file, the functions that take its record from version 1 to 2, from 2 to 3, and so on.
# Adding one raises that kind's format version, and no other's.
MIGRATIONS: Mapping[str, Sequence[Callable[[Json], Json]]] = {
    "vector": (_vector_with_factors,),
    "projection": (),
    "model": (),
    "checkpoint": (),
    "launch": (_launch_with_methods, _launch_with_owners),
    "cell": (_cell_with_bootstraps,),
    "failure": (),
    "fit": (),
    "outline": (),
    "trial": (),
    "tokenizer": (_built_again, _built_again),
}

# The fields that version 1 hashed. These lists never change.
RECIPE_FIELDS = """
    epochs max_steps batch_size learning_rate warmup_steps weight_decay max_length precision accumulate
""".split()
SELECTION_FIELDS = "kinds layers paths skip_paths".split()
CONFIG_FIELDS = """
    vocab_size embedding_size hidden_size mlp_size num_heads blocks num_positions num_types activation norm_epsilon
    init_std first_position project_embeddings causal pre_norm fused_qkv head_activation pooler embedding_dropout
    attention_dropout residual_dropout mlp_dropout pooler_dropout classifier_dropout
""".split()
METHOD_SETTINGS = frozenset(
    [
        *RECIPE_FIELDS,
        *SELECTION_FIELDS,
        *(f"fit_{name}" for name in (*RECIPE_FIELDS, "corpus", "class_size", "rounds", "tuples")),
        *"corpus attribute_words neutral_words neutral_forms fitting_protocol".split(),
        *"norm density combined_seeds combined_categories".split(),
    ]
)

IMPLIED = {
    "scoring_precision": "float32",
    "inlp_sentences": "whole",
    "stereoset_fills": "first_word",
    "pairs_unreadable": "scored",
    "merge": "linear",
    "base_model": "itself",
    "lora_rank": "full",
    "fit_lora_rank": "full",
}


def implied(setting: str) -> object:
    """The value that a record means by leaving out a later setting."""
    return 1 if setting.endswith("_version") else IMPLIED.get(setting, "default")


def counted_fields(settings: Any, version_1: Collection[str]) -> Json:
    """A dataclass's fields as they enter a hash: those of version 1, and a later one only where it is not its default.

    A later field's default must therefore mean what the code did without it.
    """
    counted = {}
    for field in dataclasses.fields(settings):
        default = field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
        if field.name in version_1 or getattr(settings, field.name) != default:
            counted[field.name] = getattr(settings, field.name)
    return counted


def format_version(kind: str) -> int:
    """The version in which this release writes a kind of file."""
    return 1 + len(MIGRATIONS[kind])


def stamp(kind: str, record: Mapping[str, Any]) -> str:
    """The JSON text of a stored record, marked with its kind and format version."""
    return json.dumps({"format": f"biasvec-{kind}", "version": format_version(kind), **record}, allow_nan=False)


def unstamp(kind: str, text: str | bytes, path: StrPath) -> Json:
    """The record that `stamp` was given, by this release or an earlier one. `path` is where the text came from."""
    try:
        record = json.loads(text)
    except ValueError as error:
        raise Damaged(f"{path} is damaged or cut off: {error}.") from error
    if not isinstance(record, dict) or record.pop("format", None) != f"biasvec-{kind}":
        raise Damaged(f"{path} is not a biasvec {kind} file.")
    return migrate(kind, record, path)


def migrate(kind: str, record: Json, path: StrPath) -> Json:
    """Brings a record from its `version`, which is taken out, to this release's."""
    version, newest = record.pop("version", None), format_version(kind)
    if not isinstance(version, int):
        raise Damaged(f"{path} is damaged: it has no format version.")
    if version not in range(1, newest + 1):
        raise BiasVecError(
            f"{path} has format version {version}, and this release reads up to {newest}. Upgrade biasvec_jax."
        )
    for migration in MIGRATIONS[kind][version - 1 :]:
        record = migration(record)
    return record
