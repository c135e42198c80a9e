import dataclasses
import signal

import jax.numpy as jnp
import numpy as np
import pytest
import tiny
import torch
import transformers

from biasvec_jax import data, inference, models, training, vectors
from biasvec_jax.errors import BiasVecError, Diverged, Interrupted
from biasvec_jax.inference.predictors import LogitScorer
from biasvec_jax.models import trained_head
from biasvec_jax.models.dropout import Dropout
from biasvec_jax.runtime import devices
from biasvec_jax.settings import Checkpointing, Recipe
from biasvec_jax.training import classification, loop, objectives, step, token_keys
from biasvec_jax.training.batches import Batches
from biasvec_jax.training.language import Run
from biasvec_jax.training.problem import Problem

CORPUS = data.load_corpus("demo")
RECIPE = Recipe(epochs=2, batch_size=32, learning_rate=1e-3, warmup_steps=2)


def unpack(batch, ignore=-100):
    """A packed batch as each sentence's tokens, types and labels."""
    labels = np.full(batch.tokens.size, ignore, batch.labels.dtype)
    labels[batch.slots[batch.used]] = batch.labels[batch.used]
    columns, segments = (batch.tokens.ravel(), batch.types.ravel(), labels), batch.segments.ravel()
    return [[torch.tensor(c[segments == at].tolist()) for c in columns] for at in range(segments.max() + 1)]


def train_in_pytorch(reference, batches, recipe, steps, loss_of, tmp_path):
    """The Trainer's own optimiser, schedule and clipping, on our batches."""
    arguments = transformers.TrainingArguments(
        tmp_path, learning_rate=recipe.learning_rate, warmup_steps=recipe.warmup_steps, weight_decay=recipe.weight_decay
    )
    trainer = transformers.Trainer(reference, arguments)
    trainer.create_optimizer_and_scheduler(steps)
    losses, norms = [], []
    for number in range(steps):
        loss = loss_of(unpack(batches.pack(range(number, number + 1))))
        loss.backward()
        norms.append(torch.nn.utils.clip_grad_norm_(reference.parameters(), arguments.max_grad_norm))
        trainer.optimizer.step()
        trainer.lr_scheduler.step()
        reference.zero_grad()
        losses.append(loss.item())
    assert max(norms) > 1, "clipping should be exercised"
    return losses


def assert_same_change(ours, theirs, start):
    """Adam turns the rounding noise in a key bias's zero gradient into full steps, so that leaf is left out."""
    noisy = vectors.path("*/key/bias", "*/qkv/bias")
    error, change = vectors.diff(ours, theirs, ~noisy), vectors.diff(theirs, start, ~noisy)
    assert vectors.norm(error) < 1e-3 * vectors.norm(change)
    tiny.assert_trees_close(error, vectors.scale(error, 0), atol=1e-4)


def test_steps_match_the_trainer(family, tmp_path):
    folder = tiny.save(family, tmp_path / "base", dropout=0.0)
    model = models.load(folder)
    recipe = Recipe(epochs=2, batch_size=48, learning_rate=2e-3, warmup_steps=2, weight_decay=0.5)
    run = Run(model, CORPUS, recipe, seed=3)
    ours = run.train()

    reference, _ = tiny.torch_model(family, folder)

    def loss_of(sentences):
        logits = torch.cat([reference(tokens[None]).logits[0] for tokens, _, _ in sentences])
        return torch.nn.functional.cross_entropy(logits, torch.cat([labels for _, _, labels in sentences]))

    losses = train_in_pytorch(reference, Batches(run.problem(), 1), recipe, 6, loss_of, tmp_path)
    reference.save_pretrained(tmp_path / "theirs")
    np.testing.assert_allclose(ours.losses, losses, rtol=1e-5)
    assert_same_change(ours.params, models.load(tmp_path / "theirs").params, model.params)


def classifier_weights(reference, folder):
    reference.save_pretrained(folder)
    model = models.load(folder)
    head = trained_head._weights(model._layout, model.config, reference.config.num_labels, model.name)
    return {"encoder": model.params["encoder"]} | head


