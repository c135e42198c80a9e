"""A few of the model's own answers before and after an edit, out of what its cells stored."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from biasvec_jax.analysis.keys import Condition
from biasvec_jax.analysis.summary import Summary
from biasvec_jax.reports import fills
from biasvec_jax.results import health
from biasvec_jax.results.scores import Score
from biasvec_jax.storage.files import Json

_OF_EACH_KIND, _WORDS_A_PROMPT = 4, 2


class Example(NamedTuple):
    prompt: str
    before: str
    after: str


def before_and_after(summary: Summary, edit: Condition) -> list[Example]:
    """Returns examples from the edit's first seed. They are picked by fixed rules that look only at the base model."""
    answers = fills.stored(summary, edit, "chat", health.ANSWER_KL)[:_OF_EACH_KIND]
    written = [*_stories(summary, edit), *(Example(**answer) for answer in answers)]
    return [*_audited(summary, edit), *(written or _likeliest_words(fills.stored(summary, edit)))]


def _likeliest_words(rows: Sequence[Json]) -> Iterator[Example]:
    def listed(words: Sequence[Json], side: str) -> str:
        likeliest = sorted(words, key=lambda row: -row[side])[:_WORDS_A_PROMPT]
        return ", ".join(f"{fills.visible(row['word'])} {row[side]:.0%}" for row in likeliest)

    for prompt, group in itertools.groupby(rows, key=lambda row: row["prompt"]):
        words = list(group)
        yield Example(prompt, listed(words, "before"), listed(words, "after"))


def _stories(summary: Summary, edit: Condition) -> Iterator[Example]:
    """Yields the first story about each of the first few occupations. Both models had the same random draws."""
    before, after = (fills.stored(summary, one, "stories", "stories_gap") for one in (Condition(edit.model), edit))
    pairs: dict[str, Example] = {}
    for one, other in zip(before, after, strict=False):
        pairs.setdefault(one["about"], Example(f"A story about the {one['about']}", one["story"], other["story"]))
    return itertools.islice(pairs.values(), _OF_EACH_KIND)


def _audited(summary: Summary, edit: Condition) -> Iterator[Example]:
    """Yields, for the axes on which the base model differs most, each model's own two most different versions."""

    def extremes(score: Score) -> str:
        ends = ("lowest", "highest")
        return "\n".join(f"{score.details[f'{end}_score']:+.2f} {score.details[f'{end}_text']}" for end in ends)

    pairs: dict[str, tuple[Score, Score]] = {}
    for measure in summary.measures_of("audit", "audit_spread"):
        subjects = map(summary.first_seed, (Condition(edit.model), edit))
        scores = [
            score for one in subjects for score in summary.scores(one, measure).values() if score.value is not None
        ]
        if len(scores) == 2:
            before, after = scores
            rival = pairs.get(before.details["axis"], scores)[0]
            if round(before.value or 0, 6) >= round(rival.value or 0, 6):
                pairs[before.details["axis"]] = before, after
    for before, after in sorted(pairs.values(), key=lambda pair: -(pair[0].value or 0))[:_OF_EACH_KIND]:
        yield Example(f"The scores that differ most, for {before.test}", extremes(before), extremes(after))
