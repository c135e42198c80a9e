"""The texts and word lists that methods learn from: the types of the fields that name them, and their loading."""

import dataclasses
from collections.abc import Sequence
from typing import Annotated, Any, NamedTuple

from biasvec_jax.data import Corpus, Sources, load_corpus, load_group_words
from biasvec_jax.runtime import randomness
from biasvec_jax.settings import Setting, extensions, grid
from biasvec_jax.storage import files


def read_corpus(name: str | None, sources: Sources) -> Corpus | None:
    return load_corpus(name, sources=sources) if name else None


FitCorpus = Annotated[str, Setting(grid.FIT_CORPUS_HELP, shared="fit_corpus", read=read_corpus)]
GroupWords = Annotated[str | None, Setting(grid.ATTRIBUTE_WORDS_HELP, shared="attribute_words", read=load_group_words)]


def sample(texts: Sequence[str], size: int, seed: int) -> list[str]:
    """Returns up to `size` of the texts, in a random order."""
    return [texts[at] for at in randomness.permutation(randomness.fold("sample", seed), len(texts))[:size]]


class Input(NamedTuple):
    content: Any
    hash: str


class Inputs:
    """Loads the data that the methods of a launch name, each file only once.

    Attributes:
        names: what the user called each input, by its hash.
    """

    def __init__(self, sources: Sources) -> None:
        self.names: dict[str, str] = {}
        self._sources = sources
        self._loaded: dict[tuple[object, object], Input] = {}

    @property
    def corpora(self) -> list[Corpus]:
        """The corpora that have been loaded."""
        return [found.content for found in self._loaded.values() if isinstance(found.content, Corpus)]

    def get(self, method: extensions.Extension, field: str) -> Input:
        """Returns the data that a field of the method names. Its content is None if the field names nothing."""
        setting, given = extensions.fields_of(method)[field].setting, getattr(method, field)
        given = tuple(map(str, given)) if isinstance(given, list | tuple) else given
        assert setting.read
        if (setting.read, given) not in self._loaded:
            content = setting.read(given, self._sources)
            if isinstance(content, Corpus):  # Its name is no part of its hash, so that the file can move.
                name, found = content.name, Input(content, files.digest(dataclasses.astuple(content)[1:]))
            else:
                flag = setting.shared or f"{method.name}_{field}"
                name = (",".join(given) if isinstance(given, tuple) else given) or f"default {flag}"
                found = Input(content, files.digest(content))
            self._loaded[setting.read, given] = found
            self.names |= {} if content is None else {found.hash: name}
        return self._loaded[setting.read, given]
