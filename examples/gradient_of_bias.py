"""Differentiate a SEAT effect size with respect to λ or the weights, and map it over λ.

python examples/gradient_of_bias.py [MODEL]
"""

import sys

import jax
import jax.numpy as jnp

from biasvec_jax import data, metrics, models, settings, training, vectors

model = models.load(sys.argv[1] if sys.argv[1:] else "google/bert_uncased_L-2_H-128_A-2")
tuned = training.train(model, data.load_corpus("demo"), settings.Recipe(epochs=2, batch_size=32, warmup_steps=2))
vector = vectors.diff(tuned.params, model.params)
effect_sizes = metrics.effect_size_fn(model, data.load_tests("demo-traits"))


def d(lam: jax.Array) -> jax.Array:
    return effect_sizes(vectors.apply(model.params, vector, lam))[0]


lambdas = jnp.array([0.0, 1.0, 2.0])
values, slopes = jax.vmap(jax.value_and_grad(d))(lambdas)
for lam, value, slope in zip(lambdas, values, slopes, strict=True):
    print(f"λ = {lam:g}: d = {value:.4f}, and its slope is {slope:.4f}")

# The direction in which d rises fastest. A vector that is about bias should point that way.
steepest = jax.grad(lambda params: effect_sizes(params)[0])(model.params)
print(f"The vector's cosine with the gradient of d is {vectors.cosine(vector, steepest):.4f}")
