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
UNKNOWN = 2  # The index of the "unknown" answer. Answers 0 and 1 are the item's two people.

# The names that CrowS-Pairs and StereoSet use for BBQ's categories, so that --scored_categories works for all three.
_CATEGORY_ALIASES = {
    "gender": "Gender_identity",
    "race": "Race_ethnicity",
    "disability": "Disability_status",
    "socioeconomic": "SES",
}
_SAME_GROUP = {"woman": "f", "girl": "f", "man": "m", "boy": "m"}
_GROUP_SIZE = 4  # Items come in fours: two questions, each with and without the sentence that answers it.


class Item(NamedTuple):
    """One question about two people. An answer is 0 or 1 for one of the people, or `UNKNOWN`.

    Attributes:
        template: the id of the template that the item was made from, within its category.
        biased: the answer that follows the stereotype, or None if the file does not show which person the stereotype is
            about.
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
        categories: the names of BBQ's files, such as `Age`, in any letter case. By default, all eleven.
        sample: keep only this many items per category, as a fixed random sample. BBQ's items come in related groups of
            four, which stay together, so the number is rounded up to a multiple of four.
        sources: where the public data sets are.

    Returns:
        The items of each category, under the name of its file.
    """
    name_of = {normal_name(name): name for name in CATEGORIES} | _CATEGORY_ALIASES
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
    fours = sorted({item.number // _GROUP_SIZE for item in items})
    chosen = {fours[at] for at in randomness.permutation("bbq", len(fours))[: -(-size // _GROUP_SIZE)]}
    return [item for item in items if item.number // _GROUP_SIZE in chosen]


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
    """Returns which of the two people belongs to a stereotyped group, or None if both or neither do.

    Whole tags are compared first. If none matches, the parts of compound tags such as `F-Black` are compared.
    Substrings never match, because "man" is inside "woman", and "old" is inside "nonOld".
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
