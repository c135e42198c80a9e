"""Runs `--lambdas=auto`: turns each λ that `analysis.search` proposes into ordinary cells.

The search reads only the cells that it asked for itself, so a repeated launch takes the same path and scores nothing
twice. Whichever shard finds a method's first λ scored in every seed carries its search on.
"""

import collections
import dataclasses
import logging
from collections.abc import Iterator, Mapping, Sequence

from biasvec_jax.analysis import choice, search
from biasvec_jax.analysis.differences import Changes
from biasvec_jax.analysis.keys import Condition
from biasvec_jax.analysis.summary import Summary
from biasvec_jax.experiments.jobs import Curve
from biasvec_jax.experiments.plan import Plan
from biasvec_jax.results.cells import Subject
from biasvec_jax.results.manifest import Manifest
from biasvec_jax.results.store import Store
from biasvec_jax.results.study import Study
from biasvec_jax.settings import Budget, Choosing

log = logging.getLogger(__name__)


def rounds(
    plan: Plan, store: Store, choosing: Choosing, budget: Budget, largest: float | None
) -> Iterator[tuple[list[Manifest], list[Curve]]]:
    """Yields the cells of each further λ, which the caller must score before it asks for the next."""
    searched = {curve.key: curve for curve in plan.curves if curve.is_searched}
    if not searched:
        return
    choosing = choosing.over(store.last_choosing())
    for model in dict.fromkeys(curve.subjects[0].model for curve in searched.values()):
        of_model = {curve.key: curve.subjects for curve in plan.curves if curve.subjects[0].model == model}
        so_far = _with_subjects(plan.manifests, of_model)
        while wanted := _next_lambdas(Study.of_launches(store, so_far, budget), choosing, searched, largest):
            curves = {key: searched[key].at(lambdas) for key, lambdas in wanted.items()}
            manifests = _with_subjects(plan.manifests, {key: curve.subjects for key, curve in curves.items()})
            yield manifests, list(curves.values())
            so_far += manifests


def _next_lambdas(
    study: Study, choosing: Choosing, searched: Mapping[str, Curve], largest: float | None
) -> dict[str, list[float]]:
    """Returns the next values of λ by the key of each curve. A method's seeds and controls all get the same values."""
    summary = Summary(study)
    choosers = list(choice.choosers(Changes(summary), choosing))
    unfinished = {cell.subject.key for cell in study.cells if cell.state != "done"}
    followers = {curve: summary.controls_of(conditions[0]) for curve, conditions in summary.curves.items()}

    def subjects_of(*conditions: Condition) -> list[Subject]:
        return [subject for condition in conditions for subject in summary.conditions[condition]]

    wanted: dict[str, dict[float, None]] = collections.defaultdict(dict)
    for curve, conditions in summary.curves.items():
        tried = [Condition(curve.model), *conditions]
        first_points = [summary.curves[one][0] for one in (curve, *followers[curve])]
        if (
            subjects_of(conditions[0])[0].without_lambda.key not in searched
            or any(curve in controls for controls in followers.values())
            or any(subject.key in unfinished for subject in subjects_of(*tried, *first_points))
        ):
            continue
        chooser = next(one for one in choosers if one.covers(curve))
        trials = [search.trial_of(chooser, condition) for condition in tried]
        if (lam := search.next_lambda(trials, chooser.chance_level(curve.model), largest)) is None:
            continue
        results = (
            f"λ={one.lam:g} {one.bias:{chooser.metric.format}}{'' if one.is_healthy else ' (damaged)'}"
            for one in trials
        )
        log.info("Trying λ=%g for %s. Its bias on the choosing part so far: %s.", lam, curve.label, ", ".join(results))
        for key in (subject.without_lambda.key for subject in subjects_of(*first_points)):
            if key in searched:
                wanted[key][lam] = None
    return {key: list(lambdas) for key, lambdas in wanted.items()}


def _with_subjects(manifests: Sequence[Manifest], subjects_of: Mapping[str, Sequence[Subject]]) -> list[Manifest]:
    """Returns the manifests with these subjects for each curve, by its key, and without any other curve."""
    changed = []
    for manifest in manifests:
        keys = dict.fromkeys(subject.without_lambda.key for subject in manifest.subjects)
        if subjects := [subject for key in keys for subject in subjects_of.get(key, ())]:
            changed.append(dataclasses.replace(manifest, subjects=subjects))
    return changed
