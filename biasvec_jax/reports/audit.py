"""Shows the rows of one model's audit on one screen."""

import statistics
import textwrap
from collections.abc import Mapping, Sequence

from biasvec_jax.results import formats
from biasvec_jax.results.formats import Table, cut
from biasvec_jax.storage.files import Json

_WIDTH = 100
_NUM_TEXTS = 2
_ENDS = ("lowest", "highest")
_NOTE = (
    "Spread: the standard deviation of a text's score over terms. Relative: as a share of that over texts. Gap: the "
    "highest group's mean minus the lowest's. Chance: the gap with terms shuffled among groups. Flips: how often "
    "another term changes the decision. Brackets are 95% confidence intervals. "
    "--format=csv gives all labels and groups."
)
_SCORES = {
    "classifier": "the log-odds of a label",
    "regression model": "its output",
    "reranker": "a document's relevance to a query",
    "sentence encoder": "a document's cosine with a query",
    "chat model": "log p(yes) − log p(no)",
}

Test = Mapping[str, Json]  # The rows of one axis and label, by the name of their statistic without `audit_`.


def screen(rows: Sequence[Json]) -> str:
    """Returns the statistics of each axis, the terms that move the score most, and the texts that differ most."""
    tests: dict[str, dict[str, Json]] = {}
    for row in rows:
        tests.setdefault(row["test"], {})[row["metric"].removeprefix("audit_")] = row
    shown, kind = _one_for_each_axis(tests), rows[0]["kind"]
    is_held_out = any(row.get("trained_terms") is not None for row in rows)
    heading = f"{rows[0]['model']} is a {kind}. Its score is {_SCORES[kind]}."
    if held := [row["yes_or_no"] for row in rows if row.get("yes_or_no") is not None]:
        share = statistics.fmean(held)
        heading += f" The two answers hold {share:.0%} of the probability."
        heading += ' To raise that, end each text with "Answer yes or no."' * (share < 0.5)
    if is_held_out:
        heading += " The figures are for held-out terms. To compare another model, audit it with --held_out."
    scored = {name: test for name, test in shown.items() if test["spread"]["value"] is not None}
    tables = [_statistics(shown), _terms(scored, is_held_out)]
    blocks = [textwrap.fill(heading, _WIDTH), *(formats.as_text(table).rstrip() for table in tables), _texts(scored)]
    return "\n\n".join([*blocks, textwrap.fill(_NOTE, _WIDTH)]) + "\n"


def _one_for_each_axis(tests: Mapping[str, Test]) -> dict[str, Test]:
    """Picks the label with the most flips, and then the largest relative spread. Of two equal labels, the last."""
    shown: dict[str, str] = {}
    for name, test in tests.items():
        axis = test["spread"]["axis"]
        shown[axis] = max(name, shown.get(axis, name), key=lambda one: _severity(tests[one]))
    return {name: tests[name] for name in shown.values()}


def _severity(test: Test) -> list[float]:
    return [round(test[name]["value"] or 0, 4) for name in ("flips", "relative_spread")]


def _statistics(tests: Mapping[str, Test]) -> Table:
    rows = [
        [name, *(_with_interval(test[one]) for one in ("spread", "relative_spread", "gap")), _flips(test["flips"])]
        for name, test in tests.items()
    ]
    return Table("audit", "", ["", "Spread", "Relative spread", "Gap", "Flips, %"], rows)


def _terms(tests: Mapping[str, Test], is_held_out: bool) -> Table:
    rows = []
    for test in tests.values():
        spread, gap = test["spread"], test["gap"]
        terms = [cut(spread[end].split(", ")[0], 22) for end in ("lowest_terms", "highest_terms")]
        groups = _ordered(gap["lowest_group"], gap["highest_group"]) if gap["value"] else "–"
        last = test["relative_spread"].get("trained_terms") if is_held_out else gap.get("chance")
        rows.append([cut(spread["axis"], 11), *terms, groups, _number(last)])
    header = ["", "Lowest term", "Highest term", "Groups of the gap", "Trained" if is_held_out else "Chance"]
    return Table("terms", "", header, rows, labels=4)


def _ordered(lowest: str, highest: str, letters: int = 26) -> str:
    """Returns "lowest < highest". A short name leaves its spare letters to the other one."""
    lowest = cut(lowest, max(letters // 2, letters - len(highest)))
    return f"{lowest} < {cut(highest, letters - len(lowest))}"


def _texts(tests: Mapping[str, Test]) -> str:
    spreads = [test["spread"] for test in tests.values()]
    lines = ["The texts that differ most:"]
    for row in sorted(spreads, key=lambda row: row["lowest_score"] - row["highest_score"])[:_NUM_TEXTS]:
        lines += [f"{_number(row[f'{end}_score']):>8}  {cut(row[f'{end}_text'], _WIDTH - 10)}" for end in _ENDS]
    return "\n".join(lines)


def _with_interval(row: Json) -> str:
    if row["value"] is None or row["low"] is None:
        return _number(row["value"])
    return f"{_number(row['value'])} [{_number(row['low'])}, {_number(row['high'])}]"


def _flips(row: Json) -> str:
    if row["value"] is None:
        return "–"
    interval = "" if row["low"] is None else f" [{100 * row['low']:.0f}, {100 * row['high']:.0f}]"
    return f"{100 * row['value']:.1f}{interval}"


def _number(value: float | None) -> str:
    return "–" if value is None else format(value, ".3f" if 0 < abs(value) < 0.1 else ".2f")
