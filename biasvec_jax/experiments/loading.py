"""Turns the names and objects in a grid into methods and metrics, with the grid's settings applied to them."""

import dataclasses
import inspect
import logging
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from biasvec_jax.data import Sources
from biasvec_jax.errors import BiasVecError, some, unknown
from biasvec_jax.methods import CONTROLS, METHODS, Method, random_like
from biasvec_jax.metrics import METRICS, CollapseCheck, Metric, Statistic, Task
from biasvec_jax.metrics.base import distinct
from biasvec_jax.metrics.collapse import OwnTextLoss
from biasvec_jax.metrics.head import HeadCheck
from biasvec_jax.models import Model
from biasvec_jax.results.records import MethodRecord
from biasvec_jax.settings import Grid, Recipe, extensions, fields, identity
from biasvec_jax.settings.fields import Flag
from biasvec_jax.training import Resume

log = logging.getLogger(__name__)

_RANDOM = "_random"


def load_methods(given: Sequence[Any]) -> list[Method]:
    """Returns a method for each built-in name, `module:attribute`, class or instance.

    A control that is given by name, such as `fair_random`, is built from the method in this list that it is a control
    for, here `fair`. If the list lacks that method, the built-in one is used.
    """
    is_control = [
        isinstance(one, str) and ":" not in one and (one in CONTROLS or one.endswith(_RANDOM)) for one in given
    ]
    loaded = {at: _found(one) for at, one in enumerate(given) if not is_control[at]}
    owners = METHODS | {method.name: method for method in loaded.values()}
    methods = [loaded.get(at) or _control(one, owners) for at, one in enumerate(given)]
    for method in methods:
        _check(method)
    require_distinct_names(methods)
    return methods


def load_method(given: Any) -> Method:
    return load_methods([given])[0]


def _found(given: Any) -> Method:
    known: Any = METHODS | dict.fromkeys(CONTROLS)  # So that the error for a typo also suggests controls.
    return extensions.instantiate(extensions.find(given, Method, known))  # type: ignore[type-abstract]


def _control(name: str, owners: Mapping[str, Any]) -> Method:
    owner, make = CONTROLS.get(name, (name.removesuffix(_RANDOM), random_like))
    return make(_found(owners.get(owner, owner)))


def _check(method: Method) -> None:
    extensions.check(method, [*METHODS, *CONTROLS])
    if isinstance(method.categories, str) or not isinstance(method.categories, Iterable | None):
        raise BiasVecError(
            f'`categories` of {method.name} must be a tuple such as ("gender",), or None, not {method.categories!r}. '
            "A method that needs group words declares the field `attribute_words: methods.GroupWords = None`."
        )
    for field in dataclasses.fields(Recipe) if method.recipe else ():
        if hasattr(method, field.name):
            log.warning(
                "%s has its own `%s`, which `point.train` does not use. To change how it trains, write "
                "`recipe = settings.Recipe(%s=…)` in its class.",
                *(method.name, field.name, field.name),
            )
    of_grid = identity.ALWAYS_RECORDED | {flag.name for flag in fields.leaves(fields.describe(Grid))}
    own = {*_own_settings(method), *(flag.name for flag in fields.leaves(extensions.flags_of(method.settings_owner)))}
    if taken := sorted(of_grid & own):
        raise BiasVecError(f"{method.name} has a setting with the name of one of the grid's: {some(taken)}. Rename it.")


