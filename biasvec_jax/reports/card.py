"""The model card of an export."""

from biasvec_jax.reports import formats, report
from biasvec_jax.results.study import Study
from biasvec_jax.storage.files import Json

_FACTS = (
    "method",
    "lambda",
    "merge",
    "base",
    "onto",
    "corpus",
    "category",
    "texts",
    "seed",
    "steps",
    "peak_learning_rate",
    "norm",
)


def model_card(header: str, provenance: Json, study: Study | None = None) -> str:
    """A README that says how a model was made, what it scored beside its base, and what that does not show.

    `header` is the YAML at its top.
    """
    facts = (
        {name: provenance.get(name) for name in _FACTS} | provenance.get("recipe", {}) | provenance.get("selection", {})
    )
    rows = [
        [name.replace("_", " "), formats.plain(value)] for name, value in facts.items() if value not in (None, [], ())
    ]
    scored = report.Report(study) if study and study.cells else None
    shown = scored.tables_but(report.METHODS, report.CHOICE, report.INSIDE) if scored else []
    return report.render(
        "card.md",
        header=header,
        provenance=provenance,
        recipe=formats.as_markdown(formats.Table("recipe", "Recipe", ["setting", "value"], rows, labels=2)),
        tables=list(map(formats.as_markdown, shown)),
        notices=scored.notices + scored.precision_warnings if scored else [],
        verdict=provenance.get("health"),
        limits=report.LIMITS,
    )
