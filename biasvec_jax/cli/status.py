"""Show which cells of a grid are done, pending and failed."""

import dataclasses

from biasvec_jax.cli import common


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    workdir: common.Workdir
    format: common.Format = "table"


def run(options: Options) -> None:
    from biasvec_jax.reports import progress
    from biasvec_jax.results import formats
    from biasvec_jax.results.study import Study

    study = Study.load(options.workdir, stimuli=False)
    rows = progress.status_rows(study)
    counts = [{name: value for name, value in row.items() if name != "causes"} for row in rows]
    tables = [formats.of_rows(progress.headline(study), counts, labels=4), progress.failures(study)]
    common.print_rows(rows, options.format, lambda: "\n".join(formats.as_text(t) for t in tables if t.rows))