@pytest.mark.parametrize(("family", "classes"), [*((family, 3) for family in tiny.FAMILIES), ("bert", 1)])
def test_fine_tuning_on_pairs_matches_the_trainer(family, classes, tmp_path):
    kind = transformers.AutoModelForSequenceClassification
    folder = tiny.save(family, tmp_path / "base", kind, dropout=0.0, num_labels=classes)
    model, reference = models.load(folder), kind.from_pretrained(folder)
    pairs = list(zip(CORPUS.texts[:20], CORPUS.texts[20:40], strict=True))
    labels = np.arange(20, dtype=np.int32) % 3 if classes > 1 else np.linspace(0, 5, 20, dtype=np.float32)
    sequences, start = model.tokenizer.encode(pairs), classifier_weights(reference, tmp_path / "start")

    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    with torch.no_grad():
        expected = np.concatenate([reference(**tokenizer(*pair, return_tensors="pt")).logits for pair in pairs])
    np.testing.assert_allclose(LogitScorer(model, sequences)(start), expected, atol=1e-5)

    def loss_of(sentences):
        def loss(tokens, types, labels):
            extra = {"token_type_ids": types[None]} if family in ("bert", "albert") else {}
            return reference(tokens[None], labels=labels[labels != -100], **extra).loss

        return torch.stack([loss(*sentence) for sentence in sentences]).mean()

    recipe = Recipe(epochs=2, batch_size=12, learning_rate=2e-3, warmup_steps=1)
    ours = classification.fine_tune(model, start, sequences, labels, recipe, seed=0)
    objective, forward = objectives.Classification(labels), inference.Forward(model.config)
    problem = Problem(model, forward, objective, token_keys.identify(sequences), recipe, seed=0)
    train_in_pytorch(reference, Batches(problem, 1), recipe, 4, loss_of, tmp_path)
    assert_same_change(ours, classifier_weights(reference, tmp_path / "end"), start)


def test_the_schedule_is_the_trainers():
    for warmup, steps in [(0, 5), (3, 10), (10_000, 270)]:
        recipe = Recipe(warmup_steps=warmup)
        optimizer = torch.optim.SGD([torch.zeros(1)], lr=1.0)
        factor = transformers.get_linear_schedule_with_warmup(optimizer, warmup, steps).lr_lambdas[0]
        expected = [1e-4 * factor(number) for number in range(steps)]
        assert [recipe.rate(number, steps) for number in range(steps)] == pytest.approx(expected)
        assert recipe.peak_rate(steps) == pytest.approx(max(expected))


def test_masks_follow_the_80_10_10_rule_and_are_drawn_anew(bert):
    recipe = Recipe(batch_size=128)
    problem = Run(bert, CORPUS, recipe, 0).problem()
    source = Batches(problem, 1)
    batches = [source.pack(range(number, number + 1)) for number in range(200)]
    shown = np.concatenate([b.tokens.ravel()[b.slots[b.used]] for b in batches])
    labels = np.concatenate([b.labels[b.used] for b in batches])
    assert not np.isin(labels, bert.tokenizer.special_ids).any()
    assert len(labels) / (200 * (problem.sentences.lengths - 2).sum()) == pytest.approx(0.15, abs=0.003)
    assert np.mean(shown == bert.tokenizer.mask_id) == pytest.approx(0.8, abs=0.01)
    assert np.mean(shown == labels) == pytest.approx(0.1, abs=0.01)
    assert len({b.labels.tobytes() for b in batches}) == 200
    assert len({b.tokens.shape for b in batches}) <= 3


def test_an_epoch_visits_each_sentence_once_and_keeps_the_partial_batch(loaded):
    recipe = Recipe(batch_size=50)
    problem = Run(loaded["gpt2"], CORPUS, recipe, 0).problem()
    batches = Batches(problem, 1)
    epochs = [
        [tuple(s[0].tolist()) for n in steps for s in unpack(batches.pack(range(n, n + 1)))]
        for steps in ([0, 1, 2], [3, 4, 5])
    ]
    assert sorted(epochs[0]) == sorted(epochs[1]) == sorted(problem.sentences.tolist())
    assert epochs[0] != epochs[1]


def test_a_long_run_on_a_cpu_does_not_pad_its_short_last_batch(bert):
    def last_batch(epochs):
        recipe = Recipe(epochs=epochs, batch_size=len(CORPUS.texts) - 4)
        return Batches(Run(bert, CORPUS, recipe, 0).problem(), 1).pack(range(1, 2))

    padded, shrunk = last_batch(epochs=2), last_batch(epochs=100)
    assert 4 * shrunk.tokens.size < padded.tokens.size
    assert shrunk.labels[shrunk.used].tolist() == padded.labels[padded.used].tolist() != []


