"""The functions of weights that go under `jit`, `grad` and `vmap`, and the changes to the forward pass."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tiny
import torch
from test_likelihood import Reference

from biasvec_jax import data, inference, methods, metrics, models, vectors
from biasvec_jax.errors import BiasVecError

TESTS = data.load_tests("demo")


@pytest.fixture(scope="module")
def vector(bert):
    tree = vectors.scale(vectors.random_like(bert.params, 0), 0.05)
    return vectors.Vector(tree, bert.name, bert.fingerprint, {"seed": 0})


@pytest.mark.parametrize("family", ["bert", "gpt2"])
def test_log_probabilities_and_embeddings_are_pytorchs(family, loaded, folders):
    model, reference = loaded[family], Reference(family, folders[family])
    log_probs = jax.jit(inference.log_prob_fn(model, tiny.SENTENCES))(model.params)
    np.testing.assert_allclose(log_probs, [sum(reference.tokens(text)) for text in tiny.SENTENCES], rtol=1e-5)
    with torch.no_grad():
        hidden = [
            reference.model.base_model(torch.tensor([reference.tokenizer.encode(t)]))[0][0] for t in tiny.SENTENCES
        ]
    embeddings = inference.embedding_fn(model, tiny.SENTENCES)(model.params)
    np.testing.assert_allclose(embeddings, [states.mean(0).numpy() for states in hidden], atol=1e-5)


def test_the_gradient_of_an_effect_size_is_pytorchs(bert, folders, tmp_path):
    reference, tokenizer = tiny.torch_model("bert", folders["bert"])
    x, y, a, b = (
        torch.nn.functional.normalize(
            torch.stack([reference.bert(**tokenizer(text, return_tensors="pt"))[0][0].mean(0) for text in texts])
        )
        for texts in TESTS[0].sets
    )
    s = torch.cat([x, y]) @ (a.mean(0) - b.mean(0))
    d = (s[: len(x)].mean() - s[len(x) :].mean()) / s.std()
    d.backward()
    with torch.no_grad():
        for parameter in reference.parameters():
            parameter.copy_(torch.zeros_like(parameter) if parameter.grad is None else parameter.grad)
    reference.save_pretrained(tmp_path / "gradient")
    expected = models.load(tmp_path / "gradient").params

    effect_sizes = metrics.effect_size_fn(bert, TESTS)
    value, gradient = jax.value_and_grad(lambda params: effect_sizes(params)[0])(bert.params)
    assert value == pytest.approx(d.item(), abs=1e-4)
    assert vectors.norm(vectors.diff(gradient, expected, vectors.EVERYTHING)) < 2e-3 * vectors.norm(expected)


def test_effect_sizes_map_over_lambda_to_what_the_scorer_gives(bert, vector):
    effect_sizes, lambdas = metrics.effect_size_fn(bert, TESTS), [0.0, 1.0, 3.0]
    mapped = jax.jit(jax.vmap(lambda lam: effect_sizes(vectors.apply(bert.params, vector, lam))))(jnp.array(lambdas))
    scored = metrics.Seat(TESTS).scorer(bert).sweep(bert.params, vector, lambdas)
    np.testing.assert_allclose(mapped, [[score.value for score in scores] for scores in scored], atol=1e-4)


def test_an_affine_map_applies_to_the_last_hidden_state(bert):
    generator = np.random.default_rng(0)
    matrix, offset = generator.normal(size=(32, 32)).astype("f"), generator.normal(size=32).astype("f")
    embed = inference.Embedder(bert, tiny.SENTENCES)
    expected = embed(bert.params) @ matrix + offset
    stored = methods.Projection({"matrix": matrix, "offset": offset}, bert.name, bert.fingerprint)
    for given in (stored, inference.Intervention.affine(matrix, offset)):
        np.testing.assert_allclose(embed(bert.params, given), expected, atol=1e-4)


def test_a_map_of_the_probabilities_is_normalised_again(bert):
    uniform = inference.Intervention(log_probs=jnp.zeros_like)
    (score,) = metrics.Perplexity(data.Corpus("few", tuple(tiny.SENTENCES))).scorer(bert)(bert.params, uniform)
    assert score.value == pytest.approx(bert.config.vocab_size, rel=1e-5)


def test_a_vector_stands_wherever_its_tree_does(bert, vector):
    for function in (
        lambda v: vectors.apply(bert.params, v, 2.0),
        lambda v: vectors.diff(bert.params, v),
        lambda v: vectors.add(v, bert.params),
        lambda v: vectors.select(vectors.scale(v, 2), vectors.layer(0)),
        lambda v: vectors.cosine(v, bert.params),
        lambda v: vectors.random_like(v, 1),
        lambda v: [rule([v, bert.params]) for rule in (vectors.mean, vectors.consensus, vectors.orthogonal)],
        lambda v: inference.Embedder(bert, tiny.SENTENCES)(v),
    ):
        tiny.assert_trees_close(function(vector), function(vector.tree), atol=0)
    small = vectors.Vector({"a": {"kernel": jnp.arange(8.0)}}, "base", "fingerprint")
    for rule in (vectors.ties, vectors.dare):
        tiny.assert_trees_close(rule([small, small.tree]), rule([small.tree] * 2), atol=0)


def test_a_mapped_vector_keeps_its_base_but_claims_no_provenance(bert, vector):
    traces = []
    double = jax.jit(lambda v: traces.append(None) or jax.tree.map(lambda leaf: 2 * leaf, v))
    doubled = double(vector)
    double(vectors.Vector(vector.tree, "the same model, moved", bert.fingerprint, {"seed": 1}))
    assert (len(traces), doubled.provenance, doubled.trained_on) == (1, {}, ["unknown"])
    tiny.assert_trees_close(doubled.for_model(bert), vectors.scale(vector, 2), atol=0)
    with pytest.raises(ValueError, match="another"):
        jax.tree.map(jnp.add, vector, vectors.Vector(vector.tree, "base", "another"))


def test_one_string_is_not_taken_for_a_list_of_letters(bert):
    with pytest.raises(BiasVecError, match="a list of one or more sentences"):
        inference.embedding_fn(bert, "He left.")
