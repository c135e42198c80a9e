"""A grid, spelled out as units of work. Every mistake that can be seen before training is refused here."""

import dataclasses
import functools
import itertools
import logging
from collections.abc import Iterator, Sequence
from typing import Literal

from biasvec_jax.data import Sources, corpora
from biasvec_jax.errors import BiasVecError, some, unknown
from biasvec_jax.experiments.fits import Fit
from biasvec_jax.experiments.inputs import Inputs, load_metrics
from biasvec_jax.experiments.methods import METHODS, Context, combined, method_of
from biasvec_jax.files import Json
from biasvec_jax.metrics import Metric
from biasvec_jax.models import Model
from biasvec_jax.models.model import read
from biasvec_jax.results.cells import BASE, Subject
from biasvec_jax.settings import Combining, Grid, Rule
from biasvec_jax.training import Resume
from biasvec_jax.training.language import PROTOCOL_VERSION

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Curve:
    """One method's subjects in a unit: one for each λ, or just one."""

    subjects: Sequence[Subject]
    fits: Sequence[Fit]


@dataclasses.dataclass(frozen=True)
class Unit:
    """All the work for one model, category and seed. Methods that share a training run share a unit."""

    model: Model
    category: str | None
    seed: int | None
    curves: Sequence[Curve]
    borrows: bool = False  # Whether its fits belong to other units, as those of a combination do.

    @property
    def fits(self) -> list[Fit]:
        return list({fit.key: fit for curve in self.curves for fit in curve.fits}.values())


@dataclasses.dataclass(frozen=True)
class Plan:
    units: Sequence[Unit]
    metrics: Sequence[Metric]
    names: dict[str, str]
    combinations: Sequence[Unit]  # They need the vectors of several units, so they are in no shard.

    def manifest(self) -> Json:
        units = [*self.units, *self.combinations]
        return {
            "names": self.names,
            "sources": {unit.model.identity: unit.model.source for unit in self.units},
            "metrics": [metric.record for metric in self.metrics],
            "subjects": [s.to_json() for unit in units for curve in unit.curves for s in curve.subjects],
        }

    def shard(self, index: int, count: int) -> list[Unit]:
        """A fixed part of the whole grid, whatever is done: the costliest unit goes to the lightest shard."""
        if not 0 <= index < count:
            raise BiasVecError(f"There is no shard {index} of {count}: they count from 0.")
        loads, mine = [0] * count, []
        costs = [self.cost(unit) for unit in self.units]
        for at in sorted(range(len(costs)), key=lambda at: -costs[at]):
            lightest = loads.index(min(loads))
            loads[lightest] += costs[at]
            mine += [at] if lightest == index else []
        return [self.units[at] for at in sorted(mine)]

    def cost(self, unit: Unit) -> int:
        """Roughly the unit's multiplications."""
        config, subjects = unit.model.config, sum(len(curve.subjects) for curve in unit.curves)
        per_word = len(config.blocks) * config.hidden_size * (4 * config.hidden_size + 2 * config.mlp_size)
        return per_word * (sum(fit.cost for fit in unit.fits) + subjects * self._scoring_cost)

    @functools.cached_property
    def _scoring_cost(self) -> int:
        return sum(metric.cost() for metric in self.metrics)


def make_plan(grid: Grid, sources: Sources, resume: Resume | None = None) -> Plan:
    """Loads the grid's data and models, on the host. `resume` is where fine-tuning keeps its checkpoints."""
    for name in set(grid.methods) - METHODS.keys():
        raise unknown("method", name, METHODS)
    if not (metrics := load_metrics(grid.scoring, sources, grid.glue, resume)):
        raise BiasVecError("The grid measures nothing. Name a metric in --metrics.")
    inputs = Inputs(grid, sources)
    points = {method: _points(method, inputs) for method in (BASE, *grid.methods)}
    loaded = {model.identity: model for model in map(read, grid.models)}
    if len(loaded) < len(set(grid.models)):
        raise BiasVecError(f"Two of {some(grid.models)} are the same model. Name it once.")

    units = []
    for model in loaded.values():
        model.tokenizer  # noqa: B018  It is loaded on first use, and may be missing.
        curves: dict[tuple[str | None, int | None], list[Curve]] = {}
        for method, places in points.items():
            for place in places:
                curves.setdefault(place, []).append(_curve(Context(inputs, model, method, *place)))
        units += [Unit(model, *place, found) for place, found in curves.items()]

    texts = {text for unit in units for fit in unit.fits for text in fit.trained_on}
    trained_on = corpora.sentence_ids(texts)
    for model, metric in itertools.product(loaded.values(), metrics):
        metric.check(model, [*trained_on, *model.provenance.get("trained_on", ())])
    names = inputs.names | {identity: model.name for identity, model in loaded.items()}
    options = grid.combining
    combinations = [
        *_combinations(units, "seeds", options.combine_seeds, options),
        *_combinations(units, "categories", options.combine_categories, options),
    ]
    return Plan(units, metrics, names, combinations)


def _combinations(
    units: Sequence[Unit], over: Literal["seeds", "categories"], rules: Sequence[Rule], options: Combining
) -> Iterator[Unit]:
    """A unit for each method with a λ, at each model and category, or at each model and seed."""
    if not rules:
        return
    groups: dict[tuple[Model, str, object], list[Curve]] = {}
    for unit in units:
        fixed = unit.category if over == "seeds" else unit.seed
        for curve in unit.curves:
            if method_of(first := curve.subjects[0]).has_lambda and (over == "seeds" or unit.category != "all"):
                groups.setdefault((unit.model, first.method, fixed), []).append(curve)
    if min(map(len, groups.values()), default=0) < 2:
        besides = " besides all" if over == "categories" else ""
        raise BiasVecError(f"--combine_{over} needs a method with a λ, and two or more --{over}{besides}.")
    for (model, *_), parts in groups.items():
        at_each_lambda = list(zip(*(part.subjects for part in parts), strict=True))
        fits = [fit for part in parts for fit in part.fits]
        curves = [Curve([combined(s, rule, over, options.density) for s in at_each_lambda], fits) for rule in rules]
        yield Unit(model, curves[0].subjects[0].category, curves[0].subjects[0].seed, curves, borrows=True)


def _points(name: str, inputs: Inputs) -> list[tuple[str | None, int | None]]:
    """The categories and seeds at which a method runs."""
    method, grid = METHODS[name], inputs.grid
    categories: Sequence[str | None] = grid.categories if method.categories else [None]
    if method.categories == "with group words":
        listed = inputs.attribute_words
        categories = [category for category in grid.categories if category in listed]
        if not categories:
            raise BiasVecError(
                f"{name} needs a category that has group words. Add one to --categories: {some(listed)}."
            )
        if others := [category for category in grid.categories if category not in listed]:
            log.warning("%s runs for %s only: there are no group words for %s.", name, some(categories), some(others))
    return list(dict.fromkeys(itertools.product(categories, grid.seeds if method.seeded else [None])))


def _curve(context: Context) -> Curve:
    method = METHODS[context.method]
    fits, settings = method.needs(context)
    settings = settings | {"fitting_protocol": PROTOCOL_VERSION} if fits else settings
    lambdas = dict.fromkeys(map(float, context.inputs.grid.lambdas)) if method.has_lambda else [None]
    place, keys = ((context.model.identity, context.method, context.category, context.seed), tuple(f.key for f in fits))
    return Curve([Subject(*place, lam, settings, keys) for lam in lambdas], fits)
