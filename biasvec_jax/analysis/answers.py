"""`changes` and `choose`, which return a report's conclusions as data."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, cast

from biasvec_jax.analysis import choice, differences
from biasvec_jax.analysis.summary import Summary
from biasvec_jax.analysis.verdicts import Verdict, all_verdicts
from biasvec_jax.results.study import Study
from biasvec_jax.settings import Budget, Choosing
from biasvec_jax.storage.files import StrPath

if TYPE_CHECKING:
    import pandas


def changes(workdir: "StrPath | pandas.DataFrame", budget: Budget | None = None) -> "pandas.DataFrame":
    """Returns each edit's change from its base model, with a 95% confidence interval over seeds and stimuli.

    Args:
        workdir: the folder of a finished or unfinished grid, or the DataFrame that `experiments.evaluate` returned.
        budget: the limits that decide the `health` column. The default is `Budget()`.

    Returns:
        The rows of `changes.csv`: one for each model, method, category, λ, variant, metric and test. `base` is the base
        model's score, and `change` is the edited model's score minus `base`. `low` and `high` are the ends of the
        confidence interval of `change`.

    Example:
        analysis.changes("runs/mine").query("metric == 'seat_mean_abs' and high < 0")
    """
    import pandas  # Slow to import, and `biasvec status` does not need it.

    frame = pandas.DataFrame(_changes(workdir, budget).rows(), columns=differences.COLUMNS)
    return frame.astype(dict.fromkeys(("lambda", "base", "change", "low", "high"), float))


def choose(
    workdir: "StrPath | pandas.DataFrame",
    budget: Budget | None = None,
    choose_tests: Sequence[str] = (),
    *,
    choose_by: str | None = None,
    choose_per_category: bool | None = None,
) -> list[Verdict]:
    """Chooses the edit to use, as a report does.

    Args:
        workdir: the folder of a finished or unfinished grid, or the DataFrame that `experiments.evaluate` returned.
        budget: how much ability an edit may cost. The default is `Budget()`.
        choose_tests, choose_by, choose_per_category: the fields of `settings.Choosing`.

    Returns:
        A verdict for each model, or for each model and category if several categories were trained.

    Example:
        for verdict in analysis.choose("runs/mine"):
            if verdict.qualifies:
                print(verdict.method, verdict.lam, verdict.change)
    """
    choosing = Choosing(
        choose_tests=cast(tuple[str, ...], choose_tests), choose_by=choose_by, choose_per_category=choose_per_category
    )
    return [verdict for _, verdict in all_verdicts(list(choice.choosers(_changes(workdir, budget), choosing)))]


def _changes(source: "StrPath | pandas.DataFrame", budget: Budget | None) -> differences.Changes:
    return differences.Changes(Summary(Study.of(source, budget)))
