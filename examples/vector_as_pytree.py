"""A `Vector` is a pytree, and goes wherever a tree of weights goes.

python examples/vector_as_pytree.py [MODEL]
"""

import sys

import jax
import jax.numpy as jnp

from biasvec_jax import data, models, settings, training, vectors

model = models.load(sys.argv[1] if sys.argv[1:] else "google/bert_uncased_L-2_H-128_A-2")
tuned = training.train(model, data.load_corpus("demo"), settings.Recipe(epochs=2, batch_size=32, warmup_steps=2))
made = vectors.Vector(vectors.diff(tuned.params, model.params), model.name, model.fingerprint, tuned.provenance)
made.save("runs/pytree.safetensors", overwrite=True)

vector = vectors.Vector.load("runs/pytree.safetensors")
edited = vectors.apply(model.params, vector, 0.5)
print(f"The vector's norm is {vectors.norm(vector):.4f}")
print(f"At λ = 0.5 the weights move by {vectors.norm(vectors.diff(edited, model.params)):.4f}")

signs = jax.jit(lambda vector: jax.tree.map(jnp.sign, vector))(vector)  # A `Vector` again, of the same base.
print(f"Its cosine with its own signs is {vectors.cosine(vector, signs):.4f}")
