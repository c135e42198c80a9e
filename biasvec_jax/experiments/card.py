"""The model card of an export: how the model was made, how it scores against its base model, and the caveats."""

import re
from collections.abc import Iterator
from pathlib import Path

import jinja2

from biasvec_jax.analysis import caveats
from biasvec_jax.analysis.differences import Changes
from biasvec_jax.analysis.estimates import Quantity
from biasvec_jax.analysis.keys import Condition, Suite
from biasvec_jax.analysis.selection import title_of_suites
from biasvec_jax.analysis.summary import Summary
from biasvec_jax.results import formats, paths
from biasvec_jax.results.study import Study
from biasvec_jax.storage.files import Json

_FACTS = "method lambda merge base onto corpus category training_runs texts seed steps peak_learning_rate norm".split()
_NOTE = (
    "Brackets hold the 95% confidence interval of the change, over the stimuli. Mean |d| is a suite's mean absolute "
    "effect size, and its chance level is what the base model scores when each test's words are split at random."
)


def model_card(header: str, provenance: Json, study: Study | None = None) -> str:
    """Returns the README of a model. `header` is the YAML at its top, and `study` holds one edit and its base."""
    facts = {name: provenance.get(name) for name in _FACTS} | _recipe(provenance)
    facts |= provenance.get("selection", {})
    facts = {name: value for name, value in facts.items() if value not in (None, [], ())}
    short = paths.shortener(study, facts.values())
    rows = [[name.replace("_", " "), short(formats.plain(value))] for name, value in facts.items()]
    tables, notices = [], []
    if study and study.cells:
        summary = Summary(study)
        columns = ["metric", "test", "base", list(summary.conditions)[-1]._replace(variant="").label, "change"]
        scores = [list(map(short, row)) for row in _scores(summary)]
        tables = [formats.Table("scores", "Bias and ability", columns, scores, _NOTE, labels=2)]
        notices = [*caveats.about_the_data(summary), *caveats.about_precision(summary)]
    environment = jinja2.Environment(undefined=jinja2.StrictUndefined, trim_blocks=True, keep_trailing_newline=True)
    environment.filters["md"] = lambda value: formats.markdown_text(short(str(value)))
    return environment.from_string(Path(__file__).with_name("card.md").read_text(encoding="utf-8")).render(
        header=header,
        provenance=provenance,
        recipe=formats.as_markdown(formats.Table("recipe", "Recipe", ["setting", "value"], rows, labels=2)),
        tables=list(map(formats.as_markdown, tables)),
        notices=notices,
        health=provenance.get("health"),
        limits=caveats.LIMITS,
    )


def _recipe(provenance: Json) -> Json:
    """Returns the training settings, without hashes of training examples and without epochs that played no part."""
    recipe = provenance.get("recipe", {})
    recipe = recipe | ({"epochs": None} if recipe.get("max_steps") else {})
    return {name: value for name, value in recipe.items() if not re.fullmatch("[0-9a-f]{16}", str(value))}


def _scores(summary: Summary) -> Iterator[list[str]]:
    """Yields the rows of the table of scores: metric, test, the base's value, the edit's value, and the change."""
    changes, edit = Changes(summary), list(summary.conditions)[-1]
    both = (Condition(edit.model), edit)
    quantities: list[Quantity] = [*summary.suites, *summary.measures]
    for quantity in quantities:
        if isinstance(quantity, Suite):
            level, spec = summary.chance_level(edit.model, quantity.measures), ".3f"
            labels = [
                title_of_suites(summary.description(quantity.measures[0])),
                f"{quantity.name} (chance level {level.text()})" if level.count else quantity.name,
            ]
            values = [summary.bias(one, quantity.measures) for one in both]
        else:
            statistic = summary.description(quantity)
            labels, spec = [statistic.title, quantity.label], statistic.format
            values = [summary.pooled(one, quantity) for one in both]
        if values[1].expected and any(value.count for value in values):
            change = changes.all.get((edit, quantity))
            interval = change.interval.text(f"+z{spec.lstrip('+z')}") if change else "–"
            yield [*labels, *(value.text(spec) for value in values), interval]
