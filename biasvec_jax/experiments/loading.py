"""Turns the names and objects in a grid's settings into methods and metrics."""

import inspect
import logging
from collections.abc import Mapping, Sequence
from typing import Any

from biasvec_jax.data import Sources
from biasvec_jax.errors import BiasVecError, some
from biasvec_jax.methods import METHODS, Method, random, random_like
from biasvec_jax.metrics import METRICS, CollapseCheck, Metric, Statistic, Task
from biasvec_jax.metrics.base import key_of
from biasvec_jax.metrics.collapse import OwnTextLoss
from biasvec_jax.metrics.head import HeadCheck
from biasvec_jax.results.records import MethodRecord
from biasvec_jax.settings import Grid, MethodDefaults, extensions, fields
from biasvec_jax.storage import versions
from biasvec_jax.training import Resume

log = logging.getLogger(__name__)

_RANDOM = "_random"


def load_methods(given: Sequence[Any]) -> list[Method]:
    """Each as `load_method` gives it. `NAME_random` may also stand for the control of a user's method among them."""
    named = [one for one in given if isinstance(one, str) and one.endswith(_RANDOM) and ":" not in one]
    loaded = {at: load_method(one) for at, one in enumerate(given) if one not in named}
    by_name = {method.name: method for method in loaded.values()}
    methods = [loaded.get(at) or load_method(one, by_name) for at, one in enumerate(given)]
    require_distinct_names(methods)
    return methods


def load_method(given: Any, others: Mapping[str, Method] | None = None) -> Method:
    """A method from a built-in name, from `module:attribute`, from its class, or as it is."""
    known = METHODS | dict(others or {})
    if isinstance(given, str) and given not in known and given.removesuffix(_RANDOM) in known:
        return random_like(known[given.removesuffix(_RANDOM)])
    method = extensions.instantiate(extensions.find(given, Method, METHODS))  # type: ignore[type-abstract]
    extensions.check_name(method, METHODS, is_own=not random.is_built_in(method))
    if method.categories not in ("corpus", "group_words", None):
        raise BiasVecError(
            f'`categories` of {method.name} must be "corpus", "group_words" or None, not {method.categories!r}. '
            "Choose the categories themselves with --categories."
        )
    grid_settings = versions.METHOD_SETTINGS | {flag.name for flag in fields.leaves(fields.describe(Grid))}
    taken = sorted(grid_settings & extensions.all_settings(method).keys())
    if taken:
        raise BiasVecError(f"{method.name} has a setting with the name of one of the grid's: {some(taken)}. Rename it.")
    return method


def load_metrics(grid: Grid, sources: Sources, resume: Resume | None = None) -> list[Metric]:
    """The metrics that are asked for: the built-in ones in the order of their table, and then the user's own."""
    named = [*([CollapseCheck] if grid.scoring.collapse_check else []), *grid.scoring.metrics]
    found = [extensions.find(given, Metric, METRICS) for given in named]  # type: ignore[type-abstract]
    order = list(METRICS.values())
    loaded: list[Metric] = []
    for metric in sorted(found, key=lambda metric: order.index(metric) if metric in order else len(order)):
        if isinstance(metric, Metric):
            loaded.append(extensions.without_cache(metric))  # It may have been changed since an earlier launch.
        else:
            loaded += metric.from_settings(grid, sources, resume)
    for metric in loaded:
        extensions.check_name(metric, [*METRICS, HeadCheck.name, OwnTextLoss.name], not extensions.is_built_in(metric))
        if not isinstance(metric.statistics, Sequence) or not all(isinstance(s, Statistic) for s in metric.statistics):
            raise BiasVecError(f"`statistics` of {metric.name} must be a list, as [Statistic(…)].")
    if grid.scoring.tasks and not any(isinstance(metric, Task) for metric in loaded):
        log.warning("--tasks is not used, as task is not among --metrics.")
    require_distinct_names(loaded)
    return list({key_of(metric): metric for metric in loaded}.values())


def require_distinct_names(loaded: Sequence[extensions.Extension]) -> None:
    """Refuses two classes of one name, as each would be given the other's results."""
    classes: dict[str, type] = {}
    for extension in loaded:
        other = classes.setdefault(extension.name, type(extension))
        if other is not type(extension):
            raise BiasVecError(
                f"{other.__name__} and {type(extension).__name__} are both named {extension.name}. Rename one."
            )


def require_compatible(methods: Sequence[Method], metrics: Sequence[Metric]) -> None:
    """Refuses a metric that would score a method's edit as if it were the base."""
    for method in methods:
        for metric in metrics:
            if method.intervenes_on == "log_probs" and not metric.reads_log_probs:
                raise BiasVecError(
                    f"{method.name} changes the output probabilities, which the metric {metric.name} does not read. "
                    "Score it with metrics that do, such as crows, in a launch of its own."
                )


def record_of(method: Method) -> MethodRecord:
    """The method as a store describes it."""
    parents = (base for base in type(method).__mro__ if issubclass(base, Method) and not inspect.isabstract(base))
    owners = method.control_of or [base.name for base in parents if not base.is_control][:1]
    settings = list(extensions.all_settings(method))
    return MethodRecord(method.is_control, settings, list(owners) * method.is_control, random.is_built_in(method))


def grid_of(method: Method, grid: Grid) -> Grid:
    """The grid with the method's own defaults. One that needs group words and names no category runs for gender."""
    usual = MethodDefaults(categories=("gender",)) if method.categories == "group_words" else MethodDefaults()
    return grid.completed_by(method.own_defaults or usual)
