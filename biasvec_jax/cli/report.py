"""Write a grid's report.html, results.csv, tables and figures, even if the grid is unfinished."""

import dataclasses
import logging

from biasvec_jax.cli import common
from biasvec_jax.settings import Budget, Choosing

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    workdir: common.Workdir
    budget: Budget = Budget()
    choosing: Choosing = Choosing()
    format: common.Format = "table"


def run(options: Options) -> None:
    from biasvec_jax.reports import terminal
    from biasvec_jax.reports.report import Report
    from biasvec_jax.results.study import Study

    report = Report(Study.load(options.workdir, options.budget), options.choosing, options.workdir)
    report.write()
    common.print_results(report, options.format, terminal.screen)
    if options.format != "table":
        log.info("The report is %s", report.page_path)