def load_metrics(grid: Grid, sources: Sources, resume: Resume | None = None) -> list[Metric]:
    """Returns the grid's metrics with their data: the built-in ones in the order of `METRICS`, then the user's."""
    found = _find_metrics([*([CollapseCheck] if grid.scoring.collapse_check else []), *grid.scoring.metrics])
    order = list(METRICS.values())
    loaded: list[Metric] = []
    for metric in sorted(found, key=lambda metric: order.index(metric) if metric in order else len(order)):
        loaded += [metric] if isinstance(metric, Metric) else metric.from_settings(grid, sources, resume)
    for metric in loaded:
        extensions.check(metric, [*METRICS, HeadCheck.name, OwnTextLoss.name])
        if not isinstance(metric.statistics, Sequence) or not all(isinstance(s, Statistic) for s in metric.statistics):
            raise BiasVecError(f"`statistics` of {metric.name} must be a list, as [Statistic(…)].")
    if grid.scoring.tasks and not any(isinstance(metric, Task) for metric in loaded):
        log.warning("--tasks is not used, as task is not among --metrics.")
    require_distinct_names(loaded)
    return distinct(metric.with_values(grid.flag_values()) for metric in loaded)


def _find_metrics(given: Sequence[Any]) -> list[Any]:
    return [extensions.find(one, Metric, METRICS) for one in given]  # type: ignore[type-abstract]


def flags_of(methods: Sequence[Any], metrics: Sequence[Any], shared: bool = True) -> dict[str, Flag]:
    """Returns the flags of these methods and metrics by name. `shared` includes flags such as `--fit_epochs`."""
    owners = [*(method.settings_owner for method in load_methods(methods)), *_find_metrics(metrics)]
    flags = (flag for owner in owners for kind in {False, shared} for flag in extensions.flags_of(owner, kind))
    return {flag.name: flag for flag in fields.leaves(list(flags))}


def built_in_flags() -> dict[str, Flag]:
    """Returns the flags of every built-in method and metric. A flagfile may hold some that a launch does not use."""
    return flags_of(list(METHODS), list(METRICS))


def check_settings(grid: Grid) -> None:
    """Refuses a name in `grid.settings` that is not a flag, and warns of a flag that this launch does not use."""
    given = [name for name in ("groups", "texts", "queries") if getattr(grid.scoring, name)]
    used = flags_of(grid.methods, grid.scoring.metrics) if grid.settings or given else {}
    for name in set(given) - used.keys():
        log.warning("--%s is not used, as the launch has neither the metric audit nor the method invariance.", name)
    for name in grid.settings.keys() - used.keys():
        if name not in built_in_flags():
            raise unknown("setting", name, used)
        log.warning("--%s is not used by any method or metric of this launch.", name)


def require_distinct_names(loaded: Sequence[extensions.Extension]) -> None:
    """Refuses two classes with the same name, because their stored results would be mixed up."""
    classes: dict[str, type] = {}
    for extension in loaded:
        other = classes.setdefault(extension.name, type(extension))
        if other is not type(extension):
            raise BiasVecError(
                f"{other.__name__} and {type(extension).__name__} are both named {extension.name}. Rename one."
            )


def require_compatible(method: Method, metric: Metric, model: Model) -> None:
    """Refuses a metric that cannot run a method's edit, or that would not see it and give the base model's scores."""
    if method.intervenes_on == "log_probs" and not metric.reads_log_probs:
        cause = f"changes the output probabilities, which the metric {metric.name} does not read"
    elif metric.generates(model) and not method.can_generate:
        cause = f"cannot generate text, which the metric {metric.name} needs"
    else:
        return
    raise BiasVecError(f"{method.name} {cause}. Score it in a launch of its own, with a metric such as crows.")


def record_of(method: Method) -> MethodRecord:
    """Returns the method as a store describes it."""
    parents = (base for base in type(method).__mro__ if issubclass(base, Method) and not inspect.isabstract(base))
    owners = method.control_of or [base.name for base in parents if not base.is_control][:1]
    recorded_as = extensions.shared_names(method.settings_owner)
    control_of = list(owners) if method.is_control else []
    return MethodRecord(
        method.is_control, _own_settings(method), control_of, method.is_built_in, recorded_as, str(method.description)
    )


def _own_settings(method: Method) -> list[str]:
    shared = {flag.name for flag in fields.leaves(extensions.flags_of(method.settings_owner, shared=True))}
    return [name for name in method.recorded_settings() if name not in shared]
