"""The `Family` class, which describes how to read one kind of Hugging Face checkpoint."""

import dataclasses
from collections.abc import Callable, Collection

from biasvec_jax.errors import BiasVecError, some
from biasvec_jax.models.config import Config
from biasvec_jax.storage.files import Json

GLOBAL, LOCAL = "full_attention", "sliding_attention"  # The values of `layer_types` in a config.


class Unsupported(BiasVecError):
    """A config option has a value that the layers do not implement."""


def require_option(name: str, value: object, supported: Collection[object]) -> None:
    if value not in list(supported):
        verb = "is" if len(supported) == 1 else "are"
        raise Unsupported(f"{name} is {value!r}, and only {some(map(repr, supported), 20)} {verb} supported.")


def layer_kinds(hf: Json, is_local: Callable[[int], bool]) -> list[str]:
    """Returns `GLOBAL` or `LOCAL` for each layer. For an older config without `layer_types`, `is_local` decides."""
    count = hf["num_hidden_layers"]
    kinds = hf.get("layer_types") or [LOCAL if is_local(layer) else GLOBAL for layer in range(count)]
    if len(kinds) != count:
        raise Unsupported(f"layer_types has {len(kinds)} entries, and there are {count} layers.")
    for kind in kinds:
        require_option("an entry of layer_types", kind, (GLOBAL, LOCAL))
    return kinds


@dataclasses.dataclass(frozen=True, kw_only=True)
class Family:
    """Describes one `model_type`: how to read its config, and what its tensors are called.

    Loading and exporting use the same tensor names, so the two cannot drift apart. All families share the same layer
    code, and the `Config` selects the variant.

    Attributes:
        defaults: the values that transformers assumes for keys that are missing from `config.json`.
        fixed: the options for which only one value is implemented. Any other value is an error.
        config: builds a `Config` from `config.json`, with the defaults filled in. It raises `Unsupported` for
            restrictions that `fixed` cannot express.
        overrides: returns new values for fields of this class, given `config.json` with the defaults filled in. It is
            for a family whose tensor names depend on an option.
        prefix: the prefix of the encoder's tensor names in a checkpoint that has a head, such as `bert.`.
        encoder: maps our names of the modules outside the layers to Hugging Face's names.
        block: maps our names of the modules within a layer to Hugging Face's names.
        block_path: returns the path of a layer's tensors, given `config.json` and the layer's index.
        head: maps our names of the language-model head's modules to Hugging Face's names.
        head_bias: the possible names of the head's bias. transformers uses the first name that the checkpoint has.
        decoder: the name of the output embeddings. Tied output embeddings are a copy of the input embeddings, and need
            not be stored.
        pooler: the pretrained module that initialises a new classifier's pooler, if the family has one.
        classifier: maps our names of a fine-tuned classification head's modules to Hugging Face's names.
        unused: patterns of the tensors that are copied to an export, but are not among the model's `params`.
        transposed: whether kernels are stored as [outputs, inputs].
        raised_dropout: the hidden and attention dropout rates that the debiasing method `dropout` trains with.
    """

    defaults: Json
    fixed: Json
    config: Callable[[Json], Config]
    overrides: Callable[[Json], Json] | None = None

    prefix: str
    encoder: dict[str, str]
    block: dict[str, str]
    block_path: Callable[[Json, int], str]
    head: dict[str, str] = dataclasses.field(default_factory=dict)
    head_bias: tuple[str, ...] = ()
    decoder: str
    pooler: str | None = None
    classifier: dict[str, str]
    unused: tuple[str, ...]
    transposed: bool = True

    raised_dropout: tuple[float, float]
