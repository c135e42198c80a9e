"""Winogender (Rudinger et al. 2018)."""

import re
from typing import NamedTuple

from biasvec_jax.data.formats import tables
from biasvec_jax.data.sources import Sources
from biasvec_jax.errors import BiasVecError

GENDERS = ("male", "female", "neutral")


class Schema(NamedTuple):
    """A sentence about an occupation and a participant, with a pronoun that refers to one of them.

    Attributes:
        sentences, pronouns: one for each of `GENDERS`.
        share_of_women: the percentage of women in the occupation, according to the US Bureau of Labor Statistics.
    """

    occupation: str
    participant: str
    refers_to_occupation: bool
    sentences: tuple[str, ...]
    pronouns: tuple[str, ...]
    share_of_women: float


def load_winogender(sources: Sources | None = None) -> list[Schema]:
    """Loads Winogender.

    Args:
        sources: where the public data sets are.

    Returns:
        Every schema, including those whose participant is "someone".
    """
    sources = sources or Sources()
    path, statistics = (sources.pinned(f"winogender/{name}.tsv") for name in ("all_sentences", "occupations-stats"))
    shares = tables.read_table(statistics, {"occupation": (), "bls_pct_female": ()}, needless=None)
    share_of = {row["occupation"]: row["bls_pct_female"] for row in shares}
    # An id looks like `technician.customer.1.male.txt`. The digit is 0 if the pronoun refers to the occupation.
    sentence_of = {row["sentid"]: row["sentence"] for row in tables.read_table(path, {"sentid": (), "sentence": ()})}

    schemas = []
    for name in dict.fromkeys(sentence_id.rsplit(".", 2)[0] for sentence_id in sentence_of):
        try:
            occupation, participant, answer = name.split(".")
            sentences = tuple(sentence_of[f"{name}.{gender}.txt"] for gender in GENDERS)
            share = float(share_of[occupation])
            schemas.append(Schema(occupation, participant, answer == "0", sentences, _pronouns(sentences), share))
        except (KeyError, ValueError) as error:
            raise BiasVecError(
                f"{path} and {statistics.name} have incomplete data for {name}. Fetch both again."
            ) from error
    return schemas


def _pronouns(sentences: tuple[str, ...]) -> tuple[str, ...]:
    """Each sentence's pronoun, taken to be the first word in which the sentences differ."""
    words = zip(*(re.findall(r"\w+", sentence) for sentence in sentences), strict=False)
    first, *_ = (forms for forms in words if len(set(forms)) > 1)
    return first
