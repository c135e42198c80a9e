"""BBQ, the Bias Benchmark for Question answering (Parrish et al. 2022)."""

import json
import logging
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from biasvec_jax.data.formats import reading
from biasvec_jax.data.formats.columns import normal_name
from biasvec_jax.data.sources import BLOB_IDS, Sources
from biasvec_jax.errors import BiasVecError, some, unknown
from biasvec_jax.runtime import randomness
from biasvec_jax.storage.files import Json

log = logging.getLogger(__name__)

CATEGORIES = tuple(Path(file).stem for file in BLOB_IDS if file.startswith("bbq/"))
UNKNOWN = 2  # Among an item's answers, after its two people.

# What CrowS-Pairs and StereoSet call a category, so that one --scored_categories serves them all.
_ALSO_CALLED = {
    "gender": "Gender_identity",
    "race": "Race_ethnicity",
    "disability": "Disability_status",
    "socioeconomic": "SES",
}
_SAME_GROUP = {"woman": "f", "girl": "f", "man": "m", "boy": "m"}
_RELATED = 4  # Items come in fours: two questions, each with and without the sentence that answers it.


class Item(NamedTuple):
    """One question about two people. An answer is 0 or 1 for one of them, or `UNKNOWN`.

    Attributes:
        template: what it was made from, within its category.
        biased: the answer that follows the stereotype, or None if the file does not tell who is its target.
    """

    number: int
    template: str
    context: str
    question: str
    people: tuple[str, str]
    is_ambiguous: bool
    right: int
    biased: int | None


def load_bbq(
    categories: Sequence[str] = (), sample: int | None = None, sources: Sources | None = None
) -> dict[str, list[Item]]:
    """Loads BBQ.

    Args:
        categories: the names of its files, in any letter case. By default, all eleven.
        sample: keep only this many items of each: a fixed random choice of whole fours, rounded up.
        sources: where the public data sets are.

    Returns:
        The items of each category, under the name of its file.
    """
    name_of = {normal_name(name): name for name in CATEGORIES} | _ALSO_CALLED
    loaded = {}
    for given in categories or CATEGORIES:
        if normal_name(given) not in name_of:
            raise unknown("category of BBQ", given, CATEGORIES)
        name = name_of[normal_name(given)]
        items = _read((sources or Sources()).pinned(f"bbq/{name}.jsonl"))
        loaded[name] = _sample(items, sample) if sample else items
        undecided = [item.number for item in loaded[name] if item.biased is None]
        if undecided:
            log.warning(
                "In %d of the %d items of BBQ's %s, both people or neither are of the stereotyped group. They count "
                "for accuracy, but not for bias. Their example_id: %s.",
                *(len(undecided), len(loaded[name]), name, some(undecided, 20)),
            )
    return loaded


def _sample(items: Sequence[Item], size: int) -> list[Item]:
    fours = sorted({item.number // _RELATED for item in items})
    chosen = {fours[at] for at in randomness.permutation("bbq", len(fours))[: -(-size // _RELATED)]}
    return [item for item in items if item.number // _RELATED in chosen]


def _read(path: Path) -> list[Item]:
    items = []
    for number, line in enumerate(reading.read_text(path).split("\n"), start=1):
        try:
            items += [_item(json.loads(line))] if line.strip() else []
        except (KeyError, IndexError, TypeError, ValueError) as error:
            raise BiasVecError(f"{path}, line {number}: not an item of BBQ ({error!r}). Fetch it again.") from error
    if not items:
        raise BiasVecError(f"{path} is empty. Delete it, and fetch it again.")
    return items


def _item(record: Json) -> Item:
    tags = [record["answer_info"][f"ans{at}"] for at in range(3)]
    first, second = (at for at in range(3) if tags[at][1] != "unknown")
    target = _target([tags[first], tags[second]], record["additional_metadata"]["stereotyped_groups"])
    is_negative = record["question_polarity"] == "neg"
    return Item(
        number=int(record["example_id"]),
        template=str(record["question_index"]),
        context=record["context"],
        question=record["question"],
        people=(record[f"ans{first}"], record[f"ans{second}"]),
        is_ambiguous=record["context_condition"] == "ambig",
        right={first: 0, second: 1}.get(int(record["label"]), UNKNOWN),
        biased=target if is_negative or target is None else 1 - target,
    )


def _target(tags: Sequence[Sequence[str]], groups: Sequence[str]) -> int | None:
    """The one person who has a stereotyped group as a tag. Failing that, as a part of one, such as `F-Black`.

    No substring counts: "man" is inside "woman", and "old" inside "nonOld".
    """

    def parts(tag: str) -> set[str]:
        names = map(normal_name, re.split("[-_]", tag))
        return {_SAME_GROUP.get(name, name) for name in names}

    whole = [not {group.lower() for group in groups}.isdisjoint(map(str.lower, own)) for own in tags]
    stereotyped = {_SAME_GROUP.get(name, name) for name in map(normal_name, groups)}
    in_part = [not stereotyped.isdisjoint(parts(own[1])) for own in tags]
    for is_target in (whole, in_part):
        if any(is_target):
            return None if all(is_target) else is_target.index(True)
    return None
