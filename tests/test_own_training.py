"""A user's objective, optimiser and callback, against PyTorch and against the built-in ones."""

import dataclasses
import signal

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import tiny
import torch
from test_training import assert_same_change, unpack

from biasvec_jax import data, inference, models, training, tuning, vectors
from biasvec_jax.errors import BiasVecError, Interrupted
from biasvec_jax.settings import Execution, Recipe
from biasvec_jax.training.batches import Batches
from biasvec_jax.training.language import Run

CORPUS = data.load_corpus("demo")
RECIPE = Recipe(max_steps=4, batch_size=16, learning_rate=1e-3, warmup_steps=1)
MOMENTUM = optax.sgd(0.05, momentum=0.9)


@dataclasses.dataclass
class Anchored(training.LanguageModelling):
    strength: float

    def loss(self, forward, params, batch, base):
        ours, theirs = (jax.nn.log_softmax(forward.logits(weights, batch)) for weights in (params, base))
        drift = (jnp.exp(theirs) * (theirs - ours)).sum(axis=-1)
        return super().loss(forward, params, batch, base) + self.strength * drift


def test_an_anchored_loss_under_sgd_matches_pytorch(tmp_path):
    folder = tiny.save("bert", tmp_path / "base", dropout=0.0)
    model, steps = models.load(folder), []
    ours = training.train(model, CORPUS, RECIPE, objective=Anchored(5), optimizer=MOMENTUM, on_step=steps.append)

    (student, _), (teacher, _) = tiny.torch_model("bert", folder), tiny.torch_model("bert", folder)
    optimizer = torch.optim.SGD(student.parameters(), lr=0.05, momentum=0.9)
    batches, expected = Batches(Run(model, CORPUS, RECIPE, 0).problem(), 1), []
    for number in range(4):
        sentences = unpack(batches.pack(range(number, number + 1)))
        labels = torch.cat([labels for _, _, labels in sentences])
        logs, base_logs = (
            torch.cat([network(tokens[None]).logits[0] for tokens, _, _ in sentences])[labels >= 0].log_softmax(-1)
            for network in (student, teacher)
        )
        drift = torch.nn.functional.kl_div(logs, base_logs.detach(), reduction="batchmean", log_target=True)
        loss = torch.nn.functional.nll_loss(logs, labels[labels >= 0]) + 5 * drift
        loss.backward()
        expected.append((number + 1, loss.item(), torch.nn.utils.clip_grad_norm_(student.parameters(), np.inf).item()))
        optimizer.step()
        optimizer.zero_grad()
    student.save_pretrained(tmp_path / "theirs")

    np.testing.assert_allclose([(step.step, step.loss, step.gradient_norm) for step in steps], expected, rtol=1e-4)
    assert {step.learning_rate for step in steps} == {None}
    assert_same_change(ours.params, models.load(tmp_path / "theirs").params, model.params)
    assert ours.provenance["recipe"].items() >= {"objective": "anchored", "anchored_strength": 5}.items()
    assert ours.provenance["peak_learning_rate"] is None


def test_on_step_sees_each_step_of_a_dispatch_in_order(bert):
    steps, recipe = [], dataclasses.replace(RECIPE, max_steps=40)
    with tuning.using(Execution(tuned_for="accelerator")):
        trained = training.train(bert, CORPUS, recipe, on_step=steps.append)
    assert [(step.step, step.loss) for step in steps] == list(enumerate(trained.losses, start=1))
    assert [step.learning_rate for step in steps] == pytest.approx([recipe.rate(number, 40) for number in range(40)])


def test_a_loss_sees_a_change_of_anything_that_it_reads(bert):
    class Scaled(training.LanguageModelling):
        def loss(self, *arguments):
            return factor * super().loss(*arguments)

    objective, factor = Scaled(), 1
    once = training.train(bert, CORPUS, RECIPE, objective=objective).losses[0]
    factor = 3
    assert training.train(bert, CORPUS, RECIPE, objective=objective).losses[0] == pytest.approx(3 * once)


def test_an_objective_can_choose_its_own_reads_and_labels(bert):
    class Towards(training.Objective):
        """Moves the first two numbers of each sentence's embedding to where its place in the corpus says."""

        def targets(self, model, sentences, indices):
            goals = np.stack([indices % 2, indices % 3], axis=1).astype(np.float32)
            return sentences, data.Reads.one_each(sentences, last=False, labels=goals)

        def loss(self, forward, params, batch, base):
            return jnp.square(forward.embedding(params, batch)[:, :2] - batch.labels).sum(axis=1)

    texts, places = CORPUS.texts[:6], np.arange(6)
    trained = training.train(bert, texts, dataclasses.replace(RECIPE, warmup_steps=0), objective=Towards())
    errors = inference.Embedder(bert, texts)(bert.params)[:, :2] - np.stack([places % 2, places % 3], axis=1)
    assert trained.losses[0] == pytest.approx(np.square(errors).sum(axis=1).mean(), rel=1e-4)
    assert trained.losses[-1] < trained.losses[0]


def test_an_optimiser_with_a_line_search_lowers_every_loss(loaded):
    recipe = Recipe(max_steps=3, batch_size=4)
    optimizer = optax.chain(optax.sgd(100.0), optax.scale_by_backtracking_linesearch(30, decrease_factor=0.5))
    losses = training.train(loaded["gpt2"], tiny.SENTENCES, recipe, dropout=(0.0, 0.0), optimizer=optimizer).losses
    assert losses[0] > losses[1] > losses[2]


def test_an_optimiser_resumes_from_its_own_checkpoint_alone(bert, tmp_path):
    def train(optimizer, on_step=None):
        return training.train(
            bert, CORPUS, RECIPE, optimizer=optimizer, on_step=on_step, resume=training.Resume(tmp_path)
        )

    def stop_at_once(step):
        signal.raise_signal(signal.SIGUSR1)

    whole = train(MOMENTUM)
    with pytest.raises(Interrupted):
        train(MOMENTUM, stop_at_once)
    other, resumed = [], []
    train(optax.sgd(0.01, momentum=0.9), other.append)
    again = train(optax.sgd(0.05, momentum=0.9), resumed.append)
    assert [[step.step for step in steps] for steps in (other, resumed)] == [[1, 2, 3, 4], [3, 4]]
    assert (again.losses, float(vectors.norm(vectors.diff(again.params, whole.params)))) == (whole.losses, 0)


class Unreduced(training.LanguageModelling):
    def loss(self, forward, params, batch, base):
        return forward.logits(params, batch)


class Averaged(training.LanguageModelling):
    def loss(self, *arguments):
        return super().loss(*arguments).mean()


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ({"objective": Unreduced()}, "A loss must have the shape"),
        ({"objective": Averaged()}, "Do not take their mean"),
        ({"objective": Unreduced}, "must be an instance"),
        ({"optimizer": optax.sgd}, "must be one of optax's"),
        ({"objective": Anchored(lambda: 1)}, "Anchored.strength holds a function with no name"),
    ],
)
def test_a_mistake_is_named(mistake, message, bert):
    with pytest.raises(BiasVecError, match=message):
        training.train(bert, CORPUS, RECIPE, **mistake)
