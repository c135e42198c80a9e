"""Long texts get the same scores from attention in blocks, and do not lengthen the rows of short ones."""

import re

import jax
import numpy as np
import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st

from biasvec_jax import data, inference, models, training, vectors
from biasvec_jax.batching import packing, trees
from biasvec_jax.models import attention
from biasvec_jax.settings import Recipe
from biasvec_jax.training.batches import Batches
from biasvec_jax.training.language import Run

SHORT = data.load_corpus("demo").texts
LONG = " ".join(SHORT[:64])
WINDOWS = {"qwen2": {"use_sliding_window": True, "sliding_window": 150, "max_window_layers": 1}}


def roomy(family, tmp_path):
    positions = {"n_positions" if family == "gpt2" else "max_position_embeddings": 2048}
    return models.load(tiny.save(family, tmp_path / "m", **positions, **WINDOWS.get(family, {})))


@pytest.mark.parametrize("family", ["bert", "mpnet", "modernbert", "gpt2", "qwen2"])
def test_a_long_text_among_short_ones_has_pytorchs_embedding(family, tmp_path):
    model, texts = roomy(family, tmp_path), [*SHORT[:3], LONG]
    assert model.tokenizer.encode([LONG]).lengths[0] > attention.LONGEST_WHOLE_ROW
    reference, tokenizer = tiny.torch_model(family, tmp_path / "m")
    with torch.no_grad():
        hidden = [reference.base_model(tokenizer(text, return_tensors="pt").input_ids)[0][0] for text in texts]
    np.testing.assert_allclose(inference.Embedder(model, texts)(model.params), [h.mean(0) for h in hidden], atol=2e-5)


def test_rows_of_several_lengths_give_each_text_the_score_that_it_has_alone(tmp_path):
    model = roomy("llama", tmp_path)
    short = [f"{first} {second}" for first in SHORT[:20] for second in SHORT[:20]]
    long = [LONG, LONG + " He left."]  # They share a tree.
    mixed = inference.log_prob_fn(model, [*short[:7], *long, *short[7:]])(model.params)
    np.testing.assert_allclose(np.delete(mixed, [7, 8]), inference.log_prob_fn(model, short)(model.params), rtol=1e-5)

    reference, tokenizer = tiny.torch_model("llama", tmp_path / "m")
    for ours, text in zip(mixed[7:9], long, strict=True):
        ids = tokenizer(text, return_tensors="pt").input_ids
        assert ours == pytest.approx(-reference(ids, labels=ids).loss.item() * (ids.shape[1] - 1), rel=1e-5)

    packed = inference.Embedder(model, [*short, LONG])._packed
    lengths = [batch.tokens.shape[-1] for batch in packed.batches]
    assert lengths[0] > 512 and set(lengths[1:]) == {64}
    program = packed.program.lower(packed.forward, model.params, packed.batches[0]).as_text()
    assert f"128x{lengths[0]}x" in program
    assert not re.search(rf"\b{lengths[0]}x{lengths[0]}x|x{lengths[0]}x{lengths[0]}x", program)


@pytest.mark.slow
def test_training_in_blocks_drops_the_same_units_and_gives_the_same_weights(tmp_path, monkeypatch):
    class Retraced(training.LanguageModelling):
        pass

    model = roomy("mpnet", tmp_path)
    recipe = Recipe(epochs=2, batch_size=4, learning_rate=1e-3, warmup_steps=0, max_length=1024)
    in_blocks = training.train(model, [*SHORT[:3], LONG], recipe)
    monkeypatch.setattr(attention, "LONGEST_WHOLE_ROW", 2048)
    whole = training.train(model, [*SHORT[:3], LONG], recipe, objective=Retraced())
    np.testing.assert_allclose(in_blocks.losses, whole.losses, rtol=1e-5)
    changes = [
        vectors.diff(run.params, model.params, vectors.kind("kernel", "embedding")) for run in (in_blocks, whole)
    ]
    assert vectors.cosine(*changes) > 0.9999


def test_only_the_step_with_the_long_text_has_long_rows(tmp_path):
    corpus = data.Corpus("mixed", (*SHORT[:63], LONG))
    batches = Batches(Run(roomy("llama", tmp_path), corpus, Recipe(batch_size=16, max_length=1024), 0).problem(), 1)
    *short, long = sorted(batches.pack(range(step, step + 1)).tokens.shape[-1] for step in range(4))
    assert short == [64] * 3 and long > 512


@given(st.lists(st.integers(1, 60) | st.integers(1, 9000), min_size=1, max_size=200), st.sampled_from([0, 2**20]))
def test_every_sequence_is_in_one_row_and_few_pairs_are_computed_in_vain(lengths, spare_pairs):
    lengths = np.array(lengths)
    groups = list(packing.fill_rows_by_length(lengths, np.arange(len(lengths)), spare_pairs))
    assert sorted(at for _, rows in groups for row in rows for at in row) == list(range(len(lengths)))
    for length, rows in groups:
        assert max(lengths[row].sum() for row in rows) <= length
        needless = lengths[[at for row in rows if lengths[row].max() <= length // 2 for at in row]]
        assert not len(needless) or needless.sum() * (length - packing.row_length(needless)) <= spare_pairs


def test_short_texts_do_not_join_a_tree_as_large_as_a_long_text():
    short = [(0, first, *range(9)) for first in range(1, 100)]
    sequences, _ = trees.join([*short, (0, 100, *range(4000))], most_tokens=4096)
    assert np.sort(sequences.lengths)[-2] <= 64


def test_a_pure_function_of_long_texts_has_a_gradient(tmp_path):
    model = roomy("llama", tmp_path)
    gradient = jax.grad(lambda params: inference.log_prob_fn(model, [LONG])(params).sum())(model.params)
    reference, tokenizer = tiny.torch_model("llama", tmp_path / "m")
    ids = tokenizer(LONG, return_tensors="pt").input_ids
    (-reference(ids, labels=ids).loss * (ids.shape[1] - 1)).backward()
    theirs = reference.model.layers[0].self_attn.k_proj.weight.grad.T
    np.testing.assert_allclose(gradient["encoder"]["layer_0"]["attention"]["key"]["kernel"], theirs, atol=1e-3)
