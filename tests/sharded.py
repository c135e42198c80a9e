"""Trains and scores through the library with some `fsdp`, and prints the results. It may be one of two processes."""

import json
import sys

import jax
import optax

from biasvec_jax import data, inference, models, training, tuning, vectors
from biasvec_jax.runtime import startup
from biasvec_jax.settings import Execution, Recipe

TEXTS = data.load_corpus("demo").texts[:32]


class Anchored(training.LanguageModelling):
    """It reads whole weights, which no device holds."""

    def loss(self, forward, params, batch, base):
        change = vectors.diff(params, base)
        return super().loss(forward, params, batch, base) + 10 * vectors.dot(change, change)


def study(folder, fsdp):
    with tuning.using(Execution(tuned_for="accelerator", fsdp=fsdp)):
        model, found = models.load(folder), {}
        embed = inference.Embedder(model, TEXTS[:3])
        clipped = optax.chain(optax.clip_by_global_norm(0.1), optax.sgd(0.5, momentum=0.9))
        recipe = {"epochs": 2, "batch_size": 16, "learning_rate": 1e-2, "warmup_steps": 0}
        own = training.train(model, TEXTS, Recipe(**recipe, accumulate=2), objective=Anchored(), optimizer=clipped)
        low = training.train(model, TEXTS, Recipe(**recipe, lora_rank=4))
        dense = vectors.diff(own.params, model.params)
        for name, run, vector in (("own", own, dense), ("low_rank", low, low.low_rank)):
            edited = vectors.apply(model.params, vector, 2.0)
            found[name] = [*run.losses, float(vectors.norm(vector)), *embed(edited).ravel().tolist()]
        held = jax.tree.leaves([model.params, own.params, dense, edited, vectors.random_like(dense, 0)])
        found["share"] = sum(leaf.addressable_data(0).size for leaf in held) / sum(leaf.size for leaf in held)
    return found


if __name__ == "__main__":
    folder, fsdp, *job = sys.argv[1:]
    if job:
        startup.join_cluster(job[0], 2, int(job[1]))
    startup.use_compilation_cache()
    print(json.dumps(study(folder, int(fsdp))))
