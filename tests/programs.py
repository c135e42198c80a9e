"""Looks at the programs that a mesh runs. As a script, it prints what it finds on however many devices there are."""

import json
import math
import re
import sys

import jax

from biasvec_jax import data, inference, models, tuning
from biasvec_jax.runtime import devices, startup
from biasvec_jax.settings import Execution, Recipe
from biasvec_jax.storage import tensors
from biasvec_jax.training import loop, step
from biasvec_jax.training.batches import Batches
from biasvec_jax.training.language import Run

CORPUS = data.load_corpus("demo")


def traced_step(model, **changes):
    recipe, mesh = Recipe(batch_size=32, **changes), devices.data_mesh()
    problem, state = Run(model, CORPUS, recipe, 0).problem(), step.initial_state(model.params, mesh)
    steps, _ = loop.prepare(Batches(problem, mesh.size), range(1), recipe, 2, mesh)
    return step.updater(problem.objective, mesh).trace(state, steps, problem.forward, model.params), state


def collectives(lowered):
    """The numbers that each kind of collective of the compiled program yields."""
    sizes = {}
    pattern = r"= (.*?) (all-gather|all-reduce|all-to-all|collective-permute|reduce-scatter)(?:-start)?\("
    for results, kind in re.findall(pattern, lowered.compile().as_text()):
        shapes = re.findall(r"\w+\[([\d,]*)\]", results)
        sizes[kind] = sizes.get(kind, 0) + sum(math.prod(map(int, re.findall(r"\d+", shape))) for shape in shapes)
    return sizes


if __name__ == "__main__":
    startup.use_compilation_cache()
    model = models.load(sys.argv[1])
    with tuning.using(Execution(tuned_for="accelerator")):
        packed = inference.Embedder(model, CORPUS.texts)._packed
        (batch,) = packed.batches
        trained = devices.take_off_mesh(devices.place(model.params, devices.data_mesh()), like=model.params)
        found = {
            "committed": [leaf.committed for leaf in jax.tree.leaves(trained)],
            "weights": tensors.float32_size_of(model.params) // 4,
            "step": collectives(traced_step(model, accumulate=2)[0].lower()),
            "scoring": collectives(packed.program.lower(packed.forward, model.params, batch)),
            "embeddings": batch.slots.size * model.config.hidden_size,
            "sentences": {s.device.id: int(jax.device_get(s.data).sum()) for s in batch.used.addressable_shards},
        }
    print(json.dumps(found))
