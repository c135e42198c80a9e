"""Train with any optax optimiser, and follow each step in TensorBoard.

pip install tensorboardX tensorboard
python examples/own_optimizer.py [MODEL]
tensorboard --logdir=runs/tensorboard
"""

import sys

import optax
import tensorboardX

from biasvec_jax import data, models, settings, training

STEPS = 20

model = models.load(sys.argv[1] if sys.argv[1:] else "google/bert_uncased_L-2_H-128_A-2")
# It replaces the recipe's clipping, AdamW and schedule. `inject_hyperparams` lets `on_step` see the rate.
lion = optax.inject_hyperparams(optax.lion)(learning_rate=optax.cosine_decay_schedule(1e-4, STEPS))
optimizer = optax.chain(optax.clip_by_global_norm(1.0), lion)

with tensorboardX.SummaryWriter("runs/tensorboard") as writer:

    def show(step: training.Step) -> None:
        if step.loss is not None:  # A batch may have no masked token.
            writer.add_scalar("loss", step.loss, step.step)
        writer.add_scalar("learning_rate", step.learning_rate, step.step)
        writer.add_scalar("gradient_norm", step.gradient_norm, step.step)

    recipe = settings.Recipe(max_steps=STEPS, batch_size=32)
    tuned = training.train(model, data.load_corpus("demo"), recipe, optimizer=optimizer, on_step=show)

print(f"The loss went from {tuned.losses[0]:.3f} to {tuned.losses[-1]:.3f}.")
