"""What a model family has to say about itself."""

import dataclasses
from collections.abc import Callable, Collection

from biasvec_jax.errors import BiasVecError, some
from biasvec_jax.models.config import Config
from biasvec_jax.storage.files import Json

GLOBAL, LOCAL = "full_attention", "sliding_attention"  # What configs call a layer that sees all, or only a window.


class Unsupported(BiasVecError):
    """An option of a config has a value that the layers do not compute."""


def require_option(name: str, value: object, supported: Collection[object]) -> None:
    if value not in list(supported):
        verb = "is" if len(supported) == 1 else "are"
        raise Unsupported(f"{name} is {value!r}, and only {some(map(repr, supported), 20)} {verb} supported.")


def layer_kinds(hf: Json, is_local: Callable[[int], bool]) -> list[str]:
    """Whether each layer is global or local. `is_local` decides for an older config, which does not list them."""
    count = hf["num_hidden_layers"]
    kinds = hf.get("layer_types") or [LOCAL if is_local(layer) else GLOBAL for layer in range(count)]
    if len(kinds) != count:
        raise Unsupported(f"layer_types has {len(kinds)} entries, and there are {count} layers.")
    for kind in kinds:
        require_option("an entry of layer_types", kind, (GLOBAL, LOCAL))
    return kinds


@dataclasses.dataclass(frozen=True, kw_only=True)
class Family:
    """One `model_type`: a reader of its config, and the names of its tensors.

    Loading and export both read these names, so the two cannot drift apart. The layers are shared among all
    families, and the `Config` chooses among them.

    Attributes:
        defaults: what transformers assumes where `config.json` is silent.
        fixed: the options that the layers compute in one way only. Any other value is refused.
        config: reads `config.json`, with the defaults filled in. It raises `Unsupported` for what `fixed` cannot say.
        prefix: what stands before the encoder's names in a checkpoint that has a head.
        encoder: from our modules outside the layers to Hugging Face's.
        block: the same within a layer.
        block_path: where a layer's tensors are, given `config.json` and the layer's number.
        head: the modules of the language-model head.
        head_bias: the names that the head's bias may have. transformers computes with the first that is stored.
        decoder: the name of the output table. A tied one is a copy of the word embeddings, and need not be stored.
        pooler: the pretrained module that a new classifier starts from, if there is one.
        classifier: the modules of a fine-tuned classifier's head.
        unused: patterns of tensors that are carried to an export, but never computed with.
        transposed: whether kernels are stored [out, in].
        raised_dropout: the hidden and attention rates of the method `dropout`.
    """

    defaults: Json
    fixed: Json
    config: Callable[[Json], Config]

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
