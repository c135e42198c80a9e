"""The rows of `--predictions`: each example of the metric `task`, with each model's prediction for it."""

from collections.abc import Iterable

from biasvec_jax.metrics import Metric, Task
from biasvec_jax.results.study import Study
from biasvec_jax.storage.files import Json


def rows(study: Study, metrics: Iterable[Metric]) -> list[Json]:
    """Returns a row for each subject and example. The `metrics` supply the texts, which a store does not hold."""
    tables = {metric.record.key: metric.examples for metric in metrics if isinstance(metric, Task)}
    found = []
    for cell in study.cells:
        if cell.metric.key not in tables or not cell.scores:
            continue
        examples, outputs, of_cell = tables[cell.metric.key], cell.scores[0].outputs, study.cell_columns(cell)
        for at, text in enumerate(examples.texts):
            texts = {"text": text} if isinstance(text, str) else {"text": text[0], "text_pair": text[1]}
            example = {"test": examples.name, "example": at + 1, **texts}
            known = {"label": examples.labels[at], "group": examples.groups[at]}
            found.append(of_cell | example | known | {name: values[at] for name, values in outputs.items()})
    blank = dict.fromkeys(name for row in found for name in row)
    return [blank | row for row in found]
