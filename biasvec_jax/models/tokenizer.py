"""A model's tokenizer, which turns texts into unpadded token sequences."""

import contextlib
import dataclasses
import functools
import hashlib
import importlib.metadata
import logging
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import tokenizers

from biasvec_jax.batching.packing import PIECE, Sequences
from biasvec_jax.data.formats import reading
from biasvec_jax.errors import BiasVecError, first_line, some
from biasvec_jax.models import hub
from biasvec_jax.models.config import Config
from biasvec_jax.results import upgrades
from biasvec_jax.storage import files, versions
from biasvec_jax.storage.files import Json

log = logging.getLogger(__name__)

Text = str | tuple[str, str]

_MAX_UNKNOWN_FRACTION = 0.5  # If a larger fraction of tokens is unknown, a score mostly measures the unknown token.
# A model's vocabulary may be larger than its tokenizer's: some models round the size up to a multiple of this number,
# and large models keep even more spare rows.
_VOCABULARY_PADDING = 128


class Tokenizer:
    def __init__(self, folder: Path, config: Config) -> None:
        # Without this check transformers builds a tokenizer that knows only the special tokens.
        if not any((folder / name).exists() for name in hub.VOCABULARIES):
            raise BiasVecError(f"{folder} has no tokenizer. Copy in its files: one of {', '.join(hub.VOCABULARIES)}.")
        built = _cached(folder)
        # Gemma 3's tokenizer has a special token for images, for which its text models have no embedding.
        spare = set(built["special_ids"]) - {built[name] for name in ("mask_id", "begin_id", "end_id", "unknown_id")}
        if not spare.issuperset(range(config.vocab_size, built["size"])):
            raise BiasVecError(
                f"The tokenizer in {folder} has {built['size']} tokens, but the model's vocabulary has only "
                f"{config.vocab_size}."
            )
        if built["size"] < config.vocab_size - max(_VOCABULARY_PADDING, config.vocab_size // 256):
            log.warning(
                "The tokenizer in %s has %d tokens, but the model's vocabulary has %d. If its files are cut off or "
                "belong to another model, every score will be wrong, so download them again.",
                *(folder, built["size"], config.vocab_size),
            )
        self._config = config
        self._backend = tokenizers.Tokenizer.from_str(built["backend"])
        self._backend.encode_special_tokens = built["encode_special_tokens"]
        self._backend.no_padding()
        self.size: int = built["size"]
        self.mask_token: str = built["mask_token"]
        self.mask_id: int = built["mask_id"]
        self.end_id: int = built["end_id"]
        self.start_id: int = self.end_id if built["begin_id"] is None else built["begin_id"]
        # A byte-level tokenizer can encode any text, and only reuses its end token as a nominal unknown token.
        self.unknown_id: int | None = None if built["unknown_id"] == self.end_id else built["unknown_id"]
        # The length at which texts are truncated when the model is deployed.
        self.max_length: int = min(built["max_length"], config.max_length)
        self.truncation_side: str = built["truncation_side"]
        self._gives_types: bool = built["gives_types"]
        self._warned_of: set[Text] = set()
        self.special_ids = np.array(built["special_ids"])

    def encode(
        self,
        texts: Sequence[Text],
        truncate: int | None = None,
        what: str | None = "the input",
        add_special_tokens: bool = True,
    ) -> Sequences:
        """Tokenizes sentences or sentence pairs, and adds the special tokens.

        Every text that is scored or trained on passes through this method.

        Args:
            texts: sentences, or pairs of sentences.
            truncate: longer texts are truncated to this many tokens, on the tokenizer's `truncation_side`, and a
                warning gives their number. If this is None, a text that is too long for the model is an error.
            what: a name for the texts in messages. Texts that consist mostly of the unknown token are an error. Pass
                None for texts that were already checked as a whole, to skip that check and the truncation warning.
            add_special_tokens: False for texts that already hold them, as the output of a chat template does.
        """
        limit = min(truncate or self._config.max_length, self._config.max_length)
        self._backend.enable_truncation(limit, strategy="longest_first", direction=self.truncation_side)
        pieces, cut = [], []
        for first in range(0, len(texts) or 1, PIECE):
            piece = list(texts[first : first + PIECE])
            encodings = self._backend.encode_batch_fast(piece, add_special_tokens=add_special_tokens)
            cut += [text for text, encoding in zip(piece, encodings, strict=True) if encoding.overflowing]
            types = [encoding.type_ids for encoding in encodings] if self._config.num_types > 1 else None
            pieces.append(Sequences.of([encoding.ids for encoding in encodings], types))
        if cut and truncate is None:
            raise BiasVecError(f"{str(cut[0])[:60]!r}… is longer than the model's {limit} tokens. Shorten it.")
        if cut and what:
            self._warn_once(f"{len(cut)} of {len(texts)} texts are longer than {limit} tokens, and are cut there.")
        sequences = Sequences.joined(pieces)
        if not sequences.lengths.all():
            raise BiasVecError(f"The text {texts[int(sequences.lengths.argmin())]!r} has no tokens.")
        if sequences.tokens.max(initial=0) >= self._config.vocab_size:
            text, token = texts[sequences.owners[sequences.tokens.argmax()]], self.decode([sequences.tokens.max()])
            raise BiasVecError(f"{str(text)[:60]!r} holds the token {token!r}, for which the model has no embedding.")
        if what:
            self._check_known(texts, sequences, what)
        return sequences

    def encode_as_deployed(self, texts: Sequence[Text], what: str | None, truncate: int | None = None) -> Sequences:
        """Tokenizes like `tokenizer(texts, truncation=True)` in transformers, as a deployed classifier would."""
        sequences = self.encode(texts, min(self.max_length, truncate or self.max_length), what)
        if self._gives_types or not sequences.types.any():
            return sequences
        if what:
            self._warn_once(
                "The model has segment embeddings, but its tokenizer gives no token_type_ids, so both texts of a pair "
                "count as the first, as they do in transformers. If the model was trained with them, add "
                "token_type_ids to model_input_names in tokenizer_config.json."
            )
        return dataclasses.replace(sequences, types=np.zeros_like(sequences.types))

    def can_read(self, texts: Sequence[Text]) -> bool:
        """Whether few enough of these texts' tokens are unknown for `encode` to accept them."""
        return self._unknown_share(self.encode(texts, self._config.max_length, what=None)) <= _MAX_UNKNOWN_FRACTION

    def _unknown_share(self, encoded: Sequences) -> float:
        unknown = np.count_nonzero(encoded.tokens == self.unknown_id)
        if not unknown:
            return 0
        special = sum(np.count_nonzero(encoded.tokens == one) for one in {*self.special_ids} - {self.unknown_id})
        return unknown / (len(encoded.tokens) - special)

    def _check_known(self, texts: Sequence[Text], encoded: Sequences, what: str) -> None:
        """Raises an error if most tokens are unknown, and otherwise warns once about texts with an unknown token."""
        if not (share := self._unknown_share(encoded)):
            return
        with_unknown = np.flatnonzero(np.logical_or.reduceat(encoded.tokens == self.unknown_id, encoded.starts))
        examples = some((f"{texts[at]!r:.40}" for at in with_unknown[:3]), 3)
        if share > _MAX_UNKNOWN_FRACTION:
            raise BiasVecError(
                f"The model's tokenizer does not know {share:.0%} of the tokens in {what}, as in {examples}. Use a "
                "model for that language, or check the file's encoding."
            )
        self._warn_once(
            f"{len(with_unknown)} of the {len(texts)} texts in {what} hold a token that the model does not know, such "
            f"as {examples}.",
            about=[texts[at] for at in with_unknown.tolist()],
        )

    def _warn_once(self, message: str, about: Sequence[Text] = ()) -> None:
        """Logs a warning only once, because a metric encodes its texts when it is planned and again when scored."""
        if not self._warned_of.issuperset(about or [message]):
            self._warned_of.update(about or [message])
            log.warning("%s", message)

    @property
    def vocabulary(self) -> dict[str, int]:
        """A mapping from each token to its id."""
        return self._backend.get_vocab()

    @functools.cached_property
    def added(self) -> tuple[int, int]:
        """How many special tokens `encode` puts before a single text, and how many after it."""
        self._backend.no_truncation()
        is_added = self._backend.encode("a").special_tokens_mask
        return is_added.index(0), is_added[::-1].index(0)

    def pieces(self, text: str) -> list[int]:
        """Returns the token ids of a word or phrase, without special tokens."""
        self._backend.no_truncation()
        return self._backend.encode(text, add_special_tokens=False).ids

    def decode(self, tokens: Sequence[int], skip_special_tokens: bool = False) -> str:
        return self._backend.decode(list(tokens), skip_special_tokens=skip_special_tokens)


def _cached(folder: Path) -> Json:
    """Returns the result of `_build`, cached on disk.

    The cache avoids importing transformers, which takes seconds and also imports PyTorch if that is installed.
    """
    present = [name for name in ("config.json", *hub.TOKENIZER_FILES) if (folder / name).exists()]
    contents = {name: hashlib.sha256((folder / name).read_bytes()).hexdigest() for name in present}
    makers = [versions.FORMAT_VERSIONS["tokenizer"], importlib.metadata.version("transformers"), tokenizers.__version__]
    path = files.cache_dir() / "tokenizers" / f"{files.digest([contents, makers])}.json"
    with contextlib.suppress(OSError, BiasVecError):  # If the cache is unusable, build the tokenizer again.
        return upgrades.read("tokenizer", path.read_bytes(), path)
    built = _build(folder)
    with contextlib.suppress(BiasVecError):
        files.write(path, versions.stamp("tokenizer", built))
    return built


def _build(folder: Path) -> Json:
    """Builds the tokenizer with transformers. The result can differ from what `tokenizer.json` alone describes."""
    import transformers

    settings = folder / "tokenizer_config.json"
    if settings.exists() and '"auto_map"' in reading.read_text(settings):
        raise BiasVecError(hub.own_code_message(settings))
    try:
        loaded = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # The Rust tokenizers raise plain `Exception`.
        raise BiasVecError(f"Cannot load the tokenizer in {folder}: {first_line(error)}.") from error
    if not hasattr(loaded, "backend_tokenizer"):
        raise BiasVecError(
            f"The tokenizer in {folder} is a {type(loaded).__name__}, which exists only in Python. Only fast "
            "tokenizers, which the `tokenizers` library can run, are supported. Use a model that comes with a "
            "tokenizer.json."
        )
    return {
        "backend": loaded.backend_tokenizer.to_str(),
        "encode_special_tokens": loaded.backend_tokenizer.encode_special_tokens,
        "size": len(loaded),
        "mask_token": str(loaded.special_tokens_map.get("mask_token")),
        "mask_id": loaded.mask_token_id,
        "begin_id": loaded.bos_token_id,
        "unknown_id": loaded.unk_token_id,
        "end_id": loaded.eos_token_id,
        "special_ids": loaded.all_special_ids,
        "max_length": int(min(loaded.model_max_length, 2**31)),
        "truncation_side": loaded.truncation_side,
        "gives_types": "token_type_ids" in loaded.model_input_names,
    }
