"""Expands a grid into curves and jobs. Every mistake that can be detected before training is refused here."""

import collections
import dataclasses
import functools
import itertools
import logging
from collections.abc import Iterator, Sequence
from typing import cast

from biasvec_jax.data import Sources, language, overlap
from biasvec_jax.errors import BiasVecError, some
from biasvec_jax.experiments import jobs, loading, sweeps
from biasvec_jax.experiments.health_checks import HealthChecks, HealthCorpus
from biasvec_jax.experiments.jobs import Curve, Job
from biasvec_jax.methods import Fit, Method, Point
from biasvec_jax.methods.inputs import Inputs
from biasvec_jax.metrics import Metric
from biasvec_jax.metrics.base import distinct
from biasvec_jax.models import Model
from biasvec_jax.models.model import digests_of_heads, read
from biasvec_jax.results.cells import BASE, Combination, Subject
from biasvec_jax.results.manifest import Manifest
from biasvec_jax.results.store import Store
from biasvec_jax.settings import Grid, extensions
from biasvec_jax.settings.checks import require_lambdas, require_some
from biasvec_jax.storage import files
from biasvec_jax.storage.files import Json
from biasvec_jax.training import Resume, low_rank
from biasvec_jax.training.language import PROTOCOL_VERSION
from biasvec_jax.vectors import filters, fine_tuned

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Plan:
    """All the work of a grid, whether or not it is already done.

    Attributes:
        jobs: independent jobs, which are divided among the shards.
        combinations: jobs that combine the vectors of several other jobs, and so belong to no shard.
        manifests: the planned cells. Each point of the sweep has a manifest for each set of subjects that share some
            metrics.
    """

    jobs: Sequence[Job]
    combinations: Sequence[Job]
    manifests: Sequence[Manifest]

    @property
    def curves(self) -> list[Curve]:
        return [curve for job in (*self.jobs, *self.combinations) for curve in job.curves]


@dataclasses.dataclass
class _SweepPoint:
    """The grid at one value of each swept setting. `make_plan` fills in the `curves`."""

    values: Json
    grid: Grid
    methods: Sequence[Method]
    metrics: Sequence[Metric]
    curves: Sequence[Curve] = ()

    @property
    def metric_keys(self) -> set[str]:
        return {key for curve in self.curves for key in curve.metric_keys}


def make_plan(grid: Grid, sources: Sources, resume: Resume | None = None) -> Plan:
    """Loads the grid's data, and opens its models. `resume` is where fine-tuning keeps its checkpoints."""
    inputs, sweep = Inputs(sources), _sweep_points(grid, sources, resume)
    places = [[_places(method, at.grid, inputs) for method in at.methods] for at in sweep]
    models, read_fine_tuned = _read_models(grid.models), functools.cache(_read_fine_tuned)

    for at, own_places in zip(sweep, places, strict=True):
        curves = [
            _curve(Point(method, model, category, seed, inputs), at.grid, at.metrics)
            for model in models
            for method, method_places in zip(at.methods, own_places, strict=True)
            for category, seed in method_places
        ]
        at.curves = [*curves, *_combinations(curves, at.grid)]
        if at.grid.onto:
            at.curves = [curve.onto(read_fine_tuned(at.grid.onto, *models)) for curve in at.curves]
    _complete_metrics(sweep, inputs, sources)
    _require_that_each_axis_matters(sweep)
    all_curves = jobs.merged(curve for at in sweep for curve in at.curves)

    scored = list(dict.fromkeys(curve.model for curve in all_curves))
    known = {model.identity: model for model in (*models, *scored)}
    names = inputs.names | {identity: model.name for identity, model in known.items()}
    labels = _metric_labels(sweep)
    manifests = [
        Manifest(
            subjects=subjects,
            metrics=[dataclasses.replace(metric.record, labels=labels[metric.record.key]) for metric in metrics],
            names=names,
            sources={identity: model.source for identity, model in known.items()},
            methods={method.name: loading.record_of(method) for method in at.methods},
            swept=list(at.values),
            heads=digests_of_heads(scored),
        )
        for at in sweep
        for subjects, metrics in jobs.rectangles(at.curves)
    ]
    plain = jobs.sharing_fits([curve for curve in all_curves if not curve.is_combination])
    plain.sort(key=lambda job: scored.index(job.curves[0].model))  # So each model is moved to the devices once.
    return Plan(plain, [Job([curve]) for curve in all_curves if curve.is_combination], manifests)


def require_same_heads(plan: Plan, store: Store) -> None:
    """Refuses a model that differs from one in the store only in its trained head or sentence-transformers modules.

    A model's identity does not cover those, so the model would be given the other model's results.
    """
    planned = plan.manifests[0]
    for launch in store.intact_launches() if planned.heads else ():
        for model, digest in planned.heads.items():
            if launch.heads.get(model, digest) != digest:
                raise BiasVecError(
                    f"{planned.names[model]} has the encoder of {launch.names[model]} in {store.root}, but another "
                    "head or other sentence-transformers modules. Use another workdir for it."
                )


