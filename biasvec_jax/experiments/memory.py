"""Estimates how much memory a launch needs on each device, from the programs that XLA compiles for it.

The training step and the metrics' forward passes are compiled as in a real launch. Nothing is run, and no weights are
copied to a device.
"""

import contextlib
import dataclasses
import functools
import logging
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from biasvec_jax import tuning
from biasvec_jax.errors import some
from biasvec_jax.experiments.jobs import FITS_AT_HAND, Job, metrics_of
from biasvec_jax.metrics import Glue, Metric
from biasvec_jax.metrics.base import scorer_of
from biasvec_jax.models import Model
from biasvec_jax.runtime import devices, gpus
from biasvec_jax.settings.choices import Gpu
from biasvec_jax.storage import tensors
from biasvec_jax.storage.files import Json
from biasvec_jax.storage.tensors import Params
from biasvec_jax.training import loop, low_rank, step
from biasvec_jax.training.batches import Batches
from biasvec_jax.training.problem import Problem
from biasvec_jax.vectors import Vector

log = logging.getLogger(__name__)

_LARGEST_SHARE = 0.95  # The most of a GPU's memory that JAX can be given. CUDA's libraries need the rest.


class Need(NamedTuple):
    """The bytes that one piece of work takes on each device.

    Attributes:
        work: what messages call the work, such as "Training".
        weights: the bytes of everything shaped like the weights: the base model, vectors, gradients and the optimiser's
            state.
        activations: all other bytes. They grow with the batch size.
        accumulate_flag: the flag that sets the number of gradient accumulation steps. It is None for scoring.
        accumulate: the current value of that flag.
    """

    work: str
    weights: int
    activations: int
    accumulate_flag: str | None = None
    accumulate: int = 1

    @property
    def total(self) -> int:
        return self.weights + self.activations

    def beside(self, other_weights: int) -> "Need":
        return self._replace(weights=self.weights + other_weights)


def start_for(gpu: Gpu | None) -> None:
    """Sets JAX up to compile for `gpu`, or for as many devices as `--fsdp` needs. Call it before JAX's first use."""
    if gpu:
        jax.config.update("jax_platforms", "cpu")
    fsdp, is_chosen = tuning.execution_as_given().fsdp, jax.config.jax_num_cpu_devices > 0  # type: ignore[attr-defined]
    if fsdp > 1 and (gpu or not is_chosen):
        with contextlib.suppress(RuntimeError):  # JAX has already started. The mesh will report missing devices.
            jax.config.update("jax_num_cpu_devices", fsdp)


@contextlib.contextmanager
def compiling_for(gpu: Gpu | None) -> Iterator[None]:
    """Within this block, programs are compiled but not run: for `--fsdp` GPUs of that kind, or the local devices."""
    execution = tuning.execution_as_given()
    if gpu:
        execution = dataclasses.replace(execution, tuned_for=execution.tuned_for or "accelerator")
    with tuning.using(execution), devices.dry_run(gpus.compile_only(gpu, execution.fsdp) if gpu else None):
        yield


