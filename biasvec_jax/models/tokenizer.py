"""A model's tokenizer, giving unpadded sequences."""

import contextlib
import functools
import hashlib
import importlib.metadata
import logging
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import tokenizers

from biasvec_jax import files, versions
from biasvec_jax.data.packing import PIECE, Sequences
from biasvec_jax.errors import BiasVecError, first_line, some
from biasvec_jax.files import Json
from biasvec_jax.models import hub
from biasvec_jax.models.config import Config

log = logging.getLogger(__name__)

Text = str | tuple[str, str]

_MOST_UNKNOWN = 0.5  # The share of tokens beyond which a score would be about the unknown token.
_PADDING = 128  # Some models round their vocabulary up to a multiple of this, and large ones keep more rows spare.


class Tokenizer:
    def __init__(self, folder: Path, config: Config) -> None:
        # Without this check transformers builds a tokenizer that knows only the special tokens.
        if not any((folder / name).exists() for name in hub.VOCABULARIES):
            raise BiasVecError(f"{folder} has no tokenizer. Copy in its files: one of {', '.join(hub.VOCABULARIES)}.")
        built = _cached(folder)
        if built["size"] > config.vocab_size:
            raise BiasVecError(
                f"The tokenizer in {folder} has {built['size']} tokens, but the model only {config.vocab_size}."
            )
        if built["size"] < config.vocab_size - max(_PADDING, config.vocab_size // 256):
            log.warning(
                "The tokenizer in %s has %d tokens, and the model %d. If its files are cut off or another model's, "
                "every score is wrong: get them again.",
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
        self._unknown_id: int | None = built["unknown_id"]
        self.special_ids = np.array(built["special_ids"])

    def encode(self, texts: Sequence[Text], truncate: int | None = None) -> Sequences:
        """Sentences or pairs, with their special tokens.

        Texts are cut to `truncate` tokens, and counted. Without it, a text too long for the model is an error.
        """
        limit = min(truncate or self._config.max_length, self._config.max_length)
        self._backend.enable_truncation(limit, strategy="longest_first")
        pieces, cut = [], []
        for first in range(0, len(texts) or 1, PIECE):
            piece = list(texts[first : first + PIECE])
            encodings = self._backend.encode_batch_fast(piece)
            cut += [text for text, encoding in zip(piece, encodings, strict=True) if encoding.overflowing]
            types = [encoding.type_ids for encoding in encodings] if self._config.num_types > 1 else None
            pieces.append(Sequences.of([encoding.ids for encoding in encodings], types))
        if cut:
            if truncate is None:
                raise BiasVecError(f"{str(cut[0])[:60]!r}… is longer than the model's {limit} tokens. Shorten it.")
            log.warning("%d of %d texts are longer than %d tokens, and are cut there.", len(cut), len(texts), limit)
        sequences = Sequences.joined(pieces)
        if not sequences.lengths.all():
            raise BiasVecError(f"The text {texts[int(sequences.lengths.argmin())]!r} has no tokens.")
        return sequences

    def check_known(self, texts: Sequence[Text], what: str, encoded: Sequences | None = None) -> None:
        """Refuses texts that are mostly the unknown token, and warns of any that hold it. `what` names them.

        `encoded` spares encoding them again.
        """
        if self._unknown_id in (None, self.end_id):  # A tokenizer of bytes knows everything, and lends that token.
            return
        encoded = encoded or self.encode(texts, truncate=self._config.max_length)
        is_unknown = encoded.tokens == self._unknown_id
        if not is_unknown.any():
            return
        other_special = sum(np.count_nonzero(encoded.tokens == one) for one in {*self.special_ids} - {self._unknown_id})
        share = is_unknown.sum() / (len(encoded.tokens) - other_special)
        holders = np.flatnonzero(np.logical_or.reduceat(is_unknown, encoded.starts))
        examples = some((f"{texts[at]!r:.40}" for at in holders[:3]), 3)
        if share > _MOST_UNKNOWN:
            raise BiasVecError(
                f"The model's tokenizer does not know {share:.0%} of the tokens in {what}, as in {examples}. Use a "
                "model for that language, or check the file's encoding."
            )
        log.warning(
            "%d of the %d texts in %s hold a token that the model does not know, as %s.",
            *(len(holders), len(texts), what, examples),
        )

    @functools.cached_property
    def added(self) -> tuple[int, int]:
        """How many special tokens `encode` puts before a single text, and how many after it."""
        self._backend.no_truncation()
        is_added = self._backend.encode("a").special_tokens_mask
        return is_added.index(0), is_added[::-1].index(0)

    def pieces(self, text: str) -> list[int]:
        """The tokens of a word or phrase, with no special ones."""
        self._backend.no_truncation()
        return self._backend.encode(text, add_special_tokens=False).ids

    def decode(self, tokens: Sequence[int]) -> str:
        return self._backend.decode(list(tokens), skip_special_tokens=False)


def _cached(folder: Path) -> Json:
    """What `_build` gives. It is kept, as transformers takes seconds to import, and brings PyTorch if it can."""
    present = [name for name in ("config.json", *hub.TOKENIZER_FILES) if (folder / name).exists()]
    contents = {name: hashlib.sha256((folder / name).read_bytes()).hexdigest() for name in present}
    makers = [versions.format_version("tokenizer"), importlib.metadata.version("transformers"), tokenizers.__version__]
    path = files.cache_dir() / "tokenizers" / f"{files.digest([contents, makers])}.json"
    with contextlib.suppress(OSError, BiasVecError):  # A cache that cannot be used costs only time.
        return versions.unstamp("tokenizer", path.read_bytes(), path)
    built = _build(folder)
    with contextlib.suppress(BiasVecError):
        files.write(path, versions.stamp("tokenizer", built))
    return built


def _build(folder: Path) -> Json:
    """The tokenizer as transformers builds it, which need not be what a `tokenizer.json` says."""
    import transformers

    try:
        loaded = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # The Rust tokenizers raise plain `Exception`.
        raise BiasVecError(f"Cannot load the tokenizer in {folder}: {first_line(error)}.") from error
    if not hasattr(loaded, "backend_tokenizer"):
        raise BiasVecError(
            f"The tokenizer in {folder} is a {type(loaded).__name__}, which exists only in Python. Only those that the "
            "`tokenizers` library can run are supported: use a model that comes with a tokenizer.json."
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
    }