def _sweep_points(grid: Grid, sources: Sources, resume: Resume | None) -> list[_SweepPoint]:
    loading.check_settings(grid)
    methods = loading.load_methods([BASE, *grid.methods])
    loaded: list[tuple[object, list[Metric]]] = []

    def metrics_of(grid: Grid) -> list[Metric]:
        """Loads the metrics. Points that differ only in training settings share them, so the data is read once."""
        of_metrics = loading.flags_of((), grid.scoring.metrics)
        values = {name: value for name, value in grid.settings.items() if name in of_metrics}
        wanted = (grid.scoring, grid.glue, grid.attribute_words, values)
        if not any(settings == wanted for settings, _ in loaded):
            loaded.append((wanted, loading.load_metrics(grid, sources, resume)))
        return next(metrics for settings, metrics in loaded if settings == wanted)

    points = []
    for values in sweeps.points(grid):
        there = sweeps.grid_at(grid, values)
        at = _SweepPoint(values, there, [one.with_values(there.flag_values()) for one in methods], metrics_of(there))
        if not at.metrics:
            raise BiasVecError("The grid measures nothing. Name a metric in --metrics.")
        points.append(at)
    return points


def _read_models(names: Sequence[str]) -> list[Model]:
    models = {model.identity: model for model in map(read, names)}
    if len(models) < len(set(names)):
        raise BiasVecError(f"Two of {some(names)} have the same encoder and tokenizer. Name only one.")
    for model in models.values():
        model.tokenizer  # noqa: B018  Load it now, so that a missing tokenizer is reported before training.
    return list(models.values())


def _read_fine_tuned(name: str, *bases: Model) -> Model:
    (model,) = _read_models([name])
    for base in bases:
        fine_tuned.check(base, model)
    return model


def _places(method: Method, grid: Grid, inputs: Inputs) -> list[tuple[str | None, int | None]]:
    """Returns the categories and seeds at which a method runs."""
    require_some(**{f"{method.name}_categories": method.categories, f"{method.name}_lambdas": method.lambdas})
    asked = [None] if method.categories is None else [category.lower() for category in method.categories]
    categories: Sequence[str | None] = asked
    if method.categories and "attribute_words" in extensions.fields_of(method.settings_owner):
        listed = inputs.get(method.settings_owner, "attribute_words").content
        categories = [category for category in asked if category in listed]
        others = [category for category in asked if category not in listed]
        if not categories:
            raise BiasVecError(
                f"{method.name} needs a category that has group words. Add one to --categories: {some(listed)}."
            )
        if others:
            log.warning(
                "%s runs for %s only: there are no group words for %s.", method.name, some(categories), some(others)
            )
    return list(dict.fromkeys(itertools.product(categories, grid.seeds if method.seeded else [None])))


def _curve(point: Point, grid: Grid, metrics: Sequence[Metric]) -> Curve:
    method, model = point.method, point.model
    fits = method.fits(point)
    if not isinstance(fits, Sequence) or not all(isinstance(fit, Fit) for fit in fits):
        raise BiasVecError(f"`fits` of {method.name} must return a list, as [point.train()], and not {fits!r:.80}.")

    settings = point.settings if fits else method.recorded_settings()  # Without fits, the data is irrelevant.
    lambdas: Sequence[float | None] = [None]
    if method.has_lambda:
        lambdas = list(dict.fromkeys(map(float, cast(Sequence[float], method.lambdas))))
        require_lambdas(*lambdas)
        where = filters.from_selection(grid.selection, model.params)  # Raises if the selection matches nothing.
        is_low_rank = any(fit.run and fit.run.recipe.lora_rank for fit in fits)
        if is_low_rank and not any(map((where & low_rank.ADAPTED).accepts, filters.leaves(model.params))):
            raise BiasVecError("--lora_rank trains only the layers' kernels, and the selection keeps none of them.")
        settings |= grid.selection.decisive() | {"norm": grid.combining.norm}
    if fits:
        settings["fitting_protocol"] = PROTOCOL_VERSION

    keys = tuple(fit.key for fit in fits)
    subjects = [
        Subject(model.identity, method.name, point.category, point.seed, lam, settings, keys) for lam in lambdas
    ]
    has_own_lambdas = f"{method.settings_owner.name}_lambdas" in grid.settings
    is_searched = grid.searches_for_lambda and method.has_lambda and not has_own_lambdas
    return Curve(model, method, [one.merged_by(grid.merge) for one in subjects], fits, metrics, is_searched=is_searched)