def columns(need: Need, gpu: Gpu | None) -> Json:
    """Returns the columns that a dry run prints. If the device's memory is known, they say whether the work fits."""
    estimate = {"estimated_gb_per_device": _gigabytes(need.total)}
    if gpu:
        available = gpus.SPECS[gpu].device_memory_size * gpus.memory_share()
    elif not (available := (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit", 0)):
        return estimate
    fits = need.total <= available
    verdict = {"fits_in_memory": fits, "advice": None if fits else _advice(need, available)}
    return estimate | {"available_gb_per_device": _gigabytes(available)} | verdict


def _advice(need: Need, available: float) -> str:
    """Suggests flags that reduce the memory. The suggested values are guesses, to be checked with another dry run."""
    execution, cures = tuning.execution(), []
    if need.total <= available / gpus.memory_share() * _LARGEST_SHARE:
        cures.append(f"set XLA_CLIENT_MEM_FRACTION={_LARGEST_SHARE}")
    room = available - need.weights
    if need.accumulate_flag and room > 0.2 * available:
        parts = need.accumulate * _power_of_two_from(need.activations / room)
        cures.append(f"pass --{need.accumulate_flag}={parts}" + ("" if execution.goes_by_layer else " or --remat"))
    elif need.activations < 0.8 * available or need.accumulate_flag:
        factor = _power_of_two_from(need.weights / max(available - need.activations, 0.5 * available))
        cures.append(f"share the weights among more GPUs with --fsdp={execution.fsdp * factor}")
        cures.append("train a low-rank vector with --lora_rank=16")
        if execution.base_dtype == "float32":
            cures.append("pass --base_dtype=bfloat16 if the model is stored so")
    else:
        cures.append("score shorter texts")
    return (
        f"{need.work} needs {_gigabytes(need.weights):g} GB for weights and {_gigabytes(need.activations):g} GB for "
        f"activations. To make it fit, {', or '.join(cures)}."
    )


def of_jobs(jobs: Sequence[Job]) -> dict[str, Need]:
    """Returns the peak memory need of each model, by the model's identity.

    Among training runs with the same kind of objective and the same recipe, only the costliest is compiled.
    """
    models = {job.model.identity: job.model for job in jobs}
    most_fits = max((len(job.fits) for job in jobs), default=0)
    return {
        identity: max(_needs([job for job in jobs if job.model is model], most_fits), key=lambda need: need.total)
        for identity, model in models.items()
    }


def _needs(jobs: Sequence[Job], most_fits: int) -> Iterator[Need]:
    """Yields the need of each piece of work in one model's jobs. No job has more than `most_fits` fits."""
    base, curves = jobs[0].model, [curve for job in jobs for curve in job.curves]
    fits = sorted((fit for job in jobs for fit in job.fits), key=lambda fit: fit.cost)
    ranks = [fit.run.recipe.lora_rank if fit.run else None for fit in fits if fit.kind is Vector]
    vector = vector_size(base, max(filter(None, ranks)) if ranks and all(ranks) else None)

    scored = curves[0].model  # With --onto, the fine-tuned model stays on the devices while the base is trained.
    earlier = vector * min(FITS_AT_HAND, most_fits - 1) + (0 if scored is base else _held(_placed(scored.params)))
    of_baselines = {fit.key for curve in curves if "fit_batch_size" in curve.subjects[0].settings for fit in curve.fits}
    for fit in {(type(fit.run.objective), fit.run.recipe): fit for fit in fits if fit.run}.values():
        assert fit.run
        prefix = "fit_" if fit.key in of_baselines else ""
        yield of_training(fit.run.problem(), base.params, f"{prefix}accumulate").beside(earlier)

    vectors = vector * (min(FITS_AT_HAND, most_fits) + 1)
    metrics = metrics_of(curves)
    for metric in {metric.task.name: metric for metric in metrics if isinstance(metric, Glue)}.values():
        need = of_training(*metric.largest_problem(scored), "glue_accumulate")
        yield need._replace(work=f"Fine-tuning on {metric.task.name}").beside(vectors + _held(_placed(scored.params)))
    if own := [metric.name for metric in metrics if not metric.is_built_in]:
        log.warning("A dry run does not call your own metrics, so the memory estimate leaves out %s.", some(own))
    built_in = [metric for metric in metrics if metric.is_built_in and not metric.fine_tunes]
    yield of_scoring(scored, built_in).beside(vectors)


def training_program(problem: Problem, params: Params) -> tuple[jax.stages.Lowered, step.State]:
    """Returns the lowered program of a run's first training steps, and the shapes of the state that it updates."""
    recipe, mesh = problem.recipe, devices.data_mesh()
    forward, base = devices.place((problem.forward, params), mesh)
    trained = base
    if recipe.lora_rank:
        trained = jax.eval_shape(functools.partial(low_rank.initial_factors, base, recipe.lora_rank, problem.seed))
    state = devices.place(jax.eval_shape(functools.partial(step.fresh_state, problem.optimizer, mesh), trained), mesh)
    steps, _ = loop.prepare(Batches(problem, mesh.size), range(1), recipe, problem.steps, mesh)
    update = step.updater(problem.objective, mesh, problem.optimizer, bool(recipe.lora_rank))
    return update.lower(state, steps, forward, base), state


def of_training(problem: Problem, params: Params, accumulate_flag: str = "accumulate") -> Need:
    """Returns the need of training: the base, trained weights, optimiser state, gradient and temporary arrays."""
    program, state = training_program(problem, params)
    scratch = _scratch(program)
    gradient = min(scratch, _held(state.params))
    weights = _held((devices.place(params, devices.data_mesh()), state)) + gradient
    return Need("Training", weights, scratch - gradient, accumulate_flag, problem.recipe.accumulate)


def of_scoring(model: Model, metrics: Sequence[Metric]) -> Need:
    """Returns the need of scoring: the base model, the edited weights, and the metrics' largest forward pass."""
    scorers = [scorer_of(metric, model) for metric in metrics]  # These may run the base model, which is not counted.
    with devices.dry_run(list(devices.local_mesh().devices.flat)) as programs:
        for scorer in scorers:
            scorer.measure(_in_float32(model.params), None)
    scratch = max(map(_scratch, programs), default=0)
    return Need("Scoring", _held((_placed(model.params), _in_float32(model.params))), scratch)


def vector_size(model: Model, lora_rank: int | None) -> int:
    """The bytes of one of the model's vectors on each device."""
    dense = _in_float32(model.params)
    if lora_rank:
        return low_rank.vector_size(dense, lora_rank) + _held(low_rank.not_adapted(dense))
    return _held(dense)


def _placed(tree: Params) -> Params:
    return devices.place(tensors.plain(tree), devices.local_mesh())


def _in_float32(tree: Params) -> Params:
    return _placed(jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, np.float32), tree))


def _held(tree: Any) -> int:
    """Returns the bytes that a sharded tree takes on each device."""
    leaves = jax.tree.leaves(tree)
    return sum(math.prod(leaf.sharding.shard_shape(leaf.shape)) * leaf.dtype.itemsize for leaf in leaves)


def _scratch(lowered: jax.stages.Lowered) -> int:
    """Compiles a program, and returns the bytes that it needs in addition to its arguments."""
    analysis: Any = lowered.compile().memory_analysis()
    return analysis.temp_size_in_bytes + analysis.output_size_in_bytes - analysis.alias_size_in_bytes


def _gigabytes(size: float) -> float:
    return float(f"{size / 1e9:.3g}")


def _power_of_two_from(number: float) -> int:
    """Returns the smallest power of two that is at least `number`, and at least 2."""
    return 2 ** max(1, math.ceil(math.log2(number)))
