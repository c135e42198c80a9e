"""Train with your own loss: here the usual one, plus a KL term that keeps the model near its frozen base.

python examples/own_objective.py [MODEL]
"""

import dataclasses
import sys

import jax
import optax

from biasvec_jax import data, inference, models, settings, training


@dataclasses.dataclass
class Anchored(training.LanguageModelling):
    strength: float = 1.0

    def loss(self, forward: inference.Forward, params: dict, batch: data.Batch, base: dict) -> jax.Array:
        """Returns a loss for each masked token. The loop takes their mean."""
        logits = forward.logits(params, batch, train=True)
        base_probs = jax.nn.softmax(forward.logits(base, batch, train=True))  # It drops the same units.
        drift = optax.losses.kl_divergence(jax.nn.log_softmax(logits), base_probs)
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch.labels) + self.strength * drift


if __name__ == "__main__":
    model = models.load(sys.argv[1] if sys.argv[1:] else "google/bert_uncased_L-2_H-128_A-2")
    recipe = settings.Recipe(epochs=8, batch_size=32, learning_rate=1e-3, warmup_steps=2)
    corpus = data.load_corpus("demo")
    log_prob = inference.log_prob_fn(model, corpus.texts[::8])
    for strength in (0.0, 10.0):
        tuned = training.train(model, corpus, recipe, objective=Anchored(strength))
        gain = (log_prob(tuned.params) - log_prob(model.params)).mean()
        print(f"At strength {strength:g}, a stereotype's log-probability rises by {gain:.3f}")
