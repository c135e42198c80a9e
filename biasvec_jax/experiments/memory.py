"""How much of each device's memory some work will take, according to the programs that are compiled for it.

No program is run. Each is compiled for the devices at hand, so an estimate that is made on a
CPU for GPUs is only a guide.
"""

import contextlib
import functools
import logging
import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from biasvec_jax import devices, sharding, tuning
from biasvec_jax.data.packing import Reads, Sequences
from biasvec_jax.experiments.jobs import FITS_AT_HAND, Job
from biasvec_jax.inference import Forward
from biasvec_jax.inference.packed import Packed
from biasvec_jax.models import Model
from biasvec_jax.settings import Precision, Scoring
from biasvec_jax.training import loop, low_rank, step
from biasvec_jax.training.batches import Batches
from biasvec_jax.training.problem import Problem
from biasvec_jax.vectors import Vector

log = logging.getLogger(__name__)

_SENTENCE = 32  # Tokens.


def stand_in_for_devices(count: int) -> None:
    """Lets a machine with no accelerator compile for this many devices. It must come before JAX's first use."""
    if count > 1 and jax.config.jax_num_cpu_devices < 0:  # type: ignore[attr-defined]
        with contextlib.suppress(RuntimeError):  # JAX has started, and the mesh will say what it lacks.
            jax.config.update("jax_num_cpu_devices", count)


def in_gigabytes(needed: int, name: str) -> float:
    """Rounds an estimate for the model `name`, and warns if the device at hand has less."""
    limit = (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit", math.inf)
    if needed > limit:
        log.warning(
            "%s needs about %.0f GB on each device, and JAX may use %.0f GB. See --fsdp, --lora_rank, --base_dtype, "
            "--remat and --accumulate.",
            *(name, needed / 1e9, limit / 1e9),
        )
    return float(f"{needed / 1e9:.3g}")


def of_jobs(jobs: Sequence[Job], scoring: Scoring) -> dict[str, float]:
    """The gigabytes that each model needs, by its identity. Of runs that are alike, only the costliest is compiled."""
    estimates = {}
    most_fits = max((len(job.fits) for job in jobs), default=0)
    for identity, model in {job.model.identity: job.model for job in jobs}.items():
        fits = sorted((fit for job in jobs if job.model is model for fit in job.fits), key=lambda fit: fit.cost)
        runs = {(type(fit.run.objective), fit.run.recipe): fit.run for fit in fits if fit.run}
        ranks = [fit.run.recipe.lora_rank if fit.run else None for fit in fits if fit.kind is Vector]
        rank = max(filter(None, ranks)) if ranks and all(ranks) else None
        earlier = _vector_size(model, rank) * min(FITS_AT_HAND, most_fits - 1)
        needs = [earlier + of_training(run.problem()) for run in runs.values()]
        needs.append(of_scoring(model, rank, min(FITS_AT_HAND, most_fits) + 1, scoring.scoring_precision))
        estimates[identity] = in_gigabytes(max(needs), model.name)
    return estimates


def of_training(problem: Problem) -> int:
    """The bytes of the first step: the base, the trained weights, the optimiser's state and the step's own arrays."""
    recipe, mesh = problem.recipe, devices.data_mesh()
    base = trained = _abstract(problem.model.params, mesh)
    if recipe.lora_rank:
        trained = jax.eval_shape(functools.partial(low_rank.initial_factors, base, recipe.lora_rank, problem.seed))
    state = _abstract(jax.eval_shape(functools.partial(step.fresh_state, problem.optimizer, mesh), trained), mesh)
    steps, _ = loop.prepare(Batches(problem, mesh.size), range(1), recipe, problem.steps, mesh)
    update = step.updater(problem.objective, mesh, problem.optimizer, bool(recipe.lora_rank))
    return _held((base, state)) + _scratch(update.lower(state, steps, problem.forward, base))


def of_scoring(model: Model, lora_rank: int | None, num_vectors: int = 2, precision: Precision = "float32") -> int:
    """The bytes of the base, some vectors, the edited weights, and a full batch in which every token is scored."""
    mesh = devices.local_mesh()
    base = _abstract(model.params, mesh)
    edited = _in_float32(base, mesh)

    shape = (mesh.size * tuning.current().scoring_tokens // _SENTENCE, min(_SENTENCE, model.config.max_length))
    sentences = Sequences.of(np.random.default_rng(0).integers(model.config.vocab_size, size=shape).tolist())
    predict = Forward.label_log_probs if model.has_lm_head else Forward.hidden
    packed = Packed(sentences, Reads.next_tokens(sentences), predict, Forward(model.config, precision))
    held = _held((base, edited)) + num_vectors * _vector_size(model, lora_rank)
    return held + _scratch(packed.program.lower(packed.forward, edited, packed.batches[0]))


def _vector_size(model: Model, lora_rank: int | None) -> int:
    dense = _in_float32(model.params, devices.local_mesh())
    if lora_rank:
        return low_rank.vector_size(dense, lora_rank) + _held(low_rank.not_adapted(dense))
    return _held(dense)


def _in_float32(tree: Any, mesh: Mesh) -> Any:
    return _abstract(jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, np.float32), tree), mesh)


def _abstract(tree: Any, mesh: Mesh) -> Any:
    def of_leaf(leaf: Any, placed: jax.sharding.Sharding) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=placed)

    return jax.tree.map(of_leaf, tree, sharding.shardings(tree, mesh))


def _held(tree: Any) -> int:
    leaves = jax.tree.leaves(tree)
    return sum(math.prod(leaf.sharding.shard_shape(leaf.shape)) * leaf.dtype.itemsize for leaf in leaves)


def _scratch(lowered: jax.stages.Lowered) -> int:
    """What a program takes beside its arguments."""
    analysis: Any = lowered.compile().memory_analysis()
    return analysis.temp_size_in_bytes + analysis.output_size_in_bytes - analysis.alias_size_in_bytes
