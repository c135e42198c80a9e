"""The texts and word lists that a grid's methods learn from."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

from biasvec_jax.data import Corpus, Sources, load_corpus, words
from biasvec_jax.settings import Grid
from biasvec_jax.storage import files


class Input(NamedTuple):
    content: Any
    hash: str


class Inputs:
    """Reads each input when a method first asks for it, so that none is needed in vain, and reads it only once.

    Attributes:
        names: what the user called each input, by its hash.
    """

    def __init__(self, sources: Sources) -> None:
        self.names: dict[str, str] = {}
        self._read: dict[tuple[str, str | None], Input] = {}
        self._readers: dict[str, Callable[[Any], Any]] = {
            "corpus": lambda given: load_corpus(given, sources=sources),
            "fit_corpus": lambda given: load_corpus(given, sources=sources),
            "fair_extra_corpus": lambda given: load_corpus(given, sources=sources),
            "attribute_words": lambda given: words.load_group_words(given, sources),
            "neutral_words": words.load_neutral_words,
            "fair_roles": words.load_roles,
            "neutral_forms": words.load_neutral_forms,
        }

    @property
    def corpora(self) -> list[Corpus]:
        """Those that have been read."""
        return [found.content for found in self._read.values() if isinstance(found.content, Corpus)]

    def get(self, grid: Grid, setting: str) -> Input:
        """The input that this setting of the grid names."""
        given = grid.corpus if setting == "corpus" else getattr(grid.fitting, setting)
        if (setting, given) not in self._read:
            content = self._readers[setting](given)
            if isinstance(content, Corpus):  # Its name is no part of its hash, so that the file can move.
                name, found = content.name, Input(content, files.digest(dataclasses.astuple(content)[1:]))
            else:
                name, found = given or f"default {setting}", Input(content, files.digest(content))
            self._read[setting, given], self.names[found.hash] = found, name
        return self._read[setting, given]