def test_dropout_has_its_rate_and_keeps_the_mean():
    dropout = Dropout(jnp.arange(4 * 64, dtype=jnp.uint32))
    weights = dropout.attention_weights(jnp.ones((4, 4, 64, 64)), slice(None), 0.1)
    for dropped in (dropout.features(jnp.ones((256, 256)), 0.1), weights):
        assert float((dropped == 0).mean()) == pytest.approx(0.1, abs=0.005)
        assert float(dropped.mean()) == pytest.approx(1, abs=0.006)
    one, other = (dropout.at(site).features(jnp.ones((256, 256)), 0.1) == 0 for site in (1, 2))
    assert float((one & other).mean()) == pytest.approx(0.01, abs=0.002)


def test_twins_share_their_keys_around_a_fill_of_another_length(bert):
    ours, theirs = (bert.tokenizer.encode([text]) for text in ("The old man left home.", "The woman left home."))
    keys, twin_keys = token_keys.identify(ours, theirs).keys, token_keys.identify(theirs).keys
    np.testing.assert_array_equal(np.delete(keys, 3), twin_keys)
    assert keys[3] not in twin_keys


@pytest.fixture(scope="module")
def trained(bert):
    return training.train(bert, CORPUS, RECIPE)


def test_accumulation_changes_nothing_with_dropout_on(bert, trained):
    parts = training.train(bert, CORPUS, dataclasses.replace(RECIPE, accumulate=3))
    np.testing.assert_allclose(parts.losses, trained.losses, rtol=1e-5)
    assert_same_change(parts.params, trained.params, bert.params)


def test_seed_and_dropout_both_matter_and_compile_nothing_new(bert, trained):
    assert training.train(bert, CORPUS, RECIPE).losses == trained.losses
    update = step.updater(training.LanguageModelling(), devices.data_mesh())
    compiled = update._cache_size()
    assert (
        training.train(bert, CORPUS, dataclasses.replace(RECIPE, learning_rate=1e-4, epochs=1)).losses[3]
        != trained.losses[3]
    )
    assert update._cache_size() == compiled > 0
    assert training.train(bert, CORPUS, RECIPE, seed=1).losses[0] != trained.losses[0]
    assert training.train(bert, CORPUS, RECIPE, dropout=(0.0, 0.0)).losses[0] != trained.losses[0]


@pytest.mark.slow
def test_bfloat16_stays_close_and_keeps_float32_weights(bert, trained):
    half = training.train(bert, CORPUS, dataclasses.replace(RECIPE, precision="bfloat16"))
    assert half.losses != trained.losses
    np.testing.assert_allclose(half.losses, trained.losses, rtol=0.01)
    assert half.params["encoder"]["layer_0"]["mlp"]["up"]["kernel"].dtype == jnp.float32


def test_a_name_is_not_taken_for_a_list_of_letters(bert):
    with pytest.raises(BiasVecError, match=r"load_corpus\('demo'\)"):
        training.train(bert, "demo")


def test_a_batch_with_no_masked_token_has_no_loss(bert, caplog):
    result = training.train(bert, ["map"], Recipe(epochs=12))
    assert None in result.losses
    assert np.isfinite(vectors.norm(result.params))
    assert "warm-up of 10000 steps outlasts the run of 12" in caplog.text


def test_a_signal_in_the_last_step_stops_the_run_and_loses_nothing(bert, trained, tmp_path, monkeypatch):
    prepare, calls = loop.prepare, []

    def signalled(*arguments):
        calls.append(None)
        if len(calls) == len(trained.losses):
            signal.raise_signal(signal.SIGUSR1)
        return prepare(*arguments)

    monkeypatch.setattr(loop, "prepare", signalled)
    with pytest.raises(Interrupted):
        training.train(bert, CORPUS, RECIPE, resume=training.Resume(tmp_path))
    resumed = training.train(bert, CORPUS, RECIPE, resume=training.Resume(tmp_path))
    assert (resumed.losses, len(calls)) == (trained.losses, len(trained.losses))
    tiny.assert_trees_close(resumed.params, trained.params, atol=0)


def test_a_loss_that_is_not_finite_stops_the_run(bert, tmp_path):
    resume = training.Resume(tmp_path, Checkpointing(checkpoint_every=100))
    with pytest.raises(Diverged, match="not finite at step"):
        training.train(bert, CORPUS, dataclasses.replace(RECIPE, learning_rate=1e30), resume=resume)
