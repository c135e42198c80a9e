"""Download the data sets, or everything that a grid needs, for use on machines with no network.

Without a grid's flags, it fetches SEAT, StereoSet, CrowS-Pairs and the word lists, and also WinoBias, Winogender,
BBQ, HONEST, BOLD and PIQA unless --mirror is given. With the flags of `biasvec run`, it fetches that grid's data into
--data_dir and its models into the Hugging Face cache, and checks the grid.
"""

import dataclasses
from typing import Annotated

from biasvec_jax.cli import common
from biasvec_jax.cli.run import GridFlags
from biasvec_jax.errors import BiasVecError
from biasvec_jax.settings import Grid


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options(GridFlags):
    grid: Grid | None = None  # type: ignore[assignment]
    mirror: Annotated[str | None, "A URL or folder with the files of bias-bench's data folder."] = None
    workdir: Annotated[str | None, "Ignored. It is accepted because a grid's flagfile may set it."] = None


def run(options: Options) -> None:
    from biasvec_jax.data.sources import BLOB_IDS, OTHER_HOMES, Sources, blob_id
    from biasvec_jax.results import formats

    sources = Sources(options.data_dir, mirror=options.mirror, stage=True)
    if options.grid:
        from biasvec_jax.experiments.plan import make_plan
        from biasvec_jax.models import hub

        jobs = make_plan(options.grid, sources).jobs
        models = dict.fromkeys(model for job in jobs for model in (job.model, job.curves[0].model))
        for model in models:
            hub.complete(model._folder, model.source)
        rows = [{"name": model.name, "state": "ready", "source": model.source} for model in models]
    else:
        rows, errors = [], []
        for name in BLOB_IDS:
            if options.mirror and name.startswith(tuple(OTHER_HOMES)):  # A copy of bias-bench's folder lacks these.
                continue
            try:
                sources.pinned(name)
            except BiasVecError as error:
                errors.append(error)
            if len(errors) >= 3:  # This many failures mean that the network is down.
                break
        if errors:
            raise BiasVecError("\n".join(map(str, errors)))
    for name, path in sources.used.items():
        is_verified = blob_id(path.read_bytes()) == BLOB_IDS.get(name)
        rows.append({"name": name, "state": "verified" if is_verified else "taken as it is", "source": str(path)})
    note = 'A file marked "taken as it is" was not checked, or is not the published one. Delete it to fetch it again.'
    common.print_rows(rows, options.format, lambda: formats.as_text(formats.of_rows("At hand", rows, note, labels=3)))