def _combinations(curves: Sequence[Curve], grid: Grid) -> Iterator[Curve]:
    """For each rule, yields curves that combine a method's seeds in each category, or its categories for each seed."""
    options = grid.combining
    combinations = [Combination(rule, "seeds") for rule in options.combine_seeds]
    combinations += [Combination(rule, "categories") for rule in options.combine_categories]
    for combination in combinations:
        groups: dict[tuple[object, ...], list[Curve]] = collections.defaultdict(list)
        for curve in curves:
            first = curve.subjects[0]
            if not curve.method.has_lambda or not curve.fits:
                continue
            if combination.over == "seeds":
                groups[first.model, curve.method.name, _own(curve), first.category].append(curve)
            elif first.category != "all":
                groups[first.model, curve.method.name, _own(curve), first.seed].append(curve)
        if min(map(len, groups.values()), default=0) < 2:
            over, besides = combination.over, " besides all" if combination.over == "categories" else ""
            raise BiasVecError(f"--combine_{over} needs a method with a λ, and two or more --{over}{besides}.")
        for parts in groups.values():
            at_each_lambda = zip(*(part.subjects for part in parts), strict=True)
            subjects = [_combined(together, combination, options.density) for together in at_each_lambda]
            yield dataclasses.replace(parts[0], subjects=subjects, fits=[fit for part in parts for fit in part.fits])


def _own(curve: Curve) -> str:
    """Hashes the method's settings, to tell two instances apart. Data is left out, as it can depend on the category."""
    return files.digest(curve.method.recorded_settings())


def _combined(parts: Sequence[Subject], combination: Combination, density: float) -> Subject:
    """Returns the subject whose vector combines the vectors of `parts`, which differ in seed or in category."""
    first, categories = parts[0], [str(part.category) for part in parts]
    over_seeds = combination.over == "seeds"
    settings: Json = {f"combined_{combination.over}": [part.seed for part in parts] if over_seeds else categories}
    if combination.rule in ("ties", "dare"):
        settings["density"] = density
    return dataclasses.replace(
        first,
        combination=combination,
        category=first.category if over_seeds else "+".join(categories),
        seed=None if over_seeds else first.seed,
        settings=first.settings | settings,
        fits=tuple(key for part in parts for key in part.fits),
    )


def _complete_metrics(sweep: Sequence[_SweepPoint], inputs: Inputs, sources: Sources) -> None:
    """Runs each metric's `check` and `for_model`, and updates the curves with the results and the health checks."""
    curves = [curve for at in sweep for curve in at.curves]
    fits = {fit.key: fit for curve in curves for fit in curve.fits}
    trained_on = overlap.training_hashes(text for fit in fits.values() for text in fit.trained_on)
    is_english = all(language.is_english(fit.trained_on) for fit in fits.values())
    asked = distinct(metric for at in sweep for metric in at.metrics)
    for_model = {}
    for model, metric in itertools.product(dict.fromkeys(curve.model for curve in curves), asked):
        metric.check(model, [*trained_on, *model.provenance.get("trained_on", ())])
        for_model[model, metric.record.key] = metric.for_model(model)

    # A model that was trained or edited before has seen that text too, so it cannot show the model's health.
    seen = {*trained_on, *(text for model, _ in for_model for text in model.provenance.get("trained_on", ()))}

    @functools.cache
    def checks(named: str | None) -> HealthChecks:
        return HealthChecks(asked, inputs.corpora, seen, is_english, HealthCorpus.named(named, sources))

    def adapted(curve: Curve) -> Curve:
        for metric in curve.metrics:
            loading.require_compatible(curve.method, metric, curve.model)
        return dataclasses.replace(curve, metrics=[for_model[curve.model, one.record.key] for one in curve.metrics])

    for at in sweep:
        at.curves = checks(at.grid.scoring.health_corpus).added_to(list(map(adapted, at.curves)))


def _require_that_each_axis_matters(sweep: Sequence[_SweepPoint]) -> None:
    """Refuses a swept setting whose values all give the same cells, because its result column would be empty."""
    for name in sweep[0].values:
        keys_by_value: dict[object, set[str]] = collections.defaultdict(set)
        for at in sweep:
            keys_by_value[at.values[name]].update(at.metric_keys, (curve.subjects[0].key for curve in at.curves))
        first, *others = keys_by_value.values()
        if others and all(keys == first for keys in others):
            raise BiasVecError(f"--sweep varies {name}, which changes no result of this grid's methods and metrics.")


def _metric_labels(sweep: Sequence[_SweepPoint]) -> dict[str, Json]:
    """Returns, for each metric's key, the swept settings that the metric depends on, and their values.

    A metric depends on a setting if the sweep has several values of it, but the key occurs with only one.
    """
    points_of = collections.defaultdict(list)
    for at in sweep:
        for key in at.metric_keys:
            points_of[key].append(at)

    def varies(name: str, points: Sequence[_SweepPoint]) -> bool:
        return len({at.values[name] for at in points}) > 1

    varied = [name for name in sweep[0].values if varies(name, sweep)]
    return {
        key: {name: points[0].values[name] for name in varied if not varies(name, points)}
        for key, points in points_of.items()
    }
